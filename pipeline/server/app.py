"""The routes of the server, put together behind its guard."""

import time

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from pipeline.params.serve import ServeParams

from . import dashboard, monitoring, routes, sessions
from .errors import ApiError
from .guard import Guard
from .memory import Claims, RequestMemory
from .models import Models
from .queue import Queue


def make_app(models: Models, settings: ServeParams) -> FastAPI:
    """The caller starts and closes `models`."""
    # The pages that FastAPI would add load their scripts from another site.
    app = FastAPI(openapi_url=None, exception_handlers={HTTPException: _no_route})
    metrics = monitoring.Metrics(models)
    app.state.models, app.state.metrics, app.state.settings = models, metrics, settings
    app.state.queue, app.state.created = Queue(settings.max_queue), int(time.time())
    for router in (
        routes.router,
        sessions.router,
        monitoring.router(models, metrics),
        dashboard.router(),
    ):
        app.include_router(router)
    app.state.memory = RequestMemory(lambda: models.preset.params.request_memory)
    app.add_middleware(Claims, memory=app.state.memory)
    app.add_middleware(Guard, settings=settings, answered=metrics.answered)
    if settings.allow_origin:  # outside the guard, since a browser's preflight has no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allow_origin,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "retry-after"],
        )
    return app


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{request.method} {request.scope['path'][:80]}: {error.detail.lower()}"
    response = ApiError(error.status_code, message).response()
    response.headers.update(error.headers or {})
    return response
