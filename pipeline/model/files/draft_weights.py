"""Finds a model's own draft layer, for multi-token prediction, in its files or in a side file.

The layer is described as one more of the model's, so that the family's own rules read it.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePosixPath

from pipeline.errors import InputError
from pipeline.model.config import EMBEDDING, OUTPUT_NORM, ModelConfig
from pipeline.model.families import find_reader

from .choose import DRAFTER, quant_label
from .gguf_config import GgufKeys
from .gguf_model import GgufFile, parse_gguf
from .reader import Gguf
from .source import Source, holding, missing_file
from .weights import Recipe, Weights, all_ways, plan, some_of

# The tensors around the layer, by their names within it, which are GGUF's.
JOIN = "nextn.eh_proj.weight"
EMBEDDING_NORM, HIDDEN_NORM = "nextn.enorm.weight", "nextn.hnorm.weight"
FINAL_NORM = "nextn.shared_head_norm.weight"
_IN_SAFETENSORS = {  # as DeepSeek and GLM have them in the layer, and as Qwen has them beside it
    JOIN: ("eh_proj.weight", "fc.weight"),
    EMBEDDING_NORM: ("enorm.weight", "pre_fc_norm_embedding.weight"),
    HIDDEN_NORM: ("hnorm.weight", "pre_fc_norm_hidden.weight"),
    FINAL_NORM: ("shared_head.norm.weight", "norm.weight"),
}
_COPIES = re.compile(r"(nextn\.)?(embed_tokens|shared_head[._]head)\..*")  # of the model's ends


def draft_weights(model: Weights) -> Weights | None:
    """None if the model has no such layer. One that cannot be run raises InputError."""
    if found := _within(model):
        return found
    if model.format != "gguf":
        return None
    source, damage = holding(model.source, _is_side_file), None
    for filename in _side_files(model, source):
        try:
            file = _parse(source, filename)
        except InputError as error:
            damage = damage or error
            continue
        with suppress(InputError):  # it is another model's
            if found := _in_side_file(model.config, source, filename, file):
                return found
    if damage:
        raise damage
    return None


def side_weights(model: ModelConfig, source: Source, filename: str) -> Weights | None:
    """From what llama.cpp's converter writes under --mtp. None for any other GGUF."""
    return _in_side_file(model, source, filename, _parse(source, filename))


def _parse(source: Source, filename: str) -> GgufFile:
    if not (blob := source.peek(filename)):
        raise missing_file(source, filename, "a draft layer")
    return parse_gguf(blob)


def _in_side_file(
    model: ModelConfig, source: Source, filename: str, file: GgufFile
) -> Weights | None:
    label = f"{source.label}/{filename}"
    if not any(name.endswith(JOIN) for name in file.tensors) or any(
        name.startswith("blk.0.") for name in file.tensors
    ):
        return None
    architecture = file.metadata.get("general.architecture")
    suffixes = {re.sub(r"^blk\.[0-9]+\.", "", name) for name in file.tensors}
    prefix, rows = f"{architecture}.", model.vocabulary
    rows = file.tensors[EMBEDDING].shape[0] if EMBEDDING in file.tensors else rows
    keys = GgufKeys(file.metadata, label, prefix, suffixes, embedding_rows=rows)
    reader = find_reader(Gguf, architecture, keys)
    config = reader.config(keys)
    if any(getattr(config, n) != getattr(model, n) for n in ("layers", "hidden", "vocabulary")):
        raise InputError(f"{label} holds the draft layer of a model of another shape.")
    homes = dict.fromkeys(file.tensors, filename)
    parse = lambda blob: parse_gguf(blob).tensors  # noqa: E731
    return _within(Weights("gguf", source, reader, config, {}, homes, parse))


def _is_side_file(name: str) -> bool:
    match = DRAFTER.search(name)
    return bool(match and match[2].lower() == "mtp" and name.endswith(".gguf"))


def _side_files(model: Weights, source: Source) -> list[str]:
    """Those whose names begin most like the model's come first, and among those Q8_0."""
    own = PurePosixPath(next(filter(None, model.homes.values()), "")).name.lower()

    def likeness(filename: str) -> tuple[int, bool]:
        name = PurePosixPath(filename).name.lower().removeprefix("mtp-")
        name = name.removesuffix(".gguf").removesuffix(quant_label(name).lower())
        return sum(own.startswith(name[:end]) for end in range(len(name) + 1)), quant_label(
            filename
        ) == "Q8_0"

    return sorted(filter(_is_side_file, source.files()), key=likeness, reverse=True)


def _within(model: Weights) -> Weights | None:
    config, reader, layer = model.config, model.reader, model.config.layers
    stored, is_gguf = _stored_names(model), model.format == "gguf"
    around = {
        name: next(filter(None, map(stored.get, [name] if is_gguf else spellings)), "")
        for name, spellings in _IN_SAFETENSORS.items()
    }
    if not around[JOIN]:
        return None
    if config.width != config.hidden or config.needs_ids or config.logit_cap:
        raise InputError(f"that of {config.architecture} is of another design")

    # It has the last feed-forward part, and the last attention that needs no other layer.
    mixers = [one.mixer for one in config.blocks if one.mixer.source is None]
    mixer = next((one for one in reversed(mixers) if one.cost("f16").position_bytes), mixers[-1])
    config = replace(config, blocks=(*config.blocks, replace(config.blocks[-1], mixer=mixer)))
    prefix, own = reader.layer_prefix.format(layer), config.layer_tensors(layer)
    recipes, missing = plan(reader, config, {prefix + n: s for n, s in stored.items()}.get)
    # Qwen's norms hold 1 less than they multiply by, which the rule of its final norm knows.
    as_norm = next(ways for name, _, ways in all_ways(reader, config) if name == OUTPUT_NORM)[
        0
    ].make
    recipes |= {
        f"blk.{layer}.{name}": Recipe((source,), shape=(config.hidden, 2 * config.hidden))
        if name == JOIN
        else Recipe((source,), as_norm, (config.hidden,))
        for name, source in around.items()
    }
    used = {source for recipe in recipes.values() for source in recipe.sources}
    extra = [
        source
        for name, source in stored.items()
        if not (source in used or _COPIES.fullmatch(name) or re.fullmatch(reader.skipped, source))
    ]
    if lacking := [name for name in own if name in missing] + [n for n in around if not around[n]]:
        raise InputError(f"it lacks {some_of(lacking)}")
    if extra:
        raise InputError(f"it has tensors that are not supported: {some_of(extra)}")
    recipes |= {name: Recipe((name,)) for name in reader.rope_tensors if name in model.homes}
    return replace(model, config=config, recipes=recipes, output_may_be_a_copy=False)


def _stored_names(model: Weights) -> Mapping[str, str]:
    """The first draft layer's tensors: by their names within it -> as stored."""
    layer = model.config.layers
    start = rf"blk\.{layer}\."
    if model.format != "gguf":
        start = (
            rf"(?:model\.|language_model\.)*(?:layers\.{layer}\.|mtp\.layers\.0\.|mtp\.(?!layers))"
        )
    matches = map(re.compile(start + "(.+)").fullmatch, model.scheme.weights_among(model.homes))
    return {model.scheme.plain_name(match[1]): match[0] for match in matches if match}
