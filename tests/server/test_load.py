"""Clients that ask too much, or nothing at all. Each server is the test's own, on loopback."""

import asyncio
import json
import resource
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlsplit

import httpx
import pytest

from pipeline.params.serve import ServeParams
from pipeline.server import admission
from pipeline.server.admission import Claim, RequestMemory
from pipeline.server.app import make_app
from pipeline.server.models import Models
from pipeline.server.responses import ApiError
from tests.processes import PATIENCE
from tests.server.serving import served

ROUTE = "/v1/completions"
SHORT = {"prompt": "a", "max_tokens": 2}
MIB = 1 << 20
HALF_A_REQUEST = (
    b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
    b"content-length: 100\r\n\r\n{"
)


def refusal(response):
    return response.status_code, response.json()["error"]["code"]


def connect(server, stack, data=b""):
    url = urlsplit(server.url)
    client = stack.enter_context(socket.create_connection((url.hostname, url.port), PATIENCE))
    client.sendall(data)
    return client


@pytest.mark.slow
def test_idle_connections_leave_room_for_the_ring_and_for_requests(tiny, tmp_path):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    setup = (
        f"import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (128, {min(hard, 256)}))\n"
        "from pipeline.server import connections; connections.FIRST_REQUEST_S = 4"
    )
    with served(tmp_path, "-m", tiny, "--local", 3, setup=setup) as server, ExitStack() as stack:
        assert "`ulimit -n` is 256, so --max-queue is lowered to 96" in server.process.err
        endless = SHORT | {"max_tokens": -1, "ignore_eos": True, "stream": True}
        stream = stack.enter_context(server.http.stream("POST", ROUTE, json=endless))
        lines = stream.iter_lines()
        next(lines)
        for data in [b"", b"GET /hea", HALF_A_REQUEST, b"nonsense\r\n\r\n"] * 100:
            connect(server, stack, data)
        silent, slow = connect(server, stack), connect(server, stack, b"GET /hea")
        server.workers()[0].kill()
        server.process.await_log("recovered")
        assert server.http.get("/health").is_success
        assert server.http.post(ROUTE, json=SHORT).is_success
        assert server.http.post(
            "/v1/cancel", json={"id": stream.headers["x-request-id"]}
        ).is_success
        assert "data: [DONE]" in lines
        assert silent.recv(1) == slow.recv(1) == b""
        assert (
            sum(
                ": POST /" not in line and ": GET /" not in line
                for line in server.process.err.splitlines()
            )
            < 25
        ), server.process.err


def nested(wrap, depth):
    return wrap(nested(wrap, depth - 1)) if depth else {}


def formatted(schema):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    }


def peak_rss(server):
    with open(f"/proc/{server.process.pid}/status") as status:
        return 1024 * int(status.read().partition("VmHWM:")[2].split()[0])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads the server's peak from /proc")
def test_large_requests_are_refused_or_served_within_the_cap(tiny, tmp_path):
    def either(number):
        return {"anyOf": [{"properties": {f"{name}{number}": {"type": "string"}}} for name in "ab"]}

    schemas = [
        {"type": "object", "allOf": [either(number) for number in range(11)]},
        nested(lambda inner: {"required": list("abcd"), "additionalProperties": inner}, 12),
        {"type": "integer", "multipleOf": 99999989},
    ]
    with served(tmp_path, "-m", tiny, "--max-memory", "400MiB", fresh=True) as server:

        def post(changes):
            return server.http.post(ROUTE, json=SHORT | changes)

        assert post(formatted({"type": "integer"})).is_success
        before = peak_rss(server)
        with ThreadPoolExecutor(6) as clients:
            long = clients.map(post, [{"prompt": "many words " * 190_000}] * 6)
            assert post({}).is_success
            outcomes = set(map(refusal, long))
        assert outcomes - {(429, "memory_full")} == {(400, "context_length_exceeded")}
        for changes in (
            {"prompt": "many words " * 700_000},
            {"metadata": [[]] * 1_000_000},
            {"prompt": [1] * 100_000, "n": 128},
            {"prompt": ["a b " * 10_000] * 128},
        ):
            assert refusal(post(changes)) == (400, "request_too_large")
        for schema in schemas:
            assert "too large" in post(formatted(schema)).json()["error"]["message"]
        endless = SHORT | {"max_tokens": -1, "ignore_eos": True, "stream": True, "n": 32}
        with server.http.stream("POST", ROUTE, json=endless):
            assert post({}).is_success  # though those choices have every place
        chat = {"messages": [{"role": "user", "content": "a"}], "logprobs": True}
        chat |= {"top_logprobs": 20, "n": 16, "max_tokens": 400, "ignore_eos": True}
        choices = server.http.post("/v1/chat/completions", json=chat).json()["choices"]
        assert [len(one["logprobs"]["content"]) for one in choices] == [400] * 16
        assert peak_rss(server) - before < 50 * MIB


async def test_a_reply_that_outgrows_the_memory_ends_and_frees_it(tiny, monkeypatch):
    models = Models({"model": tiny, "threads": 1})
    app = make_app(models, ServeParams())
    app.state.memory.limit = lambda: MIB // 2
    monkeypatch.setattr(admission, "_SILENCE_S", 0.2)

    async def trickle():
        for _ in range(200):
            yield b" "
            await asyncio.sleep(0.05)

    endless = SHORT | {"max_tokens": -1, "ignore_eos": True, "logprobs": 20, "n": 4}
    try:
        transport = httpx.ASGITransport(app)
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
            assert refusal(await http.post(ROUTE, json=endless)) == (400, "reply_too_large")
            events = (await http.post(ROUTE, json=endless | {"stream": True})).text.split("data: ")
            assert json.loads(events[-1])["error"]["code"] == "reply_too_large"
            headers = {"content-type": "application/json"}
            assert (await http.post(ROUTE, content=trickle(), headers=headers)).status_code == 408
            assert (await http.post(ROUTE, json=SHORT)).is_success
        assert (app.state.memory.used, app.state.memory.claims) == (0, set())
    finally:
        await models.close()


def test_large_requests_leave_room_for_small_ones_and_the_largest_reply_gives_way():
    memory, aborted = RequestMemory(lambda: 8 * MIB), []
    large, second, small, growing = (Claim(memory) for _ in range(4))
    large.need("body", 4 * MIB)
    with pytest.raises(ApiError, match="try again"):
        second.need("body", MIB)
    small.need("body", 1000)
    for claim in (large, small, growing):
        claim.abort = lambda error, claim=claim: aborted.append(claim)
    growing.grow("reply", 3 * MIB)
    assert not aborted
    small.grow("reply", 2 * MIB)
    assert (aborted, memory.used) == ([large], 5 * MIB + 1000)
