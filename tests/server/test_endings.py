"""Cancels, disconnects, lost ranks and signals, with real processes."""

import contextlib
import http.client
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.processes import PATIENCE, eventually, free_peers
from tests.server.serving import WATCHFUL, served

ROUTE = "/v1/completions"
SHORT = {"prompt": "the sky", "temperature": 0, "ignore_eos": True, "max_tokens": 4}
ENDLESS = SHORT | {"max_tokens": -1}


def endless_stream(server, **fields):
    return server.client.chat.completions.create(
        model="",
        messages=[{"role": "user", "content": "Go on."}],
        temperature=0,
        stream=True,
        extra_body={"ignore_eos": True},
        **fields,
    )


def sent(server, body):
    """A connection whose request has gone out. Closing it is a disconnect."""
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=PATIENCE)
    connection.request("POST", ROUTE, json.dumps(body), {"content-type": "application/json"})
    return connection


def await_requests(server, running, waiting):
    def now():
        return server.http.get("/v1/cluster").json()["requests"]

    eventually(lambda: now() == {"running": running, "waiting": waiting}, now)


def await_state(server, is_held):
    def now():
        return [rank["cache_bytes"] for rank in server.http.get("/v1/cluster").json()["ranks"]]

    eventually(lambda: [size if size is None else size > 0 for size in now()] == [is_held] * 2, now)


def cancel(server, id):
    return server.http.post("/v1/cancel", json={"id": id}).status_code


def events(response):
    lines = response.read().decode().lstrip().split("\n\n")
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def test_cancels_and_disconnects_end_requests_that_run_or_wait(tiny, tmp_path):
    flags = "--local", 2, "--parallel", 1, "--max-queue", 3, "--keep-alive", 0.05
    with served(tmp_path, "-m", tiny, "--prefix-cache", "off", *flags, setup=WATCHFUL) as server:
        running = endless_stream(server)
        id = next(running).id
        await_requests(server, 1, 0)
        await_state(server, True)
        for stream in (False, True):
            leaves = sent(server, ENDLESS | {"stream": stream})
            stays = sent(server, ENDLESS | {"request_id": "mine"})
            await_requests(server, 1, 2)
            with pytest.raises(openai.RateLimitError, match="queue is full"):
                endless_stream(server)
            if stream:
                assert b"\n" in iter(leaves.getresponse().readline, b"")
            leaves.close()
            await_requests(server, 1, 1)
            again = server.http.post(ROUTE, json=SHORT | {"request_id": "mine"})
            assert again.json()["error"]["param"] == "request_id"
            assert cancel(server, "mine") == 200
            reply = json.load(stays.getresponse())
            assert (reply["id"], reply["choices"][0]["finish_reason"]) == ("mine", "cancelled")
            stays.close()
        assert cancel(server, id) == 200
        assert list(running)[-1].choices[0].finish_reason == "cancelled"
        assert cancel(server, id) == 404
        await_state(server, False)

        for stream in (False, True):
            with contextlib.closing(sent(server, ENDLESS | {"stream": stream, "n": 2})):
                await_requests(server, 1, 1)
                await_state(server, True)
            await_requests(server, 0, 0)
            await_state(server, False)
        assert server.http.post(ROUTE, json=SHORT | {"n": 4}).status_code == 400

        # A signal tells the clients, and takes the workers along.
        workers, running, whole = server.workers(), endless_stream(server), sent(server, ENDLESS)
        await_requests(server, 1, 1)
        server.process.terminate()
        with pytest.raises(openai.APIError, match="the server is stopping"):
            list(running)
        assert whole.getresponse().status == 503
        whole.close()
        server.process.ends(0)
        assert [worker.is_running() for worker in workers] == [False]


def test_requests_wait_for_the_load_and_fail_with_the_ring(tiny, alone, tmp_path, launch):
    peers, folder = free_peers(2), tmp_path / "head"
    folder.mkdir()
    flags = "--rank", 0, "--peers", ",".join(peers), "--on-failure", "fail", "--keep-alive", 0.05
    with served(folder, "-m", tiny, *flags, ready=False) as server, contextlib.ExitStack() as stack:
        health = server.http.get("/health")
        assert (health.status_code, health.json()["status"]) == (503, "loading")
        assert health.json()["reason"]
        leaves, cancelled, stays = (
            stack.enter_context(contextlib.closing(sent(server, SHORT | {"stream": stream})))
            for stream in (False, True, True)
        )
        await_requests(server, 0, 3)
        leaves.close()
        response = cancelled.getresponse()
        assert response.readline() == b"\n"
        assert cancel(server, response.headers["x-request-id"]) == 200
        assert events(response)[-1]["choices"][0]["finish_reason"] == "cancelled"
        await_requests(server, 0, 1)

        worker = launch.rank(tiny, 1, peers)
        text = "".join(chunk["choices"][0]["text"] for chunk in events(stays.getresponse()))
        assert (
            text == alone.generate("the sky", raw=True, temp=0, ignore_eos=True, max_tokens=4).text
        )

        stream = endless_stream(server)
        next(stream)
        worker.kill()
        with pytest.raises(openai.APIError, match=r"rank 1 .* lost"):
            list(stream)
        server.process.ends(1, "rank 1 (127.0.0.1")


def test_a_stream_outlives_a_worker_that_is_killed(tiny, alone, tmp_path):
    with served(tmp_path, "-m", tiny, "--local", 3) as server, ThreadPoolExecutor() as threads:
        stream = endless_stream(server, stream_options={"include_usage": True})
        first = [next(stream) for _ in range(5)]
        server.workers()[0].kill()
        rest = threads.submit(list, stream)
        server.process.await_log("recovered")
        assert server.http.post(ROUTE, json=SHORT | {"max_tokens": 20}).is_success
        assert cancel(server, first[0].id) == 200  # so it had lived through all that
        *chunks, last = first + rest.result()
        assert server.http.get("/health").is_success
    count = last.usage.completion_tokens
    expected = alone.generate("Go on.", temp=0, ignore_eos=True, max_tokens=count)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text


def test_what_cannot_serve_is_refused_before_the_model_is_opened(launch, tmp_path):
    unset = {"PIPELINE_API_KEY": ""}
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cases = [
            (("--serve", taken.getsockname()[1]), "already in use"),
            (("--serve", "0.0.0.0:0"), "give --api-key"),
            (("--serve", 0, "--chat"), "--serve conflicts with --chat"),
            (("--max-queue", 1, "-p", "a"), "--max-queue needs --serve"),
            (("--serve", 0, "--rank", 1, "--peers", ",".join(free_peers(2))), "is for the head"),
        ]
        started = [launch("-m", tmp_path / "absent.gguf", *flags, env=unset) for flags, _ in cases]
        for process, (_, text) in zip(started, cases, strict=True):
            process.ends(2, text)
