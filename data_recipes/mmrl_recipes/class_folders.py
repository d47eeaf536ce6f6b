"""A folder with one folder of images or videos for each class."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from mmrl import LeftOut, Sample, UserError
from mmrl_recipes._folders import refuse_mixed_splits
from mmrl_recipes.media_folder import media_folder

_MOST_CLASSES_NAMED = 100


def class_folders(root: Path, question: str = "Which class does this belong to?") -> Iterator[Sample | LeftOut]:
    """The prompt lists the classes, unless there are more than 100."""
    items = list(media_folder(root))
    names = sorted({each.id.partition("/")[0] for each in items if isinstance(each, Sample) and "/" in each.id})
    nested = {each.id.partition("/")[0] for each in items if isinstance(each, Sample) and each.id.count("/") > 1}
    refuse_mixed_splits(root, nested, root / "train")
    if len(names) < 2:
        raise UserError(f"{root} should hold a folder of media for each of two or more classes")
    choices = names if len(names) <= _MOST_CLASSES_NAMED else []
    for item in items:
        if isinstance(item, Sample) and "/" in item.id:
            task, name = "video_qa" if item.videos else "vqa", item.id.partition("/")[0]
            yield replace(item, task=task, question=question, answer=name, choices=choices, verifier={"kind": "class"})
        else:
            yield item if isinstance(item, LeftOut) else LeftOut("files outside any class's folder")
