"""The shaped codec and its statistics, with no ring."""

import hashlib
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline import CommParams, InputError, WireError
from pipeline.cluster.transport.link_codecs import lacks
from pipeline.comm import _rotated
from pipeline.comm.codecs import rotated, shaped, statistics
from pipeline.comm.codecs.datatypes import resolve
from pipeline.comm.wire import pack
from tests.comm.hard_rows import KINDS, batches, errors, model_rows, rms, rows_of, seeded

WIDTH = 960
X = model_rows(32, WIDTH, seed=1)


@cache
def fitted(width):
    return statistics.read(statistics.fit(model_rows(100, width)), width)


def through(bits, known, x):
    return shaped.decode(bits, known, memoryview(shaped.encode(bits, known, x)), *x.shape)


def error_of(bits, known, x=X):
    return rms(errors(x, through(bits, known, x))).mean()


@pytest.mark.parametrize("bits", [2, 2.3, 3, 3.5, 4.75, 6])
def test_it_takes_the_bits_that_it_is_given_and_half_a_bit_more_lessens_the_error(bits):
    assert 8 * len(shaped.encode(bits, fitted(WIDTH), X)) == round(bits * X.size)
    if bits > 2.5:
        ratio = error_of(bits - 0.5, fitted(WIDTH)) / error_of(bits, fitted(WIDTH))
        assert ratio == pytest.approx(2**0.5, rel=0.06)


@pytest.mark.parametrize("bits", [2, 3, 5])
def test_gaussian_rows_come_within_a_decibel_of_the_least_possible_error(bits):
    sample, x = np.split(np.random.default_rng(0).standard_normal((520, WIDTH), "f4"), [500])
    known = statistics.read(statistics.fit(sample), WIDTH)
    assert 1 < np.square(through(bits, known, x) - x).mean() * 4**bits < 10**0.1


def test_the_mean_and_spreads_beat_rot_and_the_examples_add_to_that():
    stored = bytearray(statistics.fit(model_rows(100, WIDTH))[: 20 + 9 * WIDTH])
    stored[16:20] = bytes(4)  # no examples
    bare = error_of(3.5, statistics.read(bytes(stored), WIDTH))
    rot3 = rms(errors(X, rotated.decode(3, memoryview(rotated.encode(3, X)), *X.shape))).mean()
    assert bare < 0.6 * rot3
    assert error_of(3.5, fitted(WIDTH)) < 0.7 * bare


@seeded
@given(batches, st.floats(2, 6), st.booleans())
def test_any_row_is_coded_alone_and_no_worse_than_rotated(x, bits, about_the_mean):
    rows, width = x.shape
    if about_the_mean:
        x = x / 2 + model_rows(rows, width, seed=2)
    known, size, tables = fitted(width), shaped.row_bytes(bits, width), shaped.raw_tables()
    payload, y = shaped.encode(bits, known, x), through(bits, known, x)
    assert payload == b"".join(shaped.encode(bits, known, row[None]) for row in x)
    assert np.isfinite(y).all()
    portable = np.empty_like(x)
    assert _rotated.encode(tables, x, width, size, True, known.arrays) == payload
    _rotated.decode(tables, payload, portable, width, size, True, known.arrays)
    assert portable.tobytes() == y.tobytes()
    if width // 4 + 4 <= size - 1 <= width + 4:
        plain = np.empty_like(x)
        tables = rotated.tables().tobytes()
        _rotated.decode(tables, _rotated.encode(tables, x, width, size - 1), plain, width, size - 1)
        assert (rms(errors(x, y)) <= 1.1 * rms(errors(x, plain))).all()


def test_a_channel_far_wider_than_the_rest_keeps_their_step():
    def rows(seed):
        x = np.random.default_rng(seed).standard_normal((100, 512), np.float32)
        x[:, ::8] *= 40
        return x

    x, known = rows(1), statistics.read(statistics.fit(rows(0)), 512)
    missed = errors(x, through(6, known, x))
    assert rms(missed[:, ::8]).mean() == pytest.approx(rms(missed[:, 1::8]).mean(), rel=0.2)
    assert rms(missed).mean() < 1.3 * 40 ** (1 / 8) / 2**6


@pytest.mark.parametrize("kind", KINDS)
def test_any_finite_rows_give_statistics_that_can_be_used(kind):
    x = rows_of([kind] * 3, 33)
    assert np.isfinite(through(3, statistics.read(statistics.fit(x), 33), x)).all()


def test_the_format_stays_as_it_is():
    """Statistics in a cache and payloads from a peer rest on it. A change needs a new version."""
    steps = np.arange(64 * 200).reshape(64, 200)
    x = (steps * steps % 251 + steps % 200 % 7 * 90 + steps // 200 % 4 * steps % 200).astype("f4")
    stored = statistics.fit(x[:48])
    known = statistics.read(stored, 200)
    made = stored + shaped.encode(3, known, x[48:]) + through(3, known, x[48:]).tobytes()
    assert hashlib.sha256(made).hexdigest()[:16] == "257c19e4f34a128f"


def test_a_damaged_payload_is_refused_or_gives_a_row():
    known, random, refused = fitted(WIDTH), np.random.default_rng(0), 0
    good = shaped.encode(3, known, X[:1])
    for _ in range(300):
        payload = bytearray(good)
        payload[random.integers(random.choice([8, len(good)]))] ^= 1 << random.integers(8)
        try:
            assert shaped.decode(3, known, memoryview(payload), 1, WIDTH).shape == (1, WIDTH)
        except WireError:
            refused += 1
    assert refused > 30
    with pytest.raises(WireError, match="damaged: the fields of row 1"):
        shaped.decode(3, known, memoryview(good + b"\1" + bytes(359)), 2, WIDTH)
    with pytest.raises(WireError, match="cut off"):
        shaped.decode(3, known, memoryview(good[:-1]), 1, WIDTH)


@pytest.mark.parametrize(
    ("at", "put", "message"),
    [
        (0, b"X", "something else"),
        (8, b"\2", "version 2"),
        (12, b"\1", "size for rows of 64"),
        (16, b"\1", "size for rows of 64"),
        (20, np.float32("nan").tobytes(), "out of range"),
        (20 + 4 * 64, bytes(4), "out of range"),
    ],
)
def test_damaged_statistics_are_refused(at, put, message):
    stored = bytearray(statistics.fit(model_rows(8, 64)))
    stored[at : at + len(put)] = put
    with pytest.raises(WireError, match=message):
        statistics.read(bytes(stored), 64)


def test_it_is_named_with_its_bits_and_refused_where_it_has_no_statistics():
    texts = [resolve(one).text for one in ("shaped", "Shaped:bits=3.0", "shaped:bits=2.75")]
    assert texts == ["shaped:bits=4", "shaped:bits=3", "shaped:bits=2.75"]
    for text in "shaped:bits=1.9", "shaped:bits=7", "shaped:bits=nan", "exchange=shaped":
        with pytest.raises(InputError, match="shaped"):
            CommParams(datatype=text)
    with pytest.raises(WireError, match="needs statistics"):
        pack("t", {"x": X}, CommParams(datatype="shaped"))
    with pytest.raises(WireError, match="rows of 64 values, not 960"):
        shaped.encode(3, fitted(64), X)


def test_without_the_c_it_is_refused_by_name(monkeypatch):
    assert not lacks("shaped:bits=3", 1, "1 -> 2")
    monkeypatch.setattr(shaped, "is_built", lambda: False)
    assert "install a C compiler" in lacks("shaped:bits=3", 1, "1 -> 2")
