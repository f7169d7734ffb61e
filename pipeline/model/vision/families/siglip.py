"""SmolVLM and Gemma 3, whose tower is SigLIP: square views of one size, with learnt positions."""

import math
from dataclasses import dataclass, replace
from typing import Self

from PIL import Image

from pipeline.kernels.encoder import plain_activation
from pipeline.kernels.interface import Array, Floats
from pipeline.model.files.rules import Rules, plus_one, stored
from pipeline.model.files.settings import Settings
from pipeline.model.vision.decode import Size
from pipeline.model.vision.family import (
    MAX_SIDE,
    BothWays,
    Family,
    JsonFiles,
    Layout,
    Mmproj,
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
from pipeline.model.vision.pixels import BILINEAR, HALVES, LANCZOS, Pixels, Places

_LAYER = {
    "ln1": "layer_norm1",
    "ln2": "layer_norm2",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "out")},
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
}


def _vit(keys: Settings, hidden: int, heads: int) -> Vit:
    sizes = {"num_hidden_layers": 12, "hidden_size": hidden, "num_attention_heads": heads}
    activation = plain_activation(keys.get("hidden_act", "gelu_pytorch_tanh"))
    eps = keys.number("layer_norm_eps", 1e-6)
    return Vit.read(keys, {**sizes, "intermediate_size": 3072}, eps, activation=activation)


def _sizes(keys: Settings, tile: int | None = None, patch: int | None = None) -> tuple[int, int]:
    tile = keys.integer("image_size", tile, high=MAX_SIDE)
    return tile, keys.integer("patch_size", patch, high=tile)


@dataclass(frozen=True)
class _Siglip(Family):
    tile: int  # the side of a view, in pixels

    def checked(self, keys: Settings) -> Self:
        if self.tile // self.patch % self.merge:
            raise keys.unsupported(f"{self.tile // self.patch} patches in squares of {self.merge}")
        return self

    @property
    def tile_rows(self) -> int:
        return (self.tile // self.side) ** 2

    def cropped(self, view: Image.Image) -> Image.Image:
        """384 pixels make 27 patches of 14, and the rest is never seen."""
        seen = self.tile // self.patch * self.patch
        return view.crop((0, 0, seen, seen))

    def tensors(self) -> Shapes:
        hidden = self.vit.hidden
        return {
            **linear("v.patch_embd", hidden, 3 * self.patch**2, bias=True),
            POSITIONS: ((self.tile // self.patch) ** 2, hidden),
            **norm("v.post_ln", hidden, bias=True),
        }

    def json_rules(self) -> Rules:
        tower = self.modules[0]
        return {
            PATCHES: stored(f"{tower}.embeddings.patch_embedding.weight").then(convolution),
            "v.patch_embd": stored(f"{tower}.embeddings.patch_embedding"),
            "v.position_embd": stored(f"{tower}.embeddings.position_embedding"),
            "v.post_ln": stored(f"{tower}.post_layernorm"),
            **{
                f"v.blk.{{}}.{name}": stored(f"{tower}.encoder.layers.{{}}.{theirs}")
                for name, theirs in _LAYER.items()
            },
        }

    def gguf_rules(self, file: Mmproj) -> Rules:
        """Early files call each of the MLP's products by the other's name."""
        rules = {PATCHES: stored(PATCHES).then(convolution)}
        if file.shape("v.blk.0.ffn_up.weight", 2)[0] != self.vit.width:
            up, down = "v.blk.{}.ffn_up", "v.blk.{}.ffn_down"
            rules |= {up: stored(down), down: stored(up)}
        return rules

    def encoded(self, network: Network, patches: Floats, where: Places) -> Array:
        across = self.tile // self.patch
        positions = network.positions(0, across**2)[where[0] * across + where[1]]
        return network.normed("v.post_ln", network.encoded(network.embedded(patches, positions)))


@dataclass(frozen=True)
class SmolVlm(_Siglip):
    """A picture is stretched to whole tiles. Each is a view, and the last view is all of it."""

    longest: int  # the side that every picture is first given
    splits: bool = True

    model_types = "idefics3", "smolvlm"
    projector_type = "idefics3"
    architectures = ("llama",)
    modules = "vision_model", "connector"
    placeholder = row_token = "<image>"

    @classmethod
    def from_json(cls, files: JsonFiles) -> Self:
        keys, (tile, patch) = files.processor, _sizes(files.vision, 224, 32)
        section(keys, "max_image_size").integer("longest_edge", low=tile, high=tile)
        return cls(
            Pixels(LANCZOS, HALVES, HALVES).in_json(keys),
            *(patch, files.model.integer("scale_factor", 2), _vit(files.vision, 1152, 16)),
            *(files.out, tile, section(keys, "size").integer("longest_edge", high=MAX_SIDE)),
            bool(keys.get("do_image_splitting", True)),
        ).checked(files.model)

    @classmethod
    def from_gguf(cls, file: Mmproj) -> Self:
        keys, (tile, patch) = file.vision, _sizes(file.vision)
        return cls(
            Pixels(LANCZOS, HALVES, HALVES).in_gguf(keys),
            *(patch, keys.integer("projector.scale_factor"), Vit.from_gguf(keys, file.shapes)),
            *(file.out, tile, keys.integer("preproc_image_size", 4 * tile, high=MAX_SIDE)),
        ).checked(keys)

    @property
    def most_rows(self) -> tuple[int, int]:
        return self.tile_rows, self.tile_rows * (1 + math.ceil(self.longest / self.tile) ** 2)

    def within(self, rows: int) -> Self:
        across = max(math.isqrt(max(rows // self.tile_rows - 1, 0)), 1)
        return replace(self, longest=min(self.longest, across * self.tile))

    def resized(self, size: Size) -> Size:
        """The shorter side is made even. The processor has a limit of its own after that."""
        size = _with_longest(size, self.longest)
        size = Size(*(max(n + n % 2 * (n != self.longest), 1) for n in size))
        if max(size) > 4096:
            size = Size(*(max(n, 1) for n in _with_longest(size, 4096)))
        return size

    def _tiles(self, size: Size) -> tuple[int, int]:
        """How many across and down, for a resized picture."""
        if not self.splits:
            return 1, 1
        whole = _with_longest(size, math.ceil(max(size) / self.tile) * self.tile)
        return max(math.ceil(whole.width / self.tile), 1), max(
            math.ceil(whole.height / self.tile), 1
        )

    def layout(self, size: Size) -> Layout:
        across, down = self._tiles(self.resized(size))
        edge, rows = "<fake_token_around_image>", self.row_token * self.tile_rows
        whole = f"{edge}<global-img>{rows}{edge}"
        if across * down == 1:
            return Layout(whole, self.tile_rows)
        lines = (
            "".join(f"{edge}<row_{y + 1}_col_{x + 1}>{rows}" for x in range(across))
            for y in range(down)
        )
        return Layout("\n".join([*lines, "", whole]), (across * down + 1) * self.tile_rows)

    def views(self, picture: Image.Image) -> list[Image.Image]:
        size, tile = self.resized(Size(*picture.size)), self.tile
        across, down = self._tiles(size)
        picture = self.pixels.resized(
            self.pixels.resized(picture, *size), across * tile, down * tile
        )
        corners = [(x * tile, y * tile) for y in range(down) for x in range(across)]
        views = [picture.crop((x, y, x + tile, y + tile)) for x, y in corners]
        if len(views) > 1:
            views.append(self.pixels.resized(picture, tile, tile))
        return list(map(self.cropped, views))

    def tensors(self) -> Shapes:
        return super().tensors() | linear("mm.model.fc", self.out, self.vit.hidden * self.merge**2)

    def json_rules(self) -> Rules:
        return {**super().json_rules(), "mm.model.fc": stored("connector.modality_projection.proj")}

    def run(self, network: Network, patches: Floats, where: Places) -> Floats:
        x = network.merged(self.encoded(network, patches, where), self.merge)
        return network.rows(network.linear("mm.model.fc", x))


def _with_longest(size: Size, longest: int) -> Size:
    """Rounded as the processor rounds it."""
    aspect = size.width / size.height
    if aspect >= 1:
        return Size(longest, int(longest / aspect))
    return Size(int(longest * aspect), longest)


@dataclass(frozen=True)
class Gemma3(_Siglip):
    """A picture is stretched to one view, and a row is the mean of its patches."""

    model_types = ("gemma3",)
    projector_type = "gemma3"
    architectures = ("gemma3",)
    modules = "vision_tower", "multi_modal_projector"
    placeholder, row_token = "<start_of_image>", "<image_soft_token>"

    @classmethod
    def from_json(cls, files: JsonFiles) -> Self:
        keys, (tile, patch) = files.processor, _sizes(files.vision, 224, 16)
        keys.expect("do_pan_and_scan", (False,), "pan and scan")
        for key in "width", "height":
            section(keys, "size").integer(key, tile, low=tile, high=tile)
        across = tile // patch
        rows = files.model.integer("mm_tokens_per_image", 256, high=across**2)
        pixels, vit = Pixels(BILINEAR, HALVES, HALVES).in_json(keys), _vit(files.vision, 768, 12)
        return cls(pixels, patch, across // math.isqrt(rows), vit, files.out, tile).checked(keys)

    @classmethod
    def from_gguf(cls, file: Mmproj) -> Self:
        keys, (tile, patch) = file.vision, _sizes(file.vision)
        pixels, vit = (
            Pixels(BILINEAR, HALVES, HALVES).in_gguf(keys),
            Vit.from_gguf(keys, file.shapes),
        )
        merge = keys.integer("projector.scale_factor", 4)
        return cls(pixels, patch, merge, vit, file.out, tile).checked(keys)

    @property
    def both_ways(self) -> BothWays:
        return "all"

    @property
    def most_rows(self) -> tuple[int, int]:
        return self.tile_rows, self.tile_rows

    def layout(self, size: Size) -> Layout:
        rows = self.row_token * self.tile_rows
        return Layout(f"\n\n<start_of_image>{rows}<end_of_image>\n\n", self.tile_rows)

    def views(self, picture: Image.Image) -> list[Image.Image]:
        return [self.cropped(self.pixels.resized(picture, self.tile, self.tile))]

    def tensors(self) -> Shapes:
        hidden = self.vit.hidden
        own = norm("mm.soft_emb_norm", hidden) | linear("mm.input_projection", self.out, hidden)
        return super().tensors() | own

    def json_rules(self) -> Rules:
        projection = stored("multi_modal_projector.mm_input_projection_weight")
        return {
            **super().json_rules(),
            "mm.soft_emb_norm": plus_one("multi_modal_projector.mm_soft_emb_norm"),
            "mm.input_projection.weight": projection.transposed(),
        }

    def gguf_rules(self, file: Mmproj) -> Rules:
        name = "mm.input_projection"
        return {**super().gguf_rules(file), name: stored(name).transposed()}

    def run(self, network: Network, patches: Floats, where: Places) -> Floats:
        means = network.squares(self.encoded(network, patches, where), self.merge).mean(1)
        x = network.normed("mm.soft_emb_norm", network.ops.upload(means))
        return network.rows(network.linear("mm.input_projection", x))
