"""Puts the routes together behind the guard, and runs them on uvicorn."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from uvicorn.protocols.http.h11_impl import H11Protocol

from pipeline.address import Address
from pipeline.params.serve import ServeParams

from . import dashboard, routes
from .admission import Queue, RequestMemory
from .apis import anthropic, embeddings, llama_cpp, ollama, openai_responses
from .apis.response_store import ResponseStore
from .connections import NEXT_REQUEST_S, Acceptor, Tracked, limits_for
from .embedders import Embedders
from .guard import Guard, PagePass, refusal
from .models import Models
from .monitoring import Metrics
from .responses import ApiError

log = logging.getLogger(__name__)
_LAST_WRITES_S = 2
_STORED_BYTES = 64 << 20  # of responses
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def make_app(models: Models, settings: ServeParams, page_pass: str = "") -> FastAPI:
    """The caller starts and closes `models`. A standby admits pages that show its `page_pass`."""
    # The pages that FastAPI would add load their scripts from another site.
    app = FastAPI(openapi_url=None, exception_handlers={HTTPException: _no_route})
    app.state.models, app.state.metrics, app.state.settings = models, Metrics(models), settings
    app.state.queue, app.state.created = Queue(settings.max_queue), int(time.time())
    share = min(_STORED_BYTES, models.params.request_memory // 8) // max(len(settings.api_key), 1)
    app.state.embedders = Embedders(models)
    app.state.stores = defaultdict(lambda: ResponseStore(share))
    for prefix in "/v1", "":
        for api in routes, openai_responses, anthropic, embeddings:
            app.include_router(api.router, prefix=prefix)
    for router in routes.own, ollama.router, embeddings.ollama, llama_cpp.router:
        app.include_router(router)
    app.include_router(dashboard.router())
    app.state.memory = RequestMemory(lambda: models.params.request_memory)
    app.add_middleware(Guard, state=app.state)
    if settings.allow_origin:  # outside the guard, since a browser's preflight has no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allow_origin,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "retry-after"],
        )
    if page_pass:
        app.add_middleware(PagePass, secret=page_pass)
    return app


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{request.method} {request.scope['path'][:80]}: {error.detail.lower()}"
    response = refusal(request.scope, ApiError(error.status_code, message))
    response.headers.update(error.headers or {})
    return response


class _Server(uvicorn.Server):
    """uvicorn's server, without its signal handlers."""

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `serve` has them, since it must end the open replies before uvicorn waits for them


async def serve(
    port: socket.socket, models: Models, settings: ServeParams, page_pass: str = ""
) -> None:
    """Serve on the main thread until a signal comes, or raise the models' failure."""
    connections, replies = limits_for(settings.max_queue)
    app = make_app(models, replace(settings, max_queue=replies), page_pass)
    # Its warnings are of clients' malformed requests, which must not fill the log.
    logging.getLogger("uvicorn.error").setLevel(logging.ERROR)
    config = uvicorn.Config(
        Tracked(app),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=NEXT_REQUEST_S,
    )
    server = _Server(config)

    def protocol(state: dict[str, Any]) -> asyncio.Protocol:
        return H11Protocol(config, server.server_state, state)  # which bounds the headers

    signalled = _on_a_signal()
    url = f"http://{Address(*port.getsockname()[:2])}"
    log.info("listening on %s", url)
    models.start()
    announcing = asyncio.create_task(_announce(models, url))
    failed = asyncio.create_task(models.failure())
    running = asyncio.create_task(server.serve([]))
    accepting = asyncio.create_task(Acceptor(port, connections, protocol).run())
    await asyncio.wait([signalled, failed, running, accepting], return_when=asyncio.FIRST_COMPLETED)
    announcing.cancel()
    if failed.done():  # the open replies are about to tell their clients the real cause
        await asyncio.sleep(0.2)
    else:
        log.info("stopping")
    app.state.queue.close()
    accepting.cancel()
    server.should_exit = True
    if not (await asyncio.wait([running], timeout=_LAST_WRITES_S))[0]:
        for connection in list(server.server_state.connections):  # which do not read, or send
            connection.transport.abort()
        await asyncio.wait([running], timeout=_LAST_WRITES_S)
    failure = failed.result() if failed.done() else None
    await models.close()
    if failure:
        raise failure
    for task in (running, accepting):
        if task.done() and not task.cancelled():
            task.result()


async def _announce(models: Models, url: str) -> None:
    if (
        models.status().state == "idle"
        and not models.catalogue.presets
        and models.catalogue.encoders
    ):
        log.info("%s is ready at %s/v1", " and ".join(models.catalogue.encoders), url)
        return
    if models.status().state == "idle":
        count = len(await models.offered())
        log.info("ready at %s/v1, with %d pulled models to load on demand", url, count)
        return
    while models.status().state != "serving":
        await asyncio.sleep(0.05)
    log.info("%s is ready at %s/v1", models.alias, url)


def _on_a_signal() -> asyncio.Task[object]:
    loop, came = asyncio.get_running_loop(), asyncio.Event()

    def stop(number: int, _frame: object) -> None:
        for each in _SIGNALS:
            signal.signal(each, lambda *_: os._exit(128 + number))  # a second one does not wait
        loop.call_soon_threadsafe(came.set)

    for number in _SIGNALS:
        signal.signal(number, stop)
    return asyncio.create_task(came.wait())
