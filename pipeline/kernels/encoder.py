"""The arguments of the ops that only encoders use, and their checks."""

from collections.abc import Sequence
from typing import Any

from pipeline.errors import InputError

from .interface import PLAIN_ACTIVATIONS, Array, AttentionSpec, Norm, check_heads

_OTHER_NAMES = {
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "swish": "silu",
}


def plain_activation(name: Any) -> str:
    """The one of PLAIN_ACTIVATIONS that a config means by this."""
    kind = _OTHER_NAMES.get(str(name), str(name))
    if kind not in PLAIN_ACTIVATIONS:
        raise InputError(f"the activation {name!r} is not supported in an encoder")
    return kind


def activation_number(kind: str) -> int:
    if kind not in PLAIN_ACTIVATIONS:
        raise ValueError(f"unknown activation {kind!r}")
    return PLAIN_ACTIVATIONS.index(kind)


def encoder_attention(
    heads: int,
    head_dim: int,
    kv_heads: int | None = None,
    scale: float | None = None,
    q_norm: Norm | None = None,
    k_norm: Norm | None = None,
    v_norm: Norm | None = None,
) -> AttentionSpec:
    """A spec with all the options that `attend_both_ways` has."""
    scale = head_dim**-0.5 if scale is None else scale
    return AttentionSpec(
        heads, kv_heads or heads, head_dim, scale, 0, "f32", q_norm, k_norm, v_norm=v_norm
    )


def check_segments(
    qkv: Array, spec: AttentionSpec, rotation: Array | None, lengths: Sequence[int]
) -> None:
    norms = spec.q_norm, spec.k_norm, spec.v_norm
    plain = encoder_attention(spec.heads, spec.head_dim, spec.kv_heads, spec.scale, *norms)
    is_plain = all(own is other or own == other for own, other in zip(spec, plain, strict=True))
    if not is_plain or spec.heads % spec.kv_heads or spec.head_dim % 2:
        raise ValueError("this attention shape is not supported")
    if qkv.shape[1] != (spec.heads + spec.cached_heads) * spec.head_dim:
        raise ValueError("an array has the wrong size")
    if min(lengths, default=0) < 1 or sum(lengths) != len(qkv):
        raise ValueError(f"the segments do not cover the batch's {len(qkv)} rows")
    check_heads(qkv, spec.head_dim, 0, rotation)
