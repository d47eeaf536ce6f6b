"""Replays a function's CUDA kernels as one graph. A decoded token takes hundreds, each quicker than its launch."""

from collections.abc import Callable, Hashable
from contextlib import suppress

import torch
from torch import Tensor

Step = Callable[[], Tensor]


class GraphRunner:
    """Records one graph for each key. Without CUDA, or after a recording has failed, it calls the function itself."""

    def __init__(self, device: torch.device, on_failure: Callable[[str], None]) -> None:
        self.recordings = 0
        self._is_on = device.type == "cuda"
        self._on_failure = on_failure
        self._replays: dict[Hashable, Step] = {}
        self._stream: torch.cuda.Stream | None = None
        # Dropping a graph frees the cuBLAS workspace that the others use, so even a failed one is kept.
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._failed_graphs: list[torch.cuda.CUDAGraph] = []

    def prepare(self, key: Hashable, step: Step) -> None:
        """Records `step` if the key has no graph yet. Recording runs `step` once, and that run must do no harm.

        For one key, it must always launch the same kernels on the same addresses.
        """
        if self._is_on and key not in self._replays:
            self._try_to_record(key, step)

    def run(self, key: Hashable, step: Step) -> Tensor:
        """Returns the result of `step()`, which lasts until the next call. It is replayed if it has been prepared."""
        return self._replays.get(key, step)()

    def turn_off(self, reason: str) -> None:
        if self._is_on:
            self._is_on = False
            self._on_failure(f"CUDA graphs are not used: {reason}")

    def forget(self) -> None:
        """Drops the recordings, because tensors that they read have moved."""
        self._replays.clear()
        del self._graphs[:-1]  # the last one keeps the memory pool for the next

    def _try_to_record(self, key: Hashable, step: Step) -> None:
        try:
            try:
                self._replays[key] = self._record(step)
            except torch.OutOfMemoryError:
                torch.cuda.empty_cache()  # the allocator does not do that by itself while it records
                self._replays[key] = self._record(step)
            self.recordings += 1
        except RuntimeError as error:
            self.turn_off(f"recording failed with {str(error).splitlines()[0]}")

    def _record(self, step: Step) -> Step:
        # By hand, since `torch.cuda.graph` empties the allocator's cache, which the training pass must then refill.
        self._stream = self._stream or torch.cuda.Stream()
        graph = torch.cuda.CUDAGraph()
        pool = self._graphs[-1].pool() if self._graphs else None
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            step()  # so that Triton compiles, and libraries set up their workspaces, outside the recording
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                output = step()
            except BaseException:
                self._failed_graphs.append(graph)
                with suppress(RuntimeError):
                    graph.capture_end()
                raise
            graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)
        self._graphs.append(graph)

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay
