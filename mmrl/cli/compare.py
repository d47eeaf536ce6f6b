"""`mmrl compare` prints the paired differences between runs, or between steps of one run."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from mmrl.core.console import printable
from mmrl.core.errors import UserError
from mmrl.reporting.comparison import compare
from mmrl.reporting.evaluated_steps import find_evaluated_steps
from mmrl.reporting.tables import comparison_table


def print_comparison(names: Sequence[str], metric: str, as_json: bool) -> None:
    """A single name is compared with its run's step 0."""
    if len(names) == 1:
        (only,) = find_evaluated_steps(names)
        run = only.name.rpartition("@")[0] or only.evaluation.run
        names = [f"{run}@0", *names]
    compared = find_evaluated_steps(names)
    folders = [evaluated.evaluation.folder.resolve() for evaluated in compared]
    for evaluated, folder in zip(compared, folders, strict=True):
        if folders.count(folder) > 1:
            raise UserError(f"{evaluated.name} would be compared with itself; name another run, or a step as RUN@STEP")
    comparison = compare(compared, metric)
    print(json.dumps(asdict(comparison)) if as_json else printable(comparison_table(comparison)))
