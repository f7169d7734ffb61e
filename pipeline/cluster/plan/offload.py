"""What part of a rank goes on its GPU: first layers with their cache, then their routed experts."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .costs import Numbers, Sums
from .machines import Gpu

CACHE_GROWTH = 1.25  # a GPU's pools grow by an eighth, and one is copied as it does


class Offload(NamedTuple):
    """The part of a rank that is on its GPU. Sizes are bytes."""

    sums: Sums
    expert_layers: Numbers  # those of its first layers whose routed experts are there too
    experts: Numbers  # in its memory
    is_whole: Numbers  # 1 if it has every layer, and so the head's ends
    used: Numbers
    spare: Numbers  # below 0 only under --gpu-layers


class Needs(NamedTuple):
    """What a rank wants beside its layers, in bytes."""

    scratch: float  # on the GPU
    ends: float
    expert_bound: float  # by its own flags; 0 for none
    least_experts: float


def offload(gpu: Gpu, host_room: float, sums: Sums, needs: Needs, rows: Numbers | None) -> Offload:
    """What fits. It is exact for one set of layers with its `rows`; otherwise they count alike."""
    totals = None if rows is None else np.cumsum(np.vstack([0 * rows[0], rows]), axis=0)

    def first(count: Numbers) -> Sums:
        if totals is None:
            return Sums(*(total * (count / sums.layers) for total in sums))
        return Sums(*totals[int(count)])

    def most(size: Callable[[Sums], Numbers], room: Numbers | float) -> Numbers:
        if totals is None:
            return np.clip(sums.layers * room // np.maximum(size(sums), 1), 0, sums.layers)
        return np.asarray(np.sum(size(Sums(*totals[1:].T)) <= room), np.float64)

    def size(some: Sums) -> Numbers:
        return some.dense + np.maximum(CACHE_GROWTH * some.cache, some.cache + some.pool_step)

    least = np.minimum(sums.experts, needs.expert_bound or needs.least_experts)
    room: Numbers | float = gpu.memory - needs.scratch
    for_experts: Numbers | float = np.inf  # what the host leaves, if both draw on its memory
    if gpu.shares_memory:
        room = np.minimum(room, host_room - needs.scratch - least)
        for_experts = host_room - needs.scratch - needs.ends - size(sums)

    if gpu.layers is None:
        all_fit = size(sums) + needs.ends <= room
        count = np.where(all_fit, sums.layers, np.minimum(most(size, room), sums.layers - 1))
        count = count * (least <= for_experts)  # or layers must stream, which the CPU does best
    else:
        count = np.minimum(gpu.layers, sums.layers)
    layers, is_whole = first(count), 1.0 * (count == sums.layers)
    room = room - size(layers) - is_whole * needs.ends

    if gpu.cpu_moe:
        with_experts = 0 * count
    elif needs.expert_bound:
        with_experts = count * is_whole * (least <= room)
    else:
        with_experts = np.minimum(most(lambda some: some.experts, room), count)
        with_experts = with_experts * (sums.experts <= for_experts)
    routed = first(with_experts)
    experts = np.minimum(routed.experts, needs.expert_bound or np.inf)
    part = layers._replace(
        experts=routed.experts,
        ops=layers.ops - layers.expert_ops + routed.expert_ops,
        experts_for_batch=routed.experts_for_batch,
        experts_for_chunk=routed.experts_for_chunk,
        expert_ops=routed.expert_ops,
    )
    used = (count > 0) * (needs.scratch + size(layers) + is_whole * needs.ends + experts)
    spare = np.where(count > 0, room - experts, np.inf)
    return Offload(part, with_experts, experts, is_whole, used, spare)
