"""A model in one GGUF file, or split into parts of which only the first has the metadata."""

import re
from collections.abc import Mapping

from pipeline.errors import InputError
from pipeline.model.architectures import (
    EMBEDDING,
    OUTPUT,
    ROPE_FREQS,
    Architecture,
    find_architecture,
)
from pipeline.model.config import ModelConfig
from pipeline.model.files.blob import Blob, TensorInfo
from pipeline.model.files.gguf_config import config_from_gguf
from pipeline.model.files.gguf_file import GgufFile, parse_gguf
from pipeline.model.files.hub_client import HubUnreachable
from pipeline.model.files.settings import Settings
from pipeline.model.files.source import Source, missing_file
from pipeline.model.files.weights import (
    Home,
    Weights,
    check_tensor_set,
    in_layers,
    required_tensors,
    some_of,
)

PART = re.compile(r"(?P<stem>.*)-(?P<number>[0-9]{5})-of-(?P<count>[0-9]{5})\.gguf")


def first_part(filename: str) -> str:
    match = PART.fullmatch(filename)
    return f"{match['stem']}-00001-of-{match['count']}.gguf" if match else filename


def open_gguf(source: Source, filename: str) -> Weights:
    """`filename` is the whole model or any one of its parts."""
    parts = _read_parts(source, filename)
    first_name, first = next(iter(parts.items()))
    if first is None:
        raise missing_file(source, first_name, "the metadata that every rank needs")
    label = f"{source.label}/{first_name}"
    architecture = find_architecture(first.metadata.get("general.architecture"), label)
    homes: dict[str, Home] = {}
    embedding_rows = None
    for shard, part in parts.items():
        for name, tensor in part.tensors.items() if part else ():
            if name in homes:
                raise _mixed_parts(f"{name[:80]} is in both {homes[name].shard} and {shard}")
            homes[name] = Home(shard, name)
            if name == EMBEDDING:
                embedding_rows = tensor.shape[0]
    config = config_from_gguf(first.metadata, architecture, label, embedding_rows)

    unseen = tuple(shard for shard, part in parts.items() if part is None)
    total = Settings(first.metadata, label).integer("split.tensors.count", len(homes), low=0)
    seen = set(homes)
    if unseen:
        homes |= {
            name: Home(None, name) for name in _infer_unseen(architecture, config, seen, total)
        }
    biases = in_layers(range(config.layers), architecture.layer_biases)
    required = required_tensors(architecture, config)
    check_tensor_set(homes, required, [OUTPUT, ROPE_FREQS, *biases], label)
    if len(homes) != total and unseen:
        raise InputError(
            f"The parts of {label} that are here do not show which tensors the model has. "
            f"Fetch those with this rank's layers, from among {some_of(unseen)}."
        )
    if len(homes) != total and len(parts) > 1:
        raise _mixed_parts(f"{label} counts {total} tensors, but its parts hold {len(homes)}")
    return Weights("gguf", source, architecture, config, homes, _tensors, first.metadata, unseen)


def _tensors(blob: Blob) -> Mapping[str, TensorInfo]:
    return parse_gguf(blob).tensors


def _read_parts(source: Source, filename: str) -> dict[str, GgufFile | None]:
    """Every part's header in order, or None where it is out of reach."""
    match = PART.fullmatch(filename)
    blob = source.peek(filename)
    if blob is None:
        raise missing_file(source, filename, "the metadata that every rank needs")
    given = parse_gguf(blob)
    count = Settings(given.metadata, blob.label).integer("split.count", 0, low=0, high=99999)
    if count <= 1:
        return {filename: given}
    if not match or int(match["count"]) != count or not 1 <= int(match["number"]) <= count:
        raise InputError(
            f"{blob.label} is one of {count} parts, which are found by their names. "
            f"Name them NAME-00001-of-{count:05}.gguf and so on."
        )
    parts: dict[str, GgufFile | None] = {}
    for index in range(count):
        name = f"{match['stem']}-{index + 1:05}-of-{count:05}.gguf"
        part = parts[name] = given if name == filename else _read_part(source, name)
        if part and [part.metadata.get(f"split.{key}") for key in ("no", "count")] != [
            index,
            count,
        ]:
            raise _mixed_parts(f"{name} in {source.label} is not part {index + 1} of {count}")
    return parts


def _read_part(source: Source, filename: str) -> GgufFile | None:
    try:
        blob = source.peek(filename)
        return None if blob is None or blob.is_lfs_pointer() else parse_gguf(blob)
    except HubUnreachable:  # the parts on disk may be all that this rank needs
        return None


def _mixed_parts(what: str) -> InputError:
    return InputError(f"{what}. The parts are from different splits; download them again.")


def _infer_unseen(
    architecture: Architecture, config: ModelConfig, seen: set[str], total: int
) -> list[str]:
    """The tensors in the absent parts, given that all layers are alike and `total` in all.

    When one tensor is left over, it is taken for the output matrix rather than for `rope_freqs`,
    which llama.cpp writes ahead of the layers. A wrong guess cannot give wrong text: the head
    then asks for the absent parts, and with them it knows the tensor set that workers must match.
    """
    layers = range(config.layers)
    names = required_tensors(architecture, config)
    for suffix in architecture.layer_biases:
        if not seen.isdisjoint(biases := in_layers(layers, [suffix])):
            names += biases
    names = [name for name in names if name not in seen]
    left_over = max(0, total - len(seen) - len(names))
    return names + [name for name in (OUTPUT, ROPE_FREQS) if name not in seen][:left_over]
