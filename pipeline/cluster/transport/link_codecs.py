"""How the head sets what each link carries on a running ring: auto's choices, and a switch."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from pipeline.cluster.failures import Fault, RingFailure
from pipeline.cluster.protocol import Tag, text_field
from pipeline.comm.codecs.auto import LADDER, Choice, Compute, choose
from pipeline.comm.codecs.builtin import CODECS
from pipeline.comm.codecs.datatypes import AUTO, EXACT, per_link, resolve
from pipeline.comm.probe import LinkSpeed
from pipeline.comm.wire import field
from pipeline.errors import WireError
from pipeline.params import CommParams
from pipeline.placement import Plan

log = logging.getLogger(__name__)

Ask = Callable[[int, Tag, dict[str, Any]], dict[str, Any]]  # a rank's answer; it blocks


class LinkCodec(NamedTuple):
    """What one rank sends."""

    entry: str  # with every option
    stateful: bool
    own: bool = False  # from its own flag, rather than the head's

    @classmethod
    def of(cls, entry: str, own: bool = False) -> "LinkCodec":
        datatype = resolve(entry)
        return cls(datatype.text, datatype.stateful, own)


def link_entries(datatype: str, named: Sequence[str], ring: Sequence[str]) -> list[str]:
    """What each rank of `ring` sends. A list of types is written for the ring `named`.

    In another, each rank keeps its own entry, but the last takes that of the hop back.
    """
    if "/" not in datatype:
        return per_link(datatype, len(ring))
    listed = per_link(datatype, len(named))
    own = dict(zip(named, listed, strict=True))
    return [*(own.get(address, EXACT) for address in ring[:-1]), listed[-1]]


class LinkCodecs:
    """Outlives the epochs, so that auto times only the ranks that have a new neighbour."""

    def __init__(self, ask: Ask, hidden: int) -> None:
        self._ask, self._hidden = ask, hidden
        self.has_auto = False
        self.links: list[LinkCodec] = []
        self._plan = Plan((), ())
        self._warned: set[str] = set()
        self._timed: dict[tuple[str, str], tuple[Compute, int, LinkSpeed]] = {}  # with its layers
        self._best: list[Choice] = []  # chosen once an epoch, so that a sweep's windows all agree
        self._announced: set[int] = set()

    def start(self, plan: Plan, links: list[LinkCodec]) -> None:
        """Every rank is loaded, and already uses the type that it agreed to, unless it is auto."""
        self._plan = plan
        self._check(links)
        self.links = links
        self._warn_of_state()
        for rank, choice in self._choose().items():
            self._ask(rank, Tag.SWITCH, {"options": {}, **choice._asdict()})

    @property
    def datatypes(self) -> list[tuple[str, str]]:
        """What each link now sends for prefill and for decode."""
        return [
            self._best[rank][:2] if link.entry == AUTO else (link.entry, link.entry)
            for rank, link in enumerate(self.links)
        ]

    def stop(self) -> None:
        self.has_auto, self.links, self._best, self._announced = False, [], [], set()

    def switch(self, comm: CommParams, entries: Sequence[str]) -> None:
        """Nothing changes unless every rank can do its part."""
        links = list(map(LinkCodec.of, entries))
        self._check(links)
        for rank, link in enumerate(self.links):
            if link.own:
                log.warning(
                    "rank %d drops its own --comm-datatype %s for this run", rank, link.entry
                )
        self.links = links
        self._warn_of_state()
        choices = self._choose()
        for rank, (entry, *_) in enumerate(links):
            choice = choices.get(rank, Choice(entry, entry, ""))
            options = replace(comm, datatype=entry).as_options()
            self._ask(rank, Tag.SWITCH, {"options": options, **choice._asdict()})

    def _check(self, links: list[LinkCodec]) -> None:
        """Each rank finds its two codecs, and readies them."""
        for rank, link in enumerate(links):
            question = {"sends": link.entry, "receives": links[rank - 1].entry}
            if problem := text_field(self._ask(rank, Tag.CHECK, question), "problem"):
                raise RingFailure(problem, Fault.WORK, self._plan.members[rank])

    def _warn_of_state(self) -> None:
        names = {link.entry.partition(":")[0] for link in self.links if link.stateful}
        for name in sorted(names - self._warned):
            log.warning(
                "the codec %s keeps state, so results are no longer exact: they may change with "
                "the chunk size, the batch and the cache",
                name,
            )
        self._warned |= names

    def _choose(self) -> dict[int, Choice]:
        automatic = [rank for rank, link in enumerate(self.links) if link.entry == AUTO]
        self.has_auto = bool(automatic)
        for rank in sorted(set(automatic) - self._announced):
            self._best = self._best or self._measure()
            link, choice = f"{rank} -> {(rank + 1) % len(self.links)}", self._best[rank]
            log.info("auto: link %s sends %s for prefill and %s for decode (%s)", link, *choice)
            self._announced.add(rank)
        return {rank: self._best[rank] for rank in automatic}

    def _measure(self) -> list[Choice]:
        # Every link, since a step has all their delays in it, and one rank at a time, since they
        # may share a machine's memory or a network's air.
        ring, ranks, links = self._plan.members, [], []
        for rank, pair in enumerate(pairwise([*ring, ring[0]])):
            layers = len(self._plan.assignments[rank].layers)
            if pair not in self._timed:
                answer = self._ask(rank, Tag.TIME, {})
                compute = Compute(*_figures(answer, Compute._fields))
                self._timed[pair] = compute, layers, LinkSpeed(*_figures(answer, LinkSpeed._fields))
            compute, timed_layers, link = self._timed[pair]
            ranks.append(Compute(*(seconds * layers / timed_layers for seconds in compute)))
            links.append(link)
        row = np.random.default_rng(0).standard_normal((1, self._hidden), np.float32)
        sizes = {name: len(CODECS[name].encode(row, CommParams())) for name in LADDER}
        return choose(ranks, links, sizes)


def _figures(answer: dict[str, Any], names: tuple[str, ...]) -> list[float]:
    figures = [field(answer, name, float) for name in names]
    if not all(0 < figure < 1e15 for figure in figures):
        raise WireError(f"a rank timed itself at {figures}")
    return figures
