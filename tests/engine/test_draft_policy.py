"""When drafts are sent, given what has been measured; and what a rejection does to the books."""

import pytest

from pipeline import Ring
from pipeline.batch import Span
from pipeline.cluster.plan import DoesNotFit
from pipeline.cluster.protocol import Skip
from pipeline.comm.schema import read
from pipeline.engine.request import DraftToken, Request
from pipeline.engine.scheduler import Scheduler
from pipeline.engine.speculative.drafters import draft_memory
from pipeline.engine.speculative.policy import Acceptance, Duration, Policy, Run, Timings
from pipeline.errors import WireError
from pipeline.params import DraftOptions
from tests.engine.oracles import Oracle, draft_with


def policy(ranks=2, delay=0.0, worker=10.0, sparsity=1.0, **options):
    """The head takes 10 for a token."""
    timings = Timings(sparsity)
    timings.layers.add(8)
    timings.output.add(2)
    timings.worker.add(worker * (ranks > 1))
    timings.trip.add(10 + worker * (ranks - 1) + delay)
    return Policy(DraftOptions.of(**{"draft": "lookup"} | options), timings, ranks)


def length(policy, chance, proposing=0.0, streams=1):
    run = Run(1, 1.0)
    while run.tokens <= policy.length and policy.lengthens(run, chance, proposing, streams):
        run = run.plus(chance)
    return run.tokens - 1


def test_depth_grows_with_ranks_and_delay_and_falls_with_load():
    assert [policy(ranks).depth(1) for ranks in (1, 2, 4)] == [1, 2, 4]
    assert [policy(delay=delay).depth(1) for delay in (40, 400)] == [6, 8]
    assert [policy(delay=40).depth(streams) for streams in (2, 3, 6)] == [3, 2, 1]
    assert policy(delay=400, draft_depth=1).depth(1) == 1
    assert [policy().drafts_among(streams) for streams in (4, 5)] == [True, False]


def test_runs_are_longer_the_likelier_and_cheaper_their_tokens():
    alone = policy(1)
    assert [length(alone, chance) for chance in (0.05, 0.4, 0.95)] == [0, 2, 4]
    assert length(alone, 0.4, proposing=5) == 0
    assert length(policy(1, sparsity=16), 0.4) == 0
    assert length(alone, 0.4, streams=2) == 1
    assert length(policy(1, draft="auto"), 0.15) < length(alone, 0.15)


def test_a_long_shot_follows_over_a_slow_link_but_not_into_a_slow_worker():
    assert policy(delay=80).follows(0.1, 1)
    assert not policy().follows(0.1, 1)
    assert policy().follows(0.6, 1)
    assert not policy(worker=90).follows(0.6, 1)


def test_the_head_stays_free_for_a_rejection_that_is_about_to_come():
    assert policy().waits(8, due_s=1, rejection=0.5, reach=0.3)
    assert not policy().waits(8, due_s=9, rejection=0.5, reach=0.3)
    assert not policy().waits(8, due_s=1, rejection=0.02, reach=0.9)


def test_durations_follow_the_machine_and_outlast_a_stall():
    duration = Duration(0.1)
    for _ in range(60):
        duration.add(10)
        duration.add(22, tokens=5)
    assert duration.of(3) == pytest.approx(16, rel=0.03)
    duration.add(5000)
    assert duration.first < 12


def test_confidence_gives_way_to_what_is_seen():
    acceptance = Acceptance()
    assert acceptance.chance(0.95) == pytest.approx(0.95)
    for _ in range(100):
        acceptance.add(0.95, False)
        acceptance.add(0.15, True)
    assert acceptance.chance(0.95) < 0.1 < 0.9 < acceptance.chance(0.15)


def test_a_drafter_that_is_always_wrong_is_soon_left_alone(tiny):
    options = {"temp": 0, "max_tokens": 300, "ignore_eos": True}
    with Ring(tiny, threads=1) as ring:
        draft_with(ring, Oracle("wrong", [ring.generate([1, 2], **options)], costly=True))
        done = ring.generate([1, 2], **options)
    assert done.accepted_tokens == 0 < done.drafted_tokens < 150  # of 1,200


def test_a_rejection_voids_the_runs_behind_it_and_blocks_nothing():
    scheduler, request = Scheduler(2, 4, 1000), Request([1, 2, 3], 2)
    scheduler.add(request)
    scheduler.complete(scheduler.next_work().batch)
    request.append(4)
    request.draft_tokens += [DraftToken(token, 1.0) for token in range(5, 15)]
    runs = [scheduler.next_work(lambda _: 2), *(scheduler.next_run(request, 2) for _ in range(4))]
    assert [run.tokens for run in runs] == [[4, 5, 6], [7, 8], [9, 10], [11, 12], [13, 14]]

    assert scheduler.complete(runs[0].batch) == [request] * 3
    for token in (5, 99):
        request.append(token)
        scheduler.rewind(request)
    assert scheduler.take_useless() == [[run.batch.id for run in runs[1:]]]
    assert (request.drafts.drafted, request.drafts.accepted, request.drafts.cancelled) == (10, 1, 8)
    again = scheduler.next_work()
    assert (again.tokens, again.batch.spans) == ([99], (Span(request.sequence, 5, 1, 1),))
    assert scheduler.complete(runs[1].batch) == [None, None]
    for run in runs[2:]:
        assert scheduler.complete(run.batch._replace(spans=(), drafted=0)) == []
    with pytest.raises(ValueError, match="not the one"):  # no rank was told to skip this
        scheduler.complete(again.batch._replace(spans=()))


@pytest.mark.parametrize("batches", [None, [-1], ["1"], [[1]], list(range(9))])
def test_a_malformed_skip_is_refused(batches):
    with pytest.raises(WireError):
        read({"batches": batches}, Skip)


def test_the_planner_leaves_room_for_the_draft_model(tiny):
    def memory(**options):
        with Ring(tiny, threads=1, context=512, max_memory="3GiB", **options) as ring:
            planner = ring._engine.start()._builder.planner
            idle = planner._cluster_profile.descriptions[""].idle
            return planner.machines[0].memory + idle, draft_memory(ring.params), planner

    left, size, planner = memory(draft=tiny)
    assert memory()[0] - left == size > 0
    planner.reserved = 3 << 30
    with pytest.raises(DoesNotFit, match="aside for --draft"):
        planner.plan([""])
