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
    """`idle` connections are opened first, and say nothing."""

    def __init__(self, address, alias, idle):
        self._address, self._alias = parse_address(address), alias
        while not self._is_open():
            time.sleep(_LOOK_EVERY_S)
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self._idle = [socket.create_connection(self._address) for _ in range(idle)]
        while self._call("GET", "/health").status != 200:
            time.sleep(_LOOK_EVERY_S)

    def ask(self, request, hear=lambda piece: None):
        body = {"temperature" if name == "temp" else name: value for name, value in request.items()}
        body |= {"model": self._alias, "logprobs": 0, "stream": True}
        body["stream_options"] = {"include_usage": True}
        reply = self._call("POST", "/v1/completions", json.dumps(body))
        if reply.status != 200:
            raise PipelineError(f"{reply.status}: {reply.read().decode()}")
        answer = {"text": "", "logprobs": []}
        for line in reply:
            if line.startswith(b"data: [DONE]"):
                return answer
            chunk = json.loads(line[6:]) if line.startswith(b"data: ") else {"choices": []}
            if "error" in chunk:
                raise PipelineError(chunk["error"]["message"])
            for choice in chunk["choices"]:
                answer["logprobs"] += (choice["logprobs"] or {}).get("token_logprobs", [])
                answer["text"] += choice["text"]
                if choice["text"]:
                    hear(choice["text"])
            if chunk.get("usage"):
                answer["cached_tokens"] = chunk["usage"]["prompt_tokens_details"]["cached_tokens"]
        raise PipelineError("the stream broke off")

    def status(self):
        cluster = json.load(self._call("GET", "/v1/cluster"))
        return cluster | {"members": cluster["ranks"]}

    def close(self):
        for one in self._idle:
            one.close()

    def _is_open(self):
        with suppress(ConnectionRefusedError), socket.create_connection(self._address):
            return True
        return False

    def _call(self, method, path, body=None):
        link = HTTPConnection(*self._address)
        link.request(method, path, body, {"Content-Type": "application/json"})
        return link.getresponse()


def _is_settled(status, ranks, refusal):
    """Whether every worker is in the ring, or else one is kept out for the expected reason."""
    if refusal and any(
        re.search(refusal, one["reason"] or "") for one in [status, *status["members"]]
    ):
        return True
    inside = sum(one["state"] == "in_ring" for one in status["members"])
    return status["state"] == "serving" and inside == ranks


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
