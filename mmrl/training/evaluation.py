"""Evaluation on held-out sources."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

import torch

from mmrl.config.loading import ConfigLike, load_config
from mmrl.config.schema import AlgorithmConfig, Config
from mmrl.data.bad_rows import BadRows
from mmrl.data.routing import Router
from mmrl.data.source import Source, open_sources
from mmrl.errors import UserError
from mmrl.group import Group
from mmrl.reporting.console import notice
from mmrl.reporting.evaluation_metrics import evaluation_metrics, pass_at_k_metrics
from mmrl.reporting.run_folder import RunFolder
from mmrl.training.actor import Actor
from mmrl.training.checkpoints import Checkpoint
from mmrl.training.feed import sweep

_PROMPTS_AT_ONCE = 32  # bounds the decoded media in memory


def evaluate(config: ConfigLike, pass_at: Sequence[int] = (), samples: int | None = None) -> dict[str, float]:
    """Evaluates the latest checkpoint in the config's `output`, or the model itself if there is none.

    Metrics come from greedy answers, each with the bounds of a 95% interval under `/low` and `/high`. For `pass_at`,
    each row is also sampled `samples` times, by default the largest k. Predictions are saved in `output`.
    """
    samples = samples or max(pass_at, default=0)
    if not all(1 <= k <= samples for k in pass_at) or (samples and not pass_at):
        raise UserError("pass@k needs each k to be from 1 to the number of samples, as in --pass-at 4 --samples 8")
    config = load_config(config)
    router, bad_rows = Router(config.tasks), BadRows(config.data.max_bad_share)
    _, sources = open_sources(config.data, router, train=False)
    if not sources:
        raise UserError("data.eval: there is nothing to evaluate; add a source, or a `holdout` to one in data.train")
    bad_rows.look_over(sources)
    actor, step = current_actor(config, router)
    files = {"predictions": predict(actor, sources, bad_rows)}
    metrics = evaluation_metrics(files["predictions"], actor.tasks, task_intervals=True)
    if samples:
        files["samples"] = predict(actor, sources, bad_rows, samples=samples)
        metrics |= pass_at_k_metrics(files["samples"], pass_at)
    metrics |= bad_rows.metrics("eval", sources)
    notice(f"Predictions are in {RunFolder(config).save_evaluation(step, metrics, files)}.")
    return metrics


def current_actor(config: Config, router: Router) -> tuple[Actor, int]:
    """With the weights of the run's latest checkpoint, if there is one, and that checkpoint's step."""
    run = RunFolder(config).path
    if checkpoint := Checkpoint.latest(run):
        checkpoint.refuse_changes(config, ["model.name", "model.lora", "model.train_vision"])
    actor = Actor(config.model_copy(update={"algorithm": AlgorithmConfig()}), router)  # needs no KL reference
    if checkpoint is None:
        notice(f"Using {config.model.name} as it is, since {run} has no checkpoint.")
        return actor, 0
    notice(f"Using {checkpoint.folder}.")
    saved = checkpoint.tensors("weights")
    with torch.no_grad():
        for name, weight in actor.policy.trainable().items():
            weight.copy_(saved[name])
    return actor, checkpoint.step


def predict(
    actor: Actor,
    sources: Sequence[Source],
    bad_rows: BadRows,
    advance: Callable[[int], None] = lambda _: None,
    samples: int = 0,
) -> list[Group]:
    groups = []
    for source in sources:
        for index, group in predictions(actor, source, bad_rows, samples):
            # Decoded images would fill the memory, so the row's own paths or bytes take their place.
            groups.append(replace(group, sample=replace(group.sample, images=source.sample(index).images)))
            advance(1)
    return groups


def predictions(actor: Actor, source: Source, bad_rows: BadRows, samples: int) -> Iterator[tuple[int, Group]]:
    """For each usable row: one greedy completion, or else `samples` at the rollout's temperature."""
    rows = sweep(source, actor.family, actor.config, bad_rows.add)
    temperature = actor.config.rollout.temperature if samples else 0.0
    while batch := dict(islice(rows, _PROMPTS_AT_ONCE)):
        posed = list(batch.values())
        sampled = actor.sample(posed, samples or 1, temperature, f"eval {source.name} {min(batch)}")
        yield from zip(batch, actor.score(posed, sampled), strict=True)
