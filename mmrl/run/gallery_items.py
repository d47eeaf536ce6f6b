"""A group as the gallery shows it. It holds its own pictures, so showing it needs neither the data nor the task."""

import base64
import io
import math
from collections import Counter
from typing import Literal

from PIL import Image
from pydantic import BaseModel
from rapidfuzz.distance import Levenshtein

from mmrl.core.console import printable
from mmrl.core.group import Completion, Group
from mmrl.core.task import Task, timeout_for
from mmrl.core.worker import Worker
from mmrl.data.images import load_image

_PIXELS, _LONGEST_SIDE = 320 * 256, 960
_MOST_MEDIA, _MOST_DRAWINGS = 12, 16
_LONGEST_TEXT = 2000
_WORKER = Worker()


class Still(BaseModel):
    picture: str  # WebP in base 64
    time: float | None = None


class Answer(BaseModel):
    """All of a group's completions that have one text and one reward."""

    text: str
    count: int
    reward: float
    accuracy: float
    advantage: float
    parts: dict[str, float]
    remarks: list[str]
    picture: str = ""
    diff: list[tuple[Literal["same", "surplus", "missing"], str]] = []


class GalleryItem(BaseModel):
    version: Literal[1] = 1
    step: int = 0
    row: int | None = None  # in its evaluation source; None in training
    source: str
    task: str
    id: str
    prompt: str
    target: str = ""
    media: list[list[Still]] = []  # a list for each image and video
    answers: list[Answer] = []  # the best first
    fault: str = ""  # why a picture is missing

    @property
    def reward(self) -> float:
        return sum(each.reward * each.count for each in self.answers) / (sum(each.count for each in self.answers) or 1)


def gallery_item(group: Group, task: Task) -> GalleryItem:
    """Never raises for a task's or a file's fault, since a picture must not cost a run."""
    sample, best_first = group.sample, sorted(group.completions, key=lambda each: -each.reward)
    counts = Counter((each.text, each.reward) for each in best_first)
    distinct = {(each.text, each.reward): each for each in best_first}
    source, name, row, prompt = map(_short, (str(sample.source), sample.task, str(sample.id), group.prompt))
    answers = [_answer(each, counts[key]) for key, each in distinct.items()]
    shown = GalleryItem(source=source, task=name, id=row, prompt=prompt, answers=answers)
    try:
        shown.media = _media(group)
        if sample.labelled:
            shown.target = _short(task.target(sample, group.context))
        pairs = list(zip(answers, distinct.values(), strict=True))
        del pairs[_MOST_DRAWINGS // 2 : -_MOST_DRAWINGS // 2]
        for answer, completion in pairs:
            _illustrate(answer, _drawn(task, group, completion.answer or ""))
    except Exception as error:
        if sample.labelled or not isinstance(error, ValueError):  # which is how a task asks for a label
            shown.fault = _short(f"{type(error).__name__}: {error}")
    return shown


def _drawn(task: Task, group: Group, answer: str) -> Image.Image | tuple[str, str] | None:
    """An answer that can hang the verifier can hang `draw` too."""
    timeout = timeout_for(task, group.sample, group.context.options)
    if timeout is None or type(task).draw is Task.draw:
        return task.draw(group.sample, answer, group.context)
    return _WORKER.call(timeout, task.draw, group.sample, answer, group.context)


def _answer(completion: Completion, count: int) -> Answer:
    remarks = {
        "given": completion.given,
        "cut off": completion.truncated,
        "does not parse": not completion.parsed and not completion.error,
        completion.error or "": bool(completion.error),
    }
    return Answer(
        text=_short(completion.text),
        count=count,
        reward=completion.reward,
        accuracy=completion.accuracy,
        advantage=completion.advantage,
        parts={_short(name): value for name, value in completion.parts.items()},
        remarks=[_short(remark) for remark, holds in remarks.items() if holds],
    )


def _media(group: Group) -> list[list[Still]]:
    images, videos = group.sample.images, group.sample.videos[:_MOST_MEDIA]
    media = [[Still(picture=_encoded(load_image(image)))] for image in images[:_MOST_MEDIA]]
    # No more frames than the model got, or the strip would show what it could not have known.
    seen = min((len(frame.times) for frame in group.context.frames if frame.times), default=8)
    for video in videos:
        stills = video.stills(min(seen, 8 if len(videos) == 1 else 2))
        media.append([Still(picture=_encoded(still), time=time) for time, still in stills])
    return media


def _illustrate(answer: Answer, drawn: Image.Image | tuple[str, str] | None) -> None:
    if isinstance(drawn, Image.Image):
        answer.picture = _encoded(load_image(drawn))
    elif drawn is not None:
        given, true = map(_short, drawn)
        for edit in Levenshtein.opcodes(given, true):
            own, wanted = given[edit.src_start : edit.src_end], true[edit.dest_start : edit.dest_end]
            if edit.tag == "equal":
                answer.diff.append(("same", own))
                continue
            answer.diff += [("surplus", own)] if own else []
            answer.diff += [("missing", wanted)] if wanted else []


def _encoded(image: Image.Image) -> str:
    scale = min(1.0, math.sqrt(_PIXELS / (image.width * image.height)), _LONGEST_SIDE / max(image.size))
    file, size = io.BytesIO(), (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
    image.resize(size, reducing_gap=2).save(file, "WEBP", quality=70, method=2)
    return base64.b64encode(file.getvalue()).decode()


def _short(text: str) -> str:
    """Without its middle, since the answer comes at the end."""
    half, excess = _LONGEST_TEXT // 2, len(text) - _LONGEST_TEXT
    return printable(f"{text[:half]} [... {excess:,} characters ...] {text[-half:]}" if excess > 0 else text)
