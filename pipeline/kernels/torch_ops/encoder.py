"""The encoders' ops in torch."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import gelu, scaled_dot_product_attention, silu

from pipeline.kernels.encoder import activation_number, check_segments
from pipeline.kernels.interface import AttentionSpec, PlainMlp

from .base import TorchBase, rms_norm, turned

_ACTIVATIONS: list[Callable[[Tensor], Tensor]] = [
    gelu,
    lambda x: gelu(x, approximate="tanh"),
    lambda x: x * torch.sigmoid(1.702 * x),
    silu,
    torch.relu,
]


class TorchEncoder(TorchBase):
    """Attention with no cache, and the plain MLP."""

    def attend_both_ways(
        self, qkv: Tensor, spec: AttentionSpec, rotation: Tensor | None, lengths: Sequence[int]
    ) -> Tensor:
        check_segments(qkv, spec, rotation, lengths)
        with self.on_this_thread():
            heads = torch.unflatten(qkv, 1, (-1, spec.head_dim)).transpose(0, 1)
            q, k, v = torch.split(heads, [spec.heads, spec.kv_heads, spec.kv_heads])
            q, k, v = rms_norm(q, spec.q_norm), rms_norm(k, spec.k_norm), rms_norm(v, spec.v_norm)
            if rotation is not None:
                q, k = (turned(part, 0, *rotation.chunk(2, dim=1)) for part in (q, k))
            k, v = (part.repeat_interleave(spec.heads // spec.kv_heads, 0) for part in (k, v))
            segments = (torch.split(part[None], list(lengths), 2) for part in (q, k, v))
            results = [
                scaled_dot_product_attention(queries, keys, values, scale=spec.scale)
                for queries, keys, values in zip(*segments, strict=True)
            ]
            return torch.cat(results, 2)[0].transpose(0, 1).flatten(1).contiguous()

    def plain_mlp(self, x: Tensor, mlp: PlainMlp, add_to: Tensor | None = None) -> Tensor:
        activation = _ACTIVATIONS[activation_number(mlp.activation)]
        with self.on_this_thread():
            hidden = activation(self.linear(x, (mlp.up,), None, mlp.up_bias))
            return self.linear(hidden, (mlp.down,), None, mlp.down_bias, add_to)

    def clamped(self, x: Tensor, low: float, high: float) -> Tensor:
        with self.on_this_thread():
            return x.clamp(low, high)
