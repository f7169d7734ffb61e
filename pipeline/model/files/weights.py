"""What both formats reduce to: a config, and the shard that holds each tensor."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pipeline.errors import InputError
from pipeline.model.architectures import EMBEDDING, OUTPUT, OUTPUT_NORM, Architecture
from pipeline.model.config import ModelConfig
from pipeline.model.files.blob import Blob, TensorInfo
from pipeline.model.files.source import Source


class Home(NamedTuple):
    shard: str | None  # None for somewhere in `Weights.unseen_shards`
    stored_name: str


@dataclass(frozen=True)
class Weights:
    format: str  # "gguf" or "safetensors"
    source: Source
    architecture: Architecture
    config: ModelConfig
    homes: Mapping[str, Home]  # every tensor of the model, by GGUF name
    parse: Callable[[Blob], Mapping[str, TensorInfo]]  # a shard's tensors, by stored name
    gguf_metadata: Mapping[str, Any] | None = None
    unseen_shards: tuple[str, ...] = ()  # parts of a split GGUF whose headers are out of reach


def in_layers(layers: range, suffixes: Sequence[str]) -> list[str]:
    return [f"blk.{layer}.{suffix}" for layer in layers for suffix in suffixes]


def required_tensors(architecture: Architecture, config: ModelConfig) -> list[str]:
    return [EMBEDDING, OUTPUT_NORM, *in_layers(range(config.layers), architecture.layer_weights)]


def check_tensor_set(
    homes: Mapping[str, Home], required: Sequence[str], optional: Collection[str], label: str
) -> None:
    """An unused tensor stands for a computation that would be left out, so it is refused."""
    known = {*required, *optional}
    if extra := [home.stored_name for name, home in homes.items() if name not in known]:
        raise InputError(
            f"{label} has tensors that are not supported in its architecture: {some_of(extra)}. "
            "It would give wrong text; choose another model."
        )
    if missing := [name for name in required if name not in homes]:
        hint = " and does not tie it to the embedding" if missing == [OUTPUT] else ""
        raise InputError(
            f"{label} lacks {some_of(missing)}{hint}. It is not a complete language model."
        )


def some_of(names: Sequence[str], most: int = 3) -> str:
    shown = ", ".join(name[:120] for name in names[:most])
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown
