"""The head's planner: it profiles as much as the plan hangs on, and remembers what it learnt."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise

from pipeline.kernels.choose import draft_fits_gpu
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.embedding_and_lm_head import output_in_layers
from pipeline.options import shown_size
from pipeline.params import ContextParams
from pipeline.placement import Assignment, Plan, place_layers

from .choose import Choice, choose
from .cluster_profile import ClusterProfile
from .costs import ModelCosts, model_costs
from .failures import DoesNotFit
from .inputs import goal_of, less_reserved, machines_of, value_bytes
from .load import GPU_SCRATCH
from .machines import Links, Machine
from .speeds import sample_for

_LINK_ROUNDS = 4  # of choosing a ring, and then timing those of its links that were guessed


class Planner:
    """Makes the head's plans, from the model's costs and the cluster's profile.

    It is for one thread at a time. `named` are the workers that a fixed split's shares belong to.
    """

    def __init__(
        self,
        params: ContextParams,
        checkpoint: Checkpoint,
        named: Sequence[str] = (),
        *,
        advises: bool = False,
        fresh: bool = False,
    ) -> None:
        self._params, self._checkpoint, self._named = params, checkpoint, tuple(named)
        self._advises, self._fresh = advises, fresh
        self._cluster_profile: ClusterProfile | None = None
        self._loaded: dict[str, frozenset[int]] = {}  # by the last plan
        self._stored: dict[str, frozenset[int]] = {}  # by any plan
        self.reserved = 0  # bytes of the head's memory, for a draft model and a server's requests
        self._reserved_on_gpu = 0
        self.least_context = 0  # tokens that a request has come to need
        self.machines: list[Machine] = []  # what the last plan was made from
        self.links = Links("")

    @cached_property
    def model(self) -> ModelCosts:
        return model_costs(self._checkpoint, self._params.quant, self._params.cache_type)

    def reserve(self, draft: int, other: int = 0) -> None:
        """Bytes of the head's. A draft model on its GPU keeps room on the CPU, to fall back to."""
        self.reserved = draft + other
        if draft and draft_fits_gpu(self._params, draft):
            self._reserved_on_gpu = draft + GPU_SCRATCH

    def plan(self, members: Sequence[str], check: Callable[[], None] = lambda: None) -> Plan:
        """Blocks. `members[0]` is the head. `check` runs meanwhile, and may raise to stop."""
        plan = self.choice(members, check).plan
        if not (
            self._cluster_profile and self._cluster_profile.timings.keys() >= set(plan.members)
        ):
            plan = plan._replace(prefill_rate=None, decode_rate=None)
        return plan

    def adopt(self, plan: Plan) -> None:
        """Take the ranks to hold this plan's layers, so that later plans move few of them."""
        parts = zip(plan.members, plan.assignments, strict=True)
        self._loaded = {member: frozenset(assignment.layers) for member, assignment in parts}
        for member, layers in self._loaded.items():
            self._stored[member] = self._stored.get(member, frozenset()) | layers

    def size_of(self, assignment: Assignment) -> int:
        """The bytes of memory that its weights take."""
        layers = [self.model.layers[layer] for layer in assignment.layers]
        dense, experts = sum(one.dense for one in layers), sum(one.experts for one in layers)
        weight_budget, expert_budget = assignment.weight_budget, assignment.expert_budget
        return min(dense, weight_budget or dense) + min(experts, expert_budget or experts)

    def forget(self, member: str) -> None:
        """Ask this member afresh at the next plan: it was lost, and may return as another."""
        self._loaded.pop(member, None)
        if self._cluster_profile:
            self._cluster_profile.forget(member)

    def choice(self, members: Sequence[str], check: Callable[[], None] = lambda: None) -> Choice:
        """A plan with its predictions, which are sound only if the planner `advises`."""
        params, layers = self._params, self._fixed_layers(members)
        self._cluster_profile = cluster_profile = self._cluster_profile or ClusterProfile(
            params, self._fresh
        )
        cluster_profile.describe(self._asked(members), check)
        has_options = any(
            cluster_profile.descriptions[one].gpu_is_optional for one in self._asked(members)
        )
        if layers and not (self._advises or has_options):
            # Speeds decide nothing here, unless laps are to be chosen or the layers may move.
            movable = not params.split and len(members) > 1
            try:
                choice = self._choose(cluster_profile, members, layers)
                if len(members) == 1 or not choice.layout.is_short_of_memory:
                    return choice
            except DoesNotFit:
                if not movable:
                    raise
        return self._measured(cluster_profile, members, layers, check)

    def _fixed_layers(self, members: Sequence[str]) -> list[range] | None:
        params, config = self._params, self._checkpoint.config
        self._named = self._named or tuple(members[1:])
        if params.split:
            shares, usual = (
                dict(zip([members[0], *self._named], params.split, strict=False)),
                params.split,
            )
            split = [shares.get(member, statistics.fmean(usual)) for member in members]
            return place_layers(config.layers, len(members), split)
        if len(members) == 1 or (params.local and not params.optimize):
            return place_layers(config.layers, len(members), None, output_in_layers(config))
        if not (params.discover or params.optimize):
            place_layers(config.layers, len(members))  # which refuses too many, before any timing
        return None

    def _asked(self, members: Sequence[str]) -> Sequence[str]:
        return members[:1] if self._advises and self._params.local else members

    def _measured(
        self,
        cluster_profile: ClusterProfile,
        members: Sequence[str],
        layers: list[range] | None,
        check: Callable[[], None],
    ) -> Choice:
        head, *workers = asked = self._asked(members)
        is_new = any(member not in cluster_profile.timings for member in asked)
        cluster_profile.time_machines(asked, sample_for(self.model), self.model.sparsity > 1, check)
        cluster_profile.time_links([(head, worker) for worker in workers], check, may_avoid=False)
        free = goal_of(self._params, layers).choose_members

        def time_ring(ring: Sequence[str]) -> bool:
            """After a loss there is no time for this, and the new link is guessed."""
            if not (is_new and workers and len(ring) > 1):
                return False
            news = cluster_profile.time_links(pairwise(ring), check, may_avoid=free)
            back = [] if self._advises else [(ring[-1], head)]
            return cluster_profile.time_links(back, check, may_avoid=free) or news

        if not free:
            time_ring(members)
        choice = self._choose_or_move(cluster_profile, members, layers)
        for _ in range(_LINK_ROUNDS):
            if not time_ring(choice.plan.members):
                break
            choice = self._choose_or_move(cluster_profile, members, layers)
        return choice

    def _choose_or_move(
        self, cluster_profile: ClusterProfile, members: Sequence[str], layers: list[range] | None
    ) -> Choice:
        """--local's fixed split gives way when the memory is short."""
        if not layers or self._params.split or len(members) == 1:
            return self._choose(cluster_profile, members, layers)
        try:
            choice = self._choose(cluster_profile, members, layers)
            if not choice.layout.is_short_of_memory:
                return choice
        except DoesNotFit:
            pass
        return self._choose(cluster_profile, members, None)

    def _choose(
        self, cluster_profile: ClusterProfile, members: Sequence[str], layers: list[range] | None
    ) -> Choice:
        params, model, head = self._params, self.model, members[0]
        asked = self._asked(members)
        sources = {member: member if member in asked else head for member in members}
        described = {
            member: cluster_profile.descriptions[source] for member, source in sources.items()
        }
        described = less_reserved(described, head, self.reserved, self._reserved_on_gpu)
        timed = {
            m: cluster_profile.timings[s]
            for m, s in sources.items()
            if s in cluster_profile.timings
        }
        needs = None
        if layers:
            sizes = [layer.dense + layer.experts for layer in model.layers]
            needs = [float(sum(sizes[part.start : part.stop])) for part in layers]
            needs[0] += model.ends
        self.machines = [
            replace(
                machine,
                loaded=self._loaded.get(machine.name, frozenset()) if self._stored else None,
                stored=self._stored.get(machine.name, frozenset()),
            )
            for machine in machines_of(described, timed, self._checkpoint.config, needs)
        ]
        self.links = Links(head, dict(cluster_profile.links))
        goal = replace(goal_of(params, layers), least_context=self.least_context)
        if timed and len(members) > 1:
            goal = replace(goal, value_bytes=self._value_bytes)
        try:
            return choose(model, self.machines, self.links, goal, hint=not self._stored)
        except DoesNotFit as error:
            if not self.reserved:
                raise
            size = shown_size(self.reserved)
            aside = f"The head has also set {size} aside for --draft or for a server's requests."
            raise DoesNotFit(f"{error} {aside}", error.missing) from None

    @cached_property
    def _value_bytes(self) -> tuple[float, ...]:
        return value_bytes(self._params, self.model.hidden)
