"""RefCOCO, RefCOCO+ and RefCOCOg: referring expressions for COCO's objects."""

import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from mmrl import LeftOut, Sample, UserError, read_rows
from mmrl_recipes._boxes import Item, LabelsOn, tidy
from mmrl_recipes.coco import CocoFile


def refcoco(
    refs: Path,
    annotations: Path | None = None,
    images: Path | None = None,
    split: str = "train",
    labels_on: LabelsOn = "auto",
) -> Iterator[Item]:
    """One row a sentence. `refs` is `refs(unc).p` or its JSON; `annotations` is by default its instances.json."""
    records = list(read_rows(refs)) if refs.suffix.lower().startswith(".json") else _unpickle(refs)
    data = CocoFile(annotations or refs.with_name("instances.json"), images)
    by_id, splits = {str(each.get("id")): each for each in data.annotations}, set()
    for number, ref in enumerate(records, start=1):
        origin = f"{refs}, reference {number}"
        try:
            splits.add(str(ref["split"]))
            if ref["split"] != split:
                yield LeftOut("references of other splits")
                continue
            annotation, sentences = by_id[str(ref["ann_id"])], [str(each["sent"]) for each in ref["sentences"]]
        except (KeyError, TypeError, UserError) as error:
            yield UserError(f"{origin}: it needs `split`, `sentences` and an `ann_id` of the annotations ({error})")
            continue
        if isinstance(scene := data.scene(str(annotation["image_id"]), [annotation], labels_on), UserError):
            yield scene
            continue
        for index, sentence in enumerate(sentences):
            name, box = f"{ref.get('ref_id', number)}-{index}", tidy(scene.things[0].box)
            yield Sample(id=name, task="grounding", images=[scene.image], question=sentence, answer=box, origin=origin)
    if split not in splits:
        raise UserError(f"{refs} has no split {split!r}; choose from {', '.join(sorted(splits))}")


class _DataOnly(pickle.Unpickler):
    """A pickle runs code only through the functions that it looks up, and this one finds none."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only plain data is loaded")


def _unpickle(path: Path) -> list[Any]:
    try:
        with path.open("rb") as file:
            return list(_DataOnly(file, encoding="latin1").load())
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise UserError(f"cannot read {path}: {error}") from None
