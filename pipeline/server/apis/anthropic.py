"""Anthropic's Messages."""

import json
import re
from typing import Any

from fastapi import APIRouter, Request, Response

from pipeline.engine.output.tasks import Completion
from pipeline.server.admission import read_body
from pipeline.server.chat import render
from pipeline.server.choices import Choice
from pipeline.server.image_links import fetch_images
from pipeline.server.protocol import ChatRequest
from pipeline.server.protocol.validation import shown
from pipeline.server.reply import Reply, image_bytes, with_tokenizer
from pipeline.server.responses import ApiError, event, invalid, json_response
from pipeline.server.translation import Json, Parts

from .bodies import (
    base64_part,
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

router = APIRouter()
# Claude Code begins with this. It differs in each request, so nothing after it could be reused.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n*", re.MULTILINE)
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


@router.post("/messages")
async def messages(request: Request) -> Response:
    request.app.state.queue.require_room(1)
    return Reply(request, Message(await read_body(request, _parse)))


@router.post("/messages/count_tokens")
async def count_tokens(request: Request) -> Response:
    """A chat that is too long for the context is counted too."""
    chat = await read_body(request, _parse)
    chat.default_system(request.app.state.models.system)
    await fetch_images(request.scope, chat)
    count = await with_tokenizer(
        request, chat.model, lambda e: e.prompts.count(render(e, chat)[0]), image_bytes(chat)
    )
    return json_response({"input_tokens": count})


def _parse(body: Json) -> ChatRequest:
    refuse(body, "container", "mcp_servers")
    chat = []
    if system := _BILLING_LINE.sub("", text_of(body.pop("system", None) or "", "system")):
        chat.append({"role": "system", "content": system})
    for at, message in objects(take(body, "messages", list), "messages"):
        chat += _messages(message, at)
    tools = []
    for at, tool in objects(take(body, "tools", list, []), "tools"):
        if tool.get("type") in (None, "custom"):
            tools.append(
                {"function": tool | {"parameters": take(tool, "input_schema", dict, at=at)}}
            )
        else:
            leave_out(tool["type"])
    choice = take(body, "tool_choice", dict, {"type": "auto"})
    if (kind := take(choice, "type", str, at="tool_choice")) not in (*_CHOICES, "tool"):
        raise invalid("tool_choice.type", f"must be auto, any, tool or none, not {shown(kind)}")
    output = take(body, "output_config", dict, {})
    if wanted := take(output, "format", dict, take(body, "output_format", dict, {})):
        body["response_format"] = with_schema(
            take(wanted, "schema", dict, at="output_config.format")
        )
    body |= {
        "messages": chat,
        "tools": tools,
        "tool_choice": _CHOICES.get(kind) or {"function": choice},
        "parallel_tool_calls": not choice.get("disable_parallel_tool_use"),
        "stop": body.pop("stop_sequences", None),
        "reasoning_effort": output.get("effort"),
    }
    return parse(ChatRequest, body, {"stop": "stop_sequences"})


def _messages(message: Json, at: str) -> list[Json]:
    """A user's message may hold the results of tools, which are messages of their own for us."""
    role, content = take(message, "role", str, at=at), message.get("content")
    if role not in ("user", "assistant", "system"):
        raise invalid(f"{at}.role", f"must be user, assistant or system, not {shown(role)}")
    if isinstance(content, str):
        return [{"role": role, "content": content}]
    texts, thoughts, calls, results = [], [], [], []
    for name, block in objects(content, f"{at}.content"):
        match block.get("type"), role:
            case "tool_use", "assistant":
                id, tool = (take(block, key, str, at=name) for key in ("id", "name"))
                calls.append(call(id, tool, take(block, "input", dict, {}, name)))
            case "tool_result", "user":
                parts = _parts(block.get("content") or "", f"{name}.content")
                if block.get("is_error"):
                    first = parts.pop(0) if isinstance(parts[0], str) else ""
                    parts.insert(0, f"Error: {first}")
                id = take(block, "tool_use_id", str, at=name)
                results.append({"role": "tool", "tool_call_id": id, "content": joined(parts)})
            case "thinking", "assistant":
                thoughts.append(take(block, "thinking", str, at=name))
            case "redacted_thinking", "assistant":  # which only Anthropic can read
                pass
            case _:
                texts.append(_part(block, name))
    own: Json = {"role": role, "content": joined(texts)}
    own |= {"reasoning_content": "\n".join(thoughts), "tool_calls": calls}
    return [*results, own] if texts or not results else results


def _parts(content: Any, name: str) -> list[Json | str]:
    if isinstance(content, str):
        return [content]
    return [_part(block, at) for at, block in objects(content, name)]


def _part(block: Json, at: str) -> Json | str:
    if block.get("type") != "image":
        return part_text(block, at)
    source, at = take(block, "source", dict, at=at), f"{at}.source"
    match source.get("type"):
        case "base64":
            return base64_part(take(source, "data", str, at=at), f"{at}.data")
        case "url":
            return image_part(take(source, "url", str, at=at), f"{at}.url")
        case kind:
            raise invalid(f"{at}.type", f"must be base64 or url, not {shown(kind)}")


def _event(kind: str, **fields: Any) -> bytes:
    return event({"type": kind, **fields}, kind)


class Message(Parts):
    """A reply as content blocks."""

    id_prefix, keep_alive = "msg_", _event("ping")

    def __init__(self, request: ChatRequest) -> None:
        super().__init__(request)
        self._blocks: list[Json] = []
        self._pieces: list[str] = []  # of the last block, if that is of text or thinking
        self._choice: Choice

    def begin(self, choice: Choice) -> bytes:
        self._choice = choice
        usage = {
            "input_tokens": len(choice.prompt.tokens) if choice.prompt else 0,
            "output_tokens": 0,
        }
        ending = {"stop_reason": None, "stop_sequence": None}
        return _event("message_start", message=self._message([], ending, usage))

    def add_text(self, text: str, is_thought: bool) -> bytes:
        kind, opening = "thinking" if is_thought else "text", b""
        if not self._blocks or self._blocks[-1]["type"] != kind:
            opening = self._open(
                {"type": kind, kind: ""} | ({"signature": ""} if is_thought else {})
            )
        self._pieces.append(text)
        return opening + self._delta({"type": f"{kind}_delta", kind: text})

    def add_call(self, id: str, name: str, arguments: str) -> bytes:
        opening = self._open({"type": "tool_use", "id": id, "name": name, "input": {}})
        self._blocks[-1]["input"] = json.loads(arguments)
        return opening + self._delta({"type": "input_json_delta", "partial_json": arguments})

    def end(self, results: list[Completion], totals: Json) -> bytes:
        last = _event("message_delta", delta=self._ending(results[0]), usage=_usage(results[0]))
        return self._close() + last + _event("message_stop")

    def failure(self, error: ApiError) -> bytes:
        return event(error.body("/messages"), "error")

    def body(self, done: Completion) -> Json:
        return self._message(self._blocks, self._ending(done), _usage(done))

    def _message(self, content: list[Json], ending: Json, usage: Json) -> Json:
        names = {"id": self.header["id"], "model": self.header["model"]}
        return (
            names
            | {"type": "message", "role": "assistant", "content": content, "usage": usage}
            | ending
        )

    def _ending(self, done: Completion) -> Json:
        """Anthropic has no word for a cancelled reply. It is cut short, like a long one."""
        stop = self._choice.stop_string(done, self.request.stop) if self.reason == "stop" else None
        reason = "stop_sequence" if stop else _REASONS.get(self.reason, "max_tokens")
        return {"stop_reason": reason, "stop_sequence": stop}

    def _open(self, block: Json) -> bytes:
        closing = self._close()
        self._blocks.append(block)
        return closing + _event(
            "content_block_start", index=len(self._blocks) - 1, content_block=block
        )

    def _delta(self, delta: Json) -> bytes:
        return _event("content_block_delta", index=len(self._blocks) - 1, delta=delta)

    def _close(self) -> bytes:
        if not self._blocks:
            return b""
        if self._pieces:
            self._blocks[-1][self._blocks[-1]["type"]], self._pieces = "".join(self._pieces), []
        return _event("content_block_stop", index=len(self._blocks) - 1)


def _usage(done: Completion) -> Json:
    """Anthropic's input tokens leave out the cached ones."""
    return {
        "input_tokens": len(done.prompt_tokens) - done.cached_tokens,
        "cache_read_input_tokens": done.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": len(done.tokens),
    }
