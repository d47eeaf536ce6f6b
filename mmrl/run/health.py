"""Explains a run that cannot learn."""

from collections import deque
from collections.abc import Mapping, Sequence
from statistics import fmean

from mmrl.config.schema import Config
from mmrl.core.console import notice
from mmrl.core.group import Group

_ALL_FLAT_STEPS, _MOSTLY_FLAT_STEPS, _MOSTLY = 5, 20, 0.8
_ENTROPY_STEPS, _COLLAPSED = 5, 0.1  # the share of the first steps' entropy
_SOLVED = 0.9  # accuracy
_SKIPPED_STEPS = 10


class Health:
    """Says each thing once in a stage."""

    def __init__(self, config: Config) -> None:
        self._algorithm, self._skipped_steps = config.algorithm, 0
        self._recent: deque[Mapping[str, float]] = deque(maxlen=_MOSTLY_FLAT_STEPS)
        self._first_entropy = 0.0
        self._said: set[str] = set()

    def watch(self, metrics: Mapping[str, float], groups: Sequence[Group]) -> None:
        self._skipped_steps = self._skipped_steps + 1 if metrics["skipped_update"] else 0
        if self._skipped_steps == _SKIPPED_STEPS:
            raise FloatingPointError(f"the last {_SKIPPED_STEPS} gradients were not finite; lower train.learning_rate")
        if self._skipped_steps:
            notice(f"Step {metrics['step']}: the gradient is not finite, so the weights were left as they were.")
        if self._algorithm.supervised:
            return
        self._recent.append(metrics)
        self._watch_flat_groups(metrics, groups)
        self._watch_entropy()
        if abs(metrics["loss"]) < 1e-5 < metrics["grad_norm"]:
            self._say(
                "loss",
                "A loss of 0 is normal: a group's advantages sum to 0, but their gradient does not. Watch the reward.",
            )

    def _watch_flat_groups(self, metrics: Mapping[str, float], groups: Sequence[Group]) -> None:
        if self._mean("flat_groups", _ALL_FLAT_STEPS) == 1 and "injected" not in metrics:
            self._say(
                "all flat",
                f"For {_ALL_FLAT_STEPS} steps every group has been flat: its completions all earned one reward, so "
                f"there is nothing to learn from. {_likely_cause(metrics, groups)}",
            )
        elif (share := self._mean("flat_groups", _MOSTLY_FLAT_STEPS) or 0) >= _MOSTLY and "all flat" not in self._said:
            unused = [key for key in ("refill", "replay", "inject_target") if not getattr(self._algorithm, key)]
            self._say(
                "mostly flat",
                f"For {_MOSTLY_FLAT_STEPS} steps {share:.0%} of the groups have been flat, and those teach nothing. "
                + _likely_cause(metrics, groups)
                + f" Or turn on one of {', '.join(f'algorithm.{key}' for key in unused)}." * bool(unused),
            )

    def _watch_entropy(self) -> None:
        if (entropy := self._mean("entropy", _ENTROPY_STEPS)) is None:
            return
        self._first_entropy = self._first_entropy or entropy
        if (
            entropy < _COLLAPSED * self._first_entropy
            and (accuracy := self._mean("accuracy", _ENTROPY_STEPS) or 0) < _SOLVED
        ):
            self._say(
                "entropy",
                f"Entropy has fallen from {self._first_entropy:.2g} to {entropy:.2g} while accuracy is {accuracy:.2f}, "
                "so the model may have stopped trying other answers. If the reward stalls, raise "
                "algorithm.entropy_coef (try 0.01) or rollout.temperature, or lower train.learning_rate.",
            )

    def _mean(self, name: str, steps: int) -> float | None:
        """Over the latest steps that have it, once there are enough."""
        values = [each[name] for each in self._recent if name in each][-steps:]
        return fmean(values) if len(values) == steps else None

    def _say(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            notice(text)


def _likely_cause(metrics: Mapping[str, float], groups: Sequence[Group]) -> str:
    if metrics["accuracy"] > _SOLVED:
        return "The model already solves these rows; give it harder ones."
    if all(len({completion.text for completion in group.completions}) == 1 for group in groups):
        return "The completions are identical; raise rollout.temperature or lower train.learning_rate."
    if metrics["truncated"] > 0.5:
        return "Most completions are cut off; raise rollout.max_new_tokens, and read some in rollouts.jsonl."
    if metrics["parse_failures"] > 0.5:
        return "Most answers cannot be parsed; read some in rollouts.jsonl, and show the form in a first stage of sft."
    return "Try easier rows, a graded reward, a larger rollout.group_size or a first stage of sft."
