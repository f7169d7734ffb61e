"""Drafts from the model's own draft layer, which runs on the head.

The layer reads the rows that leave the model's last layer, each with the token after it. Those of a
reply come back for their logits anyway, and those of a prompt's end are asked for. Rows that the
prefix cache or a session spares never come. The layer then goes on from what it read in an earlier
request with the same start, or else does without them.
"""

import logging
import math
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pipeline.batch import Span
from pipeline.cluster.plan.costs import model_costs
from pipeline.engine.output.sampling import Sampler, logprob
from pipeline.engine.request import DraftToken
from pipeline.errors import DeviceError, PipelineError
from pipeline.kernels.choose import draft_fits_gpu, threads_per_rank
from pipeline.kernels.interface import Floats
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.draft_layer import DraftLayer
from pipeline.model.shard import Backends
from pipeline.params import ContextParams, SamplingParams

log = logging.getLogger(__name__)

# These bound its memory.
SEQUENCES = 8
PROMPT_ROWS = 2048  # of a prompt's end
WINDOW = 4096  # rows. Past that it starts again, from the latest KEPT
KEPT = 256
_BACKLOG = 64  # rows that may wait while no draft is wanted, to be read in one pass
_QUICK = 8  # rows that a proposal reads on its way
_CACHE_TYPE = "f16"


class Ends(NamedTuple):
    """The embedding and the output matrix of whichever ring serves."""

    embed: Callable[[Sequence[int]], Floats]
    logits: Callable[[Floats], Floats]


class _Row(NamedTuple):
    position: int
    hidden: Floats


class _Sequence:
    """What the layer has read of one text. Where positions are missing, the rest close up."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.tokens: Sequence[int] = ()  # a request's own list, which grows
        self.read: list[int] = []  # the positions of the rows in the layer's cache
        self.latest: deque[_Row] = deque(maxlen=KEPT)  # the last of those rows
        self.unread: list[_Row] = []

    def cut(self, position: int) -> None:
        """Forget the rows from this position on."""
        self.unread = [row for row in self.unread if row.position < position]
        del self.read[bisect_left(self.read, position) :]
        while self.latest and self.latest[-1].position >= position:
            self.latest.pop()

    def ready(self, tokens: Sequence[int]) -> int:
        """How many unread rows are followed by a token. Later ones may lie behind a wrong draft."""
        return sum(row.position + 1 < len(tokens) for row in self.unread)


def memory_needed(draft: Checkpoint, params: ContextParams, quant: str | None) -> int:
    """Bytes of the layer, and the most that its sequences can take."""
    layer, hidden = model_costs(draft, quant, _CACHE_TYPE).layers[-1], draft.config.hidden
    context = params.context or draft.config.context
    sequence = layer.cache(min(WINDOW, context)) + 4 * hidden * min(KEPT + _BACKLOG, context)
    join = 2 * hidden * hidden * 2
    return layer.dense + layer.experts + join + min(SEQUENCES, params.parallel) * sequence


class LayerDrafter:
    """The draft layer with a few sequences. One that is idle keeps what it has read."""

    costly = True

    def __init__(
        self,
        model: Checkpoint,
        draft: Checkpoint,
        params: ContextParams,
        quant: str | None,
        end_tokens: Collection[int],
    ) -> None:
        own = replace(params, threads=threads_per_rank(params), gpu_layers=None, cpu_moe=False)
        backends, fits_gpu = (
            Backends(own),
            draft_fits_gpu(params, memory_needed(draft, params, quant)),
        )
        self.layer: DraftLayer | None
        try:
            self.layer = DraftLayer(model, draft, backends, quant, fits_gpu, _CACHE_TYPE)
        except DeviceError as error:
            log.warning("the draft layer runs on the CPU: %s", error)
            self.layer = DraftLayer(model, draft, backends, quant, False, _CACHE_TYPE)
        self.ends: Ends | None = None  # the speculator's to set
        self._end_tokens = end_tokens
        self._idle = list(map(_Sequence, range(min(SEQUENCES, params.parallel))))  # oldest first

    def begin(self, sampling: SamplingParams) -> "LayerProposer":
        return LayerProposer(self, Sampler(sampling, self._end_tokens))

    def close(self) -> None:
        if self.layer:
            self.layer.shard.close()
        self.layer, self._idle = None, []

    def claim(self, tokens: Sequence[int], reused: int) -> _Sequence | None:
        """The idle sequence that the first `reused` tokens continue, or else the oldest."""

        def shared(sequence: _Sequence) -> int:
            pairs = enumerate(zip(tokens[:reused], sequence.tokens, strict=False))
            most = min(reused, len(sequence.tokens))
            return next((at for at, (ours, theirs) in pairs if ours != theirs), most)

        def continued(sequence: _Sequence) -> int:
            """A common opening is no reason to take another conversation's."""
            return count if 2 * (count := shared(sequence)) >= len(sequence.tokens) else 0

        if not (self.layer and self._idle):
            return None
        self._idle.remove(sequence := max(self._idle, key=continued))
        # Its last token had not been through the model, and the last shared row gets another.
        sequence.cut(count := min(shared(sequence), len(sequence.tokens) - 1))
        if sequence.latest and sequence.latest[-1].position == count - 1:
            sequence.read.pop()
            sequence.unread.append(sequence.latest.pop())
        if not sequence.read:
            self.layer.release(sequence.number)
        sequence.tokens = tokens
        return sequence

    def release(self, sequence: _Sequence) -> None:
        self._idle.append(sequence)

    def run(self, span: Span, tokens: Sequence[int], hidden: Floats) -> Floats | None:
        """The hidden rows after the span's wanted ones, unless the layer has failed."""
        if not (self.layer and self.ends):
            return None
        embedded = self.ends.embed(tokens)  # a failure there is the ring's own
        try:
            return self.layer.forward(span, embedded, hidden)
        except PipelineError as error:
            log.warning("going on without the model's draft layer, since it failed: %s", error)
            self.close()
            return None


class LayerProposer:
    """Feeds the draft layer one request's rows. For a further token, the layer takes its own."""

    def __init__(self, drafter: LayerDrafter, sampler: Sampler) -> None:
        self._drafter, self._sampler = drafter, sampler
        self._sequence: _Sequence | None = None
        # The tokens that the layer has read since the last real row, and the row after each.
        self._chain: list[tuple[int, Floats]] = []

    def wants_rows(self, tokens: Sequence[int], reused: int) -> bool:
        """Takes a sequence, if it has none and one is free."""
        self._sequence = self._sequence or self._drafter.claim(tokens, reused)
        return bool(self._sequence and self._drafter.layer)

    def take(self, tokens: Sequence[int], start: int, rows: Floats) -> None:
        """Rows that have come back, which replace all from `start` on."""
        if (sequence := self._sequence) and (layer := self._drafter.layer):
            if sequence.read and sequence.read[-1] >= start:
                self._chain = []
            sequence.cut(start)
            if sequence.ready(tokens) >= _BACKLOG:
                self._read(sequence, tokens, sequence.ready(tokens))
            sequence.unread += map(_Row, range(start, start + len(rows)), layer.hidden(rows))

    def catch_up(self, tokens: Sequence[int]) -> bool:
        if (sequence := self._sequence) and (count := sequence.ready(tokens)) > _QUICK:
            self._read(sequence, tokens, count - 1)
        return True

    def propose(self, tokens: Sequence[int], draft_tokens: Sequence[int]) -> DraftToken | None:
        if (logits := self.logits(tokens, draft_tokens)) is None:
            return None
        token = self._sampler.pick(logits, [*tokens, *draft_tokens])
        return DraftToken(token, math.exp(logprob(logits, token)))

    def logits(self, tokens: Sequence[int], draft_tokens: Sequence[int]) -> Floats | None:
        """None unless the row before the last of `tokens` has come."""
        drafter, sequence = self._drafter, self._sequence
        if not sequence:
            return None
        if count := sequence.ready(tokens):
            self._read(sequence, tokens, count, wanted=1)
        if not self._chain or sequence.read[-1] != len(tokens) - 2:
            return None
        chain = self._chain
        for step, token in enumerate(draft_tokens, start=1):
            if step == len(chain) or chain[step][0] != token:
                span = Span(sequence.number, len(sequence.read) + step - 1, 1, 1)
                if (hidden := drafter.run(span, [token], chain[step - 1][1])) is None:
                    return None
                chain[step:] = [(token, hidden)]
        if not (drafter.layer and drafter.ends):
            return None
        logits: Floats = drafter.layer.logits(chain[len(draft_tokens)][1], drafter.ends.logits)[0]
        return logits if np.isfinite(logits).all() else None

    def close(self) -> None:
        if self._sequence:
            self._drafter.release(self._sequence)
        self._sequence, self._chain = None, []

    def _read(
        self, sequence: _Sequence, tokens: Sequence[int], count: int, wanted: int = 0
    ) -> None:
        """Have the layer read so many unread rows. With none wanted, it runs only its attention."""
        rows, start = sequence.unread[:count], len(sequence.read)
        if start + count > WINDOW:
            rows, start = [*sequence.latest, *rows][-max(KEPT, count) :], 0
        following = [tokens[row.position + 1] for row in rows]
        span, self._chain = Span(sequence.number, start, len(rows), wanted), []
        hidden = self._drafter.run(span, following, np.stack([row.hidden for row in rows]))
        if not start:
            sequence.latest.clear()
        sequence.read[start:] = [row.position for row in rows]
        sequence.latest += (
            _Row(at, row.copy()) for at, row in rows[-KEPT:]
        )  # not views of a chunk
        del sequence.unread[:count]
        if wanted and hidden is not None:
            self._chain = [(following[-1], hidden)]
