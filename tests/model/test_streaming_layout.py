"""Which matrices stream: never past the budget, and close to what the planner is told."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.model.streaming.layout import estimate, lay_out, least_budget, room_in

MIB = 1 << 20
LLAMA = [size * MIB for size in (9, 2, 3, 9, 32, 32, 46)]


def read_by(layout, layers):
    return [
        sum(layer[i] for i in picks) for layer, picks in zip(layers, layout.streamed, strict=True)
    ]


@given(
    st.lists(st.lists(st.integers(1, 1 << 28), min_size=1, max_size=5), min_size=1, max_size=9),
    st.floats(0, 0.999),
    st.integers(1, 4),
    st.booleans(),
)
def test_a_layout_fits_and_exists_whenever_one_layer_does(layers, share, laps, prefetch):
    sizes = list(map(sum, layers))
    room = int(share * sum(sizes))
    layout = lay_out(layers, room, laps, 0.5, prefetch)
    assert bool(layout) == (room >= max(sizes))
    assert room_in(least_budget(sizes)) >= max(sizes)
    if layout:
        read = read_by(layout, layers)
        assert max(read) <= layout.slot_bytes
        assert sum(sizes) - sum(read) + layout.slots * layout.slot_bytes <= room


@pytest.mark.parametrize("share", [0.2, 0.5, 0.8])
@pytest.mark.parametrize(("laps", "prefetch"), [(1, False), (1, True), (2, True), (20, True)])
def test_the_estimate_is_close(share, laps, prefetch):
    layers = [LLAMA] * 40
    sizes = list(map(sum, layers))
    budget = int(share * sum(sizes))
    read = sum(read_by(lay_out(layers, room_in(budget), laps, 0.5, prefetch), layers))
    assert read == pytest.approx(estimate(sizes, budget, laps, 0.5, prefetch).streamed, rel=0.05)


def test_with_half_the_memory_the_pool_takes_about_one_layer():
    layers = [LLAMA] * 16
    layout = lay_out(layers, 8 * sum(LLAMA), 1, 0.5, True)
    assert layout.slots == 2
    assert sum(read_by(layout, layers)) < 9.25 * sum(LLAMA)
