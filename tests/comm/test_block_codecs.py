"""q8_0, q4_0 and q2_k: ggml's bytes where ggml has any, and sound beyond them."""

import hashlib

import numpy as np
import pytest
from gguf import GGMLQuantizationType, quants
from hypothesis import given
from hypothesis import strategies as st

from pipeline.comm.codecs import blocks as block_codecs
from pipeline.comm.codecs.blocks import encode, row_bytes
from pipeline.errors import WireError
from tests.comm.hard_rows import batches, errors, rms, rows_of, seeded, widths

BLOCKS = {"q8_0": 32, "q4_0": 32, "q2_k": 256}
kinds = st.sampled_from(list(BLOCKS))
IN_RANGE = ["zeros", "constant", "one-hot", "gaussian", "positive", "ties", "heavy tails", "sparse"]


def decode(kind, payload, shape):
    return block_codecs.decode(kind, memoryview(payload), *shape)


def round_trip(kind, x):
    return decode(kind, encode(kind, x), x.shape)


@pytest.mark.parametrize("kind", BLOCKS)
def test_gguf_py_reads_the_same_values_and_writes_the_same_bytes(kind):
    x, theirs = rows_of(IN_RANGE * 4, 512) + 0, GGMLQuantizationType[kind.upper()]
    blocks = np.frombuffer(encode(kind, x), np.uint8).reshape(len(x), -1)
    assert np.array_equal(quants.dequantize(blocks, theirs), round_trip(kind, x))
    if kind != "q2_k":  # which it cannot write
        assert np.array_equal(quants.quantize(x, theirs), blocks)


def test_q2_k_writes_what_ggml_does():
    """The digest is of what ggml's quantize_row_q2_K_ref made of these values."""
    whole = np.frombuffer(hashlib.shake_128(b"q2_k").digest(8192), np.int8).astype(np.float32)
    x = (whole[:4096] * whole[4096:] / 1000).reshape(8, 512)
    assert hashlib.sha256(encode("q2_k", x)).hexdigest()[:16] == "87a8ef6ad090bd35"


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [("q8_0", [3, 37, 612, 1020]), ("q4_0", [3, 21, 324, 540]), ("q2_k", [9, 19, 192, 316])],
)
def test_a_short_last_block_takes_only_what_it_needs(kind, sizes):
    assert [len(encode(kind, rows_of(["gaussian"], n))) for n in (1, 33, 576, 960)] == sizes


@seeded
@given(kinds, batches)
def test_a_short_block_is_as_exact_as_a_padded_one(kind, x):
    padded = np.pad(x, ((0, 0), (0, -x.shape[1] % BLOCKS[kind])))
    assert np.array_equal(round_trip(kind, x), round_trip(kind, padded)[:, : x.shape[1]])


@seeded
@given(kinds, batches)
def test_each_value_is_near_for_its_block(kind, x):
    y, block = round_trip(kind, x), BLOCKS[kind]
    assert (y.dtype, y.shape) == (np.float32, x.shape)
    share = {"q8_0": 0.0045, "q4_0": 0.126, "q2_k": 0.8}[kind]
    for start in range(0, x.shape[1], block):
        sent, got = x[:, start : start + block], y[:, start : start + block]
        largest = np.abs(sent).max(axis=1, keepdims=True).astype(np.float64)
        assert (np.abs(errors(sent, got)) <= share * largest + 4e-6).all()  # float16's underflow
    assert not y[~x.any(axis=1)].any()


@pytest.mark.parametrize("kind", BLOCKS)
@pytest.mark.parametrize("large", ["1e5", "1e7", "1e30"])
def test_a_large_value_spoils_only_its_own_block(kind, large):
    x = rows_of([f"{large} beside small"] * 2, 2049)
    y, spikes = round_trip(kind, x), np.abs(x) > 1
    assert y[spikes] == pytest.approx(x[spikes], rel=0.2 if kind != "q8_0" else 0.01)
    blocks = np.arange(2049) // BLOCKS[kind]
    for sent, got, spike in zip(x, y, spikes, strict=True):
        apart = ~np.isin(blocks, blocks[spike])
        share = {"q8_0": 0.01, "q4_0": 0.1, "q2_k": 0.35}[kind]
        assert rms(errors(sent, got)[apart]) < share * rms(sent[apart])


@seeded
@given(kinds, batches)
def test_rows_are_coded_alone(kind, x):
    alone, size = [encode(kind, row[None]) for row in x], row_bytes(kind, x.shape[1])
    assert encode(kind, x) == b"".join([p[:size] for p in alone] + [p[size:] for p in alone])
    apart = [decode(kind, payload, (1, x.shape[1])) for payload in alone]
    assert np.array_equal(round_trip(kind, x), np.concatenate(apart))


@pytest.mark.parametrize("kind", BLOCKS)
def test_a_batch_of_many_chunks_keeps_its_order(kind):
    x = rows_of(["gaussian", "1e30 beside small", "largest"] * 15, 2000)
    assert np.array_equal(round_trip(kind, x), [round_trip(kind, row[None])[0] for row in x])


@pytest.mark.parametrize("kind", BLOCKS)
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_block_that_is_not_finite_arrives_as_nan(kind, bad):
    x, block = rows_of(["gaussian"] * 2, 600), BLOCKS[kind]
    expected = round_trip(kind, x)
    x[1, [3, 599]] = bad
    expected[1, :block] = expected[1, 599 // block * block :] = np.nan
    assert np.array_equal(round_trip(kind, x), expected, equal_nan=True)


@seeded
@given(kinds, batches, st.data())
def test_a_payload_of_another_length_is_refused(kind, x, data):
    payload = encode(kind, x)
    with pytest.raises(WireError, match="cut off"):
        decode(kind, payload[: -data.draw(st.integers(1, len(payload)))], x.shape)
    with pytest.raises(WireError, match="bytes more than"):
        decode(kind, payload + data.draw(st.binary(min_size=1, max_size=8)), x.shape)


@pytest.mark.parametrize("scale", [1.0, np.nan, np.inf, -1e30])
def test_an_escaped_scale_must_be_what_its_block_says(scale):
    payload = encode("q8_0", np.float32([[1e30, 1]]))
    with pytest.raises(WireError, match="scales do not match"):
        decode("q8_0", payload[:-4] + np.float32(scale).tobytes(), (1, 2))


@seeded
@given(kinds, widths, st.integers(0, 1000))
def test_random_bytes_give_rows_or_a_wire_error(kind, width, seed):
    payload = np.random.default_rng(seed).bytes(9 * row_bytes(kind, width))
    try:
        shape = decode(kind, payload, (9, width)).shape
    except WireError:
        return
    assert shape == (9, width)
