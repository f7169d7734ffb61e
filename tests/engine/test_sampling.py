import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline import SamplingParams
from pipeline.engine.output.detokenizer import Detokenizer
from pipeline.engine.output.sampling import Sampler, logprob

ODDS = np.array([0.1, 0.5, 0.02, 0.3, 0.08])
LOGITS = np.log(ODDS).astype(np.float32) + 3


def sampler(ends=(), **options):
    plain = {"temp": 1, "top_k": 0, "top_p": 1, "min_p": 0, "seed": 0}
    return Sampler(SamplingParams(**plain | options), ends)


def draws(one, count=2000):
    return [one.pick(LOGITS, range(position)) for position in range(count)]


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, ODDS),
        ({"temp": 0}, [0, 1, 0, 0, 0]),
        ({"temp": 1e-320}, [0, 1, 0, 0, 0]),
        ({"temp": 2}, ODDS**0.5),
        ({"top_k": 2}, [0, 5, 0, 3, 0]),
        ({"top_p": 0.85}, [1, 5, 0, 3, 0]),
        ({"top_p": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.85}, [0, 5, 0, 3, 0]),
        ({"min_p": 0.18}, [1, 5, 0, 3, 0]),
        ({"min_p": 1}, [0, 1, 0, 0, 0]),
        ({"ignore_eos": True, "ends": [1]}, ODDS * [1, 0, 1, 1, 1]),
    ],
)
def test_distributions(options, weights):
    shares = np.bincount(draws(sampler(**options)), minlength=5) / 2000
    expected = np.array(weights) / np.sum(weights)
    assert np.array_equal(shares > 0, expected > 0)
    np.testing.assert_allclose(shares, expected, atol=0.035)


def test_similar_odds_give_the_same_draw_even_in_another_order():
    ours, theirs = (np.log(odds, dtype=np.float32) for odds in ([35, 33, 32], [32, 35, 33]))
    one = sampler()
    assert sum(one.pick(ours, range(at)) == one.pick(theirs, range(at)) for at in range(200)) > 180


def test_the_seed_decides():
    assert draws(sampler(seed=1), 50) == draws(sampler(seed=1), 50) != draws(sampler(seed=2), 50)
    assert draws(sampler(seed=-1), 99) != draws(sampler(seed=-1), 99)


@pytest.mark.parametrize(
    ("options", "shift", "history", "token"),
    [
        ({"repeat_penalty": 1.2}, 0, [1], 1),
        ({"repeat_penalty": 1.4}, 0, [1], 3),
        ({"repeat_penalty": 1.4}, -5, [1], 3),
        ({"presence_penalty": 0.3}, 0, [1, 1], 1),
        ({"presence_penalty": 0.6}, 0, [1], 3),
        ({"frequency_penalty": 0.3}, 0, [1, 1], 3),
        ({"presence_penalty": 9, "repeat_last_n": 1}, 0, [1, 0], 1),
        ({"presence_penalty": 9, "repeat_last_n": 0}, 0, [1], 1),
        ({"presence_penalty": 9, "repeat_last_n": -1}, 0, [1] + [0] * 99, 3),
    ],
)
def test_penalties(options, shift, history, token):
    assert sampler(temp=0, **options).pick(LOGITS + shift, history) == token


def test_logprob():
    assert logprob(LOGITS + 500, 3) == pytest.approx(np.log(0.3), abs=1e-4)


@given(st.text("aé😀b"), st.lists(st.text("aé😀", min_size=1, max_size=3), max_size=1))
def test_text_streams_in_whole_characters_up_to_a_stop(text, stops):
    stream, said = Detokenizer(stops), ""
    for byte in text.encode():
        if not stream.stopped:
            said += stream.push(bytes([byte]))
    assert said + stream.finish() == (text.split(stops[0])[0] if stops else text)
    assert stream.stopped == any(stop in text for stop in stops)


def test_text_edges():
    assert Detokenizer(["cd", "b"]).push(b"abcd") == "a"
    stream = Detokenizer(drop_first_space=True)
    pieces = [stream.push(data) for data in (b"", b" a", b" \xff", b"\xf0\x9f")]
    assert [*pieces, stream.finish()] == ["", "a", " \ufffd", "", ""]
