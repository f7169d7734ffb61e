"""Small seeded inputs that take each GPU kernel through all its paths, on any backend.

A need names a group of kernels that a model uses, such as a Types or an AttentionKind.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.kernels.block_types import BLOCKS, FLOAT_TYPES, SAMPLE_TYPES
from pipeline.kernels.encoder import encoder_attention
from pipeline.kernels.interface import (
    ACTIVATIONS,
    PAGE_TOKENS,
    PLAIN_ACTIVATIONS,
    Activation,
    Array,
    AttentionSpec,
    Choice,
    Entries,
    ExpertBiases,
    Matrix,
    Mlp,
    Norm,
    Ops,
    PagePool,
    PlainMlp,
    Pooling,
    Routing,
    Run,
    ScanRun,
    ScanSpec,
    StreamMixing,
)
from pipeline.kernels.random_weights import random_matrix

from .attention import AttentionKind
from .encoder import Ungated
from .experts import Routed
from .index import Keys
from .products import Types
from .recurrent import ScanKind
from .rows import ByPart, Combined, Streams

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
        *(
            AttentionKind("f16", 96, 64, 9, sparse=True),
            AttentionKind("q8_0", 40, 0, 3, sparse=True),
        ),
        *(AttentionKind("f32", 48, 48, 4, sparse=True), Keys("f16"), Keys("q8_0")),
        *(AttentionKind("f32", 72, 0, 2, True, both_ways=True), Ungated()),
        *(Combined(), ByPart(), Streams(4), ScanKind("conv", 0), ScanKind("kda", 24)),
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
        case Keys(cache_type):
            yield Case("choosing keys", partial(_choices, cache_type))
            yield Case("pooling", _pooling)
        case ByPart():
            yield Case("the parts of rows", _parts)
        case Streams(count):
            yield Case(f"the weights of {count} streams", partial(_stream_weights, count))
        case AttentionKind(sparse=True):
            for spans in [(1100, 1), (70, 1)], [(0, 31), (590, 2)]:
                name = f"sparse attention with (start, tokens) of {spans}"
                yield Case(name, partial(_sparse_attention, need, spans))
        case AttentionKind(both_ways=True):
            for lengths in [1, 1], [5, 1, 67], [2, 515]:
                yield Case(f"encoder attention over {lengths}", partial(_both_ways, need, lengths))
        case Ungated():
            yield Case("plain MLPs", _plain_mlps)
        case AttentionKind():
            for spans in [(0, 5)], [(70, 1), (0, 1)], [(518, 1)], [(510, 3)], [(3, 2), (490, 33)]:
                name = f"attention with (start, tokens) of {spans}"
                yield Case(name, partial(_attention, need, spans))
        case Combined():
            yield Case("combining arrays", _combined)
        case ScanKind(key_dim=0):
            yield Case("convolutions", _convolution)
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

    def cache(
        self, spec: AttentionSpec, spans: list[tuple[int, int]]
    ) -> tuple[PagePool, list[Run]]:
        """A pool with full pages for a run of each (start, tokens)."""
        pool, runs, records = self._ops.page_pool(spec), [], spec.new_records(PAGE_TOKENS)
        for start, count in spans:
            pages = [None] * spec.first_page(start)
            while len(pages) < spec.pages_for(start + count):
                scale = 30 if spec.cache_type == "q8_0" else 1
                values = scale * self.numbers.standard_normal(records["values"].shape)
                records["values"] = values.clip(-127, 127)
                records["scales"] = self.numbers.uniform(0.01, 0.05, records["scales"].shape)
                pages.append(pool.load(records.tobytes()))
            runs.append(Run(pages, start, count))
        return pool, runs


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
    results += ops.combine(a, None, "silu", 0.7), ops.combine(a, None, "root", 0.7)
    results += (ops.combine(a, second, "sigmoid", 2) for second in (None, b))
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
    ungated = ops.gated_mlp(gated, Mlp(None, up, down, Activation("relu2")), None, None)
    return list(map(ops.download, (summed, gated, ungated)))


def _routes(ops: Ops) -> Results:
    random, results = _Random(ops), list[NDArray[Any]]()
    grouped = Routing(272, 6, True, True, 2.5, 8, 3, random.array(272), random.array(272))
    lone, rooted = Routing(1, 1, sigmoid=True, normalise=False), Routing(9, 3, root_softplus=True)
    counts = ops.upload(np.array([[0, 2, 0, 0, 0, 0, 1, 0, 0], [1, 0, 0] * 3], np.float32))
    for routing, named in (Routing(11, 3), None), (lone, None), (grouped, None), (rooted, counts):
        ties = np.round(4 * random.numbers.standard_normal((2, routing.experts), np.float32)) / 3
        routes = ops.route(ops.upload(ties.astype(np.float32)), routing, named)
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
    ungated = [mlp._replace(gate=None, activation=Activation("relu2")) for mlp in mlps]
    whole = ops.run_experts(x, ops.expert_set(ungated, biases._replace(gate=None)), routes, whole)
    mixture = ops.mixture(x, routes, range(2, 6))
    for wave in 1, 0:
        held = [mlp if i % 2 == wave else None for i, mlp in enumerate(mlps)]
        mixture.add(ops.expert_set(held, biases))
    return [ops.download(whole), ops.download(mixture.finish(random.array(tokens, width)))]


def _attention(kind: AttentionKind, spans: list[tuple[int, int]], ops: Ops) -> Results:
    """Spans of an odd length in all have every option, and a window if they are several tokens."""
    random, (cache_type, dim, latent, group, norms_values, is_capped) = _Random(ops), kind[:6]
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
    pool, runs = random.cache(spec, spans)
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


def _both_ways(kind: AttentionKind, lengths: list[int], ops: Ops) -> Results:
    """Three sequences have norms, a rotation and two KV heads."""
    random, dim, tokens, is_full = _Random(ops), kind.head_dim, sum(lengths), len(lengths) > 2
    norms = [random.norm(dim) if has else None for has in (is_full, is_full, kind.norms_values)]
    spec = encoder_attention(kind.group * (1 + is_full), dim, 1 + is_full, None, *norms)
    qkv = random.array(tokens, (spec.heads + spec.cached_heads) * dim)
    rotation = random.array(tokens, dim // 4 * 2) if is_full else None
    return [ops.download(ops.attend_both_ways(qkv, spec, rotation, lengths))]


def _plain_mlps(ops: Ops) -> Results:
    random = _Random(ops)
    up, down = random.matrix("F32", 75, 40), random.matrix("F32", 21, 75)
    x, biases = (
        random.array(3, 40),
        (ops.upload(np.linspace(-9, 9, 75, dtype=np.float32)), random.array(21)),
    )
    results = [ops.clamped(x, -0.5, 0.7)]
    for kind in PLAIN_ACTIVATIONS:
        mlp = PlainMlp(up, biases[0], down, biases[1], kind)
        results.append(ops.plain_mlp(x, mlp, random.array(3, 21)))
    return list(map(ops.download, results))


def _keys(cache_type: str, rate: int) -> AttentionSpec:
    return AttentionSpec(9, 1, 40, 1.0, 0, cache_type, latent=40, rate=rate)


def _choices(cache_type: str, ops: Ops) -> Results:
    """A query of zeros makes all keys tie."""
    random, results, spans = _Random(ops), list[NDArray[Any]](), [(0, 5), (1170, 4)]
    for rate, choice in (1, Choice(3)), (2, Choice(300, True)), (4, Choice(70)):
        spec = _keys(cache_type, rate)
        pool, runs = random.cache(spec, spans)
        [plan] = ops.plan([runs])
        ops.store(random.array(9, 40), spec, plan)
        q = random.numbers.standard_normal((9, 9 * 40), np.float32)
        q[4::3] = 0
        weights = None if choice.as_positions else random.array(9, 9)
        chosen = ops.choose_positions(ops.upload(q), weights, spec, plan, choice)
        results.append(ops.download(chosen).view(np.int32))
        results += (np.frombuffer(pool.dump(run.pages[-1], PAGE_TOKENS), np.uint8) for run in runs)
    return results


def _pooling(ops: Ops) -> Results:
    random, results = _Random(ops), list[NDArray[Any]]()
    biased = Pooling(7, random.array(7, 300)), Pooling(4, random.array(4, 300), True)
    for pooling in Pooling(3), *biased:
        [plan] = ops.plan([random.cache(pooling.spec(600), [(0, 9), (125, 8)])[1]])
        results.append(ops.download(ops.compress(random.array(17, 600), pooling, plan)))
    return results


def _sparse_attention(kind: AttentionKind, spans: list[tuple[int, int]], ops: Ops) -> Results:
    """To chosen positions, and then to a window with chosen entries and with all."""
    random, results, dim = _Random(ops), list[NDArray[Any]](), kind.head_dim
    tokens, kv_heads = sum(count for _, count in spans), 1 if kind.latent else 2
    spec = AttentionSpec(
        kind.group * kv_heads, kv_heads, dim, dim**-0.5, 0, kind.cache_type
    )._replace(
        latent=kind.latent,
        v_norm=random.norm(dim) if kind.norms_values else None,
        soft_cap=2 * kind.is_capped,
        sparse=True,
    )
    keys, windowed = _keys("f32", 2), spec._replace(window=9, sinks=random.array(spec.heads))
    pool, runs = random.cache(spec, spans)
    others = (random.cache(one, spans)[1] for one in (keys, spec._replace(rate=2)))
    plan, of_keys, of_entries = ops.plan([runs, *others])
    for own, choice, entries in [
        (spec, Choice(260, True), None),
        (windowed, Choice(40), Entries(of_entries, 2)),
        (windowed, None, Entries(of_entries, 2)),
    ]:
        q = random.array(tokens, keys.heads * keys.head_dim)
        chosen = choice and ops.choose_positions(q, None, keys, of_keys, choice)
        qkv = random.array(tokens, (spec.heads + spec.cached_heads) * dim)
        rotation = random.array(tokens, dim - kind.latent) if dim > kind.latent else None
        results.append(ops.download(ops.attend(qkv, own, rotation, plan, chosen, entries)))
    return results + [np.frombuffer(pool.dump(run.pages[-1], 64), np.uint8) for run in runs]


def _parts(ops: Ops) -> Results:
    random = _Random(ops)
    x, rotation, weights = random.array(3, 18 * 22), random.array(3, 8), random.array(3, 9)
    results = [
        ops.normed_parts(x, 22, random.norm(22), random.array(22)),
        ops.normed_parts(x, 99, random.norm(396)),
        *(ops.rotated(x, 22, 3, rotation, both, both) for both in (False, True)),
        ops.mix_streams(x, (3, 2), weights, 2, ops.mix_streams(x, (3, 2), None)),
    ]
    return list(map(ops.download, results))


def _stream_weights(streams: int, ops: Ops) -> Results:
    random, results = _Random(ops), list[NDArray[Any]]()
    for width in streams, streams * (streams + 2):
        mixing = StreamMixing(streams, random.array(width), random.array(width), 3, 1e-3)
        results.append(ops.download(ops.stream_weights(random.array(70, width), mixing)))
    return results


def _scan(kind: ScanKind, ops: Ops) -> Results:
    random, results = _Random(ops), list[NDArray[Any]]()
    heads, key_heads, value_dim, taps, mamba = 4, 2, 21, 4, kind.rule == "mamba"
    by_row = kind.rule == "kda"
    key_heads = heads if by_row else key_heads
    channels = 2 * key_heads * kind.key_dim + heads * value_dim
    spec = ScanSpec(
        *(kind.rule, heads, key_heads, kind.key_dim, value_dim, taps, False),
        conv=random.array(taps, channels),
        conv_bias=random.array(channels) if mamba else None,
        step_bias=random.array(heads * kind.key_dim if by_row else heads),
        rate=ops.upload(-np.geomspace(0.003, 60, heads, dtype=np.float32)),
        skip=random.array(heads) if mamba else None,
        norm=random.norm(value_dim * (heads if mamba else 1)),
    )
    pool = ops.scan_pool(spec)
    states = [pool.new() for _ in range(3)]
    for tiled, counts in (False, (2, 6, 1)), (True, (1, 1, 2)):
        [plan] = ops.plan([list(map(ScanRun, states, counts))])
        rows = random.array(sum(counts), spec.row_width)
        own = spec._replace(
            tiled=tiled, sigmoid_gate=tiled and not mamba, least_log=-5 * tiled * by_row
        )
        results.append(ops.download(ops.scan(rows, own, plan)))
        states = [pool.copy(states[0]), pool.load(pool.dump(states[1])), states[2]]
    return results + [np.frombuffer(pool.dump(state), "<f4") for state in states]


def _convolution(ops: Ops) -> Results:
    random, results, taps, channels = _Random(ops), list[NDArray[Any]](), 3, 531
    conv, bias = random.array(taps, channels), random.array(channels)
    spec = ScanSpec("conv", 1, 1, 0, channels, taps, False, conv, bias, None, None, None, None)
    pool = ops.scan_pool(spec)
    states = [pool.new() for _ in range(3)]
    for own, counts in (
        (spec, (2, 6, 1)),
        (spec._replace(rule="silu_conv", conv_bias=None), (1, 1, 2)),
    ):
        [plan] = ops.plan([list(map(ScanRun, states, counts))])
        rows = random.array(sum(counts), own.row_width)
        results.append(ops.download(ops.scan(rows, own, plan)))
        states = [pool.copy(states[0]), pool.load(pool.dump(states[1])), states[2]]
    return results + [np.frombuffer(pool.dump(state), "<f4") for state in states]
