"""What the ring at hand means for kept state: how much fits, and what may be reused."""

from collections.abc import Collection

from ..datatypes import EXACT
from ..errors import PipelineError
from ..model.config import ModelConfig
from ..params import ContextParams
from .desk import Desk
from .forming import Former
from .request import Request
from .reuse.budget import Budget
from .reuse.limits import budget_for, longest_sequence, too_long
from .reuse.origin import origin_of
from .reuse.sessions import Sessions
from .reuse.tenant import Rules


class Upkeep:
    def __init__(
        self,
        params: ContextParams,
        config: ModelConfig,
        former: Former,
        desk: Desk,
        sessions: Sessions,
    ) -> None:
        self._params, self._config, self._former, self._sessions = params, config, former, sessions
        self._desk, self._tenancy = desk, desk.scheduler.tenancy
        self._tenancy.refuse = self._refuse
        ropes = (rope for block in config.blocks if (rope := getattr(block.mixer, "rope", None)))
        self._tenancy.rope = next((one for one in ropes if one.depends_on_length), None)
        self._context = params.context or config.context
        # The longest request and conversation. Other threads read all three at once.
        self._room = Budget(), self._context, self._context

    def end_turns_with(self, tokens: Collection[int]) -> None:
        """Before the first request."""
        self._tenancy.turn_ends = tokens

    def adopt(self) -> None:
        """A ring begins to serve, or its codecs have been switched."""
        params, tenancy, plan = self._params, self._tenancy, self._former.plan
        assert plan
        if not tenancy.is_settled:
            budget = budget_for(params, self._config, plan)
            tenancy.settle(budget)
            request, conversation = (longest_sequence(budget, self._context, n) for n in (None, 0))
            self._room = budget, request, conversation
        origin = origin_of(self._former, bool(params.expert_peers))
        if origin != self._sessions.origin:
            tenancy.outdate()
        self._sessions.origin, keeps = origin, params.keeps_prefixes
        tenancy.rules = Rules(
            keeps, keeps and origin.replies_differ, keeps and origin.experts != EXACT
        )

    def context_for(self, request: Request) -> int:
        """The most tokens that it can come to. It is refused if its prompt has that many."""
        budget, alone, talking = self._room
        longest, bookmarks = (talking, 0) if request.history else (alone, None)
        if len(request.tokens) >= longest:
            raise too_long(len(request.tokens), budget, bookmarks)
        return longest

    def _refuse(self, request: Request, error: PipelineError) -> None:
        self._desk.advance(request, lambda task: task.outcome.set_exception(error))
