"""A model's config and tensors, the same whichever format and place they come from."""

import copy
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import InputError
from pipeline.kernels.interface import Floats, StoredMatrix
from pipeline.progress import Progress
from pipeline.system import watchdog

from .config import EMBEDDING, OUTPUT
from .files.blob import FileVersion, TensorInfo, local_blob
from .files.copies import Copies, converted, loaded_type, stored_size
from .files.digests import file_state, span_digests, wait_until_changes_show
from .files.locate import locate
from .files.packed import assembled, role_of
from .files.source import HubUnreachable, missing_file
from .files.tensor import LatestMatrix, Tensor, blank, in_file
from .files.unfinished import refuse_gaps
from .files.weights import Recipe, Weights, some_of
from .lora.adapters import Adapters


def open_checkpoint(model: str, cache_dir: str | None = None) -> "Checkpoint":
    """Open a GGUF file, a model folder or a hub id. No weights are downloaded.

    What --quant makes of its matrices is kept under `cache_dir`, or else in the user's cache.
    """
    name, weights = locate(model)
    copies = Copies(name, weights.source.label, cache_dir)
    return Checkpoint(name, weights, lambda: locate(model)[1], copies)


def as_matrix(name: str, tensor: Tensor, shape: tuple[int, int] | None = None) -> StoredMatrix:
    """A stack of matrices counts as one, with their rows end to end."""
    if shape and (tensor.height, tensor.shape[-1]) != shape:
        raise tensor.misshapen(list(shape))
    return StoredMatrix(name, tensor.type, tensor.height, tensor.shape[-1], tensor.read_rows)


class Checkpoint:
    """An opened model, whose tensors have the config's names and shapes in any format.

    Each is made from one or more stored tensors, its pieces, which may lie in several shards.
    A shard is read only as it was when it was first seen. Any other bytes raise FileChanged.
    """

    adapters: Adapters | None = None  # which no method here applies: the Loader does
    base: "Checkpoint | None" = None  # the same model without them

    def __init__(
        self,
        name: str,
        weights: Weights,
        reopen: Callable[[], Weights],
        copies: Copies | None = None,
    ) -> None:
        self.name = name
        self.format = weights.format
        self.config = weights.config
        self.gguf_metadata: Mapping[str, Any] | None = weights.gguf_metadata
        self.is_fp8 = weights.scheme.method == "fp8"
        self.weights = weights
        self.known_hash: str | None = None  # `model_hash`, once that has been worked out
        # By tensor, where the shard is not here: the manifest entry of the first rank to have it.
        self.first_seen: dict[str, dict[str, str]] = {}
        self._reopen, self._copies = reopen, copies
        self._shards: dict[str, tuple[Path, Mapping[str, TensorInfo]]] = {}
        self._headers: dict[str, Mapping[str, TensorInfo]] = {}
        self._versions: dict[Path, FileVersion] = {}
        self._without_gaps: set[str] = set()
        self._checking = threading.Lock()  # threads that ask at once must not each read a shard
        self._output_is_a_copy: bool | None = None if weights.output_may_be_a_copy else False
        # Now, for every shard that is here, although this rank may need it only after a loss.
        for shard in set(filter(None, weights.homes.values())):
            if path := weights.source.on_disk(shard):
                self._version(path)

    def with_adapters(self, adapters: Adapters) -> Self:
        adapted = copy.copy(self)
        adapted.adapters, adapted.base, adapted.known_hash = adapters, self, None
        return adapted

    def with_weights(self, weights: Weights) -> "Checkpoint":
        """Other tensors of the same model, such as those of its vision tower."""
        return Checkpoint(self.name, weights, lambda: weights, self._copies)

    def has(self, name: str) -> bool:
        """Whether the model has the tensor, whether or not its shard is on disk."""
        return name in self.weights.recipes and not (name == OUTPUT and self._is_tied())

    def layer_tensors(self, layers: Sequence[int]) -> list[str]:
        """Every tensor that a stage of these layers needs."""
        names = [name for layer in layers for name in self.config.layer_tensors(layer)]
        names += self.weights.reader.rope_tensors if layers else ()
        return [name for name in dict.fromkeys(names) if self.has(name)]

    def end_tensors(self) -> list[str]:
        """The embedding, the final norm and, unless it is tied, the output matrix."""
        return [name for name in self.config.end_tensors() if self.has(name)]

    def all_tensors(self) -> list[str]:
        return self.end_tensors() + self.layer_tensors(range(self.config.layers))

    def fetch(self, names: Iterable[str]) -> None:
        """Make sure that the shards holding these tensors are on disk and have no gaps.

        No others are downloaded.
        """
        for name in names:
            self.pieces(name)
            self._refuse_gaps(name)

    def check_unchanged(self, paths: Iterable[Path]) -> None:
        """For files that were read in some other way than through a tensor."""
        for version in filter(None, map(self._versions.get, paths)):
            version.check_path()

    def latest(self) -> "Checkpoint":
        """Itself, or the model opened anew if any of its files has changed."""
        try:
            self.check_unchanged(list(self._versions))
        except InputError:
            return Checkpoint(self.name, self._reopen(), self._reopen, self._copies)
        return self

    def side_file(self, filename: str) -> Path | None:
        """A file that goes with safetensors, such as tokenizer.json. None if there is none."""
        path = None if self.format == "gguf" else self.weights.source.fetch(filename)
        if path:
            local_blob(path).refuse_lfs_pointer()
        return path

    def tensor(self, name: str) -> Tensor:
        """A tensor that is still in its files, in the shape that the config gives it."""
        self.locate(name)  # a recipe is only a guess until its part has been seen
        return self._made(self._recipe(name), partial(self._piece, name))

    def matrix(self, name: str, rows: int, columns: int) -> StoredMatrix:
        return as_matrix(name, self.tensor(name), (rows, columns))

    def loaded(self, name: str, quant: str | None, rows: NDArray[np.intp] | None = None) -> Tensor:
        """A matrix in the type that it has in memory, or only some rows of it or of each expert."""
        tensor = self._in_memory(name, quant)
        if quant and tensor.is_converted and self._copies:
            self.keep_copies([name], quant)
            tensor = self._copies.find(self._copy_path(name, tensor.type), tensor) or tensor
        if rows is None:
            return tensor
        if "_exps." not in name:
            tensor = tensor.reshaped((tensor.height, tensor.shape[-1]))
        return tensor.rows(rows, tensor.shape[-2])

    def keep_copies(
        self, names: Iterable[str], quant: str | None, check: Callable[[], None] = lambda: None
    ) -> None:
        """Quantise these tensors onto the disk, unless that has been done. `check` may raise."""
        if not (quant and (copies := self._copies)):
            return
        lacking: dict[Path, Tensor] = {}
        for name in names:
            check()
            if (tensor := self._in_memory(name, quant)).is_converted:
                path = self._copy_path(name, tensor.type)
                if not copies.find(path, tensor):
                    lacking[path] = tensor

        def advance(count: int) -> None:
            check()
            watchdog.advance()
            progress.advance(count)

        with Progress(
            f"quantising to {quant}", sum(map(stored_size, lacking.values()))
        ) as progress:
            while lacking:  # a tensor that has been read may hold a transposed matrix
                copies.write(*lacking.popitem(), advance)

    def floats(self, name: str) -> Floats:
        """A small tensor, whole."""
        return self.tensor(name).floats()

    def vector(self, name: str, size: int) -> Floats:
        return self.tensor(name).fitted((size,)).floats()

    def pieces(self, name: str) -> list[tuple[Path, TensorInfo]]:
        """Where each of a tensor's pieces lies. Their files are fetched if need be."""
        return [self._find(name, stored) for stored in self.piece_names(name)]

    def piece_names(self, name: str) -> list[str]:
        """The names that those pieces have in their files, in the same order."""
        return self._with_sides(self._recipe(name).sources)

    def locate(self, name: str) -> tuple[Path, TensorInfo]:
        """Where a tensor's first piece lies."""
        return self._find(name, self._recipe(name).sources[0])

    def stored_type(self, name: str) -> str | None:
        """The first piece's type, or the one that packed pieces make, with no download.

        None if a header is out of reach.
        """
        recipe, scheme = self._recipe(name), self.weights.scheme
        first = self._peek(recipe.sources[0])
        if not first or recipe.sources[0] not in scheme.sides or first.type.startswith("F8"):
            return first.type if first else None
        if len(recipe.sources) > 1 and len(scheme.widths) < 2:  # one expert stands for all
            recipe = Recipe(recipe.sources[:1])
        names = self._with_sides(recipe.sources)
        pieces = {stored: blank(stored, info) for stored in names if (info := self._peek(stored))}
        return self._made(recipe, pieces.__getitem__).type if pieces.keys() >= set(names) else None

    def shards(self, name: str) -> list[str]:
        """The names of the files that hold a tensor. Empty if one is an absent part of a GGUF."""
        shards = {self.weights.homes[stored] for stored in self.piece_names(name)}
        return [] if None in shards else sorted(filter(None, shards))

    def files(self, name: str) -> list[Path]:
        """Those files, in the same order, fetched if need be."""
        self.pieces(name)
        return [self._shards[shard][0] for shard in self.shards(name)]

    def is_on_disk(self, name: str) -> bool:
        shards = self.shards(name)
        paths = [self.weights.source.on_disk(s) for s in shards if s not in self._shards]
        return bool(shards) and all(p and not local_blob(p).is_lfs_pointer() for p in paths)

    def published_sha256(self, shard: str) -> str | None:
        """The hub's digest of a shard, downloaded or not. None for a local model."""
        return self.weights.source.sha256(shard)

    def _peek(self, stored: str) -> TensorInfo | None:
        shard = self.weights.homes.get(stored)
        if shard and shard not in self._headers:
            self._headers[shard] = {}
            with suppress(HubUnreachable):
                blob = self.weights.source.peek(shard)
                if blob and not blob.is_lfs_pointer():
                    self._headers[shard] = self.weights.parse(blob)
        return self._headers[shard].get(stored) if shard else None

    def _in_memory(self, name: str, quant: str | None) -> Tensor:
        tensor = self.tensor(name)
        return converted(tensor, loaded_type(name, tensor, quant))

    def _copy_path(self, name: str, kind: str) -> Path:
        assert self._copies
        states = [file_state(self._versions[path].status) for path in self.files(name)]
        return self._copies.path(name, kind, (states, self.config, self.weights.scheme.block))

    def _is_tied(self) -> bool:
        """Whether a stored output matrix only repeats the embedding. False until both are here."""
        ends = EMBEDDING, OUTPUT
        if self._output_is_a_copy is None and all(map(self.is_on_disk, ends)):
            embedding, output = map(self._piece_digests, ends)
            self.check_unchanged(path for name in ends for path in self.files(name))
            self._output_is_a_copy = embedding == output
        return bool(self._output_is_a_copy)

    def _piece_digests(self, name: str) -> list[tuple[str, str]]:
        spans = [(path, at.type, (at.offset, at.size)) for path, at in self.pieces(name)]
        return [(kind, span_digests(path, [span])[span]) for path, kind, span in spans]

    def _version(self, path: Path) -> FileVersion | None:
        """None for a Git LFS pointer, which may yet be pulled."""
        if path not in self._versions and not local_blob(path).is_lfs_pointer():
            wait_until_changes_show(self._versions.setdefault(path, FileVersion(path)).status)
        return self._versions.get(path)

    def _refuse_gaps(self, name: str) -> None:
        """A file that the hub has a digest of is held to that instead."""
        for shard in self.shards(name):
            with self._checking:
                if shard not in self._without_gaps and not self.published_sha256(shard):
                    path, tensors = self._shards[shard]
                    refuse_gaps(self._versions[path], tensors, self._role_of)
                self._without_gaps.add(shard)

    def _role_of(self, stored: str) -> str:
        if role_of(stored) in ("zeros", "groups"):  # which may well be all zeros
            return ""
        return next((name for name in self.weights.recipes if stored in self.piece_names(name)), "")

    def _recipe(self, name: str) -> Recipe:
        if name not in self.weights.recipes:
            raise InputError(f"{self.name} has no tensor {name}.")
        return self.weights.recipes[name]

    def _with_sides(self, sources: Sequence[str]) -> list[str]:
        sides = self.weights.scheme.sides
        return [*sources, *dict.fromkeys(side for one in sources for side in sides.get(one, ()))]

    def _made(self, recipe: Recipe, piece: Callable[[str], Tensor]) -> Tensor:
        """Packed integers do not show their width, but only one gives the config's shape."""
        scheme, latest, refusals = self.weights.scheme, LatestMatrix(), []
        parts = [
            (piece(source), {side: piece(side) for side in scheme.sides.get(source, ())})
            for source in recipe.sources
        ]
        for bits in scheme.widths or (0,):
            try:
                tensor = recipe.make(*(assembled(*part, scheme, bits, latest) for part in parts))
                tensor.require_weights()
                return tensor.fitted(recipe.shape) if recipe.shape else tensor
            except InputError as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def _piece(self, name: str, stored: str) -> Tensor:
        path, info = self._find(name, stored)
        return in_file(stored, path, info, self._versions.get(path))

    def _find(self, name: str, stored: str) -> tuple[Path, TensorInfo]:
        # The part may have been copied here since the model was opened.
        if self.weights.homes.get(stored) is None:
            reopened = self._reopen()
            if reopened.config == self.config:
                self.weights = reopened
        weights, shard = self.weights, self.weights.homes.get(stored)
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
            self._shards[shard] = path, weights.parse(local_blob(path, self._version(path)))
        path, tensors = self._shards[shard]
        if stored not in tensors:
            raise InputError(f"{path} should hold {stored}, but does not. Download it again.")
        return path, tensors[stored]
