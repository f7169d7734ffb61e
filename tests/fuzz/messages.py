"""What comes over the wire: tensors, payloads, batches and control messages."""

import msgpack
import numpy as np

from pipeline import CommParams, ContextParams, InputError, RingError, WireError
from pipeline.batch import Batch, Commit, Fork, Span
from pipeline.cluster import protocol
from pipeline.cluster.experts.link import Job
from pipeline.cluster.protocol import LinkCodec
from pipeline.cluster.transport.batch_messages import BatchDecoder, BatchEncoder
from pipeline.cluster.weights.receiver import verify_own
from pipeline.cluster.weights.sender import make_offer
from pipeline.cluster.worker import worker
from pipeline.comm import wire
from pipeline.comm.codecs import rotated, rotated_twin, shaped, statistics
from pipeline.comm.codecs.payloads import CODECS, MAX_VALUES
from pipeline.errors import StateError
from pipeline.model.manifest import ModelMismatch
from tests.cluster.messages import EXAMPLES, Loop, attach_for, plain
from tests.comm.hard_rows import model_rows

from .cases import target
from .models import FEW, shard_of
from .mutate import damage_bytes, damage_tree

WIDTHS = (1, 2, 7, 16, 31, 33, 64, 65, 100, 256, 300, 576, 1000)


def _rows(rng, rows, width):
    x = np.random.default_rng(rng.getrandbits(32)).standard_normal((rows, width), np.float32)
    x *= rng.choice((1, 1, 1, 0, 1e-40, 1e6, 1e37))
    for _ in range(rng.choice((0, 1, 5))):
        x[rng.randrange(rows), rng.randrange(width)] = rng.choice((3e4, -3e38, np.inf, np.nan, 0))
    return x


def _comm(rng):
    datatype, compress = rng.choice(list(CODECS)), rng.choice(("none", "lz4"))
    kept = {"sparse_percentage": rng.choice((2, 50, 100))} if "spars" in datatype else {}
    return CommParams(datatype=datatype, compress=compress, **kept)


def _damage_frames(rng, frames):
    at = rng.randrange(len(frames))
    match rng.randrange(10):
        case 0:
            frames.insert(rng.randrange(len(frames)), frames.pop(at))
        case 1:
            del frames[at]
        case 2 | 3 | 4:
            frames[at] = damage_bytes(rng, frames[at])
        case _:
            frames[1] = msgpack.packb(damage_tree(rng, msgpack.unpackb(frames[1])))
    return frames


def _sent(rng, body, within=None):
    """A typed message, damaged, as a rank would read it. `within` keeps the damage to one field."""
    meta = plain(body)
    meta = meta | {within: damage_tree(rng, meta[within])} if within else damage_tree(rng, meta)
    header = {"version": wire.PROTOCOL_VERSION, "tensors": [], "meta": meta}
    return wire.unpack([b"tag", msgpack.packb(header)]).read(type(body))


# A few sparse values may stand for as many as a message can hold.
@target(WireError, memory=5 * MAX_VALUES)
def tensors(models, folder):
    def feed(rng):
        arrays = {name: _rows(rng, rng.randint(1, 3), rng.choice(WIDTHS)) for name in "ab"}
        frames = wire.pack("tag", arrays, _comm(rng), {"id": 1})
        for x in wire.unpack(_damage_frames(rng, frames)).tensors.values():
            assert x.dtype == np.float32

    return feed


@target(WireError)
def codecs(models, folder):
    def feed(rng):
        comm, shape = _comm(rng), (rng.randint(1, 3), rng.choice(WIDTHS))
        codec = CODECS[comm.datatype]
        payload = codec.encode(_rows(rng, *shape), comm)
        payload = damage_bytes(rng, payload) if rng.random() < 0.9 else rng.randbytes(len(payload))
        x = codec.decode(_alone(payload), *shape)
        assert (x.shape, x.dtype) == (shape, np.float32)

    return feed


@target(WireError)
def rotated_rows(models, folder):
    """Payloads of the right size, so that all reach the C, which must agree with its twin."""

    def feed(rng):
        bits, width = rng.choice((2, 3, 4, 6)), rng.choice((*WIDTHS, rng.randint(1, 5000)))
        payload, size = rotated.encode(bits, _rows(rng, 1, width)), rotated.row_bytes(bits, width)
        payload = damage_bytes(rng, payload, rng.choice((None, 8))) + rng.randbytes(size)
        payload = _alone(payload[:size] if rng.random() < 0.9 else payload[-size:])
        x = rotated.decode(bits, payload, 1, width)
        if width <= 100:
            twin = np.empty_like(x)
            assert rotated_twin.decode(payload, twin, width, size) is None
            np.testing.assert_array_equal(x, twin)

    return feed


@target(WireError)
def shaped_rows(models, folder):
    """Statistics or a payload are damaged. A payload keeps its size, so that it reaches the C."""

    def feed(rng):
        bits, width = rng.uniform(2, 6), rng.choice((*WIDTHS, rng.randint(1, 5000)))
        stored = statistics.fit(model_rows(rng.choice((1, 2, 40)), width))
        stored = damage_bytes(rng, stored) if rng.random() < 0.3 else stored
        known, size = statistics.read(stored, width), shaped.row_bytes(bits, width)
        x = model_rows(1, width, rng.getrandbits(16))
        if rng.random() < 0.5:
            x += _rows(rng, 1, width)
        payload = damage_bytes(rng, shaped.encode(bits, known, x), rng.choice((None, 8)))
        payload = _alone((payload + rng.randbytes(size))[:size])
        assert shaped.decode(bits, known, payload, 1, width).shape == x.shape

    return feed


def _alone(payload):
    """In an allocation that ends where it does, so that a read of one more byte is caught."""
    return np.frombuffer(payload, np.uint8).copy().data


@target(WireError, StateError)
def batches(models, folder):
    """What a rank accepts, it also computes."""
    shards = [shard_of(models.checkpoint(variant)) for variant in FEW]
    hidden = models.checkpoint(FEW[0]).config.hidden
    first = Batch(0, (Span(0, 0, 70, 0), Span(1, 0, 9, 1)), commits=(Commit(0, 20),))
    second = Batch(
        0, (Span(0, 69, 1, 1), Span(2, 66, 4, 2)), (1,), (0,), (Fork(0, 2, 66),), (Commit(2, 68),)
    )

    def feed(rng):
        shard, comm, loop = rng.choice(shards), _comm(rng), Loop()
        datatypes = "auto", comm.datatype, rng.choice(list(CODECS))
        codec = LinkCodec(*datatypes, comm.sparse_percentage, comm.compress)
        x = np.random.default_rng(rng.getrandbits(32)).normal(size=(second.tokens, hidden))
        BatchEncoder(7, [1], False, codec).send(loop, second, x.astype(np.float32))
        _damage_frames(rng, loop[0])
        batch, x = BatchDecoder(7, [1], False, hidden).receive(loop)
        shard.forget_all()
        shard.forward(first, np.ones((first.tokens, hidden), np.float32))
        assert len(shard.forward(batch, x)) == sum(span.wanted for span in batch.spans)

    return feed


@target(WireError, InputError, RingError)
def attach(models, folder):
    peers = ("127.0.0.1:1", "127.0.0.1:2", "[::1]:3")
    good = attach_for(peers)

    def feed(rng):
        given = rng.choice(({}, {"comm_datatype": "f16/q8_0"}, {"layer_split": "3/3/3"}))
        params = ContextParams.of(model="", rank=1, peers=peers, **given)
        sent = _sent(rng, good, rng.choice((None, "info", "options", "codec")))
        worker.check_place(params, "process", sent)
        worker.negotiate_codec(params, given, sent)
        worker.negotiate_params(params, given, sent)

    return feed


@target(WireError)
def control(models, folder):
    """Every typed message of the protocol."""
    return lambda rng: _sent(rng, rng.choice(EXAMPLES))


@target(WireError)
def expert_jobs(models, folder):
    config = models.checkpoint("mixtral").config
    experts, h = config.blocks[0].feed_forward, np.ones((3, config.hidden), np.float32)
    ids = np.tile(np.arange(experts.used, dtype=np.int32), (3, 1))
    meta = Job(0, (range(2), range(2, 4)), h, ids, ids.astype(np.float32)).as_message(1)

    def feed(rng):
        frames = _damage_frames(rng, wire.pack("job", {"h": h}, None, meta))
        message = wire.unpack(frames)
        sent = message.read(protocol.ExpertsJob)
        job = Job.checked(sent, message.tensors.get("h"), config, {0: range(experts.count)})
        assert 0 <= job.ids.min() <= job.ids.max() < experts.count

    return feed


@target(WireError, ModelMismatch, InputError)
def manifests(models, folder):
    checkpoint = models.checkpoint("gemma3")
    offer = make_offer(checkpoint, checkpoint.layer_tensors([1]), strict=True)
    return lambda rng: verify_own(checkpoint, _sent(rng, offer, rng.choice((None, "manifest"))))
