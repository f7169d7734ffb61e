import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.batch import Span
from pipeline.engine.request import Pin, Request
from pipeline.engine.scheduler import Scheduler


def request(length, pin=None):
    return Request(list(range(length)), length - 1, pin)


def drain(scheduler):
    return [work.batch for work in iter(scheduler.next_work, None)]


def finish(scheduler, batches):
    for batch in batches:
        for owner in scheduler.complete(batch):
            owner.tokens.append(7)


def test_a_prompts_chunks_are_in_flight_together():
    scheduler = Scheduler(3, 4, 1000, chunk_size=4)
    scheduler.add(request(10))
    spans = [batch.spans for batch in drain(scheduler)]
    assert spans == [(Span(0, 0, 4, 0),), (Span(0, 4, 4, 0),), (Span(0, 8, 2, 1),)]


@pytest.mark.parametrize(("limit", "flying"), [(1, 1), (9, 2), (1000, 5)])
def test_what_is_in_flight_is_bounded(limit, flying):
    scheduler = Scheduler(3, 4, limit, chunk_size=4)
    scheduler.add(request(1000))
    assert len(drain(scheduler)) == flying


@pytest.mark.parametrize(
    ("ranks", "sparsity", "limit", "chunk"),
    [(1, 1, 9999, 128), (1, 2, 9999, 256), (1, 32, 9999, 512), (1, 32, 300, 300), (3, 1, 9999, 48),
     (3, 4, 9999, 96)],
)  # fmt: skip
def test_chunks_grow_with_the_experts_that_share_them(ranks, sparsity, limit, chunk):
    scheduler = Scheduler(ranks, 4, limit, sparsity=sparsity)
    scheduler.add(request(1000))
    assert scheduler.next_work().batch.tokens == chunk


def test_streams_are_dealt_over_the_ranks_and_mix_with_a_new_prompt():
    scheduler = Scheduler(2, 16, 1000, chunk_size=100)
    for _ in range(8):
        scheduler.add(request(3))
    finish(scheduler, drain(scheduler))
    scheduler.add(request(50))
    sizes = [[span.tokens for span in batch.spans] for batch in drain(scheduler)]
    assert sizes[0] == [1, 1, 1, 1, 50]
    assert sizes[1:] == [[1, 1, 1, 1]]


def test_a_removed_request_loses_its_rows_its_state_and_its_place():
    scheduler, first, second = Scheduler(2, 1, 1000), request(3), request(2)
    scheduler.add(first)
    scheduler.add(second)
    [batch] = drain(scheduler)
    scheduler.remove(first)
    assert scheduler.complete(batch) == [None]
    [batch] = drain(scheduler)
    assert (batch.released, batch.spans) == ((0,), (Span(1, 0, 2, 1),))


def test_a_conversation_is_reused_up_to_the_first_difference():
    scheduler, pin, held = Scheduler(1, 4, 1000), Pin(), set()
    for tokens, start in ([1, 2, 3, 4], 0), ([1, 2, 9, 9], 2), ([1, 2, 9, 9], 3):
        turn = Request(list(tokens), 3, pin)
        scheduler.add(turn)
        [batch] = drain(scheduler)
        assert batch.spans == (Span(turn.sequence, start, 4 - start, 1),)
        held = (held | {turn.sequence}) - set(batch.released)
        assert held == {turn.sequence}
        finish(scheduler, [batch])
        scheduler.remove(turn)
    scheduler.cache_manager.cache.unpin(pin)
    assert drain(scheduler)[0].released == (turn.sequence,)


@given(st.integers(1, 4), st.integers(1, 9), st.lists(st.integers(1, 30), min_size=1, max_size=9))
def test_every_token_goes_round_once_and_in_order(ranks, chunk, lengths):
    scheduler, seen = Scheduler(ranks, 5, 1000, chunk), {}
    requests, flying = [request(length) for length in lengths], []
    pending = list(requests)
    while pending or flying:
        if pending:
            scheduler.add(pending.pop(0))
        flying += iter(scheduler.next_work, None)
        batch, tokens = flying.pop(0)
        for span in batch.spans:
            assert span.start == len(seen.setdefault(span.sequence, []))
            seen[span.sequence] += tokens[: span.tokens]
            del tokens[: span.tokens]
        for owner in scheduler.complete(batch):
            owner.tokens.append(7)
            if len(owner.tokens) == owner.first_wanted + 5:
                scheduler.remove(owner)
        flying += iter(scheduler.next_work, None)
    assert [seen[one.sequence] for one in requests] == [[*range(n), 7, 7, 7] for n in lengths]


def test_streams_that_start_unevenly_settle_into_one_batch_a_rank():
    scheduler, flying, sizes = Scheduler(2, 16, 1000), [], []
    for count in (1, 7):
        for _ in range(count):
            scheduler.add(request(1))
        flying += drain(scheduler)
    for _ in range(8):
        sizes.append(flying[0].tokens)
        finish(scheduler, [flying.pop(0)])
        flying += drain(scheduler)
    assert sizes[-4:] == [4] * 4


@given(st.lists(st.sampled_from(["send", "send", "back", "back", "reset"]), max_size=60))
def test_resets_neither_lose_nor_repeat_a_position(moves):
    scheduler, flying = Scheduler(3, 2, 1000, chunk_size=4), []
    scoring, chatting = Request(list(range(14)), 5), request(9, Pin())
    requests, held = [scoring, chatting, request(2)], {}
    due = {one: one.first_wanted for one in requests}
    for one in requests:
        scheduler.add(one)
    for move in [*moves, *["send", "back"] * 60]:
        if move == "reset":
            scheduler.reset()
            flying, held = [], {}
        elif move == "send" and (work := scheduler.next_work()):
            flying.append(work.batch)
            for span in work.batch.spans:
                assert span.start == held.get(span.sequence, 0)
                held[span.sequence] = span.start + span.tokens
        elif move == "back" and flying:
            batch = flying.pop(0)
            ends = [(span.start + span.tokens, span.wanted) for span in batch.spans]
            positions = [end - back for end, wanted in ends for back in range(wanted, 0, -1)]
            for owner, position in zip(scheduler.complete(batch), positions, strict=True):
                assert position == due[owner]
                due[owner] += 1
                if due[owner] == 14:
                    scheduler.remove(owner)
                elif owner is not scoring:
                    owner.tokens.append(7)
    assert set(due.values()) == {14}
