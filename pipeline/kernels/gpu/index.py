"""What feeds sparse attention on a GPU: pools of keys alone, their pooling, and the choice."""

from functools import cache
from typing import NamedTuple

from pipeline.kernels.interface import AttentionSpec, Choice, Pooling, check_keys

from .attention import AttentionKind, GpuAttention, PagePool, pool_of
from .base import SEGMENT, Array, Plan, buffer_of, require_sizes
from .device import Argument, Variant, variant

_PASS_RANKS = 1 << 24


class Keys(NamedTuple):
    """The need for the kernels that store, pool and choose keys of this cache type."""

    cache_type: str


@cache
def _kernel(name: str, cache_type: str) -> Variant:
    layout = {"CACHE": f"CACHE_{cache_type.upper()}", "LATENT": 1, "NORMS_VALUES": 0, "SPARSE": 0}
    return variant("index.h", name, cache_type, **layout)


def _pool_arguments(pool: PagePool, plan: Plan, rate: int) -> tuple[Argument, ...]:
    where = plan.numbers.buffer, plan.shape.runs, plan.table_at
    return pool.buffer, *where, pool.spec.head_dim, pool.head_bytes, rate


class GpuIndex(GpuAttention):
    """The GPU's ops on pools that hold one key and no value."""

    def store(self, keys: Array, spec: AttentionSpec, plan: Plan) -> None:
        check_keys(spec)
        self._check(Keys(spec.cache_type))
        bare = spec._replace(heads=0, k_norm=None, sinks=None, query_scales=False, reads_only=False)
        self._write_cache(AttentionKind.of(spec), spec, plan, self._layer(keys, bare, None, plan))

    def compress(self, rows: Array, pooling: Pooling, plan: Plan) -> Array:
        spec, width = pooling.spec(rows.shape[1]), pooling.width(rows.shape[1])
        if pooling.overlaps if pooling.bias is None else spec.head_dim % (2 << pooling.overlaps):
            raise ValueError("this pooling is not supported")
        require_sizes((pooling.bias, pooling.rate * spec.head_dim // 2))
        self.store(rows, spec, plan)
        out, kernel = self._results.array(len(rows), width), _kernel("compress", "f32")
        self._launch(
            kernel,
            (len(rows), -(-width // kernel.threads)),
            *_pool_arguments(pool_of(plan, spec), plan, pooling.rate),
            *(buffer_of(pooling.bias), int(pooling.overlaps), width, out.buffer),
        )
        return out

    def choose_positions(
        self, q: Array, weights: Array | None, spec: AttentionSpec, plan: Plan, choice: Choice
    ) -> Array:
        check_keys(spec, to_choose=True)
        tokens, spans = plan.shape.tokens, -(-plan.shape.segments // spec.rate)
        require_sizes((q, tokens * spec.heads * spec.head_dim), (weights, tokens * spec.heads))
        if choice.entries < 1:
            raise ValueError("this choice is not supported")
        score, choose = _kernel("score_keys", spec.cache_type), _kernel("choose_keys", "f32")
        pool, stride = _pool_arguments(pool_of(plan, spec), plan, spec.rate), spans * SEGMENT
        ranks = self._results.array(min(tokens, max(_PASS_RANKS // stride, 1)), stride)
        out = self._results.array(tokens, 1 + choice.most(spec.rate))
        for done in range(0, tokens, len(ranks)):
            rows, both = (
                min(len(ranks), tokens - done),
                (*pool, done, choice.entries, ranks.buffer, stride),
            )
            self._launch(score, (rows, spans), *both, q.buffer, buffer_of(weights), spec.heads)
            self._launch(
                choose, (rows, 1), *both, int(choice.as_positions), out.shape[1], out.buffer
            )
        return out
