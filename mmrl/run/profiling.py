"""A torch profiler trace of one step."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from mmrl.core.console import notice


@contextmanager
def profiled(file: Path | None) -> Iterator[None]:
    if file is None:
        yield
        return
    with torch.profiler.profile() as profile:
        yield
    profile.export_chrome_trace(str(file))
    notice(f"The step's trace is in {file}; Perfetto and chrome://tracing open it.")
