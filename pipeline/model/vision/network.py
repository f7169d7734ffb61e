"""A vision transformer's shape, and its tensors once they are loaded."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

import numpy as np

from pipeline.errors import InputError
from pipeline.kernels.block_types import FLOAT_TYPES
from pipeline.kernels.encoder import encoder_attention
from pipeline.kernels.interface import (
    Activation,
    Array,
    Bytes,
    Floats,
    Mlp,
    Norm,
    PlainMlp,
)
from pipeline.model.config import Shape
from pipeline.model.encoder.layer import EncoderLayer, GatedMlp, Linear, RowNorm
from pipeline.model.files.settings import Settings
from pipeline.model.files.tensor import Tensor, row_bytes
from pipeline.model.loader import Loader

Shapes: TypeAlias = dict[str, Shape]

PATCHES, POSITIONS = "v.patch_embd.weight", "v.position_embd.weight"
_BOUNDS = "input_min", "input_max", "output_min", "output_max"
_QKV = "attn_q", "attn_k", "attn_v"
_MAX_LAYERS = 256
_MAX_WIDTH = 1 << 16


def linear(name: str, rows: int, columns: int, bias: bool = False) -> Shapes:
    return {f"{name}.weight": (rows, columns)} | ({f"{name}.bias": (rows,)} if bias else {})


def norm(name: str, size: int, bias: bool = False) -> Shapes:
    """With a bias it is a layer norm, and without one an RMS norm."""
    return {f"{name}.{kind}": (size,) for kind in ("weight", "bias")[: 1 + bias]}


@dataclass(frozen=True)
class Vit:
    """The layers of a tower, which are all alike."""

    layers: int
    hidden: int
    heads: int
    head_dim: int
    width: int  # of the MLP
    eps: float
    activation: str = "gelu_tanh"
    is_gated: bool = False  # with RMS norms and no biases; if not, layer norms and biases
    is_fused: bool = False  # q, k and v are one tensor
    is_gemma: bool = False  # norms on q, k and v and after each half, and scores are not scaled
    is_clipped: bool = False  # each product has bounds on its input and its output

    @classmethod
    def read(cls, keys: Settings, defaults: dict[str, int | None], eps: float, **rest: Any) -> Self:
        """`defaults` has the keys of the layers, the hidden size, the heads and the width."""
        layers, hidden, heads, width = (
            keys.integer(key, default, high=_MAX_WIDTH if at else _MAX_LAYERS)
            for at, (key, default) in enumerate(defaults.items())
        )
        head_dim = rest.pop("head_dim", hidden // heads)
        keys.check_heads(heads, heads, head_dim)
        if head_dim % 4:  # two axes of pairs
            raise keys.unsupported(f"a vision tower with heads of {head_dim} values")
        return cls(layers, hidden, heads, head_dim, width, eps, **rest)

    @classmethod
    def from_gguf(cls, keys: Settings, shapes: Shapes, **rest: Any) -> Self:
        """Early files state no width or a wrong one, so it is taken from a matrix."""
        width = math.prod(shapes.get("v.blk.0.ffn_up.weight", (0,)))
        width //= keys.integer("embedding_length")
        names = dict.fromkeys(("block_count", "embedding_length", "attention.head_count"))
        eps = keys.decimal("attention.layer_norm_epsilon")
        return cls.read(keys, names | {"ffn_up.weight": width or None}, eps, **rest)

    @property
    def padded_width(self) -> int:
        """Whole blocks, so that the MLP's second matrix can be quantised: SigLIP's 4,304 is not."""
        return -(-self.width // 32) * 32

    def tensors(self) -> Shapes:
        hidden, inner, bias = self.hidden, self.heads * self.head_dim, not self.is_gated
        products = {"attn_qkv": (3 * inner, hidden)}
        if not self.is_fused:
            products = dict.fromkeys(_QKV, (inner, hidden))
        products |= {"attn_out": (hidden, inner), "ffn_down": (hidden, self.padded_width)}
        for name in ("ffn_up", "ffn_gate")[: 1 + self.is_gated]:
            products[name] = self.padded_width, hidden
        shapes = norm("ln1", hidden, bias) | norm("ln2", hidden, bias)
        for name, shape in products.items():
            shapes |= linear(name, *shape, bias)
            shapes |= {f"{name}.{bound}": (1,) for bound in _BOUNDS if self.is_clipped}
        if self.is_gemma:
            shapes |= norm("attn_post_norm", hidden) | norm("ffn_post_norm", hidden)
            shapes |= norm("attn_q_norm", self.head_dim) | norm("attn_k_norm", self.head_dim)
        return {f"v.blk.{n}.{name}": s for n in range(self.layers) for name, s in shapes.items()}

    def padded(self, name: str, tensor: Tensor) -> Tensor:
        """With zeros up to `padded_width`, if it is one of the MLP's."""
        more = self.padded_width - self.width
        if more and name.endswith(".ffn_up.bias"):
            return tensor.fitted((self.width,)).mapped(lambda values: np.pad(values, (0, more)))
        if more and name.endswith((".ffn_up.weight", ".ffn_gate.weight")):
            return _with_zeros(tensor.fitted((self.width, self.hidden)), more, 0)
        if more and name.endswith(".ffn_down.weight"):
            tensor = tensor.fitted((self.hidden, self.width))
            is_float = tensor.type in FLOAT_TYPES
            return _with_zeros(tensor if is_float else tensor.mapped(np.asarray), 0, more)
        return tensor

    def working_values(self) -> int:
        """About the most floats that a patch needs at once."""
        mlp = self.padded_width * (3 if self.is_clipped else 1)
        return 4 * self.hidden + 5 * self.heads * self.head_dim + mlp


def _with_zeros(tensor: Tensor, rows: int, columns: int) -> Tensor:
    shape = tensor.height + rows, tensor.shape[1] + columns

    def read(start: int, stop: int) -> Bytes:
        out = np.zeros((stop - start, row_bytes(tensor.type, shape[1])), np.uint8)
        data = tensor.read_rows(min(start, tensor.height), min(stop, tensor.height))
        out[: len(data), : data.shape[1]] = data
        return out

    return replace(tensor, shape=shape, read=read)


def is_matrix(name: str, shape: Shape) -> bool:
    """Whether the ops hold it. The rows of a table of positions are read as they are needed."""
    return len(shape) == 2 and name != POSITIONS


def quant_of(name: str, quant: str | None) -> str | None:
    """The first product is never quantised, and the others keep 8 bits.

    At 4 bits SmolVLM's rows are off by 27% instead of 2.6%, and come no sooner.
    """
    return "q8_0" if quant and name != PATCHES else None


class Network:
    """A tower's loaded tensors, and the steps that use them by name."""

    def __init__(self, loader: Loader, vit: Vit, shapes: Shapes, quant: str | None) -> None:
        self.ops, self.vit = loader.ops, vit
        self.check: Callable[[], None] = lambda: None  # runs before each layer
        self._checkpoint = loader.checkpoint
        self._held: dict[str, Any] = {}
        for name, shape in shapes.items():
            if is_matrix(name, shape):
                loader.quant = quant_of(name, quant)
                self._held[name] = loader.matrix(name, shape[0], shape[1])
            elif len(shape) == 1 and not name.endswith(_BOUNDS):
                self._held[name] = loader.array(name)
        self._layers = [self._layer(f"v.blk.{n}.") for n in range(vit.layers)]

    def positions(self, start: int, stop: int) -> Floats:
        return self._checkpoint.tensor(POSITIONS).read_floats(start, stop)

    def vector(self, name: str) -> Floats:
        return self._checkpoint.floats(name)

    def embedded(self, patches: Floats, positions: Floats | None = None) -> Array:
        add_to = None if positions is None else self.ops.upload(positions)
        return self._linear("v.patch_embd")(self.ops, self.ops.upload(patches), add_to)

    def linear(self, name: str, x: Array) -> Array:
        return self._linear(name)(self.ops, x)

    def normed(self, name: str, x: Array, eps: float | None = None) -> Array:
        return self._norm(name, eps)(self.ops, x)

    def mlp(self, up: str, down: str, activation: str, x: Array) -> Array:
        return self.ops.plain_mlp(x, self._plain_mlp(up, down, activation))

    def each_layer(self, x: Array, rotation: Floats | None = None) -> Iterator[Array]:
        """Each layer's result, which the next may overwrite."""
        turning = None if rotation is None else self.ops.upload(rotation)
        for layer in self._layers:
            self.check()
            yield (x := layer(self.ops, x, [x.shape[0]], turning))

    def encoded(self, x: Array, rotation: Floats | None = None) -> Array:
        for result in self.each_layer(x, rotation):
            x = result
        return x

    def rows(self, x: Array) -> Floats:
        """A copy in host memory."""
        return np.array(self.ops.download(x))

    def squares(self, x: Array, merge: int) -> Floats:
        """`[rows, patches of a row, width]`, in host memory."""
        return self.ops.download(x).reshape(-1, merge * merge, x.shape[1])

    def merged(self, x: Array, merge: int) -> Array:
        """The patches of each row, side by side."""
        squares = self.squares(x, merge)
        return self.ops.upload(squares.reshape(len(squares), -1))

    def _norm(self, name: str, eps: float | None = None) -> RowNorm:
        held = self._held
        return RowNorm(held[f"{name}.weight"], held.get(f"{name}.bias"), eps or self.vit.eps)

    def _linear(self, *names: str) -> Linear:
        """Their rows end to end."""
        matrices = tuple(self._held[f"{name}.weight"] for name in names)
        self.ops.prepare(matrices)
        bias = self._held.get(f"{names[0]}.bias")
        if bias is not None and len(names) > 1:
            bias = self.ops.upload(np.concatenate([self.vector(f"{n}.bias") for n in names]))
        if not self._checkpoint.has(f"{names[0]}.{_BOUNDS[0]}"):
            return Linear(matrices, bias)
        a, b, c, d = (self.vector(f"{names[0]}.{bound}").item() for bound in _BOUNDS)
        if not (a <= b and c <= d):
            raise InputError(f"The bounds of {names[0]} are damaged. Download the model again.")
        return Linear(matrices, bias, (a, b), (c, d))

    def _plain_mlp(self, up: str, down: str, activation: str) -> PlainMlp:
        first, second = self._linear(up), self._linear(down)
        return PlainMlp(first.matrices[0], first.bias, second.matrices[0], second.bias, activation)

    def _mlp(self, prefix: str) -> PlainMlp | Mlp | GatedMlp:
        names, vit = [f"{prefix}ffn_{name}" for name in ("gate", "up", "down")], self.vit
        if not vit.is_gated:
            return self._plain_mlp(names[1], names[2], vit.activation)
        if vit.is_clipped:
            gate, up, down = map(self._linear, names)
            return GatedMlp(gate, up, down, Activation(vit.activation))
        first, second, last = (self._held[f"{name}.weight"] for name in names)
        self.ops.prepare((first, second), (last,))
        return Mlp(first, second, last, Activation(vit.activation))

    def _layer(self, prefix: str) -> EncoderLayer:
        vit = self.vit
        names = [prefix + name for name in (("attn_qkv",) if vit.is_fused else _QKV)]
        layer = EncoderLayer(
            encoder_attention(vit.heads, vit.head_dim),
            tuple(map(self._linear, names)) if vit.is_clipped else (self._linear(*names),),
            self._linear(f"{prefix}attn_out"),
            self._mlp(prefix),
            self._norm(f"{prefix}ln1"),
            self._norm(f"{prefix}ln2"),
        )
        if not vit.is_gemma:
            return layer
        q, k = (Norm(self._held[f"{prefix}attn_{n}_norm.weight"], vit.eps) for n in "qk")
        v = Norm(self.ops.upload(np.ones(vit.head_dim, np.float32)), vit.eps)
        return layer._replace(
            attention=layer.attention._replace(scale=1.0, q_norm=q, k_norm=k, v_norm=v),
            attention_post_norm=self._norm(f"{prefix}attn_post_norm"),
            mlp_post_norm=self._norm(f"{prefix}ffn_post_norm"),
        )


def convolution(tensor: Tensor) -> Tensor:
    """A patch embedding as a matrix. A still picture fills every frame of one that has several."""

    def flat(values: Floats) -> Floats:
        if values.shape[1] != 3:  # MLX has the channel last
            values = np.moveaxis(values, -1, 1)
        frames = values.reshape(len(values), 3, -1, values.shape[-1] ** 2)
        return np.asarray(frames.sum(2).reshape(len(values), -1))

    return tensor.mapped(flat)
