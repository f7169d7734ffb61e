"""Recurrent layers with random weights."""

import numpy as np

from pipeline.kernels.interface import Norm, ScanSpec


def random_scan(ops, rule, heads=6, key_heads=2, key_dim=24, value_dim=41, taps=4, tiled=False):
    """Its heads range from keeping almost everything to forgetting it within a token."""
    random = np.random.default_rng(0)

    def normal(*shape):
        return ops.upload(random.standard_normal(shape, np.float32))

    channels, mamba = 2 * key_heads * key_dim + heads * value_dim, rule == "mamba"
    return ScanSpec(
        *(rule, heads, key_heads, key_dim, value_dim, taps, tiled),
        conv=normal(taps, channels),
        conv_bias=normal(channels) if mamba else None,
        step_bias=normal(heads),
        rate=ops.upload(-np.geomspace(0.003, 60, heads, dtype=np.float32)),
        skip=normal(heads) if mamba else None,
        norm=Norm(normal(value_dim * (heads if mamba else 1)), 1e-5),
    )


def random_rows(spec, tokens, seed=1):
    return np.random.default_rng(seed).standard_normal((tokens, spec.row_width), np.float32)
