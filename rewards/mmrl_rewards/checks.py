"""Seeded checks that a verifier cannot be gamed. Each raises AssertionError with the text that broke the rule."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from random import Random

from mmrl_rewards.regions import Region

Verify = Callable[[str], float]  # an answer's accuracy, for one label
_FRAGMENTS = (
    *"[](){},:;.-+$%^\\\"' \n0123456789AB",
    *("nan", "inf", "-inf", "1e999", "9" * 400, "null", "None", " or ", "yes", "no", "three", "```json", "\\boxed{"),
    *('"bbox_2d"', '"label"', '"point"', '"action"', "<think>", "</answer>", "\x00", "\ud800", "\u0663", "\u00b2"),
)


def _junk(target: str, count: int) -> Iterator[str]:
    """Yields awkward fragments: alone, strung together, and spliced into the right answer."""
    rng = Random(0)
    yield from ("", *_FRAGMENTS)
    for _ in range(count):
        yield "".join(rng.choices(_FRAGMENTS, k=rng.randint(2, 12)))
        start = rng.randint(0, len(target))
        yield target[:start] + rng.choice(_FRAGMENTS) + target[start + rng.randint(0, 4) :]


def check_verifier(verify: Verify, target: str, hedges: Iterable[str] = (), count: int = 300) -> None:
    """Checks that the target scores 1, each hedge scores 0, and any text scores from 0 to 1 without raising."""
    score = verify(target)
    _require(abs(score - 1) < 1e-9, f"the target {target!r} scores {score}, not 1")
    for hedge in hedges:
        score = verify(hedge)
        _require(score == 0, f"the hedge {hedge!r} scores {score}, not 0")
    for text in _junk(target, count):
        try:
            score = verify(text)
        except Exception as error:
            raise AssertionError(f"{text!r} makes the verifier raise {error!r}") from error
        _require(0 <= score <= 1, f"{text!r} scores {score}, which is not from 0 to 1")


def check_box_verifier(verify: Verify, true: Sequence[Region], count: int = 50, seed: int = 0) -> None:
    """Checks, on near misses of `true`, that order is irrelevant and that a copy or a useless box never helps."""
    rng = Random(seed)
    far = 10 + max((value for box in true for value in box.coordinates), default=0)
    for _ in range(count):
        boxes = []
        for box in true:
            times_predicted = rng.choice([0, 1, 1, 2])
            boxes += [_jittered(box, rng) for _ in range(times_predicted)]
        text = _write_boxes(boxes)
        score = verify(text)
        shuffled = _write_boxes(rng.sample(boxes, len(boxes)))
        _require(abs(verify(shuffled) - score) < 1e-9, f"{shuffled} and {text} differ only in order, but not in score")
        useless = [Region((far, far, far + 9, far + 9), box.label) for box in true[:2]]
        useless += [box._replace(label="no such class") for box in true[:2]]
        useless += boxes[:3]
        for box in useless:
            padded = _write_boxes(rng.sample([*boxes, box], len(boxes) + 1))
            _require(verify(padded) <= score + 1e-9, f"adding {_write_boxes([box])} to {text} raises its score")


def _write_boxes(boxes: Iterable[Region]) -> str:
    return json.dumps([{"bbox_2d": list(box.coordinates), "label": box.label} for box in boxes], ensure_ascii=False)


def _jittered(box: Region, rng: Random) -> Region:
    reach = rng.choice([0, 0.05, 0.4]) * (box.coordinates[2] - box.coordinates[0])
    return box._replace(coordinates=tuple(round(value + rng.uniform(-reach, reach)) for value in box.coordinates))


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise AssertionError(problem)
