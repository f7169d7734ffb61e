"""One batch's way round, at the head: choose it, run our layers, pass it on, and take it back."""

from time import perf_counter

from pipeline.batch import Batch
from pipeline.cluster.transport.stage_link import StageLink
from pipeline.kernels.interface import Floats
from pipeline.model.shard import require_finite
from pipeline.trace.recorder import Kind

from .lifecycle.builder import ActiveRing, RingBuilder
from .request import Request
from .request_queue import RequestQueue
from .speculative.speculator import Speculator

_LOGIT_ROWS = 32  # at a time, since a row is as long as the vocabulary


class Stepper:
    """Belongs to the head's computing thread."""

    def __init__(
        self, request_queue: RequestQueue, builder: RingBuilder, speculator: Speculator
    ) -> None:
        self._request_queue, self._scheduler = request_queue, request_queue.scheduler
        self._builder, self._speculator = builder, speculator

    def step(self, ring: ActiveRing) -> bool:
        """Whether there was anything to do."""
        speculator = self._speculator
        self._call_off()
        if ring.lapping:
            waiting = [ring.cancelled.apply(*work, ring.runner) for work in ring.lapping]
            ring.lapping.clear()
            began = perf_counter()
            for batch, x in ring.runner.forward_all(waiting):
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
        self._pass_on(ring, *ring.runner.forward(self._marked(work.batch), x), began)
        return True

    def receive(self, stage_link: StageLink, frames: list[bytes], arrived: float) -> None:
        if (
            ring := self._builder.active_ring
        ) and ring.stage_link is stage_link:  # or it is of an earlier epoch
            self._end_lap(ring, *stage_link.receive(frames), arrived)

    def _marked(self, batch: Batch) -> Batch:
        """With its decoding sequences named, if any link codes those apart."""
        if not self._builder.link_codecs.has_auto:
            return batch
        # By position: a prompt's last chunk is one token too if its neighbours left no more room,
        # and they must not change how it is coded.
        ends = {
            request.sequence: length
            for request, length in self._request_queue.prompt_lengths.items()
        }
        spans = [span for span in batch.spans if span.start >= ends[span.sequence]]
        return batch._replace(decoding=tuple(span.sequence for span in spans))

    def _pass_on(self, ring: ActiveRing, batch: Batch, x: Floats, began: float) -> None:
        ring.recorder.lap(Kind.COMPUTE, batch)
        took_s = perf_counter() - began
        self._scheduler.computed(batch, took_s)
        self._speculator.computed(batch, took_s)
        if ring.stage_link:
            ring.stage_link.send(batch, x)
        else:
            self._end_lap(ring, batch, x, perf_counter())

    def _end_lap(self, ring: ActiveRing, batch: Batch, x: Floats, arrived: float) -> None:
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
        guess, length = (
            request.draft_tokens[0] if request.draft_tokens else None,
            len(request.tokens),
        )
        self._request_queue.advance(request, lambda task: task.take(logits))
        if guess and len(request.tokens) > length:
            self._speculator.judge(guess, request.tokens[length])
            self._scheduler.rewind(request)

    def _call_off(self) -> None:
        for batches in self._scheduler.take_useless():
            self._builder.skip(batches)
            self._speculator.tally()
