"""Pascal VOC: one XML file for each image."""

from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

from defusedxml import DefusedXmlException, ElementTree

from mmrl import LeftOut, UserError, read_text
from mmrl_recipes._boxes import BoxTask, Item, LabelsOn, Scene, Share, Thing, box_samples, numbers, upright
from mmrl_recipes._folders import IMAGES, ByName, child, files_in


def voc(
    root: Path | None = None,
    annotations: Path | None = None,
    images: Path | None = None,
    split: str | None = None,
    task: BoxTask = "detection",
    classes: list[str] | None = None,
    absent: Share = 0.0,
    points: bool = False,
    labels_on: LabelsOn = "auto",
) -> Iterator[Item]:
    """Give its `root`, or its folders of `annotations` and `images`. A difficult object counts as a crowd."""
    if (root := root or (annotations and annotations.parent)) is None:
        raise UserError("give `root`, the data set's folder")
    annotations = annotations or child(root, "Annotations") or root
    pictures = ByName(images or child(root, "JPEGImages", "images") or annotations, IMAGES)
    files = files_in(annotations, {".xml"})
    scenes = {file: _scene(file, pictures, labels_on) for file in files}
    # Classes come from every split, so that all splits ask the same question.
    known = sorted({thing.label for scene in scenes.values() if isinstance(scene, Scene) for thing in scene.things})
    chosen = list(scenes.values())
    if split:
        by_stem, listed = {file.stem: scene for file, scene in scenes.items()}, _listed(root, split)
        chosen = [
            by_stem.get(name) or UserError(f"{annotations} has no {name}.xml, which {split} lists") for name in listed
        ]
        yield LeftOut("images of other splits", len(by_stem.keys() - set(listed)))
    else:
        yield LeftOut("images without an XML file", max(0, len(pictures.paths) - len(files)))
    yield from box_samples(chosen, task, known, classes, absent, points)


def _listed(root: Path, split: str) -> list[str]:
    folder = child(child(root, "ImageSets") or root, "Main") or root / "ImageSets/Main"
    if (file := child(folder, f"{split}.txt")) is None:
        raise UserError(f"split: {folder} has no {split}.txt")
    return [line.strip() for line in read_text(file).split("\n") if line.strip()]


def _scene(file: Path, pictures: ByName, labels_on: LabelsOn) -> Scene | UserError:
    try:
        tree = _parse(file)
        image = pictures.find(file.stem, PureWindowsPath(tree.findtext("filename", "").strip()).name)
        declared = numbers([tree.findtext(f"size/{side}", "").strip() or 0 for side in ("width", "height")], 2)
        return upright(
            Scene(file.stem, image, list(map(_thing, tree.findall("object"))), str(file)), declared, labels_on
        )
    except DefusedXmlException:
        return UserError(f"{file}: XML entities are not expanded; write their text out")
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        return UserError(f"{file}: {error}")


def _parse(file: Path) -> Any:
    try:
        text: str | bytes = read_text(file).lstrip()  # Windows tools save UTF-16 under a declaration of UTF-8
    except UserError:
        text = file.read_bytes()  # its declaration may name an older encoding
    tree = ElementTree.fromstring(text)
    if tree.tag != "annotation":
        raise UserError(f"a VOC file starts with <annotation>, not <{tree.tag}>")
    return tree


def _thing(element: Any) -> Thing:
    if not (name := element.findtext("name", "").strip()):
        raise UserError("an <object> has no <name>")
    box = numbers([element.findtext(f"bndbox/{side}") for side in ("xmin", "ymin", "xmax", "ymax")], 4)
    return Thing(name, box, crowd=element.findtext("difficult", "").strip().lower() in ("1", "true"))
