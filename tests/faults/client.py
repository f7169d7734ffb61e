"""The user in a trial, of a Ring or of a server, who writes what happens in the journal."""

import json
import os
import re
import resource
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import asdict
from functools import partial
from http.client import HTTPConnection, HTTPException

from pipeline import PipelineError, Ring
from pipeline.address import parse_address
from tests.faults.journal import tell

_LOOK_EVERY_S = 0.1


class RingUser:
    def __init__(self, model, options):
        self._ring = Ring(model, **options).__enter__()
        self.close = self._ring.close

    def ask(self, request, hear=lambda piece: None):
        generation = self._ring.stream(**request)
        for piece in generation:
            hear(piece)
        done = generation.result()
        return {
            name: getattr(done, name) for name in ("text", "logprobs", "tokens", "cached_tokens")
        }

    def status(self):
        return asdict(self._ring._engine.status())


class ServerUser:
    """`idle` connections are opened first, and say nothing.

    With `patience`, a server that is silent for so long or has gone is replaced by any that
    answers, of itself and the `others`, and a reply is resumed there.
    """

    def __init__(self, address, alias, idle, others=(), patience=None):
        self._servers, self._patience = list(map(parse_address, [address, *others])), patience
        self._address, self._alias = self._servers[0], alias
        while not self._is_open():
            time.sleep(_LOOK_EVERY_S)
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self._idle = [socket.create_connection(self._address) for _ in range(idle)]
        while (now := self.status())["state"] != "serving" or len(now["standbys"]) < len(others):
            time.sleep(_LOOK_EVERY_S)

    def ask(self, request, hear=lambda piece: None):
        body = {"temperature" if name == "temp" else name: value for name, value in request.items()}
        body |= {"model": self._alias, "logprobs": 0, "stream": True, "return_token_ids": True}
        body["stream_options"] = {"include_usage": True}
        answer = {"text": "", "logprobs": [], "tokens": []}
        return self._anywhere(partial(self._stream, body, answer, hear))

    def status(self):
        def cluster(address):
            found = json.load(self._call(address, "GET", "/v1/cluster"))
            if found["state"] == "standby":
                raise PipelineError("it still stands by")
            return found | {"members": found["ranks"], "moved": address != self._servers[0]}

        return self._anywhere(cluster)

    def _stream(self, body, answer, hear, address):
        reply = self._call(address, "POST", "/v1/completions", json.dumps(body))
        if reply.status != 200:
            raise PipelineError(f"{reply.status}: {reply.read().decode()}")
        for line in reply:
            if line.startswith(b"data: [DONE]"):
                return answer
            chunk = json.loads(line[6:]) if line.startswith(b"data: ") else {"choices": []}
            if "error" in chunk:
                raise PipelineError(chunk["error"]["message"])
            for choice in chunk["choices"]:
                answer["logprobs"] += (choice["logprobs"] or {}).get("token_logprobs", [])
                answer["tokens"] += choice["token_ids"]
                answer["text"] += choice["text"]
                had = {"token_ids": answer["tokens"], "fingerprint": chunk["fingerprint"]}
                had["chunks"] = body.get("resume", {}).get("chunks", 0) + 1
                body |= {"seed": chunk["seed"], "resume": had}
                if choice["text"]:
                    hear(choice["text"])
            if chunk.get("usage"):
                answer["cached_tokens"] = chunk["usage"]["prompt_tokens_details"]["cached_tokens"]
        raise PipelineError("the stream broke off")

    def _anywhere(self, work):
        while True:
            try:
                return work(address := self._address)
            except (PipelineError, OSError, HTTPException) as error:
                if not self._patience or "cannot_resume" in str(error):
                    raise
            # A frozen head is not asked again while a standby may yet take over.
            deadline = time.monotonic() + 3 * self._patience * (address != self._servers[-1])
            self._address = self._servers[-1]
            while time.monotonic() < deadline and not self._serves(self._address):
                time.sleep(_LOOK_EVERY_S / 4)
            if not self._serves(self._address):
                self._address = self._servers[0]
                time.sleep(_LOOK_EVERY_S)

    def _serves(self, address):
        with suppress(OSError, HTTPException):
            return json.load(self._call(address, "GET", "/health"))["status"] != "standby"
        return False

    def close(self):
        for one in self._idle:
            one.close()

    def _is_open(self):
        with suppress(ConnectionRefusedError), socket.create_connection(self._address):
            return True
        return False

    def _call(self, address, method, path, body=None):
        link = HTTPConnection(*address, timeout=self._patience)
        link.request(method, path, body, {"Content-Type": "application/json"})
        return link.getresponse()


def _is_settled(status, ranks, refusal):
    """Whether every worker is in the ring, or else one is kept out for the expected reason."""
    if refusal and any(
        re.search(refusal, one["reason"] or "") for one in [status, *status["members"]]
    ):
        return True
    inside = sum(one["state"] == "in_ring" for one in status["members"])
    return status["state"] == "serving" and inside == ranks - status.get("moved", 0)


def _run(server, ring, opening, requests, ranks, refusal):
    def read(number):
        return user.ask(requests[number], lambda text: tell("piece", request=number, text=text))

    make = partial(ServerUser, **server) if server else partial(RingUser, **ring)
    with closing(make()) as user, ThreadPoolExecutor(len(requests)) as readers:
        if opening:
            user.ask(opening)
        tell("loaded")
        results = list(readers.map(read, range(len(requests))))
        if opening and refusal:  # a replay need not leave recurrent layers a place to go on from
            user.ask(opening)
        tell("answered", results=results, status=user.status())
        while not _is_settled(status := user.status(), ranks, refusal):  # the faults are undone now
            time.sleep(_LOOK_EVERY_S)
        results = [user.ask(requests[0]) for _ in range(2 if opening else 1)]
        tell("settled", results=results, before=status, status=user.status())


def main():
    try:
        _run(**json.loads(sys.argv[1]))
        tell("closed")
    except (PipelineError, OSError, HTTPException) as error:
        tell("failed", text=str(error) or repr(error))
    os._exit(0)
