"""The sources of draft tokens: prompt lookup, a small model that runs whole on the head, and the
model's own draft layer, which is in layer_drafter.py.

A draft can only change how soon a token comes, never which. Every call comes on the head's compute
thread, and a batch that returns meanwhile waits for it. So no call should take much longer than one
token of a small model.
"""

import logging
import math
import os
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from pipeline.batch import Batch, Commit, Span
from pipeline.cluster.plan.costs import model_costs
from pipeline.engine.output.sampling import Sampler, logprob
from pipeline.engine.request import DraftToken
from pipeline.errors import DeviceError, InputError, PipelineError
from pipeline.kernels.block_types import FLOAT_TYPES
from pipeline.kernels.choose import draft_fits_gpu, threads_per_rank
from pipeline.kernels.interface import Floats
from pipeline.model.checkpoint import Checkpoint, open_checkpoint
from pipeline.model.draft_layer import draft_checkpoint
from pipeline.model.files.blob import local_blob
from pipeline.model.files.draft_weights import draft_weights, side_weights
from pipeline.model.files.gguf_model import is_gguf
from pipeline.model.files.source import Folder
from pipeline.model.manifest import verify_download
from pipeline.model.shard import Backends, ModelShard, require_finite
from pipeline.model.tokenizer import Tokenizer, load_tokenizer
from pipeline.options import shown_size
from pipeline.params import AUTO, ContextParams, SamplingParams
from pipeline.placement import Assignment

from . import layer_drafter
from .layer_drafter import LayerDrafter

log = logging.getLogger(__name__)

_ORDERS = 6, 3, 2, 1  # the n-grams that are indexed, each by where it last ended
_LONGEST = 24  # a longer match is no surer
_RESUME = 8  # tokens that an edit may skip
_INDEX_SLICE = 2000  # tokens that are indexed in one call
_MEMORY = 0.9  # of the hit rate, from one token to the next

# These two bound a draft model's memory. The head has no time to draft for more requests anyway.
SEQUENCES = 2
WINDOW = 2048  # tokens. Past that it starts again, from the last half of them
_CACHE_TYPE = "f16"
_SLICE = 24  # tokens that are read in one call
_QUICK = 8  # tokens that a proposal reads on its way

_ONE_SIDED = 0.01  # the share of ids that may be text in one vocabulary alone, as <think> often is


class Proposer(Protocol):
    """Proposes one request's draft tokens. `tokens` is its prompt and reply, and only grows."""

    def catch_up(self, tokens: Sequence[int]) -> bool:
        """Read a little more of `tokens`, if much is unread. True once proposing is quick."""

    def propose(self, tokens: Sequence[int], draft_tokens: Sequence[int]) -> DraftToken | None:
        """The token after `tokens` and then `draft_tokens`, the drafts that still stand."""

    def close(self) -> None: ...


class Drafter(Protocol):
    """A method of drafting, which makes a proposer for each request."""

    @property
    def costly(self) -> bool:
        """Whether proposing takes long enough to be weighed against what it may save."""

    def begin(self, sampling: SamplingParams) -> Proposer:
        """A new proposer. It gets the request's own seed, so that it can draw the same tokens."""

    def close(self) -> None: ...


class _Match(NamedTuple):
    source: int = 0  # the position of the token that it predicts; 0 for no match
    length: int = 0
    anchor: int = 0  # where the last long match broke off: after an edit, copying resumes nearby
    hits: float = 0.0  # the share of the reply's recent tokens that were predicted

    @property
    def confidence(self) -> float:
        """A logistic fit to replies that copy and replies that do not."""
        odds = -3.0 + 1.9 * math.log1p(self.length) + 2.0 * self.hits
        return 1 / (1 + math.exp(-odds))


class LookupProposer:
    """An n-gram index of one request's text. A token costs bounded work and an entry an order."""

    def __init__(self) -> None:
        self._text: list[int] = []
        self._ends: dict[int, int] = {}  # by an n-gram's hash; a collision only loses a match
        self._match = _Match()
        self._reply_from = 0

    def catch_up(self, tokens: Sequence[int]) -> bool:
        self._read(tokens, min(len(tokens), len(self._text) + _INDEX_SLICE))
        return len(self._text) == len(tokens)

    def propose(self, tokens: Sequence[int], draft_tokens: Sequence[int]) -> DraftToken | None:
        self._read(tokens, len(tokens))
        text, match = self._text, self._match
        for token in draft_tokens:  # they are not indexed, but a match may run on into them
            text.append(token)
            match = self._followed(match)._replace(hits=match.hits)
        draft = DraftToken(text[match.source], match.confidence) if match.source else None
        del text[len(tokens) :]
        return draft

    def close(self) -> None:
        self._text, self._ends, self._match = [], {}, _Match()

    def _read(self, tokens: Sequence[int], stop: int) -> None:
        text, ends = self._text, self._ends
        self._reply_from = self._reply_from or len(tokens)
        for end in range(len(text), stop):
            # An n-gram is indexed once a token follows it, so that it never matches itself.
            for order in _ORDERS:
                if order <= end:
                    ends[hash(tuple(text[-order:]))] = end
            text.append(tokens[end])
            if end + 1 >= self._reply_from:
                self._match = self._followed(self._match)

    def _followed(self, match: _Match) -> _Match:
        """The match after the text's last token, given the one before it."""
        text = self._text
        source, length, anchor, hits = match
        if source and text[source] == text[-1]:
            hits = _MEMORY * hits + 1 - _MEMORY
            return _Match(source + 1, min(length + 1, _LONGEST), anchor, hits)
        if length >= _ORDERS[0]:
            anchor = source
        nearby = range(anchor + 1, min(anchor + 1 + _RESUME, len(text))) if anchor else ()
        latest = (self._ends.get(hash(tuple(text[-order:])), 0) for order in _ORDERS)
        source = max((*nearby, *latest), key=self._length)  # the first of equals
        found = self._length(source)
        if not found:  # most likely a new word in place of an old one
            source = match.source + 1 if length >= _ORDERS[1] else 0
        return _Match(source, found, anchor, _MEMORY * hits)

    def _length(self, source: int) -> int:
        """How many tokens before `source` are those that the text ends with."""
        text, most = self._text, min(source, _LONGEST)
        return next((n for n in range(most) if text[source - 1 - n] != text[-1 - n]), most)


class LookupDrafter:
    """Drafts what followed the last time that the text ended as it does now."""

    costly = False

    def begin(self, sampling: SamplingParams) -> LookupProposer:
        return LookupProposer()

    def close(self) -> None:
        pass


def _window(checkpoint: Checkpoint, params: ContextParams) -> int:
    return min(WINDOW, checkpoint.config.context, params.context or WINDOW)


def _quant(checkpoint: Checkpoint, params: ContextParams) -> str | None:
    """On our own kernels, 8 bits halve the time of a draft token, and hardly change it."""
    if model_costs(checkpoint, None, _CACHE_TYPE).weight_type not in FLOAT_TYPES:
        return None
    gains = not params.uses_torch and checkpoint.config.hidden % 32 == 0
    return params.quant or ("q8_0" if gains else None)


def _confidence(probability: float) -> float:
    """A small model agrees with a large one more often than it thinks: a logistic fit."""
    right, wrong = 1.8 * math.pow(probability, 1.2), math.pow(max(1 - probability, 0.0), 1.2)
    return right / (right + wrong)


def memory_needed(checkpoint: Checkpoint, params: ContextParams) -> tuple[int, int]:
    """Bytes of its weights, and the most that its cache can take."""
    costs = model_costs(checkpoint, _quant(checkpoint, params), _CACHE_TYPE)
    cache = sum(layer.cache(_window(checkpoint, params)) for layer in costs.layers)
    return costs.size, min(SEQUENCES, params.parallel) * cache


class ModelDrafter:
    """A draft model with a few sequences, which its proposers take in turn."""

    costly = True

    def __init__(
        self,
        checkpoint: Checkpoint,
        params: ContextParams,
        vocabulary: int,
        end_tokens: Collection[int],
    ) -> None:
        """`vocabulary` and `end_tokens` are those of the model that it drafts for."""
        config, layers = checkpoint.config, range(checkpoint.config.layers)
        names = checkpoint.end_tensors() + checkpoint.layer_tensors(layers)
        checkpoint.fetch(names)
        verify_download(checkpoint, names)
        self.window = _window(checkpoint, params)
        own = replace(params, threads=threads_per_rank(params), gpu_layers=None, cpu_moe=False)
        backends, quant = Backends(own), _quant(checkpoint, params)

        def load(gpu_layers: int) -> None:
            whole = Assignment((layers,), gpu_layers=gpu_layers)
            shard = ModelShard(checkpoint, backends, whole, quant, _CACHE_TYPE)
            self.shard, self._ends = shard, shard.load_ends()

        try:
            fits_gpu = draft_fits_gpu(params, sum(memory_needed(checkpoint, params)))
            load(len(layers) if fits_gpu else 0)
        except DeviceError as error:
            log.warning("the draft model runs on the CPU: %s", error)
            load(0)
        self._name = checkpoint.name
        self._vocabulary = min(vocabulary, config.vocabulary)
        self._end_tokens = [token for token in end_tokens if token < self._vocabulary]
        self._free = list(range(SEQUENCES))
        self.stopped = False

    def begin(self, sampling: SamplingParams) -> "ModelProposer":
        return ModelProposer(self, Sampler(sampling, self._end_tokens))

    def close(self) -> None:
        self.stopped = True
        self.shard.close()
        self.__dict__.pop("_ends", None)

    def claim(self) -> int | None:
        """A sequence, if one is free."""
        return self._free.pop() if self._free else None

    def release(self, sequence: int) -> None:
        if not self.stopped:
            self.shard.forward(Batch(0, (), released=(sequence,)), np.empty((0, 0), np.float32))
        self._free.append(sequence)

    def readable(self, tokens: Sequence[int]) -> list[int]:
        """The tokens, with a stand-in for any of the few that only the large model has."""
        return [token if token < self._vocabulary else 0 for token in tokens]

    def run(self, span: Span, tokens: Sequence[int], settled: int) -> Floats | None:
        """The logits, if the span wants any. No later span starts between 0 and `settled`."""
        batch = Batch(0, (span,), commits=(Commit(span.sequence, settled),), ids=tuple(tokens))
        try:
            x = self.shard.forward(batch, self._ends.embed(tokens))
            if not span.wanted:
                return None
            logits: Floats = self._ends.logits(x)[0, : self._vocabulary]
            require_finite(logits, "its output matrix")
        except PipelineError as error:
            log.warning("going on without drafts, since %s failed: %s", self._name, error)
            self.close()
            return None
        return logits


class ModelProposer:
    """Keeps one of the draft model's sequences in step with a request, and samples from it."""

    def __init__(self, model: ModelDrafter, sampler: Sampler) -> None:
        self._model, self._sampler = model, sampler
        self._sequence: int | None = None
        self._text: list[int] = []  # the confirmed tokens, as the small model can read them
        self._first = 0  # the position in the text at which its own sequence starts
        self._held: list[int] = []  # by that sequence
        self._settled = 0  # how many of those are confirmed, and so need no comparing

    def catch_up(self, tokens: Sequence[int]) -> bool:
        if not self._prepare(tokens, 0):
            return True
        wanted = self._text[self._first :]
        start = self._agreed(wanted)
        if len(wanted) - start > _QUICK:
            self._feed(wanted[: min(start + _SLICE, len(wanted) - 1)], start, 0)
            start = len(self._held)
        return len(wanted) - start <= _QUICK

    def propose(self, tokens: Sequence[int], draft_tokens: Sequence[int]) -> DraftToken | None:
        if not self._prepare(tokens, len(draft_tokens)):
            return None
        history = self._text + self._model.readable(draft_tokens)
        wanted = history[self._first :]
        start = min(self._agreed(wanted), len(wanted) - 1)
        if len(wanted) > self._model.window or len(self._text) - self._first - start > 2 * _SLICE:
            return None
        if (logits := self._feed(wanted, start, 1)) is None:
            return None
        token = self._sampler.pick(logits, history)
        return DraftToken(token, _confidence(math.exp(logprob(logits, token))))

    def close(self) -> None:
        if self._sequence is not None:
            self._model.release(self._sequence)
        self._sequence, self._held, self._settled = None, [], 0

    def _prepare(self, tokens: Sequence[int], draft_tokens: int) -> bool:
        """Take a sequence, and move the window if need be. Returns whether the model can run."""
        model = self._model
        if self._sequence is None:
            self._sequence = model.claim()
        if self._sequence is None or model.stopped:
            return False
        self._text += model.readable(tokens[len(self._text) :])
        if len(tokens) + draft_tokens - self._first > model.window:
            first = len(tokens) - max(model.window // 2, 1)
            if first > self._first:
                self._first, self._held, self._settled = first, [], 0
        return True

    def _agreed(self, wanted: list[int]) -> int:
        most = min(len(wanted), len(self._held))
        return next((i for i in range(self._settled, most) if wanted[i] != self._held[i]), most)

    def _feed(self, wanted: list[int], start: int, rows: int) -> Floats | None:
        assert self._sequence is not None
        # The last confirmed token may have to run again, for its logits.
        self._held, self._settled = wanted, min(len(wanted), len(self._text) - self._first - 1)
        span = Span(self._sequence, start, len(wanted) - start, rows)
        return self._model.run(span, wanted[start:], self._settled)


class LayerLoader:
    """Loads the model's own draft layer. Under --draft auto, lookup stands in if that fails."""

    def __init__(
        self, model: Checkpoint, draft: Checkpoint, params: ContextParams, tokenizer: Tokenizer
    ) -> None:
        self.is_optional, quant = params.draft == AUTO, _quant(draft, params)
        self.size = layer_drafter.memory_needed(draft, params, quant)
        self._load = partial(LayerDrafter, model, draft, params, quant, tokenizer.end_tokens)
        self._drafter: LayerDrafter | None = None
        self._has_room = True

    def __call__(self) -> Drafter:
        if self._has_room:
            try:
                self._drafter = self._load()
            except InputError as error:
                if not self.is_optional:
                    raise
                _say_unused(error)
            else:
                log.info("drafting with the model's own draft layer")
                return self._drafter
        return LookupDrafter()

    def give_way(self) -> None:
        """Free the layer for good, or never load it."""
        _say_unused(f"the model's other layers need its {shown_size(self.size)} of memory")
        self._has_room = False
        if self._drafter:
            self._drafter.close()


def _say_unused(why: object) -> None:
    log.warning("the model's draft layer is not used, and drafts come from lookup: %s", why)


def find_draft_layer(params: ContextParams, model: Checkpoint) -> Checkpoint | None:
    """The layer that --draft auto finds, or that of a side file which --draft names."""
    weights = None
    if params.draft == AUTO:
        weights = draft_weights(model.weights)
    elif params.draft_model and os.path.isfile(name := os.path.expanduser(params.draft_model)):
        path = Path(name).absolute()
        if is_gguf(local_blob(path)):
            weights = side_weights(model.config, Folder(path.parent), path.name)
    return draft_checkpoint(model, weights, params.cache_dir) if weights else None


def open_drafter(
    params: ContextParams, checkpoint: Checkpoint, tokenizer: Tokenizer, context: int
) -> Callable[[], Drafter] | None:
    """A function that loads the drafter. A model that cannot draft for this one is refused now."""
    if params.draft == "none":
        return None
    params = replace(params, context=context)
    try:
        if layer := find_draft_layer(params, checkpoint):
            return LayerLoader(checkpoint, layer, params, tokenizer)
    except InputError as error:
        if params.draft_model:
            raise InputError(f"--draft: that draft layer cannot be used: {error}") from None
        _say_unused(error)
    if not params.draft_model:
        return LookupDrafter
    try:
        small = open_checkpoint(params.draft_model, params.cache_dir)
        own = load_tokenizer(small)
    except InputError as error:
        raise InputError(f"--draft is not auto, lookup, none or a usable model: {error}") from None
    if problem := vocabulary_problem(tokenizer, own):
        raise InputError(
            f"--draft: {small.name} does not have the vocabulary of {checkpoint.name}: {problem}. "
            "Use a smaller model of the same family, or --draft lookup."
        )
    if params.max_memory and (needed := sum(memory_needed(small, params))) >= params.max_memory:
        raise InputError(
            f"--draft: {small.name} and its cache need {shown_size(needed)}, which leaves nothing "
            f"of --max-memory {shown_size(params.max_memory)}."
        )
    return partial(ModelDrafter, small, params, tokenizer.embeddings, tokenizer.end_tokens)


def draft_memory(params: ContextParams, model: Checkpoint | None = None) -> int:
    """The bytes that the planner must leave free on the head, for a drafter and its cache."""
    with suppress(InputError):  # which `open_drafter` reports
        if layer := find_draft_layer(params, model or open_checkpoint(params.model)):
            return layer_drafter.memory_needed(layer, params, _quant(layer, params))
    if not params.draft_model:
        return 0
    return sum(memory_needed(open_checkpoint(params.draft_model), params))


def vocabulary_problem(model: Tokenizer, draft: Tokenizer) -> str | None:
    """How the two spell an id differently, if they do. Control tokens and padding do not count."""
    one_sided = 0
    for token in range(max(model.embeddings, draft.embeddings)):
        ours = model.token_bytes(token) if token < model.embeddings else b""
        theirs = draft.token_bytes(token) if token < draft.embeddings else b""
        if ours != theirs:
            if ours and theirs:
                shown = [text[:40].decode(errors="replace") for text in (theirs, ours)]
                return f"its token {token} is {shown[0]!r}, not {shown[1]!r}"
            one_sided += 1
    if one_sided > _ONE_SIDED * model.embeddings:
        return f"{one_sided} tokens are in only one of them"
    return None
