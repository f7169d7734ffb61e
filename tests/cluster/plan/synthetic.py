"""Models and machines that exist only as figures."""

import random
from itertools import permutations

from pipeline.cluster.plan.costs import LayerCost, ModelCosts
from pipeline.cluster.plan.machines import Links, Machine, Speeds
from pipeline.comm.probe import LinkSpeed

MIB, GIB = 1 << 20, 1 << 30
_ATTENTION = {"position_bytes": 4096, "position_read": 4096, "position_ops": 65536}


def layer(size=100 * MIB, **more):
    return LayerCost(size, 3.5 * size, **_ATTENTION | more)


def model_of(layers, context=4096, ends=200 * MIB):
    return ModelCosts(tuple(layers), ends, ends // 2, 4096, 32000, context, 14336)


def machine(name, memory=64 * GIB, speed=1.0, **more):
    return Machine(name, int(memory), Speeds(2e10 * speed, 5e11 * speed), **more)


def links_of(machines, rate=1e8, delay=2e-4, **own):
    """`own` gives some machines a worse link, by name."""
    ends = {m.name: LinkSpeed(*own.get(m.name, (rate, delay))) for m in machines}
    known = {
        (a, b): LinkSpeed(min(ends[a][0], ends[b][0]), max(ends[a][1], ends[b][1]))
        for a, b in permutations(ends, 2)
    }
    return Links(machines[0].name, known)


def random_case(seed, machines, layers, memory):
    """Uneven layers on unequal machines, which together have `memory` times the model's size."""
    rng = random.Random(seed)
    kinds = [layer(rng.randint(60, 200) * MIB, window=rng.choice([0, 128])) for _ in range(3)]
    model = model_of(rng.choices(kinds, k=layers))
    each = memory * (model.size - model.ends) / machines
    ring = [
        Machine(
            f"m{i}",
            int(each * rng.uniform(0.5, 1.5)) + 380 * MIB + (i == 0) * model.ends,
            Speeds(rng.uniform(1e10, 3e10), rng.uniform(2e11, 9e11)),
            rng.uniform(2e8, 3e9),
        )
        for i in range(machines)
    ]
    known = {
        (a.name, b.name): LinkSpeed(10 ** rng.uniform(6.5, 9), 10 ** rng.uniform(-4, -2))
        for a, b in permutations(ring, 2)
    }
    return model, ring, Links("m0", known)
