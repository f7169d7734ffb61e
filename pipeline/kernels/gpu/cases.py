"""Small seeded inputs that take each GPU kernel through all its paths, on any backend.

A need names a group of kernels that a model uses: a Types, Routed, AttentionKind or ScanKind.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.kernels.block_types import BLOCKS, FLOAT_TYPES, SAMPLE_TYPES
from pipeline.kernels.interface import (
    ACTIVATIONS,
    PAGE_TOKENS,
    Activation,
    Array,
    AttentionSpec,
    ExpertBiases,
    Matrix,
    Mlp,
    Norm,
    Ops,
    Routing,
    Run,
    ScanRun,
    ScanSpec,
)
from pipeline.kernels.random_weights import random_matrix

from .attention import AttentionKind
from .base import Combined
from .experts import Routed
from .products import Types
from .recurrent import ScanKind

Results = list[NDArray[Any]]


class Case(NamedTuple):
    """One computation, whose results must be equal on the GPU's ops and the CPU's."""

    name: str
    run: Callable[[Ops], Results]


def every_need() -> list[object]:
    """Each weight type, cache type and rule, with the shapes of head that take different paths."""
    shapes = (128, 0, 1), (64, 0, 3), (40, 0, 9), (96, 64, 5)
    return [
        *(Types((kind,)) for kind in SAMPLE_TYPES),
        *(Types(("Q4_K", "Q6_K")), Types(("F16", "IQ2_XS", "Q8_0"))),
        *(Routed("Q8_0"), Routed("F32")),
        *(AttentionKind(cache, *shape) for cache in ("f16", "f32", "q8_0") for shape in shapes),
        *(AttentionKind("f16", 512, 0, 8, True), AttentionKind("q8_0", 40, 0, 2, True, True)),
        *(Combined(), ScanKind("conv", 0)),
        *(ScanKind("delta", 128), ScanKind("mamba", 24), ScanKind("delta", 160)),
    ]


def cases_for(need: object) -> Iterator[Case]:
    """In an order in which each adds few kernels to those before it."""
    match need:
        case Types(names):
            label = " and ".join(names)
            yield Case("norms", _norms)
            yield Case(f"rows of {label}", partial(_rows, names))
            for tokens in 1, 3, 67:
                yield Case(f"{tokens} tokens by {label}", partial(_products, names, tokens))
        case Routed(kind):
            yield Case("routing", _routes)
            for tokens in 1, 3, 70:
                yield Case(f"{tokens} tokens by experts of {kind}", partial(_experts, kind, tokens))
        case AttentionKind():
            for spans in [(0, 5)], [(70, 1), (0, 1)], [(518, 1)], [(510, 3)], [(3, 2), (490, 33)]:
                name = f"attention with (start, tokens) of {spans}"
                yield Case(name, partial(_attention, need, spans))
        case Combined():
            yield Case("combining arrays", _combined)
        case ScanKind("conv"):
            yield Case("the gated convolution", _convolution)
        case ScanKind():
            yield Case(f"the {need.rule} scan", partial(_scan, need))
        case _:
            raise TypeError(f"no kernel serves {need!r}")


class _Random:
    def __init__(self, ops: Ops) -> None:
        self._ops, self.numbers = ops, np.random.default_rng(0)

    def array(self, *shape: int) -> Array:
        return self._ops.upload(self.numbers.standard_normal(shape, np.float32))

    def norm(self, size: int) -> Norm:
        return Norm(self.array(size), 1e-5)

    def matrix(self, kind: str, rows: int, columns: int) -> Matrix:
        return self._ops.matrix(random_matrix(kind, rows, columns, int(self.numbers.integers(99))))


def _norms(ops: Ops) -> Results:
    random, results = _Random(ops), []
    for width in 45, 4128:
        x, norm = random.array(2, width), random.norm(width)
        results.append(ops.normed(ops.add_normed(x, random.array(2, width), norm), norm))
        results.append(ops.select(ops.add_normed(x, results[-1], norm), [1, 1, 0]))
        x = ops.norm_columns(random.array(2, width), 3, random.norm(width - 7))
        results.append(ops.join(ops.columns(x, 1, width - 2), x))
    return list(map(ops.download, results))


def _combined(ops: Ops) -> Results:
    random = _Random(ops)
    a, b = ops.combine(random.array(3, 301), None, "sum", 4), random.array(3, 301)
    results = [ops.combine(a, b, "sum", 0.7), ops.combine(a, b, "product", 0.7)]
    results += (ops.combine(a, None, "soft_cap", cap) for cap in (0.1, 30))
    for kind in ACTIVATIONS:
        results.append(ops.combine(a, None if kind == "relu2" else b, Activation(kind, 1.5), 0.7))
    return list(map(ops.download, results))


def _columns(kinds: tuple[str, ...], blocks: int) -> int:
    """Floats may end inside a block."""
    return 256 * blocks - 11 * all(kind in FLOAT_TYPES for kind in kinds)


def _rows(kinds: tuple[str, ...], ops: Ops) -> Results:
    random = _Random(ops)
    return [
        ops.take_rows(random.matrix(kind, 19, _columns(kinds, 2)), [18, 0, 5]) for kind in kinds
    ]


def _products(kinds: tuple[str, ...], tokens: int, ops: Ops) -> Results:
    """A stack with a ragged end, and then an MLP. One token has columns for two slabs."""
    random, columns = _Random(ops), _columns(kinds, 9 if tokens == 1 else 2 if tokens < 8 else 1)
    stack = tuple(
        random.matrix(kind, 19 + 16 * i, columns) for i, kind in enumerate((*kinds, kinds[0])[:4])
    )
    x, width = random.array(tokens, columns), sum(19 + 16 * i for i in range(len(stack)))
    summed = ops.linear(
        x, stack, random.norm(columns), random.array(width), random.array(tokens, width), 0.7
    )
    columns = _columns(kinds, 1)
    gate, up, down = (random.matrix(kinds[i], columns, columns) for i in (0, -1, 0))
    activation = Activation(("silu", "gelu_tanh", "clamped")[min(tokens // 2, 2)], 1.5)
    x = random.array(tokens, columns)
    gated = ops.gated_mlp(x, Mlp(gate, up, down, activation), None, x)
    return [ops.download(summed), ops.download(gated)]


def _routes(ops: Ops) -> Results:
    random, results = _Random(ops), list[NDArray[Any]]()
    grouped = Routing(272, 6, True, True, 2.5, 8, 3, random.array(272), random.array(272))
    for routing in Routing(11, 3), Routing(1, 1, sigmoid=True, normalise=False), grouped:
        ties = np.round(4 * random.numbers.standard_normal((2, routing.experts), np.float32)) / 3
        routes = ops.route(ops.upload(ties.astype(np.float32)), routing)
        results += ops.download_ids(routes), ops.download(routes.weights)
    return results


def _experts(kind: str, tokens: int, ops: Ops) -> Results:
    """All at once, and then some of them in two waves."""
    random, count, width = _Random(ops), 7, max(BLOCKS[kind].columns, 32)
    stored = [random_matrix(kind, width, width, seed) for seed in range(3 * count)]
    size = ops.matrix_bytes(stored[0])
    memory = ops.memory(size * len(stored))
    views = [ops.matrix_in(one, memory, i * size) for i, one in enumerate(stored)]
    for view, one in zip(views, stored, strict=True):
        ops.fill(view, 0, one.read(0, width))
    mlps = [Mlp(views[i], views[i + 1], views[i + 2]) for i in range(0, len(views), 3)]
    biases = ExpertBiases(*(random.array(count, width) for _ in range(3)))
    x = random.array(tokens, width)
    routes = ops.route(random.array(tokens, count), Routing(count, 4))
    whole = ops.run_experts(x, ops.expert_set(mlps, biases), routes, random.array(tokens, width))
    mixture = ops.mixture(x, routes, range(2, 6))
    for wave in 1, 0:
        held = [mlp if i % 2 == wave else None for i, mlp in enumerate(mlps)]
        mixture.add(ops.expert_set(held, biases))
    return [ops.download(whole), ops.download(mixture.finish(random.array(tokens, width)))]


def _attention(kind: AttentionKind, spans: list[tuple[int, int]], ops: Ops) -> Results:
    """Spans of an odd length in all have every option, and a window if they are several tokens."""
    random, (cache_type, dim, latent, group, norms_values, is_capped) = _Random(ops), kind
    tokens, kv_heads = sum(count for _, count in spans), 1 if latent or group > 2 else 2
    if group > 8 and dim % 32:  # enough heads for their results to be whole blocks
        group += -group % (32 // math.gcd(dim, 32))
    heads = group * kv_heads
    spec = AttentionSpec(heads, kv_heads, dim, dim**-0.5, 0, cache_type, latent=latent)
    spec = spec._replace(v_norm=random.norm(dim) if norms_values else None, soft_cap=2 * is_capped)
    if tokens % 2:
        spec = spec._replace(query_scales=True)
        spec = spec._replace(q_norm=random.norm(spec.value_dim), k_norm=random.norm(spec.value_dim))
        spec = spec._replace(sinks=random.array(heads), gated=not latent, window=70 * (tokens > 1))
    pool, runs = ops.page_pool(spec), []
    for start, count in spans:
        records = spec.new_records(PAGE_TOKENS)
        pages = []
        for page in range(-(-(start + count) // PAGE_TOKENS)):
            scale = 30 if cache_type == "q8_0" else 1
            values = scale * random.numbers.standard_normal(records["values"].shape)
            records["values"] = values.clip(-127, 127)
            records["scales"] = random.numbers.uniform(0.01, 0.05, records["scales"].shape)
            pages.append(pool.load(records.tobytes()) if page >= spec.first_page(start) else None)
        runs.append(Run(pages, start, count))
    [plan] = ops.plan([runs])
    rotary, more = (dim - latent) // 4 * 2 if spec.gated else dim - latent, []
    rotation = random.array(tokens, rotary + spec.query_scales)
    if latent:
        k_b = random.matrix("Q8_0", heads * latent, 32)
        v_b = random.matrix("F16" if latent % 32 else "Q8_0", heads * 20, latent)
        q, kv = random.array(tokens, heads * (32 + dim - latent)), random.array(tokens, dim)
        out = ops.attend_latent(q, kv, (k_b, v_b), spec, rotation, plan)
    else:
        qkv = random.array(tokens, (heads * (1 + spec.gated) + spec.cached_heads) * dim)
        out = ops.attend(qkv, spec, rotation, plan)
        q = random.array(tokens, heads * (1 + spec.gated) * dim)
        more.append(ops.attend(q, spec._replace(reads_only=True), rotation, plan))
    dumps = (pool.dump(pool.copy(run.pages[-1]), PAGE_TOKENS) for run in runs)
    width = out.shape[1]  # a product reads what attention has quantised
    product = ops.linear(out, (random.matrix("F16" if width % 32 else "Q8_0", 3, width),))
    return [
        *map(ops.download, (out, product, *more)),
        *(np.frombuffer(dump, np.uint8) for dump in dumps),
    ]


def _scan(kind: ScanKind, ops: Ops) -> Results:
    random, results = _Random(ops), list[NDArray[Any]]()
    heads, key_heads, value_dim, taps, mamba = 4, 2, 21, 4, kind.rule == "mamba"
    channels = 2 * key_heads * kind.key_dim + heads * value_dim
    spec = ScanSpec(
        *(kind.rule, heads, key_heads, kind.key_dim, value_dim, taps, False),
        conv=random.array(taps, channels),
        conv_bias=random.array(channels) if mamba else None,
        step_bias=random.array(heads),
        rate=ops.upload(-np.geomspace(0.003, 60, heads, dtype=np.float32)),
        skip=random.array(heads) if mamba else None,
        norm=random.norm(value_dim * (heads if mamba else 1)),
    )
    pool = ops.scan_pool(spec)
    states = [pool.new() for _ in range(3)]
    for tiled, counts in (False, (2, 6, 1)), (True, (1, 1, 2)):
        [plan] = ops.plan([list(map(ScanRun, states, counts))])
        rows = random.array(sum(counts), spec.row_width)
        results.append(ops.download(ops.scan(rows, spec._replace(tiled=tiled), plan)))
        states = [pool.copy(states[0]), pool.load(pool.dump(states[1])), states[2]]
    return results + [np.frombuffer(pool.dump(state), "<f4") for state in states]


def _convolution(ops: Ops) -> Results:
    random, results, taps, channels = _Random(ops), list[NDArray[Any]](), 3, 531
    conv, bias = random.array(taps, channels), random.array(channels)
    spec = ScanSpec("conv", 1, 1, 0, channels, taps, False, conv, bias, None, None, None, None)
    pool = ops.scan_pool(spec)
    states = [pool.new() for _ in range(3)]
    for own_bias, counts in (bias, (2, 6, 1)), (None, (1, 1, 2)):
        [plan] = ops.plan([list(map(ScanRun, states, counts))])
        rows = random.array(sum(counts), spec.row_width)
        results.append(ops.download(ops.scan(rows, spec._replace(conv_bias=own_bias), plan)))
        states = [pool.copy(states[0]), pool.load(pool.dump(states[1])), states[2]]
    return results + [np.frombuffer(pool.dump(state), "<f4") for state in states]
