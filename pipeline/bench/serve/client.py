"""A real `pipeline-run --serve`, and a plain client of it that adds little work of its own."""

import contextlib
import json
import re
import selectors
import socket
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPResponse
from typing import Any

import psutil

from pipeline.bench.child import Child
from pipeline.errors import PipelineError

_PATIENCE_S = 900  # for any one read
_CHAT = "/v1/chat/completions"


@dataclass
class Answer:
    """A reply of the server, or as much of it as the client waited for."""

    text: str = ""  # its thinking too
    finish_reason: str | None = None  # None if the client left first
    usage: dict[str, Any] = field(default_factory=dict)
    first_text_s: float = 0.0  # of a stream


@dataclass(frozen=True)
class Quit:
    """When a client gives up: after this many chunks of a stream, or else after these seconds."""

    chunks: int
    seconds: float
    hangs_up: bool  # rather than call /v1/cancel, and read on


class Client:
    """The server's chat API. Each call has its own connection, so threads may share a client."""

    def __init__(self, port: int) -> None:
        self.port = port

    def status(self, method: str, path: str, body: object = None) -> int:
        with self._sent(method, path, body) as connection:
            response = connection.getresponse()
            response.read()
            return response.status

    def chat(self, body: dict[str, Any], quit: Quit | None = None) -> Answer:
        """To quit by /v1/cancel, the body needs a request_id."""
        began = time.perf_counter()
        if body.get("stream"):
            body = body | {"stream_options": {"include_usage": True}}
        with self._sent("POST", _CHAT, body) as connection:
            if quit and not body.get("stream") and not _answers(connection.sock, quit.seconds):
                if quit.hangs_up:
                    return Answer()
                self._cancel(body)
            with connection.getresponse() as response:
                if response.status != 200:
                    raise PipelineError(f"status {response.status}: {response.read()[:300]!r}")
                if body.get("stream"):
                    return self._read_stream(response, body, quit, began)
                reply = json.load(response)
        (choice,) = reply["choices"]
        return Answer(_text(choice["message"]), choice["finish_reason"], reply["usage"])

    def _read_stream(
        self, response: HTTPResponse, body: dict[str, Any], quit: Quit | None, began: float
    ) -> Answer:
        answer = Answer()
        for count, chunk in enumerate(_chunks(response)):
            answer.usage = chunk.get("usage") or answer.usage
            for choice in chunk["choices"]:
                answer.text += _text(choice["delta"])
                answer.finish_reason = choice["finish_reason"]
            if not answer.first_text_s and (answer.text or answer.finish_reason):
                answer.first_text_s = time.perf_counter() - began
            if quit and count == quit.chunks:
                if quit.hangs_up:
                    return answer
                self._cancel(body)
        if not answer.finish_reason:
            raise PipelineError("a stream ended without a finish_reason")
        return answer

    def _cancel(self, body: dict[str, Any]) -> None:
        status = self.status("POST", "/v1/cancel", {"id": body["request_id"]})
        if status not in (200, 404):  # it may have just ended
            raise PipelineError(f"/v1/cancel gave status {status}")

    @contextlib.contextmanager
    def _sent(self, method: str, path: str, body: object) -> Iterator[HTTPConnection]:
        with contextlib.closing(HTTPConnection("127.0.0.1", self.port, _PATIENCE_S)) as connection:
            data = None if body is None else json.dumps(body).encode()
            connection.request(method, path, data, {"content-type": "application/json"})
            yield connection


def _answers(connection: socket.socket, seconds: float) -> bool:
    with selectors.DefaultSelector() as selector:
        selector.register(connection, selectors.EVENT_READ)
        return bool(selector.select(seconds))


def _text(part: dict[str, Any]) -> str:
    return str((part.get("reasoning_content") or "") + (part.get("content") or ""))


def _chunks(response: HTTPResponse) -> Iterator[dict[str, Any]]:
    for line in response:
        if line.startswith(b"data: [DONE]"):
            return
        if line.startswith(b"data: "):
            chunk = json.loads(line[6:])
            if "error" in chunk:
                raise PipelineError(f"a stream failed: {chunk['error']['message']}")
            yield chunk
    raise PipelineError("a stream was cut off")


@dataclass(frozen=True)
class Server:
    """A running server: its client, its processes and its log."""

    client: Client
    ranks: list[psutil.Process]
    log: list[str]  # which goes on growing


@contextlib.contextmanager
def started(command: Sequence[str]) -> Iterator[Server]:
    """`command` is pipeline-run with its flags. It serves on loopback, until the block ends."""
    with Child([*command, "--serve", "0"], {"PIPELINE_API_KEY": ""}) as child:
        while not (ready := re.search(r"is ready at \S+:([0-9]+)/v1", "\n".join(child.lines))):
            if child.has_ended():
                raise child.failure("did not start")
            time.sleep(0.05)
        yield Server(Client(int(ready[1])), _ranks(int(ready[1])), child.lines)


def _ranks(port: int) -> list[psutil.Process]:
    head = next(
        process
        for process in psutil.Process().children(recursive=True)
        for one in process.net_connections("tcp")
        if one.status == psutil.CONN_LISTEN and one.laddr[1:] == (port,)
    )
    workers = [child for child in head.children() if "--rank" in child.cmdline()]
    return [head, *sorted(workers, key=lambda worker: int(worker.cmdline()[-1]))]
