"""A model in one GGUF file, or split into parts of which only the first has the metadata."""

import re
from collections.abc import Callable, Collection, Mapping

from pipeline.errors import InputError
from pipeline.model.config import EMBEDDING, OUTPUT, ModelConfig
from pipeline.model.families import find_reader

from .blob import Blob, TensorInfo
from .gguf_config import GgufKeys
from .gguf_file import GgufFile, parse_gguf
from .hub_client import HubUnreachable
from .reader import Gguf
from .settings import Settings
from .source import Source, missing_file
from .weights import Recipe, Weights, check_tensor_set, plan, some_of

_IN_LAYER = re.compile(r"blk\.([0-9]{1,9})\.(.+)")
PART = re.compile(r"(?P<stem>.*)-(?P<number>[0-9]{5})-of-(?P<count>[0-9]{5})\.gguf")


def first_part(filename: str) -> str:
    match = PART.fullmatch(filename)
    return f"{match['stem']}-00001-of-{match['count']}.gguf" if match else filename


def open_gguf(source: Source, filename: str) -> Weights:
    """Open a model, of which `filename` is the whole or any one part."""
    parts = _read_parts(source, filename)
    first_name, first = next(iter(parts.items()))
    if first is None:
        raise missing_file(source, first_name, "the metadata that every rank needs")
    label = f"{source.label}/{first_name}"
    homes, embedding_rows = _homes(parts)
    in_layers = {name: match for name in homes if (match := _IN_LAYER.fullmatch(name))}
    architecture = first.metadata.get("general.architecture")
    suffixes = {in_layers[name][2] if name in in_layers else name for name in homes}
    keys = GgufKeys(
        first.metadata, label, f"{architecture}.", suffixes, embedding_rows=embedding_rows
    )
    reader = find_reader(Gguf, architecture, keys)
    config = reader.config(keys)

    unseen = tuple(shard for shard, part in parts.items() if part is None)
    total = Settings(first.metadata, label).integer("split.tensors.count", len(homes), low=0)
    recipes, missing = plan(reader, config, _finder(homes, config, suffixes if unseen else set()))
    optional = {OUTPUT: missing.pop(OUTPUT)} if OUTPUT in missing else {}
    for name in reader.rope_tensors:
        (recipes if name in homes else optional)[name] = Recipe((name,))
    drafts = range(config.layers, config.layers + keys.draft_layers)
    run = [name for name in homes if name not in in_layers or int(in_layers[name][1]) not in drafts]
    if unseen:
        # Tensors that are not run cannot be counted, and then only the output matrix is guessed.
        countable = not drafts and not any(re.fullmatch(reader.skipped, name) for name in homes)
        optional = {name: optional[name] for name in optional if countable or name == OUTPUT}
        recipes, missing = recipes | missing, {}
        _assume_unseen(homes, recipes, optional, total)
        if len(homes) > total or (len(homes) < total and countable):
            check_tensor_set(run, recipes, missing, reader, label)  # the likelier cause
            raise InputError(
                f"The parts of {label} that are here do not show which tensors the model has. "
                f"Fetch those with this rank's layers, from among {some_of(unseen)}."
            )
    check_tensor_set(run, recipes, missing, reader, label)
    if len(homes) != total and len(parts) > 1 and not unseen:
        raise _mixed_parts(f"{label} counts {total} tensors, but its parts hold {len(homes)}")
    return Weights("gguf", source, reader, config, recipes, homes, _tensors, first.metadata, unseen)


def _homes(parts: Mapping[str, GgufFile | None]) -> tuple[dict[str, str | None], int]:
    """The part that holds each tensor, and the embedding's rows or 0."""
    homes: dict[str, str | None] = {}
    embedding_rows = 0
    for shard, part in parts.items():
        for name, tensor in part.tensors.items() if part else ():
            if name in homes:
                raise _mixed_parts(f"{name[:80]} is in both {homes[name]} and {shard}")
            homes[name] = shard
            if name == EMBEDDING:
                embedding_rows = tensor.shape[0]
    return homes, embedding_rows


def _finder(
    homes: Collection[str], config: ModelConfig, elsewhere: set[str]
) -> Callable[[str], str | None]:
    """Absent parts are taken to hold for their layers what other layers have `elsewhere`.

    A name that the config asks for needs no such evidence, and may mean another thing in another
    kind of layer. Only biases can be asked for and still be absent.
    """
    asked = {name for block in config.blocks for name in block.tensors(config.hidden)}
    assumed = {name for name in elsewhere if name not in asked or name.endswith(".bias")}

    def find(name: str) -> str | None:
        match = _IN_LAYER.fullmatch(name)
        return name if name in homes or (match and match[2] in assumed) else None

    return find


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


def _assume_unseen(
    homes: dict[str, str | None],
    recipes: dict[str, Recipe],
    optional: dict[str, Recipe],
    total: int,
) -> None:
    """Add what the absent parts must hold, and as many optional tensors as `total` leaves room for.

    When one tensor is left over, it is taken for the output matrix rather than for `rope_freqs`,
    which llama.cpp writes ahead of the layers. A wrong guess cannot give wrong text: the head
    then asks for the absent parts, and with them it knows the tensor set that workers must match.
    """
    for recipe in recipes.values():
        for stored in recipe.sources:
            homes.setdefault(stored, None)
    for name in list(optional)[: max(0, total - len(homes))]:
        recipes[name], homes[name] = optional[name], None
