"""An upper bound on the state that each rank holds, worked out on the head.

All ranks hold the same sequences. So the head counts pages, recurrent states and rows once, and
multiplies them by each rank's sizes.
"""

import logging
import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import mul
from typing import NamedTuple

from pipeline.engine.prompts import PromptTooLongError
from pipeline.engine.request import MAX_DRAFT_TOKENS
from pipeline.errors import InputError
from pipeline.kernels.interface import PAGE_TOKENS
from pipeline.model.config import ModelConfig
from pipeline.model.slices import own_config
from pipeline.model.state.layer import MAX_SNAPSHOTS, SNAPSHOT_EVERY, pages_for
from pipeline.options import shown_size
from pipeline.params import ContextParams
from pipeline.placement import CHUNK_TOKENS, Plan

log = logging.getLogger(__name__)

# A conversation commits late, so that its next turn can go back a little.
REWIND_MARGIN = 32  # tokens at the end of a prompt or reply that a chat template may write anew
MAX_UNCOMMITTED = 256  # positions, beyond the first window
MAX_STATES = 1 + MAX_SNAPSHOTS  # in a recurrent layer, for a sequence with uncommitted positions

_NO_LIMIT = 1 << 62
_USUAL_PROMPT = 2048  # tokens that are cached by default for each of --parallel


class UnitBytes(NamedTuple):
    """The size of each unit of state, summed over one rank's layers."""

    pages: tuple[int, ...]  # for each of the budget's windows
    state: int  # of the recurrent layers
    row: int  # of the recurrent layers' input, which is kept for a replay


@dataclass(eq=False)
class Reservation:
    """The most memory that one sequence takes."""

    pages: list[object]  # one for each page of positions; sequences that share it have the same
    # Sliding-window layers hold `pages` from a window before this. If None, `own` counts theirs.
    committed: int | None
    own: tuple[int, ...]  # what it shares with none: pages for each window, states, and rows


def forked(pages: list[object], length: int, positions: int) -> list[object]:
    """The pages of a fork at `length` that may grow to `positions`. A part page is copied."""
    shared = pages[: length // PAGE_TOKENS]
    return shared + [object() for _ in range(pages_for(positions) - len(shared))]


class Budget:
    """Each rank's limits, and the reservations that count against them.

    `windows` are the sizes of the model's sliding windows, after a 0 for full attention.
    """

    def __init__(
        self,
        windows: Sequence[int] = (0,),
        unit_bytes: Sequence[UnitBytes] = (),
        chunk: int | None = None,
    ) -> None:
        self.windows = tuple(windows)
        self._unit_bytes = [(*one.pages, one.state, one.row) for one in unit_bytes]
        self._chunk = chunk or CHUNK_TOKENS
        self.limits: Sequence[float] = [math.inf] * len(unit_bytes)  # on all state, by rank
        self.shared_limits: Sequence[float] = self.limits  # on the prefixes that nothing pins
        # On a sequence with nothing beside it. The plan has room for the usual one of its length,
        # so that is not refused for a worst case.
        self.lone_limits: Sequence[float] = self.limits

    def bytes(self, counts: Sequence[int]) -> list[int]:
        """The size on each rank of so many pages for each window, states and rows."""
        return [sum(map(mul, unit_bytes, counts)) for unit_bytes in self._unit_bytes]

    def alone(self, reservation: Reservation) -> list[int]:
        return self.bytes(Usage(self, [reservation]).counts)

    def allows(self, reservation: Reservation) -> bool:
        """Whether the reservation fits when the ranks hold nothing else."""
        return Usage(self, [reservation]).is_within(self.lone_limits)

    def running(self, pages: list[object], commits_late: bool) -> Reservation:
        """For a request, which writes to its sequence."""
        uncommitted = self._chunk + MAX_DRAFT_TOKENS + (MAX_UNCOMMITTED if commits_late else 0)
        windows = [min(len(pages), pages_for(size + uncommitted) + 1) for size in self.windows[1:]]
        rows = self.rows(len(pages) * PAGE_TOKENS, commits_late)
        return Reservation(pages, None, (0, *windows, MAX_STATES, rows))

    def prefix(self, pages: list[object], committed: int, states: int, rows: int) -> Reservation:
        """For a cached prefix, which is never written to."""
        no_pages = [0] * len(self.windows)
        return Reservation(pages, committed, (*no_pages, states, rows))

    def rows(self, length: int, commits_late: bool) -> int:
        """The most rows that a recurrent layer keeps for a sequence that is not committed whole."""
        lag = self._chunk + MAX_UNCOMMITTED + 3 * REWIND_MARGIN if commits_late else 0
        return min(SNAPSHOT_EVERY + 2 * MAX_DRAFT_TOKENS + lag, length)


class Usage:
    """The total of some reservations. A page or a reservation that is shared counts once."""

    def __init__(self, budget: Budget, reservations: Iterable[Reservation] = ()) -> None:
        self._budget = budget
        self._references: Counter[Reservation] = Counter()
        self._page_references: list[Counter[object]] = [Counter() for _ in budget.windows]
        self._own = [0] * (len(budget.windows) + 2)
        for reservation in reservations:
            self.add(reservation)

    def __len__(self) -> int:
        return len(self._references)

    @property
    def counts(self) -> list[int]:
        shared = [*map(len, self._page_references), 0, 0]
        return [a + b for a, b in zip(shared, self._own, strict=True)]

    def is_within(self, limits: Sequence[float]) -> bool:
        pairs = zip(self._budget.bytes(self.counts), limits, strict=True)
        return all(size <= limit for size, limit in pairs)

    def has_room_for(self, reservation: Reservation, limits: Sequence[float]) -> bool:
        self.add(reservation)
        fits = self.is_within(limits)
        self.remove(reservation)
        return fits

    def add(self, reservation: Reservation) -> None:
        self._references[reservation] += 1
        if self._references[reservation] == 1:
            self._own = [a + b for a, b in zip(self._own, reservation.own, strict=True)]
            for references, pages in self._pages(reservation):
                references.update(pages)

    def remove(self, reservation: Reservation) -> None:
        self._references[reservation] -= 1
        if not self._references[reservation]:
            del self._references[reservation]
            self._own = [a - b for a, b in zip(self._own, reservation.own, strict=True)]
            for references, pages in self._pages(reservation):
                for page in pages:
                    if left := references.pop(page) - 1:
                        references[page] = left

    def _pages(self, reservation: Reservation) -> Iterator[tuple[Counter[object], list[object]]]:
        """For each window: its counter, and the reservation's pages that its layers hold."""
        for size, references in zip(self._budget.windows, self._page_references, strict=True):
            if not size:
                yield references, reservation.pages
            elif reservation.committed is not None:
                first = max(reservation.committed + 1 - size, 0) // PAGE_TOKENS
                yield references, reservation.pages[first:]


def _unit_bytes(
    config: ModelConfig, cache_type: str, layers: Sequence[int], windows: Sequence[int]
) -> UnitBytes:
    pages, state, row = dict.fromkeys(windows, 0), 0, 0
    for cost in (config.blocks[layer].mixer.cost(cache_type) for layer in layers):
        pages[cost.window] += PAGE_TOKENS * cost.position_bytes
        pages[0] += PAGE_TOKENS * cost.lasting_bytes
        state += cost.state_bytes
        row += 4 * config.hidden * (1 + cost.more_rows) if cost.state_bytes else 0
    return UnitBytes(tuple(pages.values()), state, row)


def budget_for(
    params: ContextParams, config: ModelConfig, plan: Plan, whole_rows: int = 0
) -> Budget:
    """How much state each rank may hold: from the plan, unless --state-memory is less.

    `whole_rows` is the largest image that no chunk may cut.
    """
    windows = sorted({0, *(block.mixer.cost(params.cache_type).window for block in config.blocks)})
    unit_bytes = [
        _unit_bytes(own_config(config, one.share), params.cache_type, one.layers, windows)
        for one in plan.assignments
    ]
    budget = Budget(windows, unit_bytes, max(params.chunk_size or plan.chunk_tokens, whole_rows))
    rooms = plan.rooms or [(0, _NO_LIMIT)] * len(unit_bytes)
    planned = budget.alone(_reservation(budget, plan.context, commits_late=True))
    usual = budget.alone(_reservation(budget, min(plan.context, _USUAL_PROMPT), commits_late=False))
    limits = [cache + spare for cache, spare in rooms]
    lone = [max(pair) for pair in zip(limits, planned, strict=True)]
    shared = [
        min(longest + params.parallel * one, cache + spare // 2)
        for (cache, spare), longest, one in zip(rooms, planned, usual, strict=True)
    ]
    if isinstance(params.prefix_cache, int):
        shared = _capped("--prefix-cache", params.prefix_cache, limits)
    if params.state_memory:
        limits = _capped("--state-memory", params.state_memory, limits)
        lone = [min(limit, params.state_memory) for limit in lone]
    budget.limits, budget.lone_limits, budget.shared_limits = limits, lone, shared
    return budget


def _capped(flag: str, size: int, rooms: list[int]) -> list[int]:
    if size > (least := min(rooms)):
        message = "%s is more than the %s that rank %d has room for, so that holds there"
        log.warning(message, flag, shown_size(least), rooms.index(least))
    return [min(room, size) for room in rooms]


def longest_sequence(budget: Budget, context: int, commits_late: bool) -> int:
    """The most tokens that a request can come to, up to `context`, with nothing beside it."""

    def is_too_long(tokens: int) -> bool:
        return not budget.allows(_reservation(budget, tokens, commits_late))

    if not is_too_long(context):
        return context
    steps = range(PAGE_TOKENS, context, PAGE_TOKENS)
    return PAGE_TOKENS * bisect_left(steps, True, key=is_too_long)


def too_long(tokens: int, budget: Budget, commits_late: bool) -> InputError:
    return too_large(tokens, budget, _reservation(budget, tokens + 1, commits_late))


def too_large(tokens: int, budget: Budget, reservation: Reservation) -> InputError:
    needs = budget.alone(reservation)
    rank = max(range(len(needs)), key=lambda rank: needs[rank] - budget.lone_limits[rank])
    return PromptTooLongError(
        "the prompt is too long: "
        f"a sequence of {tokens} tokens needs {shown_size(needs[rank])} for its state on rank "
        f"{rank}, which may hold {shown_size(budget.lone_limits[rank])}. Shorten it, raise "
        "--state-memory or --max-memory, or plan for it with -c."
    )


def _reservation(budget: Budget, tokens: int, commits_late: bool) -> Reservation:
    return budget.running(forked([], 0, tokens + MAX_DRAFT_TOKENS), commits_late)
