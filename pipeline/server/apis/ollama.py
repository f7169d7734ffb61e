"""Ollama's API, but for making and deleting models."""

import hashlib
import json
import time
from datetime import UTC, datetime
from typing import Any

from fastapi import APIRouter, Request, Response

from pipeline.engine.output.tasks import Completion
from pipeline.server.admission import read_body
from pipeline.server.protocol import ChatRequest, CompletionRequest, TextRequest
from pipeline.server.reply import Reply, with_tokenizer
from pipeline.server.responses import ApiError, invalid, json_line, json_response
from pipeline.server.translation import Json, Parts

from .bodies import base64_part, call, joined, objects, parse, refuse, take, with_schema

router = APIRouter(prefix="/api")
_VERSION = (
    "0.12.0"  # of Ollama, whose API this follows. Clients compare it with the least they need
)


@router.post("/chat")
async def chat(request: Request) -> Response:
    return await _reply(request, is_chat=True)


@router.post("/generate")
async def generate(request: Request) -> Response:
    return await _reply(request, is_chat=False)


@router.get("/version")
async def version() -> Response:
    return json_response({"version": _VERSION})


@router.get("/tags")
async def tags(request: Request) -> Response:
    aliases = await request.app.state.models.offered()
    return json_response({"models": [_listed(request, alias) for alias in aliases]})


@router.get("/ps")
async def running(request: Request) -> Response:
    models = request.app.state.models
    left_s = models.unloads_in_s
    more = {
        "expires_at": "9999-01-01T00:00:00Z" if left_s is None else _time(time.time() + left_s),
        "size_vram": 0,
        "context_length": models.engine.context if models.engine else 0,
    }
    is_held = models.status().state in ("serving", "recovering")
    return json_response({"models": [_listed(request, models.alias) | more] * is_held})


@router.post("/pull")
async def pull(request: Request) -> Response:
    body = await read_body(request, dict)
    await request.app.state.models.pull(take(body, "model", str, "") or take(body, "name", str))
    return Response(json_line({"status": "success"}), media_type="application/json")


@router.post("/show")
async def show(request: Request) -> Response:
    body, models = await read_body(request, dict), request.app.state.models
    name = take(body, "model", str, "") or take(body, "name", str, "")
    preset, _ = await models.find(_alias(request, name))
    card, listed = await models.card(preset), _listed(request, preset.alias)
    able = {
        card.role: True,
        "tools": card.template,
        "thinking": card.thinks,
        "insert": card.fills_in,
        "vision": card.sees,
    }
    info = {"general.architecture": card.family, "general.basename": preset.alias}
    return json_response(
        {
            "modified_at": listed["modified_at"],
            "template": card.template,
            "details": listed["details"],
            "model_info": info | {f"{card.family}.context_length": card.context},
            "capabilities": [name for name, has in able.items() if has],
        }
    )


def _listed(request: Request, alias: str) -> Json:
    """Only a pulled model has a size. Its digest is that of its name, which costs no reading."""
    card = request.app.state.models.known_card(alias)
    family = card.family if card else ""
    details = {"format": "", "family": family, "families": [family] if card else []}
    return {
        "name": alias,
        "model": alias,
        "modified_at": _time(request.app.state.created),
        "size": request.app.state.models.catalogue.size_of(alias),
        "digest": hashlib.sha256(alias.encode()).hexdigest(),
        "details": details | {"parent_model": "", "parameter_size": "", "quantization_level": ""},
    }


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def _alias(request: Request, name: str) -> str:
    return (
        name if name in request.app.state.models.catalogue.presets else name.removesuffix(":latest")
    )


async def _reply(request: Request, is_chat: bool) -> Response:
    def parsed(body: Json) -> CompletionRequest | str:
        body["model"] = name = _alias(request, take(body, "model", str, ""))
        asks = (
            body.get("messages") if is_chat else any(map(body.get, ("prompt", "suffix", "images")))
        )
        return _parse(body, is_chat) if asks else name

    request.app.state.queue.require_room(1)
    if not isinstance(asked := await read_body(request, parsed), str):
        return Reply(request, Lines(asked, is_chat))
    await with_tokenizer(request, asked, lambda engine: None)  # with nothing to answer, it loads
    reply = {"message": {"role": "assistant", "content": ""}} if is_chat else {"response": ""}
    ending = {"done": True, "done_reason": "load"}
    return json_response({"model": asked, "created_at": _time(time.time())} | reply | ending)


def _parse(body: Json, is_chat: bool) -> CompletionRequest:
    refuse(body, "template", "context")
    options = take(body, "options", dict, {})
    length = options.pop("num_predict", None)
    body.pop("keep_alive", None)  # the ring keeps its model until another is asked for
    body = options | body | {"stream": take(body, "stream", bool, True)}
    body["max_tokens"] = -1 if length in (None, -2) else length
    if length is None and not (body.get("raw") or body.get("suffix")):
        del body["max_tokens"]
    if wanted := body.pop("format", None):
        if wanted != "json" and not isinstance(wanted, dict):
            raise invalid("format", 'must be "json" or a schema')
        body["response_format"] = (
            {"type": "json_object"} if wanted == "json" else with_schema(wanted)
        )
    think = body.pop("think", None)
    names = {"max_tokens": "options.num_predict", "enable_thinking": "think"}
    if is_chat:
        refuse(body, "images")
        body["messages"] = _messages(body["messages"])
    elif body.pop("raw", None) or body.get("suffix"):
        if body.pop("images", None):
            raise invalid("images", "need the chat template, so they go with no raw or suffix")
        return parse(TextRequest, body, names)
    else:
        system = take(body, "system", str, "")
        body["messages"] = [{"role": "system", "content": system}] * bool(system)
        body["messages"].append({"role": "user", "content": _content(body, "prompt", "")})
    body["reasoning_effort" if isinstance(think, str) else "enable_thinking"] = think
    return parse(ChatRequest, body, names)


def _content(holder: Json, key: str, at: str) -> str | list[Json]:
    """Its `images`, and then its text."""
    name, parts = f"{at}.images".removeprefix("."), list[Json | str]()
    for index, image in enumerate(take(holder, "images", list, [], at)):
        if not isinstance(image, str):
            raise invalid(f"{name}[{index}]", "must be an image in base64")
        parts.append(base64_part(image, f"{name}[{index}]"))
    return joined([*parts, take(holder, key, str, "", at)])


def _messages(messages: Any) -> list[Json]:
    """Calls need have no ids here, so a result answers the first open call of its tool."""
    waiting: list[tuple[str, str]] = []
    for at, message in objects(messages, "messages"):
        if message.get("images"):
            message["content"] = _content(message, "content", at)
        message.setdefault("content", "")
        calls = []
        for name, one in objects(take(message, "tool_calls", list, [], at), f"{at}.tool_calls"):
            function = take(one, "function", dict, at=name)
            tool = take(function, "name", str, at=f"{name}.function")
            id = (
                take(one, "id", str, "", name)
                or f"call_{hashlib.sha256(name.encode()).hexdigest()[:24]}"
            )
            calls.append(call(id, tool, function.get("arguments")))
        if calls:
            message["tool_calls"], waiting = (
                calls,
                [(one["id"], one["function"]["name"]) for one in calls],
            )
        if message.get("role") == "tool" and not message.get("tool_call_id"):
            if not waiting:
                raise invalid(at, "is a tool's result, but no earlier call lacks one")
            answered = next(
                (one for one in waiting if one[1] == message.get("tool_name")), waiting[0]
            )
            waiting.remove(answered)
            message["tool_call_id"] = answered[0]
    return list(messages)


class Lines(Parts):
    """A reply as lines of JSON."""

    media_type, keep_alive = "application/x-ndjson", b" "  # clients parse even an empty line

    def __init__(self, request: CompletionRequest, is_chat: bool) -> None:
        super().__init__(request)
        self._is_chat, self._began = is_chat, time.monotonic()
        self._texts: dict[bool, list[str]] = {False: [], True: []}
        self._calls: list[Json] = []

    def add_text(self, text: str, is_thought: bool) -> bytes:
        self._texts[is_thought].append(text)
        return json_line(self._line("", text) if is_thought else self._line(text))

    def add_call(self, id: str, name: str, arguments: str) -> bytes:
        function = {"index": len(self._calls), "name": name, "arguments": json.loads(arguments)}
        self._calls.append({"id": id, "function": function})
        return json_line(self._line("", "", self._calls[-1:]))

    def end(self, results: list[Completion], totals: Json) -> bytes:
        return json_line(self._line("") | self._ending(results[0]))

    def failure(self, error: ApiError) -> bytes:
        return json_line(error.body("/api/"))

    def body(self, done: Completion) -> Json:
        text, thought = ("".join(self._texts[is_thought]) for is_thought in (False, True))
        return self._line(text, thought, self._calls) | self._ending(done)

    def _line(self, text: str, thought: str = "", calls: list[Json] | None = None) -> Json:
        more = {
            key: value for key, value in (("thinking", thought), ("tool_calls", calls)) if value
        }
        part = (
            {"message": {"role": "assistant", "content": text} | more}
            if self._is_chat
            else {"response": text} | more
        )
        return (
            {"model": self.header["model"], "created_at": _time(time.time())}
            | part
            | {"done": False}
        )

    def _ending(self, done: Completion) -> Json:
        total = time.monotonic() - self._began
        seconds = {"total": total, "prompt_eval": done.first_token_s, "eval": done.decode_s}
        seconds["load"] = max(total - done.first_token_s - done.decode_s, 0)
        return {
            "done": True,
            "done_reason": "stop" if self.reason == "tool_calls" else self.reason,
            "prompt_eval_count": len(done.prompt_tokens),
            "eval_count": len(done.tokens),
        } | {f"{name}_duration": round(value * 1e9) for name, value in seconds.items()}
