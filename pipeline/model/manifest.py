"""A model's identity, by which ranks make sure that they hold the same weights.

A manifest is plain data:

    {"format": "gguf", "config": {"layers": 32, "blk.0.mixer.heads": 8, ...}, "tensors": {...}}

Each tensor's entry says what the describing rank knows of it:

    {"file": NAME, "file_sha256": HEX}    the hub's digest of the whole file that holds it
    {"type": "Q8_0", "sha256": HEX}       the digest of its stored bytes
    {}                                    nothing: its shard is neither here nor on the hub

A tensor made from several pieces or files has the digest of their digests.
The verifying rank hashes its own bytes in whichever way the entry asks.
"""

import hashlib
import json
import reprlib
import threading
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import is_dataclass
from functools import cache
from pathlib import Path
from typing import Any

from pipeline.errors import PipelineError, WireError

from .checkpoint import Checkpoint
from .config import OUTPUT, stated_fields
from .files.digests import Span, file_digest, span_digests
from .files.weights import some_of
from .lora.adapters import adapted_hash

_REMEDY = "Give every rank the same model files."
_ENTRY_KEYS: tuple[set[str], ...] = ({"file", "file_sha256"}, {"type", "sha256"}, set())
_HASHING = threading.Lock()  # threads that ask at once must not each read the whole model


class ModelMismatch(PipelineError):
    """This rank's model is not the one that the manifest describes."""


def describe(checkpoint: Checkpoint, names: Iterable[str]) -> dict[str, Any]:
    """The manifest for these tensors. Downloads none of them."""
    published = cache(checkpoint.published_sha256)
    tensors: dict[str, dict[str, str]] = {}
    for name in names:
        shards = checkpoint.shards(name)
        digest = combined(map(published, shards))
        tensors[name] = {"file": some_of(shards), "file_sha256": digest} if digest else {}
        tensors[name] = checkpoint.first_seen.get(name, tensors[name])
    local = [name for name, entry in tensors.items() if not entry and checkpoint.is_on_disk(name)]
    tensors |= hash_tensors(checkpoint, local)
    return {"format": checkpoint.format, "config": _config_fields(checkpoint), "tensors": tensors}


def model_hash(checkpoint: Checkpoint) -> str:
    """The digest of the whole model's manifest, whatever its files are called.

    The first call for a local model reads all of it. One for a hub model downloads nothing.
    """
    if checkpoint.base and checkpoint.adapters and checkpoint.known_hash is None:
        base = model_hash(checkpoint.base)
        checkpoint.known_hash = adapted_hash(base, checkpoint.adapters.digest)
    if checkpoint.known_hash is None:
        with _HASHING:
            layers = checkpoint.layer_tensors(range(checkpoint.config.layers))
            # Whether that is a copy shows only after a download. No state or worker depends on it.
            unknown = (OUTPUT,) if checkpoint.weights.output_may_be_a_copy else ()
            ends = [name for name in checkpoint.end_tensors() if name not in unknown]
            manifest = describe(checkpoint, ends + layers)
        for entry in manifest["tensors"].values():
            entry.pop("file", None)
        text = json.dumps(manifest, sort_keys=True)
        checkpoint.known_hash = hashlib.sha256(text.encode()).hexdigest()
    return checkpoint.known_hash


def check_config(checkpoint: Checkpoint, expected: object) -> None:
    """Raise ModelMismatch if the format or config differs. Reads and downloads no weights."""
    theirs = _field(expected, "format", str)
    if theirs != checkpoint.format:
        raise ModelMismatch(f"The models differ in {_both('format', checkpoint.format, theirs)}.")
    ours, theirs = _config_fields(checkpoint), _field(expected, "config", dict)
    differences = []
    for key in ours | theirs:
        value = list(theirs[key]) if isinstance(theirs.get(key), tuple) else theirs.get(key)
        if key not in ours or ours[key] != value:
            differences.append(_both(key if key in ours else _shown(key), ours.get(key), value))
    if differences:
        more = f"; and {len(differences) - 4} more" if len(differences) > 4 else ""
        raise ModelMismatch(f"The models differ in {'; '.join(differences[:4])}{more}. {_REMEDY}")


def verify(checkpoint: Checkpoint, names: Iterable[str], expected: object) -> list[str]:
    """Hold these tensors to the manifest, and return those for which it has no digest.

    Fetches their shards if need be. Raises ModelMismatch at the first difference.
    """
    check_config(checkpoint, expected)
    entries = _entries(list(names), expected)
    checkpoint.fetch(entries)
    digest_of = cache(file_digest)
    for name, entry in entries.items():
        if "file_sha256" in entry:
            found = {path: digest_of(path) for path in checkpoint.files(name)}
            checkpoint.check_unchanged(found)
            if combined(found.values()) != entry["file_sha256"]:
                raise _other_file(checkpoint, name, found, entry)
    hashed = hash_tensors(checkpoint, [name for name in entries if "sha256" in entries[name]])
    for name, ours in hashed.items():
        for key, label in (("type", "type"), ("sha256", "SHA-256")):
            if ours[key] != entries[name][key]:
                difference = _both(f"the {label} of {name}", ours[key], entries[name][key])
                where = f"Here it is in {checkpoint.locate(name)[0]}"
                raise ModelMismatch(f"The weights differ in {difference}. {where}. {_REMEDY}")
    return [name for name, entry in entries.items() if not entry]


def remember(checkpoint: Checkpoint, entries: dict[Any, Any]) -> None:
    """Take a worker's entries for tensors that the head lacks, and hold every rank to them."""
    for name, entry in entries.items():
        if not _is_entry(entry) or "sha256" not in entry:
            raise WireError("a tensor's digest is malformed")
        checkpoint.first_seen.setdefault(name, entry)


def verify_download(checkpoint: Checkpoint, names: Iterable[str]) -> None:
    """The head's own check, against digests that did not come from its own files."""
    published = cache(checkpoint.published_sha256)
    known = [
        name
        for name in names
        if name in checkpoint.first_seen or combined(map(published, checkpoint.shards(name)))
    ]
    verify(checkpoint, known, describe(checkpoint, known))


def _config_fields(checkpoint: Checkpoint) -> dict[str, Any]:
    """The config as a flat map. A layer like an earlier one is only that layer's number."""
    config = checkpoint.config
    flat = {"layers": config.layers} | _flat(config, "")
    del flat["blocks"]
    if (scheme := checkpoint.weights.scheme).is_packed:  # GPTQ's two kinds store the same bytes
        flat["quantisation"] = scheme.method
    for layer, block in enumerate(config.blocks):
        first = config.blocks.index(block)
        flat |= _flat(block, f"blk.{layer}.") if first == layer else {f"blk.{layer}.like": first}
    return flat


def _flat(config: Any, prefix: str) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in stated_fields(config).items():
        key = prefix + name
        if is_dataclass(value):
            flat |= _flat(value, f"{key}.")
        else:
            flat[key] = list(value) if isinstance(value, tuple) else value
    return flat


def combined(digests: Iterable[str | None]) -> str:
    """One digest for several. Empty if any is unknown."""
    known = [digest or "" for digest in digests]
    if not known or not all(known):
        return ""
    return known[0] if len(known) == 1 else hashlib.sha256("".join(known).encode()).hexdigest()


def hash_tensors(checkpoint: Checkpoint, names: list[str]) -> dict[str, dict[str, str]]:
    """Entries with the digests of the tensors' own bytes. Fetches their shards if need be."""
    pieces = {name: checkpoint.pieces(name) for name in names}
    spans: dict[Path, list[Span]] = defaultdict(list)
    for places in pieces.values():
        for path, piece in places:
            spans[path].append((piece.offset, piece.size))
    checkpoint.check_unchanged(spans)  # rather than hash a whole new file first
    digests = {path: span_digests(path, spans[path]) for path in spans}
    checkpoint.check_unchanged(spans)
    return {
        name: {
            "type": places[0][1].type,
            "sha256": combined(digests[path][at.offset, at.size] for path, at in places),
        }
        for name, places in pieces.items()
    }


def _entries(names: list[str], expected: object) -> dict[str, dict[str, str]]:
    """The manifest's entries, once they are well formed and for exactly these tensors."""
    theirs, ours = _field(expected, "tensors", dict), set(names)
    if theirs.keys() != ours:
        here = some_of([name for name in names if name not in theirs]) or "none"
        there = some_of([_shown(name) for name in theirs if name not in ours]) or "none"
        raise ModelMismatch(
            f"The models have different tensors. Only here: {here}. Only on the head: {there}."
        )
    for name, entry in theirs.items():
        if not _is_entry(entry):
            raise _malformed(f"the entry for {name}")
    return {name: theirs[name] for name in names}


def _is_entry(entry: object) -> bool:
    return (
        isinstance(entry, dict)
        and entry.keys() in _ENTRY_KEYS
        and all(isinstance(value, str) for value in entry.values())
    )


def _other_file(
    checkpoint: Checkpoint, name: str, found: dict[Path, str], entry: dict[str, str]
) -> ModelMismatch:
    shards = checkpoint.shards(name)
    published = [checkpoint.published_sha256(shard) for shard in shards]
    remedy = _REMEDY
    if combined(published) == entry["file_sha256"]:
        damaged = [str(path.resolve()) for path in found if found[path] not in published]
        remedy = f"The download is damaged: delete {', '.join(damaged)}."
    return ModelMismatch(
        f"The weights differ: {name} is in {some_of(shards)} with SHA-256 "
        f"{combined(found.values())} here, but in the hub's {_shown(entry['file'])} with "
        f"{_shown(entry['file_sha256'])} on the head. {remedy}"
    )


def _field(manifest: object, key: str, kind: type) -> Any:
    if not isinstance(manifest, dict) or not isinstance(manifest.get(key), kind):
        raise _malformed(f"its {key}")
    return manifest[key]


def _malformed(where: str) -> ModelMismatch:
    return ModelMismatch(
        f"The head's manifest is malformed in {where}. Run the same version on every rank."
    )


def _both(what: str, ours: object, theirs: object) -> str:
    return f"{what}: {_shown(ours)} here, {_shown(theirs)} on the head"


def _shown(value: object) -> str:
    """A peer's value, short and free of control characters."""
    short = reprlib.Repr()
    short.maxstring, short.maxlist, short.maxlevel = 100, 128, 1
    return short.repr(value)[:600]
