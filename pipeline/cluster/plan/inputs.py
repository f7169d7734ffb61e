"""From flags and profiles to what the planning function takes."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from pipeline.cluster.experts.pattern import place_experts
from pipeline.cluster.protocol import Description, Timings
from pipeline.comm.codecs.builtin import CODECS
from pipeline.comm.codecs.datatypes import AUTO
from pipeline.model.config import ModelConfig
from pipeline.params import ContextParams

from .machines import Goal, Gpu, Machine, Speeds, share_out

_USABLE = 0.95  # of the memory that a system calls free
_UNTIMED = Timings(speeds=Speeds(), processor=Speeds(), disk=Machine.disk, drive="")


def goal_of(params: ContextParams, layers: Sequence[range] | None = None) -> Goal:
    """The goal that the flags set. `layers` are each rank's, where they are fixed."""
    return Goal(
        throughput=params.optimize == "throughput",
        choose_members=bool(params.discover or params.optimize) and not layers,
        context=params.context,
        streams=params.parallel,
        counts=tuple(map(len, layers)) if layers else None,
        window=params.n_layer_window,
        chunk=params.chunk_size,
    )


def value_bytes(params: ContextParams, hidden: int) -> tuple[float, ...]:
    """A value's bytes for each entry of --comm-datatype. `auto` counts as f16, a plugin as f32."""
    row, sizes = np.linspace(-1, 1, hidden, dtype=np.float32)[None], []
    for entry in params.comm.datatype.split("/"):
        codec = CODECS.get("f16" if entry == AUTO else entry, CODECS["f32"])
        sizes.append(len(codec.encode(row, params.comm)) / hidden)
    return tuple(sizes)


def less_reserved(
    ranks: Mapping[str, Description], head: str, size: int, on_gpu: int = 0
) -> dict[str, Description]:
    """The ranks after the head sets `size` bytes aside. Those that share its memory lose it too."""
    own = ranks[head]
    taken = dict.fromkeys(own.pools, size) | dict.fromkeys(own.device_pool, on_gpu)

    def less(pools: dict[str, int]) -> dict[str, int]:
        return {name: max(free - taken.get(name, 0), 0) for name, free in pools.items()}

    left = {
        name: replace(rank, pools=less(rank.pools), device_pool=less(rank.device_pool))
        for name, rank in ranks.items()
    }
    if own.max_memory:
        left[head] = replace(left[head], max_memory=max(own.max_memory - size, 1))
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
        for rank, share in zip(ranks, share_out(_USABLE * free[name], limits, shares), strict=True):
            caps[rank] = share
    return caps


def _experts_away(rank: Description, config: ModelConfig) -> frozenset[int]:
    if not rank.expert_peers:
        return frozenset()
    flags = {"rpc_engine": rank.expert_peers, "combined_ot_pattern": rank.expert_patterns}
    return frozenset(place_experts(ContextParams.of(model="-", **flags), config))
