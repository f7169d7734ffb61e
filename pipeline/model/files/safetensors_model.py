"""A model in transformers' layout: config.json, and safetensors in one file or in shards.

The safetensors library maps the whole file, does not tell offsets, and cannot read a header that
is still on the hub. So the header, which is only a length and a JSON object, is parsed here.
"""

import json
import math
import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from pipeline.errors import InputError
from pipeline.kernels.block_types import BLOCKS
from pipeline.model.config import EMBEDDING, OUTPUT
from pipeline.model.families import find_reader

from .blob import Blob, TensorInfo, local_blob, read_json
from .reader import Safetensors
from .scheme import read_scheme
from .source import Source, missing_file, stays_inside
from .transformers_config import JsonKeys
from .weights import Weights, check_tensor_set, plan

_MAX_HEADER = 100_000_000  # the format's own limit
VALUE_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "I64": 8, "I32": 4, "U32": 4, "I8": 1, "U8": 1}
VALUE_BYTES |= {"F8_E4M3": 1, "F8_E5M2": 1, "F8_E8M0": 1}
_IN_LAYER = re.compile(r"model\.layers\.([0-9]{1,9})\.(.+)")
# How multimodal checkpoints name their text model, and what a text-only one has there.
_TEXT_PREFIXES = {
    "model.language_model.model.": "model.",
    "model.language_model.": "model.",
    "model.text_model.": "model.",
    "language_model.": "",
    "backbone.": "model.",
    "layers.": "model.layers.",
}
# A vision tower beside a text model with no prefix, the layers that draft further tokens, and a
# constant that old files saved.
_NOT_RUN = re.compile(r"(model\.)?(visual|mtp)\..*|.*rotary_emb\.inv_freq")
_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_MODELOPT = "hf_quant_config.json"  # the only place where its early releases give their scheme


def is_safetensors(blob: Blob) -> bool:
    if blob.size < 9:
        return False
    start = blob.read(0, 9)
    return start[8:] == b"{" and int.from_bytes(start[:8], "little") <= _MAX_HEADER


def parse_safetensors(blob: Blob) -> dict[str, TensorInfo]:
    """Where each tensor lies. Raises InputError unless the file is long enough for them all."""
    if not is_safetensors(blob):
        blob.refuse_lfs_pointer()
        raise InputError(f"{blob.label} is not a safetensors file. Download it again.")
    data = 8 + int.from_bytes(blob.read(0, 8), "little")
    blob.require(data)
    text = blob.read(8, data - 8)
    try:
        entries = json.loads(text)
        entries.pop("__metadata__", None)
        tensors = {name: _tensor(entry, data) for name, entry in entries.items()}
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise InputError(f"{blob.label} has a damaged header. Download it again.") from error
    blob.require(max((tensor.offset + tensor.size for tensor in tensors.values()), default=0))
    return tensors


def _tensor(entry: Any, data: int) -> TensorInfo:
    kind, shape, (start, stop) = str(entry["dtype"]), tuple(entry["shape"]), entry["data_offsets"]
    if any(type(number) is not int or number < 0 for number in (*shape, start, stop - start)):
        raise ValueError("a size is not a whole number")
    if kind in VALUE_BYTES and math.prod(shape) * VALUE_BYTES[kind] != stop - start:
        raise ValueError("a shape and its offsets disagree")
    if kind in BLOCKS and BLOCKS[kind].columns > 1:
        raise ValueError("safetensors has no types of blocks")
    return TensorInfo(kind, shape, data + start, stop - start)


def find_entry(files: Collection[str]) -> str | None:
    """The file that names the model's tensors: its only weight file, or its index."""
    shards = [name for name in files if re.fullmatch(r"(?!\._)[^/]*\.safetensors", name)]
    if _SINGLE in files:
        return _SINGLE
    if _INDEX in files or any("-of-" in name for name in shards):
        return _INDEX
    return shards[0] if len(shards) == 1 else None


def open_safetensors(source: Source, entry: str) -> Weights:
    label, values = source.label, _read_json(source, "config.json", "the model's shape")
    if not values.get("quantization_config") and _MODELOPT in source.files():
        values["quantization_config"] = _read_json(source, _MODELOPT, "its quantisation")
    reader, keys = text_model(values, label)
    scheme = read_scheme(keys, reader.schemes)
    config = reader.config(keys)
    homes = _weight_map(source, entry)
    scheme = scheme.with_sides(homes)
    multimodal = isinstance(values.get("text_config"), dict)
    drafts = range(config.layers, config.layers + keys.draft_layers)
    names = {
        scheme.plain_name(name): stored
        for name, stored in _text_names(scheme.weights_among(homes), multimodal).items()
        if not _NOT_RUN.fullmatch(name)
        and not ((match := _IN_LAYER.fullmatch(name)) and int(match[1]) in drafts)
    }
    recipes, missing = plan(reader, config, names.get)
    twice = False
    # The files decide, as in transformers: a stored output matrix is used whatever the flag says.
    is_tied = keys.get("tie_word_embeddings") or values.get("tie_word_embeddings")
    if not is_tied and OUTPUT in missing and source.fetch("modules.json"):
        del missing[OUTPUT]  # it only makes embeddings
    if is_tied:
        missing.pop(OUTPUT, None)
        if OUTPUT in recipes and EMBEDDING in missing:  # stored under the other name
            del missing[EMBEDDING]
            recipes[EMBEDDING] = recipes.pop(OUTPUT)
        twice = OUTPUT in recipes and not multimodal  # whose two levels may disagree on the flag
    used = {stored for recipe in recipes.values() for stored in recipe.sources}
    scheme = scheme.with_spare_biases(set(names.values()) - used)
    check_tensor_set(scheme.weights_among(names.values()), recipes, missing, reader, label)
    return Weights(
        *("safetensors", source, reader, config, recipes, homes, parse_safetensors),
        scheme=scheme,
        output_may_be_a_copy=twice,
    )


def text_model(values: dict[str, Any], label: str) -> tuple[Safetensors, JsonKeys]:
    """The reader for a config.json, and the settings of its text model with their defaults."""
    if isinstance(text := values.get("text_config"), dict):
        outer = ("model_type", "quantization_config", "quantization")
        values = {key: values[key] for key in outer if key in values} | {
            key: value for key, value in text.items() if key not in outer or value
        }
    keys = JsonKeys(values, label)
    reader = find_reader(Safetensors, values.get("model_type"), keys)
    return reader, replace(keys, values={**reader.defaults, **values})


def _text_names(names: list[str], multimodal: bool) -> dict[str, str]:
    """The text model's tensors: as a text-only checkpoint would name them -> as stored."""
    if "embed_tokens.weight" in names:  # saved without its head, as embedding models are
        return {n if n.startswith("lm_head.") else f"model.{n}": n for n in names}
    for prefix, plain in _TEXT_PREFIXES.items():
        inside = {plain + n.removeprefix(prefix): n for n in names if n.startswith(prefix)}
        if inside:  # then all else is another modality's
            rest = (n for n in names if not n.startswith(prefix))
            return inside | {n: n for n in rest if not multimodal or n.startswith("lm_head.")}
    return {name: name for name in names}


def _weight_map(source: Source, entry: str) -> dict[str, str]:
    """Stored tensor name -> shard."""
    if entry != _INDEX:
        blob = source.peek(entry)
        if blob is None:
            raise missing_file(source, entry, "the weights")
        return dict.fromkeys(parse_safetensors(blob), entry)
    shards = _read_json(source, _INDEX, "the list of shards").get("weight_map")
    if not isinstance(shards, dict) or not all(
        isinstance(shard, str) and stays_inside(shard) for shard in shards.values()
    ):
        raise InputError(
            f"{_INDEX} of {source.label} does not map tensors to files in the model's folder. "
            "Download it again."
        )
    # A clone that pulled only this rank's shards has Git LFS pointers in place of the others.
    blobs = [local_blob(path) for shard in {*shards.values()} if (path := source.on_disk(shard))]
    for blob in [blob for blob in blobs if not blob.is_lfs_pointer()] or blobs:
        parse_safetensors(blob)
    return shards


def _read_json(source: Source, filename: str, holds: str) -> dict[str, Any]:
    path = source.fetch(filename)
    if path is None:
        raise missing_file(source, filename, holds)
    return read_json(path)
