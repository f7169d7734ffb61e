"""send_tensors and recv_tensors, with no model."""

import math
import tracemalloc

import msgpack
import numpy as np
import pytest
import torch
import zmq
import zmq.asyncio
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from pipeline import CommParams, InputError, WireError, recv_tensors, send_tensors
from pipeline.comm.codecs.datatypes import BUILT_IN, SHAPED
from pipeline.comm.codecs.payloads import CODECS
from pipeline.comm.wire import pack, unpack

FLOATS = ("f32", "f16", "bf16", "f32_sparsity", "sparse")  # each value to within its own rounding
finite = st.floats(width=32, allow_nan=False, allow_infinity=False)
matrices = arrays(np.float32, array_shapes(min_dims=2, max_dims=2, max_side=40), elements=finite)
comm_params = st.builds(
    CommParams,
    datatype=st.sampled_from(list(CODECS)),
    sparse_percentage=st.integers(1, 100),
    compress=st.sampled_from(["none", "lz4"]),
)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, dtype=np.float32)


def through(x, params=None, **comm):
    return unpack(pack("t", {"x": x}, params or CommParams(**comm))).tensors["x"]


def payload_bytes(x, **comm):
    return len(pack("t", {"x": x}, CommParams(**comm))[2])


@pytest.fixture
def pair():
    context = zmq.Context()
    sender, receiver = context.socket(zmq.PUSH), context.socket(zmq.PULL)
    sender.connect(f"tcp://127.0.0.1:{receiver.bind_to_random_port('tcp://127.0.0.1')}")
    yield sender, receiver
    context.destroy(0)


def test_the_receiver_decodes_whatever_each_sender_chose(pair):
    assert (*CODECS, SHAPED) == BUILT_IN  # which only the links of a ring can send
    sender, receiver = pair
    x = torch.tensor(normal(2, 3, 64), requires_grad=True)
    for datatype in CODECS:
        comm = CommParams(datatype=datatype.upper(), sparse_percentage=100)
        tensors = {"a": x, "b": x.bfloat16()[0, 0], "none": np.empty((0, 4)), "one": 1.5}
        send_tensors(sender, "hidden", tensors, comm, meta={"step": 3})
        message = recv_tensors(receiver, timeout=10)
        assert (message.tag, message.meta) == ("hidden", {"step": 3})
        assert message.datatypes == dict.fromkeys(tensors, datatype)
        assert [t.shape for t in message.tensors.values()] == [(2, 3, 64), (64,), (0, 4), ()]
        assert message.tensors["a"].flags.writeable
        if datatype in FLOATS:
            np.testing.assert_allclose(message.tensors["a"], x.detach(), rtol=2**-8)
        assert np.array_equal(message.tensors["a"], through(x, comm))
        assert np.linalg.norm(message.tensors["a"] - x.detach().numpy()) < 0.45 * x.norm()
    with pytest.raises(TimeoutError):
        recv_tensors(receiver, timeout=0.01)


@given(arrays(np.uint32, (3, 5)))
def test_f32_keeps_every_bit(bits):
    assert np.array_equal(through(bits.view(np.float32)).view(np.uint32), bits)


@pytest.mark.parametrize(("name", "dtype"), [("f16", torch.float16), ("bf16", torch.bfloat16)])
def test_16_bit_types_round_as_torch_does(name, dtype):
    x = normal(9, 333) * np.logspace(-8, 3, 333, dtype=np.float32)
    assert np.array_equal(through(x, datatype=name), torch.tensor(x).to(dtype).float())
    assert payload_bytes(x, datatype=name) == 2 * x.size


@pytest.mark.parametrize("datatype", FLOATS)
def test_huge_values_survive_beside_small_ones(datatype):
    x = np.array([[1e5, -3e38, 65520, np.finfo("f4").max, 0.01, 0, 0, 0, 0, 0]], np.float32)
    np.testing.assert_allclose(through(x, datatype=datatype), x, rtol=2**-7)
    odd = np.array([[np.nan, -np.inf, 1, 1]], np.float32)
    assert np.array_equal(through(odd, datatype=datatype)[0, :2], odd[0, :2], equal_nan=True)


@given(matrices, st.integers(1, 100))
def test_sparsity_keeps_the_largest_share_exactly(x, percentage):
    kept = max(math.floor(x.shape[1] * percentage / 100 + 0.5), 1)
    largest = np.argsort(-abs(x), axis=1, kind="stable")[:, :kept]
    expected = np.zeros_like(x)
    np.put_along_axis(expected, largest, np.take_along_axis(x, largest, 1), 1)
    comm = {"sparse_percentage": percentage}
    assert np.array_equal(through(x, datatype="f32_sparsity", **comm), expected)
    assert np.array_equal(through(x, datatype="sparse", **comm), through(expected, datatype="f16"))


@pytest.mark.parametrize(
    ("width", "percentage", "position_bytes"),
    [
        (1000, 50, 125),
        (1000, 7, 125),
        (1000, 6, 120),
        (1000, 100, 0),
        (200, 5, 10),
        (70000, 1, 2800),
    ],
)
def test_positions_take_the_smaller_form(width, percentage, position_bytes):
    x, kept = normal(3, width), width * percentage // 100
    for datatype, size in (("f32_sparsity", 4), ("sparse", 2)):
        comm = {"datatype": datatype, "sparse_percentage": percentage}
        assert payload_bytes(x, **comm) == 4 + 3 * (position_bytes + kept * size)
        assert np.count_nonzero(through(x, **comm)) == 3 * kept


@given(matrices, comm_params)
def test_a_row_does_not_depend_on_its_neighbours(x, params):
    assert np.array_equal(through(x, params)[-1], through(x[-1:], params)[0])


@pytest.mark.parametrize("datatype", FLOATS)
def test_lz4_wraps_a_type_only_where_it_shrinks(datatype):
    for x, shrinks in ((np.ones((8, 256), np.float32), True), (normal(1, 16), False)):
        plain, squeezed = (payload_bytes(x, datatype=datatype, compress=c) for c in ("none", "LZ4"))
        assert squeezed < plain if shrinks else squeezed == plain
        expected = through(x, datatype=datatype)
        assert np.array_equal(through(x, datatype=datatype, compress="lz4"), expected)


@given(matrices, comm_params, st.data())
def test_a_payload_of_the_wrong_length_is_refused(x, params, data):
    tag, header, payload = pack("t", {"x": x}, params)
    for damaged in (payload[: data.draw(st.integers(0, len(payload) - 1))], payload + b"\1"):
        with pytest.raises(WireError, match="tensor 'x'"):
            unpack([tag, header, damaged])


@given(matrices, comm_params, st.data())
def test_a_changed_byte_gives_a_wire_error_or_a_message(x, params, data):
    frames = [bytearray(frame) for frame in pack("t", {"x": x}, params)]
    frame = data.draw(st.sampled_from(frames[1:]))
    frame[data.draw(st.integers(0, len(frame) - 1))] = data.draw(st.integers(0, 255))
    try:
        message = unpack([bytes(frame) for frame in frames])
    except WireError:
        return
    assert all(tensor.dtype == np.float32 for tensor in message.tensors.values())


@pytest.mark.parametrize(
    ("entry", "payload", "message"),
    [
        ({"shape": [1 << 20, 1 << 20]}, b"", "at most"),
        ({"shape": [0, 1 << 62, 4]}, b"", "at most"),
        ({"shape": [1 << 12, 1 << 12]}, b"abcd", "cut off"),
        ({"shape": [1 << 12, 1 << 12], "lz4": 1 << 26}, b"abcd", "cannot hold"),
        ({"shape": [1 << 12, 1 << 12], "datatype": "sparse"}, b"\1\0\0\0", "cut off"),
        ({"shape": [1, 99], "datatype": "sparse"}, b"\1\0\0\0\xff\0\0", "out of range"),
        ({"shape": [1, 8], "datatype": "sparse"}, b"\1\0\0\0\3\0\0", "does not mark"),
        ({"shape": [-1]}, b"", ">= 0 .*shape"),
        ({"shape": [True]}, b"abcd", "got `bool`.*shape"),
        ({"shape": [1] * 9}, b"abcd", "length <= 8 .*shape"),
        ({"shape": [1], "datatype": "f64"}, b"", "knows only"),
        ({"shape": [1], "datatype": "auto"}, b"", "nothing travels as it"),
    ],
)
def test_false_claims_are_refused_before_allocation(entry, payload, message):
    entry = {"name": "x", "datatype": "f32", **entry}
    header = msgpack.packb({"version": 6, "meta": {}, "tensors": [entry]})
    tracemalloc.start()
    with pytest.raises(WireError, match=message):
        unpack([b"t", header, payload])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


@pytest.mark.parametrize(
    "meta",
    [b"\xdc\xff\xff" * 500 + bytes(70_000), b"\x91" * 100_000 + b"\0", b"\xdd\x7f\xff\xff\xff"],
    ids=["lists that claim more than they hold", "deep", "long"],
)
def test_a_meta_cannot_spend_memory_that_its_bytes_do_not_stand_for(meta):
    start = msgpack.packb({"version": 6, "tensors": [], "meta": {"a": 0}})[:-1]
    tracemalloc.start()
    with pytest.raises(WireError):
        unpack([b"t", start + meta])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


def test_meta_is_anything_that_msgpack_can_carry():
    meta = {"a": [None, b"\0", {"b": -1.5}], b"c": msgpack.ExtType(5, b"d"), "e": (1 << 64) - 1}
    assert unpack(pack("t", {}, meta=meta)).meta == meta


def test_another_version_is_named_whatever_its_header_holds():
    with pytest.raises(WireError, match="protocol version 7 there"):
        unpack([b"t", msgpack.packb({"tensors": "elsewhere", "version": 7})])


def test_what_cannot_be_sent_is_refused_at_use(pair):
    sender, _ = pair
    tampered = CommParams(datatype="sparse")
    object.__setattr__(tampered, "sparse_percentage", 101)
    with pytest.raises(InputError, match="--comm-sparse-percentage"):
        send_tensors(sender, "t", {"x": normal(4)}, tampered)
    for ring_only in ("auto", "f16/f32"):
        with pytest.raises(InputError, match="for the links of a ring"):
            send_tensors(sender, "t", {"x": normal(4)}, CommParams(datatype=ring_only))
    with pytest.raises(InputError, match="only floats"):
        send_tensors(sender, "t", {"x": np.arange(4)})
    with pytest.raises(InputError, match="at most"):
        send_tensors(sender, "t", {"x": np.broadcast_to(1.0, (1 << 20, 1 << 20))})
    with zmq.asyncio.Socket(sender) as shadow, pytest.raises(InputError, match="to_thread"):
        recv_tensors(shadow)
