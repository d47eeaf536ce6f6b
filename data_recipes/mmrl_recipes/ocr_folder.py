"""Images, each with its text in a file beside it."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from mmrl import LeftOut, Sample, UserError, read_text
from mmrl_recipes._folders import IMAGES, files_in


def ocr_folder(root: Path) -> Iterator[Sample | LeftOut | UserError]:
    """`a.png` goes with `a.txt` or `a.gt.txt`, and so does `a.bin.png`."""
    texts = defaultdict(list)
    for file in files_in(root, {".txt"}):
        for name in {file.stem.lower(), Path(file.stem).stem.lower()}:
            texts[file.parent, name].append(file)
    unused = {file for files in texts.values() for file in files}
    for image in files_in(root, IMAGES):
        stem = image.stem.lower()
        # In `scan.1.png` the 1 tells it from `scan.2.png`; in `scan.bin.png` the bin does not.
        found = texts.get((image.parent, stem)) or texts.get((image.parent, re.sub(r"\.[a-z]+$", "", stem)), [])
        found = [file for file in found if file.name.lower().endswith(".gt.txt")] or found
        unused -= set(found)
        try:
            if len(found) > 1:
                raise UserError(f"{image}: {found[0].name} and {found[1].name} both fit it; remove one")
            if not found or not (text := read_text(found[0]).strip()):
                yield LeftOut("images whose text file is empty" if found else "images without a text file")
                continue
            name = image.relative_to(root).as_posix()
            yield Sample(id=name, task="ocr", images=[image], answer=text, origin=str(found[0]))
        except UserError as error:
            yield error
    yield LeftOut("text files without an image", len(unused))
