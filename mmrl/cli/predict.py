"""`mmrl predict` writes a model's answers as rows, and can also draw them and write them as COCO results."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mmrl.cli.coco_results import CocoResults
from mmrl.core.console import printable
from mmrl.core.errors import UserError
from mmrl.core.sample import Sample
from mmrl.data.writing import check_destination, write_samples
from mmrl.distributed.cluster import Cluster, join
from mmrl.prediction import Predictor, TrainedModel
from mmrl.reporting.drawings import Drawings
from mmrl.rollout.answers import CUT_OFF, ERROR_COLUMN


@dataclass(frozen=True)
class Outputs:
    rows: Path
    drawings: Path | None
    coco_annotations: Path | None
    force: bool

    @property
    def coco_results(self) -> Path:
        return self.rows.with_name(f"{self.rows.stem}_coco.json")


def write_predictions(
    model: TrainedModel, inputs: list[Path], task: str | None, question: str | None, outputs: Outputs
) -> None:
    """Raises UserError at the end if some rows were skipped. The others have been written by then."""
    cluster = join(model.config.distributed.timeout)
    with cluster.sync_errors():
        _check_outputs(outputs, inputs, cluster)
    predictor = Predictor(model, inputs, task, question)
    coco = CocoResults(outputs.coco_annotations, predictor.source) if outputs.coco_annotations else None
    drawings = Drawings(outputs.drawings, predictor.source) if outputs.drawings else None
    counts = Counter[str]()

    def usable_rows() -> Iterator[Sample]:
        for row in predictor.rows(drawings.save if drawings else None):
            if row.completion is None:
                counts["skipped"] += 1
                continue
            counts["written"] += 1
            counts["unread"] += not row.labelled
            counts["cut off"] += row.extra.get(ERROR_COLUMN) == CUT_OFF
            if coco:
                coco.add(row)
            yield row
        if not counts["written"]:
            raise UserError("no row could be used; each is listed above with how to fix it")

    if cluster.is_main:
        write_samples(usable_rows(), outputs.rows)
        _summarise(counts, outputs, coco)
    else:
        for _ in usable_rows():
            pass
    if counts["skipped"]:
        total = len(predictor.source)
        raise UserError(
            f"{counts['skipped']:,} of {total:,} rows were skipped; each is listed above with how to fix it"
        )


def _check_outputs(outputs: Outputs, inputs: list[Path], cluster: Cluster) -> None:
    """Fails before the model has run on anything."""
    if not cluster.is_main:
        return
    check_destination(outputs.rows, outputs.force)
    if outputs.rows.exists() and any(path.exists() and path.samefile(outputs.rows) for path in inputs):
        raise UserError(f"{outputs.rows} is also the input, whose rows would be lost; choose another name")
    if outputs.coco_annotations:
        check_destination(outputs.coco_results, outputs.force)
    folder = outputs.drawings
    if folder is None:
        return
    if any(path.is_dir() and folder.resolve().is_relative_to(path.resolve()) for path in inputs):
        raise UserError(f"--draw: the drawings in {folder} would be read as input next time; choose another folder")
    if folder.exists() and (not folder.is_dir() or (any(folder.iterdir()) and not outputs.force)):
        raise UserError(f"--draw: {folder} already exists; choose a new folder, or draw into it with --force")


def _summarise(counts: Counter[str], outputs: Outputs, coco: CocoResults | None) -> None:
    lines = [f"Wrote {counts['written']:,} row(s) to {outputs.rows}."]
    if counts["unread"]:
        lines.append(f"No `answer` can be read in {counts['unread']:,} of them; `{ERROR_COLUMN}` says why.")
    if counts["cut off"]:
        lines.append(
            f"The token limit was reached in {counts['cut off']:,}; to raise it, --set rollout.max_new_tokens=N."
        )
    if outputs.drawings:
        lines.append(f"The drawings are in {outputs.drawings}.")
    if coco:
        lines += coco.write(outputs.coco_results)
    print(printable("\n".join(lines)))
