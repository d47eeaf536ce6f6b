"""How many objects are there?"""

import reprlib
from typing import Any

from mmrl import Context, Sample, Score, Task
from mmrl_rewards import parse_count
from mmrl_rewards.literals import as_number
from mmrl_tasks._labels import label_of


class Counting(Task):
    def check(self, sample: Sample, options: Any) -> None:
        _count(sample)

    def instruction(self, sample: Sample, context: Context) -> str:
        return "Answer with a number."

    def target(self, sample: Sample, context: Context) -> str:
        return str(_count(sample))

    def verify(self, answer: str, sample: Sample, context: Context) -> Score:
        count = parse_count(answer)
        return Score(float(count == _count(sample)), parsed=count is not None)


def _count(sample: Sample) -> int:
    label = label_of(sample)
    count = as_number(label.get("count") if isinstance(label, dict) else label)
    if count is None or count < 0 or not count.is_integer():
        raise ValueError(f'`answer` should be a count such as 3 or {{"count": 3}}, not {reprlib.repr(label)}')
    return int(count)
