"""The OpenAI routes, /health and /v1/cancel."""

from typing import Any

from fastapi import APIRouter, Request, Response

from .admission import read_body
from .choices import ChatChoice, TextChoice
from .encoding import json_response
from .errors import ApiError
from .protocol import CancelRequest, ChatRequest, TextRequest
from .reply import Reply

router = APIRouter()


@router.post("/v1/chat/completions")
async def chat_completions(request: Request) -> Response:
    request.app.state.queue.require_room(1)  # before the body takes any memory
    return Reply(await read_body(request, ChatRequest.parse), ChatChoice, request.app.state)


@router.post("/v1/completions")
async def completions(request: Request) -> Response:
    request.app.state.queue.require_room(1)
    return Reply(await read_body(request, TextRequest.parse), TextChoice, request.app.state)


@router.post("/v1/cancel")
async def cancel(request: Request) -> Response:
    id = (await read_body(request, CancelRequest.parse)).target()
    request.app.state.queue.cancel(id)
    return json_response({"id": id, "cancelled": True})


@router.get("/v1/models")
async def models(request: Request) -> Response:
    data = [_model(request, alias) for alias in request.app.state.models.aliases]
    return json_response({"object": "list", "data": data})


@router.get("/v1/models/{alias:path}")
async def model(request: Request, alias: str) -> Response:
    if alias not in request.app.state.models.aliases:
        raise ApiError(404, f"there is no model {alias!r:.200}", "model_not_found", "model")
    return json_response(_model(request, alias))


@router.api_route("/health", methods=["GET", "HEAD"])
async def health(request: Request) -> Response:
    status = request.app.state.models.status()
    if status.state == "serving":
        return json_response({"status": "ok"})
    reason = status.reason or f"the ring is {status.state}"
    body = ApiError(503, reason, status.state).body()
    return json_response({"status": status.state, "reason": reason} | body, 503)


@router.post("/v1/embeddings")
@router.post("/v1/responses")
@router.post("/v1/moderations")
@router.post("/v1/audio/{rest:path}")
@router.post("/v1/images/{rest:path}")
async def not_supported(request: Request) -> Response:
    message = "is not supported; this server has /v1/chat/completions and /v1/completions"
    raise ApiError(400, f"{request.scope['path'][:80]} {message}", "unsupported_route")


def _model(request: Request, alias: str) -> dict[str, Any]:
    created = request.app.state.created
    return {"id": alias, "object": "model", "created": created, "owned_by": "pipeline-run"}
