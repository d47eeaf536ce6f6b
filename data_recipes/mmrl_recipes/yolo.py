"""YOLO: a YAML file of class names, and a text file of normalised boxes for each image."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import yaml

from mmrl import LeftOut, UserError, read_text
from mmrl_recipes._boxes import BoxTask, Item, Scene, Share, Thing, box_samples, numbers, turned
from mmrl_recipes._folders import IMAGES, child, files_in
from mmrl_recipes._headers import stored_shape


def yolo(
    config: Path,
    split: str = "train",
    task: BoxTask = "detection",
    classes: list[str] | None = None,
    absent: Share = 0.0,
    points: bool = False,
    labels_on: Literal["upright", "stored"] = "upright",
) -> Iterator[Item]:
    """`config` is the data set's YAML file, or its folder. As in Ultralytics, an image with no label file is empty."""
    config = child(config, "data.yaml", "dataset.yaml", "config.yaml") or config
    settings, names = _settings(config)
    if not settings.get(split):
        raise UserError(f"{config} has no split {split!r}")
    entries = settings[split] if isinstance(settings[split], list) else [settings[split]]
    images = [image for entry in entries for image in _images(config, str(settings.get("path") or "."), str(entry))]
    labels = {image: _label_file(image) for image in images}
    folders = {file.parent for file in labels.values() if file.is_file()}
    if images and not folders:
        raise UserError(f"no image has a label file; the first would be {labels[images[0]]}")
    if not any(entry.lower().endswith(".txt") for entry in map(str, entries)):  # a list of images takes only some
        found = {file for folder in folders for file in folder.glob("*.txt") if file.name != "classes.txt"}
        yield LeftOut("label files without an image", len(found.difference(labels.values())))
    scenes = (_scene(image, labels[image], names, labels_on, "kpt_shape" in settings) for image in images)
    yield from box_samples(scenes, task, list(dict.fromkeys(names.values())), classes, absent, points)


def _settings(config: Path) -> tuple[dict[str, Any], dict[int, str]]:
    try:
        settings = yaml.load(read_text(config), yaml.BaseLoader)  # all text, so a class called "no" stays that
        listed = settings["names"].items() if isinstance(settings["names"], dict) else enumerate(settings["names"])
        names = {int(number): name for number, name in listed}
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{config} is not valid YAML ({error})") from None
    except (KeyError, TypeError):
        raise UserError(f"{config} should list the classes under `names`") from None
    if isinstance(settings["names"], str) or not all(isinstance(name, str) for name in names.values()):
        raise UserError(f"{config} should list the classes under `names`")
    return settings, names


def _images(config: Path, base: str, entry: str) -> list[Path]:
    base, entry = base.replace("\\", "/"), entry.replace("\\", "/")
    # `path` often names a folder on the author's machine, and Roboflow writes a needless "../".
    places = [config.parent / base / entry, config.parent / entry, config.parent / entry.removeprefix("../")]
    place = next((each for each in places if each.exists()), places[0])
    if not place.is_file():
        return files_in(place, IMAGES)
    return [place.parent / line.strip().replace("\\", "/") for line in read_text(place).split("\n") if line.strip()]


def _label_file(image: Path) -> Path:
    before, found, after = image.as_posix().rpartition("/images/")
    file = (Path(before, "labels", after) if found else image).with_suffix(".txt")
    return next((each for each in (file, file.with_suffix(".TXT"), image.with_suffix(".txt")) if each.is_file()), file)


def _scene(image: Path, file: Path, names: dict[int, str], labels_on: str, has_keypoints: bool) -> Scene | UserError:
    place = file
    try:
        stored, orientation = stored_shape(image)
        size, things = stored[::-1] if orientation > 4 and labels_on == "upright" else stored, []
        for number, line in enumerate(read_text(file).split("\n") if file.is_file() else [], start=1):
            place = Path(f"{file}, line {number}")
            if line.strip():
                things.append(_thing(line.split()[: 5 if has_keypoints else None], names, size))
    except UserError as error:
        return UserError(f"{place}: {error}")
    scene = Scene(image.stem, image, things, str(file if file.is_file() else image))
    return turned(scene, stored, orientation) if labels_on == "stored" else scene


def _thing(cells: list[str], names: dict[int, str], size: tuple[int, int]) -> Thing:
    """From `class x y width height`, or from a class and a polygon."""
    kind, *values = numbers(cells, len(cells) if len(cells) > 5 and len(cells) % 2 else 5)
    if kind not in names:
        raise UserError(f"class {cells[0]} is not among the {len(names)} `names`")
    if not all(-0.01 <= value <= 1.01 for value in values):
        raise UserError(f"YOLO coordinates run from 0 to 1, not {' '.join(cells[1:9])}")
    if len(values) == 4:
        x, y, width, height = values
        values = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    xs, ys = ([min(max(value, 0.0), 1.0) * side for value in values[axis::2]] for axis, side in enumerate(size))
    return Thing(names[int(kind)], (min(xs), min(ys), max(xs), max(ys)))
