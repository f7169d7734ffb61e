"""OpenAI's Responses."""

import itertools
import json
import uuid
from typing import Any

from fastapi import APIRouter, Request, Response

from pipeline.engine.output.tasks import Completion
from pipeline.server.admission import CLAIM, memory_for, read_body
from pipeline.server.choices import Choice
from pipeline.server.guard import USER
from pipeline.server.protocol import ChatRequest
from pipeline.server.protocol.validation import log_once, shown
from pipeline.server.reply import Reply
from pipeline.server.responses import ApiError, event, invalid, json_response
from pipeline.server.translation import Json, Parts

from .bodies import (
    call,
    image_part,
    joined,
    leave_out,
    objects,
    parse,
    part_text,
    refuse,
    take,
    text_of,
    with_schema,
)
from .response_store import ResponseStore, Stored

router = APIRouter()
_TEXTS = "input_text", "output_text", "text", "refusal"
_ECHOED: Json = {  # in the response, with their defaults
    **dict.fromkeys(("instructions", "max_output_tokens", "previous_response_id", "reasoning")),
    **dict.fromkeys(("temperature", "top_p")),
    "metadata": {},
    "parallel_tool_calls": True,
    "store": True,
    "tool_choice": "auto",
    "tools": [],
    "text": {"format": {"type": "text"}},
    "truncation": "disabled",
}


def _store(request: Request) -> ResponseStore:
    store: ResponseStore = request.app.state.stores[request.scope[USER]]
    return store


@router.post("/responses")
async def create(request: Request) -> Response:
    request.app.state.queue.require_room(1)
    body, claim, store = await read_body(request, dict), request.scope[CLAIM], _store(request)
    earlier = b"[]"
    if previous := take(dict(body), "previous_response_id", str, ""):
        earlier = store.get(previous, "previous_response_id").messages
        claim.need("earlier responses", memory_for(earlier))
    return Reply(request, await claim.compute(lambda: _parse(body, json.loads(earlier), store)))


@router.get("/responses/{id}")
async def retrieve(request: Request, id: str) -> Response:
    return Response(_store(request).get(id).response, media_type="application/json")


@router.delete("/responses/{id}")
async def delete(request: Request, id: str) -> Response:
    _store(request).delete(id)
    return json_response({"id": id, "object": "response", "deleted": True})


def _parse(body: Json, chat: list[Json], store: ResponseStore) -> "Items":
    echoed = {
        key: default if body.get(key) is None else body[key] for key, default in _ECHOED.items()
    }
    refuse(body, "background", "conversation", "prompt")
    if "message.output_text.logprobs" in take(body, "include", list, []):
        raise invalid("include", "cannot have logprobs; /v1/chat/completions gives those")
    if isinstance(body.get("input"), str):
        body["input"] = [{"role": "user", "content": body["input"]}]
    for at, item in objects(take(body, "input", list, [] if chat else None), "input"):
        _add_item(chat, item, at)
    tools = []
    for _, tool in objects(take(body, "tools", list, []), "tools"):
        if tool.get("type") == "function":
            tools.append({"function": tool})
        else:
            leave_out(tool.get("type"))
    if isinstance(choice := body.get("tool_choice"), dict):
        if choice.get("type") != "function":
            raise invalid(
                "tool_choice", f"is of type {shown(choice.get('type'))}, which is not supported"
            )
        body["tool_choice"] = {"function": choice}
    text = dict(take(body, "text", dict, {}))
    wanted = take(text, "format", dict, {"type": "text"}, "text")
    if wanted.get("type") == "json_schema":
        wanted = with_schema(
            take(dict(wanted), "schema", dict, at="text.format"), wanted.get("strict")
        )
    instructions = take(body, "instructions", str, "")
    for key in (
        "previous_response_id",
        "truncation",
        "max_tool_calls",
    ):  # the last is of built-in tools
        body.pop(key, None)
    body |= {
        "messages": [{"role": "system", "content": instructions}] * bool(instructions) + chat,
        "tools": tools,
        "response_format": wanted,
        "verbosity": text.get("verbosity"),
        "max_tokens": body.pop("max_output_tokens", None),
        "continue_final_message": False,
    }
    names = {
        "max_tokens": "max_output_tokens",
        "messages": "input",
        "response_format.type": "text.format.type",
    }
    return Items(parse(ChatRequest, body, names), echoed, chat, store)


def _content(content: Any, name: str) -> str | list[Json]:
    def part(at: str, one: Json) -> Json | str:
        if one.get("type") != "input_image":
            return part_text(one, at, _TEXTS)
        if one.get("file_id"):
            raise invalid(f"{at}.file_id", "is not supported, since the server keeps no files")
        return image_part(take(one, "image_url", str, at=at), f"{at}.image_url")

    if isinstance(content, str):
        return content
    return joined(list(itertools.starmap(part, objects(content, name))))


def _add_item(chat: list[Json], item: Json, at: str) -> None:
    """A turn's reasoning, text and calls are items of their own here, and one message for us."""

    def turn(*unless: str) -> Json:
        if not chat or chat[-1]["role"] != "assistant" or any(map(chat[-1].get, unless)):
            chat.append({"role": "assistant"})
        return chat[-1]

    match item.get("type") or "message":
        case "message":
            role = take(item, "role", str, at=at)
            if role not in ("user", "assistant", "system", "developer"):
                raise invalid(f"{at}.role", f"cannot be {shown(role)}")
            content = _content(item.get("content"), f"{at}.content")
            if role == "assistant":
                turn("content")["content"] = content
            else:
                chat.append({"role": role, "content": content})
        case "reasoning":
            parts = item.get("content") or item.get("summary") or []
            if text := text_of(parts, f"{at}.content", ("reasoning_text", "summary_text", "text")):
                turn("content", "reasoning_content", "tool_calls")["reasoning_content"] = text
        case "function_call" | "custom_tool_call":
            id, name = (take(item, key, str, at=at) for key in ("call_id", "name"))
            arguments = {"input": item["input"]} if "input" in item else item.get("arguments")
            turn().setdefault("tool_calls", []).append(call(id, name, arguments))
        case "function_call_output" | "custom_tool_call_output":
            content = _content(item.get("output") or "", f"{at}.output")
            id = take(item, "call_id", str, at=at)
            chat.append({"role": "tool", "tool_call_id": id, "content": content})
        case str(kind) if kind.endswith(("_call", "_call_output")):
            log_once(f"items of type {shown(kind)} are of no tool here, and are left out")
        case kind:
            raise invalid(at, f"is of type {shown(kind)}, which is not supported")


class Items(Parts):
    """A reply as output items."""

    id_prefix = "resp_"

    def __init__(
        self, request: ChatRequest, echoed: Json, chat: list[Json], store: ResponseStore
    ) -> None:
        super().__init__(request)
        self._echoed, self._chat, self._store = echoed, chat, store
        self._items: list[Json] = []
        self._pieces: list[str] = []  # of the last item, while that is open
        self._numbers = itertools.count()

    def begin(self, choice: Choice) -> bytes:
        response = self._response("in_progress")
        return b"".join(self._event(kind, response=response) for kind in ("created", "in_progress"))

    def add_text(self, text: str, is_thought: bool) -> bytes:
        kind, events = "reasoning" if is_thought else "message", b""
        if not self._pieces or self._items[-1]["type"] != kind:
            own: Json = {"summary": []} if is_thought else {"role": "assistant"}
            events = self._open("rs" if is_thought else "msg", type=kind, content=[], **own)
            events += self._of_part("content_part.added", part=self._part(""))
        self._pieces.append(text)
        return events + self._of_text("delta", delta=text)

    def add_call(self, id: str, name: str, arguments: str) -> bytes:
        events = self._open("fc", type="function_call", call_id=id, name=name, arguments="")
        item = self._items[-1]
        item |= {"arguments": arguments, "status": "completed"}
        place = {"item_id": item["id"], "output_index": len(self._items) - 1}
        events += self._event("function_call_arguments.delta", **place, delta=arguments)
        events += self._event(
            "function_call_arguments.done", **place, name=name, arguments=arguments
        )
        return events + self._of_item("done")

    def end(self, results: list[Completion], totals: Json) -> bytes:
        is_whole = self.reason in ("stop", "tool_calls")
        status = "completed" if is_whole else "incomplete"
        events, response = self._close(status), self.body(results[0])
        if self._echoed["store"]:
            for item in json.loads(json.dumps(self._items)):
                _add_item(self._chat, item, "output")
            stored = Stored(*(json.dumps(one).encode() for one in (response, self._chat)))
            self._store.put(response["id"], stored)
        return events + self._event(status, response=response)

    def failure(self, error: ApiError) -> bytes:
        cause = {"code": error.code or "server_error", "message": error.message}
        return self._event("failed", response=self._response("failed") | {"error": cause})

    def body(self, done: Completion) -> Json:
        status = {"length": "incomplete", "cancelled": "cancelled"}.get(self.reason, "completed")
        read, written = len(done.prompt_tokens), len(done.tokens)
        usage = {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": done.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": done.reasoning_tokens},
            "total_tokens": read + written,
        }
        why = {"reason": "max_output_tokens"} if status == "incomplete" else None
        return self._response(status) | {"usage": usage, "incomplete_details": why}

    def _response(self, status: str) -> Json:
        header = self.header
        own = {
            "id": header["id"],
            "object": "response",
            "created_at": header["created"],
            "model": header["model"],
        }
        blank = dict.fromkeys(("error", "incomplete_details", "usage"))
        return own | {"status": status, "output": self._items} | blank | self._echoed

    def _open(self, prefix: str, **item: Any) -> bytes:
        closing = self._close("completed")
        self._items.append({"id": f"{prefix}_{uuid.uuid4().hex}", "status": "in_progress", **item})
        return closing + self._of_item("added")

    def _close(self, status: str) -> bytes:
        if not self._pieces:
            return b""
        text, self._pieces = "".join(self._pieces), []
        self._items[-1] |= {"content": [part := self._part(text)], "status": status}
        events = self._of_text("done", text=text) + self._of_part("content_part.done", part=part)
        return events + self._of_item("done")

    def _part(self, text: str) -> Json:
        if self._items[-1]["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}

    def _of_text(self, step: str, **fields: Any) -> bytes:
        if self._items[-1]["type"] == "reasoning":
            return self._of_part(f"reasoning_text.{step}", **fields)
        return self._of_part(f"output_text.{step}", **fields, logprobs=[])

    def _of_part(self, kind: str, **fields: Any) -> bytes:
        place = {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}
        return self._event(kind, **place, content_index=0, **fields)

    def _of_item(self, step: str) -> bytes:
        return self._event(
            f"output_item.{step}", output_index=len(self._items) - 1, item=self._items[-1]
        )

    def _event(self, kind: str, **fields: Any) -> bytes:
        kind = f"response.{kind}"
        return event({"type": kind, "sequence_number": next(self._numbers), **fields}, kind)
