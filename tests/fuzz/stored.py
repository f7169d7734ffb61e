"""What pipeline-run writes and reads back. Checksums are made good, so the damage gets past."""

import json
import shutil
import struct
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from pipeline import InputError, Ring, RingError, read_dump
from pipeline.batch import Batch, Commit, Span
from pipeline.cluster.protocol import Restore
from pipeline.cluster.rank.rpc import answer_piece
from pipeline.cluster.weights.cache import Store, list_cache, prune_cache
from pipeline.cluster.weights.listing import Listing
from pipeline.comm.dump import Dump
from pipeline.engine.sessions import read_contents, reading
from pipeline.errors import StateError
from pipeline.model.state.sequences import HEAD_BYTES
from tests import layer_dumps

from .cases import target
from .model_files import listed
from .models import FEW, shard_of
from .mutate import EDGES, damage_bytes, damage_tree

_START = struct.Struct("<8sIII")
_EXTENT = struct.Struct("<3I")


def _sealed(data):
    return data + struct.pack("<I", zlib.crc32(data))


def _with_extent(dump, change):
    at = HEAD_BYTES - _EXTENT.size
    extent = (max(number, 0) & 0xFFFFFFFF for number in change(*_EXTENT.unpack_from(dump, at)))
    return _sealed(dump[:at] + _EXTENT.pack(*extent) + dump[HEAD_BYTES:-4])


def _damage_dumps(rng, dumps):
    """Positions are moved alike in every layer, since layers that disagree are refused early."""
    if rng.random() < 0.5:
        step, moved = rng.choice((-64, -1, 1, 30, 64, rng.choice(EDGES))), rng.choices((0, 1), k=3)
        shift = lambda *extent: (n + step * m for n, m in zip(extent, moved, strict=True))  # noqa: E731
        return [_with_extent(dump, shift) for dump in dumps]
    dumps, layer = list(dumps), rng.randrange(len(dumps))
    dumps[layer] = _sealed(damage_bytes(rng, dumps[layer][:-4], rng.choice((None, HEAD_BYTES))))
    return dumps


@target(StateError)
def layer_states(models, folder):
    """As a rank takes them in, and then goes on from them."""
    seeds = []
    for variant in models.variants:
        checkpoint = models.checkpoint(variant)
        shard, x = shard_of(checkpoint), np.ones((150, checkpoint.config.width), np.float32)
        batch = Batch(0, (Span(0, 0, 150, 0),), commits=(Commit(0, 140),), ids=(1,) * 150)
        shard.forward(batch, x.copy())
        seeds.append((shard, x[:2], list(layer_dumps.dump(shard, 0).values())))

    def feed(rng):
        shard, x, dumps = rng.choice(seeds)
        shard.forget_all()
        for layer, dump in enumerate(dumps := _damage_dumps(rng, dumps)):
            cut = rng.choice((len(dump), rng.randrange(len(dump))))
            for piece in filter(None, (dump[:cut], dump[cut:])):
                if problem := answer_piece(
                    Restore(0, layer, len(dump), piece), SimpleNamespace(shard=shard, leader=None)
                ).problem:
                    raise StateError(problem)
        _, committed, length = _EXTENT.unpack_from(dumps[0], HEAD_BYTES - _EXTENT.size)
        for start in length, committed:
            shard.forward(Batch(0, (Span(0, start, 2, 1),), ids=(1, 1)), x.copy())

    return feed


@target(InputError)
def sessions(models, folder):
    """Through a real ring, which then goes on from the state."""
    path, seeds, rings = folder / "session", [], {}
    for variant in FEW:
        ring = rings[variant] = Ring(models.gguf(variant), threads=1)
        with ring.conversation() as talk:
            talk.generate(list(range(150)), max_tokens=1)
            talk.save(path)
        with reading(path) as (file, header):
            places = read_contents(path, file, 150, ring._engine.config.layers).places
        data = path.read_bytes()
        described = json.loads(data[_START.size :][: _START.unpack_from(data)[2]])
        described["messages"] = [{"role": "user", "content": "Hello"}]
        dumps = [data[at : at + size] for at, size in places]
        seeds.append((variant, data, described, header.tokens, dumps))

    def feed(rng):
        variant, data, described, tokens, dumps = rng.choice(seeds)
        if (way := rng.randrange(5)) == 0:
            described = damage_tree(rng, described)
        elif way == 1:
            tokens = [*tokens[: rng.choice((149, 149, 0, 150))], rng.choice(EDGES) & 0xFFFFFFFF]
        elif way < 4:
            dumps = _damage_dumps(rng, dumps)
        text = json.dumps(described, default=bytes.hex).encode()
        start = _START.pack(*_START.unpack_from(data)[:2], len(text), len(tokens))
        data = _sealed(start + text + np.array(tokens, "<u4").tobytes())
        data += b"".join(struct.pack("<Q", len(dump)) + dump for dump in dumps)
        path.write_bytes(damage_bytes(rng, data, rng.choice((24, None))) if way == 4 else data)
        try:
            with rings[variant].conversation() as talk:
                talk.restore(path)
                for length in 151, 145, 20:
                    talk.generate(list(range(length)), max_tokens=1, temp=0)
        except RingError:
            rings[variant].close()
            rings[variant] = Ring(models.gguf(variant), threads=1)
            raise

    return feed


@target(InputError)
def activation_dumps(models, folder):
    x, path = np.ones((3, 8), np.float32), folder / "send_0.bin"
    Dump(str(folder), 1, 0, 2, "model").write(
        "send", Batch(0, (Span(0, 0, 3, 0),)), x, 96, "f32", 1
    )
    data = path.read_bytes()

    def feed(rng):
        if rng.random() < 0.7:
            path.write_bytes(damage_bytes(rng, data, rng.choice((25, None))))
        else:
            hidden, tokens = rng.choice(EDGES), rng.choice((0, *EDGES))
            size = 4 * hidden * tokens % (1 << 64)
            path.write_bytes(struct.pack("<BQQQ", 0, hidden, tokens, size) + bytes(min(size, 4096)))
        assert read_dump(path).nbytes == path.stat().st_size - 25

    return feed


@target(InputError)
def weight_cache(models, folder):
    """Whatever has become of its files, the cache gives the right bytes or says that it cannot."""
    listing, contents = listed(models.checkpoint("gemma3"))
    entries, root = Listing.parse(listing).entries[1:4], str(folder / "cache")

    def reserved():
        store = Store(root, 1 << 20)
        store.reserve(lease := store.lease(), "0" * 64, "model", entries)
        return store, lease

    def fetch(store):
        for _ in range(2):  # the second time for a part that proves damaged once it is whole
            for digest, have in store.lacking(entries).items():
                entry = next(entry for entry in entries if entry.digest == digest)
                store.write(entry, have, memoryview(contents[digest])[have:])

    def feed(rng):
        shutil.rmtree(root, ignore_errors=True)
        neighbour, held = reserved()
        for entry, size in zip(entries[:2], (entries[0].size, 100), strict=True):
            neighbour.write(entry, 0, memoryview(contents[entry.digest])[:size])
        cache = neighbour.folder
        for kind in rng.sample((cache.entries, cache.parts, cache.models, cache.leases), 2):
            _damage_file(rng, next(path for path in kind.iterdir() if path.suffix != ".lock"))
        if rng.random() < 0.5:
            neighbour.close()
        store = None
        try:
            list_cache(root)
            store, lease = reserved()
            if rng.random() < 0.8:
                fetch(store)
            for entry in entries:
                assert store.claim(lease, entry).read_bytes() == contents[entry.digest]
            prune_cache(root, 1)
        finally:
            for one in filter(None, (neighbour, store)):
                one.close()
            del held

    return feed


def _damage_file(rng, path: Path):
    data = path.read_bytes()
    if path.suffix == ".json" and rng.random() < 0.8:
        path.write_text(json.dumps(damage_tree(rng, json.loads(data)), default=bytes.hex))
    else:
        path.write_bytes(damage_bytes(rng, data))
