"""One batch's way round, at the head: choose it, run our layers, pass it on, and take it back."""

from time import perf_counter

from ..batch import Batch
from ..cluster.hop import Hop
from ..kernels.interface import Floats
from ..model.share import require_finite
from ..trace.recorder import Kind
from .desk import Desk
from .drafting.speculator import Speculator
from .forming import Formation, Former
from .request import Request

_LOGIT_ROWS = 32  # at a time, since a row is as long as the vocabulary


class Circuit:
    """Belongs to the head's computing thread."""

    def __init__(self, desk: Desk, former: Former, speculator: Speculator) -> None:
        self._desk, self._scheduler = desk, desk.scheduler
        self._former, self._speculator = former, speculator

    def step(self, ring: Formation) -> bool:
        """Whether there was anything to do."""
        speculator = self._speculator
        self._call_off()
        if ring.lapping:
            waiting = [ring.skips.apply(*work, ring.holding) for work in ring.lapping]
            ring.lapping.clear()
            began = perf_counter()
            for batch, x in ring.holding.forward_all(waiting):
                self._pass_on(ring, batch, x, began)
                began = perf_counter()
            return True
        leading = self._scheduler.next_work(speculator.lead)
        work = leading or speculator.follow()
        if isinstance(work, bool):
            return work
        ring.recorder.lap(Kind.WAIT, work.batch)
        speculator.sending(work.batch, is_leading=work is leading)
        began, x = perf_counter(), ring.ends.embed(work.tokens)
        self._pass_on(ring, *ring.holding.forward(self._marked(work.batch), x), began)
        return True

    def receive(self, hop: Hop, frames: list[bytes], arrived: float) -> None:
        if (ring := self._former.formation) and ring.hop is hop:  # or it is of an earlier epoch
            self._end_lap(ring, *hop.receive(frames), arrived)

    def _marked(self, batch: Batch) -> Batch:
        """With its decoding sequences named, if any link codes those apart."""
        if not self._former.steering.has_auto:
            return batch
        # By position: a prompt's last chunk is one token too if its neighbours left no more room,
        # and they must not change how it is coded.
        ends = {request.sequence: length for request, length in self._desk.prompt_lengths.items()}
        spans = [span for span in batch.spans if span.start >= ends[span.sequence]]
        return batch._replace(decoding=tuple(span.sequence for span in spans))

    def _pass_on(self, ring: Formation, batch: Batch, x: Floats, began: float) -> None:
        ring.recorder.lap(Kind.COMPUTE, batch)
        took_s = perf_counter() - began
        self._scheduler.computed(batch, took_s)
        self._speculator.computed(batch, took_s)
        if ring.hop:
            ring.hop.send(batch, x)
        else:
            self._end_lap(ring, batch, x, perf_counter())

    def _end_lap(self, ring: Formation, batch: Batch, x: Floats, arrived: float) -> None:
        if batch.lap + 1 < ring.laps:
            return ring.lapping.append((batch._replace(lap=batch.lap + 1), x))
        began, owners = perf_counter(), self._scheduler.complete(batch)
        ends = [(span.start + span.tokens, span.wanted) for span in batch.spans]
        positions = [position for end, wanted in ends for position in range(end - wanted, end)]
        for first in range(0, len(owners) * any(owners), _LOGIT_ROWS):
            logits = ring.ends.logits(x[first : first + _LOGIT_ROWS])
            require_finite(logits, "the output matrix")
            ring.recorder.lap(Kind.OUTPUT, batch)
            for request, at, row in zip(owners[first:], positions[first:], logits, strict=False):
                if request and at < request.sent:  # or it lies behind a rejected draft
                    self._take(request, row)
            self._call_off()
            ring.recorder.lap(Kind.SAMPLE, batch)
        output_s = perf_counter() - began if any(owners) else None
        return self._speculator.returned(batch, arrived, output_s)

    def _take(self, request: Request, logits: Floats) -> None:
        guess, length = request.ahead[0] if request.ahead else None, len(request.tokens)
        self._desk.advance(request, lambda task: task.take(logits))
        if guess and len(request.tokens) > length:
            self._speculator.judge(guess, request.tokens[length])
            self._scheduler.rewind(request)

    def _call_off(self) -> None:
        for batches in self._scheduler.take_useless():
            self._former.skip(batches)
            self._speculator.tally()
