"""A model's config and tensors, the same whichever format and place they come from."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gguf.constants import GGMLQuantizationType
from gguf.quants import dequantize

from pipeline.errors import InputError
from pipeline.kernels.interface import FLOAT_TYPES, WEIGHT_TYPES, Bytes, Floats, StoredMatrix
from pipeline.model.architectures import EMBEDDING, OUTPUT, OUTPUT_NORM, ROPE_FREQS
from pipeline.model.files.blob import TensorInfo, local_blob, read_range
from pipeline.model.files.locate import locate
from pipeline.model.files.source import missing_file
from pipeline.model.files.weights import Home, Weights, in_layers, some_of

_ROTATED = (".attn_q.weight", ".attn_k.weight", ".attn_q.bias", ".attn_k.bias")


def open_checkpoint(model: str) -> "Checkpoint":
    """Open a GGUF file, a model folder, a hub id or `hub-id:QUANT`. No weights are downloaded."""
    name, weights = locate(model)
    return Checkpoint(name, weights, lambda: locate(model)[1])


class Checkpoint:
    """Tensors go by their GGUF names, and have transformers' layout."""

    def __init__(self, name: str, weights: Weights, reopen: Callable[[], Weights]) -> None:
        self.name = name
        self.format = weights.format
        self.config = weights.config
        self.gguf_metadata: Mapping[str, Any] | None = weights.gguf_metadata
        self._weights = weights
        self._reopen = reopen
        self._shards: dict[str, tuple[Path, Mapping[str, TensorInfo]]] = {}

    def has(self, name: str) -> bool:
        """Whether the model has the tensor, whether or not its shard is on disk."""
        return name in self._weights.homes

    def layer_tensors(self, layers: range) -> list[str]:
        """Every tensor that a stage of these layers needs."""
        architecture = self._weights.architecture
        names = in_layers(layers, architecture.layer_weights + architecture.layer_biases)
        return [name for name in [*names, ROPE_FREQS] if self.has(name)] if layers else []

    def end_tensors(self) -> list[str]:
        """The embedding, the final norm and, unless it is tied, the output matrix."""
        return [name for name in (EMBEDDING, OUTPUT_NORM, OUTPUT) if self.has(name)]

    def fetch(self, names: Iterable[str]) -> None:
        """Make sure that the shards holding these tensors are on disk, and no others."""
        for name in names:
            self.locate(name)

    def side_file(self, filename: str) -> Path | None:
        """A file that goes with safetensors, such as tokenizer.json. None if there is none."""
        path = None if self.format == "gguf" else self._weights.source.fetch(filename)
        if path:
            local_blob(path).refuse_lfs_pointer()
        return path

    def matrix(self, name: str, rows: int, columns: int) -> StoredMatrix:
        path, tensor = self._checked(name, (rows, columns), WEIGHT_TYPES)
        read = partial(_read_rows, path, tensor, self._interleaved_rows(name))
        return StoredMatrix(name, tensor.type, rows, columns, read)

    def vector(self, name: str, size: int) -> Floats:
        path, tensor = self._checked(name, (size,), FLOAT_TYPES)
        data = _read_rows(path, tensor, self._interleaved_rows(name), 0, size)
        return np.array(dequantize(data.ravel(), GGMLQuantizationType[tensor.type]), np.float32)

    def locate(self, name: str) -> tuple[Path, TensorInfo]:
        """The file that holds a tensor, fetched if need be, and the tensor's place in it."""
        # The part may have been copied here since the model was opened.
        if self._home(name).shard is None and (reopened := self._reopen()).config == self.config:
            self._weights = reopened
        weights, (shard, stored_name) = self._weights, self._home(name)
        if shard is None:
            raise InputError(
                f"{name} is in a part that {weights.source.label} lacks. "
                f"Fetch it: {'one of ' if len(weights.unseen_shards) > 1 else ''}"
                f"{some_of(weights.unseen_shards, 6)}."
            )
        if shard not in self._shards:
            path = weights.source.fetch(shard)
            if path is None:
                raise missing_file(weights.source, shard, name)
            self._shards[shard] = path, weights.parse(local_blob(path))
        path, tensors = self._shards[shard]
        if stored_name not in tensors:
            raise InputError(f"{path} should hold {stored_name}, but does not. Download it again.")
        return path, tensors[stored_name]

    def shard(self, name: str) -> str | None:
        """The name of the file that holds a tensor. None for an absent part of a split GGUF."""
        return self._home(name).shard

    def is_on_disk(self, name: str) -> bool:
        shard = self.shard(name)
        if shard in self._shards:
            return True
        path = self._weights.source.on_disk(shard) if shard else None
        return path is not None and not local_blob(path).is_lfs_pointer()

    def published_sha256(self, shard: str) -> str | None:
        """The hub's digest of a shard, downloaded or not. None for a local model."""
        return self._weights.source.sha256(shard)

    def _home(self, name: str) -> Home:
        if not self.has(name):
            raise InputError(f"{self.name} has no tensor {name}.")
        return self._weights.homes[name]

    def _checked(
        self, name: str, shape: tuple[int, ...], types: tuple[str, ...]
    ) -> tuple[Path, TensorInfo]:
        path, tensor = self.locate(name)
        if tensor.type not in types:
            raise InputError(
                f"{path} stores {name} as {tensor.type:.20}, which is not supported. "
                "Use float weights, or another quantisation such as Q8_0 or Q4_0."
            )
        if tensor.shape != shape:
            raise InputError(
                f"{name} in {path} has the shape {list(tensor.shape)}, but the config implies "
                f"{list(shape)}. Check that all the files come from one model."
            )
        return path, tensor

    def _interleaved_rows(self, name: str) -> int:
        """The rows of one head if the file interleaves its two halves, else 0."""
        interleaved = self.format == "gguf" and self._weights.architecture.interleaved_in_gguf
        return self.config.head_dim if interleaved and name.endswith(_ROTATED) else 0


def _read_rows(path: Path, tensor: TensorInfo, head: int, start: int, stop: int) -> Bytes:
    """Rows [start, stop). With `head`, stored rows 2i and 2i + 1 become i and i + head / 2."""
    if not 0 <= start <= stop <= tensor.shape[0]:
        raise IndexError(f"rows [{start}, {stop}) are not within [0, {tensor.shape[0]})")
    row_bytes = tensor.size // tensor.shape[0]
    first, last = (start - start % head, stop + -stop % head) if head else (start, stop)
    data = read_range(path, tensor.offset + first * row_bytes, (last - first) * row_bytes)
    rows = data.reshape(last - first, row_bytes)
    if not head:
        return rows
    order = np.arange(last - first).reshape(-1, head // 2, 2).swapaxes(1, 2).ravel()
    return rows[order[start - first : stop - first]]
