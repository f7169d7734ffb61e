"""What a seed stands for. Any 24 in a row have each kind in each phase, on one worker and two."""

import random
from dataclasses import dataclass

from pipeline.cluster.protocol import Tag
from pipeline.cluster.weights import WeightsTag

KINDS = ("kill", "stop", "restart", "partition")
PHASES = ("load", "prefill", "decode")
PROMPT_TOKENS, CHUNK, NEW_TOKENS = 96, 16, 32

_LOAD_STEPS = (Tag.PIPELINE_ATTACH, Tag.LINK, WeightsTag.OFFER, Tag.LOAD)
_TRANSFER_STEPS = (WeightsTag.LISTING, WeightsTag.PIECE, WeightsTag.PIECE, WeightsTag.SENT)


@dataclass(frozen=True)
class Fault:
    kind: str
    phase: str  # or "recovery", from the first fault
    rank: int
    at: (
        str | int | None
    )  # a tag or a token's position, on its way to the rank; None: with the first
    delivered: float  # the share of that message that arrives before the fault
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
    hybrid: bool  # a model with recurrent layers and experts
    own_model: bool  # or else the workers have none
    requests: int
    laps: bool
    heals_early: bool  # stops and partitions end as soon as the head has noticed one
    planned: bool  # the planner measures the ranks and splits the layers

    def __str__(self):
        return f"seed {self.seed}, in {self.phase}: {' and '.join(map(str, self.faults))}"


def scenario(seed):
    draw, kind, phase = random.Random(seed), KINDS[seed % 4], PHASES[seed // 4 % 3]
    workers, own_model = draw.choice((2, 3, 3)), draw.random() < 0.3
    steps = _LOAD_STEPS if own_model else _LOAD_STEPS + _TRANSFER_STEPS
    at = {
        "load": draw.choice(steps),
        "prefill": draw.randrange(PROMPT_TOKENS - CHUNK),
        "decode": PROMPT_TOKENS + draw.randrange(8, NEW_TOKENS - 4),
    }[phase]
    first, second = draw.sample(range(1, workers + 1), 2)
    # A link between workers that never worked is a mistake in the setup, and ends the start.
    reaches = ("all", "all", "head") + ("next",) * (phase != "load")
    faults = [Fault(kind, phase, first, at, draw.choice((0, 0.5, 1)), draw.choice(reaches))]
    if seed // 12 % 2:
        kind, reach = draw.choice(KINDS), draw.choice(("all", "head"))
        # After a cut between two workers, either may be the one that is left out.
        if draw.random() < 0.5 or (faults[0].kind, faults[0].reach) == ("partition", "next"):
            faults.append(Fault(kind, phase, second, None, 0, reach))
        else:
            at = draw.choice((*_LOAD_STEPS, Tag.BATCH))
            faults.append(Fault(kind, "recovery", second, at, draw.choice((0, 0.5, 1)), reach))
    return Scenario(
        seed,
        phase,
        tuple(faults),
        workers,
        hybrid=draw.random() < 0.4,
        own_model=own_model,
        requests=draw.choice((1, 2)),
        laps=draw.random() < 0.2,
        heals_early=draw.random() < 0.4,
        planned=draw.random() < 0.25,
    )


def requests(count):
    """The first is greedy, and the second is sampled."""
    return [
        {
            "prompt": random.Random(number).choices(range(260, 512), k=PROMPT_TOKENS),
            "max_tokens": NEW_TOKENS,
            "ignore_eos": True,
            "temp": 0.8 * number,
            "seed": 7,
        }
        for number in range(count)
    ]
