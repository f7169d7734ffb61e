"""What a seed stands for. Any 40 in a row have every case.

Of those, 24 have each kind of fault in each phase, on one worker and on two. The others have a
complication as well.
"""

import random
from dataclasses import dataclass, replace

from pipeline.cluster.protocol import Tag, WeightsTag

SEEDS = range(1000)
KINDS = ("kill", "stop", "restart", "partition")
PHASES = ("load", "prefill", "decode")
LAYERS, PROMPT_TOKENS, OPENING_TOKENS, CHUNK, NEW_TOKENS = 8, 96, 48, 16, 32
COMPLICATIONS = (
    *[None] * 24,
    *["weights moved", "weights copied"] * 2,  # other ones, over the model's file
    *["idle connections"] * 2,  # more than the server may have open files
    *["small cache"] * 2,  # of the worker that returns
    *["swap"] * 2,  # of presets, during which the fault lands
    *["lost head"] * 2,  # which a standby replaces, or which is restarted
    *["local"] * 2,  # the head has started the workers, and must do so again
    *["new address"] * 2,  # of a discovered worker that returns
)

_LOAD_STEPS = (Tag.PIPELINE_ATTACH, Tag.LINK, WeightsTag.OFFER, Tag.LOAD)
_TRANSFER_STEPS = (WeightsTag.LISTING, WeightsTag.PIECE, WeightsTag.PIECE, WeightsTag.SENT)


@dataclass(frozen=True)
class Fault:
    kind: str
    phase: str  # or "recovery", from the first fault
    rank: int
    # A tag or a token's position, on its way to the rank. None is together with the first fault.
    at: str | int | None
    delivered: float  # the share of that message that arrives before the fault, if it is in clear
    reach: str  # a partition cuts the rank off from "all", the "head", or the "next" rank

    def __str__(self):
        name = f"partition from {self.reach}" if self.kind == "partition" else self.kind
        at = getattr(self.at, "name", f"position {self.at}").lower()
        return f"{name} of rank {self.rank} " + ("at once" if self.at is None else f"at {at}")


@dataclass(frozen=True)
class Scenario:
    seed: int
    phase: str
    faults: tuple[Fault, ...]
    workers: int
    complication: str | None = None
    hybrid: bool = False  # a model with recurrent layers and experts
    expert_slots: bool = False  # which are read from disk as they are needed
    own_model: bool = False  # or else the workers have none
    requests: int = 1
    laps: bool = False
    heals_early: bool = False  # stops and partitions end as soon as the head has noticed one
    planned: bool = False  # the planner measures the ranks and splits the layers
    key: str | None = None  # "cluster", or "published" as between machines that have no key
    draft: str = "none"  # or "auto", "lookup" or "model"
    prefix_cache: bool = False
    server: bool = False
    group: int = 1  # --tensor-parallel

    @property
    def replaces_weights(self):
        return self.complication in ("weights moved", "weights copied")

    @property
    def standby(self):
        """The rank that stands by, if any."""
        is_replaced = self.complication == "lost head" and self.faults[0].kind != "restart"
        return 1 + self.seed // 40 % self.workers if is_replaced else None

    @property
    def features(self):
        names = [self.complication, self.key and f"{self.key} key"]
        names += [self.draft != "none" and f"draft {self.draft}"]
        names += [self.prefix_cache and "prefix cache", self.server and "server"]
        names += [self.group > 1 and f"groups of {self.group}"]
        return [name for name in names if name]

    def __str__(self):
        faults = " and ".join(map(str, self.faults))
        return f"seed {self.seed}, in {self.phase}: {', '.join([faults, *self.features])}"


def scenario(seed):
    draw, place = random.Random(seed), seed % len(COMPLICATIONS)
    complication = COMPLICATIONS[place]
    kind, phase, twice = KINDS[place % 4], PHASES[place // 4 % 3], place >= 12
    if complication:
        kind, phase, twice = draw.choice(KINDS), draw.choice(PHASES), draw.random() < 0.3
    hybrid = draw.random() < 0.4
    one = Scenario(
        seed,
        phase,
        (),
        workers=draw.choice((2, 3, 3)),
        complication=complication,
        hybrid=hybrid,
        expert_slots=hybrid and draw.random() < 0.3,
        own_model=draw.random() < 0.3,
        requests=draw.choice((1, 2)),
        laps=draw.random() < 0.2,
        heals_early=draw.random() < 0.4,
        planned=draw.random() < 0.2,
        key=draw.choice((None, None, "cluster", "published")),
        draft=draw.choice(("none", "none", "auto", "lookup", "model")),
        prefix_cache=draw.random() < 0.4,
        server=draw.random() < 0.25,
    )
    if complication not in (None, "idle connections", "swap"):  # these need a worker to die
        kind, twice = draw.choice(("kill", "restart")), False
        one = replace(one, phase=draw.choice(PHASES[1:]))
    match complication:
        case "weights moved" | "weights copied":
            one = replace(one, own_model=draw.random() < 0.6, expert_slots=hybrid)
        case "idle connections":
            one = replace(one, server=True)
        case "small cache":  # the prefix cache shows whether the ring was left alone
            one = replace(one, own_model=False, planned=False, prefix_cache=True)
        case "swap":
            one = replace(one, phase="swap", server=True, prefix_cache=False)
        case "lost head":
            kind = ("stop", "kill", "stop", "restart")[seed % 2 + seed // 40 % 2 * 2]
            one = replace(one, server=True)
        case "local":
            kind, key = "kill", draw.choice((None, "cluster"))
            one = replace(one, workers=2, own_model=True, key=key)
        case "new address":
            one = replace(one, workers=2, planned=True, key="cluster")
    if complication != "local" and not (one.expert_slots or one.laps):
        sizes = [1, 1, 2, one.workers + 1]
        one = replace(one, group=random.Random(f"group {seed}").choice(sizes))
    if complication == "lost head" and one.group > one.workers:  # no batch would reach its port
        one = replace(one, group=1)
    faults = _faults(draw, one, kind, twice)
    return replace(
        one, faults=(replace(faults[0], rank=0),) if complication == "lost head" else faults
    )


def _faults(draw, one, kind, twice):
    phase, steps = one.phase, _LOAD_STEPS if one.own_model else _LOAD_STEPS + _TRANSFER_STEPS
    cached = OPENING_TOKENS + 2 if one.prefix_cache else 0
    last = NEW_TOKENS - (4 if one.draft == "none" else 12)  # a run of drafts must not end the reply
    at = {
        "load": draw.choice(steps),
        "swap": draw.choice((*steps, Tag.DETACH, Tag.HELLO)),
        "prefill": draw.randrange(cached, PROMPT_TOKENS - CHUNK),
        "decode": PROMPT_TOKENS + draw.randrange(8, last),
    }[phase]
    first, second = draw.sample(range(1, one.workers + 1), 2)
    # A link between workers that never worked is a mistake in the setup, and ends the start.
    reaches = ("all", "all", "head") + ("next",) * isinstance(at, int)
    fault = Fault(kind, phase, first, at, draw.choice((0, 0.5, 1)), draw.choice(reaches))
    if (
        fault.reach == "next"
        and one.group > 1
        and (first == one.workers or (first + 1) % one.group == 0)
    ):
        fault = replace(fault, reach="all")  # the last of a group has no link of its own
    if not twice:
        return (fault,)
    kind, reach = draw.choice(KINDS), draw.choice(("all", "head"))
    # After a cut between two workers, either may be the one that is left out.
    is_between = (fault.kind, fault.reach) == ("partition", "next")
    if draw.random() < 0.5 or is_between or phase == "swap":
        return fault, Fault(kind, phase, second, None, 0, reach)
    at = draw.choice((*_LOAD_STEPS, Tag.BATCH))
    return fault, Fault(kind, "recovery", second, at, draw.choice((0, 0.5, 1)), reach)


def requests(count):
    """The first is greedy, and the second is sampled. Their prompts open alike."""
    sampling = {"top_k": 40, "top_p": 0.95, "min_p": 0.05, "seed": 7, "ignore_eos": True}
    return [
        {
            "prompt": opening()["prompt"] + _tokens(number, PROMPT_TOKENS - OPENING_TOKENS),
            "max_tokens": NEW_TOKENS,
            "temp": 0.8 * number,
            **sampling,
        }
        for number in range(count)
    ]


def opening():
    """A request that leaves the others' opening in the prefix cache."""
    return {"prompt": _tokens("opening", OPENING_TOKENS), "max_tokens": 1}


def _tokens(seed, count):
    return random.Random(seed).choices(range(260, 512), k=count)
