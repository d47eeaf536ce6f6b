"""COCO's instance annotations."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mmrl import LeftOut, UserError, read_text
from mmrl_recipes._boxes import BoxTask, Item, LabelsOn, Scene, Share, Thing, box_samples, numbers, upright

# Most of the file, and most of the time that parsing it would take.
_POLYGONS = re.compile(r'"segmentation": ?\[[^"{}]*\]')


def coco(
    annotations: Path,
    images: Path | None = None,
    task: BoxTask = "detection",
    classes: list[str] | None = None,
    absent: Share = 0.0,
    points: bool = False,
    labels_on: LabelsOn = "auto",
) -> Iterator[Item]:
    """`images` is the folder of the image files; by default, that of the annotations."""
    data = CocoFile(annotations, images)
    scenes = (data.scene(image, found, labels_on) for image, found in data.by_image())
    yield from box_samples(scenes, task, list(dict.fromkeys(data.names.values())), classes, absent, points)
    yield LeftOut("annotations of images that the file does not list", data.orphans)


class CocoFile:
    """Ids are compared as text, since some tools write them as strings."""

    def __init__(self, path: Path, folder: Path | None) -> None:
        self._path, self._folder = path, folder or path.parent
        try:
            data = json.loads(_POLYGONS.sub('"segmentation": 0', read_text(path)))
            self.names = {str(each["id"]): _name(each, path) for each in data["categories"]}
            self.images = {str(each["id"]): each for each in data["images"]}
            self.annotations: list[dict[str, Any]] = list(data["annotations"])
            self.orphans = sum(str(each["image_id"]) not in self.images for each in self.annotations)
        except (json.JSONDecodeError, RecursionError) as error:
            raise UserError(f"{path} is not valid JSON ({error})") from None
        except (KeyError, TypeError) as error:
            lack = f"it lacks {error}" if isinstance(error, KeyError) else "its structure differs"
            raise UserError(f"{path} is not a COCO file with images, annotations and categories: {lack}") from None
        if len(self.images) < len(data["images"]):
            raise UserError(f"{path}: two images have one id, so their boxes cannot be told apart; renumber them")

    def by_image(self) -> Iterator[tuple[str, list[dict[str, Any]]]]:
        found = defaultdict(list)
        for annotation in self.annotations:
            found[str(annotation["image_id"])].append(annotation)
        return ((image, found[image]) for image in self.images)

    def scene(self, image_id: str, annotations: list[dict[str, Any]], labels_on: LabelsOn) -> Scene | UserError:
        origin = f"{self._path}, image {image_id}"
        try:
            image = self.images[image_id]
            path = self._folder / str(image["file_name"]).replace("\\", "/")
            declared = numbers([image.get("width") or 0, image.get("height") or 0], 2)
            return upright(Scene(image_id, path, list(map(self._thing, annotations)), origin), declared, labels_on)
        except KeyError as error:
            return UserError(f"{origin}: {error} is missing")
        except UserError as error:
            return UserError(f"{origin}: {error}")

    def _thing(self, annotation: dict[str, Any]) -> Thing:
        left, top, width, height = numbers(annotation["bbox"], 4)
        if (name := self.names.get(str(annotation["category_id"]))) is None:
            raise UserError(f"category {annotation['category_id']} is not among the file's `categories`")
        crowd, area = numbers([annotation.get("iscrowd") or 0, annotation.get("area") or 0], 2)
        return Thing(name, (left, top, left + width, top + height), bool(crowd), area or None)


def _name(category: dict[str, Any], path: Path) -> str:
    if category["name"] is None or not (name := " ".join(str(category["name"]).split())):
        raise UserError(f"{path}: category {category['id']} has no name; give it one")
    return name
