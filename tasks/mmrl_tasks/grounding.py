"""Where is the object that this phrase describes?"""

import json
from typing import Any

from mmrl import Context, Sample, Score, Task
from mmrl_rewards import box_iou, parse_boxes
from mmrl_tasks._labels import as_box, comparable, label_of, units


class Grounding(Task):
    class Options(Task.Options):
        prompts: tuple[str, ...] = ("Locate: {question}",)

    def check(self, sample: Sample, options: Any) -> None:
        as_box(label_of(sample))

    def instruction(self, sample: Sample, context: Context) -> str:
        return f"Answer with its box as [x1, y1, x2, y2], {units(context)}."

    def target(self, sample: Sample, context: Context) -> str:
        return json.dumps(context.frames[0].label(as_box(sample.answer)))

    def verify(self, answer: str, sample: Sample, context: Context) -> Score:
        found = parse_boxes(answer)
        if not found or len(found) > 1:
            return Score(0.0, parsed=False)
        (box,), (label,) = comparable([found[0].coordinates], [as_box(sample.answer)], context.frames[0], context)
        return Score(box_iou(box, label))
