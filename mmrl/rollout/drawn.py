"""One rank's groups between sampling and advantages, and the methods that need their prompts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from mmrl.algorithms.advantages import TEMPORAL_BONUS, mean_accuracy
from mmrl.config.algorithm import TemporalConfig
from mmrl.core.group import Completion, Group, is_right
from mmrl.inference.sampling import Sampled
from mmrl.rollout.actor import Actor
from mmrl.rollout.prompts import Posed


@dataclass(frozen=True)
class Drawn:
    posed: Posed
    sampled: list[Sampled]
    group: Group


def contrast_with_shuffled_frames(actor: Actor, own: Mapping[int, Drawn], settings: TemporalConfig) -> None:
    """T-GRPO: right answers earn a bonus unless the model does better with the frames out of order."""
    rollout, videos = actor.config.rollout, {key: each for key, each in own.items() if each.posed.verifiable}
    posed = {
        key: replace(each.posed, prompt=each.posed.shuffled) for key, each in videos.items() if each.posed.shuffled
    }
    sampled = actor.start(posed, rollout.group_size // 2, rollout.temperature, "shuffled")()
    for key, contrast in actor.score(posed, sampled).items():
        group, shuffled = own[key].group, mean_accuracy(contrast)
        earned = mean_accuracy(group) >= settings.margin * shuffled
        for completion in group.completions:
            bonus = settings.bonus * (earned and is_right(completion, group))
            completion.parts |= {TEMPORAL_BONUS: bonus, "shuffled_accuracy": shuffled}


def inject_targets(actor: Actor, own: Mapping[int, Drawn]) -> None:
    """After ViSurf: the target joins a group in which no completion is right."""
    failed = [each for each in own.values() if not any(is_right(one, each.group) for one in each.group.completions)]
    shown = {number: each for number, each in enumerate(failed) if each.posed.given}
    for number, group in score_given(actor, {number: each.posed for number, each in shown.items()}).items():
        drawn, (target,), options = shown[number], group.completions, group.context.options
        if options.thinking:  # or an empty think block would be what earns the format reward
            target.reward -= options.format_weight * target.format / (options.accuracy_weight + options.format_weight)
            target.format = 0.0
        if drawn.posed.given and target.reward > max(drawn.group.rewards):
            drawn.sampled.append(drawn.posed.given)
            drawn.group.completions.append(target)


def score_given(actor: Actor, posed: Mapping[int, Posed]) -> dict[int, Group]:
    """A group of one for each prompt's given completion. Without a label, that is taken as right."""
    labelled = {key: each for key, each in posed.items() if each.verifiable}
    groups = actor.score(labelled, [[each.given] for each in labelled.values() if each.given])
    for key, each in posed.items():
        if key not in groups and each.given:
            trusted = Completion(actor.policy.text(each.given.ids), len(each.given.ids), given=True, parsed=True)
            trusted.reward = trusted.accuracy = trusted.format = 1.0
            groups[key] = Group(each.sample, each.context, [trusted], each.prompt.text)
    return {key: groups[key] for key in posed}
