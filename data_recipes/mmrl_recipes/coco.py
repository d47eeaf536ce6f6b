"""COCO's instance annotations."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from mmrl import LeftOut, UserError, read_text
from mmrl_recipes._box_formats import BoxFormat, to_corners
from mmrl_recipes._boxes import (
    BoxTask,
    Item,
    LabelledBox,
    LabelledImage,
    LabelsOn,
    Share,
    box_samples,
    class_name,
    parse_numbers,
    with_upright_boxes,
)
from mmrl_recipes._folders import find_file
from mmrl_recipes._headers import stored_shape, upright_size
from mmrl_recipes._paths import takes_text_paths

# The masks' polygons are cut out before parsing: they are most of the file, and would take most of the time.
_POLYGONS = re.compile(r'"segmentation": ?\[[^"{}]*\]')


@takes_text_paths
def coco(
    annotations: Path,
    images: Path | None = None,
    task: BoxTask = "detection",
    classes: list[str] | None = None,
    absent: Share = 0.0,
    points: bool = False,
    labels_on: LabelsOn = "auto",
    box_format: BoxFormat | None = None,
) -> Iterator[Item]:
    """Yields rows for `task`. `images` is the folder of the image files; by default, that of the annotations.

    `box_format` is for a file whose boxes are not x, y, width and height in pixels, as COCO's are.
    """
    data = CocoFile(annotations, images, box_format)
    parents = [
        category_id for category_id in data.unused_parents() if data.class_names[category_id] not in (classes or [])
    ]
    for category_id in parents:
        yield LeftOut(f"category that has no boxes and is only the parent of others: {data.class_names[category_id]!r}")
    names = [name for category_id, name in data.class_names.items() if category_id not in parents]
    known_classes = list(dict.fromkeys(names))
    yield from box_samples(data.labelled_images(labels_on), task, known_classes, classes, absent, points)
    yield LeftOut("annotations of images that the file does not list", data.orphan_count)


class CocoFile:
    """A parsed annotation file. Ids are compared as text, since some tools write them as strings."""

    def __init__(
        self, path: Path, image_folder: Path | None, box_format: BoxFormat | None = None, with_polygons: bool = False
    ) -> None:
        self._box_format: BoxFormat = box_format or "xywh"
        self._path = path
        self._image_folder = image_folder or path.parent
        try:
            data = json.loads(read_text(path) if with_polygons else _POLYGONS.sub('"segmentation": 0', read_text(path)))
            self.class_names = {id_text(category["id"]): _class_name(category, path) for category in data["categories"]}
            self.keypoint_names = {
                id_text(category["id"]): category.get("keypoints") or [] for category in data["categories"]
            }
            self._parent_names = {
                id_text(category["id"]): class_name(category.get("supercategory")) for category in data["categories"]
            }
            self._images = {id_text(image["id"]): image for image in data["images"]}
            self.annotations: list[dict[str, Any]] = list(data["annotations"])
            orphans = [
                annotation for annotation in self.annotations if id_text(annotation["image_id"]) not in self._images
            ]
        except (json.JSONDecodeError, RecursionError) as error:
            raise UserError(f"{path} is not valid JSON ({error})") from None
        except (KeyError, TypeError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else "its structure differs"
            raise UserError(f"{path} is not a COCO file with images, annotations and categories: {problem}") from None
        self.orphan_count = len(orphans)
        if len(self._images) < len(data["images"]):
            raise UserError(f"{path}: two images have one id, so their boxes cannot be told apart; renumber them")
        if len(self.class_names) < len(data["categories"]):
            _refuse_clashing_categories(data["categories"], path)

    def unused_parents(self) -> list[str]:
        """Returns the ids of the categories that have no boxes, and that others name as their `supercategory`.

        Roboflow adds one, named after the project. Asking for it would teach that the objects are not there.
        """
        used = {id_text(annotation.get("category_id")) for annotation in self.annotations}
        parent_names = set(self._parent_names.values())
        ids = []
        for category_id, name in self.class_names.items():
            is_its_own_parent = self._parent_names[category_id] == name  # as COCO's "person" is
            if category_id not in used and name in parent_names and not is_its_own_parent:
                ids.append(category_id)
        return ids

    def labelled_images(self, labels_on: LabelsOn) -> Iterator[LabelledImage | UserError]:
        """Yields every image that the file lists, with all of its objects."""
        by_image = defaultdict(list)
        for annotation in self.annotations:
            by_image[id_text(annotation["image_id"])].append(annotation)
        for image_id in self._images:
            yield self.labelled_image(image_id, by_image[image_id], labels_on)

    def labelled_image(
        self, image_id: str, annotations: list[dict[str, Any]], labels_on: LabelsOn
    ) -> LabelledImage | UserError:
        """Returns one image with the objects of these annotations, or an error that names the image."""
        origin = f"{self._path}, image {image_id}"
        try:
            record = self._images[image_id]
            path = find_file(self._image_folder / str(record["file_name"]).strip().replace("\\", "/"))
            declared_size = parse_numbers([record.get("width") or 0, record.get("height") or 0], 2)
            image_size = partial(_labelled_size, path, declared_size, labels_on)
            objects = [self._labelled_box(annotation, image_size) for annotation in annotations]
            return with_upright_boxes(LabelledImage(image_id, path, objects, origin), declared_size, labels_on)
        except KeyError as error:
            return UserError(f"{origin}: {error} is missing")
        except UserError as error:
            return UserError(f"{origin}: {error}")

    def _labelled_box(self, annotation: dict[str, Any], image_size: Callable[[], tuple[float, ...]]) -> LabelledBox:
        box = to_corners(parse_numbers(annotation["bbox"], 4), self._box_format, image_size)
        name = self.class_names.get(id_text(annotation["category_id"]))
        if name is None:
            raise UserError(f"category {annotation['category_id']} is not among the file's `categories`")
        crowd, area = parse_numbers([annotation.get("iscrowd") or 0, annotation.get("area") or 0], 2)
        return LabelledBox(name, box, bool(crowd), area or None)


def id_text(value: Any) -> str:
    """Returns an id as text. A table with an empty cell turns the id 7 into 7.0."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value).strip()


def _labelled_size(path: Path, declared_size: tuple[float, ...], labels_on: LabelsOn) -> tuple[float, ...]:
    """Returns the width and height that normalised boxes are shares of."""
    if all(declared_size):
        return declared_size
    stored_size, orientation = stored_shape(path)
    return stored_size if labels_on == "stored" else upright_size(stored_size, orientation)


def _refuse_clashing_categories(categories: list[dict[str, Any]], path: Path) -> None:
    names: dict[str, str] = {}
    for category in categories:
        name = _class_name(category, path)
        earlier = names.setdefault(id_text(category["id"]), name)
        if earlier != name:
            raise UserError(f"{path}: the categories {earlier!r} and {name!r} have one id; renumber one of them")


def _class_name(category: dict[str, Any], path: Path) -> str:
    name = class_name(category["name"])
    if not name:
        raise UserError(f"{path}: category {category['id']} has no name; give it one")
    return name
