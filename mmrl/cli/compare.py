"""`mmrl compare` prints the paired differences between runs, or between steps of one run."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from mmrl.core.console import printable
from mmrl.core.errors import UserError
from mmrl.reporting.comparison import compare
from mmrl.reporting.entrants import find_entrants
from mmrl.reporting.tables import comparison_table


def print_comparison(names: Sequence[str], metric: str, as_json: bool) -> None:
    """A single name is compared with its run's step 0."""
    if len(names) == 1:
        (only,) = find_entrants(names)
        run = only.name.rpartition("@")[0] or only.evaluation.run
        names = [f"{run}@0", *names]
    entrants = find_entrants(names)
    folders = [entrant.evaluation.folder.resolve() for entrant in entrants]
    for entrant, folder in zip(entrants, folders, strict=True):
        if folders.count(folder) > 1:
            raise UserError(f"{entrant.name} would be compared with itself; name another run, or a step as RUN@STEP")
    comparison = compare(entrants, metric)
    print(json.dumps(asdict(comparison)) if as_json else printable(comparison_table(comparison)))
