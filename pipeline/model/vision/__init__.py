"""From an image's bytes to the rows that stand for it in the text model's input."""

import hashlib
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from pipeline.errors import InputError
from pipeline.kernels.block_types import FLOAT_TYPES, WEIGHT_TYPES
from pipeline.kernels.interface import Floats, Ids, Ops
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.files.source import HubUnreachable
from pipeline.model.files.tensor import row_bytes
from pipeline.model.loader import Loader
from pipeline.model.lora.files import MERGE_IT
from pipeline.model.manifest import verify_download

from .decode import Size, decode, measure
from .family import CannotSee, Family
from .files import Found, find_tower
from .network import PATCHES, Network, is_matrix, quant_of
from .pixels import places

__all__ = [
    "IMAGE_TOKENS",
    "CannotSee",
    "PreparedImage",
    "Tower",
    "Vision",
    "open_vision",
    "pull_vision",
]

IMAGE_TOKENS = 4096  # only Qwen's processors allow more: 16,384


def open_vision(
    checkpoint: Checkpoint, mmproj: str | None = None, image_tokens: int = IMAGE_TOKENS
) -> "Vision":
    """Reads only settings and headers. Raises CannotSee, with the reason, if there is no tower.

    `mmproj` is the path of a GGUF's vision file, if that is not to be looked for. Pictures are made
    small enough to take at most `image_tokens` rows, as far as the model allows.
    """
    try:
        found = find_tower(checkpoint, mmproj)
    except InputError as error:
        raise CannotSee(str(error)) from error
    if checkpoint.adapters and (adapter := checkpoint.adapters.of_tower):
        raise CannotSee(
            f"this ring takes no images: the adapter {adapter} also changes the vision tower, "
            f"which --lora does not do. {MERGE_IT}"
        )
    return Vision(found.family.within(image_tokens), checkpoint, found)


def pull_vision(checkpoint: Checkpoint) -> None:
    """Download all that images need, if the model takes any."""
    try:
        open_vision(checkpoint).fetch()
    except CannotSee as error:
        if isinstance(error.__cause__, HubUnreachable):
            raise


@dataclass(frozen=True, eq=False)
class PreparedImage:
    """An image as a prompt needs it. None of its pixels has been decoded."""

    data: bytes = field(repr=False)
    size: Size
    digest: bytes  # covers the file, the processor's settings and the tower's files
    # What replaces the placeholder. It is tokenised with the rest of the prompt, since its line
    # breaks may join their neighbours.
    text: str = field(repr=False)
    rows: int  # how often `Vision.row_token` is in that text
    # [3, rows]: each row's time, height and width in the rope, counted from the first row's
    # position. The next token's is their greatest plus 1. None if rows count as tokens do.
    positions: Ids | None = field(repr=False)


class Vision:
    """A model's vision side, with no weights loaded. Any thread may use it."""

    def __init__(self, family: Family, model: Checkpoint, found: Found) -> None:
        self.family = family
        self.checkpoint = model.with_weights(found.weights)  # of the tower's tensors
        self.placeholder = family.placeholder  # in a rendered chat, once for each image
        self.marker = family.placeholder.join(family.around)  # all that a template writes for one
        self.row_token = family.row_token  # the token whose positions take rows
        self.row_id = found.row_id  # that token's, or 0 if the model has no embedding for it
        self.layer_id = found.padding_id  # what inputs by layer are looked up by at those positions
        self.most_rows = family.most_rows[1]  # of one image
        self.both_ways = family.both_ways
        self.rope_sections = family.rope_sections  # the pairs that turn with time, height and width
        self.deepstack = family.deepstack  # how many of the first layers have rows added after them
        self._shapes = family.tensors() | family.vit.tensors()

    def prepare(self, data: bytes) -> PreparedImage:
        """Raises InputError for a file that is too large, damaged or in another format."""
        size = measure(data)
        digest = hashlib.sha256(self._identity)
        digest.update(data)
        return PreparedImage(data, size, digest.digest(), *self.family.layout(size))

    def fetch(self) -> None:
        """Make sure that the tower's files are on disk, and are those that the hub published."""
        self.checkpoint.fetch(self._shapes)
        verify_download(self.checkpoint, self._shapes)

    def tower(
        self, ops: Ops, quant: str | None = None, check: Callable[[], None] = lambda: None
    ) -> "Tower":
        """Loads the weights into `ops`. `check` runs before each matrix, and may raise."""
        self.fetch()
        names = [name for name, shape in self._shapes.items() if is_matrix(name, shape)]
        self.checkpoint.keep_copies(set(names) - {PATCHES}, quant and "q8_0", check)
        loader = Loader(self.checkpoint, ops, check=check)
        return Tower(self.family, Network(loader, self.family.vit, self._shapes, quant))

    def memory(self, quant: str | None = None) -> int:
        """The bytes of the loaded tower, and those that its largest image needs as it runs."""
        family, (of_view, of_picture) = self.family, self.family.most_rows
        weights = sum(self._bytes(name, quant) for name in self._shapes)
        view = of_view * (family.merge**2 * family.vit.working_values() + 3 * family.side**2)
        return weights + 4 * (view + 2 * of_picture * (1 + self.deepstack) * family.out)

    def _bytes(self, name: str, quant: str | None) -> int:
        shape = self._shapes[name]
        if not is_matrix(name, shape):
            return 4 * math.prod(shape) if len(shape) == 1 else 0
        kind, quant = "F32", quant_of(name, quant)
        with suppress(InputError):  # a damaged tower is refused with its first image
            kind = kind if name == PATCHES else self.checkpoint.stored_type(name) or kind
        if kind.startswith("F8"):
            kind, quant = "BF16", quant or "q8_0"
        if quant and kind in FLOAT_TYPES and shape[1] % 32 == 0:
            kind = quant.upper()
        return shape[0] * row_bytes(kind if kind in WEIGHT_TYPES else "F32", shape[1])

    @cached_property
    def _identity(self) -> bytes:
        """The model's hash does not cover the tower, and saved sessions outlive a change of it."""
        checkpoint, files = self.checkpoint, list[object]()
        for shard in sorted({one for name in self._shapes for one in checkpoint.shards(name)}):
            known: object = checkpoint.published_sha256(shard)
            if not known and (path := checkpoint.weights.source.on_disk(shard)):
                known = path.stat().st_size, path.stat().st_mtime_ns
            files.append(known or shard)
        return hashlib.sha256(repr((self.family, files)).encode()).digest()


class Tower:
    """A loaded vision tower and its projector. One thread at a time may use it and its ops."""

    def __init__(self, family: Family, network: Network) -> None:
        self._family, self._network = family, network

    def encode(self, image: PreparedImage, check: Callable[[], None] = lambda: None) -> Floats:
        """`[rows, (1 + deepstack) * hidden]`, which no embedding scale applies to.

        `check` runs before each layer, and may raise. InputError if the pixels prove damaged.
        """
        family, parts = self._family, []
        self._network.check = check
        for view in family.views(decode(image.data)):
            check()
            patches = family.pixels.patches(view, family.patch, family.merge)
            where = places(view.height // family.patch, view.width // family.patch, family.merge)
            parts.append(family.run(self._network, patches, where))
        rows = np.concatenate(parts)
        assert len(rows) == image.rows
        return rows
