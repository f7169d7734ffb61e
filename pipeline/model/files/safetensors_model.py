"""A model in transformers' layout: config.json, and safetensors in one file or in shards."""

import json
from collections.abc import Collection
from typing import Any

from pipeline.errors import InputError
from pipeline.model.architectures import EMBEDDING, OUTPUT, find_architecture
from pipeline.model.files.blob import local_blob
from pipeline.model.files.safetensors_file import parse_safetensors
from pipeline.model.files.source import Source, missing_file, stays_inside
from pipeline.model.files.transformers_config import config_from_json
from pipeline.model.files.weights import (
    Home,
    Weights,
    check_tensor_set,
    in_layers,
    required_tensors,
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
    values = _read_json(source, "config.json", "the model's shape")
    architecture = find_architecture(values.get("model_type"), label)
    config = config_from_json(values, architecture, label)
    homes = {
        architecture.translate(stored): Home(shard, stored)
        for stored, shard in _weight_map(source, entry).items()
        if not stored.endswith("rotary_emb.inv_freq")  # old checkpoints saved this constant
    }
    required = required_tensors(architecture, config)
    if not values.get("tie_word_embeddings"):
        required.append(OUTPUT)
    elif OUTPUT in homes:  # a tied matrix may be stored under either name, or both
        homes.setdefault(EMBEDDING, homes.pop(OUTPUT))
    biased = architecture.bias_switch is None or values.get(architecture.bias_switch)
    optional = in_layers(range(config.layers), architecture.layer_biases if biased else [])
    check_tensor_set(homes, required, optional, label)
    return Weights("safetensors", source, architecture, config, homes, parse_safetensors)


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
