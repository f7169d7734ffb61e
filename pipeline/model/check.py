"""Whether a model can run, from its headers and its small files. No weights are downloaded."""

from collections.abc import Mapping
from pathlib import Path

from pipeline.errors import InputError
from pipeline.progress import Progress

from .checkpoint import Checkpoint
from .files.blob import TensorInfo
from .files.locate import locate
from .files.source import missing_file
from .files.tensor import Tensor, blank
from .files.weights import Weights, some_of
from .sampling_defaults import sampling_defaults
from .tokenizer import load_tokenizer


class _HeadersOnly(Checkpoint):
    """A checkpoint whose tensors have their stored types and shapes, and hold zeros."""

    def __init__(self, name: str, weights: Weights) -> None:
        super().__init__(name, weights, lambda: weights)
        if absent := weights.unseen_shards:
            raise InputError(f"{name} cannot be checked without all its parts: {some_of(absent)}.")
        shards = sorted(filter(None, set(weights.homes.values())))
        with Progress("reading headers", len(shards), "files") as progress:
            for shard in shards:
                self._headers[shard] = self._header(shard)
                progress.advance()

    def _header(self, shard: str) -> Mapping[str, TensorInfo]:
        if blob := self.weights.source.peek(shard):
            return self.weights.parse(blob)
        raise missing_file(self.weights.source, shard, "some of the weights")

    def _find(self, name: str, stored: str) -> tuple[Path, TensorInfo]:
        shard = self.weights.homes[stored] or ""
        if stored not in self._headers[shard]:
            raise InputError(f"{shard} should hold {stored}, but does not.")
        return self.weights.source.on_disk(shard) or Path(shard), self._headers[shard][stored]

    def _piece(self, name: str, stored: str) -> Tensor:
        path, info = self._find(name, stored)
        return blank(f"{stored} in {path}", info)


def check(model: str) -> Checkpoint:
    """Raises InputError unless the model can run. The result serves only for types and shapes."""
    checkpoint = _HeadersOnly(*locate(model))
    load_tokenizer(checkpoint)
    sampling_defaults(checkpoint)
    for name in checkpoint.all_tensors():
        checkpoint.tensor(name)
    return checkpoint


def check_part(part: Checkpoint) -> None:
    """The same for the tensors of a vision tower or a draft layer."""
    headers = _HeadersOnly(part.name, part.weights)
    for name in part.weights.recipes:
        headers.tensor(name)
