"""From --comm-datatype to a LinkCodec for each link of a ring, with `auto`'s choices made."""

import logging
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import pairwise
from typing import Any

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
from pipeline.comm.codecs import calibration, shaped
from pipeline.comm.codecs.auto import (
    LADDER,
    LADDER_WITHOUT_C,
    Choice,
    Compute,
    LinkWatch,
    choose,
)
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
FindStatistics = Callable[[Plan, Collection[int]], Mapping[int, bytes]]  # of these cuts, by cut

_PIECE_BYTES = 64 << 10  # of statistics, so that on a slow link no ping waits long behind one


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
    """

    def __init__(
        self, params: ContextParams, hidden: int, ask: Ask, statistics: FindStatistics
    ) -> None:
        self.comm = params.comm  # the head's options, as they were last set
        self.switched = False  # they were set after the start, and so override the workers' own
        self._hidden, self._ask, self._statistics = hidden, ask, statistics
        self._named_leaders = ("", *params.named_workers)[:: params.group_size][1:]
        self._times: dict[tuple[str, str], tuple[StageTimes, int]] = {}  # and the layers timed
        self._watches: dict[tuple[str, str], LinkWatch] = {}  # each timed link's speed
        self._announced: dict[int, tuple[str, str]] = {}  # this epoch's choices, as last logged
        self._supplied: set[int] = set()  # the links of this epoch whose ends have statistics
        self._warned: set[str] = set()  # of these stateful codecs

    def resolve(self, plan: Plan, comm: CommParams | None = None) -> Links:
        """The codecs that the head proposes. A rank that follows a leader has no link for one."""
        comm, ring = comm or self.comm, [plan.members[rank] for rank in plan.leaders]
        listed = link_entries(comm.datatype, (ring[0], *self._named_leaders), ring)
        entries = dict(zip(ring, listed, strict=True))
        return tuple(link_codec(entries.get(member, EXACT), comm) for member in plan.members)

    def start(self, plan: Plan, accepted: Links) -> Links:
        """The codecs of a ring that has just loaded, whose ranks use those that they accepted."""
        self._announced.clear()
        self._supplied.clear()
        return self._apply(plan, accepted, accepted)

    def switch(self, plan: Plan, present: Links, comm: CommParams) -> Links:
        """The codecs for new options. Nothing changes unless every rank can do its part."""
        links = self._apply(plan, present, self.resolve(plan, comm)) if present else ()
        self.comm, self.switched = comm, True
        for rank, link in enumerate(present):
            if link.own:
                dropped = f"--comm-datatype {link.datatype}"
                log.warning("rank %d drops its own %s for this run", rank, dropped)
        return links

    def look_again(self, plan: Plan, present: Links) -> Links:
        """Time one automatic link, if one is due, and choose again if its speed has changed.

        The ring must be idle.
        """
        for rank, to in pairwise([*plan.leaders, 0]):
            watch = self._watches.get((plan.members[rank], plan.members[to]))
            if present[rank].is_auto and watch and watch.due <= time.monotonic():
                times = self._ask(rank, Tag.RETIME, LinkTimes(*watch.speed))
                if watch.has_changed(LinkSpeed(times.bytes_per_s, times.delay_s), time.monotonic()):
                    return self._apply(plan, present, present)
                break
        return present

    def _apply(self, plan: Plan, present: Links, wanted: Links) -> Links:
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
        if any(link.is_auto for link in wanted):
            wanted = self._with_choices(wanted, leaders, self._choose(plan))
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
        needed = [
            (rank, to, window.stop)
            for rank, to in pairwise([*plan.leaders, 0])
            if is_shaped(links[rank].prefill) or is_shaped(links[rank].decode)
            if rank not in self._supplied
            for window in plan.assignments[rank].windows
        ]
        found = self._statistics(plan, [cut for _, _, cut in needed]) if needed else {}
        for rank, to, cut in needed:
            data = found[cut]
            for start in range(0, len(data), _PIECE_BYTES):
                piece = StatisticsPiece(cut, len(data), data[start : start + _PIECE_BYTES])
                self._ask(rank, Tag.STATISTICS, piece)
                self._ask(to, Tag.STATISTICS, piece)
        self._supplied.update(rank for rank, _, _ in needed)

    def _warn_of_state(self, links: Links) -> None:
        names = {link.datatype.partition(":")[0] for link in links if link.stateful}
        for name in sorted(names - self._warned):
            log.warning(
                "the codec %s keeps state, so results are no longer exact: they may change with "
                "the chunk size, the batch and the cache",
                name,
            )
        self._warned |= names

    def _with_choices(
        self, links: Links, leaders: Sequence[int], choices: Sequence[Choice]
    ) -> Links:
        chosen = list(links)
        for (rank, to), choice in zip(pairwise([*leaders, 0]), choices, strict=True):
            link = links[rank]
            if link.is_auto:
                chosen[rank] = replace(link, **choice._asdict())
            if link.is_auto and self._announced.get(rank) != choice[:2]:
                self._announced[rank] = choice[:2]
                name = f"{rank} -> {to}"
                log.info("auto: link %s sends %s for prefill and %s for decode (%s)", name, *choice)
        return tuple(chosen)

    def _choose(self, plan: Plan) -> list[Choice]:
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
        check = Check(LADDER[-1], LADDER[-1])
        lacking = any(self._ask(rank, Tag.CHECK, check).problem for rank in plan.leaders)
        ladder = LADDER_WITHOUT_C if lacking else LADDER
        sizes = {name: row_bytes(name, self._hidden, CommParams()) for name in ladder}
        return choose(ranks, links, sizes)
