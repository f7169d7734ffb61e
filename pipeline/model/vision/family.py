"""What a vision family says about itself: its settings, its tensors, its prompt and its steps."""

from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, Self, TypeAlias

from PIL import Image

from pipeline.errors import InputError
from pipeline.kernels.interface import Floats, Ids
from pipeline.model.files.rules import Rules
from pipeline.model.files.settings import Settings
from pipeline.model.files.tensor import Tensor

from .decode import Size
from .network import Network, Shapes, Vit
from .pixels import Pixels, Places

# The text model's layers in which an image's rows see those that follow them in it.
BothWays: TypeAlias = Literal["", "sliding", "all"]

MAX_SIDE = 1 << 14  # pixels, of any size that a model's files state


class CannotSee(InputError):
    """The model has no vision tower that can be run. Its text model is not affected."""


class JsonFiles(NamedTuple):
    """The settings of a model in transformers' layout."""

    model: Settings  # config.json
    vision: Settings  # its `vision_config`
    processor: Settings  # no keys if the model has no such file
    out: int  # the width of the text model


class Mmproj(NamedTuple):
    """The header of a GGUF's vision file."""

    clip: Settings
    vision: Settings
    shapes: Shapes
    text: Settings  # the text model's own keys
    out: int

    def shape(self, name: str, axes: int) -> tuple[int, ...]:
        if len(shape := self.shapes.get(name, ())) != axes:
            raise InputError(f"{self.clip.label} lacks a tensor {name} with {axes} axes.")
        return shape


class Layout(NamedTuple):
    """What an image is in a prompt."""

    text: str
    rows: int
    positions: Ids | None = None


@dataclass(frozen=True)
class Family:
    """One model's processor, tower and projector. Tensors have the names of llama.cpp's files.

    A picture becomes one or more views. Each is cut into patches and passes through the tower
    alone, and then each square of `merge` x `merge` patches becomes one row.
    """

    pixels: Pixels
    patch: int
    merge: int
    vit: Vit
    out: int

    model_types: ClassVar[tuple[str, ...]]  # in config.json
    projector_type: ClassVar[str]  # in an mmproj file
    architectures: ClassVar[tuple[str, ...]]  # of the GGUF files that such a one may go with
    modules: ClassVar[tuple[str, ...]]  # the first part of each of its names in safetensors
    placeholder: ClassVar[str]
    row_token: ClassVar[str]
    around: ClassVar[tuple[str, str]] = "", ""  # what templates write beside the placeholder

    @classmethod
    def from_json(cls, files: JsonFiles) -> Self:
        raise NotImplementedError

    @classmethod
    def from_gguf(cls, file: Mmproj) -> Self:
        raise NotImplementedError

    @property
    def both_ways(self) -> BothWays:
        return ""

    @property
    def rope_sections(self) -> tuple[int, ...]:
        return ()

    @property
    def deepstack(self) -> int:
        return 0

    @property
    def side(self) -> int:
        """In pixels, of the square that becomes a row."""
        return self.patch * self.merge

    @property
    def most_rows(self) -> tuple[int, int]:
        """Of one view, and of one picture."""
        raise NotImplementedError

    def within(self, rows: int) -> Self:
        """With pictures made small enough for so many rows, as far as the model allows."""
        return self

    def layout(self, size: Size) -> Layout:
        raise NotImplementedError

    def views(self, picture: Image.Image) -> list[Image.Image]:
        return [self.pixels.resized(picture, *self.resized(Size(*picture.size)))]

    def resized(self, size: Size) -> Size:
        raise NotImplementedError

    def grid(self, size: Size) -> tuple[int, int]:
        """The height and the width of the resized picture, in rows."""
        width, height = self.resized(size)
        return height // self.side, width // self.side

    def tensors(self) -> Shapes:
        """Those outside the layers."""
        raise NotImplementedError

    def json_rules(self) -> Rules:
        """`{}` stands for a layer's number."""
        raise NotImplementedError

    def gguf_rules(self, file: Mmproj) -> Rules:
        return {}

    def adjusted(self, name: str, tensor: Tensor) -> Tensor:
        """A last step for tensors of either format."""
        return tensor

    def run(self, network: Network, patches: Floats, where: Places) -> Floats:
        """One view's rows."""
        raise NotImplementedError


def section(keys: Settings, key: str) -> Settings:
    values = keys.get(key, {})
    if not isinstance(values, dict):
        raise keys.invalid(key, "an object")
    prefix = f"{keys.prefix}{key}."
    return Settings({prefix + name: value for name, value in values.items()}, keys.label, prefix)


def rope_theta(keys: Settings, default: float) -> float:
    own = section(keys, "rope_parameters")
    own.expect("rope_type", ("default", "axial"), "a scaled rotation in its vision tower")
    return own.number("rope_theta", keys.number("rope_theta", default))
