"""--comm-datatype auto: the most exact datatype whose transfer hides behind compute."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pipeline.comm.probe import LinkSpeed

# From exact down to the floor. q8_0 is no step on the way: six bits are both smaller and closer.
LADDER = ("f32", "f16", "shaped:bits=6", "shaped:bits=5", "shaped:bits=4")
UNFITTED_LADDER = ("f32", "f16", "rot6", "rot4")  # also where a rank has no C
DECODE_SHARE = 0.1

LOOK_EVERY_S = 30.0
CONFIRM_AFTER_S = 5.0
HOLD_S = 300.0  # after a change, since each one drops the cached state
CHANGE = 2.0  # the factor by which a rate must have moved


class Compute(NamedTuple):
    """One rank's seconds for a token."""

    prefill_s: float
    decode_s: float


class Choice(NamedTuple):
    """The datatypes that `auto` picks for one link, and why."""

    prefill: str
    decode: str
    reason: str


class LinkWatch:
    """Says when to time a link again, and whether its speed has changed enough to act on."""

    def __init__(self, speed: LinkSpeed, now: float) -> None:
        self.speed = speed  # that the choice rests on
        self.due = now + LOOK_EVERY_S
        self._moved = 0  # the way that the last reading lay, if it was far off

    def has_changed(self, reading: LinkSpeed, now: float) -> bool:
        """Takes a reading. It takes two in a row, far off on the same side, to replace `speed`."""
        ratio = reading.bytes_per_s / self.speed.bytes_per_s
        moved = (ratio >= CHANGE) - (ratio <= 1 / CHANGE)
        if moved and moved == self._moved:
            self.speed, self.due, self._moved = reading, now + HOLD_S, 0
            return True
        self.due, self._moved = now + (CONFIRM_AFTER_S if moved else LOOK_EVERY_S), moved
        return False


def choose(
    ranks: Sequence[Compute], links: Sequence[LinkSpeed], row_bytes: Mapping[str, int]
) -> list[Choice]:
    """A choice for each link, where link i leaves rank i. `row_bytes` has the ladder, in order.

    `auto` takes the most exact type whose transfer hides behind compute. In prefill a link carries
    one chunk while the ranks compute others, so it hides if it is no slower than the slowest rank.
    One decoding stream waits for every transfer, so there the links together may add only a small
    share to a step.
    """
    slowest = max(rank.prefill_s for rank in ranks)
    step = sum(rank.decode_s for rank in ranks) + sum(link.delay_s for link in links)
    allowance = DECODE_SHARE * step / len(links)
    choices = []
    for link in links:
        costs = {name: size / link.bytes_per_s for name, size in row_bytes.items()}
        prefill, decode = _best(costs, slowest), _best(costs, allowance)
        reason = (
            f"{link.bytes_per_s * 8e-6:,.{2 if link.bytes_per_s < 1e7 else 0}f} Mbit/s, "
            f"{_ms(link.delay_s)} delay; "
            f"prefill sends a token in {_compare(costs[prefill], slowest)} of compute; "
            f"decode in {_compare(costs[decode], allowance)} allowed of a {_ms(step)} step"
        )
        choices.append(Choice(prefill, decode, reason))
    return choices


def _best(costs: Mapping[str, float], budget: float) -> str:
    """Where none fits, the smallest: the floor, but for rows so narrow that it saves nothing."""
    fitting = (name for name in costs if costs[name] <= budget)
    return next(fitting, min(costs, key=costs.__getitem__))


def _compare(cost: float, budget: float) -> str:
    return f"{_ms(cost)}, {'within' if cost <= budget else 'at the floor but over'} {_ms(budget)}"


def _ms(seconds: float) -> str:
    return f"{float(f'{seconds * 1e3:.3g}'):g} ms"
