"""Typed look-ups in config.json or GGUF metadata, and the checks that both formats share."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pipeline.errors import InputError
from pipeline.model.config import ModelConfig, RopeConfig

MAX_LAYERS = 4096  # bounds what a damaged count can make us allocate


@dataclass(frozen=True)
class Settings:
    """Null counts as absent. A key with no default is required."""

    values: Mapping[str, Any]
    label: str
    prefix: str = ""

    def get(self, key: str, default: Any = None) -> Any:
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


def yarn_attention_factor(factor: float, weight: float = 1.0) -> float:
    return 1.0 + 0.1 * weight * math.log(factor) if factor > 1 else 1.0


def scaled_context(stated: int, rope: RopeConfig) -> int:
    """The context that a model supports. Configs often state the one from before scaling."""
    if rope.scaling in ("linear", "dynamic"):
        return max(stated, int(stated * rope.factor))
    if rope.scaling == "yarn":
        return max(stated, int(rope.original_context * rope.factor))
    return stated


def checked(config: ModelConfig, label: str) -> ModelConfig:
    if config.heads % config.kv_heads or config.head_dim % 2 or not config.head_dim:
        raise InputError(
            f"{label} describes impossible attention: {config.heads} heads of {config.head_dim} "
            f"values over {config.kv_heads} key-value heads. Download the model again."
        )
    return config
