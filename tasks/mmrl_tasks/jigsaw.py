"""Put shuffled media back in order. The problems are made from unlabelled images and videos."""

from random import Random
from statistics import fmean
from typing import Literal, Self

from PIL.Image import Image
from pydantic import Field, PositiveInt, model_validator

from mmrl import Context, Group, Sample, Score, Task
from mmrl_rewards import Region, box_iou, parse_boxes, parse_choice, parse_permutation
from mmrl_rewards.geometry import above, has_area
from mmrl_tasks import _puzzles
from mmrl_tasks._answer_kinds import KINDS, lettered
from mmrl_tasks._drawing import draw_pieces, draw_regions
from mmrl_tasks._labels import as_box, frame_of, label_of, part_means, predicted_place, true_place, units, wrong_label
from mmrl_tasks._overlap import OverlapOptions, current_threshold

_MAKERS = {"full": _puzzles.full, "pair": _puzzles.pair, "box": _puzzles.box, "pieces": _puzzles.pieces}
_PARTIAL_CREDIT = 0.2  # Visual Jigsaw's, for pieces and clips


class Jigsaw(Task):
    class Options(OverlapOptions):
        kind: Literal["full", "pair", "box", "pieces"] = "full"  # for an image; a video is cut into clips
        rows: PositiveInt = 2
        columns: PositiveInt = 2
        clips: int = Field(default=4, ge=2)
        correct_at: float = Field(default=1.0, gt=0, le=1)

        @model_validator(mode="after")
        def _make_a_puzzle(self) -> Self:
            if self.rows * self.columns < 2:
                raise ValueError("rows x columns must be at least 2")
            if self.kind == "box" and "correct_at" not in self.model_fields_set:
                self.correct_at = 0.5
            return self

    def check(self, sample: Sample, context: Context) -> None:
        """A row with an `answer` is a puzzle that was made elsewhere."""
        if not _is_made(sample):
            if len(sample.images) + len(sample.videos) != 1 or sample.messages:
                raise ValueError("jigsaw makes its own question from one image or one video, with no `messages`")
        elif _kind(sample, context.options) == "box":
            as_box(label_of(sample))
        elif _kind(sample, context.options) == "pair":
            if parse_choice(str(sample.answer), sample.choices) is None:
                raise wrong_label("left out, or the letter of one of `choices`", sample.answer)
        elif not _order(sample):
            raise wrong_label("left out, or an order such as [2, 3, 1, 4]", sample.answer)

    def prepare(self, sample: Sample, rng: Random) -> Sample:
        if _is_made(sample):
            return sample
        options = self.Options(**sample.verifier)
        if sample.videos:
            return _puzzles.clips(sample, options.clips, rng)
        return _MAKERS[options.kind](sample, options.rows, options.columns, rng)

    def instruction(self, sample: Sample, context: Context) -> str:
        match _kind(sample, context.options):
            case "pair":
                return lettered(sample.choices) + KINDS["choice"].instruction
            case "box":
                return f"Answer with that box as [x1, y1, x2, y2] {units(context)}."
        return f"Answer with {len(_order(sample))} numbers, separated by commas."

    def target(self, sample: Sample, context: Context) -> str:
        match _kind(sample, context.options):
            case "pair":
                return str(sample.answer)
            case "box":
                return str(frame_of(context).label(as_box(label_of(sample))))
        return ", ".join(map(str, _order(sample)))

    def verify(self, answer: str, sample: Sample, context: Context) -> Score:
        kind = _kind(sample, context.options)
        if kind == "pair":
            right = KINDS["choice"].judge(answer, str(sample.answer), sample, context)
            return Score(float(right or 0), {"exact": float(right or 0)}, parsed=right is not None)
        if kind == "box":
            return _verify_box(answer, sample, context)
        true = _order(sample)
        order = parse_permutation(answer, len(true))
        share = fmean(one == other for one, other in zip(order, true, strict=True)) if order else 0.0
        accuracy = share if kind == "full" or share == 1 else _PARTIAL_CREDIT * share
        return Score(accuracy, {"exact": share == 1, "piece_accuracy": share}, parsed=order is not None)

    def metrics(self, groups: list[Group]) -> dict[str, float]:
        orders = [group for group in groups if _kind(group.sample, group.context.options) in ("full", "pieces")]
        return part_means(groups, "exact") | (part_means(orders, "piece_accuracy") if orders else {})

    def draw(self, sample: Sample, answer: str, context: Context) -> Image | None:
        kind, options = _kind(sample, context.options), context.options
        if kind == "box":
            return draw_regions(sample, context, [Region(as_box(label_of(sample)))], parse_boxes(answer))
        if kind == "pair" or not (order := parse_permutation(answer, len(true := _order(sample)))):
            return None
        if sample.videos:
            pieces, columns = [video.stills(1)[0][1] for video in sample.videos], len(order)
        elif kind == "full" and sample.images:
            pieces, columns = _puzzles.cut(sample.images[0], options.rows, options.columns), options.columns
            order, true = (_puzzles.inverse([place - 1 for place in each]) for each in (order, true))
        else:
            pieces, columns = list(sample.images), options.columns
        if len(pieces) != len(order):  # a puzzle that was made elsewhere, on another grid
            return None
        are_right = [one == other for one, other in zip(order, true, strict=True)]
        return draw_pieces([pieces[number - 1] for number in order], are_right, columns)


def _is_made(sample: Sample) -> bool:
    return sample.labelled and sample.answer not in (None, "")  # a table of mixed tasks leaves the cell empty


def _kind(sample: Sample, options: Jigsaw.Options) -> str:
    return "pieces" if sample.videos else options.kind


def _order(sample: Sample) -> list[int]:
    text = str(sample.answer)
    return parse_permutation(text, text.count(",") + 1) or []


def _verify_box(answer: str, sample: Sample, context: Context) -> Score:
    found, frame = parse_boxes(answer), frame_of(context)
    if not found or len(found) > 1 or not has_area(found[0].coordinates):
        return Score(0.0, {"exact": 0.0, "iou": 0.0}, parsed=False)
    true = true_place(as_box(label_of(sample)), frame, context)
    overlap = box_iou(predicted_place(found[0].coordinates, frame, context), true)
    return Score(above(overlap, current_threshold(context)), {"exact": overlap >= 0.5, "iou": overlap})
