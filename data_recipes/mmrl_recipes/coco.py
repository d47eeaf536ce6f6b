"""COCO's instance annotations."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mmrl import LeftOut, UserError, read_text
from mmrl_recipes._boxes import (
    BoxTask,
    Item,
    LabelledBox,
    LabelledImage,
    LabelsOn,
    Share,
    box_samples,
    parse_numbers,
    with_upright_boxes,
)

# The masks' polygons are cut out before parsing: they are most of the file, and would take most of the time.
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
    """Yields rows for `task`. `images` is the folder of the image files; by default, that of the annotations."""
    data = CocoFile(annotations, images)
    known_classes = list(dict.fromkeys(data.class_names.values()))
    yield from box_samples(data.labelled_images(labels_on), task, known_classes, classes, absent, points)
    yield LeftOut("annotations of images that the file does not list", data.orphan_count)


class CocoFile:
    """A parsed annotation file. Ids are compared as text, since some tools write them as strings."""

    def __init__(self, path: Path, image_folder: Path | None) -> None:
        self._path = path
        self._image_folder = image_folder or path.parent
        try:
            data = json.loads(_POLYGONS.sub('"segmentation": 0', read_text(path)))
            self.class_names = {str(category["id"]): _class_name(category, path) for category in data["categories"]}
            self._images = {str(image["id"]): image for image in data["images"]}
            self.annotations: list[dict[str, Any]] = list(data["annotations"])
            orphans = [annotation for annotation in self.annotations if str(annotation["image_id"]) not in self._images]
        except (json.JSONDecodeError, RecursionError) as error:
            raise UserError(f"{path} is not valid JSON ({error})") from None
        except (KeyError, TypeError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else "its structure differs"
            raise UserError(f"{path} is not a COCO file with images, annotations and categories: {problem}") from None
        self.orphan_count = len(orphans)
        if len(self._images) < len(data["images"]):
            raise UserError(f"{path}: two images have one id, so their boxes cannot be told apart; renumber them")

    def labelled_images(self, labels_on: LabelsOn) -> Iterator[LabelledImage | UserError]:
        """Yields every image that the file lists, with all of its objects."""
        by_image = defaultdict(list)
        for annotation in self.annotations:
            by_image[str(annotation["image_id"])].append(annotation)
        for image_id in self._images:
            yield self.labelled_image(image_id, by_image[image_id], labels_on)

    def labelled_image(
        self, image_id: str, annotations: list[dict[str, Any]], labels_on: LabelsOn
    ) -> LabelledImage | UserError:
        """Returns one image with the objects of these annotations, or an error that names the image."""
        origin = f"{self._path}, image {image_id}"
        try:
            record = self._images[image_id]
            path = self._image_folder / str(record["file_name"]).replace("\\", "/")
            declared_size = parse_numbers([record.get("width") or 0, record.get("height") or 0], 2)
            objects = [self._labelled_box(annotation) for annotation in annotations]
            return with_upright_boxes(LabelledImage(image_id, path, objects, origin), declared_size, labels_on)
        except KeyError as error:
            return UserError(f"{origin}: {error} is missing")
        except UserError as error:
            return UserError(f"{origin}: {error}")

    def _labelled_box(self, annotation: dict[str, Any]) -> LabelledBox:
        left, top, width, height = parse_numbers(annotation["bbox"], 4)
        name = self.class_names.get(str(annotation["category_id"]))
        if name is None:
            raise UserError(f"category {annotation['category_id']} is not among the file's `categories`")
        crowd, area = parse_numbers([annotation.get("iscrowd") or 0, annotation.get("area") or 0], 2)
        return LabelledBox(name, (left, top, left + width, top + height), bool(crowd), area or None)


def _class_name(category: dict[str, Any], path: Path) -> str:
    name = " ".join(str(category["name"]).split())
    if category["name"] is None or not name:
        raise UserError(f"{path}: category {category['id']} has no name; give it one")
    return name
