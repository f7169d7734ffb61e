"""What the families' processors share: scaling colours, cutting patches, and their positions."""

from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pipeline.kernels.interface import Floats
from pipeline.model.files.settings import Settings

Colour: TypeAlias = tuple[float, ...]
Places: TypeAlias = NDArray[np.intp]  # [2, patches]: each patch's row, and its column

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # Pillow's numbers, which processors' files use
HALVES = (0.5,) * 3
CLIP_MEAN = 0.48145466, 0.4578275, 0.40821073
CLIP_STD = 0.26862954, 0.26130258, 0.27577711


@dataclass(frozen=True)
class Pixels:
    """How a picture is resized, and how a byte b of it becomes `(b * scale - mean) / std`."""

    resample: int
    mean: Colour = (0.0,) * 3
    std: Colour = (1.0,) * 3
    scale: float = 1 / 255

    def in_json(self, keys: Settings, normalises: bool = True) -> Self:
        """What a processor's file says, with these as the defaults."""
        keys.expect("do_resize", (True,), "a processor that does not resize")
        keys.expect("do_center_crop", (False,), "a processor that crops")
        resample = keys.integer("resample", self.resample, low=0, high=5)
        scale = keys.number("rescale_factor", self.scale) if keys.get("do_rescale", True) else 1.0
        if not keys.get("do_normalize", normalises):
            return type(self)(resample, scale=scale)
        return type(self)(resample, *self._statistics(keys), scale)

    def in_gguf(self, keys: Settings) -> Self:
        return type(self)(self.resample, *self._statistics(keys))

    def _statistics(self, keys: Settings) -> tuple[Colour, Colour]:
        return _colour(keys, "image_mean", self.mean, -1e6), _colour(keys, "image_std", self.std, 0)

    def resized(self, picture: Image.Image, width: int, height: int) -> Image.Image:
        return picture.resize((width, height), self.resample)

    def patches(self, picture: Image.Image, patch: int, merge: int) -> Floats:
        """`[patches, 3 * patch * patch]`, with the channel outermost, in the order of `places`."""
        side = patch * merge
        shape = picture.height // side, merge, patch, picture.width // side, merge, patch, 3
        data = np.asarray(picture).reshape(shape).transpose(0, 3, 1, 4, 6, 2, 5)
        values = data.astype(np.float32, order="C").reshape(-1, 3, patch * patch)
        values *= np.float32(self.scale)
        values -= np.array(self.mean, np.float32)[:, None]
        values /= np.array(self.std, np.float32)[:, None]
        return values.reshape(len(values), -1)


def _colour(keys: Settings, key: str, default: Colour, above: float) -> Colour:
    given: Any = keys.get(key, list(default))
    values = given if isinstance(given, list) else [given] * 3
    if len(values) != 3 or not all(type(v) in (int, float) and above < v < 1e6 for v in values):
        raise keys.invalid(key, "three numbers" if above else "three positive numbers")
    return tuple(float(np.float32(value)) for value in values)


def places(height: int, width: int, merge: int) -> Places:
    """For a grid of patches in which each square that merges into one row lies together."""
    grid = np.indices((height, width)).reshape(2, height // merge, merge, width // merge, merge)
    return grid.swapaxes(2, 3).reshape(2, -1)


def frequencies(theta: float, pairs: int) -> Floats:
    return np.asarray(theta ** -(np.arange(pairs) / pairs), np.float32)


def axial_rotation(where: Places, first: Floats, second: Floats) -> Floats:
    """A rotation whose first pairs turn with `where[0]`, and the others with `where[1]`."""
    along = where.astype(np.float32)
    angles = np.hstack([np.outer(along[0], first), np.outer(along[1], second)])
    return np.hstack([np.cos(angles), np.sin(angles)])
