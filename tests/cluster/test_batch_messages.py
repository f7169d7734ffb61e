"""The two ends of a link, with no socket between them."""

import msgpack
import numpy as np
import pytest

from pipeline import CommParams, WireError, recv_tensors, register_codec, send_tensors
from pipeline.batch import Batch, Commit, Fork, Span
from pipeline.cluster.protocol import LinkCodec
from pipeline.cluster.transport import batch_messages
from pipeline.cluster.transport.batch_messages import BatchDecoder, BatchEncoder
from pipeline.comm.wire import pack, unpack
from tests.cluster.messages import Loop
from tests.codec_registry import own_registry

WIDTH = 64


def codec(prefill, decode=None):
    return LinkCodec(prefill, prefill, decode or prefill, 50, "none")


class Link:
    def __init__(self, prefill, decode=None, to_head=False):
        self.encoder = BatchEncoder(7, [3], to_head, codec(prefill, decode))
        self.decoder, self.loop = BatchDecoder(7, [3], to_head, WIDTH), Loop()
        self._to_head, self._sent = to_head, 0

    def send(self, *spans, **fields):
        self.batch = Batch(self._sent, tuple(Span(*span) for span in spans), **fields)
        rows = self.batch.wanted if self._to_head else self.batch.tokens
        self.x = np.random.default_rng(self._sent).standard_normal((rows, WIDTH), np.float32)
        self._sent += 1
        self.encoder.send(self.loop, self.batch, self.x)

    def carry(self, *spans, **fields):
        self.send(*spans, **fields)
        batch, x = self.decoder.receive(self.loop)
        assert (batch, x.shape) == (self.batch, self.x.shape)
        return x


@pytest.fixture
def calls():
    """Registers `spy`. Gives a function for its calls since the last, which both sides share."""
    seen = {"encode": [], "decode": []}

    def note(side, context):
        earlier = context.state.setdefault("positions", [])
        assert context.layer == 3
        seen[side].append((list(earlier), list(context.positions)))
        earlier += list(context.positions)

    def decode(payload, context):
        note("decode", context)
        return np.frombuffer(payload, np.float32).reshape(context.rows, context.width)

    def since():
        sent, received = (seen[side][:] for side in seen)
        for side in seen.values():
            side.clear()
        assert sent == received
        return sent

    with own_registry():
        register_codec("spy", lambda x, c: note("encode", c) or x.tobytes(), decode, stateful=True)
        yield since


def test_state_is_kept_by_sequence_until_a_rewind_a_release_a_fork_or_a_switch(calls):
    link = Link("spy")
    assert np.array_equal(link.carry((0, 0, 2, 0), (1, 0, 1, 1)), link.x)
    assert calls() == [([], [0, 1]), ([], [0])]
    link.carry((1, 1, 1, 1), (0, 2, 1, 1))
    assert calls() == [([0], [1]), ([0, 1], [2])]
    link.carry((0, 2, 2, 1), (1, 2, 1, 1))
    assert calls() == [([], [2, 3]), ([0, 1], [2])]

    link.carry(released=(1,))
    assert list(link.encoder.cuts[0]._states) == list(link.decoder.cuts[0]._states) == [0]
    link.carry((0, 4, 1, 1))
    assert calls() == [([2, 3], [4])]

    link.carry((3, 0, 1, 1), commits=(Commit(3, 1),))
    link.carry((3, 2, 1, 1), forks=(Fork(0, 3, 2),))
    assert calls() == [([], [0]), ([], [2])]

    link.encoder.use(codec("f16"))
    link.carry((2, 0, 1, 1))
    link.encoder.use(codec("spy"))
    link.carry((0, 5, 1, 1))
    assert calls() == [([], [5])]


def test_the_link_back_codes_only_the_wanted_rows_and_still_sees_a_rewind(calls):
    link = Link("spy", to_head=True)
    link.carry((0, 0, 4, 0), (1, 0, 5, 2))
    link.carry((1, 5, 3, 1))
    assert calls() == [([], [3, 4]), ([3, 4], [7])]
    link.carry((1, 2, 6, 0))
    link.carry((1, 8, 1, 1))
    assert calls() == [([], [8])]


def test_decode_rows_and_prompt_rows_of_one_batch_each_take_their_own_type():
    link = Link("rot4", "f16")
    x = link.carry((4, 9, 1, 1), (5, 7, 1, 1), (6, 3, 1, 1), (7, 0, 3, 0), decoding=(4, 5))
    for rows, datatype in (slice(2), "f16"), (slice(2, 6), "rot4"):
        alone = unpack(pack("t", {"x": link.x[rows]}, CommParams(datatype=datatype)))
        assert np.array_equal(x[rows], alone.tensors["x"])
    assert link.encoder.values == 6 * WIDTH


def test_a_batch_is_an_ordinary_message_of_send_tensors_and_recv_tensors(monkeypatch):
    called = []

    def spy(function):
        return lambda *given, **named: called.append(function) or function(*given, **named)

    for function in send_tensors, recv_tensors:
        monkeypatch.setattr(batch_messages, function.__name__, spy(function))
    link = Link("f16", "f32")
    link.send((4, 9, 1, 1), (7, 0, 3, 0), decoding=(4,))
    message = unpack(link.loop[0])
    assert (message.datatypes, message.meta["id"]) == ({"0": "f32", "1": "f16"}, 0)
    _, x = link.decoder.receive(link.loop)
    assert np.array_equal(x, np.concatenate(list(message.tensors.values())))
    assert called == [send_tensors, recv_tensors]


def test_a_plugin_has_a_part_for_each_of_the_most_requests_that_run_together(calls):
    link = Link("spy")
    assert np.array_equal(link.carry(*((number, 0, 1, 1) for number in range(1024))), link.x)


@pytest.mark.parametrize(
    ("meta", "parts", "message"),
    [
        ({"id": 1}, [{}], "0 is due"),
        ({"epoch": 8}, [{}], "of another run"),
        ({"lap": 1}, [{}], "the last is 0"),
        ({"lap": -1}, [{}], r">= 0 - at `\$.lap`"),
        ({"drafted": True}, [{}], r"got `bool` - at `\$.drafted`"),
        ({"peer_use": 256}, [{}], "<= 255 .*peer_use"),
        ({"solo": [-1]}, [{}], ">= 0 .*solo"),
        ({"spans": [[0, 0, 3, 4]]}, [{}], "out of range"),
        ({"spans": [[0, 1 << 24, 3, 0]]}, [{}], "out of range"),
        ({"spans": [[0, 0, 0, 0]]}, [], ">= 1 .*spans"),
        ({"spans": [[0, 0, 3]]}, [{}], "length 4.*spans"),
        ({"forks": [[0, 1]]}, [{}], "length 3.*forks"),
        ({"commits": [[0, -1]]}, [{}], ">= 0 .*commits"),
        ({"decoding": ["a"]}, [{}], "got `str`.*decoding"),
        ({}, [{"shape": [6, 32]}], "do not have the shape"),
        ({}, [{"shape": [2, WIDTH]}], "do not have the shape"),
        ({}, [{"shape": []}], "do not have the shape"),
        ({}, [{"datatype": None}], "Expected `str`.*datatype"),
        ({}, [{"shape": [2, WIDTH]}, {"shape": [1, WIDTH]}], "2 tensors, but 1 came"),
        ({}, [{"datatype": "f16"}], "as 'f16': the payload has"),
        ({}, [{"lz4": 1 << 30}], "cannot hold"),
        ({}, [{"datatype": "theirs"}], "'theirs' is not one of"),
        ({}, [{"datatype": "spy"}], "one for each span"),
        ({"spans": [[0, 0, 1 << 23, 0]]}, [{"shape": [1 << 23, WIDTH]}], "at most"),
    ],
)
def test_an_inconsistent_batch_is_refused(calls, meta, parts, message):
    link = Link("f32")
    link.send((0, 0, 2, 0), (1, 0, 1, 1))
    tag, header, payload = link.loop.recv_multipart()
    header = msgpack.unpackb(header)
    header["meta"] |= meta
    header["tensors"] = [header["tensors"][0] | change for change in parts]
    link.loop.put([tag, msgpack.packb(header), payload][: 2 + len(parts)])
    with pytest.raises(WireError, match=message):
        link.decoder.receive(link.loop)


def test_each_lap_has_its_own_count_state_and_rows():
    places = []

    def encode(x, context):
        places.append((context.layer, list(context.state.setdefault("seen", []))))
        context.state["seen"] += list(context.positions)
        return x.tobytes()

    def decode(payload, context):
        return np.frombuffer(payload, np.float32).reshape(context.rows, context.width)

    def carry(number, lap, rows):
        batch = Batch(number, (Span(0, 2 * number, 2, 1),), lap=lap, solo=(0,), peer_use=2)
        encoder.send(loop := Loop(), batch, np.ones((rows, WIDTH), np.float32))
        back, x = decoder.receive(loop)
        assert (back, len(x)) == (batch, rows)

    with own_registry():
        register_codec("noting", encode, decode, stateful=True)
        encoder = BatchEncoder(7, [3, 6], True, codec("noting"))
        decoder = BatchDecoder(7, [3, 6], True, WIDTH)
        for number, lap, rows in (0, 0, 2), (1, 0, 2), (0, 1, 1), (1, 1, 1):
            carry(number, lap, rows)
        assert places == [(3, []), (3, [0, 1]), (6, []), (6, [1])]
        with pytest.raises(WireError, match="has not been through the one before"):
            carry(2, 1, 1)
