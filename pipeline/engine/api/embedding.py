"""Embeddings and reranking: by an encoder on the head, or by a decoder on the ring.

Texts are tokenised and computed a few at a time, so only the result grows with their number.
"""

import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from itertools import islice
from numbers import Integral
from typing import Any

import numpy as np

from pipeline.engine.output.tasks import Task
from pipeline.engine.prompts import PromptTooLongError
from pipeline.engine.request import Request
from pipeline.errors import InputError, PipelineError, RingError
from pipeline.kernels.choose import cpu_ops, draft_fits_gpu, gpu_ops
from pipeline.kernels.gpus import working_gpu
from pipeline.kernels.interface import Floats
from pipeline.model.config import EMBEDDING
from pipeline.model.encoder.bert import Bert, Text
from pipeline.model.encoder.bert_files import BATCH_TOKENS, open_bert
from pipeline.model.encoder.pooler import Pool, Pooler, Vector, normalised
from pipeline.model.encoder.tokenizer import Framing
from pipeline.model.tokenizer.interface import check_unicode, encode_in_pieces
from pipeline.params import ContextParams
from pipeline.params.ring import SOLO
from pipeline.progress import Progress

from .engine import Engine

Check = Callable[[], None]  # called now and then, and may raise to stop the work

_TEXTS_AT_ONCE, _SHORT = 64, 1 << 12  # for the tokenizer; a longer text goes alone, in characters
_MOST_CHARACTERS_A_TOKEN, _MOST_CHARACTERS = 64, 1 << 20  # the greater of the two is read
_SETTLED = 64  # tokens before a cut in a text, which it cannot change
_ROLES = {"query": ("query",), "document": ("document", "passage", "corpus")}
_CHECK_EVERY_S = 0.2


class Embedder:
    """Checks and tokenises the texts of one model. A subclass computes them."""

    def __init__(
        self, name: str, pooler: Pooler, framing: Framing, vocabulary: int, context: int
    ) -> None:
        self.name, self.pooler, self.framing = name, pooler, framing
        self.context, self._vocabulary = min(context, pooler.most_tokens), vocabulary
        if self.context < len(framing.prefix + framing.between + framing.suffix) + 2:
            raise InputError(f"{name} has room for only {self.context} tokens, and so for no text")

    def embed(
        self,
        texts: Sequence[str | Sequence[int]],
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
    ) -> Floats:
        texts = list(texts)
        return self.compute(self.texts(texts, prompt_name, truncate), len(texts), dimensions)

    def rerank(self, query: str, documents: Sequence[str], truncate: bool = False) -> list[float]:
        if isinstance(documents, str):
            raise InputError("the documents are a list of texts, not one text")
        documents = list(documents)
        scores = self.compute(self.pairs(query, documents, truncate), len(documents))
        return [float(score) for score in scores[:, 0]]

    def texts(
        self, inputs: Iterable[str | Sequence[int]], prompt_name: str | None, truncate: bool
    ) -> Iterator[Text]:
        """Ids are taken as they are, with no prompt and no special token."""
        if self.pooler.is_scorer:
            raise InputError(f"{self.name} is a reranker, and makes no embeddings")
        prompt, (_, prefix, suffix, _) = self._prompt(prompt_name), self.framing
        skipped = 0
        if prompt and not self.pooler.includes_prompt:
            skipped = len(prefix) + len(next(self._encoded([prompt], "")))
        for index, (item, ids) in enumerate(self._with_ids(inputs, prompt, truncate)):
            is_text = isinstance(item, str)
            ids = [*prefix, *ids, *suffix] if is_text else ids
            if len(ids) > self.context:
                self._refuse_unless(truncate, f"input {index}")
                end = suffix if tuple(ids[len(ids) - len(suffix) :]) == suffix else ()
                ids = [*ids[: self.context - len(end)], *end]
            if len(ids) <= skipped * is_text:
                raise InputError(f"input {index} is empty")
            yield self._text(ids, first_pooled=skipped * is_text)

    def pairs(self, query: str, documents: Iterable[str], truncate: bool) -> Iterator[Text]:
        """To fit, the longer of the two is cut first."""
        if not self.pooler.is_scorer:
            raise InputError(f"{self.name} makes embeddings, and is no reranker")
        _, prefix, suffix, between = self.framing
        room = self.context - len(prefix + between + suffix)
        asked = next(self._encoded([query], self.pooler.default_prompt, truncate))
        for index, ids in enumerate(self._encoded(documents, "", truncate)):
            kept = len(asked)
            if kept + len(ids) > room:
                self._refuse_unless(truncate, f"the query with document {index}")
                shorter = min(kept, len(ids), room // 2)
                kept = shorter if kept <= len(ids) else room - shorter
            first = [*prefix, *asked[:kept], *between]
            yield self._text([*first, *ids[: room - kept], *suffix], second=len(first))

    def width(self, dimensions: int | None) -> int:
        most = self.pooler.width
        if dimensions is not None and not (isinstance(dimensions, int) and 0 < dimensions <= most):
            raise InputError(f"dimensions must be from 1 to {most}, which {self.name} gives")
        return dimensions or most

    def compute(
        self,
        texts: Iterable[Text],
        count: int,
        dimensions: int | None = None,
        check: Check = lambda: None,
    ) -> Floats:
        """`[count, width]`. A vector of length 1 that is cut short is brought to that again."""
        out = np.empty((count, self.width(dimensions)), np.float32)
        is_unit = dimensions and self.pooler.steps[-1:] == (normalised,)
        for index, vector in enumerate(self._vectors(iter(texts), check)):
            own = vector[: out.shape[1]]
            out[index] = normalised(own) if is_unit and len(own) < len(vector) else own
        return out

    def _vectors(self, texts: Iterator[Text], check: Check) -> Iterator[Vector]:
        raise NotImplementedError

    def _prompt(self, name: str | None) -> str:
        """Any model may be asked for the prompt of a query or a document, and may have none."""
        prompts = self.pooler.prompts
        if name is None:
            return self.pooler.default_prompt
        if name not in prompts and name not in _ROLES:
            known = ", ".join(dict.fromkeys([*_ROLES, *prompts]))
            raise InputError(f"{self.name} has no prompt named {name!r:.80}; it takes {known}")
        own = (prompts[one] for one in _ROLES.get(name, (name,)) if one in prompts)
        return next(own, self.pooler.default_prompt)

    def _with_ids(
        self, inputs: Iterable[Any], prompt: str, truncate: bool
    ) -> Iterator[tuple[Any, list[int]]]:
        for some in _in_runs(inputs):
            encoded = self._encoded([one for one in some if isinstance(one, str)], prompt, truncate)
            for item in some:
                yield item, next(encoded) if isinstance(item, str) else self._checked_ids(item)

    def _checked_ids(self, ids: Any) -> list[int]:
        if isinstance(ids, bytes) or not isinstance(ids, Sequence | np.ndarray):
            raise InputError(f"an input is text or a list of token ids, not {type(ids).__name__}")
        for one in ids:
            if not isinstance(one, Integral) or not 0 <= int(one) < self._vocabulary:
                raise InputError(f"{one!r:.40} is not a token id from 0 to {self._vocabulary - 1}")
        return list(ids)

    def _encoded(
        self, texts: Iterable[str], prompt: str, truncate: bool = False
    ) -> Iterator[list[int]]:
        """Of a text that is too long, only enough to show that and to fill the context."""
        most = max(_MOST_CHARACTERS_A_TOKEN * self.context, _MOST_CHARACTERS)
        for some in _in_runs(texts):
            for text in some:
                check_unicode(text)
                if len(text) > most:
                    self._refuse_unless(truncate, f"a text of {len(text)} characters")
            read = [prompt + text[:most] for text in some]
            read = [text.lower() for text in read] if self.pooler.lowers_case else read
            short = iter(self.framing.encode([text for text in read if len(text) <= _SHORT]))
            for whole, text in zip(some, read, strict=True):
                ids = next(short) if len(text) <= _SHORT else self._first_tokens(text)
                if len(whole) > most and len(ids) < self.context:
                    raise InputError(
                        f"a text cannot be cut: its first {most} characters are only {len(ids)} "
                        "tokens, and no more are read"
                    )
                yield ids

    def _first_tokens(self, text: str) -> list[int]:
        size = max(_SHORT, 4 * self.context)
        while True:
            ids = encode_in_pieces(lambda piece: self.framing.encode([piece])[0], text[:size])
            if size >= len(text) or len(ids) > self.context + _SETTLED:
                return ids
            size *= 2

    def _refuse_unless(self, truncate: bool, what: str) -> None:
        if not truncate:
            raise PromptTooLongError(
                f"{what} is too long: {self.name} takes {self.context} tokens. Split it, or set "
                "truncate to have it cut."
            )

    def _text(self, ids: list[int], first_pooled: int = 0, second: int = 0) -> Text:
        if max(ids) >= self._vocabulary:
            raise InputError(f"the tokenizer of {self.name} does not fit its weights")
        return Text(np.array(ids, np.int32), first_pooled, second)


class Encoder(Embedder):
    """A model on the head, which loads with its first text. Any threads may use it at once.

    Their batches take turns on a thread of its own, so the ring goes on meanwhile. With no ring
    beside it, it may have the GPU.
    """

    def __init__(self, model: str, params: ContextParams, is_alone: bool = False) -> None:
        if is_alone and params.has_port:
            raise InputError(f"{model} is an encoder, which takes no workers")
        if params.lora and model == params.model:
            raise InputError(f"{model} is an encoder, which takes no --lora")
        files = open_bert(model)
        vocabulary = files.tensors[EMBEDDING].height
        super().__init__(
            files.name, files.pooler, files.read_framing(), vocabulary, files.pooler.most_tokens
        )
        self.files, self._params, self._is_alone = files, params, is_alone
        self.memory = files.memory(params.quant)
        self._model: Bert | None = None
        self._thread = ThreadPoolExecutor(1, "encoder")

    def close(self) -> None:
        """Fail the work that has not begun, and free the weights."""
        self._thread.shutdown(wait=False, cancel_futures=True)
        self._model = None

    def _vectors(self, texts: Iterator[Text], check: Check) -> Iterator[Vector]:
        closed = RingError(f"{self.name} is closed")
        for batch in _batches(texts):
            check()
            try:
                vectors = self._thread.submit(self._pooled, batch)
            except RuntimeError:
                raise closed from None
            try:
                yield from vectors.result()
            except CancelledError:
                raise closed from None

    def _pooled(self, batch: list[Text]) -> list[Vector]:
        if not (model := self._model):
            params = self._params
            fits = self._is_alone and draft_fits_gpu(params, self.memory)
            gpu = working_gpu(params) if fits else None
            ops = gpu_ops(gpu, params) if gpu else cpu_ops(params.backend, params.threads)
            with Progress(f"loading {self.name}"):
                model = self._model = Bert(self.files, ops, params.quant)
        pools = [Pool(self.pooler, text.first_pooled) for text in batch]
        for pool, text, rows in zip(pools, batch, model.encode(batch), strict=True):
            pool.add(rows[text.first_pooled :])
        return [pool.result() for pool in pools]


class _Pooling(Task[Vector | None]):
    """The task that pools a request's last rows, which it is given in place of logits."""

    def __init__(self, text: Text, pooler: Pooler, solo: bool, group: str, user: str) -> None:
        tokens = text.tokens.tolist()
        first = len(tokens) - 1 if pooler.modes == ("lasttoken",) else text.first_pooled
        super().__init__(Request(tokens, first, None, solo, group, user, wants_states=True))
        self._pool, self._left = Pool(pooler, first), len(tokens) - first

    def take(self, logits: Floats) -> None:
        self._pool.add(logits[None])
        self._left -= 1
        if not self._left:
            try:
                self.outcome.set_result(self._pool.result())
            except PipelineError as error:  # this request's alone
                self.outcome.set_exception(error)

    def cancel(self) -> None:
        self.outcome.set_result(None)


class RingEmbedder(Embedder):
    """An engine's own model, whose texts go round the ring as prompts do."""

    def __init__(self, engine: Engine, pooler: Pooler, user: str = "") -> None:
        tokenizer, name = engine.tokenizer, engine.checkpoint.name
        encode = tokenizer.vocabulary.encode
        framing = Framing(lambda some: [*map(encode, some)], tokenizer.prefix, tokenizer.suffix)
        super().__init__(name, pooler, framing, engine.config.vocabulary, engine.context)
        self._engine, self._user = engine, user

    def _vectors(self, texts: Iterator[Text], check: Check) -> Iterator[Vector]:
        core, group, running = self._engine.start(), uuid.uuid4().hex, deque[_Pooling]()
        solo, most = core.expert_mode == SOLO, 2 * self._engine.params.parallel
        try:
            while True:
                for text in islice(texts, most - len(running)):
                    running.append(_Pooling(text, self.pooler, solo, group, self._user))
                    core.submit(running[-1])
                if not running:
                    return
                check()
                if wait([running[0].outcome], _CHECK_EVERY_S).done:
                    vector = running.popleft().outcome.result()
                    assert vector is not None
                    yield vector
        finally:
            for task in running:
                core.cancel(task)


def _in_runs(items: Iterable[Any]) -> Iterator[list[Any]]:
    rest = iter(items)
    while some := list(islice(rest, _TEXTS_AT_ONCE)):
        yield some


def _batches(texts: Iterator[Text]) -> Iterator[list[Text]]:
    batch, size = list[Text](), 0
    for text in texts:
        if batch and size + len(text.tokens) > BATCH_TOKENS:
            yield batch
            batch, size = [], 0
        batch.append(text)
        size += len(text.tokens)
    if batch:
        yield batch
