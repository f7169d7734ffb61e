"""A model in transformers' layout: config.json, and safetensors in one file or in shards."""

import json
import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from pipeline.errors import InputError
from pipeline.model.config import EMBEDDING, OUTPUT
from pipeline.model.families import find_reader
from pipeline.model.files.blob import local_blob
from pipeline.model.files.fp8 import ACTIVATION_SCALES, read_scheme
from pipeline.model.files.reader import Safetensors
from pipeline.model.files.safetensors_file import parse_safetensors
from pipeline.model.files.source import Source, missing_file, stays_inside
from pipeline.model.files.transformers_config import JsonKeys
from pipeline.model.files.weights import Weights, check_tensor_set, plan

_IN_LAYER = re.compile(r"model\.layers\.([0-9]{1,9})\.(.+)")
# How multimodal checkpoints name their text model, and what a text-only one has there.
_TEXT_PREFIXES = {
    "model.language_model.": "model.",
    "language_model.model.": "model.",
    "language_model.lm_head.": "lm_head.",
}
# Other modalities, the layers that draft further tokens, and a constant that old files saved.
_NOT_RUN = re.compile(
    r"(model\.)?(vision_tower|vision_model|visual|multi_modal_projector|image_newline|mtp)(\..*)?"
    r"|.*rotary_emb\.inv_freq"
)
_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


def find_entry(files: Collection[str]) -> str | None:
    """The file that names the model's tensors: its only weight file, or its index."""
    shards = [name for name in files if name.endswith(".safetensors") and "/" not in name]
    if _SINGLE in files:
        return _SINGLE
    if _INDEX in files or any("-of-" in name for name in shards):
        return _INDEX
    return shards[0] if len(shards) == 1 else None


def open_safetensors(source: Source, entry: str) -> Weights:
    label = source.label
    reader, keys = text_model(_read_json(source, "config.json", "the model's shape"), label)
    fp8 = read_scheme(keys, reader.schemes)
    config = reader.config(keys)
    homes = _weight_map(source, entry)
    fp8 = fp8.with_scales(homes)
    scales = set(fp8.scales.values())
    drafts = range(config.layers, config.layers + keys.draft_layers)
    names = {}  # as a text-only checkpoint would have them -> as stored
    for stored in homes:
        name = _text_name(stored)
        match = _IN_LAYER.fullmatch(name)
        unused = _NOT_RUN.fullmatch(name) or (match and int(match[1]) in drafts)
        if not (unused or stored in scales or (fp8.active and name.endswith(ACTIVATION_SCALES))):
            names[name] = stored

    recipes, missing = plan(reader, config, names.get)
    if keys.get("tie_word_embeddings"):  # the matrix may be stored under either name, or both
        missing.pop(OUTPUT, None)
        if output := recipes.pop(OUTPUT, None):
            if missing.pop(EMBEDDING, None):
                recipes[EMBEDDING] = output
            names = {name: stored for name, stored in names.items() if stored not in output.sources}
    check_tensor_set(list(names.values()), recipes, missing, reader, label)
    return Weights(
        "safetensors", source, reader, config, recipes, homes, parse_safetensors, fp8=fp8
    )


def text_model(values: dict[str, Any], label: str) -> tuple[Safetensors, JsonKeys]:
    """The reader for a config.json, and the settings of its text model with their defaults."""
    if isinstance(text := values.get("text_config"), dict):
        shared = ("model_type", "quantization_config", "quantization", "tie_word_embeddings")
        outer = {key: values[key] for key in shared if key in values}
        values = outer | text
        # Either level may tie the embedding, depending on the release that saved the file.
        if outer.get("tie_word_embeddings"):
            values["tie_word_embeddings"] = True
    keys = JsonKeys(values, label)
    reader = find_reader(Safetensors, values.get("model_type"), keys)
    return reader, replace(keys, values={**reader.defaults, **values})


def _text_name(stored: str) -> str:
    for prefix, plain in _TEXT_PREFIXES.items():
        if stored.startswith(prefix):
            return plain + stored.removeprefix(prefix)
    return stored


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
    blob = local_blob(path)
    blob.refuse_lfs_pointer()
    text = blob.read(0, blob.size)
    try:
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Download it again.") from error
    if not isinstance(values, dict):
        raise InputError(f"{path} does not hold a JSON object. Download it again.")
    return values
