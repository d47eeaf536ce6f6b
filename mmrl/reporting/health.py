"""Explains a run that cannot learn."""

from collections.abc import Mapping, Sequence

from mmrl.group import Group
from mmrl.reporting.console import notice

_FLAT_STEPS = 5
_SKIPPED_STEPS = 10


class Health:
    def __init__(self) -> None:
        self._flat_steps = self._skipped_steps = 0
        self._explained_loss = False

    def watch(self, metrics: Mapping[str, float], groups: Sequence[Group]) -> None:
        self._flat_steps = self._flat_steps + 1 if metrics["flat_groups"] == 1 else 0
        self._skipped_steps = self._skipped_steps + 1 if metrics["skipped_update"] else 0
        if self._flat_steps == _FLAT_STEPS:
            notice(
                f"For {_FLAT_STEPS} steps every group has been flat: its completions all earned one reward, so there "
                f"is nothing to learn from. {_likely_cause(metrics, groups)}"
            )
        if self._skipped_steps == _SKIPPED_STEPS:
            raise FloatingPointError(f"the last {_SKIPPED_STEPS} gradients were not finite; lower train.learning_rate")
        if self._skipped_steps:
            notice(f"Step {metrics['step']}: the gradient is not finite, so the weights were left as they were.")
        if abs(metrics["loss"]) < 1e-5 < metrics["grad_norm"] and not self._explained_loss:
            self._explained_loss = True
            notice(
                "A loss of 0 is normal: a group's advantages sum to 0, but their gradient does not. Watch the reward."
            )


def _likely_cause(metrics: Mapping[str, float], groups: Sequence[Group]) -> str:
    if metrics["accuracy"] > 0.95:
        return "The model already solves these rows; give it harder ones."
    if all(len({completion.text for completion in group.completions}) == 1 for group in groups):
        return "The completions are identical; raise rollout.temperature or lower train.learning_rate."
    if metrics["truncated"] > 0.5:
        return "Most completions are cut off; raise rollout.max_new_tokens, and read some in rollouts.jsonl."
    if metrics["parse_failures"] > 0.5:
        return "Most answers cannot be parsed; read some in rollouts.jsonl, and say in the prompt what form to use."
    return "Try easier rows, a graded reward or a larger rollout.group_size."
