"""RefCOCO, RefCOCO+ and RefCOCOg: referring expressions for COCO's objects."""

import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from mmrl import LeftOut, Sample, UserError, read_rows
from mmrl_recipes._boxes import Item, LabelsOn, round_coordinates
from mmrl_recipes.coco import CocoFile


def refcoco(
    refs: Path,
    annotations: Path | None = None,
    images: Path | None = None,
    split: str = "train",
    labels_on: LabelsOn = "auto",
) -> Iterator[Item]:
    """Yields a grounding row for each sentence.

    `refs` is `refs(unc).p`, or the same as JSON. `annotations` is by default the instances.json beside it.
    """
    references = list(read_rows(refs)) if refs.suffix.lower().startswith(".json") else _unpickle(refs)
    data = CocoFile(annotations or refs.with_name("instances.json"), images)
    annotations_by_id = {str(annotation.get("id")): annotation for annotation in data.annotations}
    splits = set()
    for number, reference in enumerate(references, start=1):
        origin = f"{refs}, reference {number}"
        try:
            splits.add(str(reference["split"]))
            if reference["split"] != split:
                yield LeftOut("references of other splits")
                continue
            annotation = annotations_by_id[str(reference["ann_id"])]
            sentences = [str(sentence["sent"]) for sentence in reference["sentences"]]
        except (KeyError, TypeError, UserError) as error:
            yield UserError(f"{origin}: it needs `split`, `sentences` and an `ann_id` of the annotations ({error})")
            continue
        image = data.labelled_image(str(annotation["image_id"]), [annotation], labels_on)
        if isinstance(image, UserError):
            yield image
            continue
        for index, sentence in enumerate(sentences):
            yield Sample(
                id=f"{reference.get('ref_id', number)}-{index}",
                task="grounding",
                images=[image.path],
                question=sentence,
                answer=round_coordinates(image.objects[0].box),
                origin=origin,
            )
    if split not in splits:
        raise UserError(f"{refs} has no split {split!r}; choose from {', '.join(sorted(splits))}")


class _DataOnlyUnpickler(pickle.Unpickler):
    """Loads only plain data. A pickle runs code through the functions that it looks up, and this one finds none."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only plain data is loaded")


def _unpickle(path: Path) -> list[Any]:
    try:
        with path.open("rb") as file:
            return list(_DataOnlyUnpickler(file, encoding="latin1").load())
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise UserError(f"cannot read {path}: {error}") from None
