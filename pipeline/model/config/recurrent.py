"""The shapes of the recurrent mixers."""

from dataclasses import dataclass

from . import MixerConfig, MixerCost, Shape, optional

MAX_TAPS = 16  # these two are the native scan's limits
MAX_SCAN_SIZE = 4096  # heads, and their dimensions


@dataclass(frozen=True)
class RecurrentConfig(MixerConfig):
    """The sizes that all recurrent mixers have. `ScanSpec` says what the fields mean."""

    is_base = True  # and so describes no mixer itself

    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    taps: int
    residual_scale: float = 1.0

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def values(self) -> int:
        return self.heads * self.value_dim

    @property
    def channels(self) -> int:
        return 2 * self.keys + self.values

    def tensors(self, hidden: int) -> dict[str, Shape]:
        return {
            "attn_norm.weight": (hidden,),
            "ssm_conv1d.weight": (self.channels, self.taps),
            "ssm_dt.bias": (self.heads,),
            "ssm_a": (self.heads,),  # the rate itself, not its logarithm
            "ssm_out.weight": (hidden, self.values),
        }

    def inner(self, hidden: int) -> int:
        return self.values

    @property
    def is_possible(self) -> bool:
        fits = max(self.heads, self.key_dim, self.value_dim) <= MAX_SCAN_SIZE
        divides = self.key_heads > 0 and not self.heads % self.key_heads
        return fits and divides and self.taps <= MAX_TAPS

    def cost(self, cache_type: str) -> MixerCost:
        memory = self.values * self.key_dim
        return MixerCost(state_bytes=4 * (memory + (self.taps - 1) * self.channels), ops=6 * memory)


@dataclass(frozen=True)
class DeltaNetConfig(RecurrentConfig):
    """The shape of a gated delta net."""

    # The heads' order is the file's, because a quantised ssm_out cannot have its columns moved.
    tiled: bool = False
    sigmoid_gate: bool = optional(False)

    def tensors(self, hidden: int) -> dict[str, Shape]:
        return super().tensors(hidden) | {
            "attn_qkv.weight": (self.channels, hidden),
            "attn_gate.weight": (self.values, hidden),
            "ssm_beta.weight": (self.heads, hidden),
            "ssm_alpha.weight": (self.heads, hidden),
            "ssm_norm.weight": (self.value_dim,),
        }


@dataclass(frozen=True)
class KdaConfig(RecurrentConfig):
    """Kimi's delta attention: a delta net whose fade differs by row of the memory.

    That and the gate each come from a projection through `key_dim` values.
    """

    lower_bound: float = 0.0  # if not 0, the logarithm of a fade never falls below minus this

    def tensors(self, hidden: int) -> dict[str, Shape]:
        shapes = super().tensors(hidden)
        shapes["attn_output.weight"] = shapes.pop("ssm_out.weight")
        return shapes | {
            **dict.fromkeys(("attn_q.weight", "attn_k.weight"), (self.keys, hidden)),
            "attn_v.weight": (self.values, hidden),
            **dict.fromkeys(("ssm_f_a.weight", "ssm_g_a.weight"), (self.key_dim, hidden)),
            "ssm_f_b.weight": (self.keys, self.key_dim),
            "ssm_g_b.weight": (self.values, self.key_dim),
            "ssm_beta.weight": (self.heads, hidden),
            "ssm_dt.bias": (self.keys,),
            "ssm_norm.weight": (self.value_dim,),
        }

    @property
    def is_possible(self) -> bool:
        return super().is_possible and self.heads == self.key_heads


@dataclass(frozen=True)
class MambaConfig(RecurrentConfig):
    """Mamba-2, whose groups are the key heads and whose state size is `key_dim`."""

    conv_bias: bool = True
    bias: bool = False  # on both products

    def tensors(self, hidden: int) -> dict[str, Shape]:
        rows = self.values + self.channels + self.heads
        shapes = super().tensors(hidden) | {
            "ssm_in.weight": (rows, hidden),
            "ssm_d": (self.heads,),
            "ssm_norm.weight": (self.key_heads, self.values // self.key_heads),
        }
        if self.conv_bias:
            shapes["ssm_conv1d.bias"] = (self.channels,)
        if self.bias:
            shapes |= {"ssm_in.bias": (rows,), "ssm_out.bias": (hidden,)}
        return shapes


@dataclass(frozen=True)
class ShortConvConfig(MixerConfig):
    """A short causal convolution between two gates, which remembers only its last inputs."""

    channels: int
    taps: int
    bias: bool = False  # on the convolution and both products

    def tensors(self, hidden: int) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {
            "shortconv.in_proj.weight": (3 * self.channels, hidden),
            "shortconv.conv.weight": (self.channels, self.taps),
            "shortconv.out_proj.weight": (hidden, self.channels),
        }
        if self.bias:
            shapes |= {name.replace("weight", "bias"): one[:1] for name, one in shapes.items()}
        return {"attn_norm.weight": (hidden,)} | shapes

    def inner(self, hidden: int) -> int:
        return self.channels

    @property
    def is_possible(self) -> bool:
        return 1 < self.taps <= MAX_TAPS

    def cost(self, cache_type: str) -> MixerCost:
        history = (self.taps - 1) * self.channels
        return MixerCost(state_bytes=4 * history, ops=2 * (history + self.channels))
