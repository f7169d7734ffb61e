"""The routes of llama-server that editors and scripts use."""

from typing import Annotated

from fastapi import APIRouter, Request, Response
from pydantic import Field

from pipeline.engine.api.engine import Engine
from pipeline.engine.output.tasks import Completion
from pipeline.model.tokenizer.fill_in import as_text
from pipeline.server.admission import read_body
from pipeline.server.protocol import TextRequest
from pipeline.server.protocol.validation import Body
from pipeline.server.reply import Reply, with_tokenizer
from pipeline.server.responses import event, invalid, json_response, long_json_response
from pipeline.server.translation import Json, Parts

from .bodies import objects, parse, take

router = APIRouter()


class _Tokenize(Body):
    model: str | None = None
    content: str = ""
    prompt: str = ""  # vLLM's name
    add_special: bool = False
    add_special_tokens: bool = False  # likewise
    parse_special: bool = True
    with_pieces: bool = False


class _Detokenize(Body):
    model: str | None = None
    tokens: Annotated[list[int], Field(fail_fast=True)]


@router.post("/tokenize")
async def tokenize(request: Request) -> Response:
    body = await read_body(request, _Tokenize.parse)

    def work(engine: Engine) -> Json:
        tokenizer, text = engine.tokenizer, body.content or body.prompt
        tokens = tokenizer.encode_chat(text if body.parse_special else as_text(tokenizer, text))
        if body.add_special or body.add_special_tokens:
            tokens = [*tokenizer.prefix, *tokens, *tokenizer.suffix]
        pieces = ({"id": one, "piece": _piece(tokenizer.spelling(one))} for one in tokens)
        return {"tokens": pieces if body.with_pieces else iter(tokens), "count": len(tokens)}

    return long_json_response(await with_tokenizer(request, body.model, work))


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)


@router.post("/detokenize")
async def detokenize(request: Request) -> Response:
    body = await read_body(request, _Detokenize.parse)

    def work(engine: Engine) -> str:
        if not all(0 <= token < engine.config.vocabulary for token in body.tokens):
            raise invalid("tokens", f"must be ids from 0 to {engine.config.vocabulary - 1}")
        return b"".join(map(engine.tokenizer.spelling, body.tokens)).decode(errors="replace")

    text = await with_tokenizer(request, body.model, work)
    return json_response({"content": text, "prompt": text})


@router.get("/props")
async def props(request: Request) -> Response:
    models = request.app.state.models
    preset, _ = await models.find(request.query_params.get("model"))
    card, alias = await models.card(preset), preset.alias
    return json_response(
        {
            "default_generation_settings": {"n_ctx": card.context},
            "total_slots": preset.params.parallel,
            "model_alias": alias,
            "model_path": alias,
            "chat_template": card.template,
            "modalities": {"vision": card.sees, "audio": False},
        }
    )


@router.post("/infill")
async def infill(request: Request) -> Response:
    request.app.state.queue.require_room(1)
    return Reply(request, Infill(await read_body(request, _parse_infill)))


def _parse_infill(body: Json) -> TextRequest:
    files = [
        (take(one, "filename", str, "", at), take(one, "text", str, at=at))
        for at, one in objects(take(body, "input_extra", list, []), "input_extra")
    ]
    prompt = take(body, "input_prefix", str, "") + take(body, "prompt", str, "")
    body |= {"prompt": prompt, "suffix": take(body, "input_suffix", str, "")}
    if body.get("max_tokens") is None and body.get("n_predict") is None:
        body["max_tokens"] = -1
    request = parse(TextRequest, body, {})
    request.fill_in_among(files)
    return request


class Infill(Parts):
    """A reply as llama-server's completions are."""

    def add_text(self, text: str, is_thought: bool) -> bytes:
        return event({"content": text, "stop": False})

    def end(self, results: list[Completion], totals: Json) -> bytes:
        return event(self.body(results[0]) | {"content": ""})

    def body(self, done: Completion) -> Json:
        computed = len(done.prompt_tokens) - done.cached_tokens
        return {
            "content": done.text,
            "model": self.header["model"],
            "stop": True,
            "stop_type": "eos" if self.reason == "stop" else "limit",
            "truncated": False,
            "tokens_predicted": len(done.tokens),
            "tokens_evaluated": len(done.prompt_tokens),
            "tokens_cached": done.cached_tokens,
            "timings": {
                "prompt_n": computed,
                "prompt_ms": 1e3 * done.first_token_s,
                "prompt_per_second": done.prefill_tokens_per_s,
                "predicted_n": len(done.tokens),
                "predicted_ms": 1e3 * done.decode_s,
                "predicted_per_second": done.decode_tokens_per_s,
            },
        }
