"""The rollout server's HTTP side. It queues jobs, holds their results, and keeps uploaded weights on the disk.

GET /status                     what is served
PUT /weights/VERSION/N          one safetensors chunk
PUT /jobs/ID/KIND/VERSION       queues a job, once however often it is sent
GET /jobs/ID                    its result, or nothing after a few seconds
"""

import hmac
import json
import os
import re
import shutil
import tempfile
import threading
from concurrent.futures import Future, wait
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from mmrl.core.errors import UserError
from mmrl.inference.vllm.client import TOKEN, StaleWeights

Reply = tuple[HTTPStatus, dict[str, Any]]
_POLL_SECONDS = 2
_RESULTS_KEPT = 8  # after they were fetched, in case the reply was lost


@dataclass(frozen=True)
class Job:
    id: str
    kind: str
    version: str  # of the weights that it needs, or brings
    body: bytes
    folder: str  # of uploaded weights


class HttpServer:
    def __init__(self, host: str, port: int) -> None:
        try:
            self._http = ThreadingHTTPServer((host, port), type("Handler", (_Handler,), {"front": self}))
        except OSError as error:
            raise UserError(f"cannot listen on {host}:{port} ({error.strerror}); choose another with --port") from None
        self.url = f"http://{host}:{self._http.server_address[1]}"
        self._folder = tempfile.TemporaryDirectory(prefix="mmrl-weights-")
        self._queue: SimpleQueue[Job] = SimpleQueue()
        self._results: dict[str, Future[Any]] = {}
        self._fetched: list[str] = []
        self._lock = threading.Lock()

    def open(self, status: dict[str, Any]) -> None:
        self._status = status
        threading.Thread(target=self._http.serve_forever, daemon=True).start()

    def close(self) -> None:
        self._http.shutdown()
        self._http.server_close()
        self._folder.cleanup()

    def next_job(self) -> Job | None:
        try:
            return self._queue.get(timeout=_POLL_SECONDS)
        except Empty:
            return None

    def finish(self, job: Job, outcome: Any, last: bool = False) -> None:
        if job.kind == "load":
            shutil.rmtree(Path(job.folder, job.version), ignore_errors=True)
        self._results[job.id].set_result(outcome)
        if last:
            threading.Event().wait(_POLL_SECONDS)  # for the trainer to fetch it

    def answer(self, method: str, path: str, body: bytes) -> Reply:
        line = f"{method} {path}"
        if line == "GET /status":
            return HTTPStatus.OK, self._status
        if found := re.fullmatch(r"PUT /weights/(\w{32})/(\d{1,6})", line, re.ASCII):
            return self._keep(found[1], found[2], body)
        if found := re.fullmatch(r"PUT /jobs/(\w{32})/(rollout|load|receive|idle)/(\w{32})", line, re.ASCII):
            with self._lock:
                if found[1] not in self._results:
                    self._results[found[1]] = Future()
                    self._queue.put(Job(found[1], found[2], found[3], body, self._folder.name))
            return HTTPStatus.ACCEPTED, {}
        if found := re.fullmatch(r"GET /jobs/(\w{32})", line, re.ASCII):
            return self._result(found[1])
        return HTTPStatus.NOT_FOUND, {"error": "there is no such route"}

    def _keep(self, version: str, number: str, body: bytes) -> Reply:
        folder = Path(self._folder.name, version)
        try:
            for abandoned in set(folder.parent.iterdir()) - {folder}:
                shutil.rmtree(abandoned, ignore_errors=True)
            folder.mkdir(exist_ok=True)
            (folder / number).write_bytes(body)
        except OSError as error:
            return HTTPStatus.INSUFFICIENT_STORAGE, {"error": f"{error}; give it a TMPDIR with room for the weights"}
        return HTTPStatus.OK, {}

    def _result(self, job: str) -> Reply:
        if (future := self._results.get(job)) is None:
            return HTTPStatus.CONFLICT, {"error": "it does not know the job, so it has been restarted"}
        if not wait([future], _POLL_SECONDS).done:
            return HTTPStatus.ACCEPTED, {}
        with self._lock:
            self._fetched.append(job)
            while len(self._fetched) > _RESULTS_KEPT:
                self._results.pop(self._fetched.pop(0), None)
        if isinstance(outcome := future.result(), UserError):
            stale = isinstance(outcome, StaleWeights)
            return HTTPStatus.CONFLICT if stale else HTTPStatus.UNPROCESSABLE_ENTITY, {"error": str(outcome)}
        return HTTPStatus.OK, {"result": outcome}


class _Handler(BaseHTTPRequestHandler):
    front: HttpServer
    timeout = 60

    def do_GET(self) -> None:
        length, token = self.headers.get("Content-Length", "0"), os.environ.get(TOKEN)
        if token and not hmac.compare_digest(
            self.headers.get("Authorization", "").encode(), f"Bearer {token}".encode()
        ):
            status, reply = HTTPStatus.UNAUTHORIZED, {"error": f"set {TOKEN} to the server's"}
        elif not length.isdecimal() or len(body := self.rfile.read(int(length))) != int(length):
            status, reply = HTTPStatus.BAD_REQUEST, {"error": "the request was cut off"}
        else:
            status, reply = self.front.answer(self.command, self.path, body)
        content = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_PUT = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        pass
