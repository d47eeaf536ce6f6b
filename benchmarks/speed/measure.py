"""Clocks, memory gauges and the machine's matrix rate."""

import re
import time
from pathlib import Path
from statistics import median

import torch

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)


def now():
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(work, repeats):
    """The median, after one run to warm up."""
    seconds = []
    for _ in range(repeats + 1):
        start = now()
        work()
        seconds.append(now() - start)
    return median(seconds[1:])


def _status(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def held_bytes():
    return torch.cuda.memory_allocated() if ON_GPU else _status("VmRSS")


def peak_bytes():
    """Of the GPU's tensors, or of the whole process."""
    return torch.cuda.max_memory_allocated() if ON_GPU else _status("VmHWM")


def summary(steps):
    """Each figure's median over the steps after the first."""
    return {key: median(step[key] for step in steps[1:]) for key in steps[0]} | {"peak": peak_bytes()}


def matrix_rate():
    """FLOPs a second: the best of torch's own product and mmrl's, over several runs on random data."""
    from mmrl_kernels.linear import linear

    size = 8192 if ON_GPU else 2048
    left, right = torch.randn(2, size, size, device=DEVICE, dtype=DTYPE)
    products = torch.nn.functional.linear, linear
    seconds = min(timed(lambda each=each: [each(left, right) for _ in range(3)], 5) for each in products)
    return 3 * 2 * size**3 / seconds
