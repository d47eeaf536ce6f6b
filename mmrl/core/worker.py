"""Runs functions that may hang in a process of their own. Only killing a process stops native code."""

import asyncio
import inspect
import pickle
import signal
import subprocess
import sys
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar, cast

import cloudpickle

from mmrl.core.registry import PLUGIN_MODULE_PREFIX

_Result = TypeVar("_Result")
_SECONDS_TO_LOAD = 120  # importing a function's module is not held against its timeout
# A fresh interpreter: forking is unsafe beside torch's threads, and multiprocessing would run the user's script again.
_PROGRAM = "import sys; sys.path[:] = sys.argv[2:]; from mmrl.core.worker import serve; serve(int(sys.argv[1]))"


class Worker:
    """Starts on first use, and again after it was killed."""

    def __init__(self) -> None:
        self._connection: Connection | None = None

    def call(self, timeout: float, function: Callable[..., _Result], *arguments: Any) -> _Result:
        """Raises what the function raises, or else TimeoutError, ChildProcessError or PicklingError."""
        request = _pickled((timeout, function, arguments))
        connection = self._connection or self._start()
        try:
            connection.send_bytes(request)
            _receive(connection, _SECONDS_TO_LOAD)
            outcome = _receive(connection, timeout)
        except BaseException as error:  # also Ctrl-C, after which a late reply would be taken for the next one
            self._connection = None
            self._stop()
            if isinstance(error, EOFError | ConnectionError):
                raise ChildProcessError("crashed") from None
            raise
        if isinstance(outcome, Exception):
            raise outcome
        return cast(_Result, outcome)

    def _start(self) -> Connection:
        self._connection, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), *sys.path]
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=2, pass_fds=[theirs.fileno()])
        self._stop = weakref.finalize(self, _kill, process, self._connection)
        return self._connection


def _pickled(request: Any) -> bytes:
    """Classes from a notebook or a plugin file travel as code, since the worker cannot import them."""
    for name, module in list(sys.modules.items()):
        if name.startswith(PLUGIN_MODULE_PREFIX):
            cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(request))
    except TypeError as error:
        raise pickle.PicklingError(str(error)) from None


def _receive(connection: Connection, seconds: float) -> Any:
    if not connection.poll(seconds):
        raise TimeoutError(f"was stopped after {seconds:g} seconds")
    return pickle.loads(connection.recv_bytes())


def _kill(process: subprocess.Popen[bytes], connection: Connection) -> None:
    process.kill()
    process.wait()
    connection.close()


def serve(descriptor: int) -> None:
    for number in signal.SIGINT, signal.SIGTERM:  # they are the trainer's to handle
        signal.signal(number, signal.SIG_IGN)
    connection = Connection(descriptor)
    while True:
        try:
            timeout, function, arguments = pickle.loads(connection.recv_bytes())
        except (EOFError, ConnectionError):
            return
        connection.send(None)
        signal.alarm(int(timeout) + 5)  # ends this process even if the trainer is no longer there to do it
        try:
            outcome = function(*arguments)
            reply = cloudpickle.dumps(asyncio.run(outcome) if inspect.iscoroutine(outcome) else outcome)
        except Exception as error:
            reply = _pickled_error(error)
        signal.alarm(0)
        connection.send_bytes(reply)
        outcome, reply, arguments = None, b"", ()  # an idle worker holds no frames


def _pickled_error(error: Exception) -> bytes:
    try:
        reply = bytes(cloudpickle.dumps(error))
        pickle.loads(reply)
    except Exception:
        return pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}"))
    return reply
