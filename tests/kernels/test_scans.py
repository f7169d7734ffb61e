"""The native scans against their torch twins, and against themselves however the work is cut."""

import numpy as np
import pytest

from pipeline.kernels.interface import ScanRun, ScanSpec, unpack_state
from pipeline.kernels.native import NativeOps, usable_isas
from pipeline.kernels.torch_ops import TorchOps
from tests.kernels.random_scans import random_rows, random_scan
from tests.kernels.torch_mock_gpu import DEVICE, MockGpu

each_isa = pytest.mark.parametrize("isa", usable_isas())
each_rule = pytest.mark.parametrize("rule", ["delta", "mamba"])
each_backend = pytest.mark.parametrize("backend", [lambda: NativeOps(1), TorchOps])
SHAPES = [
    {},
    {"tiled": True, "taps": 3},
    {"heads": 2, "key_heads": 1, "key_dim": 128, "value_dim": 128},
    {"heads": 3, "key_heads": 3, "key_dim": 3, "value_dim": 8, "taps": 1},
]


def scan(ops, spec, rows, state):
    return ops.download(ops.scan(ops.upload(rows), spec, [ScanRun(state, len(rows))]))


def in_chunks(ops, spec, rows, cuts=()):
    """The results, and the state after them."""
    state = ops.scan_pool(spec).new()
    parts = [scan(ops, spec, part, state) for part in np.split(rows, cuts)]
    return np.concatenate(parts), np.frombuffer(ops.scan_pool(spec).dump(state), "<f4")


def distance(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


@each_isa
@each_rule
@pytest.mark.parametrize("shape", SHAPES)
def test_native_matches_torch(isa, rule, shape):
    results = []
    for ops in NativeOps(2, isa), TorchOps():
        spec = random_scan(ops, rule, **shape)
        rows = random_rows(spec, 80)
        rows[40] *= 50  # saturates every gate, in both directions
        results.append(in_chunks(ops, spec, rows, [1, 3, 79]))
    for got, expected in zip(*results, strict=True):
        assert distance(got, expected) < 2e-5


@each_isa
@each_rule
def test_chunks_batches_and_threads_change_no_bit(isa, rule):
    one, many = NativeOps(1, isa), NativeOps(3, isa)
    spec = random_scan(one, rule)
    rows, other = random_rows(spec, 131), random_rows(spec, 5, seed=2)
    whole = in_chunks(one, spec, rows)
    for cuts in range(1, 131), [2, 65, 66]:
        assert all(map(np.array_equal, in_chunks(many, spec, rows, cuts), whole))
    runs = [ScanRun(many.scan_pool(spec).new(), tokens) for tokens in (5, 131, 1)]
    batch = np.concatenate([other, rows, other[:1]])
    given = batch.copy()
    together = many.scan(given, spec, runs)
    alone = in_chunks(one, spec, other)[0]
    assert np.array_equal(together, np.concatenate([alone, whole[0], alone[:1]]))
    assert many.scan_pool(spec).dump(runs[1].state) == whole[1].tobytes()
    assert np.array_equal(given, batch)


@each_rule
def test_vector_widths_agree_bit_for_bit(rule):
    fused = [NativeOps(1, isa) for isa in usable_isas() if isa != "portable"]
    if len(fused) < 2:
        pytest.skip("this processor runs only one set with fused multiply-add")
    spec = random_scan(fused[0], rule)
    first, second = (in_chunks(ops, spec, random_rows(spec, 70)) for ops in fused[:2])
    assert all(map(np.array_equal, first, second))


@each_backend
@each_rule
def test_copies_and_dumps_go_on_as_the_original_does(backend, rule):
    ops = backend()
    spec = random_scan(ops, rule)
    rows, state = random_rows(spec, 9), ops.scan_pool(spec).new()
    scan(ops, spec, rows[:5], state)
    data = ops.scan_pool(spec).dump(state)
    others = [ops.scan_pool(spec).copy(state), ops.scan_pool(spec).load(data)]
    expected = scan(ops, spec, rows[5:], state)
    assert len(data) == spec.state_bytes
    for other in others:
        assert np.array_equal(scan(ops, spec, rows[5:], other), expected)
    with pytest.raises(ValueError, match=f"has {len(data)} bytes, not {len(data) - 4}"):
        ops.scan_pool(spec).load(data[4:])


@each_backend
def test_the_dumped_layout_is_fixed(backend):
    """Stored states depend on it: memories by head, key and value, then the oldest input first."""
    ops = backend()
    spec = random_scan(ops, "mamba", heads=2, key_heads=1, key_dim=2, value_dim=3, taps=3)
    taps = np.zeros((3, 10), np.float32)
    taps[2] = 1
    zeros = ops.upload(np.zeros(2, np.float32))
    spec = spec._replace(conv=ops.upload(taps), conv_bias=None, step_bias=zeros, rate=zeros)
    v, k, q = np.arange(21, 27), np.array([30, 40]), [50, 60]  # so large that silu leaves them
    row = np.array([[*[0] * 6, *v, *k, *q, 25, 25]], np.float32)
    memory = 25 * v.reshape(2, 1, 3) * k.reshape(2, 1)
    expected = [*memory.ravel(), *[0] * 10, *v, *k, *q]
    assert in_chunks(ops, spec, row)[1] == pytest.approx(expected, rel=1e-6)


@each_isa
@each_rule
def test_a_memory_that_only_fades_never_turns_subnormal(isa, rule):
    ops = NativeOps(1, isa)
    spec = random_scan(ops, rule)._replace(conv_bias=None)
    state = ops.scan_pool(spec).new()
    scan(ops, spec, random_rows(spec, 8), state)
    for _ in range(40):
        scan(ops, spec, np.zeros((8, spec.row_width), np.float32), state)
        sizes = np.abs(unpack_state(spec, ops.scan_pool(spec).dump(state))[0])
        assert sizes[sizes > 0].min() > 1e-30
    assert sizes[-1].max() < 1e-15


@each_isa
@each_rule
def test_a_value_that_is_not_finite_shows_in_the_result(isa, rule):
    ops = NativeOps(1, isa)
    spec = random_scan(ops, rule)
    for column in 0, spec.channels - 1, spec.row_width - spec.heads - 1, spec.row_width - 1:
        rows = random_rows(spec, 2)
        rows[1, column] = np.nan
        assert np.isnan(in_chunks(ops, spec, rows)[0]).any(axis=1).tolist() == [False, True]


@each_rule
def test_torch_stays_on_its_device(monkeypatch, rule):
    def results(ops):
        spec = random_scan(ops, rule)
        return in_chunks(ops, spec, random_rows(spec, 5), [4])

    expected = results(TorchOps())
    monkeypatch.setattr("pipeline.kernels.torch_ops.base.find_device", lambda name: DEVICE)
    with MockGpu() as gpu:
        got = results(TorchOps())
    assert gpu.downloads == 4  # two results, and the two parts of the state
    assert max(map(distance, got, expected)) < 1e-6


def test_wrong_sizes_are_refused():
    ops = NativeOps(1)
    spec = random_scan(ops, "delta")
    rows, state = random_rows(spec, 4), ops.scan_pool(spec).new()
    for given, changes, runs, message in [
        (rows, {}, [(state, 3)], "cover 3 tokens"),
        (rows, {}, [(state, 2), (state, 2)], "a state of its own"),
        (rows, {}, [(state[1:], 4)], "a state has the wrong size"),
        (rows[:, 1:].copy(), {}, [(state, 4)], "an array has the wrong size"),
        (rows, {"rate": spec.rate[1:]}, [(state, 4)], "an array has the wrong size"),
        (rows, {"key_heads": 4}, [(state, 4)], "not supported"),
        (rows, {"taps": 17}, [(state, 4)], "not supported"),
    ]:
        with pytest.raises(ValueError, match=message):
            ops.scan(given, spec._replace(**changes), [ScanRun(*run) for run in runs])
    assert not state.any()


@pytest.mark.parametrize("is_native", [True, False])
def test_the_gated_convolution_follows_its_formula_across_a_dump(is_native):
    ops, random = NativeOps(2) if is_native else TorchOps(), np.random.default_rng(0)
    conv, rows = (random.standard_normal(shape, np.float32) for shape in ((3, 531), (9, 3 * 531)))
    spec = ScanSpec("conv", 1, 1, 0, 531, 3, False, ops.upload(conv), *[None] * 5)
    b, c, x = np.split(rows, 3, axis=1)
    inputs = np.pad(b * x, [(2, 0), (0, 0)])
    expected = c * sum(conv[j] * inputs[j : j + 9] for j in range(3))
    pool = ops.scan_pool(spec)
    state = pool.new()
    for start, stop in (0, 1), (1, 6), (6, 9):
        got = ops.scan(ops.upload(rows[start:stop]), spec, [ScanRun(state, stop - start)])
        np.testing.assert_allclose(ops.download(got), expected[start:stop], atol=1e-5)
        state = pool.load(pool.dump(state))
    assert pool.dump(state) == inputs[-2:].tobytes()
