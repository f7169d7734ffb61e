"""From --comm-datatype to a LinkCodec for each link of a ring, with `auto`'s choices made."""

import logging
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from msgspec.structs import replace

from pipeline.cluster.failures import Fault, RingFailure
from pipeline.cluster.protocol import Calibration, Check, LinkCodec, StageTimes, Tag
from pipeline.comm.codecs import calibration
from pipeline.comm.codecs.auto import (
    LADDER,
    Choice,
    Compute,
    choose,
)
from pipeline.comm.codecs.datatypes import AUTO, EXACT, for_exchange, for_links, per_link, resolve
from pipeline.comm.codecs.payloads import CODECS
from pipeline.comm.probe import LinkSpeed
from pipeline.comm.schema import Body
from pipeline.errors import InputError
from pipeline.params import CommParams, ContextParams
from pipeline.placement import Plan

log = logging.getLogger(__name__)

Links = tuple[LinkCodec, ...]  # link i leaves rank i
Ask = Callable[[int, Tag, Body], Any]  # calls a rank, and waits for its answer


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
        resolve(datatype)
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

    def __init__(self, params: ContextParams, hidden: int, ask: Ask) -> None:
        self.comm = params.comm  # the head's options, as they were last set
        self.switched = False  # they were set after the start, and so override the workers' own
        self._hidden, self._ask = hidden, ask
        self._named_leaders = ("", *params.named_workers)[:: params.group_size][1:]
        self._times: dict[tuple[str, str], tuple[StageTimes, int]] = {}  # and the layers timed
        self._announced: set[int] = set()  # the automatic links of this epoch that were logged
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
            if link.is_auto and rank not in self._announced:
                self._announced.add(rank)
                name = f"{rank} -> {to}"
                log.info("auto: link %s sends %s for prefill and %s for decode (%s)", name, *choice)
        return tuple(chosen)

    def _choose(self, plan: Plan) -> list[Choice]:
        """A choice for each link. Times are kept, so every call for one plan gives the same."""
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
            scale = layers / timed_layers
            ranks.append(Compute(times.prefill_s * scale, times.decode_s * scale))
            links.append(LinkSpeed(times.bytes_per_s, times.delay_s))
        row = np.random.default_rng(0).standard_normal((1, self._hidden), np.float32)
        sizes = {name: len(CODECS[name].encode(row, CommParams())) for name in LADDER}
        return choose(ranks, links, sizes)
