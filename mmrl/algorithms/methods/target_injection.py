"""Target injection (`algorithm.inject_target`, after ViSurf) adds the right answer to a group that has none."""

from collections.abc import Sequence

from mmrl.algorithms.demonstration import encode_demonstration, target_completion
from mmrl.algorithms.method import Engine, Method, RolloutBatch
from mmrl.core.group import Completion, is_right
from mmrl.core.task import Task
from mmrl.core.trajectory import PreparedPrompt, RolloutGroup
from mmrl.models.family import Family


class TargetInjection(Method):
    def is_on(self) -> bool:
        return self.config.algorithm.inject_target

    def prepare(self, prompt: PreparedPrompt, task: Task, family: Family) -> None:
        if prompt.sample.labelled:
            text = target_completion(task, prompt.sample, prompt.context, prompt.segment.think_opened)
            prompt.demonstration = encode_demonstration(text, prompt.segment, family)

    def after_scoring(self, groups: Sequence[RolloutGroup], batch: RolloutBatch, engine: Engine) -> None:
        with batch.clock("reward"):
            targets = {}
            for group in groups:
                if group.prompt.demonstration and not _has_right_answer(group):
                    targets[group] = engine.actor.make_group(group.prompt, [group.prompt.demonstration], "given")
            engine.actor.score(list(targets.values()))
        for group, scored in targets.items():
            (target,) = scored.trajectories
            options = group.prompt.context.options
            if options.thinking:
                _withhold_format_reward(target.completion, options)
            if target.completion.reward > max(group.without_tokens().rewards):
                group.trajectories.append(target)


def _has_right_answer(group: RolloutGroup) -> bool:
    scores = group.without_tokens()
    return any(is_right(completion, scores) for completion in scores.completions)


def _withhold_format_reward(target: Completion, options: Task.Options) -> None:
    """A target's think block is empty, and the model should not learn that this is what earns the format reward."""
    target.reward -= options.format_weight * target.format / (options.accuracy_weight + options.format_weight)
    target.format = 0.0
