"""Shows reward, speed and time left: as a live bar in a terminal or a notebook, and as plain lines elsewhere."""

import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from statistics import fmean
from typing import Any

import rich.progress

from mmrl.core.console import in_a_notebook, show_line
from mmrl.reporting.html import render


class Progress:
    """Shows nothing."""

    def update(self, metrics: Mapping[str, float]) -> None:
        pass

    @contextmanager
    def evaluating(self, rows: int) -> Iterator[Callable[[int], None]]:
        yield lambda _: None


class _Lines(Progress):
    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._seconds: deque[float] = deque(maxlen=10)

    def update(self, metrics: Mapping[str, float]) -> None:
        step = int(metrics["step"])
        if "reward" in metrics:
            self._seconds.append(metrics["time/step"])
            left = timedelta(seconds=round(fmean(self._seconds) * (self._steps - step)))
            figure = "reward" if "flat_groups" in metrics else "loss"  # a given completion's reward never moves
            self._show(step, f"{figure} {metrics[figure]:.3f}  {metrics['time/step']:.1f} s/step  {left} left")
        if "eval/accuracy" in metrics:
            show_line(f"step {step}/{self._steps}  eval accuracy {metrics['eval/accuracy']:.3f}", sys.stdout)

    def _show(self, step: int, status: str) -> None:
        show_line(f"step {step}/{self._steps}  {status}", sys.stdout)


class _Bar(_Lines):
    def __init__(self, bars: rich.progress.Progress, done: int, steps: int) -> None:
        super().__init__(steps)
        self._bars, self._bar = bars, bars.add_task("train", total=steps, completed=done, status="")

    def _show(self, step: int, status: str) -> None:
        self._bars.update(self._bar, completed=step, status=status)

    @contextmanager
    def evaluating(self, rows: int) -> Iterator[Callable[[int], None]]:
        bar = self._bars.add_task("eval", total=rows, status="")
        try:
            yield lambda count: self._bars.advance(bar, count)
        finally:
            self._bars.remove_task(bar)


class _Cell(_Lines):
    def __init__(self, done: int, steps: int) -> None:
        from IPython.display import DisplayHandle

        super().__init__(steps)
        self._handle: Any = DisplayHandle()
        self._done = done
        self._handle.display(self._bar("starting"), raw=True)

    def _show(self, step: int, status: str) -> None:
        self._done = step
        self._handle.update(self._bar(status), raw=True)

    @contextmanager
    def evaluating(self, rows: int) -> Iterator[Callable[[int], None]]:
        counts: list[int] = []

        def advance(count: int) -> None:
            counts.append(count)
            self._show(self._done, f"evaluated {sum(counts)} of {rows} rows")

        advance(0)
        yield advance

    def _bar(self, status: str) -> dict[str, str]:
        text = f"step {self._done}/{self._steps}  {status}"
        return {"text/plain": text, "text/html": render("progress.html", done=self._done, steps=self._steps, text=text)}


@contextmanager
def show_progress(done: int, steps: int, visible: bool = True) -> Iterator[Progress]:
    if visible and in_a_notebook():
        yield _Cell(done, steps)
        return
    if not visible or not sys.stdout.isatty():
        yield _Lines(steps) if visible else Progress()
        return
    bar, count = rich.progress.BarColumn(bar_width=20), rich.progress.MofNCompleteColumn()
    with rich.progress.Progress(
        "{task.description}", bar, count, "{task.fields[status]}", refresh_per_second=2
    ) as bars:
        yield _Bar(bars, done, steps)
