"""How much state each rank may hold: from the plan, unless --state-memory is less."""

import logging
from bisect import bisect_left
from collections.abc import Sequence

from pipeline.cluster.plan.costs import attention_spec, scan_state_bytes
from pipeline.engine.prompts import PromptTooLongError
from pipeline.engine.request import MAX_DRAFT_TOKENS
from pipeline.errors import InputError
from pipeline.kernels.interface.attention import PAGE_TOKENS
from pipeline.model.config import ModelConfig
from pipeline.model.config.recurrent import RecurrentConfig
from pipeline.options import shown_size
from pipeline.params import ContextParams
from pipeline.placement import Plan

from .budget import Budget, Reservation, UnitBytes, forked

log = logging.getLogger(__name__)

_NO_LIMIT = 1 << 62
_USUAL_PROMPT = 2048  # tokens that are cached by default for each of --parallel


def _unit_bytes(
    config: ModelConfig, cache_type: str, layers: Sequence[int], windows: Sequence[int]
) -> UnitBytes:
    pages, state, row = dict.fromkeys(windows, 0), 0, 0
    for mixer in (config.blocks[layer].mixer for layer in layers):
        if isinstance(mixer, RecurrentConfig):
            state += scan_state_bytes(mixer)
            row += 4 * config.hidden
        else:
            spec = attention_spec(mixer, cache_type)
            pages[spec.window] += PAGE_TOKENS * spec.position_bytes
    return UnitBytes(tuple(pages.values()), state, row)


def budget_for(params: ContextParams, config: ModelConfig, plan: Plan) -> Budget:
    windows = sorted({0, *(getattr(block.mixer, "window", 0) for block in config.blocks)})
    unit_bytes = [
        _unit_bytes(config, params.cache_type, one.layers, windows) for one in plan.assignments
    ]
    budget = Budget(windows, unit_bytes, params.chunk_size or plan.chunk_tokens)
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
        log.warning(
            "%s is more than the %s that rank %d has room for, so that holds there",
            flag,
            shown_size(least),
            rooms.index(least),
        )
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
        f"a sequence of {tokens} tokens needs {shown_size(needs[rank])} for its state on rank "
        f"{rank}, which may hold {shown_size(budget.lone_limits[rank])}. Shorten it, raise "
        "--state-memory or --max-memory, or plan for it with -c."
    )


def _reservation(budget: Budget, tokens: int, commits_late: bool) -> Reservation:
    return budget.running(forked([], 0, tokens + MAX_DRAFT_TOKENS), commits_late)
