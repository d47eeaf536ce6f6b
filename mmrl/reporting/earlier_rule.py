"""Migrates stored answers of format 1, in whose accuracy a short answer's number could be 5% off."""

from collections.abc import Mapping, Sequence
from typing import Any

from mmrl.run.evaluations import StoredAnswer, StoredCompletion

_OWN_RULES = (".tolerance", ".decimals")


def by_training_rule(answers: Sequence[StoredAnswer], settings: Mapping[str, Any]) -> bool:
    """Changes the answers in place. Returns False if what they hold does not say how training would score them."""
    earlier = [answer for answer in answers if answer.version == 1]
    kinds = [value for key, value in settings.items() if ".fields." in key]
    if "answer" in kinds and any(answer.task == "structured" for answer in earlier):
        return False
    lenient = [answer.completions[0] for answer in earlier if is_only_close(answer.completions[0])]
    if any(key.endswith(_OWN_RULES) for key in settings):
        return not lenient
    for completion in lenient:
        completion.parts["relaxed_accuracy"] = completion.accuracy
        completion.accuracy = 0.0
    return True


def is_only_close(completion: StoredCompletion) -> bool:
    return completion.accuracy == 1 and "anls" in completion.parts and completion.parts.get("exact") == 0
