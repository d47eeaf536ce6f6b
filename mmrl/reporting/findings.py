"""Says in words what a result is worth. The terminal, the report and the model card all use these sentences."""

from mmrl.reporting.comparison import Result


def gain(result: Result) -> str:
    """Learning the answer's form shows as a gain too, so the rows that could not be read before are told apart."""
    if result.from_unreadable is None or result.from_wrong is None:
        return ""
    return (
        f"Of the difference of {result.difference:+.3f}, {result.from_unreadable:+.3f} is on the "
        f"{result.unreadable_before:,} rows that were unreadable, and {result.from_wrong:+.3f} on those that were "
        "wrong, less any losses."
    )


def constant(result: Result, with_answer: bool = True) -> str:
    if result.constant is None:
        return ""
    answer = f", {result.constant_answer[:60]!r}," if with_answer and result.constant_answer else ""
    verdict = "" if result.beats_constant else " The model is not clearly above that."
    return f"The best constant answer{answer} earns {result.constant:.3f}.{verdict}"


def left_out(unscored: int, bad_rows: int, unshared: int = 0) -> str:
    counts = {"unscored": unscored, "bad": bad_rows, "missing or unscored for another model": unshared}
    listed = [f"{count:,} {reason}" for reason, count in counts.items() if count]
    return f"Rows left out: {', '.join(listed)}." if listed else ""
