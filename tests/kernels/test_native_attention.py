"""Native attention against its torch twin, and against itself however the work is cut."""

from functools import cache as cached
from itertools import pairwise

import numpy as np
import pytest

from pipeline.kernels.interface import PAGE_TOKENS, AttentionSpec, Norm, Run
from pipeline.kernels.native import NativeOps, usable_isas
from pipeline.kernels.torch_ops import TorchOps
from tests.kernels.random_weights import random_matrix

pytestmark = pytest.mark.parametrize("isa", usable_isas())
CACHE_TYPES = ["f32", "f16", "q8_0"]
TOLERANCES = {"f32": 1e-5, "f16": 1e-4, "q8_0": 1e-3}
VARIANTS = {
    "partial rotary and a gate": {
        "heads": 2,
        "kv_heads": 1,
        "dim": 256,
        "rotary": 64,
        "gated": True,
    },
    "no rope and a gate": {"heads": 4, "dim": 22, "rotary": 0, "gated": True},
    "sinks": {"heads": 4, "dim": 16, "sinks": True},
    "sinks and a window": {"sinks": True, "window": 9},
    "latent": {"heads": 5, "kv_heads": 1, "dim": 50, "latent": 42},
    "a soft cap and a value norm": {"heads": 4, "dim": 24, "soft_cap": 1.5, "v_norm": True},
    "scaled queries": {"heads": 3, "kv_heads": 1, "dim": 24, "latent": 16, "query_scales": True},
}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def distance(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


class Sequence:
    """Fixed random inputs for every position, and the pages that they have been written to."""

    def __init__(
        self,
        ops,
        length,
        heads=6,
        kv_heads=2,
        dim=40,
        window=0,
        cache="f16",
        seed=0,
        *,
        rotary=None,
        sinks=False,
        gated=False,
        latent=0,
        v_norm=False,
        **options,
    ):
        norms = [Norm(ops.upload(1 + 0.2 * normal(latent or dim, seed=s)), 1e-6) for s in (1, 2)]
        sinks = ops.upload(3 * normal(heads, seed=3)) if sinks else None
        rotary = dim - latent if rotary is None else rotary
        self.ops = ops
        self.spec = AttentionSpec(
            heads, kv_heads, dim, 2 * dim**-0.5, window, cache, *norms, sinks, gated, latent
        )
        self.spec = self.spec._replace(v_norm=norms[0] if v_norm else None, **options)
        self.qkv = normal(length, (heads * (1 + gated) + self.spec.cached_heads) * dim, seed=seed)
        angles = np.outer(np.arange(length), 0.9 ** np.arange(rotary // 2))
        scales = 1 + 0.3 * normal(length, int(self.spec.query_scales), seed=4)
        self.rotation = np.hstack([np.cos(angles), np.sin(angles), scales]).astype(np.float32)
        self.pages = [ops.page_pool(self.spec).new() for _ in range(-(-length // PAGE_TOKENS))]

    def attend(self, start, stop):
        return attend_together([(self, start, stop)])


def attend_together(parts):
    ops, spec = parts[0][0].ops, parts[0][0].spec
    qkv = ops.upload(np.concatenate([s.qkv[a:b] for s, a, b in parts]))
    rotation = ops.upload(np.concatenate([s.rotation[a:b] for s, a, b in parts]))
    runs = [Run(s.pages, a, b - a) for s, a, b in parts]
    return ops.download(ops.attend(qkv, spec, rotation if rotation.shape[1] else None, runs))


@pytest.mark.parametrize("cache", CACHE_TYPES)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window"),
    [(6, 2, 40, 0), (2, 2, 128, 0), (7, 1, 64, 70), (5, 1, 6, 1), (4, 1, 96, 530)],
)
def test_attention_matches_torch_and_ignores_the_cut(isa, cache, heads, kv_heads, dim, window):
    shape = (600, heads, kv_heads, dim, window, cache)
    whole = Sequence(NativeOps(1, isa), *shape).attend(0, 600)
    expected = Sequence(TorchOps(), *shape).attend(0, 600)
    assert distance(whole, expected) < TOLERANCES[cache]
    threaded = Sequence(NativeOps(7, isa), *shape)  # more than there are KV heads
    cuts = [0, 1, 3, 63, 64, 65, 200, 511, 513, 514, 516, 599, 600]
    pieces = [threaded.attend(a, b) for a, b in pairwise(cuts)]
    assert np.array_equal(np.concatenate(pieces), whole)


@pytest.mark.parametrize("cache", CACHE_TYPES)
def test_attention_ignores_neighbours_and_rewound_positions(isa, cache):
    ops = NativeOps(2, isa)
    expected = [Sequence(ops, 150, cache=cache, seed=seed).attend(0, 150) for seed in (0, 1)]
    first, second = (Sequence(ops, 150, cache=cache, seed=seed) for seed in (0, 1))
    true = first.qkv.copy()
    first.qkv[70:] = 1e3 * normal(80, true.shape[1], seed=9)
    attend_together([(first, 0, 150), (second, 0, 5)])
    first.qkv = true
    got = attend_together([(second, 5, 6), (first, 70, 90)])
    assert np.array_equal(got, np.concatenate([expected[1][5:6], expected[0][70:90]]))


@pytest.mark.parametrize("cache", CACHE_TYPES)
def test_attention_keeps_huge_values_finite_and_nan_visible(isa, cache):
    sequence = Sequence(NativeOps(1, isa), 4, cache=cache)
    sequence.qkv[:, -1] = 1e6
    assert np.isfinite(sequence.attend(0, 3)).all()
    sequence.qkv[3, 6 * 40] = np.nan  # a key
    assert np.isnan(sequence.attend(3, 4)).any()


@pytest.mark.parametrize("is_native", [True, False])
def test_a_layer_that_only_reads_sees_what_another_wrote(isa, is_native):
    ops = NativeOps(2, isa) if is_native else TorchOps()
    writer = Sequence(ops, 150, window=70)
    expected, pool = writer.attend(0, 150), ops.page_pool(writer.spec)
    written = [pool.dump(page, 22) for page in writer.pages]
    writer.spec, writer.qkv = writer.spec._replace(reads_only=True), writer.qkv[:, : 6 * 40]
    assert np.array_equal(writer.attend(0, 150), expected)
    assert [pool.dump(page, 22) for page in writer.pages] == written


@cached
def on_torch(variant, cache):
    return Sequence(TorchOps(), 530, cache=cache, **VARIANTS[variant]).attend(0, 530)


@pytest.mark.parametrize("cache", CACHE_TYPES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_match_torch_and_ignore_the_cut(isa, cache, variant):
    one, three = (
        Sequence(NativeOps(n, isa), 530, cache=cache, **VARIANTS[variant]) for n in (1, 3)
    )
    whole = one.attend(0, 530)
    assert distance(whole, on_torch(variant, cache)) < TOLERANCES[cache]
    pieces = [three.attend(a, b) for a, b in pairwise([0, 1, 63, 65, 511, 513, 514, 530])]
    assert np.array_equal(np.concatenate(pieces), whole)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_pages_before_the_window_may_be_gone(isa, backend):
    sequence = Sequence(NativeOps(2, isa) if backend == "native" else TorchOps(), 300, window=70)
    sequence.attend(0, 300)
    for start, gone in [(132, 0), (133, 1), (261, 3)]:
        expected = sequence.attend(start, 300)
        assert sequence.spec.first_page(start) == gone
        sequence.pages[:gone] = [None] * gone
        assert np.array_equal(sequence.attend(start, 300), expected)


@pytest.mark.parametrize("cache", CACHE_TYPES)
@pytest.mark.parametrize("shape", [{}, VARIANTS["latent"]])
def test_pages_are_copied_and_cross_backends_unchanged(isa, cache, shape):
    native, torch = (
        Sequence(ops, 60, cache=cache, **shape) for ops in (NativeOps(1, isa), TorchOps())
    )
    for source, target in [(native, torch), (torch, native)]:
        source.attend(0, 60)
        expected = source.attend(50, 60)
        data = source.ops.page_pool(source.spec).dump(source.pages[0], 50)
        assert len(data) == 50 * source.spec.position_bytes
        loaded = target.ops.page_pool(target.spec).load(data)
        target.pages = [target.ops.page_pool(target.spec).copy(loaded)]
        assert distance(target.attend(50, 60), expected) < TOLERANCES[cache]
        padding = bytes(14 * source.spec.position_bytes)  # the copy took the writes
        assert target.ops.page_pool(target.spec).dump(loaded, 64) == data + padding


@pytest.mark.parametrize(
    ("cache", "position"),
    [
        ("f32", "0000fe42 000000c0 00007e43 00008040"),
        ("f16", "f057 00c0 f05b 0044"),
        ("q8_0", "7f fe 7f 02 0000803f 00000040"),
    ],
)
def test_the_layout_of_a_dumped_page_is_fixed(isa, cache, position):
    spec = AttentionSpec(1, 1, 2, 1.0, 0, cache)
    for ops in (NativeOps(1, isa), TorchOps()):
        page = ops.page_pool(spec).new()
        ops.attend(
            ops.upload(np.float32([[0, 0, 127, -2, 254, 4]])), spec, None, [Run([page], 0, 1)]
        )
        assert ops.page_pool(spec).dump(page, 1) == bytes.fromhex(position)
        for size in (0, spec.position_bytes + 1, spec.position_bytes * 65):
            with pytest.raises(ValueError, match=f"this one has {size} bytes"):
                ops.page_pool(spec).load(bytes(size))
        with pytest.raises(ValueError, match="not 65"):
            ops.page_pool(spec).dump(page, 65)


@pytest.mark.parametrize(
    ("kinds", "plain", "latent", "out"),
    [
        (("F32", "BF16"), 10, 42, 20),
        (("Q8_0", "Q4_K"), 32, 256, 40),
        (("MXFP4", "IQ2_XS"), 64, 256, 32),
    ],
)
def test_latent_attention_matches_torch_and_ignores_the_cut(isa, kinds, plain, latent, out):
    heads, tokens = 3, 140
    q, kv = normal(tokens, heads * (plain + 8)), normal(tokens, latent + 8, seed=1)
    k_b, k_values = random_matrix(kinds[0], heads * latent, plain)
    v_b = random_matrix(kinds[1], heads * out, latent)[0]
    scale = 1 / (k_values.std() * (plain * latent) ** 0.5)  # scores of about 1

    def run(ops, cuts):
        s = Sequence(ops, tokens, heads, 1, latent + 8, cache="f32", latent=latent)
        spec, absorbed = (
            s.spec._replace(q_norm=None, scale=scale),
            (ops.matrix(k_b), ops.matrix(v_b)),
        )
        pieces = []
        for a, b in pairwise(cuts):
            *inputs, rotation = (ops.upload(x[a:b]) for x in (q, kv, s.rotation))
            runs = [Run(s.pages, a, b - a)]
            pieces.append(ops.download(ops.attend_latent(*inputs, absorbed, spec, rotation, runs)))
        return np.concatenate(pieces)

    whole = run(NativeOps(1, isa), [0, tokens])
    assert distance(whole, run(TorchOps(), [0, tokens])) < (1e-5 if kinds[0] == "F32" else 0.03)
    assert np.array_equal(run(NativeOps(3, isa), [0, 1, 4, 65, 139, tokens]), whole)


def test_arguments_that_do_not_fit_are_refused(isa):
    ops = NativeOps(1, isa)
    sequence = Sequence(ops, 70)
    sequence.pages.pop()
    with pytest.raises(ValueError, match="too few pages"):
        sequence.attend(0, 70)
    sequence.pages[0] = None
    with pytest.raises(ValueError, match="a page has the wrong size or type"):
        sequence.attend(0, 3)
    with pytest.raises(ValueError, match="a page has the wrong size"):
        ops.page_pool(sequence.spec).copy(bytearray(64))
    with pytest.raises(ValueError, match="does not fit a head"):
        Sequence(ops, 3, rotary=10, latent=32).attend(0, 3)
    sequence = Sequence(ops, 3)
    sequence.spec = sequence.spec._replace(sinks=normal(5))
    with pytest.raises(ValueError, match="wrong size"):
        sequence.attend(0, 3)
