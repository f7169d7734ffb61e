"""From --comm-datatype to a LinkCodec for each link of a ring, with `auto`'s choices made."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, Protocol

from msgspec.structs import replace

from pipeline.cluster.failures import Fault, RingFailure
from pipeline.cluster.protocol import (
    Calibration,
    Check,
    LinkCodec,
    LinkTimes,
    StageTimes,
    StatisticsPiece,
    Tag,
)
from pipeline.comm.codecs import auto, calibration, shaped
from pipeline.comm.codecs.auto import LADDER, UNFITTED_LADDER, Choice, Compute, LinkWatch, choose
from pipeline.comm.codecs.datatypes import (
    AUTO,
    EXACT,
    SHAPED,
    for_exchange,
    for_links,
    is_shaped,
    per_link,
    resolve,
)
from pipeline.comm.codecs.payloads import row_bytes
from pipeline.comm.probe import LinkSpeed
from pipeline.comm.schema import Body
from pipeline.errors import InputError
from pipeline.params import CommParams, ContextParams
from pipeline.placement import Plan

log = logging.getLogger(__name__)

Links = tuple[LinkCodec, ...]  # link i leaves rank i
Ask = Callable[[int, Tag, Body], Any]  # calls a rank, and waits for its answer

_PIECE_BYTES = 64 << 10  # of statistics, so that on a slow link no ping waits long behind one


class Fitter(Protocol):
    """Has the statistics for `shaped`, by cut, or fits them a step at a time."""

    def stored(self, plan: Plan) -> Mapping[int, bytes]: ...
    def fit(self, plan: Plan, gives_up: Callable[[], bool]) -> Iterator[int]: ...


def link_codec(entry: str, comm: CommParams, own: bool = False) -> LinkCodec:
    """The codec for one entry of --comm-datatype. `auto` sends exact values until it has chosen."""
    datatype = resolve(entry)  # which spells out every option, so that this side's defaults hold
    first = EXACT if datatype.name == AUTO else datatype.text
    codec = LinkCodec(
        datatype.text, first, first, comm.sparse_percentage, comm.compress, datatype.stateful, own
    )
    return replace(codec, exchange=resolve(for_exchange(comm.datatype)).text)


def lacks(datatype: str, rank: int, link: str) -> str:
    """Why this process cannot code a link's datatype, or nothing if it can."""
    try:
        if resolve(datatype).name == SHAPED and not shaped.is_built():
            raise InputError(shaped.NOT_BUILT)
    except InputError as error:
        return f"rank {rank} lacks the codec {datatype!r:.200} for link {link}: {error}"
    return ""


def link_entries(datatype: str, named: Sequence[str], ring: Sequence[str]) -> list[str]:
    """What each rank of `ring` sends. A list of types is written for the ring `named`.

    In another ring each rank keeps its entry, but the last takes that of the link back to the head.
    """
    if "/" not in for_links(datatype):
        return per_link(datatype, len(ring))
    listed = per_link(datatype, len(named))
    own = dict(zip(named, listed, strict=True))
    return [*(own.get(address, EXACT) for address in ring[:-1]), listed[-1]]


class CodecChooser:
    """Works out each epoch's codecs on the head, and tells the ranks. The epoch holds the result.

    It outlives the epochs, so that a switch lasts, and `auto` times only links that are new.

    Where nobody `may_wait` for a fit of `shaped`, as after a loss, `auto` sends the rot types, and
    fits while the ring is idle.
    """

    def __init__(self, params: ContextParams, hidden: int, ask: Ask, statistics: Fitter) -> None:
        self.comm = params.comm  # the head's options, as they were last set
        self.switched = False  # they were set after the start, and so override the workers' own
        self._hidden, self._ask, self._statistics = hidden, ask, statistics
        self._named_leaders = ("", *params.named_workers)[:: params.group_size][1:]
        self._times: dict[tuple[str, str], tuple[StageTimes, int]] = {}  # and the layers timed
        self._watches: dict[tuple[str, str], LinkWatch] = {}  # each timed link's speed
        self._announced: dict[int, tuple[str, str]] = {}  # this epoch's choices, as last logged
        self._supplied: set[int] = set()  # the links of this epoch whose ends have statistics
        self._warned: set[str] = set()  # of these stateful codecs
        self._fit_due = math.inf  # when `auto` may begin the fit that it has put off
        self._fit: Iterator[int] | None = None
        self._gives_up = False  # what that fit is told at its next step

    def resolve(self, plan: Plan, comm: CommParams | None = None) -> Links:
        """The codecs that the head proposes. A rank that follows a leader has no link for one."""
        comm, ring = comm or self.comm, [plan.members[rank] for rank in plan.leaders]
        listed = link_entries(comm.datatype, (ring[0], *self._named_leaders), ring)
        entries = dict(zip(ring, listed, strict=True))
        return tuple(link_codec(entries.get(member, EXACT), comm) for member in plan.members)

    def start(self, plan: Plan, accepted: Links, may_wait: bool) -> Links:
        """The codecs of a ring that has just loaded, whose ranks use those that they accepted."""
        self._announced.clear()
        self._supplied.clear()
        return self._apply(plan, accepted, accepted, may_wait)

    @property
    def is_fitting(self) -> bool:
        """Whether `go_on_fitting` must be called before the ranks get another batch."""
        return self._fit is not None

    def go_on_fitting(self, plan: Plan, present: Links, gives_up: bool) -> Links:
        """Take one step, or else have the ranks drop the fit. After the last, choose again."""
        assert self._fit
        self._gives_up = gives_up
        if next(self._fit, None):
            return present
        self._fit, self._fit_due = None, time.monotonic() + auto.LOOK_EVERY_S
        return present if gives_up else self._apply(plan, present, present, may_wait=False)

    def end(self) -> None:
        """The epoch is over, and the ranks have forgotten its sequences."""
        self._fit, self._fit_due = None, math.inf

    def switch(self, plan: Plan, present: Links, comm: CommParams) -> Links:
        """The codecs for new options. Nothing changes unless every rank can do its part."""
        if self._fit:
            self.go_on_fitting(plan, present, gives_up=True)
        links = self._apply(plan, present, self.resolve(plan, comm), True) if present else ()
        self.comm, self.switched = comm, True
        for rank, link in enumerate(present):
            if link.own:
                dropped = f"--comm-datatype {link.datatype}"
                log.warning("rank %d drops its own %s for this run", rank, dropped)
        return links

    def look_again(self, plan: Plan, present: Links) -> Links:
        """Time one automatic link, if one is due, and choose again if its speed has changed.

        The ring must be idle. If a fit is due, this begins that instead.
        """
        if self._fit_due <= time.monotonic():
            self._fit = self._statistics.fit(plan, lambda: self._gives_up)
            return present
        for rank, to in pairwise([*plan.leaders, 0]):
            watch = self._watches.get((plan.members[rank], plan.members[to]))
            if present[rank].is_auto and watch and watch.due <= time.monotonic():
                times = self._ask(rank, Tag.RETIME, LinkTimes(*watch.speed))
                if watch.has_changed(LinkSpeed(times.bytes_per_s, times.delay_s), time.monotonic()):
                    return self._apply(plan, present, present, may_wait=False)
                break
        return present

    def _apply(self, plan: Plan, present: Links, wanted: Links, may_wait: bool) -> Links:
        leaders, exchange = plan.leaders, wanted[0].exchange
        checks = [
            (rank, Check(sends=wanted[rank].datatype, receives=wanted[leaders[stage - 1]].datatype))
            for stage, rank in enumerate(leaders)
        ]
        if exchange != EXACT:
            members = [rank for rank, one in enumerate(plan.assignments) if one.share]
            checks += [(rank, Check(exchange, exchange)) for rank in members]
            if not members:
                log.warning("exchange=%s changes nothing, since this ring has no group", exchange)
        for rank, check in checks:
            if problem := self._ask(rank, Tag.CHECK, check).problem:
                raise RingFailure(problem, Fault.WORK, plan.members[rank])
        self._send_files(plan, [exchange, *(link.datatype for link in wanted)])
        self._warn_of_state(wanted)
        self._fit_due = math.inf
        if any(link.is_auto for link in wanted):
            wanted = self._with_choices(plan, wanted, may_wait)
        self._supply_statistics(plan, wanted)
        for rank, (old, new) in enumerate(zip(present, wanted, strict=True)):
            if new != old:
                self._ask(rank, Tag.SWITCH, new)
        return wanted

    def _send_files(self, plan: Plan, datatypes: Sequence[str]) -> None:
        """Every worker gets each calibration file. One that has it says so at the first piece."""
        try:
            files = {name: calibration.content(name) for name in calibration.references(datatypes)}
        except InputError as error:
            raise RingFailure(f"on the head, {error}", Fault.WORK, bad_input=True) from None
        for rank in range(1, len(plan.members)):
            for name, data in files.items():
                for offset in range(0, len(data), calibration.PIECE_BYTES):
                    piece = data[offset : offset + calibration.PIECE_BYTES]
                    question = Calibration(name, len(data), offset, piece)
                    if self._ask(rank, Tag.CALIBRATION, question).size == len(data):
                        break

    def _supply_statistics(self, plan: Plan, links: Links) -> None:
        """Give both ends of each shaped link the same bytes, for each lap."""
        if not (needed := self._unsupplied(plan, links)):
            return
        if not (found := self._statistics.stored(plan)):
            for _ in self._statistics.fit(plan, lambda: False):
                pass
            found = self._statistics.stored(plan)
        for rank, to, cut in needed:
            data = found[cut]
            for start in range(0, len(data), _PIECE_BYTES):
                piece = StatisticsPiece(cut, len(data), data[start : start + _PIECE_BYTES])
                self._ask(rank, Tag.STATISTICS, piece)
                self._ask(to, Tag.STATISTICS, piece)
        self._supplied.update(rank for rank, _, _ in needed)

    def _unsupplied(self, plan: Plan, links: Links) -> list[tuple[int, int, int]]:
        """The sender, the receiver and the cut, wherever `shaped` still lacks statistics."""
        return [
            (rank, to, window.stop)
            for rank, to in pairwise([*plan.leaders, 0])
            if is_shaped(links[rank].prefill) or is_shaped(links[rank].decode)
            if rank not in self._supplied
            for window in plan.assignments[rank].windows
        ]

    def _warn_of_state(self, links: Links) -> None:
        names = {link.datatype.partition(":")[0] for link in links if link.stateful}
        for name in sorted(names - self._warned):
            log.warning(
                "the codec %s keeps state, so results are no longer exact: they may change with "
                "the chunk size, the batch and the cache",
                name,
            )
        self._warned |= names

    def _with_choices(self, plan: Plan, links: Links, may_wait: bool) -> Links:
        def chosen(ladder: Sequence[str]) -> Links:
            choices = dict(zip(plan.leaders, self._choose(plan, ladder), strict=True))
            return tuple(
                replace(link, **choices[rank]._asdict()) if link.is_auto else link
                for rank, link in enumerate(links)
            )

        check = Check(LADDER[-1], LADDER[-1])
        lacks_c = any(self._ask(rank, Tag.CHECK, check).problem for rank in plan.leaders)
        links = chosen(UNFITTED_LADDER if lacks_c else LADDER)
        lacking = [rank for rank, _, _ in self._unsupplied(plan, links)]
        can_wait = may_wait or not all(links[rank].is_auto for rank in lacking)  # as it must then
        if lacking and not can_wait and not self._statistics.stored(plan):
            log.info("auto: the rot types stand in until the ring has been idle to fit shaped")
            links, self._fit_due = chosen(UNFITTED_LADDER), 0
        for rank, to in pairwise([*plan.leaders, 0]):
            link = links[rank]
            if link.is_auto and self._announced.get(rank) != (link.prefill, link.decode):
                self._announced[rank] = link.prefill, link.decode
                choice = f"{link.prefill} for prefill and {link.decode} for decode ({link.reason})"
                log.info("auto: link %d -> %d sends %s", rank, to, choice)
        return links

    def _choose(self, plan: Plan, ladder: Sequence[str]) -> list[Choice]:
        """A choice for each link. Times are kept, so it changes only with a link's speed."""
        # Every link is timed, since a step has all their delays in it, and one rank at a time,
        # since ranks may share a machine's memory or a network's air.
        ranks, links = [], []
        for rank, to in pairwise([*plan.leaders, 0]):
            pair, layers = (
                (plan.members[rank], plan.members[to]),
                len(plan.assignments[rank].layers),
            )
            if pair not in self._times:
                self._times[pair] = self._ask(rank, Tag.TIME, Body()), layers
            times, timed_layers = self._times[pair]
            speed = LinkSpeed(times.bytes_per_s, times.delay_s)
            watch = self._watches.setdefault(pair, LinkWatch(speed, time.monotonic()))
            scale = layers / timed_layers
            ranks.append(Compute(times.prefill_s * scale, times.decode_s * scale))
            links.append(watch.speed)
        sizes = {name: row_bytes(name, self._hidden, CommParams()) for name in ladder}
        return choose(ranks, links, sizes)
