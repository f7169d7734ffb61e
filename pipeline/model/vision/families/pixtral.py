"""Mistral Small 3 and Ministral 3, whose tower is Pixtral's: one view at the picture's own size."""

import math
from dataclasses import dataclass, replace
from typing import Self

from pipeline.kernels.encoder import plain_activation
from pipeline.kernels.interface import Floats
from pipeline.model.files.rules import Rules, stored, unpaired
from pipeline.model.vision.decode import Size
from pipeline.model.vision.family import (
    MAX_SIDE,
    Family,
    JsonFiles,
    Layout,
    Mmproj,
    rope_theta,
    section,
)
from pipeline.model.vision.network import PATCHES, Network, Shapes, Vit, convolution, linear, norm
from pipeline.model.vision.pixels import (
    BICUBIC,
    CLIP_MEAN,
    CLIP_STD,
    Pixels,
    Places,
    axial_rotation,
    frequencies,
)

_SIZES: dict[str, int | None] = {"num_hidden_layers": 24, "hidden_size": 1024}
_SIZES |= {"num_attention_heads": 16, "intermediate_size": 4096}
_PIXELS = Pixels(BICUBIC, CLIP_MEAN, CLIP_STD)
_LAYER = {
    "ln1": "attention_norm",
    "ln2": "ffn_norm",
    **{f"attn_{name}": f"attention.{name[0]}_proj" for name in ("q", "k", "v", "out")},
    **{f"ffn_{name}": f"feed_forward.{name}_proj" for name in ("gate", "up", "down")},
}


@dataclass(frozen=True)
class Pixtral(Family):
    longest: int  # a picture with a longer side is made smaller
    has_bias: bool  # in the projector
    theta: float = 10000.0
    projector_eps: float = 1e-5

    model_types = ("mistral3",)
    projector_type = "pixtral"
    architectures = "llama", "mistral3", "mistral4"
    modules = "vision_tower", "multi_modal_projector"
    placeholder = row_token = "[IMG]"

    @classmethod
    def from_json(cls, files: JsonFiles) -> Self:
        model, keys = files.model, files.vision
        model.expect("vision_feature_layer", (-1,), "rows from an inner layer of its tower")
        model.expect("projector_hidden_act", ("gelu",), "another activation in its projector")
        keys.expect("hidden_act", ("silu", "gelu"), "another activation in its vision tower")
        activation = plain_activation(keys.get("hidden_act", "gelu"))
        usual = keys.integer("image_size", 1024)
        return cls(
            _PIXELS.in_json(files.processor),
            keys.integer("patch_size", 16, high=256),
            model.integer("spatial_merge_size", 2, high=16),
            *(Vit.read(keys, _SIZES, 1e-5, activation=activation, is_gated=True), files.out),
            section(files.processor, "size").integer("longest_edge", usual, high=MAX_SIDE),
            *(bool(model.get("multimodal_projector_bias")), rope_theta(keys, 10000.0)),
            section(model, "text_config").number("rms_norm_eps", 1e-5),
        )

    @classmethod
    def from_gguf(cls, file: Mmproj) -> Self:
        keys, activation = file.vision, "gelu" if file.clip.get("use_gelu") else "silu"
        return cls(
            _PIXELS.in_gguf(keys),
            keys.integer("patch_size", high=256),
            keys.integer("spatial_merge_size", high=16),
            *(Vit.from_gguf(keys, file.shapes, activation=activation, is_gated=True), file.out),
            keys.integer("preproc_image_size", keys.integer("image_size"), high=MAX_SIDE),
            "mm.1.bias" in file.shapes,
        )

    @property
    def most_rows(self) -> tuple[int, int]:
        rows = math.ceil(self.longest / self.side) ** 2
        return rows, rows

    def within(self, rows: int) -> Self:
        return replace(self, longest=min(self.longest, math.isqrt(rows) * self.side))

    def resized(self, size: Size) -> Size:
        shrink = max(max(size) / self.longest, 1)
        return Size(*(max(math.ceil(int(n / shrink) / self.side), 1) * self.side for n in size))

    def layout(self, size: Size) -> Layout:
        height, width = self.grid(size)
        text = "[IMG_BREAK]".join([self.row_token * width] * height)
        return Layout(f"{text}[IMG_END]", height * width)

    def tensors(self) -> Shapes:
        hidden = self.vit.hidden
        return {
            **linear("v.patch_embd", hidden, 3 * self.patch**2),
            **norm("v.pre_ln", hidden),
            **norm("mm.input_norm", hidden),
            **linear("mm.patch_merger", hidden, hidden * self.merge**2),
            **linear("mm.1", self.out, hidden, self.has_bias),
            **linear("mm.2", self.out, self.out, self.has_bias),
        }

    def json_rules(self) -> Rules:
        return {
            PATCHES: stored("vision_tower.patch_conv.weight").then(convolution),
            "v.pre_ln": stored("vision_tower.ln_pre"),
            "mm.input_norm": stored("multi_modal_projector.norm"),
            "mm.patch_merger": stored("multi_modal_projector.patch_merger.merging_layer"),
            **{f"mm.{n}": stored(f"multi_modal_projector.linear_{n}") for n in (1, 2)},
            **{
                f"v.blk.{{}}.{ours}": stored(f"vision_tower.transformer.layers.{{}}.{name}")
                for ours, name in _LAYER.items()
            },
        }

    def gguf_rules(self, file: Mmproj) -> Rules:
        order = unpaired(self.vit.heads, self.vit.head_dim)
        turned = {name: stored(name).rows(order) for name in ("v.blk.{}.attn_q", "v.blk.{}.attn_k")}
        return turned | {PATCHES: stored(PATCHES).then(convolution)}

    def run(self, network: Network, patches: Floats, where: Places) -> Floats:
        turns = frequencies(self.theta, self.vit.head_dim // 2)
        x = network.normed("v.pre_ln", network.embedded(patches))
        x = network.encoded(x, axial_rotation(where, turns[::2], turns[1::2]))
        squares = network.squares(
            network.normed("mm.input_norm", x, self.projector_eps), self.merge
        )
        by_channel = network.ops.upload(squares.swapaxes(1, 2).reshape(len(squares), -1))
        x = network.linear("mm.patch_merger", by_channel)
        return network.rows(network.mlp("mm.1", "mm.2", "gelu", x))
