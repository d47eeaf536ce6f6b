"""One HTML file with the curves and the gallery of one or more runs. It loads nothing from anywhere."""

import base64
import hashlib
import importlib.resources
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import chain, zip_longest
from pathlib import Path
from random import Random
from typing import TypeVar

from markupsafe import Markup

from mmrl.core.errors import UserError
from mmrl.reporting.curves import panels
from mmrl.reporting.html import asset, render
from mmrl.reporting.stored_run import StoredRun
from mmrl.run.folder import replace_file
from mmrl.run.gallery_items import GalleryItem

_Item = TypeVar("_Item")
_MOST_BYTES = 19_000_000
_MARK = b'<meta name="generator" content="mmrl">'


@dataclass(frozen=True)
class _Card:
    html: Markup
    held_out: bool
    order: tuple[int, str, int]


def write_report(folders: Sequence[Path], file: Path | None = None) -> Path:
    page = report_html(folders).encode()
    file = file or folders[0] / ("report.html" if len(folders) == 1 else "comparison.html")
    try:
        if file.exists() and (not file.is_file() or _MARK not in file.read_bytes()[:1000]):
            raise UserError(f"{file} exists and is not a report; move it, or name another file with -o")
        file.parent.mkdir(parents=True, exist_ok=True)
        replace_file(file, page)
    except OSError as error:
        raise UserError(f"cannot write {file} ({error.strerror}); name another file with -o") from None
    return file


def report_html(folders: Sequence[Path], most_bytes: int = _MOST_BYTES) -> str:
    runs = [StoredRun.read(folder, name) for folder, name in _named(folders).items()]
    shown = panels(runs)
    plotly = (importlib.resources.files("plotly") / "package_data/plotly.min.js").read_text(encoding="utf-8")
    scripts = [Markup(plotly), Markup(asset("report.js"))]
    values = {
        "runs": runs,
        "sources": sorted({panel.source for panel in shown} - {""}),
        "data": {
            "runs": [{"name": run.name, "stage_ends": run.stage_ends} for run in runs],
            "panels": list(map(asdict, shown)),
        },
        "scripts": scripts,
        "hashes": [base64.b64encode(hashlib.sha256(each.encode()).digest()).decode() for each in scripts],
    }
    room = most_bytes - len(render("report.html", **values, cards=[], left_out=0).encode())
    cards, left_out = [], 0
    for card in _in_turn([_cards(run, len(runs) > 1) for run in runs]):
        if (size := len(card.html.encode()) + 1) > room:
            left_out += 1
        else:
            cards.append(card)
            room -= size
    return render("report.html", **values, cards=sorted(cards, key=lambda card: card.order), left_out=left_out)


def _named(folders: Sequence[Path]) -> dict[Path, str]:
    """By as much of their paths as tells them apart."""
    whole = {folder.resolve(): folder for folder in folders}
    if len({each.name for each in whole}) == len(whole):
        return {given: each.name for each, given in whole.items()}
    return {given: os.path.relpath(each, os.path.commonpath(list(whole))) for each, given in whole.items()}


def _cards(run: StoredRun, is_named: bool) -> Iterator[_Card]:
    """Those that matter most come first, so that any number of them covers all sources and the whole run."""
    training: list[GalleryItem] = []
    held_out: dict[tuple[int, str, str], list[GalleryItem]] = defaultdict(list)
    stage_ends = run.stage_ends
    for each in run.exhibits():
        if each.row is None:
            training.append(each)
            continue
        # Of a row's evaluations, the first, the latest and those at a stage's end stay.
        series = held_out[each.row, each.source, each.id]
        if series and (series[-1].step == each.step or (len(series) > 1 and series[-1].step not in stage_ends)):
            series.pop()
        series.append(each)
    Random(0).shuffle(training)
    ends = {min(each.step for each in training), max(each.step for each in training)} if training else set()
    training.sort(key=lambda each: each.step not in ends)
    name = run.name if is_named else ""
    rows = (
        _Card(Markup(render("held_out.html", series=held_out[key], run=name)), True, (0, key[1], key[0]))
        for key in sorted(held_out)
    )
    groups = (
        _Card(Markup(render("group.html", group=each, run=name)), False, (-each.step, each.source, 0))
        for each in training
    )
    return _in_turn([rows, groups])


def _in_turn(streams: Sequence[Iterator[_Item]]) -> Iterator[_Item]:
    return (each for each in chain.from_iterable(zip_longest(*streams)) if each is not None)
