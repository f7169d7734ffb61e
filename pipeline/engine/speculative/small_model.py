"""Draft tokens from a small model that runs whole on the head."""

import logging
import math
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from pipeline.batch import Batch, Commit, Span
from pipeline.cluster.plan.costs import model_costs
from pipeline.engine.output.sampling import Sampler, logprob
from pipeline.engine.request import DraftToken
from pipeline.errors import DeviceError, PipelineError
from pipeline.kernels.choose import draft_fits_gpu, threads_per_rank
from pipeline.kernels.interface import FLOAT_TYPES, Floats
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.manifest import verify_download
from pipeline.model.shard import Backends, ModelShard, require_finite
from pipeline.params import ContextParams, SamplingParams
from pipeline.placement import Assignment

log = logging.getLogger(__name__)

# These two bound its memory. The head has no time to draft for more requests than this anyway.
SEQUENCES = 2
WINDOW = 2048  # tokens. Past that it starts again, from the last half of them
_CACHE_TYPE = "f16"
_SLICE = 24  # tokens that are read in one call
_QUICK = 8  # tokens that a proposal reads on its way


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
        batch = Batch(0, (span,), commits=(Commit(span.sequence, settled),))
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
