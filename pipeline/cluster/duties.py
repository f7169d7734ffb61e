"""The questions that the head puts to each rank, itself included, and how a rank answers them."""

import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np

from ..batch import Batch, Commit, Span
from ..comm.codecs import CODECS
from ..comm.probe import probe_link
from ..comm.wire import field
from ..datatypes import AUTO, EXACT, resolve
from ..errors import InputError
from ..kernels.interface import Floats
from ..model.share import Share
from ..options import pick
from ..params import CommParams
from ..system import watchdog
from .auto import LADDER
from .holding import Holding
from .hop import Hop
from .pieces import answer_piece
from .protocol import Tag, text_field
from .report import make_report
from .seat import Seat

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


class Duties:
    """Everything but `lacking` belongs to the computing thread."""

    def __init__(self, hop: Hop, seat: Seat, comm: CommParams, earlier: "Duties | None") -> None:
        """`comm` has this rank's entry alone as its datatype. Traffic counts on from `earlier`."""
        self._hop, self._rank, self._hidden = hop, seat.rank, seat.hidden
        self._link_in = f"{seat.previous_rank} -> {seat.rank}"
        self._link_out = f"{seat.rank} -> {seat.next_rank}"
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
        holding: Holding,
        idle_rss: int,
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
                return answer_piece(tag, meta, holding.share)
            case Tag.TIME:
                link = probe_link(self._hop.next_address, Tag.PROBE, waiting, self._hop.key)
                return link._asdict() | self.time_compute(holding.share, finish)
        return asdict(make_report(self._rank, holding, idle_rss, **self._traffic()))

    def _use(self, comm: CommParams, prefill: str, decode: str, reason: str) -> None:
        self._hop.packer.use(comm, prefill, decode)
        self._comm, self._reason = comm, reason

    def _warm_up(self, *entries: str) -> None:
        """A codec may build tables at its first use, which the first token should not wait for."""
        row = np.ones((1, self._hidden), np.float32)
        for name in CODECS.keys() & {*entries, *(LADDER if AUTO in entries else ())}:
            CODECS[name].decode(memoryview(CODECS[name].encode(row, self._comm)), 1, self._hidden)

    def _totals(self) -> dict[str, float]:
        packer = self._hop.packer
        totals = {
            "activation_bytes_sent": packer.bytes,
            "activation_values_sent": packer.values,
            "encode_s": packer.seconds,
            "decode_s": self._hop.unpacker.seconds,
        }
        return {name: total + self._before.get(name, 0) for name, total in totals.items()}

    def _traffic(self) -> dict[str, Any]:
        packer = self._hop.packer
        return self._totals() | {
            "datatype": self._comm.datatype,
            "prefill_datatype": packer.prefill.text,
            "decode_datatype": packer.decode.text,
            "datatype_reason": self._reason,
        }

    def time_compute(self, share: Share, finish: Callable[[Floats], object]) -> dict[str, float]:
        x = np.random.default_rng(0).standard_normal((_PREFILL_TOKENS, self._hidden), np.float32)

        def least(start: int, tokens: int, readings: int) -> float:
            """Prefill starts afresh and decode goes on, so that no reading includes a replay."""
            seconds: list[float] = []
            while len(seconds) < readings and sum(seconds) < _TIMING_S:
                span = Span(_SCRATCH, start and start + len(seconds), tokens, 1)
                batch = Batch(0, (span,), commits=(Commit(_SCRATCH, span.start + tokens),))
                rows, began = x[:tokens].copy(), time.perf_counter()
                for lap in range(share.laps):
                    rows = share.forward(batch._replace(lap=lap), rows)
                if tokens == 1:
                    finish(rows)
                seconds.append(time.perf_counter() - began)
            return min(seconds) / tokens

        least(0, 1, 1)  # the first call pays for cold code, and on a GPU for much more
        times = {"prefill_s": least(0, _PREFILL_TOKENS, 2)}
        times["decode_s"] = least(_PREFILL_TOKENS, 1, 5)
        for lap in range(share.laps):
            share.forward(Batch(0, (), (_SCRATCH,), lap=lap), x[:0])
        return times
