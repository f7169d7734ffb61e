"""Gemma 4: one view that fills a budget of rows. Its unified models have no layers in the tower."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from pipeline.kernels.interface import Floats
from pipeline.model.files.rules import Rule, Rules, stored
from pipeline.model.files.tensor import Tensor
from pipeline.model.vision.decode import Size
from pipeline.model.vision.family import (
    BothWays,
    Family,
    JsonFiles,
    Layout,
    Mmproj,
    rope_theta,
    section,
)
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
from pipeline.model.vision.pixels import BICUBIC, Pixels, Places, axial_rotation, frequencies

_BUDGET = 280  # of every published processor. GGUF files do not state it
_SIZES: dict[str, int | None] = {"num_hidden_layers": 16, "hidden_size": 768}
_SIZES |= {"num_attention_heads": 12, "intermediate_size": 3072}
_PRODUCTS = {f"attn_{name}": f"self_attn.{name[0]}_proj" for name in ("q", "k", "v", "out")}
_PRODUCTS |= {f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")}
_NORMS = {
    "ln1": "input_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
}
_PROJECTION = stored(
    "embed_vision.embedding_projection", "embed_vision.multimodal_embedder.embedding_projection"
)


@dataclass(frozen=True)
class _Gemma4(Family):
    budget: int
    table: int  # how many positions each axis has
    rows_see_ahead: bool

    layers_ahead: ClassVar[BothWays]
    architectures = ("gemma4",)
    placeholder = row_token = "<|image|>"

    @property
    def both_ways(self) -> BothWays:
        return self.layers_ahead if self.rows_see_ahead else ""

    @property
    def most_rows(self) -> tuple[int, int]:
        return self.budget, self.budget

    def within(self, rows: int) -> Self:
        return replace(self, budget=min(self.budget, rows, self.table // self.merge))

    def resized(self, size: Size) -> Size:
        factor = math.sqrt(self.budget * self.side**2 / (size.width * size.height))
        width, height = (math.floor(factor * n / self.side) for n in size)
        if not width * height:
            width, height = (min(max(a // b, 1), self.budget) for a, b in (size, size[::-1]))
        return Size(width * self.side, height * self.side)

    def layout(self, size: Size) -> Layout:
        rows = math.prod(self.grid(size))
        return Layout(f"<|image>{self.row_token * rows}<image|>", rows)

    def tensors(self) -> Shapes:
        hidden = self.vit.hidden
        return {
            POSITIONS: (2, self.table, hidden),
            **linear("mm.input_projection", self.out, hidden),
        }

    def channel_first(self, rule: Rule) -> Rule:
        return rule.columns(np.arange(3 * self.patch**2).reshape(-1, 3).T)

    def positions(self, network: Network, where: Places) -> Floats:
        height, width = map(int, where.max(1) + 1)
        down = network.positions(self.table, self.table + height)
        return np.asarray(network.positions(0, width)[where[1]] + down[where[0]])

    def projected(self, network: Network, x: Floats) -> Floats:
        normed = x / np.sqrt(np.square(x).mean(1, keepdims=True) + np.float32(self.vit.eps))
        return network.rows(network.linear("mm.input_projection", network.ops.upload(normed)))


def _from_json(files: JsonFiles) -> tuple[Pixels, int, int, int, bool]:
    """The pixels, the patch, the merge, the budget, and whether rows see ahead."""
    keys, text = files.vision, section(files.model, "text_config")
    usual = "vision" if files.model.get("model_type") == "gemma4_unified" else None
    return (
        Pixels(BICUBIC).in_json(files.processor, normalises=False),
        keys.integer("patch_size", 16, high=256),
        keys.integer("pooling_kernel_size", 3, high=16),
        files.processor.integer("max_soft_tokens", _BUDGET),
        text.values.get(f"{text.prefix}use_bidirectional_attention", usual) == "vision",
    )


def _from_gguf(file: Mmproj) -> tuple[Pixels, int, int, int, bool]:
    """No key says whether rows see ahead. They do in all but the models with inputs by layer."""
    return (
        Pixels(BICUBIC).in_gguf(file.vision),
        file.vision.integer("patch_size", high=256),
        file.vision.integer("projector.scale_factor", 3, high=16),
        _BUDGET,
        not file.text.get("embedding_length_per_layer_input"),
    )


@dataclass(frozen=True)
class Gemma4(_Gemma4):
    """A row is the mean of its patches."""

    standardises: bool
    theta: float = 100.0

    model_types = ("gemma4",)
    projector_type = "gemma4v"
    layers_ahead = "sliding"
    modules = "vision_tower", "embed_vision"

    @classmethod
    def from_json(cls, files: JsonFiles) -> Self:
        keys, (pixels, patch, merge, budget, ahead) = files.vision, _from_json(files)
        keys.expect("hidden_activation", ("gelu_pytorch_tanh",), "another activation in its tower")
        vit = Vit.read(
            *(keys, _SIZES, keys.number("rms_norm_eps", 1e-6)),
            head_dim=keys.integer("head_dim", 64),
            is_gated=True,
            is_gemma=True,
            is_clipped=bool(keys.get("use_clipped_linears")),
        )
        keys.expect("num_key_value_heads", (vit.heads,), "shared keys in its vision tower")
        return cls(
            *(pixels, patch, merge, vit, files.out, budget),
            *(keys.integer("position_embedding_size", 10240, low=merge), ahead),
            *(bool(keys.get("standardize")), rope_theta(keys, 100.0)),
        )

    @classmethod
    def from_gguf(cls, file: Mmproj) -> Self:
        pixels, patch, merge, budget, ahead = _from_gguf(file)
        vit = Vit.from_gguf(
            *(file.vision, file.shapes),
            head_dim=file.shape("v.blk.0.attn_q_norm.weight", 1)[0],
            is_gated=True,
            is_gemma=True,
            is_clipped="v.blk.0.attn_q.input_min" in file.shapes,
        )
        table, standardises = file.shape(POSITIONS, 3)[1], "v.std_bias" in file.shapes
        return cls(pixels, patch, merge, vit, file.out, budget, table, ahead, standardises)

    def tensors(self) -> Shapes:
        hidden = self.vit.hidden
        shapes = super().tensors() | linear("v.patch_embd", hidden, 3 * self.patch**2)
        return shapes | {f"v.std_{n}": (hidden,) for n in ("bias", "scale") if self.standardises}

    def json_rules(self) -> Rules:
        layer = {f"{ours}.weight": f"{name}.linear.weight" for ours, name in _PRODUCTS.items()}
        return {
            PATCHES: self.channel_first(stored("vision_tower.patch_embedder.input_proj.weight")),
            POSITIONS: stored("vision_tower.patch_embedder.position_embedding_table"),
            **{f"v.std_{name}": stored(f"vision_tower.std_{name}") for name in ("bias", "scale")},
            "mm.input_projection": _PROJECTION,
            **{
                f"v.blk.{{}}.{ours}": stored(f"vision_tower.encoder.layers.{{}}.{name}")
                for ours, name in (layer | _PRODUCTS | _NORMS).items()
            },
        }

    def gguf_rules(self, file: Mmproj) -> Rules:
        return {PATCHES: stored(PATCHES).then(convolution)}

    def adjusted(self, name: str, tensor: Tensor) -> Tensor:
        """Each half of a head turns by itself, so its middle quarters change places."""
        if not name.endswith(("_q.weight", "_k.weight", "_q_norm.weight", "_k_norm.weight")):
            return tensor
        heads = 1 if "norm" in name else self.vit.heads
        quarters = np.arange(heads * self.vit.head_dim).reshape(heads, 2, 2, -1)
        return tensor.rows(quarters.swapaxes(1, 2))

    def run(self, network: Network, patches: Floats, where: Places) -> Floats:
        turns = frequencies(self.theta, self.vit.head_dim // 4)
        x = network.embedded(2 * (patches - 0.5), self.positions(network, where))
        x = network.encoded(x, axial_rotation(where[::-1], turns, turns))
        means = network.squares(x, self.merge).mean(1) * np.float32(math.sqrt(self.vit.hidden))
        if self.standardises:
            means = (means - network.vector("v.std_bias")) * network.vector("v.std_scale")
        return self.projected(network, means)


@dataclass(frozen=True)
class Gemma4Unified(_Gemma4):
    """A row is made straight from its pixels, which count as one patch."""

    model_types = ("gemma4_unified",)
    projector_type = "gemma4uv"
    layers_ahead = "all"
    modules = "vision_embedder", "embed_vision"

    @classmethod
    def from_json(cls, files: JsonFiles) -> Self:
        keys, (pixels, patch, merge, budget, ahead) = files.vision, _from_json(files)
        vit = Vit(0, keys.integer("mm_embed_dim", 3840), 0, 0, 0, keys.number("rms_norm_eps", 1e-6))
        table = keys.integer("mm_posemb_size", 1120)
        return cls(pixels, patch * merge, 1, vit, files.out, budget, table, ahead)

    @classmethod
    def from_gguf(cls, file: Mmproj) -> Self:
        pixels, patch, merge, budget, ahead = _from_gguf(file)
        _, table, hidden = file.shape(POSITIONS, 3)
        vit = Vit(0, hidden, 0, 0, 0, file.vision.decimal("attention.layer_norm_epsilon"))
        return cls(pixels, patch * merge, 1, vit, file.out, budget, table, ahead)

    def tensors(self) -> Shapes:
        hidden, values = self.vit.hidden, 3 * self.patch**2
        shapes = super().tensors() | linear("v.patch_embd", hidden, values, bias=True)
        for number, size in enumerate((values, hidden, hidden), 1):
            shapes |= norm(f"v.patch_norm.{number}", size, bias=True)
        return shapes

    def json_rules(self) -> Rules:
        def own(name: str) -> Rule:
            return stored(*(f"{module}.{name}" for module in self.modules))

        return {
            "v.patch_norm.1": self.channel_first(own("patch_ln1")),
            PATCHES: self.channel_first(own("patch_dense.weight")),
            "v.patch_embd": own("patch_dense"),
            "v.patch_norm.2": own("patch_ln2"),
            POSITIONS: own("pos_embedding").then(self._by_axis),
            "v.patch_norm.3": own("pos_norm"),
            "mm.input_projection": _PROJECTION,
        }

    def _by_axis(self, tensor: Tensor) -> Tensor:
        hidden = self.vit.hidden
        flat = tensor.fitted((self.table, 2, hidden)).reshaped((2 * self.table, hidden))
        order = np.arange(2 * self.table).reshape(-1, 2).T
        return flat.rows(order).reshaped((2, self.table, hidden))

    def run(self, network: Network, patches: Floats, where: Places) -> Floats:
        ops, eps = network.ops, 1e-5  # torch's default, which no config changes
        x = network.normed("v.patch_norm.1", ops.upload(patches), eps)
        x = network.normed("v.patch_norm.2", network.linear("v.patch_embd", x), eps)
        x = ops.combine(x, ops.upload(self.positions(network, where)), "sum")
        return self.projected(network, network.rows(network.normed("v.patch_norm.3", x, eps)))
