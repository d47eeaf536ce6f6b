"""When does this happen?"""

import json

from PIL.Image import Image

from mmrl import Context, Group, Sample, Score, Task, UserError
from mmrl_rewards import parse_span, span_iou
from mmrl_rewards.geometry import above
from mmrl_rewards.literals import as_numbers
from mmrl_tasks._drawing import draw_spans
from mmrl_tasks._labels import label_of, part_means, wrong_label
from mmrl_tasks._overlap import OverlapOptions, current_threshold, overlap_parts


class TemporalGrounding(Task):
    class Options(OverlapOptions):
        prompts: tuple[str, ...] = ("When does this happen: {question}",)

    def check(self, sample: Sample, context: Context) -> None:
        latest = max(start for start, _ in _spans(sample))
        if sample.videos and context.frames and latest >= (length := context.frames[-1].duration):
            raise ValueError(f"a span starts at {latest:g} s in a clip of {length:.1f} s; count seconds from its start")

    def instruction(self, sample: Sample, context: Context) -> str:
        if len(sample.videos) != 1:
            raise UserError("temporal_grounding takes one video to a row")
        frame = context.frames[-1]
        times = ", ".join(f"{time:.1f}" for time in frame.times)
        return (
            f"The video lasts {frame.duration:.1f} seconds, and its frames were taken at {times} seconds. "
            "Answer with [start, end] in seconds."
        )

    def target(self, sample: Sample, context: Context) -> str:
        return json.dumps(_as_written(_spans(sample)[0]))

    def verify(self, answer: str, sample: Sample, context: Context) -> Score:
        found = parse_span(answer)
        accepted = [_as_written(span) if context.training else span for span in _spans(sample)]
        overlap = max(span_iou(found, span) for span in accepted) if found else 0.0
        parts = overlap_parts(overlap, "r", (0.3, 0.5, 0.7, 0.9))
        return Score(
            above(overlap, current_threshold(context)), parts, parsed=found is not None and found[0] < found[1]
        )

    def metrics(self, groups: list[Group]) -> dict[str, float]:
        return part_means(groups, "iou", "r@0.3", "r@0.5", "r@0.7")

    def draw(self, sample: Sample, answer: str, context: Context) -> Image | None:
        return draw_spans(sample, context, _spans(sample), parse_span(answer)) if sample.videos else None


def _as_written(span: tuple[float, ...]) -> tuple[float, ...]:
    start, end = round(span[0], 2), round(span[1], 2)
    return start, max(end, round(start + 0.01, 2))


def _spans(sample: Sample) -> list[tuple[float, ...]]:
    label = label_of(sample)
    spans = [
        as_numbers(each) or () for each in (label if isinstance(label, list) and not as_numbers(label) else [label])
    ]
    if not spans or not all(len(span) == 2 and 0 <= span[0] < span[1] for span in spans):
        raise wrong_label("[start, end] in seconds with start before end, or a list of them", label)
    return spans
