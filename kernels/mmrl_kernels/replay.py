"""Replays a function's CUDA kernels as one graph. Decoding a token takes thousands, each quicker than its launch."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

Step = Callable[..., Tensor]


class Replayer:
    def __init__(self, on_failure: Callable[[str], None]) -> None:
        self._on_failure, self._failed = on_failure, False
        self._stream: torch.cuda.Stream | None = None
        self._graphs: list[torch.cuda.CUDAGraph] = []  # dropping one may free a workspace that a later one uses

    def record(self, step: Step, *examples: Tensor) -> Step:
        """`step` must be safe to run twice, and its shapes fixed. Its output lasts until the next call."""
        if self._failed or not examples[0].is_cuda:
            return step
        inputs = [each.clone() for each in examples]
        for last_try in False, True:
            try:
                graph, output = self._capture(step, inputs)
                break
            except RuntimeError as error:
                if last_try or not isinstance(error, torch.OutOfMemoryError):
                    self._failed = True
                    self._on_failure(f"CUDA graphs are not used: recording failed with {str(error).splitlines()[0]}")
                    return step
            torch.cuda.empty_cache()  # the allocator does not do that by itself while it records

        def replay(*values: Tensor) -> Tensor:
            for target, value in zip(inputs, values, strict=True):
                target.copy_(value)
            graph.replay()
            return output

        return replay

    def forget(self) -> None:
        """When no recording will be replayed again. The last stays, so that the next can have its memory pool."""
        del self._graphs[:-1]

    def _capture(self, step: Step, inputs: list[Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        # By hand, since `torch.cuda.graph` empties the allocator's cache, which the training pass must then refill.
        stream = self._stream = self._stream or torch.cuda.Stream()
        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step(*inputs)  # so that libraries set up their workspaces outside the recording
            graph.capture_begin(self._graphs[-1].pool() if self._graphs else None, capture_error_mode="thread_local")
            try:
                output = step(*inputs)
            except BaseException:
                with suppress(RuntimeError):
                    graph.capture_end()
                raise
            graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
        self._graphs.append(graph)
        return graph, output
