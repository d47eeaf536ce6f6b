"""`mmrl filter`: keeps the rows that the model solves sometimes, but not always."""

from dataclasses import replace
from itertools import compress
from pathlib import Path
from statistics import fmean

from mmrl.config.algorithm import AlgorithmConfig
from mmrl.config.schema import Config
from mmrl.core.errors import UserError
from mmrl.core.group import is_right
from mmrl.core.sample import Sample
from mmrl.data.bad_rows import BadRows
from mmrl.data.routing import Router
from mmrl.data.source import open_sources
from mmrl.data.spool import Spool
from mmrl.data.writing import check_destination, write_samples
from mmrl.distributed.cluster import Cluster
from mmrl.evaluation import current_actor, predictions


def filter_rows(
    config: Config, output: Path, band: tuple[float, float], samples: int | None, best: Path | None, force: bool
) -> None:
    if band[0] > band[1]:
        raise UserError(f"--min ({band[0]:g}) cannot be above --max ({band[1]:g})")
    check_destination(output, force)
    everything = output.with_stem(f"{output.stem}_all")
    if best and best.resolve() in (output.resolve(), everything.resolve()):
        raise UserError(f"--best needs a file of its own, not {best}")
    for path in filter(None, [everything, best]):
        check_destination(path, force)
    router, bad_rows = Router(config.tasks), BadRows(config.data.max_bad_share)
    # A pass rate needs a label, whatever the run's algorithm would do without one.
    bare = {"data": config.data.model_copy(update={"eval": []}), "algorithm": AlgorithmConfig()}
    sources, _ = open_sources(config.model_copy(update=bare), router)
    bad_rows.look_over(sources)
    actor, _ = current_actor(config, router, Cluster())
    rated, solved, rates = Spool[Sample](), Spool[Sample](), []
    for source in sources:
        batches = predictions(actor, source, bad_rows, samples or config.rollout.group_size)
        for index, group in (pair for batch in batches for pair in batch.items()):
            right = [completion for completion in group.completions if is_right(completion, group)]
            rates.append(len(right) / len(group.completions))
            row = source.sample(index)
            row = replace(row, verifier=source.config.task_options | dict(row.verifier))
            rated.append(replace(row, extra={**row.extra, "pass_rate": rates[-1]}))
            if finished := [completion for completion in right if not completion.truncated]:
                winner = max(finished, key=lambda completion: (completion.reward, -completion.length))
                # A completion answers the problem that the task made, where it made one.
                answered = (
                    row if row.labelled or not group.sample.labelled else replace(group.sample, verifier=row.verifier)
                )
                solved.append(replace(answered, completion=winner.text))
        print(f"{source.name}: sampled {len(source) - bad_rows.count(source):,} rows.", flush=True)
    write_samples(rated, everything)
    kept = write_samples(compress(rated, (band[0] <= rate <= band[1] for rate in rates)), output)
    hard, easy = sum(rate < band[0] for rate in rates), sum(rate > band[1] for rate in rates)
    print(f"Kept {kept:,} rows in {output}; {hard:,} were too hard and {easy:,} too easy.")
    print(f"Every row is in {everything}, with its pass_rate. The mean is {fmean(rates):.3f}.")
    if best:
        print(f"Wrote the best right completion of {write_samples(solved, best):,} rows to {best}.")
