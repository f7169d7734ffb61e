"""Typed look-ups in config.json or GGUF metadata, and from those a rope and a recurrent mixer."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pipeline.errors import InputError
from pipeline.model.config import BlockConfig
from pipeline.model.config.attention import RopeConfig
from pipeline.model.config.recurrent import MAX_SCAN_SIZE, MAX_TAPS

MAX_LAYERS = 4096  # bounds what a damaged count can make us allocate
_MAX_WIDTH = 1 << 20  # likewise


@dataclass(frozen=True)
class Settings:
    """Typed look-ups in a model's keys. Null is absent, and a key with no default is required."""

    values: Mapping[str, Any]
    label: str
    prefix: str = ""
    tensors: Collection[str] = ()  # a GGUF's, with no layer numbers
    _read: set[str] = field(default_factory=set)

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        value = self.values.get(self.prefix + key)
        return default if value is None else value

    def integer(self, key: str, default: int | None = None, low: int = 1, high: int = 2**31) -> int:
        value = self.get(key, default)
        if type(value) is float and value.is_integer():
            value = int(value)
        if type(value) is not int or not low <= value <= high:
            raise self.invalid(key, f"a whole number from {low} to {high}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 1e-30 < value < 1e30:
            raise self.invalid(key, "a positive number")
        return float(value)

    def decimal(self, key: str, default: float | None = None) -> float:
        """A stored float32 as the decimal it was made from: 1e-05, not 9.999999747e-06."""
        value = self.number(key, default)
        return value if self.get(key) is None else float(str(np.float32(value)))

    def invalid(self, key: str, wanted: str) -> InputError:
        found = "missing" if self.get(key) is None else f"{self.get(key)!r:.60}"
        return InputError(f"{self.label}: {self.prefix}{key} is {found}, and must be {wanted}.")

    def unsupported(self, what: str, remedy: str = "Choose another model.") -> InputError:
        return InputError(f"{self.label} uses {what}, which is not supported. {remedy}")

    def expect(self, key: str, allowed: tuple[Any, ...], what: str) -> None:
        """Refuse a setting that would be ignored at the price of wrong text."""
        value = self.get(key)
        if value is not None and value not in allowed:
            raise self.unsupported(f"{what} ({self.prefix}{key} = {value!r:.60})")

    def expect_unless_read(self, key: str, allowed: tuple[Any, ...], what: str) -> None:
        """The same for a setting that some families support, and show it by reading it."""
        if key not in self._read:
            self.expect(key, allowed, what)

    def check_heads(self, heads: int, kv_heads: int, head_dim: int) -> None:
        if (
            not kv_heads
            or heads % kv_heads
            or head_dim % 2
            or not 0 < heads * head_dim <= _MAX_WIDTH
        ):
            raise InputError(
                f"{self.label} describes impossible attention: {heads} heads of {head_dim} "
                f"values over {kv_heads} key-value heads. Download the model again."
            )


def rope_from_json(settings: Settings, context: int, head_dim: int = 0) -> RopeConfig:
    """A family that may turn only a part of each head, or has longrope, gives `head_dim`."""
    own = rope_parameters(settings)
    share = own.number("partial_rotary_factor", settings.number("partial_rotary_factor", 1))
    for level in () if head_dim else (settings, own):
        level.expect("partial_rotary_factor", (1,), "partial rotary embeddings")
    dims = int(head_dim * share)
    rope = _scaled(settings, own, context, dims // 2)
    return _turning(settings, rope, dims, head_dim) if head_dim else rope


def rope_parameters(settings: Settings) -> Settings:
    key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    values = settings.get(key, {})
    if not isinstance(values, dict):
        raise settings.invalid(key, "an object")
    if any(isinstance(value, dict) for value in values.values()):
        raise settings.unsupported(f"{key} that differ by layer type")
    return Settings(values, settings.label)


def _turning(settings: Settings, rope: RopeConfig, dims: int, head_dim: int) -> RopeConfig:
    if dims % 2 or not 0 < dims <= head_dim:
        raise settings.unsupported(f"a rotation of {dims} values in heads of {head_dim}")
    return replace(rope, dims=dims % head_dim)


def _scaled(settings: Settings, own: Settings, context: int, pairs: int) -> RopeConfig:
    theta = own.number("rope_theta", settings.number("rope_theta", 10000.0))
    scaling = own.get("rope_type", own.get("type", "default"))
    original = settings.integer(
        "original_max_position_embeddings", own.integer("original_max_position_embeddings", context)
    )
    match scaling:
        case "default":
            return RopeConfig(theta)
        case "linear":
            return RopeConfig(theta, scaling, own.number("factor"))
        case "dynamic":
            return RopeConfig(theta, scaling, own.number("factor"), context)
        case "llama3":
            low, high = own.number("low_freq_factor"), own.number("high_freq_factor")
            return RopeConfig(theta, scaling, own.number("factor"), original, low, high)
        # Early Phi-3 configs call it by the other two names.
        case "longrope" | "su" | "yarn" if pairs and (scaling != "yarn" or own.get("long_factor")):
            usual = _longrope_attention_factor(own.number("factor", context / original), original)
            return RopeConfig(
                theta,
                "longrope",
                original_context=original,
                attention_factor=own.number("attention_factor", usual),
                short_factors=_factors(own, "short_factor", pairs),
                long_factors=_factors(own, "long_factor", pairs),
            )
        case "yarn":
            factor = own.number("factor", context / original)
            return _yarn(own, RopeConfig(theta, scaling, factor, original))
    raise settings.unsupported(f"the rope scaling {scaling!r:.40}")


def _factors(own: Settings, key: str, pairs: int) -> tuple[float, ...]:
    values = own.get(key)
    valid = isinstance(values, list) and len(values) == pairs
    if not valid or not all(type(v) in (int, float) and 1e-30 < v < 1e30 for v in values):
        raise own.invalid(key, f"a list of {pairs} positive numbers")
    return tuple(map(float, values))


def _yarn(own: Settings, rope: RopeConfig) -> RopeConfig:
    attention = yarn_attention_factor(rope.factor)
    if own.get("mscale") and own.get("mscale_all_dim"):
        attention = yarn_attention_factor(rope.factor, own.number("mscale"))
        attention /= yarn_attention_factor(rope.factor, own.number("mscale_all_dim"))
    # The YaRN authors' own key, which vLLM and SGLang read and transformers does not know.
    attention *= own.number("attn_factor", 1)
    return replace(
        rope,
        beta_fast=own.number("beta_fast") if own.get("beta_fast") else rope.beta_fast,
        beta_slow=own.number("beta_slow") if own.get("beta_slow") else rope.beta_slow,
        truncate=bool(own.get("truncate", True)),
        attention_factor=own.number("attention_factor", attention),
    )


def rope_from_gguf(
    settings: Settings, context: int, head_dim: int, partial: bool = False, longrope: bool = False
) -> RopeConfig:
    """`partial` is for families that may turn only a part of each head. With `longrope`, the file
    holds its factors as tensors."""
    if not partial:
        settings.expect("rope.dimension_count", (head_dim,), "partial rotary embeddings")
    theta = settings.decimal("rope.freq_base", 10000.0)
    if longrope:
        original = settings.integer("rope.scaling.original_context_length")
        usual = _longrope_attention_factor(context / original, original)
        factor = settings.decimal("rope.scaling.attn_factor", usual)
        rope = RopeConfig(theta, "longrope", original_context=original, attention_factor=factor)
    else:
        rope = _scaled_in_gguf(settings, context, theta)
    return _turning(settings, rope, settings.integer("rope.dimension_count", head_dim), head_dim)


def _scaled_in_gguf(settings: Settings, context: int, theta: float) -> RopeConfig:
    settings.expect("rope.scaling.attn_factor", (1,), "a rescaled rotation")
    # Early files have only `scale_linear`, and some write a factor of 0 for none.
    key = "rope.scaling.factor" if settings.get("rope.scaling.factor") else "rope.scale_linear"
    factor = settings.decimal(key) if settings.get(key) else 1.0
    scaling = settings.get("rope.scaling.type", "linear")
    if scaling == "none" or (scaling == "linear" and factor == 1):
        return RopeConfig(theta)
    if scaling == "linear":
        return RopeConfig(theta, scaling, factor)
    if scaling != "yarn":
        raise settings.unsupported(f"the rope scaling {scaling!r:.40}")
    settings.expect("rope.scaling.yarn_ext_factor", (1,), "a variant of YaRN")
    settings.expect_unless_read("rope.scaling.yarn_log_multiplier", (0,), "a variant of YaRN")
    return RopeConfig(
        theta,
        scaling,
        factor,
        original_context=settings.integer("rope.scaling.original_context_length", context),
        beta_fast=settings.decimal("rope.scaling.yarn_beta_fast", RopeConfig.beta_fast),
        beta_slow=settings.decimal("rope.scaling.yarn_beta_slow", RopeConfig.beta_slow),
        truncate=bool(settings.get("rope.scaling.yarn_truncate", True)),
        attention_factor=yarn_factor_in_gguf(settings, yarn_attention_factor(factor)),
    )


def with_query_growth(settings: Settings, rope: RopeConfig) -> RopeConfig:
    """A GGUF's rope, with the scale of queries by position if it has one."""
    if not settings.get(key := "attention.temperature_scale"):
        return rope
    period = settings.integer("attention.temperature_length", rope.original_context)
    return replace(rope, query_growth=settings.decimal(key), query_period=period)


def yarn_factor_in_gguf(settings: Settings, usual: float) -> float:
    """The converter writes two keys under one name: `attention_factor`, which replaces the usual
    value, and `attn_factor`, which multiplies it.

    YaRN never scales by less than 1, so such a value is the second. So is one that comes with
    `extrapolation_factor`, which only the same configs have.
    """
    key = "rope.scaling.yarn_attn_factor"
    if settings.get(key) is None:
        return usual
    stated = settings.decimal(key)
    multiplies = stated < 1 or settings.get("rope.scaling.yarn_ext_factor") is not None
    return usual * stated if multiplies else stated


def yarn_attention_factor(factor: float, weight: float = 1.0) -> float:
    return 1.0 + 0.1 * weight * math.log(factor) if factor > 1 else 1.0


def _longrope_attention_factor(factor: float, original: int) -> float:
    return math.sqrt(1 + math.log(factor, original)) if min(factor, original) > 1 else 1.0


def supported_context(stated: int, blocks: Iterable[BlockConfig]) -> int:
    """The context that a model supports. Configs often state the one from before scaling."""
    context = stated
    for rope in filter(None, (getattr(block.mixer, "rope", None) for block in blocks)):
        if rope.scaling in ("linear", "dynamic"):
            context = max(context, int(stated * rope.factor))
        elif rope.scaling == "yarn":
            context = max(context, int(rope.original_context * rope.factor))
    return context


def scan_sizes(
    keys: Settings, heads: str, key_heads: str, key_dim: str, taps: str, *, values: int
) -> tuple[int, int, int, int, int]:
    """`RecurrentConfig`'s first fields, from the names of four settings and the values' width."""
    count, shared, dim = (
        keys.integer(key, high=MAX_SCAN_SIZE) for key in (heads, key_heads, key_dim)
    )
    if count % shared:
        raise keys.invalid(key_heads, f"a divisor of the {count} heads")
    if values % count:
        raise keys.invalid(heads, f"a divisor of the {values} values")
    if values // count > MAX_SCAN_SIZE:
        raise keys.unsupported(f"recurrent heads of more than {MAX_SCAN_SIZE} values")
    return count, shared, dim, values // count, keys.integer(taps, high=MAX_TAPS)


def scan_sizes_from_gguf(keys: Settings) -> tuple[int, int, int, int, int]:
    names = "ssm.time_step_rank", "ssm.group_count", "ssm.state_size", "ssm.conv_kernel"
    return scan_sizes(keys, *names, values=keys.integer("ssm.inner_size"))
