"""The Python API, on rings of real processes."""

import asyncio
import math
import threading

import psutil
import pytest
import torch

from pipeline import CommParams, ContextParams, InputError, Ring, RingError
from tests import tiny_models

GREEDY = {"temp": 0, "max_tokens": 20, "ignore_eos": True}
PROMPT = "the user is in the room " * 9


def same(one, other):
    return (one.tokens, one.logprobs, one.text) == (other.tokens, other.logprobs, other.text)


@pytest.fixture(scope="module")
def ring(tiny):
    with Ring(tiny, local=3, chunk_size=16, parallel=6) as made:
        yield made


@pytest.mark.parametrize(
    ("options", "layers"),
    [
        ({"local": 2}, [(0, 3), (3, 7)]),
        ({"local": 3, "layer_split": "5/1/1", "chunk_size": 5}, [(0, 5), (5, 6), (6, 7)]),
        ({"local": 2, "threads": 3, "comm_compress": "lz4"}, [(0, 3), (3, 7)]),
    ],
)
def test_an_uneven_split_equals_one_rank_exactly(tiny, alone, options, layers):
    with Ring(tiny, **options) as ring:
        assert same(ring.generate(PROMPT, **GREEDY), alone.generate(PROMPT, **GREEDY))
        assert [tuple(*rank.layers) for rank in ring.ranks()] == layers


def test_requests_that_join_and_leave_each_equal_their_solo_run(ring, alone):
    asks = [
        (PROMPT[: 1 + 23 * i], {"seed": i, "max_tokens": 5 + 7 * i, "temp": i % 2, "raw": True})
        for i in range(10)
    ]
    endless = ring.stream("x", ignore_eos=True)
    running = [ring.stream(prompt, **options) for prompt, options in asks[:7]]
    running[0].result()
    endless.cancel()
    running += [ring.stream(prompt, **options) for prompt, options in asks[7:]]
    for generation, (prompt, options) in zip(running, asks, strict=True):
        assert same(generation.result(), alone.generate(prompt, **options))
    assert endless.result().finish_reason == "cancelled"


async def test_async_generate_and_stream(tiny, alone):
    expected = alone.generate(PROMPT, **GREEDY)

    async def streamed():
        return [piece async for piece in ring.stream(PROMPT, **GREEDY)]

    async with Ring(tiny, local=2) as ring:
        whole, pieces = await asyncio.gather(ring.agenerate(PROMPT, **GREEDY), streamed())
        assert same(whole, expected)
        assert len(pieces) > 1
        assert "".join(pieces) == expected.text
        endless = ring.stream(PROMPT, ignore_eos=True)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(endless.aresult(), 0.05)
        assert (await endless.aresult()).finish_reason == "cancelled"


def test_leaving_a_stream_cancels_it(ring):
    generation = ring.stream(PROMPT, ignore_eos=True)
    for _ in generation:
        break
    assert generation.result().finish_reason == "cancelled"


def test_a_conversation_keeps_its_cache_and_rewinds_an_edit(ring, alone):
    with ring.conversation() as conversation:
        first = conversation.generate(PROMPT, **GREEDY)
        history = first.prompt_tokens + first.tokens
        for prompt, cached in ([*history, 5, 6], len(history) - 1), ([*history[:70], 1, 2], 70):
            turn = conversation.generate(prompt, **GREEDY)
            assert turn.cached_tokens == cached
            assert same(turn, alone.generate(prompt, **GREEDY))
        conversation.stream(history, ignore_eos=True)  # the next turn cuts this one short
        assert same(conversation.generate(PROMPT, **GREEDY), first)


def test_finished_requests_free_their_cache_on_every_rank(tiny):
    with Ring(tiny, local=2) as ring:
        peaks = []
        for _ in range(3):
            ring.generate(PROMPT, **GREEDY)
            with ring.conversation() as conversation:
                conversation.generate(PROMPT, **GREEDY)
            peaks.append([rank.peak_cache_bytes for rank in ring.ranks()])
    assert peaks[0] == peaks[2] != [0, 0]


def test_every_way_to_finish(tiny, alone):
    whole = alone.generate(PROMPT, **GREEDY | {"max_tokens": 60})
    assert (len(whole.tokens), whole.finish_reason) == (60, "length")
    stop = whole.text[9:12]
    stopped = alone.generate(PROMPT, stop=["never", stop], **GREEDY | {"max_tokens": 60})
    assert (stopped.text, stopped.finish_reason) == (whole.text.split(stop)[0], "stop")
    ended = alone.generate(PROMPT, temp=50, top_k=0, min_p=0, top_p=1, seed=1)
    assert (ended.tokens[-1], ended.finish_reason) == (tiny_models.EOS_ID, "stop")
    assert alone.generate(PROMPT, max_tokens=0).tokens == []
    with Ring(tiny, context=8) as short:
        assert len(short.generate([1] * 5, ignore_eos=True).tokens) == 3


@pytest.mark.parametrize(
    ("prompt", "message"),
    [([], "empty"), ([288], "not a token id"), ([1.5], "not a token id"), (b"x", "a prompt is"),
     ("x" * (1 << 24), "characters")],
    ids=range(5),
)  # fmt: skip
def test_a_bad_prompt_leaves_the_ring_working(ring, prompt, message):
    with pytest.raises(InputError, match=message):
        ring.generate(prompt)
    assert len(ring.generate([1], **GREEDY).tokens) == 20


def test_comm_params_set_what_each_link_carries(tiny):
    params = ContextParams(model=tiny, local=3, comm=CommParams(datatype="bf16"))
    with Ring(params) as ring:
        ring.generate([1] * 10, **GREEDY)
        sent = [rank.activation_bytes_sent for rank in ring.ranks()]
    assert sent == [29 * 64 * 2, 29 * 64 * 2, 20 * 64 * 4]  # the hop back: wanted rows, as f32


def test_perplexity_scores_the_second_half_of_each_window(tiny):
    model = tiny_models.build("llama3", num_hidden_layers=7, max_position_embeddings=1 << 17)
    with Ring(tiny, local=2, context=40, chunk_size=7, cache_type="f32") as ring:
        text = PROMPT[:100] + "and other words"
        result = ring.perplexity(text * 2)
        tokens = ring._engine.tokenizer.encode(text * 2)
    windows = torch.tensor(tokens[: len(tokens) // 40 * 40]).view(-1, 40)
    with torch.no_grad():
        logits = model(windows).logits[:, 20:-1]
    losses = torch.nn.functional.cross_entropy(logits.mT, windows[:, 21:], reduction="none")
    assert (result.windows, result.scored_tokens) == (len(windows), losses.numel())
    assert result.perplexity == pytest.approx(math.exp(losses.mean()), rel=1e-4)
    error = result.perplexity * losses.std() / math.sqrt(losses.numel())
    assert result.standard_error == pytest.approx(float(error), rel=1e-3)


def test_closing_fails_open_requests_and_leaves_nothing_behind(tiny):
    me = psutil.Process()
    before = set(me.children()), set(threading.enumerate())
    ring = Ring(tiny, local=2)
    generation = ring.stream(PROMPT, ignore_eos=True)
    ring.close()
    for use in (generation.result, lambda: ring.generate(PROMPT), ring.ranks):
        with pytest.raises(RingError, match="closed"):
            use()
    assert set(me.children()) == before[0]
    assert set(threading.enumerate()) <= before[1]
