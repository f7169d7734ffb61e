"""The angles of the rotary position embedding."""

import math
from dataclasses import astuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pipeline.kernels.interface import Floats
from pipeline.model.config import ROPE_FREQS
from pipeline.model.config.attention import LONG_FACTORS, SHORT_FACTORS, RopeConfig
from pipeline.model.loader import Loader

Doubles = NDArray[np.float64]

_TABLE = 16  # positions


class Rope:
    """Computes the rotary embedding's angles for given positions.

    `divisors` slow each frequency. Longrope has two rows of them: the short and the long.
    A token gets the angles of the position that lies `behind` its own.
    """

    def __init__(
        self, config: RopeConfig, head_dim: int, divisors: Floats | None = None, behind: int = 0
    ) -> None:
        self._behind = behind
        self._config, dims = config, config.dims or head_dim
        # Equal for ropes that turn alike.
        self.key = repr(
            (astuple(config), dims, behind, None if divisors is None else divisors.tolist())
        )
        self._exponents = np.arange(0, dims, 2) / dims
        plain = config.theta**-self._exponents
        kept = _share_unscaled(config, plain)
        self._frequencies = plain * (kept + (1 - kept) / config.factor)
        if divisors is not None:
            self._frequencies = self._frequencies / divisors
        if config.still_pairs:
            self._frequencies[..., -config.still_pairs :] = 0
        self._table_first, self._table = -1, np.empty((0, dims), np.float32)

    def rotation_at(self, position: int) -> Floats:
        """One position's row with no excess, from a table of its neighbours.

        Between two layers numpy's code has left the processor's caches, so that working out the
        angles in each decode step would cost a small model several percent.
        """
        first = position - position % _TABLE
        if first != self._table_first:
            positions = np.arange(first, first + _TABLE, dtype=np.float64)
            self._table_first, self._table = first, self.rotation(positions)
        return self._table[position - first : position - first + 1]

    def rotation_on_axes(self, positions: Doubles, sections: tuple[int, int]) -> Floats:
        """For `[tokens, 3]` of time, height and width. The pairs take the three in turn, until
        height and width have had as many as `sections` says. The rest go by time."""
        by_axis = [self.rotation(positions[:, axis]) for axis in range(3)]
        pairs = len(self._exponents)
        for axis, count in enumerate(sections, start=1):
            own = np.arange(pairs)[axis : 3 * count : 3]
            own = np.concatenate([own, own + pairs])
            by_axis[0][:, own] = by_axis[axis][:, own]
        return by_axis[0]

    def rotation(self, positions: Doubles, excess: ArrayLike = 0) -> Floats:
        """`[tokens, dims]`: cosines, then sines. `excess` is the batch's `excess_by_row`.

        A last column has the queries' scale, if that grows. A row depends on its own position and
        excess alone.
        """
        config, frequencies = self._config, self._frequencies
        if config.scaling == "longrope":
            frequencies = frequencies[np.minimum(excess, 1)]
        angles = (positions[:, None] - self._behind) * frequencies
        if config.scaling == "dynamic":
            # Theta is that of the whole prompt, and grows with each token of the reply.
            lengths = np.maximum(positions + 1, np.add(excess, config.original_context))
            growth = 1 + config.factor * (lengths[:, None] / config.original_context - 1)
            dims = 2 * len(self._exponents)
            angles *= growth ** (-self._exponents * dims / (dims - 2))
        both = np.concatenate([np.cos(angles), np.sin(angles)], axis=1)
        both *= config.attention_factor
        if config.query_growth:
            scales = 1 + config.query_growth * np.log1p(positions // config.query_period)
            both = np.column_stack([both, scales])
        return np.asarray(both, np.float32)


def load_rope(load: Loader, config: RopeConfig, head_dim: int) -> Rope:
    checkpoint, pairs = load.checkpoint, (config.dims or head_dim) // 2
    if config.scaling != "longrope":
        is_divided = config.takes_divisors and checkpoint.has(ROPE_FREQS)
        return Rope(config, head_dim, checkpoint.vector(ROPE_FREQS, pairs) if is_divided else None)
    if config.long_factors:
        return Rope(config, head_dim, np.array([config.short_factors, config.long_factors], "f4"))
    stored = [checkpoint.vector(name, pairs) for name in (SHORT_FACTORS, LONG_FACTORS)]
    return Rope(config, head_dim, np.stack(stored))


def _share_unscaled(config: RopeConfig, frequencies: Doubles) -> Doubles:
    """For each frequency, 1 where it stays as trained and 0 where the factor slows it in full."""
    if config.scaling == "llama3":
        turns = config.original_context * frequencies / (2 * math.pi)
        low, high = config.low_freq_factor, config.high_freq_factor
        return np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    if config.scaling == "yarn":
        pairs = len(frequencies)
        # The pairs that make beta_fast and beta_slow turns within the original context.
        low, high = (
            pairs * math.log(config.original_context / (2 * math.pi * turns), config.theta)
            for turns in (config.beta_fast, config.beta_slow)
        )
        if config.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * pairs - 1)
        ramp = (np.arange(pairs, dtype=np.float64) - low) / (high - low or 0.001)
        return 1 - np.clip(ramp, 0, 1)
    return np.full_like(frequencies, config.scaling != "linear")
