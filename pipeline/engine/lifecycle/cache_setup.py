"""What the model and the ring at hand mean for the KV cache: what fits, and what may be reused."""

from collections.abc import Collection

from pipeline.comm.codecs.datatypes import AUTO, EXACT, for_exchange, for_links, is_sparse
from pipeline.engine.kv_cache.budget import Budget, budget_for, longest_sequence, too_long
from pipeline.engine.kv_cache.manager import CacheConfig, CacheManager, Provenance
from pipeline.engine.request import Request
from pipeline.model.config import ModelConfig
from pipeline.params import ContextParams
from pipeline.placement import Plan

from .builder import RingBuilder


def cache_config(
    params: ContextParams, config: ModelConfig, turn_ends: Collection[int]
) -> CacheConfig:
    mixers = [block.mixer for block in config.blocks]
    ropes = [getattr(mixer, "rope", None) for mixer in mixers]
    varying = next((rope for rope in ropes if rope and rope.depends_on_length), None)
    forgets_after = min(mixer.cost(params.cache_type).forgets_after for mixer in mixers)
    return CacheConfig(forgets_after, params.keeps_prefixes, turn_ends, varying)


class CacheSetup:
    """Gives the cache manager each ring's budget and codecs, and says how long a request may be."""

    def __init__(self, builder: RingBuilder, cache_manager: CacheManager, whole_rows: int) -> None:
        self._whole_rows = whole_rows
        self._builder, self._cache_manager = builder, cache_manager
        self._context = builder.params.context or builder.checkpoint.config.context
        # The budget, the longest plain request and the longest turn. Any thread reads them as one.
        self._limits = Budget(), self._context, self._context

    def on_ring_ready(self) -> None:
        """A ring begins to serve, or its codecs have been switched."""
        builder = self._builder
        assert builder.plan
        if not self._cache_manager.has_budget:
            budget = budget_for(
                builder.params, builder.checkpoint.config, builder.plan, self._whole_rows
            )
            self._cache_manager.set_budget(budget)
            plain = longest_sequence(budget, self._context, commits_late=False)
            self._limits = budget, plain, longest_sequence(budget, self._context, commits_late=True)
        self._cache_manager.set_provenance(_provenance(builder, builder.plan))

    def context_for(self, request: Request) -> int:
        """The most tokens that the request can come to. A prompt of that many is refused."""
        budget, plain, turn = self._limits
        longest = turn if request.pin else plain
        if len(request.tokens) >= longest:
            raise too_long(len(request.tokens), budget, commits_late=request.pin is not None)
        return longest


def _provenance(builder: RingBuilder, plan: Plan) -> Provenance:
    comm, assignments, peers = builder.codecs.comm, plan.assignments, builder.params.expert_peers

    def full(entry: str) -> str:
        return f"{entry} at {comm.sparse_percentage:g}%" if is_sparse(entry) else entry

    # What follows the last layer becomes logits, and never state.
    end = max(window.stop for one in assignments for window in one.windows)
    losses = sorted(
        (window.stop, full(link.prefill), full(link.decode))
        for one, link in zip(assignments, builder.links, strict=False)
        for window in one.windows
        if window.stop < end and {link.prefill, link.decode} != {EXACT}
    )
    datatype, exchange = for_links(comm.datatype), for_exchange(comm.datatype)
    is_coded = peers and len(assignments) == 1 and datatype not in (AUTO, EXACT)
    groups = tuple(
        f"{full(exchange)} within layers {one.layers[0]} to {one.layers[-1]} at shares of "
        + "/".join(map(str, one.share.weights))
        for one in assignments
        if one.share and not one.follows and exchange != EXACT
    )
    return Provenance(tuple(losses), full(datatype) if is_coded else None, groups)
