"""Runs one measurement in a fresh process, so that its peak memory is its own."""

import importlib
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor


def _call(target, arguments):
    sys.stdout = sys.stderr  # the trainers' own reports
    module, function = target.split(".")
    return getattr(importlib.import_module(module), function)(*arguments)


def apart(target, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_call, target, arguments).result()
