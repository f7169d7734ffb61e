"""Embeddings in OpenAI's and Ollama's APIs, and reranking in that of Jina and Cohere."""

import asyncio
import base64
import time
import uuid
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from fastapi import APIRouter, Request, Response

from pipeline.engine.api.embedding import Embedder
from pipeline.kernels.interface import Floats
from pipeline.model.encoder.bert import Text
from pipeline.server import cl100k
from pipeline.server.admission import CLAIM, Claim, read_body
from pipeline.server.guard import USER
from pipeline.server.models import in_thread
from pipeline.server.protocol.validation import Body, Whole, integer, unsupported
from pipeline.server.responses import ApiError, invalid, json_response, long_json_response
from pipeline.server.translation import Json

router, ollama = APIRouter(), APIRouter(prefix="/api")
MAX_INPUTS = 2048
_CLIENT_LEFT = 499
_TEXT_BYTES = 256  # beside its tokens
_AT_ONCE = 64  # inputs, after which their tokens are claimed
_MOST_DECODED = 1 << 18
_ROLES = {"search_query": "query", "search_document": "document", "passage": "document"}


class _Asked(Body):
    model: str = ""
    truncate: bool = False
    request_id: str | None = None
    user: Any = None
    truncate_prompt_tokens: Annotated[Any, unsupported()] = None


class EmbeddingRequest(_Asked):
    """The body of /v1/embeddings, and of Ollama's /api/embed."""

    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Whole | None = integer(1, 1 << 20)
    prompt_name: str | None = None
    input_type: (
        Literal["query", "document", "passage", "search_query", "search_document"] | None
    ) = None
    add_special_tokens: bool | None = None  # for ids, which are then sure to be the model's own
    keep_alive: Any = None
    options: Any = None


class RerankRequest(_Asked):
    """The body of /v1/rerank."""

    query: str
    documents: Any
    top_n: Whole | None = integer(0, 1 << 31)  # 0 is all
    return_documents: bool = True
    max_tokens_per_doc: Annotated[Any, unsupported()] = None


class _Result(NamedTuple):
    alias: str
    values: Floats
    tokens: int


@router.post("/embeddings")
async def embeddings(request: Request) -> Response:
    asked = await _read(request, EmbeddingRequest.parse)
    done = await _embed(request, asked)
    written = _base64 if asked.encoding_format == "base64" else _numbers
    data = (
        {"object": "embedding", "index": index, "embedding": written(vector)}
        for index, vector in enumerate(done.values)
    )
    usage = {"prompt_tokens": done.tokens, "total_tokens": done.tokens}
    return long_json_response({"object": "list", "model": done.alias, "usage": usage, "data": data})


@ollama.post("/embed")
async def ollama_embed(request: Request) -> Response:
    """With no input, Ollama only loads the model."""
    began = time.monotonic()
    asked = await _read(request, lambda body: EmbeddingRequest.parse(_or_none(body, "input")))
    done = await _embed(request, asked, may_be_empty=True)
    counts = {"total_duration": round((time.monotonic() - began) * 1e9), "load_duration": 0}
    vectors = {"prompt_eval_count": done.tokens, "embeddings": map(_numbers, done.values)}
    return long_json_response({"model": done.alias} | counts | vectors)


@ollama.post("/embeddings")
async def ollama_embeddings(request: Request) -> Response:
    def parse(body: Json) -> EmbeddingRequest:
        if not isinstance(prompt := body.pop("prompt", None) or "", str):
            raise invalid("prompt", "must be a string")
        return EmbeddingRequest.parse(body | {"input": prompt or []})

    done = await _embed(request, await _read(request, parse), may_be_empty=True)
    return json_response({"embedding": _numbers(done.values.ravel())})


@router.post("/rerank")
async def rerank(request: Request) -> Response:
    asked = await _read(request, RerankRequest.parse)
    listed = _counted("documents", asked.documents)
    documents = [one.get("text") if isinstance(one, dict) else one for one in listed]
    if not all(isinstance(one, str) for one in documents):
        raise invalid("documents", "must be strings, or objects that have a text")

    def pairs(model: Embedder) -> Iterator[Text]:
        return model.pairs(asked.query, documents, asked.truncate)  # type: ignore[arg-type]

    done = await _run(request, asked, len(documents), pairs)
    scores = _numbers(done.values[:, 0])
    best = sorted(range(len(scores)), key=lambda index: -scores[index])[: asked.top_n or None]
    results = (
        {"index": index, "relevance_score": scores[index]}
        | ({"document": {"text": documents[index]}} if asked.return_documents else {})
        for index in best
    )
    usage = {"prompt_tokens": done.tokens, "total_tokens": done.tokens}
    header = {"id": f"rerank-{uuid.uuid4().hex}", "object": "list", "model": done.alias}
    return long_json_response(header | {"usage": usage, "results": results})


async def _read(request: Request, parse: Callable[[Json], Any]) -> Any:
    request.app.state.queue.require_room(1)  # before the body takes any memory
    return await read_body(request, parse)


def _or_none(body: Json, key: str) -> Json:
    return body | {key: []} if body.get(key) in (None, "") else body


def _counted(name: str, items: Any, may_be_empty: bool = False) -> list[Any]:
    if not isinstance(items, list) or not (items or may_be_empty) or len(items) > MAX_INPUTS:
        raise invalid(name, f"must be an array of 1 to {MAX_INPUTS} entries")
    return items


async def _embed(request: Request, asked: EmbeddingRequest, may_be_empty: bool = False) -> _Result:
    given = asked.input
    is_one = isinstance(given, str) or (isinstance(given, list) and given and type(given[0]) is int)
    inputs = _counted("input", [given] if is_one else given, may_be_empty)

    def texts(model: Embedder) -> Iterator[Text]:
        own = inputs
        if not all(isinstance(one, str) for one in inputs):
            own = _from_ids(inputs, asked, model)
        elif asked.add_special_tokens is False:
            raise invalid("add_special_tokens", "= false is for token ids, not for text")
        role = asked.input_type and _ROLES.get(asked.input_type, asked.input_type)
        return model.texts(own, asked.prompt_name or role, asked.truncate)

    return await _run(request, asked, len(inputs), texts, asked.dimensions)


def _from_ids(inputs: list[Any], asked: EmbeddingRequest, model: Embedder) -> Any:
    """Another tokenizer's ids would give a vector of nonsense, so they must show whose they are."""
    if not all(isinstance(ids, list) and {*map(type, ids)} == {int} for ids in inputs):
        raise invalid("input", "must be a string, strings, token ids, or arrays of token ids")
    prefix, suffix = list(model.framing.prefix), list(model.framing.suffix)
    if asked.add_special_tokens is not None:
        return (prefix + ids + suffix for ids in inputs) if asked.add_special_tokens else inputs
    if asked.model in cl100k.MODELS:  # first: its ids of punctuation are others' special tokens
        if max(map(cl100k.text_bytes, inputs)) > _MOST_DECODED:
            raise invalid("input", f"has ids that spell over {_MOST_DECODED} bytes of one text")
        return map(cl100k.decode, inputs)
    if (prefix or suffix) and all(
        ids[: len(prefix)] == prefix and ids[len(ids) - len(suffix) :] == suffix for ids in inputs
    ):
        return inputs
    raise invalid(
        "input",
        f"has token ids without the special tokens of {model.name}, so they may be another "
        f"tokenizer's. {cl100k.ADVICE}. If they are the model's own, set add_special_tokens",
    )


class _Job:
    """A request as the queue sees it. Its threads stop at their next `check`."""

    def __init__(self, request: Request, id: str | None) -> None:
        self.user: str = request.scope[USER]
        self.id = id or f"embed-{uuid.uuid4().hex}"
        self._error: ApiError | None = None

    def cancel(self) -> None:
        self.abort(ApiError(400, "the request was cancelled", "cancelled"))

    def abort(self, error: ApiError) -> None:
        self._error = self._error or error

    def check(self) -> None:
        if error := self._error:
            raise ApiError(error.status, error.message, error.code)

    async def watch(self, request: Request) -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self.abort(ApiError(_CLIENT_LEFT, "the client has left", "cancelled"))


async def _run(
    request: Request,
    asked: _Asked,
    count: int,
    prepare: Callable[[Embedder], Iterator[Text]],
    dimensions: int | None = None,
) -> _Result:
    """Every input is checked before any is computed."""
    state, job = request.app.state, _Job(request, asked.request_id)
    claim: Claim = request.scope[CLAIM]
    watching = asyncio.create_task(job.watch(request))
    try:
        with state.queue.place(job, 1):
            scores = isinstance(asked, RerankRequest)
            async with state.embedders.use(asked.model, scores, job.user) as (alias, model):
                claim.need("vectors", 4 * count * model.width(dimensions))
                texts, tokens = list[Text](), 0
                rest = await claim.compute(lambda: prepare(model))
                while some := await claim.compute(lambda: list(islice(rest, _AT_ONCE))):
                    job.check()
                    texts += some
                    tokens += sum(len(text.tokens) for text in some)
                    claim.need("tokens", 4 * tokens + _TEXT_BYTES * len(texts))
                values = await in_thread(model.compute, texts, count, dimensions, job.check)
    finally:
        watching.cancel()
    claim.need("tokens", 0)
    return _Result(alias, values, tokens)


def _numbers(vector: Floats) -> list[float]:
    return vector.tolist()  # type: ignore[no-any-return]


def _base64(vector: Floats) -> str:
    return base64.b64encode(np.asarray(vector, "<f4").tobytes()).decode()
