"""Conversations on real rings whose layers cannot rewind past a commit."""

import pytest

from pipeline import Ring
from pipeline.engine.kv_cache.budget import MAX_UNCOMMITTED, REWIND_MARGIN
from tests.in_process import TOKENS, saved

GREEDY = {"temp": 0, "ignore_eos": True}


@pytest.mark.parametrize("variant", ["qwen3.5", "mistral"])
@pytest.mark.slow_unless(variant=["qwen3.5"])
def test_a_conversation_on_three_ranks_is_exact_and_says_what_it_reused(variant):
    options = {"context": 2048, "layer_split": "1/1/1", "chunk_size": 48}
    with (
        Ring(saved(variant), local=3, **options) as ring,
        Ring(saved(variant), context=2048, threads=1) as alone,
        ring.conversation() as conversation,
    ):

        def turn(prompt, count, cached):
            other = ring.stream(TOKENS[:70], max_tokens=9, **GREEDY)  # shares its batches
            done = conversation.generate(prompt, max_tokens=count, **GREEDY)
            wanted = alone.generate(prompt, max_tokens=count, **GREEDY)
            assert (done.tokens, done.logprobs) == (wanted.tokens, wanted.logprobs)
            assert done.cached_tokens == cached
            assert (
                other.result().logprobs
                == alone.generate(TOKENS[:70], max_tokens=9, **GREEDY).logprobs
            )
            return prompt + done.tokens

        def edited(said, at):
            return [*said[:at], (said[at] + 1) % 288, *TOKENS[:60]]

        said = turn(TOKENS, 20, 0)
        said = turn(said + TOKENS, MAX_UNCOMMITTED + 30, len(said) - 1)  # a prompt of 320
        said = turn(edited(said, 315), 40, 315)  # as when thinking is stripped
        said = turn(edited(said, 390), 5, 390)  # within the reply
        said = turn(edited(said, 250), 5, 169)  # all that the first turn left
        said = turn(edited(said, 150 - REWIND_MARGIN - 1), 5, 0)
        conversation.stream(said + TOKENS * 9, ignore_eos=True)  # cut short by the next turn
        done = conversation.generate(said, max_tokens=5, **GREEDY)
        assert done.logprobs == alone.generate(said, max_tokens=5, **GREEDY).logprobs


def test_a_rank_of_recurrent_layers_holds_no_more_for_a_longer_request():
    with Ring(saved("qwen3.5"), local=2, layer_split="2/1", comm_datatype="auto") as ring:
        peaks = []
        for count in (1, 3):
            ring.generate(TOKENS * count, max_tokens=20 * count, **GREEDY)
            peaks.append([rank.peak_cache_bytes for rank in ring.ranks()])
    assert peaks[0][1] == peaks[1][1] > 0
    assert peaks[0][0] < peaks[1][0]
