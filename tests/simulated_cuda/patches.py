"""Makes torch's tensors, its factories and `torch.cuda` follow the tags."""

from contextlib import nullcontext
from functools import wraps
from types import SimpleNamespace

import torch
from torch.utils._device import _device_constructors
from triton.runtime.interpreter import InterpretedFunction

from simulated_cuda.graphs import Graph
from simulated_cuda.rules import Rules, run_triton
from simulated_cuda.state import (
    CPU,
    CUDA,
    Place,
    card,
    is_on_device,
    place_of,
    setting,
    tagged,
    thread,
    unpatched,
    wait,
)

_Base = torch._C.TensorBase
_FILLING = "zeros", "ones", "empty", "full"
_OTHER_FACTORIES = "arange", "linspace", "eye", "rand", "randn", "randint", "randperm"
_TOTAL_BYTES = 80 << 30


def install():
    """Libraries must be imported first, or they would set themselves up for a real GPU."""
    _patch_tensors()
    _patch_factories()
    _patch_cuda()
    InterpretedFunction.run = run_triton
    Rules().__enter__()
    card.is_installed = True


def _patch_tensors():
    tensor = torch.Tensor
    tensor.device = property(lambda self: CUDA if is_on_device(self) else _Base.device.__get__(self))
    tensor.is_cuda = property(is_on_device)
    tensor.is_cpu = property(lambda self: not is_on_device(self) and _Base.is_cpu.__get__(self))
    tensor.to = _to
    tensor.cpu = lambda self: self.to(CPU)
    tensor.cuda = lambda self, *_, **__: self.to(CUDA)
    tensor.pin_memory = lambda self: _Move.apply(self, Place.PINNED)
    tensor.numpy = _numpy
    tensor.tolist = _tolist
    deep_copy = tensor.__deepcopy__

    def copy_with_tag(self, memo):  # the storage is copied in C++, which knows no tag
        with unpatched():
            return tagged(deep_copy(self, memo), place_of(self))

    tensor.__deepcopy__ = copy_with_tag


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, place):
        context.origin = Place.DEVICE if place_of(tensor) is Place.DEVICE else Place.HOST
        with setting(making=place):
            return tagged(tensor.clone(), place)

    @staticmethod
    def backward(context, gradient):
        return _Move.apply(gradient, context.origin), None


def _to(tensor, *arguments, **options):
    if thread.is_unpatched or tensor.is_meta:
        return _Base.to(tensor, *arguments, **options)
    copy = options.pop("copy", False)
    if arguments and isinstance(arguments[0], torch.Tensor):
        arguments = arguments[0].device, arguments[0].dtype, *arguments[1:]
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*arguments, **options)
    if device is not None and device.type == "meta":
        return _Base.to(tensor, *arguments, **options)
    if device is not None and _is_cuda(device) != is_on_device(tensor):
        if not (non_blocking and place_of(tensor) is Place.PINNED):
            wait(f"a copy to {device.type}")
        elif thread.capture:
            raise RuntimeError("a CUDA graph would keep the address of a temporary pinned buffer")
        tensor = _Move.apply(tensor, Place.DEVICE if _is_cuda(device) else Place.HOST)
        copy = False
    return _Base.to(tensor, dtype or tensor.dtype, copy=copy)


def _numpy(tensor, **options):
    if is_on_device(tensor):
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
    with unpatched():
        return _Base.numpy(tensor, **options)


def _tolist(tensor):
    if is_on_device(tensor):
        wait("tolist")
    with unpatched():
        return _Base.tolist(tensor)


def _patch_factories():
    _device_constructors()  # `with torch.device(...)` caches this list, which must hold torch's own functions
    for name in *_FILLING, *_OTHER_FACTORIES:
        setattr(torch, name, _placing(getattr(torch, name)))
    for name in _FILLING:
        setattr(torch, f"{name}_like", _placing(getattr(torch, f"{name}_like"), inherits=True))
        setattr(torch.Tensor, f"new_{name}", _placing(getattr(_Base, f"new_{name}"), inherits=True))
    torch.tensor = _from_values(torch.tensor)
    torch.as_tensor = _from_values(torch.as_tensor)
    torch.Tensor.new_tensor = lambda self, values, dtype=None: torch.tensor(values, dtype=dtype or self.dtype).to(
        self.device
    )

    class Generator(torch.Generator):
        def __new__(cls, device="cpu"):
            return torch._C.Generator()

    torch.Generator = Generator


def _placing(factory, inherits=False):
    """With `inherits`, the result lies where the first argument does, unless a device is named."""

    @wraps(factory)
    def make(*arguments, **options):
        if thread.is_unpatched:
            return factory(*arguments, **options)
        device = options.get("device")
        is_inherited = device is None and inherits and is_on_device(arguments[0])
        place = Place.DEVICE if _is_cuda(device) or is_inherited else Place.HOST
        if _is_cuda(device):
            options["device"] = CPU
        with setting(making=place):
            return tagged(factory(*arguments, **options), place)

    return make


def _from_values(factory):
    """Values are put together on the host, and then copied."""

    @wraps(factory)
    def make(values, *arguments, device=None, **options):
        if isinstance(values, torch.Tensor) and not thread.is_unpatched:
            return factory(values, *arguments, **options).to(device or values.device)
        if not _is_cuda(device):
            return tagged(factory(values, *arguments, device=device, **options), Place.HOST)
        return tagged(factory(values, *arguments, **options), Place.HOST).to(device)

    return make


def _is_cuda(device):
    return isinstance(device, int) or str(device).startswith("cuda")


class _Stream:
    cuda_stream = 0

    def wait_stream(self, other):
        pass

    def synchronize(self):
        wait("synchronize")


def _patch_cuda():
    constants = {"is_available": True, "current_device": 0, "device_count": 1, "get_device_name": "simulated"}
    constants |= {"current_stream": _Stream(), "get_per_process_memory_fraction": 1.0, "memory_stats": {}}
    constants |= dict.fromkeys(
        ["memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved"], 0
    )
    constants |= dict.fromkeys(["empty_cache", "set_device", "_lazy_init"])
    cuda = torch.cuda
    for name, value in constants.items():
        setattr(cuda, name, lambda *_, constant=value, **__: constant)
    cuda.get_device_capability = lambda *_: card.capability
    cuda.get_device_properties = _properties
    cuda.is_bf16_supported = lambda **_: card.capability >= (8, 0)
    cuda.mem_get_info = lambda *_: (card.free_bytes, _TOTAL_BYTES)
    cuda.is_current_stream_capturing = lambda: thread.capture is not None
    cuda.synchronize = lambda *_: wait("synchronize")
    cuda.set_sync_debug_mode = lambda mode: setattr(card, "forbids_waits", mode == "error")
    cuda.Stream = _Stream
    cuda.stream = nullcontext
    cuda.CUDAGraph = Graph
    cuda.device.__enter__ = lambda self: None
    cuda.device.__exit__ = lambda self, *_: False
    torch.optim.Optimizer._accelerator_graph_capture_health_check = lambda self: None


def _properties(_device=None):
    major, minor = card.capability
    memory = {"total_memory": _TOTAL_BYTES, "memory_clock_rate": 2_619_000, "memory_bus_width": 5120}
    return SimpleNamespace(name="simulated", major=major, minor=minor, **memory)
