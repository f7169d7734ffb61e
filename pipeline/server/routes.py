"""The routes of the API: OpenAI's, /health, /metrics, /v1/cluster, /v1/cancel and /v1/sessions.

Sessions are files in --session-dir, which clients know only by name. With several keys, each
has a folder there.
"""

import re
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import generate_latest

from pipeline.engine.api.engine import Conversation, Engine, before_next_turn, restore_for_all
from pipeline.engine.output.tasks import Prepared
from pipeline.engine.sessions import check_target, read_header
from pipeline.errors import InputError

from .admission import read_body
from .chat import prepare, prepare_text
from .guard import USER
from .image_links import fetch_images
from .models import in_thread
from .monitoring import cluster_status
from .protocol import CancelRequest, ChatRequest, RestoreRequest, TextRequest
from .reply import Reply
from .responses import ApiError, invalid, json_response
from .translation import OlderFunctions, Translation

router, own = APIRouter(), APIRouter()  # the first is served both with /v1 and without
_FRESH = {"Cache-Control": "no-store"}
_SESSION_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")
_SUFFIX = ".session"


@router.post("/chat/completions")
async def chat_completions(request: Request) -> Response:
    request.app.state.queue.require_room(1)  # before the body takes any memory
    body = await read_body(request, ChatRequest.parse)
    return Reply(request, OlderFunctions(body) if body.functions else Translation(body))


@router.post("/completions")
async def completions(request: Request) -> Response:
    request.app.state.queue.require_room(1)
    return Reply(request, Translation(await read_body(request, TextRequest.parse)))


@router.post("/cancel")
async def cancel(request: Request) -> Response:
    id = (await read_body(request, CancelRequest.parse)).target()
    request.app.state.queue.cancel(request.scope[USER], id)
    return json_response({"id": id, "cancelled": True})


@router.get("/models")
async def models(request: Request) -> Response:
    data = [_model(request, alias) for alias in await request.app.state.models.offered()]
    return json_response({"object": "list", "data": data})


@router.get("/models/{alias:path}")
async def model(request: Request, alias: str) -> Response:
    if alias not in await request.app.state.models.offered():
        raise ApiError(404, f"there is no model {alias!r:.200}", "model_not_found", "model")
    return json_response(_model(request, alias))


@own.api_route("/health", methods=["GET", "HEAD"])
async def health(request: Request) -> Response:
    status = request.app.state.models.status()
    if status.state in ("serving", "idle"):
        return json_response({"status": "ok"})
    reason = status.reason or f"the ring is {status.state}"
    body = ApiError(503, reason, status.state).body()
    return json_response({"status": status.state, "reason": reason} | body, 503)


@own.get("/v1/cluster")
async def cluster(request: Request) -> Response:
    await request.app.state.models.offered_lately()
    return JSONResponse(cluster_status(request.app.state.models), headers=_FRESH)


@own.get("/metrics")
async def prometheus(request: Request) -> Response:
    text = generate_latest(request.app.state.metrics.registry)
    return Response(text, media_type="text/plain; version=0.0.4", headers=_FRESH)


@router.post("/moderations")
@router.post("/audio/{rest:path}")
@router.post("/images/{rest:path}")
async def not_supported(request: Request) -> Response:
    message = "is not supported; this server gives text, embeddings and scores"
    raise ApiError(400, f"{request.scope['path'][:80]} {message}", "unsupported_route")


def _model(request: Request, alias: str) -> dict[str, Any]:
    """The context of a model that has not been opened is unknown, unless its preset gives one."""
    models, created = request.app.state.models, request.app.state.created
    card = models.known_card(alias)
    context = card.context if card else models.catalogue.presets[alias].params.context or None
    named = {"id": alias, "object": "model", "created": created, "owned_by": "pipeline-run"}
    if card:  # as OpenRouter's clients read it
        named["architecture"] = {"input_modalities": ["text", *["image"] * card.sees]}
    return named | {"context_length": context, "max_model_len": context}


class _SessionJob:
    """A save or a restore, as the queue sees it. Only computing a prompt can be cancelled."""

    def __init__(self, request: Request, id: str | None = None) -> None:
        self.user: str = request.scope[USER]
        self.id = id or f"session-{uuid.uuid4().hex}"
        self.conversation: Conversation | None = None
        self.error: ApiError | None = None

    def cancel(self) -> None:
        self.abort(ApiError(400, "the request was cancelled, and saved nothing", "cancelled"))

    def abort(self, error: ApiError) -> None:
        self.error = error
        if self.conversation:
            self.conversation.close()


@router.get("/sessions")
async def sessions(request: Request) -> Response:
    folder = _folder(request)

    def listing() -> list[dict[str, Any]]:
        entries = []
        for path in sorted(folder.glob(f"*{_SUFFIX}")):
            with suppress(FileNotFoundError):  # it has just been deleted
                if _SESSION_NAME.fullmatch(path.stem):
                    entries.append(_entry(path))
        return entries

    return json_response({"object": "list", "data": await in_thread(listing)})


@router.post("/sessions/{name}/save")
async def save(request: Request, name: str) -> Response:
    """The body is that of a completion, so that a client can send the same again."""
    path = _path(request, name)
    request.app.state.queue.require_room(1)
    body = await read_body(request, _parse_completion)
    job = _SessionJob(request, body.request_id)
    if isinstance(body, ChatRequest):
        await fetch_images(request.scope, body)

    def work(engine: Engine) -> dict[str, Any]:
        if isinstance(body, ChatRequest):
            body.default_system(request.app.state.models.system)
            body.messages = before_next_turn(body.messages)
            prompt = prepare(engine, body).prompt
        else:
            prompt = prepare_text(engine, body.prompts[0])
        with suppress(OSError):  # which the check then reports
            path.parent.mkdir(parents=True, exist_ok=True)
        check_target(path)
        with Conversation(engine, job.user) as job.conversation:
            mode, plain = body.expert_mode, Prepared(prompt.tokens, False, images=prompt.images)
            turn = job.conversation.stream(plain, max_tokens=1, expert_mode=mode)
            if job.error:
                turn.cancel()
            done = turn.result()
            if job.error:
                raise job.error
            conversation, job.conversation = job.conversation, None
            conversation.save(path)
        return _entry(path) | {"cached_tokens": done.cached_tokens}

    return await _with_a_ring(request, job, body.model, work)


@router.post("/sessions/{name}/restore")
async def restore(request: Request, name: str) -> Response:
    path = _existing(request, name)
    has_body = request.headers.get("content-length", "0") != "0"
    has_body = has_body or "transfer-encoding" in request.headers
    model = (await read_body(request, RestoreRequest.parse)).model if has_body else None

    def work(engine: Engine) -> dict[str, Any]:
        try:
            if not engine.params.keeps_prefixes:
                raise InputError("a session is restored into the prefix cache, which is off")
            cached = restore_for_all(engine, path, request.scope[USER])
        except InputError as error:
            message = f"{str(error).removesuffix('.')}. Its prompts will be computed afresh."
            raise ApiError(400, message, "session_refused") from None
        return _entry(path) | {"cached_tokens": cached}

    return await _with_a_ring(request, _SessionJob(request), model, work)


@router.delete("/sessions/{name}")
async def delete(request: Request, name: str) -> Response:
    try:
        await in_thread(_existing(request, name).unlink)
    except OSError as error:
        raise ApiError(500, f"the session {name} cannot be deleted: {error.strerror}") from None
    return json_response({"id": name, "object": "session", "deleted": True})


def _parse_completion(body: dict[str, Any]) -> ChatRequest | TextRequest:
    if "prompt" not in body:
        return ChatRequest.parse(body)
    text = TextRequest.parse(body)
    if len(text.prompts) > 1:
        raise invalid("prompt", "must be one prompt, since a session is one conversation")
    return text


async def _with_a_ring(
    request: Request, job: _SessionJob, model: str | None, work: Callable[[Engine], dict[str, Any]]
) -> Response:
    with request.app.state.queue.place(job, 1):
        async with request.app.state.models.use(model) as lease:
            result = await in_thread(work, lease.engine)
    return json_response(result | ({"model_fallback": True} if lease.fallback else {}))


def _folder(request: Request) -> Path:
    if not (folder := request.app.state.settings.session_dir):
        raise ApiError(400, "this server keeps no sessions; --session-dir would", "no_session_dir")
    own = Path(folder, f"key-{request.scope[USER]}")
    return own if len(request.app.state.settings.api_key) > 1 or own.is_dir() else Path(folder)


def _path(request: Request, name: str) -> Path:
    folder = _folder(request)
    if not _SESSION_NAME.fullmatch(name):
        raise invalid("name", "must be a letter or digit, then up to 99 of those or of . _ -")
    return folder / f"{name}{_SUFFIX}"


def _existing(request: Request, name: str) -> Path:
    if not (path := _path(request, name)).is_file():
        raise ApiError(404, f"there is no session {name}", "session_not_found", "name")
    return path


def _entry(path: Path) -> dict[str, Any]:
    stat = path.stat()
    entry = {"id": path.stem, "object": "session", "bytes": stat.st_size}
    entry["created"] = int(stat.st_mtime)
    try:
        header = read_header(path)
    except InputError as error:
        return entry | {"error": str(error)}
    made_by = {"model": header.model, "model_hash": header.identity.model_hash}
    return entry | made_by | {"links": header.origins, "tokens": len(header.tokens)}
