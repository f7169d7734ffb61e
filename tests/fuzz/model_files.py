"""Models as files and as a head lists them. One that opens is also loaded and run."""

import json
import shutil
import struct

import gguf
import msgpack

from pipeline import InputError, WireError
from pipeline.batch import Batch, Span
from pipeline.cluster.weights.listing import Listing, Received, make_listing
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.files.blob import local_blob
from pipeline.model.files.gguf_model import parse_gguf
from pipeline.model.tokenizer import load_tokenizer

from .cases import target
from .models import shard_of
from .mutate import damage_bytes, damage_tree


def run(checkpoint):
    shard = shard_of(checkpoint)
    try:
        ends = shard.load_ends()
        for span in Span(0, 0, 3, 3), Span(0, 3, 1, 1):
            batch = Batch(0, (span,), ids=(0,) * span.tokens)
            ends.logits(shard.forward(batch, ends.embed(batch.ids)))
    finally:
        shard.close()


def gguf_parts(path):
    """The metadata, each tensor's [sides, type, offset], and the bytes after the header."""
    file = parse_gguf(local_blob(path))
    start = min(tensor.offset for tensor in file.tensors.values())
    tensors = {
        name: [at.shape[::-1], gguf.GGMLQuantizationType[at.type].value, at.offset - start]
        for name, at in file.tensors.items()
    }
    return dict(file.metadata), tensors, path.read_bytes()[start:]


def gguf_header(metadata, tensors):
    """Leaves out any entry that GGUF has no way to say."""
    keys, entries = _packable(_key, metadata), _packable(_tensor, tensors)
    header = b"".join([struct.pack("<4sIQQ", b"GGUF", 3, len(entries), len(keys)), *keys, *entries])
    return header + bytes(-len(header) % 32)


def _packable(pack, entries):
    packed = []
    for name, value in entries.items() if isinstance(entries, dict) else ():
        try:
            packed.append(_value(name)[1] + pack(value))
        except (TypeError, ValueError, struct.error):
            continue
    return packed


def _key(value):
    kind, data = _value(value)
    return struct.pack("<I", kind) + data


def _tensor(entry):
    sides, kind, offset = entry
    return struct.pack(f"<I{len(sides)}QIQ", len(sides), *sides, kind, offset)


def _value(value):
    match value:
        case bool():
            return 7, struct.pack("<?", value)
        case int():
            return (11, struct.pack("<q", value)) if value < 1 << 63 else (10, b"\xff" * 8)
        case float():
            return 12, struct.pack("<d", value)
        case str() | bytes():
            data = value.encode() if isinstance(value, str) else value
            return 8, struct.pack("<Q", len(data)) + data
        case list():
            items = [_value(item) for item in value]
            kind = items[0][0] if items else 4
            alike = [data for own, data in items if own == kind]
            return 9, struct.pack("<IQ", kind, len(alike)) + b"".join(alike)
    raise TypeError


@target(InputError)
def gguf_files(models, folder):
    seeds, path = [gguf_parts(models.gguf(name)) for name in models.variants], folder / "a.gguf"

    def feed(rng):
        metadata, tensors, data = rng.choice(seeds)
        if (way := rng.random()) < 0.6:
            header = gguf_header(damage_tree(rng, metadata), tensors)
        elif way < 0.75:
            header = gguf_header(metadata, damage_tree(rng, tensors))
        else:
            header = damage_bytes(rng, gguf_header(metadata, tensors), rng.choice((None, 40, 1000)))
        path.write_bytes(header + data)
        checkpoint = open_checkpoint(str(path))
        tokenizer = load_tokenizer(checkpoint)
        for token in tokenizer.encode("The sky, é."):
            tokenizer.token_bytes(token)
        run(checkpoint)

    return feed


def _json(tree):
    return json.dumps(tree, default=bytes.hex).encode()


@target(InputError)
def safetensors_files(models, folder):
    def feed(rng):
        source = models.folder / rng.choice(models.variants)
        config, data = source / "config.json", (source / "model.safetensors").read_bytes()
        shutil.copy(config, folder)
        end = 8 + int.from_bytes(data[:8], "little")
        if (way := rng.random()) < 0.6:
            tree = damage_tree(rng, json.loads(config.read_bytes()))
            (folder / "config.json").write_bytes(_json(tree))
        elif way < 0.85:
            header = _json(damage_tree(rng, json.loads(data[8:end])))
            data = struct.pack("<Q", len(header)) + header + data[end:]
        else:
            data = damage_bytes(rng, data, rng.choice((16, end)))
        (folder / "model.safetensors").write_bytes(data)
        run(open_checkpoint(str(folder)))

    return feed


def listed(checkpoint):
    """A whole model's listing, and the bytes of each entry."""
    names = checkpoint.end_tensors() + checkpoint.layer_tensors(range(checkpoint.config.layers))
    listing, contents = make_listing(checkpoint, names)
    return listing, {
        digest: b"".join(part.tobytes() for part in one.read(0, one.size))
        for digest, one in contents.items()
    }


@target(WireError, InputError)
def listings(models, folder):
    seeds = []
    for variant in models.variants:
        for path in models.gguf(variant), models.folder / variant:
            listing, entries = listed(open_checkpoint(str(path)))
            seeds.append(listing)
            for digest, data in entries.items():
                (folder / digest).write_bytes(data)

    def claim(entry):
        """As the cache does, which has only entries of the listed size."""
        path = folder / entry.digest
        if not path.exists() or path.stat().st_size != entry.size:
            raise InputError("it was never sent")
        return path

    def feed(rng):
        tree = msgpack.unpackb(payload := rng.choice(seeds))
        if (way := rng.random()) < 0.5:
            payload = msgpack.packb(tree | {"config": damage_tree(rng, tree["config"])})
        else:
            payload = (
                msgpack.packb(damage_tree(rng, tree)) if way < 0.9 else damage_bytes(rng, payload)
            )
        run(Received(Listing.parse(payload), folder, claim))

    return feed
