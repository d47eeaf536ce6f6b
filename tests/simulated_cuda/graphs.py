"""CUDA graphs that are replayed by address, with every Python value frozen as it was in the capture."""

import weakref
from collections import Counter

import torch
from torch.utils._pytree import tree_map_only

from simulated_cuda.state import Place, caller, card, place_of, setting, tensors_in, thread, unpatched


class _Address:
    """Memory that a graph reads or writes. As on a GPU, the graph does not keep it alive."""

    def __init__(self, tensor):
        self._storage = weakref.ref(tensor.untyped_storage())
        self._pointer = tensor.untyped_storage().data_ptr()
        self._dtype = tensor.dtype
        self._layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        self._origin = caller()

    def tensor(self):
        storage = self._storage()
        if storage is None or storage.data_ptr() != self._pointer:
            raise MemoryError(f"a CUDA graph uses memory that has been freed; it was recorded at {self._origin}")
        return torch.empty(0, dtype=self._dtype).set_(storage, *self._layout)


class Graph:
    """Stands in for `torch.cuda.CUDAGraph`."""

    def __init__(self):
        self.launches = Counter()
        self._steps = []
        self._pool = {}  # the storages that were allocated in the capture, by their ids

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self.launches = card.launches.copy()
        thread.capture = self

    def capture_end(self):
        thread.capture = None
        self.launches = card.launches - self.launches

    def pool(self):
        return 0, 1

    def replay(self):
        card.launches["graph"] += 1
        with unpatched(), torch.no_grad():
            for function, recorded in self._steps:
                arguments, options, outputs = tree_map_only(_Address, _Address.tensor, recorded)
                results = tensors_in(function(*arguments, **options))
                for output, result in zip(outputs, results, strict=False):
                    output.copy_(result)

    def owns(self, tensor):
        return id(tensor.untyped_storage()) in self._pool

    def own(self, tensors):
        self._pool |= {id(tensor.untyped_storage()): tensor.untyped_storage() for tensor in tensors}

    def record(self, function, arguments, options, outputs=()):
        """A replay calls the function, and copies its results to `outputs`."""

        def frozen(tensor):
            return _Address(tensor) if place_of(tensor) is Place.DEVICE or self.owns(tensor) else tensor.clone()

        with setting(is_unpatched=True):
            self._steps.append((function, tree_map_only(torch.Tensor, frozen, (arguments, options, outputs))))
