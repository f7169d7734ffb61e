"""The clock estimate, against simulated clocks and links whose truth is known."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.trace.tracer import Clock

SECOND, MS, US = 10**9, 10**6, 10**3


def converse(clock, read, seconds, out, back):
    """Four round trips a second. `read` is their clock, and `out` and `back` give the delays."""
    for second in seconds:
        ours = second * SECOND
        for _ in range(4):
            there = ours + out(second)
            heard = there + back(second)
            clock.add(ours, read(there), heard)
            ours = heard


def jitter(least, mean, seed=0):
    draw = random.Random(seed)
    return lambda _: least + int(draw.expovariate(1 / mean))


def error(clock, read, ours):
    return abs(clock.estimate().ours(read(ours)) - ours)


@given(
    offset=st.integers(-(10**18), 10**18),
    ppm=st.integers(-90, 90),
    delays=st.tuples(st.integers(US, 50 * MS), st.integers(US, 50 * MS)),
    seconds=st.integers(1, 20),
)
def test_the_truth_is_within_the_stated_uncertainty(offset, ppm, delays, seconds):
    def read(ours):
        return offset + ours + ours * ppm // 10**6

    clock = Clock()
    converse(clock, read, range(seconds), *(jitter(delay, delay, delay) for delay in delays))
    estimate = clock.estimate()
    for ours in (0, (seconds - 1) * SECOND, seconds * SECOND):
        assert abs(estimate.ours(read(ours)) - ours) <= estimate.uncertainty(read(ours)) + US
    assert estimate.uncertainty(estimate.at) < 4 * sum(delays) + 200 * US


@pytest.mark.parametrize("ppm", [-900, -40, 0, 300])
def test_drift_is_followed(ppm):
    def read(ours):
        return 5000 * SECOND + ours + ours * ppm // 10**6

    clock = Clock()
    converse(clock, read, range(300), jitter(100 * US, 50 * US, 1), jitter(100 * US, 50 * US, 2))
    assert clock.estimate().drift * 1e6 == pytest.approx(ppm, abs=2)
    assert error(clock, read, 299 * SECOND) < 25 * US
    assert len(clock.estimate().bounds) <= 64 < clock.round_trips


def test_a_long_queue_in_one_direction_does_not_pull_the_estimate():
    def read(ours):
        return ours - 77 * SECOND

    clock, quiet = Clock(), jitter(5 * MS, 20 * US)
    converse(clock, read, range(2), quiet, quiet)
    converse(clock, read, range(2, 600), jitter(100 * MS, 20 * MS), quiet)
    assert error(clock, read, 599 * SECOND) < MS  # the midpoint of any late trip is 47 ms out


@pytest.mark.parametrize(
    "change",
    [lambda since: 3 * SECOND, lambda since: since // 2000],
    ids=["it jumps", "it starts to slew"],
)
def test_a_clock_that_changes_is_found_again(change):
    def read(ours):
        return ours + (change(ours - 30 * SECOND) if ours >= 30 * SECOND else 0)

    clock, delay = Clock(), jitter(100 * US, 20 * US)
    for second in range(40):
        converse(clock, read, [second], delay, delay)
        clock.estimate()
    assert error(clock, read, 39 * SECOND) < 100 * US
