"""Where each tensor lies, what the simulated card is, and what the current thread is in the middle of."""

import threading
import traceback
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

import torch
from torch._C._functorch import get_unwrapped, is_batchedtensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

CUDA = torch.device("cuda", 0)
CPU = torch.device("cpu")
_HIDDEN_FOLDERS = Path(__file__).parent, Path(torch.__file__).parent


class Place(Enum):
    HOST = auto()
    PINNED = auto()
    DEVICE = auto()
    UNKNOWN = auto()  # made in C++ from another tensor's options, which Python cannot see


@dataclass
class Card:
    """Tests may change these. The defaults are an H100's."""

    is_installed: bool = False
    capability: tuple[int, int] = (9, 0)
    free_bytes: int = 80 << 30
    launches: Counter = field(default_factory=Counter)  # by the name of the operator or the kernel
    waits: Counter = field(default_factory=Counter)  # by the reason and the line
    forbids_waits: bool = False  # as `torch.cuda.set_sync_debug_mode("error")` does


class _Thread(threading.local):
    is_unpatched = False  # true inside an operator or the interpreter, where tensors show what they really are
    making = None  # the place that the factory being called has asked for
    capture = None  # the graph that is being recorded


card = Card()
thread = _Thread()


@contextmanager
def setting(**values):
    before = {name: getattr(thread, name) for name in values}
    vars(thread).update(values)
    try:
        yield
    finally:
        vars(thread).update(before)


@contextmanager
def unpatched():
    with setting(is_unpatched=True), _disable_current_modes():
        yield


def place_of(tensor):
    while is_batchedtensor(tensor):
        tensor = get_unwrapped(tensor)
    if tensor.layout != torch.strided:
        return Place.HOST
    return getattr(tensor.untyped_storage(), "simulated_place", Place.HOST)


def is_on_device(tensor):
    return not thread.is_unpatched and place_of(tensor) is Place.DEVICE


def tagged(tensor, place):
    if tensor.layout == torch.strided and not tensor.is_meta and not is_batchedtensor(tensor):
        tensor.untyped_storage().simulated_place = place
    return tensor


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def caller():
    """Names the innermost line that is neither the simulation's nor torch's."""
    for frame, line in traceback.walk_stack(None):
        file = Path(frame.f_code.co_filename)
        if file.name.startswith("test_") or not any(map(file.is_relative_to, _HIDDEN_FOLDERS)):
            return f"{file.name}:{line}"
    return "an unknown line"


def wait(reason):
    """Records that the host would wait for the device here."""
    where = f"{reason} at {caller()}"
    if thread.capture:
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({where})")
    if card.forbids_waits:
        raise RuntimeError(f"called a synchronizing CUDA operation ({where})")
    card.waits[where] += 1
