"""Prompts and streams that share a ring, mostly on simulated ranks and a simulated clock."""

from collections import deque

import pytest

from pipeline import Ring
from pipeline.engine.request import Request
from pipeline.engine.scheduler import Scheduler
from pipeline.placement import Assignment, Plan
from tests.processes import free_peers

LONG = 5000


class Simulation:
    """At a `speed` of 1, a stream gets 50 tokens a second, and the long prompt takes 22 s."""

    def __init__(self, ranks, speed=1, chunk_tokens=512, weight_budget=None, **options):
        self.now, self.speed, self.free_at = 0.0, speed, [0.0] * ranks
        options = {"is_server": True, "clock": lambda: self.now} | options
        self.scheduler = Scheduler(ranks, 16, 1 << 20, **options)
        shares = (Assignment((range(1),), weight_budget),) * ranks
        self.scheduler.adopt(Plan(("",) * ranks, shares, chunk_tokens=chunk_tokens))
        self.flying, self.times, self.lengths, self.sizes = deque(), {}, {}, []

    def add(self, tokens, reply=1):
        request = Request([len(self.times)] * tokens, tokens - 1)
        self.times[request], self.lengths[request] = [], reply
        self.scheduler.add(request)
        return request

    def step(self):
        for batch, _ in iter(self.scheduler.next_work, None):
            each = sum(span.tokens * (2.5e-3 + 7e-7 * span.start) for span in batch.spans)
            took, at = (0.017 + each) / self.speed / len(self.free_at), self.now
            for rank, free_at in enumerate(self.free_at):
                at = self.free_at[rank] = max(at, free_at) + took
            self.scheduler.computed(batch, took)
            self.flying.append((at, batch))
            self.sizes.append(batch.tokens)
        self.now, batch = self.flying.popleft()
        for request in filter(None, self.scheduler.complete(batch)):
            request.tokens.append(7)
            self.times[request].append(self.now)
            if len(self.times[request]) == self.lengths[request]:
                self.scheduler.remove(request)

    def until_first_token(self, request):
        began = self.now
        while not self.times[request]:
            self.step()
        return self.now - began


@pytest.mark.parametrize("streams", [0, 2])
@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_a_short_request_is_answered_within_a_second_anywhere_in_a_long_prompt(ranks, streams):
    ring, waits = Simulation(ranks), []
    for _ in range(streams):
        ring.until_first_token(ring.add(3, reply=10**6))
    long = ring.add(LONG)
    while long.unsent > 200:
        for _ in range(2 * ranks + len(waits) % 5):
            came = ring.now  # it arrives just as the next batches have gone
            ring.step()
        ring.until_first_token(ring.add(3))
        waits.append(ring.now - came)
    assert len(waits) > 4
    assert max(waits[1:]) < 1


@pytest.mark.parametrize(("speed", "chunk_tokens"), [(0.05, 512), (1, 512), (100, 2048)])
@pytest.mark.parametrize("options", [{}, {"chunk_size": 512}, {"sparsity": 8}])
@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.slow_unless(ranks=[3])
def test_streams_and_a_prompt_both_keep_going(ranks, options, speed, chunk_tokens):
    tokens = LONG * chunk_tokens // 512  # enough for several turns
    alone = Simulation(ranks, speed, chunk_tokens, **options)
    alone_s = alone.until_first_token(alone.add(tokens))
    ring = Simulation(ranks, speed, chunk_tokens, **options)
    times = ring.times[ring.add(3, reply=10**6)]
    while len(times) < 20:
        ring.step()
    usual = 19 / (times[-1] - times[0])
    took_s = ring.until_first_token(ring.add(tokens))
    assert (len(times) - 20) / took_s > usual / 4
    assert took_s < 3 * alone_s


@pytest.mark.parametrize("speed", [0.05, 1, 100])
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_a_lone_prompt_is_about_as_fast_on_a_server(ranks, speed):
    rings = [Simulation(ranks, speed, is_server=is_server) for is_server in (True, False)]
    served, plain = (ring.until_first_token(ring.add(LONG)) for ring in rings)
    assert served < 1.04 * plain
    assert len(set(rings[1].sizes[:-1])) == 1  # whatever the timings


def test_short_prompts_that_never_stop_coming_do_not_starve_a_long_one():
    ring = Simulation(1)
    long = ring.add(LONG)
    while not ring.times[long]:
        while len(ring.scheduler.running) < 8 and not ring.scheduler.cache_manager._waiting:
            ring.add(40)
        ring.step()
        assert ring.now < 70


@pytest.mark.parametrize(
    ("chunk_tokens", "weight_budget", "size"),
    [(512, None, 128), (2048, None, 2048), (64, None, 64), (512, 1, 512), (2048, 1, 2048)],
)
def test_the_backends_say_how_large_a_chunk_may_be(chunk_tokens, weight_budget, size):
    ring = Simulation(1, 100, chunk_tokens, weight_budget)
    ring.until_first_token(ring.add(LONG))
    assert set(ring.sizes[:-1]) == {size}


def test_the_choices_of_one_request_do_not_shut_others_out():
    scheduler = Scheduler(1, 3, 1000)
    for group in "aaaaabbcd":
        scheduler.add(Request([1, 2], 1, group=group))
    scheduler.next_work()
    assert sorted(request.group for request in scheduler.running) == list("aaabc")


def test_a_ring_takes_the_least_chunk_that_its_ranks_state(tiny, alone, launch):
    peers = free_peers(2)
    setup = "from pipeline.kernels.native import NativeOps; NativeOps.chunk_tokens = 48"
    launch.rank(tiny, 1, peers, setup=setup)
    with Ring(tiny, threads=1, rank=0, peers=peers) as ring:
        assert (
            ring._engine.start().plan.chunk_tokens,
            alone._engine.start().plan.chunk_tokens,
        ) == (48, 512)
