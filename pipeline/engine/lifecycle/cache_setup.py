"""What the ring at hand means for kept state: how much fits, and what may be reused."""

from collections.abc import Collection

from pipeline.comm.codecs.datatypes import EXACT
from pipeline.engine.kv_cache.budget import Budget
from pipeline.engine.kv_cache.limits import budget_for, longest_sequence, too_long
from pipeline.engine.kv_cache.request_state import ReusePolicy
from pipeline.engine.request import Request
from pipeline.engine.request_queue import RequestQueue
from pipeline.engine.sessions.manager import SessionManager
from pipeline.engine.sessions.provenance import provenance_of
from pipeline.errors import PipelineError
from pipeline.model.config import ModelConfig
from pipeline.params import ContextParams

from .builder import RingBuilder


class CacheSetup:
    def __init__(
        self,
        params: ContextParams,
        config: ModelConfig,
        builder: RingBuilder,
        request_queue: RequestQueue,
        sessions: SessionManager,
    ) -> None:
        self._params, self._config, self._builder, self._sessions = (
            params,
            config,
            builder,
            sessions,
        )
        self._request_queue, self._cache_manager = (
            request_queue,
            request_queue.scheduler.cache_manager,
        )
        self._cache_manager.refuse = self._refuse
        ropes = (rope for block in config.blocks if (rope := getattr(block.mixer, "rope", None)))
        self._cache_manager.rope = next((one for one in ropes if one.depends_on_length), None)
        self._context = params.context or config.context
        # The longest request and conversation. Other threads read all three at once.
        self._room = Budget(), self._context, self._context

    def end_turns_with(self, tokens: Collection[int]) -> None:
        """Before the first request."""
        self._cache_manager.turn_ends = tokens

    def adopt(self) -> None:
        """A ring begins to serve, or its codecs have been switched."""
        params, cache_manager, plan = self._params, self._cache_manager, self._builder.plan
        assert plan
        if not cache_manager.is_settled:
            budget = budget_for(params, self._config, plan)
            cache_manager.settle(budget)
            request, conversation = (longest_sequence(budget, self._context, n) for n in (None, 0))
            self._room = budget, request, conversation
        origin = provenance_of(self._builder, bool(params.expert_peers))
        if origin != self._sessions.origin:
            cache_manager.outdate()
        self._sessions.origin, keeps = origin, params.keeps_prefixes
        cache_manager.policy = ReusePolicy(
            keeps, keeps and origin.replies_differ, keeps and origin.experts != EXACT
        )

    def context_for(self, request: Request) -> int:
        """The most tokens that it can come to. It is refused if its prompt has that many."""
        budget, alone, talking = self._room
        longest, snapshots = (talking, 0) if request.history else (alone, None)
        if len(request.tokens) >= longest:
            raise too_long(len(request.tokens), budget, snapshots)
        return longest

    def _refuse(self, request: Request, error: PipelineError) -> None:
        self._request_queue.advance(request, lambda task: task.outcome.set_exception(error))
