"""`mmrl filter` keeps the rows that the model solves sometimes, but not always."""

from dataclasses import replace
from itertools import compress
from pathlib import Path
from statistics import fmean

from mmrl.config.algorithm import AlgorithmConfig
from mmrl.config.schema import Config
from mmrl.core.addresses import without_addresses
from mmrl.core.episode import has_respond
from mmrl.core.errors import UserError
from mmrl.core.group import Completion, Group, is_right
from mmrl.core.sample import Sample
from mmrl.core.task import Task, makes_problems
from mmrl.data.bad_rows import BadRows
from mmrl.data.routing import Router
from mmrl.data.source import open_sources
from mmrl.data.spool import Spool
from mmrl.data.writing import check_destination, write_samples
from mmrl.distributed.cluster import Cluster
from mmrl.evaluation import chosen_checkpoint, load_actor
from mmrl.rollout.predictions import predictions


def filter_rows(
    config: Config, output: Path, band: tuple[float, float], samples: int | None, best: Path | None, force: bool
) -> None:
    """Samples every training row, and writes those whose pass rate lies within `band` to `output`."""
    lowest, highest = band
    if lowest > highest:
        raise UserError(f"--min ({lowest:g}) cannot be above --max ({highest:g})")
    everything = output.with_stem(f"{output.stem}_all")
    _check_destinations(output, everything, best, force)
    router = Router(config.tasks)
    bad_rows = BadRows(config.data.max_bad_share)
    # A pass rate needs a label, whatever the run's algorithm would do without one.
    plain = {"data": config.data.model_copy(update={"eval": []}), "algorithm": AlgorithmConfig()}
    sources, _ = open_sources(config.model_copy(update=plain), router)
    bad_rows.look_over(sources)
    actor = load_actor(config, chosen_checkpoint(config, None, Cluster()), router, Cluster())
    rated = Spool[Sample]()
    solved = Spool[Sample]()
    rates = []
    unrecorded = 0
    for source in sources:
        for batch in predictions(actor, source, bad_rows, samples or config.rollout.group_size):
            for index, group in batch.items():
                row = source.sample(index)
                row = replace(row, verifier=without_addresses(source.config.task_options) | dict(row.verifier))
                right = [completion for completion in group.completions if is_right(completion, group)]
                rates.append(len(right) / len(group.completions))
                rated.append(replace(row, extra={**row.extra, "pass_rate": rates[-1]}))
                finished = [completion for completion in right if not completion.truncated and not completion.limit]
                if finished and _cannot_be_recorded(actor.tasks[row.task]):
                    unrecorded += 1
                elif finished:
                    solved.append(_with_best_completion(row, group, finished))
        print(f"{source.name}: sampled {len(source) - bad_rows.count(source):,} rows.", flush=True)
    write_samples(rated, everything)
    kept = write_samples(compress(rated, (lowest <= rate <= highest for rate in rates)), output)
    too_hard = sum(rate < lowest for rate in rates)
    too_easy = sum(rate > highest for rate in rates)
    print(f"Kept {kept:,} rows in {output}; {too_hard:,} were too hard and {too_easy:,} too easy.")
    print(f"Every row is in {everything}, with its pass_rate. The mean is {fmean(rates):.3f}.")
    if best:
        print(f"Wrote the best right completion of {write_samples(solved, best):,} rows to {best}.")
    if best and unrecorded:
        print(
            f"Left out {unrecorded:,} solved rows, since their task's `prepare` may set another problem than the "
            "episode answers. A cold start on such a task plays its `target`, and needs no recordings."
        )


def _cannot_be_recorded(task: Task) -> bool:
    return makes_problems(task) and has_respond(task)


def _check_destinations(output: Path, everything: Path, best: Path | None, force: bool) -> None:
    check_destination(output, force)
    if best and best.resolve() in (output.resolve(), everything.resolve()):
        raise UserError(f"--best needs a file of its own, not {best}")
    check_destination(everything, force)
    if best:
        check_destination(best, force)


def _with_best_completion(row: Sample, group: Group, candidates: list[Completion]) -> Sample:
    """Returns the row with the completion of the highest reward, and of those the shortest."""
    winner = max(candidates, key=lambda completion: (completion.reward, -completion.length))
    if group.sample.labelled and not row.labelled:  # the completion answers a problem that the task made from the row
        row = replace(group.sample, verifier=row.verifier)
    return replace(row, turns=winner.turns[:-1], completion=winner.text)
