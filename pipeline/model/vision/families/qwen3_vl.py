"""Qwen3-VL and Qwen3.5: one view at about the picture's own size, whose rows have places in the
text model's rope. Qwen3-VL also makes rows of some inner layers' results, its "deepstack"."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pipeline.kernels.encoder import plain_activation
from pipeline.kernels.interface import Array, Floats
from pipeline.model.files.rules import Rules, joined, stored
from pipeline.model.files.settings import Settings, rope_parameters
from pipeline.model.files.tensor import Tensor
from pipeline.model.vision.decode import Size
from pipeline.model.vision.family import Family, JsonFiles, Layout, Mmproj, rope_theta, section
from pipeline.model.vision.network import (
    PATCHES,
    POSITIONS,
    Network,
    Shapes,
    Vit,
    convolution,
    linear,
    norm,
)
from pipeline.model.vision.pixels import (
    BICUBIC,
    CLIP_MEAN,
    CLIP_STD,
    Pixels,
    Places,
    axial_rotation,
    frequencies,
)

_SIZES: dict[str, int | None] = {"depth": 27, "hidden_size": 1152, "num_heads": 16}
_SIZES |= {"intermediate_size": 4304}
_PIXELS = Pixels(BICUBIC, CLIP_MEAN, CLIP_STD)
_LAYER = {"ln1": "norm1", "ln2": "norm2", "attn_qkv": "attn.qkv", "attn_out": "attn.proj"}
_LAYER |= {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"}
_MERGER = {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}


@dataclass(frozen=True)
class Qwen3Vl(Family):
    least_pixels: int
    most_pixels: int
    table: int  # the side of the square of learnt positions, which is stretched over the patches
    tapped: tuple[int, ...]  # the layers of the deepstack
    sections: tuple[int, ...]
    theta: float = 10000.0

    model_types = "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"
    projector_type = "qwen3vl_merger"
    architectures = "qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"
    modules = "visual", "vision_tower"  # the second is MLX's
    placeholder = row_token = "<|image_pad|>"
    around = "<|vision_start|>", "<|vision_end|>"

    @classmethod
    def from_json(cls, files: JsonFiles) -> Self:
        keys, processor = files.vision, files.processor
        activation = plain_activation(keys.get("hidden_act", "gelu_pytorch_tanh"))
        vit = Vit.read(keys, _SIZES, 1e-6, activation=activation, is_fused=True)
        key, is_deep = "deepstack_visual_indexes", "_vl" in files.model.get("model_type")
        tapped = keys.get(key, [8, 16, 24]) if is_deep else []
        if not isinstance(tapped, list) or tapped != [n for n in range(vit.layers) if n in tapped]:
            raise keys.invalid(key, "a rising list of the tower's layers")
        rope = rope_parameters(section(files.model, "text_config"))
        return cls(
            _PIXELS.in_json(processor),
            keys.integer("patch_size", 16, high=256),
            keys.integer("spatial_merge_size", 2, high=16),
            *(vit, files.out),
            _bound(processor, "min_pixels", "shortest_edge"),
            _bound(processor, "max_pixels", "longest_edge"),
            math.isqrt(keys.integer("num_position_embeddings", 2304)),
            tuple(tapped),
            _sections(rope, "mrope_section", [24, 20, 20] if is_deep else [11, 11, 10]),
            rope_theta(keys, 10000.0),
        )

    @classmethod
    def from_gguf(cls, file: Mmproj) -> Self:
        """The converter leaves out the bounds, so those of the published processors are used."""
        keys = file.vision
        vit = replace(Vit.from_gguf(keys, file.shapes, is_fused=True), eps=1e-6)
        return cls(
            _PIXELS.in_gguf(keys),
            keys.integer("patch_size", high=256),
            keys.integer("spatial_merge_size", 2, high=16),
            *(vit, file.out),
            keys.integer("image_min_pixels", 1 << 16),
            keys.integer("image_max_pixels", 1 << 24),
            math.isqrt(file.shape(POSITIONS, 2)[0]),
            tuple(n for n in range(vit.layers) if f"v.deepstack.{n}.fc1.weight" in file.shapes),
            _sections(file.text, "rope.dimension_sections"),
        )

    @property
    def rope_sections(self) -> tuple[int, ...]:
        return self.sections

    @property
    def deepstack(self) -> int:
        return len(self.tapped)

    @property
    def most_rows(self) -> tuple[int, int]:
        rows = self.most_pixels // self.side**2
        return rows, rows

    def within(self, rows: int) -> Self:
        most = min(self.most_pixels, rows * self.side**2)
        # A small picture grows to more than the least, which must leave room for that.
        least = min(self.least_pixels, most // 2) if most < self.most_pixels else self.least_pixels
        return replace(self, least_pixels=least, most_pixels=most)

    def resized(self, size: Size) -> Size:
        side, area = self.side, size.width * size.height
        width, height = (round(n / side) * side for n in size)
        if width * height > self.most_pixels:
            shrink = math.sqrt(area / self.most_pixels)
            width, height = (max(math.floor(n / shrink / side), 1) * side for n in size)
        elif width * height < self.least_pixels:
            grow = math.sqrt(self.least_pixels / area)
            width, height = (math.ceil(n * grow / side) * side for n in size)
        return Size(width, height)

    def layout(self, size: Size) -> Layout:
        positions = np.indices((1, *self.grid(size)), np.int32).reshape(3, -1)
        return Layout(self.row_token * positions.shape[1], positions.shape[1], positions)

    def tensors(self) -> Shapes:
        hidden, merged = self.vit.hidden, self.vit.hidden * self.merge**2
        shapes = linear("v.patch_embd", hidden, 3 * self.patch**2, bias=True)
        shapes |= {POSITIONS: (self.table**2, hidden)} | norm("v.post_ln", hidden, bias=True)
        shapes |= linear("mm.0", merged, merged, True) | linear("mm.2", self.out, merged, True)
        for name in (f"v.deepstack.{layer}" for layer in self.tapped):
            shapes |= norm(f"{name}.norm", merged, True) | linear(
                f"{name}.fc1", merged, merged, True
            )
            shapes |= linear(f"{name}.fc2", self.out, merged, True)
        return shapes

    def json_rules(self) -> Rules:
        names = {"v.patch_embd": "patch_embed.proj", "v.position_embd": "pos_embed"}
        names |= {"v.post_ln": "merger.norm", PATCHES: "patch_embed.proj.weight"}
        names |= {"mm.0": "merger.linear_fc1", "mm.2": "merger.linear_fc2"}
        names |= {f"v.blk.{{}}.{ours}": f"blocks.{{}}.{name}" for ours, name in _LAYER.items()}
        for at, layer in enumerate(self.tapped):
            for ours, name in _MERGER.items():
                names[f"v.deepstack.{layer}.{ours}"] = f"deepstack_merger_list.{at}.{name}"
        rules = {
            ours: stored(*(f"{m}.{name}" for m in self.modules)) for ours, name in names.items()
        }
        return rules | {PATCHES: rules[PATCHES].then(convolution)}

    def gguf_rules(self, file: Mmproj) -> Rules:
        return {PATCHES: joined(_both_frames, PATCHES, f"{PATCHES}.1").then(convolution)}

    def run(self, network: Network, patches: Floats, where: Places) -> Floats:
        turns = frequencies(self.theta, self.vit.head_dim // 4)
        start, deep = network.embedded(patches, self._positions(network, where)), []
        for layer, x in enumerate(network.each_layer(start, axial_rotation(where, turns, turns))):
            if layer in self.tapped:
                name = f"v.deepstack.{layer}"
                normed = network.normed(f"{name}.norm", network.merged(x, self.merge))
                deep.append(_projected(network, f"{name}.fc1", f"{name}.fc2", normed))
        merged = network.merged(network.normed("v.post_ln", x), self.merge)
        return np.hstack([_projected(network, "mm.0", "mm.2", merged), *deep])

    def _positions(self, network: Network, where: Places) -> Floats:
        """Bilinear, with the table's corners on the corner patches."""
        table = network.positions(0, self.table**2).reshape(self.table, self.table, -1)
        for axis in 0, 1:
            at = np.linspace(0, self.table - 1, where[axis].max() + 1, dtype=np.float32)
            below = at.astype(np.intp)
            share = (at - np.floor(at)).reshape(-1, *(1,) * (2 - axis))
            above = table.take(below + 1, axis, mode="clip")
            table = table.take(below, axis) * (1 - share) + above * share
        return np.asarray(table[where[0], where[1]])


def _bound(keys: Settings, old: str, new: str) -> int:
    return keys.integer(old) if keys.get(old) else section(keys, "size").integer(new)


def _sections(keys: Settings, key: str, default: list[int] | None = None) -> tuple[int, ...]:
    """GGUF files have a fourth, which is 0."""
    values = keys.get(key, default)
    is_valid = isinstance(values, list) and len(values) >= 3 and not any(values[3:])
    if not is_valid or not all(type(value) is int and value >= 0 for value in values):
        raise keys.invalid(key, "three whole numbers")
    return tuple(values[:3])


def _both_frames(first: Tensor, second: Tensor) -> Tensor:
    return first.mapped(lambda values: values + second.floats())


def _projected(network: Network, up: str, down: str, x: Array) -> Floats:
    return network.rows(network.mlp(up, down, "gelu", x))
