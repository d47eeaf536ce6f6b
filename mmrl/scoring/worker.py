"""Runs verifiers that may hang in a process of their own. Only killing a process stops native code."""

import asyncio
import inspect
import pickle
import signal
import subprocess
import sys
import weakref
from multiprocessing.connection import Connection, Pipe
from typing import Any

import cloudpickle

from mmrl.errors import UserError
from mmrl.group import Context
from mmrl.registry import PLUGIN_MODULE_PREFIX
from mmrl.sample import Sample
from mmrl.task import Task

_SECONDS_TO_LOAD = 120  # importing a task's module is not held against its timeout
# A fresh interpreter: forking is unsafe beside torch's threads, and multiprocessing would run the user's script again.
_PROGRAM = "import sys; sys.path[:] = sys.argv[2:]; from mmrl.scoring.worker import serve; serve(int(sys.argv[1]))"


class Worker:
    """Starts on first use, and again after it was killed."""

    def __init__(self) -> None:
        self._connection: Connection | None = None

    def verify(self, task: Task, answer: str, sample: Sample, context: Context, timeout: float) -> Any:
        request = _pickled(task, answer, sample, context, timeout)
        connection = self._connection or self._start()
        try:
            connection.send_bytes(request)
            _receive(connection, _SECONDS_TO_LOAD)
            outcome = _receive(connection, timeout)
        except BaseException as error:  # also Ctrl-C, after which a late reply would be taken for the next one
            self._connection = None
            self._stop()
            if isinstance(error, EOFError | ConnectionError):
                raise ChildProcessError("the verifier's process died") from None
            raise
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _start(self) -> Connection:
        self._connection, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), *sys.path]
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=2, pass_fds=[theirs.fileno()])
        self._stop = weakref.finalize(self, _kill, process, self._connection)
        return self._connection


def _pickled(task: Task, *arguments: Any) -> bytes:
    """Classes from a notebook or a plugin file travel as code, since the worker cannot import them."""
    for name, module in list(sys.modules.items()):
        if name.startswith(PLUGIN_MODULE_PREFIX):
            cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps((task, *arguments)))
    except (TypeError, pickle.PicklingError) as error:
        raise UserError(
            f"{type(task).__name__} has a timeout, so it is copied to another process, but {error}. "
            "Make such objects inside verify."
        ) from None


def _receive(connection: Connection, seconds: float) -> Any:
    if not connection.poll(seconds):
        raise TimeoutError(f"the verifier was stopped after {seconds:g} seconds")
    return pickle.loads(connection.recv_bytes())


def _kill(process: subprocess.Popen[bytes], connection: Connection) -> None:
    process.kill()
    process.wait()
    connection.close()


def serve(descriptor: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the trainer's to handle
    connection = Connection(descriptor)
    while True:
        try:
            task, answer, sample, context, timeout = pickle.loads(connection.recv_bytes())
        except (EOFError, ConnectionError):
            return
        connection.send(None)
        signal.alarm(int(timeout) + 5)  # ends this process even if the trainer is no longer there to do it
        try:
            outcome = task.verify(answer, sample, context)
            reply = cloudpickle.dumps(asyncio.run(outcome) if inspect.iscoroutine(outcome) else outcome)
        except Exception as error:
            reply = _pickled_error(error)
        signal.alarm(0)
        connection.send_bytes(reply)


def _pickled_error(error: Exception) -> bytes:
    try:
        reply = bytes(cloudpickle.dumps(error))
        pickle.loads(reply)
    except Exception:
        return pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}"))
    return reply
