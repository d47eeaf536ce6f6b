"""Scores a row's `completion` against its label before a cold start teaches it."""

import re
import reprlib
from collections.abc import Sequence
from dataclasses import replace

from mmrl.algorithms.demonstration import target_completion
from mmrl.core.console import notice
from mmrl.core.episode import has_respond
from mmrl.core.errors import UserError
from mmrl.core.frame import Frame
from mmrl.core.group import Completion, Context, Group
from mmrl.core.sample import Sample, without_label
from mmrl.core.task import Task, parse_answer
from mmrl.core.turns import Turn
from mmrl.rollout.written_with import CUT_OFF, ERROR_COLUMN, LABEL_COLUMN, WrittenWith, checksum
from mmrl.scoring.constants import can_be_tried
from mmrl.scoring.scorer import Scorer, find_answer

_SAME = 0.999
_NUMBER = r"\s*\d+(?:\.\d+)?\s*"
_POINT_OR_BOX = re.compile(rf"(?<=[\[(]){_NUMBER},{_NUMBER}(?:,{_NUMBER},{_NUMBER})?(?=[\])])")
_REASONING = re.compile(r".*</think(?:ing)?>", re.DOTALL)


class Reviewer:
    """The label wins over a prediction that nobody has edited. Any other conflict makes a bad row."""

    def __init__(self) -> None:
        self._tasks: dict[str, Task] = {}
        self._scorer = Scorer(self._tasks, stop_on_errors=False, is_quiet=True)
        self._noticed_sources: set[str] = set()

    def reviewed(self, task: Task, sample: Sample, context: Context) -> Sample:
        """Returns the sample with the completion to teach, in this model's coordinates. Raises UserError if none is."""
        assert sample.completion is not None
        if not sample.completion.strip():  # the cold start refuses it
            return sample
        self._tasks[sample.task] = task
        written = WrittenWith.read(sample)
        writer = replace(context, frames=written.frames(context.frames)) if written else context
        if written:
            is_prediction = written.completion == checksum(sample.completion)
        else:  # only these columns show that an earlier release has predicted it
            is_prediction = any(sample.extra.get(column) for column in (ERROR_COLUMN, LABEL_COLUMN))
        if not sample.labelled:
            if is_prediction and sample.extra.get(ERROR_COLUMN):
                raise UserError(f"this prediction is no use ({sample.extra[ERROR_COLUMN]}); give the row an `answer`")
            return _converted(task, sample, writer, context)

        accuracy = self._accuracy(task, sample, writer) if is_prediction or not has_respond(task) else None
        if not written and accuracy is not None and accuracy < _SAME and context.frames and not sample.turns:
            # Labels are in the image's own pixels, so a completion that a person or a script made often is too.
            in_pixels = replace(context, frames=[_in_own_pixels(frame) for frame in context.frames])
            accuracy_in_pixels = self._accuracy(task, sample, in_pixels) or 0.0
            if accuracy_in_pixels > accuracy:
                writer, accuracy = in_pixels, accuracy_in_pixels
        is_relabelled = is_prediction and (written is None or written.answer != checksum(sample.answer))
        needed = _SAME if is_relabelled else context.options.correct_at
        agrees = not is_relabelled if accuracy is None else accuracy >= needed
        if agrees and not (is_prediction and sample.extra.get(ERROR_COLUMN) == CUT_OFF):
            return _converted(task, sample, writer, context)
        if not is_prediction:
            raise UserError(
                f"`completion` {reprlib.repr(sample.completion)} scores {accuracy:.2g} against `answer` "
                f"{reprlib.repr(sample.answer)}; correct one of them, or remove the one that is not to be taught"
            )
        if sample.source not in self._noticed_sources:
            self._noticed_sources.add(sample.source)
            notice(
                f"{sample.origin} and rows like it teach their `answer`, since their predicted `completion` differs."
            )
        if has_respond(task) or not sample.turns:
            return replace(sample, completion=None, turns=())
        _refuse_other_coordinates(sample.turns, writer, context)
        return replace(sample, completion=target_completion(task, sample, context, think_opened=False))

    def _accuracy(self, task: Task, sample: Sample, context: Context) -> float | None:
        """Returns None without a verdict. A small box may be right only against the label as training rounds it."""
        if not can_be_tried(task, context):
            return None
        text = sample.completion or ""
        accuracies = []
        for is_training in (False, True):
            completion = Completion(text, turns=(*sample.turns, Turn("assistant", text)) if sample.turns else ())
            group = Group(sample, replace(context, training=is_training), [completion])
            self._scorer.score([group], [None], with_rewards=False)
            if not completion.unscored:
                accuracies.append(completion.accuracy)
            if completion.accuracy >= _SAME:
                break
        return max(accuracies, default=None)


def _in_own_pixels(frame: Frame) -> Frame:
    return replace(frame, model_size=frame.size, normalised=False, y_first=False)


def _converted(task: Task, sample: Sample, writer: Context, reader: Context) -> Sample:
    """Rewrites the completion in the reader's coordinates, if its answer has any."""
    if list(writer.frames) == list(reader.frames):
        return sample
    _refuse_other_coordinates(sample.turns, writer, reader)
    text = sample.completion or ""
    try:
        answer = find_answer(task, text, None, without_label(sample), writer)
        stated = replace(sample, answer=parse_answer(task, answer or "", without_label(sample), writer))
        target = task.target(stated, reader)
        has_coordinates = target != task.target(stated, writer)
    except ValueError as error:
        if _POINT_OR_BOX.search(text):
            raise UserError(
                f"`completion` has other coordinates than this model, and cannot be read: {error}"
            ) from None
        return sample
    if not has_coordinates:
        return sample
    reasoning = _REASONING.match(text)
    thought = _with_coordinates(reasoning[0], writer.frames, reader.frames) if reasoning else ""
    return replace(sample, completion=thought + (f"<answer>{target}</answer>" if "<answer>" in text else target))


def _with_coordinates(text: str, written: Sequence[Frame], wanted: Sequence[Frame]) -> str:
    """Converts the points and the boxes that a reasoning names."""

    def in_order(numbers: Sequence[float], frame: Frame) -> list[float]:
        is_swapped = frame.y_first and len(numbers) == 4
        return [numbers[place] for place in (1, 0, 3, 2)] if is_swapped else list(numbers)

    def convert(match: re.Match[str]) -> str:
        if len({(old.model_size, new.model_size) for old, new in zip(written, wanted, strict=True)}) > 1:
            raise UserError("the reasoning has another model's coordinates, on one of several images; remove it")
        numbers = in_order([float(number) for number in match[0].split(",")], written[0])
        return ", ".join(map(str, in_order(wanted[0].label(written[0].to_original(numbers)), wanted[0])))

    return _POINT_OR_BOX.sub(convert, text)


def _refuse_other_coordinates(turns: Sequence[Turn], writer: Context, reader: Context) -> None:
    has_coordinates = any(turn.role == "assistant" and _POINT_OR_BOX.search(turn.text) for turn in turns)
    if has_coordinates and list(writer.frames) != list(reader.frames):
        raise UserError(
            "the recorded turns have another model's coordinates; record them with this model and its pixel limits, "
            "or remove `completion`"
        )
