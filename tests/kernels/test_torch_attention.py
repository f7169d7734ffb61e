"""The torch ops' attention, against one query at a time in float64 numpy."""

import numpy as np
import pytest

from pipeline.errors import InputError
from pipeline.kernels.interface import PAGE_TOKENS, AttentionSpec, Norm, Run
from pipeline.kernels.torch_ops import TorchOps, attention
from tests.kernels.torch_probes import LargestTensor, normal, rms_norm

CACHE_TYPES = ("f32", "f16", "q8_0")


@pytest.fixture
def ops():
    return TorchOps()


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(attention, "QUERY_TILE", 48)
    monkeypatch.setattr(attention, "KEY_TILE", 40)


def make_spec(cache_type="f32", heads=4, kv_heads=2, head_dim=16, window=0):
    return AttentionSpec(heads, kv_heads, head_dim, 0.9 / head_dim**0.5, window, cache_type)


def inputs(spec, tokens, seed=0):
    qkv = normal(tokens, (spec.heads + 2 * spec.kv_heads) * spec.head_dim, seed=seed)
    angles = 3 * normal(tokens, spec.head_dim // 2, seed=seed)
    return qkv, np.hstack([np.cos(angles), np.sin(angles)])


def cached(x, cache_type):
    x = x.astype(np.float32)
    if cache_type == "f16":
        return np.clip(x, -65504, 65504).astype(np.float16)
    if cache_type == "q8_0":
        for start in range(0, x.shape[-1], 32):
            block = x[..., start : start + 32]
            scale = np.abs(block).max(axis=-1, keepdims=True) / np.float32(127)
            block[:] = np.rint(block / np.where(scale == 0, 1, scale)) * scale
    return x


def reference(qkv, rotation, spec, norms=None):
    """A whole sequence, from position 0."""
    heads = qkv.reshape(len(qkv), -1, spec.head_dim)
    q, k, v = np.split(heads, [spec.heads, spec.heads + spec.kv_heads], axis=1)
    if norms:
        q, k = rms_norm(q, *norms[0]), rms_norm(k, *norms[1])

    def rotated(x):  # float32 in, float32 out, so that keys round in the cache as the op's do
        (a, b), (cos, sin) = np.split(x, 2, axis=-1), np.split(rotation[:, None], 2, axis=-1)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)

    q = rotated(q).astype(np.float64)
    k, v = (
        cached(x, spec.cache_type).astype(np.float64).repeat(spec.heads // spec.kv_heads, axis=1)
        for x in (rotated(k), v)
    )
    out = np.empty_like(q)
    for i in range(len(q)):
        seen = slice(max(0, i + 1 - spec.window) if spec.window else 0, i + 1)
        scores = np.einsum("hd,thd->ht", q[i], k[seen]) * spec.scale
        weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        out[i] = np.einsum("ht,thd->hd", weights / weights.sum(axis=1, keepdims=True), v[seen])
    return out.reshape(len(q), -1)


def new_pages(ops, spec, positions):
    return [ops.page_pool(spec).new() for _ in range(-(-positions // PAGE_TOKENS))]


def attend(ops, spec, qkv, rotation, runs=None):
    runs = runs or [Run(new_pages(ops, spec, len(qkv)), 0, len(qkv))]
    return ops.download(ops.attend(ops.upload(qkv), spec, ops.upload(rotation), runs))


@pytest.mark.parametrize("cache_type", CACHE_TYPES)
@pytest.mark.parametrize("window", [0, 1, 5, 70])
@pytest.mark.parametrize("shape", [(6, 2, 64), (3, 3, 2), (4, 1, 42)])
def test_chunks_match_the_reference(ops, small_tiles, cache_type, window, shape):
    spec = make_spec(cache_type, *shape, window)
    qkv, rotation = inputs(spec, 150)
    pages = new_pages(ops, spec, 150)
    chunks = [
        attend(ops, spec, qkv[a:b], rotation[a:b], [Run(pages, a, b - a)])
        for a, b in [(0, 1), (1, 63), (63, 64), (64, 65), (65, 67), (67, 149), (149, 150)]
    ]
    np.testing.assert_allclose(np.vstack(chunks), reference(qkv, rotation, spec), atol=1e-5)


def test_queries_and_keys_are_normed_before_they_turn(ops):
    spec = make_spec()
    norms = [(normal(16, seed=1), 1e-2), (normal(16, seed=2), 1e-1)]
    q_norm, k_norm = (Norm(ops.upload(weight), eps) for weight, eps in norms)
    qkv, rotation = inputs(spec, 20)
    found = attend(ops, spec._replace(q_norm=q_norm, k_norm=k_norm), qkv, rotation)
    np.testing.assert_allclose(found, reference(qkv, rotation, spec, norms), atol=1e-5)


@pytest.mark.parametrize("cache_type", CACHE_TYPES)
def test_runs_rewind_and_ignore_stale_positions(ops, small_tiles, cache_type):
    spec = make_spec(cache_type)
    cuts = [(60, 70), (3, 4), (64, 128)]
    runs, batch, wanted = [], [], []
    for seed, (start, stop) in enumerate(cuts):
        qkv, rotation = inputs(spec, 130, seed)
        drafted, pages = qkv.copy(), new_pages(ops, spec, 130)
        drafted[start:] = np.nan
        attend(ops, spec, drafted, rotation, [Run(pages, 0, 130)])
        runs.append(Run(pages, start, stop - start))
        batch.append((qkv[start:stop], rotation[start:stop]))
        wanted.append(reference(qkv, rotation, spec)[start:stop])
    found = attend(ops, spec, *map(np.vstack, zip(*batch, strict=True)), runs)
    np.testing.assert_allclose(found, np.vstack(wanted), atol=1e-5)


def read_back(ops, cache_type, values):
    """A lone token attends only to itself, so its result is its value as the cache holds it."""
    size = len(values)
    qkv = np.float32([[0] * 2 * size + values])
    return attend(ops, make_spec(cache_type, 1, 1, size), qkv, np.ones((1, size), np.float32))[0]


def test_f16_saturates_and_keeps_nan(ops):
    found = read_back(ops, "f16", [1e6, -np.inf, np.nan, 2049])
    np.testing.assert_array_equal(found, [65504, -65504, np.nan, 2048])


def test_q8_0_rounds_to_even_by_blocks_with_float32_scales(ops):
    first, zeros, huge = [127, 0.5, 1.5, 2.5, -2.5] + [0] * 27, [0] * 32, 2.0**30
    found = read_back(ops, "q8_0", [*first, *zeros, 127 * huge, 3.5 * huge])
    np.testing.assert_array_equal(found, [127, 0, 2, 2, -2] + [0] * 59 + [127 * huge, 4 * huge])
    found = read_back(ops, "q8_0", [*first, 1, np.nan])
    assert found[0] == 127
    assert np.isnan(found[33])


def test_large_scores_do_not_overflow(ops, small_tiles):
    spec = make_spec()._replace(scale=30.0)
    qkv, rotation = inputs(spec, 100)
    found = attend(ops, spec, qkv, rotation)
    np.testing.assert_allclose(found, reference(qkv, rotation, spec), atol=1e-3)


def test_scores_are_bounded_by_the_tile_not_the_context(ops):
    spec = make_spec(heads=1, kv_heads=1, head_dim=2)
    with LargestTensor() as largest:
        attend(ops, spec, *inputs(spec, 3000))
    assert largest.elements == attention.QUERY_TILE * attention.KEY_TILE < 3000**2 / 50


def test_bad_calls_are_refused(ops):
    with pytest.raises(InputError, match="unknown cache type 'q4_0'"):
        ops.page_pool(make_spec("q4_0")).new()
    spec = make_spec()
    with pytest.raises(ValueError, match="cover 2 tokens, but the batch has 3"):
        attend(ops, spec, *inputs(spec, 3), [Run(new_pages(ops, spec, 3), 0, 2)])
