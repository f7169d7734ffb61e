"""Times single ops on a GPU, each as one graph of calls on more data than its cache holds."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from pipeline.kernels.block_types import SAMPLE_TYPES
from pipeline.kernels.gpu.attention import AttentionKind
from pipeline.kernels.gpu.device import Device, Launch
from pipeline.kernels.gpu.experts import Routed
from pipeline.kernels.gpu.ops import GpuOps
from pipeline.kernels.gpu.products import Types
from pipeline.kernels.gpu.recurrent import ScanKind
from pipeline.kernels.interface import (
    PAGE_TOKENS,
    Array,
    AttentionSpec,
    Norm,
    Routing,
    Run,
    ScanRun,
    ScanSpec,
    StoredMatrix,
)
from pipeline.model.config.feed_forward import ExpertsConfig
from pipeline.model.experts import ResidentExperts
from pipeline.model.loader import Loader

from .models import ModelShape, RandomCheckpoint, random_tensor

_RUNS = 5
_LEAST_RUN_S = 0.05  # against which the host's wait costs little
_MOST_S = 2.0  # after which a slow op gets no further run
_SMALL_CALLS = 64  # of an op whose input is in the cache in a real step too


class Calls(NamedTuple):
    """Calls of one op, each on data of its own, and the work of one of them."""

    calls: Sequence[Callable[[], object]]
    bytes: int
    operations: int


class KernelCase(NamedTuple):
    """An op to time. `prepare` takes the ops, and the bytes that the calls should go through."""

    name: str
    need: object  # the check that its kernels must have passed
    prepare: Callable[[GpuOps, int], Calls]


def kernel_cases(models: Sequence[ModelShape], prompt: int, depth: int) -> Iterator[KernelCase]:
    """Decode's first, since a slow device will not get through them all."""
    rows, columns = models[0].feed_forward.width, models[0].hidden
    yield KernelCase(f"norm of {columns}", Types(("Q4_0",)), partial(_norm, columns))
    for tokens in 1, prompt, 8:
        count, start = f"{tokens} token{'s' * (tokens > 1)}", 0 if tokens == prompt else depth
        for model in models:
            spec, part = attention_spec(model), model.feed_forward
            name = f"attention of {model.name}, {count} at {start}"
            yield KernelCase(name, AttentionKind.of(spec), partial(_attention, spec, start, tokens))
            if isinstance(part, ExpertsConfig):
                name = f"of {model.name}, {count}"
                yield KernelCase(f"routing {name}", Routed("F32"), partial(_route, part, tokens))
                experts = partial(_experts, model, part, tokens)
                yield KernelCase(f"experts {name}", Routed("Q4_0"), experts)
        for kind in dict.fromkeys(["Q4_0", "Q6_K", *SAMPLE_TYPES]):
            product = partial(_product, kind, rows, columns, tokens)
            yield KernelCase(f"product {kind} {rows}x{columns}, {count}", Types((kind,)), product)
        scan = partial(_scan, models[-1].attention.heads, tokens)
        yield KernelCase(f"delta scan, {count}", ScanKind("delta", 128), scan)


def attention_spec(model: ModelShape) -> AttentionSpec:
    mixer = model.attention
    return AttentionSpec(mixer.heads, mixer.kv_heads, mixer.head_dim, mixer.scale, 0, "f16")


def time_copy(device: Device, working_set: int) -> dict[str, Any]:
    """The fields of a Timing, for a copy from one half of the working set to the other."""
    half, noise = working_set // 2, np.random.default_rng(0).integers(0, 256, 1 << 22, np.uint8)
    source, target = device.allocate(half), device.allocate(half)
    for offset in range(0, half, len(noise)):
        device.write(source, offset, noise[: half - offset])
    runs = _time(device, partial(device.copy, target, 0, source, 0, half))
    return {"runs": runs, "bytes": 2 * half, "working_set_bytes": 2 * half}


def time_kernel(device: Device, working_set: int, case: KernelCase) -> dict[str, Any]:
    """The fields of a Timing."""
    recorder = _Recorder(device)
    ops = GpuOps(cast(Device, recorder), checked=False)
    calls, size, operations = case.prepare(ops, working_set)
    calls[0]()  # it may also quantise its input, which in a real step the op before it does
    recorder.launches = launches = list[Launch]()
    for call in calls:
        call()
    runs = [seconds / len(calls) for seconds in _time(device, device.graph(launches))]
    used = [launch.kernel for launch in launches]
    return {
        "kernels": [variant.label for variant, kernel in ops.launched.items() if kernel in used],
        "runs": runs,
        "bytes": size,
        "operations": operations,
        "working_set_bytes": size * len(calls),
    }


class _Recorder:
    """A Device that, once it has a list of `launches`, keeps them there and does not run them."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.launches: list[Launch] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._device, name)

    def launch(self, launch: Launch) -> None:
        if self.launches is None:
            self._device.launch(launch)
        else:
            self.launches.append(launch)


def _time(device: Device, queue_work: Callable[[], None]) -> list[float]:
    """The seconds that the work takes in each run, from an empty queue to an empty queue."""

    def run(repeats: int) -> float:
        device.wait()
        began = time.perf_counter()
        for _ in range(repeats):
            queue_work()
        device.wait()
        return time.perf_counter() - began

    repeats = 1
    while (seconds := run(repeats)) < _LEAST_RUN_S:  # which is also the warm-up
        repeats *= 2
    count = min(max(int(_MOST_S / seconds), 1), _RUNS)
    return [run(repeats) / repeats for _ in range(count)]


def _random(ops: GpuOps, *shape: int) -> Array:
    return ops.upload(np.random.default_rng(0).standard_normal(shape, np.float32))


def _copies(working_set: int, size: int) -> range:
    return range(-(-working_set // size))


def _norm(columns: int, ops: GpuOps, working_set: int) -> Calls:
    call = partial(ops.normed, _random(ops, 1, columns), Norm(_random(ops, columns), 1e-5))
    return Calls([call] * _SMALL_CALLS, 0, 0)


def _route(part: ExpertsConfig, tokens: int, ops: GpuOps, working_set: int) -> Calls:
    call = partial(ops.route, _random(ops, tokens, part.count), Routing(part.count, part.used))
    return Calls([call] * _SMALL_CALLS, 0, 0)


def _product(
    kind: str, rows: int, columns: int, tokens: int, ops: GpuOps, working_set: int
) -> Calls:
    read = random_tensor(kind, kind, (rows, columns)).read
    stored = StoredMatrix(kind, kind, rows, columns, read)
    first, size, x = ops.matrix(stored), ops.matrix_bytes(stored), _random(ops, tokens, columns)
    matrices = [first]
    for _ in _copies(working_set, size)[1:]:
        matrices.append(ops.matrix_in(stored, ops.memory(size), 0))
        ops.device.copy(matrices[-1].memory, 0, first.memory, 0, size)
    calls = [partial(ops.linear, x, (matrix,)) for matrix in matrices]
    return Calls(calls, size, 2 * rows * columns * tokens)


def _experts(
    model: ModelShape, part: ExpertsConfig, tokens: int, ops: GpuOps, working_set: int
) -> Calls:
    """One layer's experts, which the calls use in turn."""
    loader = Loader(RandomCheckpoint(model, 1), ops)
    experts, uses = ResidentExperts(loader, 0, part), tokens * part.used
    x, out = _random(ops, tokens, model.hidden), _random(ops, tokens, model.hidden)
    calls = []
    for first in range(0, part.count, uses):
        ids = (np.arange(first, first + uses) % part.count).astype(np.int32).reshape(tokens, -1)
        ids.sort()
        routes = ops.upload_routes(ids, np.full(ids.shape, 1 / part.used, np.float32))
        calls.append(partial(experts.run, x, routes, out))
    size = loader.bytes * min(uses, part.count) // part.count
    return Calls(calls, size, 2 * 3 * uses * part.width * model.hidden)


def _attention(
    spec: AttentionSpec, start: int, tokens: int, ops: GpuOps, working_set: int
) -> Calls:
    pool, records = ops.page_pool(spec), spec.new_records(PAGE_TOKENS)
    records["values"] = np.random.default_rng(0).standard_normal(records["values"].shape)
    page, size = pool.load(records.tobytes()), (start + tokens) * spec.position_bytes
    runs = [
        Run([pool.copy(page) for _ in range(0, start + tokens, PAGE_TOKENS)], start, tokens)
        for _ in _copies(working_set, size)
    ]
    qkv = _random(ops, tokens, (spec.heads + spec.cached_heads) * spec.head_dim)
    rotation = _random(ops, tokens, spec.head_dim)
    calls = [partial(ops.attend, qkv, spec, rotation, ops.plan([[run]])[0]) for run in runs]
    pairs = tokens * start + tokens * (tokens + 1) // 2
    return Calls(calls, size, 4 * spec.heads * spec.head_dim * pairs)


def _scan(heads: int, tokens: int, ops: GpuOps, working_set: int) -> Calls:
    """With 32 heads, a delta net of Qwen3.5-35B-A3B."""
    dim, taps = 128, 4
    spec = ScanSpec(
        *("delta", heads, heads // 2, dim, dim, taps, False),
        conv=_random(ops, taps, 2 * heads * dim),
        conv_bias=None,
        step_bias=_random(ops, heads),
        rate=ops.upload(np.full(heads, -0.1, np.float32)),
        skip=None,
        norm=Norm(_random(ops, dim), 1e-5),
    )
    pool, rows, values = ops.scan_pool(spec), _random(ops, tokens, spec.row_width), heads * dim**2
    runs = [ScanRun(pool.new(), tokens) for _ in _copies(working_set, 4 * values)]
    calls = [partial(ops.scan, rows, spec, ops.plan([[run]])[0]) for run in runs]
    return Calls(calls, 4 * values, 6 * values * tokens)
