"""How a loaded rank answers the head's calls (the protocol's RPCS). The head calls itself too."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from pipeline.batch import Batch, Commit, Span
from pipeline.cluster.protocol import (
    FORWARD_BITS,
    Calibration,
    Check,
    Dump,
    Forward,
    LinkCodec,
    LinkTimes,
    Outcome,
    RankReport,
    Restore,
    StageTimes,
    StatisticsPiece,
    Tag,
)
from pipeline.cluster.transport.link_codecs import lacks
from pipeline.cluster.transport.stage_link import StageLink
from pipeline.comm.codecs import calibration, rotated, shaped, statistics
from pipeline.comm.codecs.auto import Compute
from pipeline.comm.codecs.datatypes import EXACT
from pipeline.comm.codecs.payloads import CODECS
from pipeline.comm.probe import LinkSpeed
from pipeline.comm.schema import Body, printable
from pipeline.errors import RingError, StateError, WireError
from pipeline.kernels.group import Group, Totals
from pipeline.kernels.interface import Floats
from pipeline.model.state.sequences import own_state
from pipeline.params import MAX_CONTEXT, CommParams
from pipeline.system import watchdog
from pipeline.system.memory import peak_rss
from pipeline.system.topology import processor_name

from .model_runner import ModelRunner

_PREFILL_TOKENS = 32
_SCRATCH = 1 << 62  # a sequence that no request has
_TIMING_S = 0.3  # no further reading of a figure starts after this
PIECE_BYTES = 2 << 20  # of a layer's dump, so that a piece fits a control message


def make_report(rank: int, runner: ModelRunner, **traffic: Any) -> RankReport:
    """What a rank holds. `traffic` has the fields about its links, if it has any."""
    shard = runner.shard
    return RankReport(
        rank=rank,
        layers=[[window.start, window.stop] for window in shard.windows],
        backend=shard.backend,
        isa=shard.isa,
        processor=printable(processor_name()),
        threads=shard.threads,
        peak_rss_bytes=peak_rss(),
        idle_rss_bytes=runner.idle_rss,
        weight_bytes=shard.weight_bytes,
        peak_cache_bytes=shard.peak_cache_bytes(),
        skipped_tokens=runner.skipped_tokens,
        experts=runner.expert_stats(),
        expert_peers=runner.peer_reports(),
        streaming=shard.streaming_stats(),
        **traffic,
    )


class RpcHandlers:
    """One rank's answers in one epoch. All but `lacking` belongs to the compute thread."""

    def __init__(self, stage_link: StageLink, earlier: "RpcHandlers | None") -> None:
        """The counts of traffic go on from those of `earlier`."""
        info = stage_link.info
        self._stage_link, self._rank, self._hidden = stage_link, info.rank, info.hidden
        self._link_in = f"{info.previous_rank} -> {info.rank}"
        self._link_out = f"{info.rank} -> {info.next_rank}"
        self.group: Group | None = None  # once the rank has joined one
        self._before: dict[str, Any] = earlier._traffic() if earlier else {}
        self._arriving = bytearray()  # of one cut's statistics

    def lacking(self, sends: str, receives: str) -> str:
        """Why this rank cannot code these datatypes, or nothing if it can."""
        rank = self._rank
        return lacks(sends, rank, self._link_out) or lacks(receives, rank, self._link_in)

    def answer(
        self,
        tag: str,
        question: Body,
        runner: ModelRunner,
        check: Callable[[], None],
        finish: Callable[[Floats], object] = lambda x: None,
    ) -> Any:
        """`finish` is what else this rank does for a decoded token."""

        def waiting() -> None:
            watchdog.advance()  # the call has a timeout of its own
            check()

        link = self._stage_link
        match question:
            case Check(sends, receives):
                self._warm_up(sends, receives)
                return Outcome(self.lacking(sends, receives))
            case LinkCodec():
                self._warm_up(question.prefill, question.decode)
                link.encoder.use(question)
                if runner.leader:
                    runner.leader.use(question)
                return Body()
            case Calibration(file, size, offset, data):
                return Outcome(size=calibration.receive(file, size, offset, data))
            case Dump() | Restore():
                return answer_piece(question, runner)
            case Forward():
                return Outcome(data=self._forward(question, runner))
            case StatisticsPiece():
                self._take_statistics(question)
                return Body()
            case LinkTimes(bytes_per_s, delay_s):
                try:
                    return LinkTimes(*link.probe(waiting, LinkSpeed(bytes_per_s, delay_s)))
                except RingError:  # it is for the heartbeats to say that a rank is lost
                    return question
            case _ if tag == Tag.TIME:
                speed = link.probe(waiting)
                return StageTimes(*self.time_compute(runner, finish), *speed)
        return make_report(self._rank, runner, **self._traffic())

    def _warm_up(self, *entries: str) -> None:
        """A codec may build tables at its first use, which the first token should not wait for."""
        row, comm = np.ones((1, self._hidden), np.float32), CommParams()
        for name in CODECS.keys() & entries:
            CODECS[name].decode(memoryview(CODECS[name].encode(row, comm)), 1, self._hidden)

    def _forward(self, step: Forward, runner: ModelRunner) -> bytes:
        if step.lap >= runner.shard.laps or step.position >= MAX_CONTEXT:
            raise WireError("the lap or the position to run is out of range")
        x = rotated.decode(FORWARD_BITS, memoryview(step.rows), len(step.ids), self._hidden)
        sequences = tuple(range(_SCRATCH, _SCRATCH + len(x)))
        spans = tuple(Span(sequence, step.position, 1, 1) for sequence in sequences)
        commits = tuple(Commit(sequence, step.position + 1) for sequence in sequences)
        codec = self._stage_link.encoder.codec
        if runner.leader:  # so that the rows do not depend on how the group was last set
            runner.leader.use(replace(codec, exchange=EXACT))
        y = runner.forward(Batch(0, spans, commits=commits, lap=step.lap, ids=step.ids), x)
        if runner.leader:
            runner.leader.use(codec)
        if step.is_last:
            runner.forward(Batch(0, (), sequences, lap=step.lap), x[:0])
        return rotated.encode(FORWARD_BITS, np.ascontiguousarray(y))

    def _take_statistics(self, piece: StatisticsPiece) -> None:
        link = self._stage_link
        cuts = [cut for cut in (*link.encoder.cuts, *link.decoder.cuts) if cut.layer == piece.cut]
        if not cuts or piece.size > statistics.largest_size(self._hidden):
            raise WireError("the statistics are too long, or of a cut that this rank is not at")
        self._arriving += piece.data
        if len(self._arriving) >= piece.size:
            data, self._arriving = bytes(self._arriving), bytearray()
            for cut in cuts:
                cut.statistics = statistics.read(data, self._hidden)
            shaped.raw_tables()  # which the first token should not wait for

    def _traffic(self) -> dict[str, Any]:
        """The fields of a RankReport that are about the rank's links."""
        encoder, before = self._stage_link.encoder, self._before
        totals = {
            "activation_bytes_sent": encoder.bytes,
            "activation_values_sent": encoder.values,
            "encode_s": encoder.seconds,
            "decode_s": self._stage_link.decoder.seconds,
            **(self.group.totals if self.group else Totals())._asdict(),
        }
        traffic = {name: total + before.get(name, 0) for name, total in totals.items()}
        traffic["group"] = self._stage_link.info.stage
        if not self._stage_link.info.has_links:
            return traffic
        return traffic | {
            "datatype": encoder.codec.datatype,
            "prefill_datatype": encoder.codec.prefill,
            "decode_datatype": encoder.codec.decode,
            "datatype_reason": encoder.codec.reason,
        }

    def time_compute(self, runner: ModelRunner, finish: Callable[[Floats], object]) -> Compute:
        """Time the rank's layers on made-up rows, in a sequence that is freed afterwards."""
        laps = runner.shard.laps
        x = np.random.default_rng(0).standard_normal((_PREFILL_TOKENS, self._hidden), np.float32)

        def least(start: int, tokens: int, readings: int) -> float:
            """Prefill starts afresh and decode goes on, so that no reading includes a replay."""
            seconds: list[float] = []
            while len(seconds) < readings and sum(seconds) < _TIMING_S:
                span = Span(_SCRATCH, start + len(seconds) if start else 0, tokens, 1)
                commits = (Commit(_SCRATCH, span.start + tokens),)
                batch = Batch(0, (span,), commits=commits, ids=(0,) * tokens)
                rows, began = x[:tokens].copy(), time.perf_counter()
                for lap in range(laps):
                    rows = runner.forward(batch._replace(lap=lap), rows)
                if tokens == 1:
                    finish(rows)
                seconds.append(time.perf_counter() - began)
            return min(seconds) / tokens

        least(0, 1, 1)  # the first call pays for cold code, and on a GPU for much more
        times = Compute(least(0, _PREFILL_TOKENS, 2), least(_PREFILL_TOKENS, 1, 5))
        for lap in range(laps):
            runner.forward(Batch(0, (), (_SCRATCH,), lap=lap), x[:0])
        return times


def answer_piece(asked: Dump | Restore, runner: ModelRunner) -> Outcome:
    """State that does not fit is a `problem` in the answer, and no failure of the ring."""
    sequence, layer = asked.sequence, asked.layer
    try:
        sequences, leader = runner.shard.sequences_of(layer), runner.leader
        view = partial(leader.gathered, sequence, layer) if leader else own_state
        if isinstance(asked, Dump):
            size, data = sequences.dump_piece(sequence, layer, asked.offset, PIECE_BYTES, view)
            return Outcome(size=size, data=data)
        sequences.load_piece(sequence, layer, asked.size, asked.data, view)
    except StateError as error:
        return Outcome(str(error))
    return Outcome()
