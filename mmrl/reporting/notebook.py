"""How samples, groups, metrics and runs draw themselves in Jupyter."""

import html
from dataclasses import replace
from pathlib import Path

from markupsafe import Markup
from PIL.Image import Image

from mmrl.core.frame import Frame
from mmrl.core.group import Completion, Context, Group
from mmrl.core.registry import TASKS
from mmrl.core.sample import Sample
from mmrl.core.task import Task, makes_problems
from mmrl.data.images import load_image
from mmrl.reporting.html import render
from mmrl.reporting.report import report_html
from mmrl.run.gallery_items import GalleryItem, gallery_item
from mmrl_rewards import extract_answer

_CELL_BYTES = 7_000_000  # of which the plotting library takes 5
_MOST_GROUPS = 16


class DrawnGroups(list[Group]):
    def _repr_html_(self) -> str:
        return groups_html(self)


class Metrics(dict[str, float]):
    def _repr_html_(self) -> str:
        return render("metrics.html", metrics=self)


def run_html(folder: Path) -> str:
    """In a frame of its own, so that the report's scripts and styles stay out of the notebook's."""
    return render("frame.html", page=Markup(html.escape(report_html([folder], _CELL_BYTES))))


def groups_html(groups: list[Group]) -> str:
    shown = list(map(_exhibit, groups[:_MOST_GROUPS]))
    return render("cell.html", groups=shown, left_out=len(groups) - len(shown))


def sample_html(sample: Sample) -> str:
    """With its label drawn on, in the image's own pixels, if its task can do that."""
    task, question = _task(sample), "\n".join(each.content for each in sample.messages) or sample.question
    question = "\n".join([question, *(f"- {choice}" for choice in sample.choices)])
    try:
        sample = replace(sample, images=list(map(load_image, sample.images)))
        frames = [Frame.of(image.size, image.size) for image in sample.images]
        frames += [Frame(duration=video.duration()) for video in sample.videos]
        context = Context(task.Options.model_validate(sample.verifier), frames=frames)
        label = [Completion("", answer=extract_answer(task.target(sample, context)))] if sample.labelled else []
    except Exception as error:
        shown = gallery_item(Group(sample, Context(None), [], question), Task())
        shown.fault = f"{type(error).__name__}: {error}"
    else:
        shown = gallery_item(Group(sample, context, label, question), task)
    return render("sample.html", sample=shown)


def _exhibit(group: Group) -> GalleryItem:
    task, sample = _task(group.sample), group.sample
    if not all(isinstance(image, Image) for image in sample.images):  # an evaluation keeps only the row's own files
        if makes_problems(task):
            return gallery_item(replace(group, sample=replace(sample, images=[])), task)
        group = replace(group, sample=replace(sample, images=list(map(load_image, sample.images))))
    return gallery_item(group, task)


def _task(sample: Sample) -> Task:
    return TASKS.get(sample.task)() if sample.task in TASKS.names() else Task()
