"""Greedy evaluation on held-out sources."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from random import Random

import torch

from mmrl.config.loading import ConfigLike, load_config
from mmrl.data.source import Router, Source
from mmrl.errors import UserError
from mmrl.group import Group
from mmrl.reporting.console import notice
from mmrl.reporting.metrics import evaluation_metrics
from mmrl.reporting.run_folder import RunFolder
from mmrl.training.actor import Actor
from mmrl.training.checkpoints import Checkpoint
from mmrl.training.posing import pose

_PROMPTS_AT_ONCE = 32  # bounds the decoded media in memory


def evaluate(config: ConfigLike) -> dict[str, float]:
    """Evaluates the latest checkpoint in the config's `output`, or the model itself if there is none."""
    config = load_config(config)
    if not config.data.eval:
        raise UserError("data.eval: there is nothing to evaluate; add a source")
    router = Router(config.tasks)
    sources = [Source(source, router) for source in config.data.eval]
    run = RunFolder(config)
    if checkpoint := Checkpoint.latest(run.path):
        run.refuse_changes(["model.name", "model.lora", "model.train_vision"])
    actor = Actor(config.model_copy(update={"algorithm": type(config.algorithm)()}), router)  # needs no KL reference
    if checkpoint:
        saved = checkpoint.tensors("weights")
        with torch.no_grad():
            for name, weight in actor.policy.trainable().items():
                weight.copy_(saved[name])
    notice(
        f"Evaluating {checkpoint.folder if checkpoint else f'{config.model.name}, as {run.path} has no checkpoint'}."
    )
    return evaluation_metrics(predict(actor, sources), actor.tasks)


def predict(actor: Actor, sources: Sequence[Source], advance: Callable[[int], None] = lambda _: None) -> list[Group]:
    groups = []
    for source in sources:
        for start in range(0, len(source), _PROMPTS_AT_ONCE):
            numbers = range(start, min(len(source), start + _PROMPTS_AT_ONCE))
            # Seeded by the row alone, so that every evaluation of every run sets the same problems.
            posed = [pose(source[n], actor.family, actor.config, Random(n), 1.0, training=False) for n in numbers]
            scored = actor.score(posed, actor.sample(posed, 1, 0.0, "evaluation"))
            for number, group in zip(numbers, scored, strict=True):
                groups.append(replace(group, sample=replace(group.sample, images=source[number].sample.images)))
            advance(len(numbers))
    return groups
