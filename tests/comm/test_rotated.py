"""rot2, rot3, rot4 and rot6: size, error, damage, and the C against its numpy twin."""

import hashlib
import importlib.util

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.comm import _rotated
from pipeline.comm.codecs import blocks, rotated, rotated_twin
from pipeline.comm.codecs.rotated import encode, row_bytes, tables
from pipeline.comm.codecs.rotated_twin import rotate, rotate_back
from pipeline.errors import WireError
from tests.comm.hard_rows import KINDS, batches, errors, rms, rows_of, seeded, widths

BITS = [2, 3, 4, 6]
any_bits = st.sampled_from(BITS)
TABLES = tables().tobytes()


def decode(bits, payload, shape):
    return rotated.decode(bits, memoryview(payload), *shape)


def round_trip(bits, x):
    return decode(bits, encode(bits, x), x.shape)


@pytest.mark.parametrize("bits", BITS)
def test_the_size_is_within_half_a_bit_a_value(bits):
    assert all(8 * row_bytes(bits, n) <= (bits + 0.5) * n for n in range(64, 20000))
    assert all(8 * row_bytes(bits, n) <= bits * n + 32 for n in range(1, 64))
    for width in 1, 63, 576, 960, 4096:
        assert len(encode(bits, rows_of(KINDS, width))) == len(KINDS) * row_bytes(bits, width)


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize(("width", "gap"), [(576, 1.35), (1021, 1.1), (4096, 0.8)])
def test_gaussian_rows_come_near_the_rate_distortion_bound(bits, width, gap):
    x = rows_of(["gaussian"] * 100, width)
    decibels = 20 * np.log10(rms(x.ravel()) / rms(errors(x, round_trip(bits, x)).ravel()))
    assert 0 < 6.02 * (bits + 0.5) - decibels < gap


def test_rot3_is_more_exact_than_q4_0_on_heavy_tails():
    x = np.random.default_rng(0).standard_t(3, (50, 960)).astype(np.float32)
    theirs = blocks.decode("q4_0", memoryview(blocks.encode("q4_0", x)), *x.shape)
    assert rms(errors(x, round_trip(3, x))).mean() < 0.8 * rms(errors(x, theirs)).mean()


@seeded
@given(any_bits, batches)
def test_each_row_is_near(bits, x):
    y, width = round_trip(bits, x), x.shape[1]
    assert (y.dtype, y.shape) == (np.float32, x.shape)
    share = 2.0**-bits * (1.1 if width > 500 else 2.5 if width >= 64 else 5.5)
    assert (rms(errors(x, y)) <= share * rms(x)).all()


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("large", ["1e5", "1e7", "1e30"])
@pytest.mark.parametrize("width", [257, 576, 4096])
def test_small_values_survive_beside_large_ones(bits, large, width):
    x = rows_of([f"{large} beside small"] * 4, width)
    y, spikes = round_trip(bits, x), np.abs(x) > 1
    assert np.array_equal(y[spikes], x[spikes])
    assert rms(errors(x, y)[~spikes]) < 1.5 * 2.0**-bits * rms(x[~spikes])


@pytest.mark.parametrize("width", [64, 576])
def test_zeros_and_a_lone_value_are_exact(width):
    x = rows_of(["zeros", "one-hot"], width)
    assert np.array_equal(round_trip(4, x), x)


@seeded
@given(any_bits, batches)
def test_rows_are_coded_alone(bits, x):
    assert encode(bits, x) == b"".join(encode(bits, row[None]) for row in x)
    assert np.array_equal(round_trip(bits, x), [round_trip(bits, row[None])[0] for row in x])


def test_values_need_not_be_aligned():
    x = rows_of(["heavy tails"] * 2, 100)
    shifted = np.frombuffer(b"." + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    assert encode(4, shifted) == encode(4, x)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("width", [1, 100])
def test_a_row_that_is_not_finite_arrives_as_nan(bad, width):
    x = rows_of(["gaussian"] * 3, width)
    expected = round_trip(2, x)
    x[1, -1], expected[1] = bad, np.nan
    assert np.array_equal(round_trip(2, x), expected, equal_nan=True)
    assert rotated_twin.encode(x, width, row_bytes(2, width)) == encode(2, x)


@pytest.mark.parametrize("width", [1, 2, 7, 64, 97])
def test_the_rotation_is_orthogonal(width):
    matrix = np.array([rotate(row) for row in np.eye(width, dtype=np.float32)]) / 8
    assert matrix @ matrix.T == pytest.approx(np.eye(width), abs=1e-6)


@pytest.mark.parametrize("bits", BITS)
def test_a_row_that_the_rotation_gathers_into_spikes(bits):
    """Its symbols lie past the ends of the entropy code's table."""
    x = rotate_back(np.float32(np.arange(960) % 97 == 0))[None]
    assert rms(errors(x, round_trip(bits, x))) < 1.1 * 2.0**-bits * rms(x)
    assert rotated_twin.encode(x, 960, row_bytes(bits, 960)) == encode(bits, x)


def decoded_by_each(payload, rows, width, size):
    """By the C, the C without AVX2 and the twin: the row that failed, or the values' bytes."""
    results = []
    for run in (
        lambda *given: _rotated.decode(TABLES, *given),
        lambda *given: _rotated.decode(TABLES, *given, True),
        rotated_twin.decode,
    ):
        x = np.empty((rows, width), np.float32)
        failed = run(memoryview(payload), x, width, size)
        results.append(x.tobytes() if failed is None else failed)
    return results


@seeded
@given(any_bits, batches)
def test_the_c_and_the_twin_make_the_same_bytes_and_values(bits, x):
    width, payload = x.shape[1], encode(bits, x)
    size = row_bytes(bits, width)
    assert rotated_twin.encode(x, width, size) == payload
    assert _rotated.encode(TABLES, x, width, size, True) == payload
    assert decoded_by_each(payload, *x.shape, size) == [round_trip(bits, x).tobytes()] * 3


@settings(seeded, max_examples=400)
@given(any_bits, st.sampled_from(list(KINDS)), widths, st.integers(0, 10**6))
def test_the_c_and_the_twin_agree_on_damaged_rows(bits, kind, width, seed):
    random, size = np.random.default_rng(seed), row_bytes(bits, width)
    payload = bytearray(encode(bits, rows_of([kind], width, seed)))
    payload[random.integers(min(size, random.choice([8, 9999])))] ^= 1 << random.integers(8)
    for damaged in payload, random.bytes(size):
        assert len(set(decoded_by_each(damaged, 1, width, size))) == 1


def test_without_the_c_the_twin_runs_and_says_so_once(monkeypatch, caplog):
    x = rows_of(["heavy tails"] * 2, 100)
    expected = round_trip(4, x)
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    rotated._coder.cache_clear()
    try:
        assert np.array_equal(round_trip(4, x), expected)
    finally:
        rotated._coder.cache_clear()
    assert caplog.text.count("install a C compiler") == 1


def test_the_format_does_not_drift():
    """Ranks of different releases must understand each other."""
    whole = np.frombuffer(hashlib.shake_128(b"rot").digest(3 * 1203), np.int8).astype(np.float32)
    x = whole.reshape(3, 3, 401).prod(axis=0)
    x[1, 7] = 1e12
    payloads = [encode(bits, x) for bits in BITS]
    values = [decode(bits, p, x.shape).tobytes() for bits, p in zip(BITS, payloads, strict=True)]
    parts = TABLES, b"".join(payloads), b"".join(values)
    digests = [hashlib.sha256(part).hexdigest()[:12] for part in parts]
    assert digests == ["155ab93f9c0a", "ba81aa5f1bfa", "2d50baddec70"]


@seeded
@given(any_bits, batches, st.data())
def test_a_payload_of_another_length_is_refused(bits, x, data):
    payload = encode(bits, x)
    with pytest.raises(WireError, match="cut off"):
        decode(bits, payload[: -data.draw(st.integers(1, len(payload)))], x.shape)
    with pytest.raises(WireError, match="bytes more than"):
        decode(bits, payload + data.draw(st.binary(min_size=1, max_size=8)), x.shape)


def bytes_of(bits):
    return int(bits.replace(" ", "").ljust(72, "0")[::-1], 2).to_bytes(9, "little")


@pytest.mark.parametrize(
    "row",
    [
        bytes(9),
        b"\xff" * 9,
        bytes_of("000 1 111"),  # 14 outliers among 10 values
        bytes_of("010 0001 00 1 0 1"),  # an outlier at index 12
        bytes_of("010 1 00 000000000 1"),  # a multiple past the mark of an exact value
        bytes_of(f"010 1 00 00000000 1 {'1' * 32} 1"),  # an exact value that is NaN
        bytes_of("1" + "0" * 70 + "1"),  # padding that leaves no room
    ],
)
def test_an_inconsistent_row_is_refused_by_its_number(row):
    payload = encode(4, rows_of(["gaussian"], 10)) + row
    with pytest.raises(WireError, match="row 1 do not add up"):
        decode(4, payload, (2, 10))
    assert decoded_by_each(payload, 2, 10, 9) == [1] * 3


def test_the_c_checks_its_arguments():
    x, payload = rows_of(["gaussian"], 64), memoryview(bytes(36))
    for call in (
        lambda: _rotated.encode(TABLES[1:], x, 64, 36),
        lambda: _rotated.encode(TABLES, x.astype(np.float64), 64, 36),
        lambda: _rotated.encode(TABLES, x, 63, 36),
        lambda: _rotated.encode(TABLES, x, 0, 4),
        lambda: _rotated.encode(TABLES, x, 64, 19),
        lambda: _rotated.decode(TABLES, payload[1:], x, 64, 36),
    ):
        with pytest.raises(ValueError, match="wrong size"):
            call()
