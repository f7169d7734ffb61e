"""Running a rank's layers on a batch and passing it on, as the head and every worker do."""

from collections.abc import Iterable, Sequence
from time import perf_counter

import numpy as np

from pipeline.batch import LOGIT_ROWS, Batch
from pipeline.cluster.transport.stage_link import StageLink
from pipeline.comm.codecs.datatypes import EXACT
from pipeline.comm.dump import Dump
from pipeline.kernels.interface import Floats
from pipeline.model.shard import Work
from pipeline.params import MAX_DEPTH
from pipeline.trace.recorder import Kind, Recorder

from .model_runner import ModelRunner

_REMEMBERED = 64 * MAX_DEPTH  # cancelled batches; far more than can be in flight


class PipelineStage:
    """One rank's stage of the pipeline during one epoch. A ring of one has no `link`.

    `run` belongs to the compute thread. One other thread may `cancel` meanwhile.
    """

    def __init__(
        self,
        runner: ModelRunner,
        link: StageLink | None,
        recorder: Recorder,
        is_head: bool,
        dump: Dump | None = None,
    ) -> None:
        """`dump` is for a rank with no link, since a link has its own."""
        self._dump = link.dump if link else dump
        self.link, self.recorder = link, recorder
        self._runner, self._is_head = runner, is_head
        self._cancelled: tuple[int, ...] = ()

    def run(self, waiting: Sequence[Work], began: float) -> list[tuple[Batch, Floats, float]]:
        """Run the layers on these batches, and send each to the next rank as soon as it is done.

        Returns each batch with its output and its seconds, which for the first count from `began`.
        """
        done = []
        for batch, x in self._forward([self._unless_cancelled(*one) for one in waiting]):
            self.recorder.lap(Kind.COMPUTE, batch)
            if batch.logits and self.link and self.link.info.next_rank == 0:
                batch, x = self._with_logits(self.link, batch, x)
            took_s = perf_counter() - began
            if not self._is_head:  # the head knows its own time, and learns the workers' this way
                batch = batch._replace(slowest_us=max(batch.slowest_us, round(took_s * 1e6)))
            if self.link:
                self.link.send(batch, x)
            done.append((batch, x, took_s))
            began = perf_counter()
        return done

    def _forward(self, waiting: Sequence[Work]) -> Iterable[Work]:
        if not self._dump:
            return self._runner.forward_all(waiting)
        with self._runner.shard.observed(self._dump.write_layer):
            return list(self._runner.forward_all(waiting))

    def _with_logits(self, link: StageLink, batch: Batch, x: Floats) -> Work:
        """Unless the link would change them, or the rows from which the head computes the rest."""
        lm_head, codec = self._runner.lm_head, link.encoder.codec
        is_exact = codec.prefill == codec.decode == EXACT and not link.dump
        if not (lm_head and is_exact and 0 < len(x) <= LOGIT_ROWS):
            return batch._replace(logits=0), x
        x = np.hstack([x, lm_head.logits(x)])
        self.recorder.lap(Kind.OUTPUT, batch)
        return batch, x

    def cancel(self, batch_ids: Iterable[int]) -> None:
        """Skip these batches, which a rejected draft has made useless, unless they have begun.

        Each continues the one before, so a rank that skips one must skip all those behind it. They
        therefore become known in one assignment.
        """
        self._cancelled = (*self._cancelled, *batch_ids)[-_REMEMBERED:]

    def _unless_cancelled(self, batch: Batch, x: Floats) -> Work:
        """A cancelled batch loses its spans for good. Its forks, releases and commits go on."""
        if not batch.drafted or batch.id not in self._cancelled:
            return batch, x
        self.recorder.lap(Kind.SKIP, batch)
        self._runner.skipped_tokens += batch.tokens
        return batch._replace(spans=(), drafted=0, ids=(), images=None), x[:0]
