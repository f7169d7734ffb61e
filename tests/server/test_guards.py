"""Keys, browsers and limits. The app runs in this process, on a ring of one."""

import asyncio
import contextlib
import json

import httpx
import pytest

from pipeline import InputError
from pipeline.params.serve import ServeParams
from pipeline.server.app import make_app
from pipeline.server.models import Models

ROUTE = "/v1/completions"
BODY = {"prompt": "a", "max_tokens": 1}
JSON = {"content-type": "application/json"}


@pytest.fixture
async def serving(tiny):
    """Gives a client of an app with these settings."""
    models = Models({"model": tiny, "threads": 1})
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(models.close)

        def client(**settings):
            app = make_app(models, ServeParams.of(**settings))
            http = httpx.AsyncClient(
                transport=httpx.ASGITransport(app), base_url="http://localhost:8080"
            )
            http.app = app
            stack.push_async_callback(http.aclose)
            return http

        yield client


def refusal(response):
    return response.status_code, response.json()["error"]["code"]


async def test_a_key_guards_all_but_health_and_the_page(serving):
    http = serving(api_key="secret")
    for given in (None, "Bearer secre", "Bearer secrets", "Basic secret", "Bearer é".encode()):
        headers = {"authorization": given} if given else {}
        assert refusal(await http.post(ROUTE, json=BODY, headers=headers)) == (
            401,
            "invalid_api_key",
        )
    for path in ("/v1/models", "/v1/cluster", "/metrics", "/unknown"):
        assert (await http.get(path)).status_code == 401
    headers = {"authorization": "bearer secret", "host": "any.example"}
    assert (await http.post(ROUTE, json=BODY, headers=headers)).is_success
    assert (await http.get("/health")).is_success
    assert (await http.get("/")).headers["x-frame-options"] == "DENY"


async def test_another_site_cannot_call_through_a_browser(serving):
    http = serving()
    for origin in ("https://other.example", "http://localhost:9999", "null"):
        response = await http.post(ROUTE, json=BODY, headers={"origin": origin})
        assert refusal(response) == (403, "origin_not_allowed")
        assert "access-control-allow-origin" not in response.headers
    assert (
        await http.post(ROUTE, json=BODY, headers={"origin": "http://localhost:8080"})
    ).is_success

    for kind in ("text/plain", "application/x-www-form-urlencoded", "text/plain;application/json"):
        response = await http.post(ROUTE, content=json.dumps(BODY), headers={"content-type": kind})
        assert response.is_success  # as from curl -d
        form = {"content-type": kind, "origin": "http://evil.example"}
        assert (await http.post(ROUTE, content=json.dumps(BODY), headers=form)).status_code == 403
    from_docker = {"host": "host.docker.internal:8080"}
    assert (await http.post(ROUTE, content=json.dumps(BODY), headers=from_docker)).is_success

    foreign = {"sec-fetch-site": "cross-site"}
    assert (await http.get("/v1/models", headers=foreign)).status_code == 403
    assert (await http.get("/", headers=foreign | {"sec-fetch-dest": "document"})).is_success


async def test_a_name_that_was_rebound_to_this_address_is_refused(serving):
    http = serving(allow_host="llm.example")
    for host in ("other.example:8080", "localhost.other.example", "127.0.0.1.other.example"):
        response = await http.get("/v1/models", headers={"host": host, "origin": f"http://{host}"})
        assert refusal(response) == (403, "host_not_allowed")
    for host in ("127.0.0.1:1", "[::1]:8080", "LOCALHOST.", "llm.example:80", "192.0.2.7"):
        assert (await http.get("/v1/models", headers={"host": host})).is_success


async def test_an_allowed_origin_gets_its_preflight_and_still_needs_the_key(serving):
    http, origin = (
        serving(api_key="k", allow_origin="https://chat.example/"),
        "https://chat.example",
    )
    asks = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization",
    }
    assert (await http.options(ROUTE, headers=asks | {"origin": origin})).is_success
    assert not (await http.options(ROUTE, headers=asks | {"origin": origin + "s"})).is_success
    for key, status in (("k", 200), ("x", 401)):
        headers = {"origin": origin, "authorization": f"Bearer {key}"}
        response = await http.post(ROUTE, json=BODY, headers=headers)
        assert response.status_code == status
        assert response.headers["access-control-allow-origin"] == origin


async def test_a_large_body_is_refused_before_it_is_all_read(serving):
    http, sent = serving(max_body="1KiB"), 0

    async def endless():
        nonlocal sent
        while True:
            sent += 100
            yield b" " * 100

    assert refusal(await http.post(ROUTE, content=endless(), headers=JSON))[0] == 413
    assert sent == 1100
    headers = JSON | {"content-length": "1025"}
    assert refusal(await http.post(ROUTE, content=endless(), headers=headers))[0] == 413
    assert sent == 1100
    assert (await http.post(ROUTE, content=json.dumps(BODY).ljust(1024), headers=JSON)).is_success


async def test_bodies_that_are_not_what_they_should_be(serving):
    http = serving()

    def nested(depth):
        return '{"prompt": "a", "max_tokens": 1, "metadata": %s}' % ("[" * depth + "]" * depth)

    for text in (b"", b"[]", b"\xff", b'{"top_p": NaN}', b'{"prompt": "\\ud83d"}', b"9" * 5000):
        assert refusal(await http.post(ROUTE, content=text, headers=JSON)) == (400, "invalid_json")
    for depth in (64, 100_000):
        assert refusal(await http.post(ROUTE, content=nested(depth), headers=JSON))[1] == "too_deep"
    for text in (nested(63), json.dumps(BODY | {"prompt": "😀"})):
        assert (await http.post(ROUTE, content=text, headers=JSON)).is_success
    assert (await http.get(ROUTE)).json()["error"]["message"].endswith("method not allowed")


async def test_a_reader_that_stalls_holds_no_place_and_loses_nothing(serving, alone):
    http, received = serving(max_queue=1), []
    stalled, reads = asyncio.Event(), asyncio.Event()
    body = {"prompt": "a", "max_tokens": 200, "stream": True, "temperature": 0, "ignore_eos": True}
    inbox = asyncio.Queue()
    inbox.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})

    async def send(message):
        stalled.set()
        await reads.wait()
        received.append(message.get("body", b""))

    scope = {"type": "http", "method": "POST", "path": ROUTE, "query_string": b""}
    scope["headers"] = [(b"content-type", b"application/json")]
    slow = asyncio.create_task(http.app(scope, inbox.get, send))
    async with asyncio.timeout(60):
        await stalled.wait()
        while (response := await http.post(ROUTE, json=BODY)).status_code == 429:
            await asyncio.sleep(0.02)
        assert response.is_success
        assert not received
        reads.set()
        await slow
    *chunks, end = b"".join(received).strip().split(b"\n\n")
    text = "".join(json.loads(chunk[6:])["choices"][0]["text"] for chunk in chunks)
    assert text == alone.generate("a", raw=True, temp=0, max_tokens=200, ignore_eos=True).text
    assert end == b"data: [DONE]"


def test_settings(monkeypatch):
    for text, address in (("80", "127.0.0.1:80"), (":0", "127.0.0.1:0"), ("[::1]:0", "[::1]:0")):
        assert str(ServeParams(serve=text).serve) == address
    for bad in ({"serve": "host"}, {"serve": 70000}, {"api_key": ""}, {"allow_origin": "*"}):
        with pytest.raises(InputError, match=next(iter(bad)).replace("_", "-")):
            ServeParams(**bad)
    monkeypatch.setenv("PIPELINE_API_KEY", "hidden")
    assert ServeParams.with_environment().api_key == ("hidden",)
    assert "hidden" not in repr(ServeParams.with_environment())
    assert ServeParams.with_environment(api_key="own").api_key == ("own",)
    assert ServeParams.with_environment(no_api_key=True).api_key == ()
