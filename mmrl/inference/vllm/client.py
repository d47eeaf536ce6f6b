"""Talks to `mmrl serve`. Every request is short and can be repeated, so a dead server shows within a minute."""

import http.client
import json
import os
import time
import uuid
from typing import Any
from urllib.parse import urlsplit

from mmrl.config.rollout import ServerConfig
from mmrl.core.console import notice
from mmrl.core.errors import UserError

PROTOCOL = 1
TOKEN = "MMRL_SERVER_TOKEN"
_SILENT_SECONDS = 15.0


class StaleWeights(UserError):
    """The server does not hold the weights that a rollout asked for."""


class Client:
    def __init__(self, config: ServerConfig) -> None:
        self._config, self._address = config, urlsplit(config.url)
        self.host = str(self._address.hostname)

    def call(self, method: str, path: str, body: bytes | None = None) -> Any:
        for attempt in range(self._config.retries + 1):
            try:
                status, reply = self._exchange(method, path, body)
                break
            except (OSError, http.client.HTTPException) as error:
                problem = f"rollout.server: no answer from {self._config.url} ({str(error) or type(error).__name__})"
                if attempt == self._config.retries:
                    raise UserError(f"{problem}. Is `mmrl serve` running there? Its own log says why not") from None
                notice(f"{problem}; trying again.")
                time.sleep(min(2 ** (attempt + 1), 30))
        if not isinstance(reply, dict):
            raise UserError(f"rollout.server: {self._config.url} is not `mmrl serve` (HTTP {status}); start that there")
        if status >= http.client.BAD_REQUEST:
            kind = StaleWeights if status == http.client.CONFLICT else UserError
            raise kind(f"rollout.server: {self._config.url} says: {reply.get('error', f'HTTP {status}')}")
        return reply

    def submit(self, kind: str, version: str, body: bytes = b"") -> str:
        job = uuid.uuid4().hex
        self.call("PUT", f"/jobs/{job}/{kind}/{version}", body)
        return job

    def wait(self, job: str) -> Any:
        deadline = time.monotonic() + self._config.timeout
        while "result" not in (reply := self.call("GET", f"/jobs/{job}")):
            if time.monotonic() > deadline:
                raise UserError(
                    f"rollout.server: {self._config.url} is alive but has not finished in {self._config.timeout:g} "
                    "seconds; raise rollout.server.timeout"
                )
        return reply["result"]

    def _exchange(self, method: str, path: str, body: bytes | None) -> tuple[int, Any]:
        connection = http.client.HTTPConnection(self.host, self._address.port, timeout=_SILENT_SECONDS)
        try:
            # In pieces, because the time-out covers one whole write.
            pieces = (memoryview(body)[at : at + (1 << 20)] for at in range(0, len(body), 1 << 20)) if body else None
            headers = {"Authorization": f"Bearer {os.environ.get(TOKEN, '')}", "Content-Length": str(len(body or b""))}
            connection.request(method, path, pieces, headers)
            response = connection.getresponse()
            content = response.read()
        finally:
            connection.close()
        try:
            return response.status, json.loads(content)
        except ValueError:
            return response.status, None
