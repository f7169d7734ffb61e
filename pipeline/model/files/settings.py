"""Typed look-ups in config.json or GGUF metadata, and the checks that both formats share."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pipeline.errors import InputError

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
        if heads % kv_heads or head_dim % 2 or not 0 < heads * head_dim <= _MAX_WIDTH:
            raise InputError(
                f"{self.label} describes impossible attention: {heads} heads of {head_dim} "
                f"values over {kv_heads} key-value heads. Download the model again."
            )
