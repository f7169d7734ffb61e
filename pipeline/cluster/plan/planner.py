"""The head's planner: it profiles as much as the plan depends on, and remembers what it learnt.

The functions after it turn flags and profiles into what the planning function takes.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from itertools import combinations, pairwise

from msgspec import structs

from pipeline.cluster.experts.pattern import place_experts
from pipeline.cluster.protocol import Description, Profile, Timings
from pipeline.comm.codecs.datatypes import AUTO, EXACT, for_links
from pipeline.comm.codecs.payloads import row_bytes
from pipeline.kernels.choose import draft_fits_gpu
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.config import ModelConfig
from pipeline.model.embedding_and_lm_head import output_in_layers
from pipeline.options import shown_size
from pipeline.params import ContextParams
from pipeline.placement import Assignment, Plan, check_ranks, check_split, place_layers
from pipeline.progress import Progress

from .choose import Choice, DoesNotFit, choose
from .cluster_profile import ClusterProfile
from .costs import ModelCosts, model_costs
from .layout import GPU_SCRATCH
from .machines import Goal, Gpu, Links, Machine, Speeds
from .shared_output import with_shared_output
from .speeds import sample_for

_USABLE = 0.95  # of the memory that a system calls free
_UNTIMED = Timings(speeds=Speeds(), processor=Speeds(), disk=Machine.disk, drive="")
_MOST_PAIRED = 8  # members of a group between which every exchange is timed
_LINK_ROUNDS = 4  # of choosing a ring, and then timing those of its links that were guessed


class Planner:
    """Makes the head's plans, from the model's costs and the cluster's profile.

    It is for one thread at a time. `named` are the workers that a fixed split's shares belong to.
    One that `advises` starts no ring, and times everything. With `fresh`, no cache is used.
    `idle_rss` is this process's memory without weights, if it has some loaded already.
    """

    def __init__(
        self,
        params: ContextParams,
        checkpoint: Checkpoint,
        named: Sequence[str] = (),
        *,
        advises: bool = False,
        fresh: bool = False,
        idle_rss: int | None = None,
    ) -> None:
        self._params, self._checkpoint, self._named = params, checkpoint, tuple(named)
        self._advises, self._fresh = advises, fresh
        self._idle_rss = idle_rss
        self.labels: Mapping[str, str] = {}  # what notes call the members, by address
        self.left_out: Mapping[str, str] = {}  # by the last plan, with the reasons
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

    @cached_property
    def _cluster_profile(self) -> ClusterProfile:
        return ClusterProfile(self._params, self._fresh, self._idle_rss)

    def reserve(self, draft: int, other: int = 0) -> None:
        """Sets aside bytes on the head. A draft model on its GPU also keeps room on the CPU."""
        self.reserved = draft + other
        is_on_gpu = draft and draft_fits_gpu(self._params, draft)
        self._reserved_on_gpu = draft + GPU_SCRATCH if is_on_gpu else 0

    def plan(self, members: Sequence[str], check: Callable[[], None] = lambda: None) -> Plan:
        """A plan with `members[0]` as head. `check` runs while it waits, and may raise to stop."""
        plan = self.choice(members, check).plan
        if any(member not in self._cluster_profile.timings for member in plan.members):
            plan = plan._replace(prefill_rate=None, decode_rate=None)
        self.left_out = dict(plan.left_out)
        return plan

    def predict(self, plan: Plan, check: Callable[[], None]) -> tuple[float, float]:
        """The plan's prefill and decode rates. What it times for them changes no later plan."""
        if plan.prefill_rate and plan.decode_rate:
            return plan.prefill_rate, plan.decode_rate
        other = copy(self)
        other._cluster_profile = self._cluster_profile.copy()
        layout = other._measured(plan.members, self._fixed_layers(plan.members), check).layout
        return layout.prefill_rate, layout.decode_rate

    def profile(self) -> Profile:
        """For a standby, which then plans with nothing to measure."""
        known = self._cluster_profile
        links, exchanges = (
            [(*ends, *speed) for ends, speed in one.items()]
            for one in (known.links, known.exchanges)
        )
        loaded = {member: sorted(layers) for member, layers in self._loaded.items()}
        return Profile(dict(known.timings), links, exchanges, loaded)

    def inherit(self, profile: Profile, own: str) -> None:
        """Go on from another head's profile, in which this process was the worker `own`."""
        self._cluster_profile.inherit(profile, own)
        self._loaded = {member: frozenset(layers) for member, layers in profile.loaded.items()}
        self._stored = dict(self._loaded)

    def adopt(self, plan: Plan) -> None:
        """Take the ranks to hold this plan's layers, so that later plans move few of them."""
        parts = zip(plan.members, plan.assignments, strict=True)
        self._loaded = {member: frozenset(assignment.layers) for member, assignment in parts}
        for member, layers in self._loaded.items():
            self._stored[member] = self._stored.get(member, frozenset()) | layers

    def size_of(self, assignment: Assignment) -> int:
        """The bytes of memory that its weights take."""
        layers = [self.model.of(assignment.share).layers[layer] for layer in assignment.layers]
        dense, experts = sum(one.dense for one in layers), sum(one.experts for one in layers)
        weight_budget, expert_budget = assignment.weight_budget, assignment.expert_budget
        return min(dense, weight_budget or dense) + min(experts, expert_budget or experts)

    def forget(self, member: str) -> None:
        """Ask this member afresh at the next plan: it was lost, and may return as another."""
        self._loaded.pop(member, None)
        self._cluster_profile.forget(member)

    def choice(self, members: Sequence[str], check: Callable[[], None] = lambda: None) -> Choice:
        """A plan with its predictions, which are sound only if the planner `advises`."""
        params, layers = self._params, self._fixed_layers(members)
        profile, asked = self._cluster_profile, self._asked(members)
        profile.describe(asked, check)
        may_drop_a_gpu = any(profile.descriptions[member].gpu_is_optional for member in asked)
        is_given = params.split or (params.local and not params.optimize)
        if params.group_size > 1 and is_given and not (self._advises or may_drop_a_gpu):
            return self._choose(members, layers)
        if layers and not (self._advises or may_drop_a_gpu):
            # Speeds decide nothing here, unless laps are to be chosen or the layers may move.
            movable = not params.split and len(members) > 1
            try:
                choice = self._choose(members, layers)
                if len(members) == 1 or not choice.layout.is_short_of_memory:
                    return choice
            except DoesNotFit:
                if not movable:
                    raise
        return self._measured(members, layers, check)

    def _fixed_layers(self, members: Sequence[str]) -> list[range] | None:
        params, config = self._params, self._checkpoint.config
        self._named = self._named or tuple(members[1:])
        if params.group_size > 1 and len(members) > 1:
            return None
        layers, ranks, illegal = config.layers, len(members), config.illegal_cuts
        if params.split:
            check_split(layers, params.split, illegal)
            return place_layers(layers, ranks, self._shares(members), illegal=illegal)
        if len(members) == 1 or (params.local and not params.optimize):
            return place_layers(layers, ranks, None, output_in_layers(config), illegal=illegal)
        if params.use_all or not (params.discover or params.optimize):
            check_ranks(layers, ranks, illegal)  # before any timing
        return None

    def _shares(self, members: Sequence[str]) -> tuple[float, ...] | None:
        if not (split := self._params.split):
            return None
        shares = dict(zip([members[0], *self._named], split, strict=False))
        return tuple(shares.get(member, statistics.fmean(split)) for member in members)

    def _asked(self, members: Sequence[str]) -> Sequence[str]:
        """The members to profile. For advice, --local's workers do not exist, and copy the head."""
        return members[:1] if self._advises and self._params.local else members

    def _measured(
        self, members: Sequence[str], layers: list[range] | None, check: Callable[[], None]
    ) -> Choice:
        with Progress("measuring the machines" if len(members) > 1 else "measuring this machine"):
            return self._measure_and_choose(members, layers, check)

    def _measure_and_choose(
        self, members: Sequence[str], layers: list[range] | None, check: Callable[[], None]
    ) -> Choice:
        profile = self._cluster_profile
        head, *workers = asked = self._asked(members)
        is_new = any(member not in profile.timings for member in asked)
        profile.time_machines(asked, sample_for(self.model), self.model.sparsity > 1, check)
        profile.time_links([(head, worker) for worker in workers], check, may_avoid=False)
        goal = goal_of(self._params, layers)
        free = goal.choose_members
        if goal.group > 1 or (goal.may_group and profile.descriptions[head].can_group):
            able = [one for one in workers if goal.group > 1 or profile.descriptions[one].can_group]
            profile.time_exchanges([(head, worker) for worker in able], check)

        def time_groups(plan: Plan) -> bool:
            groups = [plan.members[group.start : group.stop] for group in plan.groups()]
            pairs = [pair for one in groups for pair in combinations(one[:_MOST_PAIRED], 2)]
            return is_new and bool(workers) and profile.time_exchanges(pairs, check)

        def time_ring(ring: Sequence[str]) -> bool:
            """Whether a new link was timed. After a loss none is, to recover quickly."""
            if not (is_new and workers and len(ring) > 1):
                return False
            news = profile.time_links(pairwise(ring), check, may_avoid=free)
            back = [] if self._advises else [(ring[-1], head)]
            return profile.time_links(back, check, may_avoid=free) or news

        if not free:
            time_ring(members[:: goal.group])
        choice = self._choose_or_move(members, layers)
        for _ in range(_LINK_ROUNDS):
            plan = choice.plan
            if not time_groups(plan) | time_ring([plan.members[rank] for rank in plan.leaders]):
                break
            choice = self._choose_or_move(members, layers)
        return choice

    def _choose_or_move(self, members: Sequence[str], layers: list[range] | None) -> Choice:
        """--local's fixed split gives way when the memory is short."""
        if not layers or self._params.split or len(members) == 1:
            return self._choose(members, layers)
        try:
            choice = self._choose(members, layers)
            if not choice.layout.is_short_of_memory:
                return choice
        except DoesNotFit:
            pass
        return self._choose(members, None)

    def _choose(self, members: Sequence[str], layers: list[range] | None) -> Choice:
        params, model, head = self._params, self.model, members[0]
        profile, asked = self._cluster_profile, self._asked(members)
        sources = {member: member if member in asked else head for member in members}
        described = {member: profile.descriptions[source] for member, source in sources.items()}
        described = less_reserved(described, head, self.reserved, self._reserved_on_gpu)
        timed = {one: profile.timings[at] for one, at in sources.items() if at in profile.timings}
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
                label=self.labels.get(machine.name, ""),
            )
            for machine in machines_of(described, timed, self._checkpoint.config, needs)
        ]
        self.links = Links(head, dict(profile.links), exchanges=dict(profile.exchanges))
        goal = replace(goal_of(params, layers), least_context=self.least_context)
        goal = replace(goal, shares=self._shares(members) if goal.group > 1 else None)
        if timed and len(members) > 1:
            goal = replace(goal, value_bytes=value_bytes(params, model.hidden))
        hints = not (self._stored or params.use_all)
        try:
            choice = choose(model, self.machines, self.links, goal, hint=hints)
        except DoesNotFit as error:
            if not self.reserved:
                raise
            size = shown_size(self.reserved)
            aside = (
                f"The head has also set {size} aside for --draft, images or a server's requests."
            )
            raise DoesNotFit(f"{error} {aside}", error.missing) from None
        is_exact = for_links(params.comm.datatype) == EXACT and not params.dump_folder
        if params.split or params.parallel == 1 or not (is_exact and (layers or goal.throughput)):
            return choice
        in_layers = output_in_layers(self._checkpoint.config)
        return with_shared_output(choice, model, self.links, goal, in_layers)


def goal_of(params: ContextParams, layers: Sequence[range] | None = None) -> Goal:
    """The goal that the flags set. `layers` are each rank's, where they are fixed."""
    return Goal(
        throughput=params.optimize == "throughput",
        choose_members=bool(params.discover or params.optimize) and not (layers or params.use_all),
        context=params.context,
        streams=params.parallel,
        counts=tuple(map(len, layers)) if layers else None,
        window=params.n_layer_window,
        chunk=params.chunk_size,
        group=params.group_size,
        may_group=params.tensor_parallel == "auto" and not layers and params.may_be_grouped,
    )


def value_bytes(params: ContextParams, hidden: int) -> tuple[float, ...]:
    """A value's bytes for each entry of --comm-datatype. `auto` counts as f16, a plugin as f32."""
    entries = ["f16" if one == AUTO else one for one in for_links(params.comm.datatype).split("/")]
    return tuple(row_bytes(entry, hidden, params.comm) / hidden for entry in entries)


def less_reserved(
    ranks: Mapping[str, Description], head: str, size: int, on_gpu: int = 0
) -> dict[str, Description]:
    """The ranks after the head sets `size` bytes aside. Those that share its memory lose it too."""
    own = ranks[head]
    taken = dict.fromkeys(own.pools, size) | dict.fromkeys(own.device_pool, on_gpu)

    def less(pools: dict[str, int]) -> dict[str, int]:
        return {name: max(free - taken.get(name, 0), 0) for name, free in pools.items()}

    left = {
        name: structs.replace(rank, pools=less(rank.pools), device_pool=less(rank.device_pool))
        for name, rank in ranks.items()
    }
    if own.max_memory:
        left[head] = structs.replace(left[head], max_memory=max(own.max_memory - size, 1))
    return left


def machines_of(
    descriptions: Mapping[str, Description],
    timings: Mapping[str, Timings],
    config: ModelConfig,
    needs: Sequence[float] | None = None,
) -> list[Machine]:
    """The ranks as Machines. Those that share memory divide it by `needs`, or else equally."""
    ranks = list(descriptions.values())
    weights = list(needs or [1.0] * len(ranks))
    on_host = _shared([rank.pools for rank in ranks], [rank.cap for rank in ranks], weights)
    on_device = _shared([rank.device_pool for rank in ranks], [math.inf] * len(ranks), weights)
    machines = []
    for (name, rank), host, device in zip(descriptions.items(), on_host, on_device, strict=True):
        timed = timings.get(name, _UNTIMED)
        gpu = _gpu(rank, timed, device) if rank.device_pool else None
        uses_gpu = gpu is not None and gpu.layers != 0
        machines.append(
            Machine(
                name,
                int(host),
                Speeds(*timed.processor),
                timed.disk,
                host=next(iter(rank.device_pool)) if uses_gpu else rank.host,
                drive=timed.drive,
                crowding=1 if uses_gpu else rank.threads / max(rank.cores, 1),
                expert_cache=rank.expert_cache or None,
                expert_slots=rank.expert_slots or None,
                prefetch=rank.prefetch,
                repacks=rank.repacks,
                gpu=gpu,
                experts_away=_experts_away(rank, config),
                can_group=rank.can_group,
                has_model=rank.has_model,
                storage=math.inf if rank.has_model else rank.storage,
            )
        )
    return machines


def _gpu(rank: Description, timed: Timings, free: float) -> Gpu:
    layers, ours, theirs = rank.gpu_layers, Speeds(*timed.speeds), Speeds(*timed.processor)
    is_slower = ours.memory < theirs.memory and ours.compute < theirs.compute
    if layers < 0 and rank.gpu_is_optional and is_slower:
        layers = 0
    memory = int(min(free, rank.max_memory or math.inf))
    return Gpu(memory, ours, rank.gpu_shares_memory, None if layers < 0 else layers, rank.cpu_moe)


def _shared(
    pools: Sequence[Mapping[str, int]], caps: list[float], weights: list[float]
) -> list[float]:
    users = defaultdict(list)
    for rank, own in enumerate(pools):
        for name in own:
            users[name].append(rank)
    # A rank counts what it holds as free, and not what its neighbours hold: the most is nearest.
    free = {name: max(pools[rank][name] for rank in ranks) for name, ranks in users.items()}
    for name in sorted(users, key=lambda name: (len(users[name]), free[name])):
        ranks = users[name]
        limits, shares = [caps[rank] for rank in ranks], [weights[rank] for rank in ranks]
        divided = _share_out(_USABLE * free[name], limits, shares)
        for rank, share in zip(ranks, divided, strict=True):
            caps[rank] = share
    return caps


def _share_out(total: float, limits: list[float], weights: list[float]) -> list[float]:
    """`total` in proportion to `weights`, with what is over one's limit going to the others."""
    shares, left = [0.0] * len(limits), math.fsum(weights)
    for i in sorted(range(len(limits)), key=lambda i: limits[i] / weights[i]):
        shares[i] = min(limits[i], total * weights[i] / left)
        total, left = total - shares[i], left - weights[i]
    return shares


def _experts_away(rank: Description, config: ModelConfig) -> frozenset[int]:
    if not rank.expert_peers:
        return frozenset()
    flags = {"rpc_engine": rank.expert_peers, "combined_ot_pattern": rank.expert_patterns}
    return frozenset(place_experts(ContextParams.of(model="-", **flags), config))
