"""Evaluation on held-out sources."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from random import Random

import torch

from mmrl.config.loading import ConfigLike, load_config
from mmrl.data.source import Router, Source
from mmrl.errors import UserError
from mmrl.group import Group
from mmrl.reporting.console import notice
from mmrl.reporting.evaluation_metrics import evaluation_metrics, pass_at_k_metrics
from mmrl.reporting.run_folder import RunFolder
from mmrl.training.actor import Actor
from mmrl.training.checkpoints import Checkpoint
from mmrl.training.posing import pose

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
    if not config.data.eval:
        raise UserError("data.eval: there is nothing to evaluate; add a source")
    router = Router(config.tasks)
    sources = [Source(source, router) for source in config.data.eval]
    run = RunFolder(config)
    if checkpoint := Checkpoint.latest(run.path):
        checkpoint.refuse_changes(config, ["model.name", "model.lora", "model.train_vision"])
    actor = Actor(config.model_copy(update={"algorithm": type(config.algorithm)()}), router)  # needs no KL reference
    if checkpoint:
        saved = checkpoint.tensors("weights")
        with torch.no_grad():
            for name, weight in actor.policy.trainable().items():
                weight.copy_(saved[name])
    notice(
        f"Evaluating {checkpoint.folder if checkpoint else f'{config.model.name}, as {run.path} has no checkpoint'}."
    )
    greedy = predict(actor, sources)
    metrics = evaluation_metrics(greedy, actor.tasks, task_intervals=True)
    files = {"predictions": greedy}
    if samples:
        files["samples"] = predict(actor, sources, samples=samples)
        metrics |= pass_at_k_metrics(files["samples"], pass_at)
    notice(f"Predictions are in {run.save_evaluation(checkpoint.step if checkpoint else 0, metrics, files)}.")
    return metrics


def predict(
    actor: Actor, sources: Sequence[Source], advance: Callable[[int], None] = lambda _: None, samples: int = 0
) -> list[Group]:
    """One greedy completion for each row, or `samples` at the rollout's temperature."""
    groups, temperature = [], actor.config.rollout.temperature if samples else 0.0
    for source in sources:
        for start in range(0, len(source), _PROMPTS_AT_ONCE):
            problems = {n: source[n] for n in range(start, min(len(source), start + _PROMPTS_AT_ONCE))}
            # Seeded by the row alone, so that every evaluation of every run sets the same problems.
            posed = [
                pose(each, actor.family, actor.config, Random(n), 1.0, training=False) for n, each in problems.items()
            ]
            scored = actor.score(posed, actor.sample(posed, samples or 1, temperature, f"eval {source.name} {start}"))
            for problem, group in zip(problems.values(), scored, strict=True):
                groups.append(replace(group, sample=replace(group.sample, images=problem.sample.images)))
            advance(len(problems))
    return groups
