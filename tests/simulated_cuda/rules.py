"""Checks every operator and Triton kernel as CUDA would, tags what it makes, and records it during a capture."""

from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import InterpretedFunction

from simulated_cuda.operators import ON_THE_DEVICE
from simulated_cuda.state import Place, card, place_of, setting, tagged, tensors_in, thread, unpatched, wait

_ON_THE_HOST = Place.HOST, Place.PINNED
# The host needs a value of theirs, or the size of their result.
_WAITING = {"_local_scalar_dense", "is_nonzero", "equal", "allclose", "_linalg_check_errors"}
_WAITING |= {"nonzero", "masked_select", "bincount", "_unique2", "unique_dim", "unique_consecutive"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_interpret = InterpretedFunction.run


class Rules(TorchDispatchMode):
    def __torch_dispatch__(self, operator, _types, arguments=(), options=None):
        options = options or {}
        if thread.is_unpatched:
            return operator(*arguments, **options)
        name = operator.overloadpacket.__name__
        inputs = tensors_in((arguments, options))
        reads_device = any(place_of(tensor) is Place.DEVICE for tensor in inputs)
        if reads_device and name != "set_":
            _check_waits(operator, arguments)
            _check_devices(operator, arguments, inputs)
        function = ON_THE_DEVICE.get(str(operator), operator) if reads_device else operator
        written = _written_by(operator, arguments, options)
        is_a_kernel = reads_device or thread.making is Place.DEVICE
        capture = thread.capture if is_a_kernel else None
        if capture and not all(map(capture.owns, written)):  # a capture must change nothing outside the graph
            capture.record(function, arguments, options)
            return written[0]

        known = {_storage_id(tensor) for tensor in inputs}
        with setting(is_unpatched=True):
            result = function(*arguments, **options)
        made = [tensor for tensor in tensors_in(result) if _storage_id(tensor) not in known]
        place = thread.making or (Place.DEVICE if reads_device else _place_after(inputs))
        for tensor in made:
            tagged(tensor, place)
            if place is Place.DEVICE and "empty" in name and tensor.is_floating_point() and not tensor.is_meta:
                tensor.fill_(torch.nan)  # what a GPU's allocator returns is never clean
        for tensor in written if reads_device else ():
            if place_of(tensor) is Place.UNKNOWN:
                tagged(tensor, Place.DEVICE)
        if is_a_kernel and (made or written):
            card.launches[name] += 1
            if capture:
                capture.own(made)
                capture.record(function, arguments, options, tensors_in(result) if made else ())
        return result


def run_triton(kernel, *arguments, grid, warmup, **options):
    """Stands in for the interpreter's launch."""
    for number, tensor in enumerate(tensors_in((arguments, options))):
        if place_of(tensor) in _ON_THE_HOST:
            raise ValueError(f"Pointer argument (at {number}) of {kernel.__name__} cannot be accessed from Triton")
    assert grid[0] < 1 << 31 and all(size < 1 << 16 for size in grid[1:]), grid
    card.launches[kernel.__name__] += 1
    launch = partial(_interpret, kernel, grid=grid, warmup=warmup)
    if thread.capture:
        return thread.capture.record(launch, arguments, options)
    with unpatched():
        return launch(*arguments, **options)


def _check_waits(operator, arguments):
    name = operator.overloadpacket.__name__
    if name in _WAITING or operator is torch.ops.aten.repeat_interleave.Tensor:
        wait(name)
    elif name in _INDEXING:
        indices = tensors_in(arguments[1])
        if any(index.dtype == torch.bool for index in indices):
            wait("a boolean index")
        if any(place_of(index) is Place.HOST for index in indices):
            wait("an index on the host")
    elif name == "copy_":
        target, source = arguments[:2]
        if place_of(target) in _ON_THE_HOST or (place_of(source) in _ON_THE_HOST and source.ndim):
            wait("a copy between the host and the device")
    elif name == "_grouped_mm" and (arguments[0].dtype != torch.bfloat16 or card.capability[0] not in (9, 10)):
        wait("the loop that stands in for grouped_mm")


def _check_devices(operator, arguments, inputs):
    """A single number may lie on the host, and so may the indices of a tensor on the device."""
    name = operator.overloadpacket.__name__
    if name == "copy_":
        return
    indices = tensors_in(arguments[1]) if name in _INDEXING and place_of(arguments[0]) not in _ON_THE_HOST else []
    for tensor in inputs:
        if place_of(tensor) in _ON_THE_HOST and tensor.ndim and not any(tensor is index for index in indices):
            shown = [(tuple(each.shape), place_of(each).name) for each in inputs[:6]]
            raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got {shown}")


def _written_by(operator, arguments, options):
    declared = zip(arguments, operator._schema.arguments, strict=False)
    written = [argument for argument, schema in declared if schema.alias_info and schema.alias_info.is_write]
    return tensors_in([written, options.get("out")])


def _place_after(inputs):
    """Returns the place of a result whose inputs are not on the device. A wrapped number does not decide it."""
    places = {place_of(tensor) for tensor in inputs if tensor.ndim or place_of(tensor) is Place.UNKNOWN}
    return Place.UNKNOWN if not inputs or places == {Place.UNKNOWN} else Place.HOST


def _storage_id(tensor):
    return id(tensor.untyped_storage()) if tensor.layout == torch.strided else id(tensor)
