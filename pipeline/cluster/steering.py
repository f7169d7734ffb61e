"""How the head sets what each link carries on a running ring: auto's choices, and a switch."""

import logging
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..comm.codecs import CODECS
from ..comm.probe import LinkSpeed
from ..comm.wire import field
from ..datatypes import AUTO, per_link, resolve
from ..errors import RingError, WireError
from ..params import CommParams
from .auto import LADDER, Choice, Compute, choose
from .protocol import Tag, text_field

log = logging.getLogger(__name__)

Ask = Callable[[int, Tag, dict[str, Any]], dict[str, Any]]  # a rank's answer; it blocks


class Sending(NamedTuple):
    """What one rank sends."""

    entry: str  # with every option
    stateful: bool
    own: bool = False  # from its own flag, rather than the head's

    @classmethod
    def of(cls, entry: str, own: bool = False) -> "Sending":
        datatype = resolve(entry)
        return cls(datatype.text, datatype.stateful, own)


class Steering:
    def __init__(self, ask: Ask, ranks: int, hidden: int) -> None:
        self._ask, self._ranks, self._hidden = ask, ranks, hidden
        self.has_auto = False
        self._lock = threading.Lock()
        self._links: list[Sending] = []
        self._warned: set[str] = set()
        self._best: list[Choice] = []  # chosen once, so that a sweep's windows all agree
        self._announced: set[int] = set()

    def start(self, links: list[Sending]) -> None:
        """Every rank is loaded, and already uses the type that it agreed to, unless it is auto."""
        self._check(links)
        self._links = links
        self._warn_of_state()
        for rank, choice in self._choose().items():
            self._ask(rank, Tag.SWITCH, {"options": {}, **choice._asdict()})

    def switch(self, comm: CommParams) -> None:
        """Nothing changes unless every rank can do its part."""
        links = list(map(Sending.of, per_link(comm.datatype, self._ranks)))
        with self._lock:
            self._check(links)
            for rank, link in enumerate(self._links):
                if link.own:
                    log.warning(
                        "rank %d drops its own --comm-datatype %s for this run", rank, link.entry
                    )
            self._links = links
            self._warn_of_state()
            choices = self._choose()
            for rank, (entry, *_) in enumerate(links):
                choice = choices.get(rank, Choice(entry, entry, ""))
                options = replace(comm, datatype=entry).as_options()
                self._ask(rank, Tag.SWITCH, {"options": options, **choice._asdict()})

    def _check(self, links: list[Sending]) -> None:
        """Each rank finds its two codecs, and readies them."""
        for rank, link in enumerate(links):
            question = {"sends": link.entry, "receives": links[rank - 1].entry}
            if problem := text_field(self._ask(rank, Tag.CHECK, question), "problem"):
                raise RingError(problem)

    def _warn_of_state(self) -> None:
        names = {link.entry.partition(":")[0] for link in self._links if link.stateful}
        for name in sorted(names - self._warned):
            log.warning(
                "the codec %s keeps state, so results are no longer exact: they may change with "
                "the chunk size, the batch and the cache",
                name,
            )
        self._warned |= names

    def _choose(self) -> dict[int, Choice]:
        automatic = [rank for rank, link in enumerate(self._links) if link.entry == AUTO]
        self.has_auto = bool(automatic)
        for rank in sorted(set(automatic) - self._announced):
            self._best = self._best or self._measure()
            link, choice = f"{rank} -> {(rank + 1) % self._ranks}", self._best[rank]
            log.info("auto: link %s sends %s for prefill and %s for decode (%s)", link, *choice)
            self._announced.add(rank)
        return {rank: self._best[rank] for rank in automatic}

    def _measure(self) -> list[Choice]:
        # Every link, since a step has all their delays in it, and one rank at a time, since they
        # may share a machine's memory or a network's air.
        answers = [self._ask(rank, Tag.TIME, {}) for rank in range(self._ranks)]
        ranks = [Compute(*_figures(answer, Compute._fields)) for answer in answers]
        links = [LinkSpeed(*_figures(answer, LinkSpeed._fields)) for answer in answers]
        row = np.random.default_rng(0).standard_normal((1, self._hidden), np.float32)
        sizes = {name: len(CODECS[name].encode(row, CommParams())) for name in LADDER}
        return choose(ranks, links, sizes)


def _figures(answer: dict[str, Any], names: tuple[str, ...]) -> list[float]:
    figures = [field(answer, name, float) for name in names]
    if not all(0 < figure < 1e15 for figure in figures):
        raise WireError(f"a rank timed itself at {figures}")
    return figures
