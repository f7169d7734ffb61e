"""The questions that the head puts to each rank, itself included, and how a rank answers them."""

import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np

from pipeline.batch import Batch, Commit, Span
from pipeline.cluster.protocol import Tag, text_field
from pipeline.cluster.rank_info import RankInfo
from pipeline.cluster.transport.stage_link import StageLink
from pipeline.comm.codecs.auto import LADDER
from pipeline.comm.codecs.builtin import CODECS
from pipeline.comm.codecs.datatypes import AUTO, EXACT, resolve
from pipeline.comm.probe import probe_link
from pipeline.comm.wire import field
from pipeline.errors import InputError
from pipeline.kernels.interface import Floats
from pipeline.model.shard import ModelShard
from pipeline.options import pick
from pipeline.params import CommParams
from pipeline.system import watchdog

from .model_runner import ModelRunner
from .report import make_report
from .state_rpc import answer_piece

_PREFILL_TOKENS = 32
_SCRATCH = -1  # a sequence that no request has
_TIMING_S = 0.3  # no further reading of a figure starts after this


def lacks(entry: str, rank: int, link: str) -> str:
    """Why this process cannot code a link's datatype, or nothing if it can."""
    try:
        resolve(entry)
    except InputError as error:
        return f"rank {rank} lacks the codec {entry!r:.200} for link {link}: {error}"
    return ""


class RpcHandlers:
    """Everything but `lacking` belongs to the computing thread."""

    def __init__(
        self, stage_link: StageLink, info: RankInfo, comm: CommParams, earlier: "RpcHandlers | None"
    ) -> None:
        """`comm` has this rank's entry alone as its datatype. Traffic counts on from `earlier`."""
        self._stage_link, self._rank, self._hidden = stage_link, info.rank, info.hidden
        self._link_in = f"{info.previous_rank} -> {info.rank}"
        self._link_out = f"{info.rank} -> {info.next_rank}"
        self._before = earlier._totals() if earlier else {}
        first = EXACT if comm.datatype == AUTO else comm.datatype
        self._use(comm, first, first, "")

    def lacking(self, sends: str, receives: str) -> str:
        rank = self._rank
        return lacks(sends, rank, self._link_out) or lacks(receives, rank, self._link_in)

    def answer(
        self,
        tag: str,
        meta: dict[str, Any],
        runner: ModelRunner,
        check: Callable[[], None],
        finish: Callable[[Floats], object] = lambda x: None,
    ) -> dict[str, Any]:
        """`finish` is what else this rank does for a decoded token."""

        def waiting() -> None:
            watchdog.advance()  # the call has a timeout of its own
            check()

        match tag:
            case Tag.CHECK:
                sends, receives = field(meta, "sends", str), field(meta, "receives", str)
                self._warm_up(sends, receives)
                return {"problem": self.lacking(sends, receives)}
            case Tag.SWITCH:
                options = pick(field(meta, "options", dict), CommParams.options())
                comm = CommParams.of(**(self._comm.as_options() | options))
                types = field(meta, "prefill", str), field(meta, "decode", str)
                self._use(comm, *types, text_field(meta, "reason"))
                return {}
            case Tag.DUMP | Tag.RESTORE:
                return answer_piece(tag, meta, runner.shard)
            case Tag.TIME:
                link = probe_link(
                    self._stage_link.next_address, Tag.PROBE, waiting, self._stage_link.key
                )
                return link._asdict() | self.time_compute(runner.shard, finish)
        return asdict(make_report(self._rank, runner, **self._traffic()))

    def _use(self, comm: CommParams, prefill: str, decode: str, reason: str) -> None:
        self._stage_link.encoder.use(comm, prefill, decode)
        self._comm, self._reason = comm, reason

    def _warm_up(self, *entries: str) -> None:
        """A codec may build tables at its first use, which the first token should not wait for."""
        row = np.ones((1, self._hidden), np.float32)
        for name in CODECS.keys() & {*entries, *(LADDER if AUTO in entries else ())}:
            CODECS[name].decode(memoryview(CODECS[name].encode(row, self._comm)), 1, self._hidden)

    def _totals(self) -> dict[str, float]:
        encoder = self._stage_link.encoder
        totals = {
            "activation_bytes_sent": encoder.bytes,
            "activation_values_sent": encoder.values,
            "encode_s": encoder.seconds,
            "decode_s": self._stage_link.decoder.seconds,
        }
        return {name: total + self._before.get(name, 0) for name, total in totals.items()}

    def _traffic(self) -> dict[str, Any]:
        encoder = self._stage_link.encoder
        return self._totals() | {
            "datatype": self._comm.datatype,
            "prefill_datatype": encoder.prefill.text,
            "decode_datatype": encoder.decode.text,
            "datatype_reason": self._reason,
        }

    def time_compute(
        self, shard: ModelShard, finish: Callable[[Floats], object]
    ) -> dict[str, float]:
        x = np.random.default_rng(0).standard_normal((_PREFILL_TOKENS, self._hidden), np.float32)

        def least(start: int, tokens: int, readings: int) -> float:
            """Prefill starts afresh and decode goes on, so that no reading includes a replay."""
            seconds: list[float] = []
            while len(seconds) < readings and sum(seconds) < _TIMING_S:
                span = Span(_SCRATCH, start and start + len(seconds), tokens, 1)
                batch = Batch(0, (span,), commits=(Commit(_SCRATCH, span.start + tokens),))
                rows, began = x[:tokens].copy(), time.perf_counter()
                for lap in range(shard.laps):
                    rows = shard.forward(batch._replace(lap=lap), rows)
                if tokens == 1:
                    finish(rows)
                seconds.append(time.perf_counter() - began)
            return min(seconds) / tokens

        least(0, 1, 1)  # the first call pays for cold code, and on a GPU for much more
        times = {"prefill_s": least(0, _PREFILL_TOKENS, 2)}
        times["decode_s"] = least(_PREFILL_TOKENS, 1, 5)
        for lap in range(shard.laps):
            shard.forward(Batch(0, (), (_SCRATCH,), lap=lap), x[:0])
        return times
