"""The members of a group, on threads of one process, give a single rank's bits."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline import ContextParams
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.shard import Backends, ModelShard
from pipeline.model.slices import edges_of, slice_of
from pipeline.placement import Assignment, Share
from tests import tiny_models
from tests.groups import Members, assert_a_group_equals_one_rank, connected
from tests.in_process import TOKENS, Model, saved


@pytest.mark.parametrize("variant", tiny_models.VARIANTS)
@pytest.mark.parametrize(
    ("weights", "quant", "form"),
    [((1, 1), "q8_0", "gguf"), ((5, 1, 2), None, "safetensors"), ((1,) * 5, "q4_0", "gguf")],
    ids=["2", "3", "5"],
)
@pytest.mark.slow_unless(variant=tiny_models.ONE_OF_EACH_KIND)
def test_logits_and_saved_state_are_those_of_one_rank(variant, weights, quant, form):
    cache_type = "q8_0" if quant == "q8_0" else "f16"
    assert_a_group_equals_one_rank(saved(variant, form), weights, quant, cache_type)


@pytest.mark.parametrize("weights", [(1, 1), (7, 2, 3)])
def test_wide_layers_travel_as_blocks_and_in_tiles(tmp_path, weights):
    sizes = {"hidden_size": 256, "intermediate_size": 416, "num_attention_heads": 8}
    model = tiny_models.build("llama3", num_key_value_heads=4, head_dim=32, **sizes)
    path = tiny_models.save_safetensors(model, tmp_path)
    tokens, sent = 2 * TOKENS, {}
    expected = Model(path, quant="q8_0").logits(tokens)
    for packs in True, False:
        members = Members(path, weights, "q8_0", packs=packs)
        assert np.array_equal(members.step((0, 0, tokens), every_row=True), expected)
        sent[packs] = members.groups[1].totals
    assert sent[True].exchanges == sent[False].exchanges == 3 * 4 * 3 + 1  # tiles, layers, logits
    assert sent[True].exchange_bytes_sent < 0.7 * sent[False].exchange_bytes_sent


def test_a_member_holds_its_share_of_the_weights(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8}
    model = tiny_models.build("llama3", num_key_value_heads=4, head_dim=32, **sizes)
    path = tiny_models.save_safetensors(model, tmp_path)
    checkpoint, backends = (
        open_checkpoint(str(path)),
        Backends(ContextParams(model=path, threads=1)),
    )

    def held(share):
        assignment = Assignment((range(3),), share=share)
        return ModelShard(checkpoint, backends, assignment, None, "f16").weight_bytes

    whole = held(None)
    assert [held(Share(member, (3, 1))) for member in range(2)] == [whole * 3 // 4, whole // 4]


@pytest.mark.parametrize("variant", ["gemma3", "granite4", "qwen3.5-moe"])
def test_a_member_on_the_torch_ops_agrees_to_rounding(variant):
    members = Members(saved(variant), (1, 1), options=[{}, {"backend": "torch"}])
    got = members.step((0, 0, TOKENS[:70]), every_row=True)
    np.testing.assert_allclose(got, Model(saved(variant)).logits(TOKENS[:70]), atol=2e-3)


def test_a_replayed_step_runs_no_python_in_its_layers(monkeypatch):
    members, alone = Members(saved("llama3"), (1, 1)), Model(saved("llama3"))
    expected = alone.logits(TOKENS[:3], chunk=1)
    members.step((0, 0, TOKENS[:1]))
    monkeypatch.setattr("pipeline.model.blocks.attention.Attention.mix", None)
    for at in 1, 2:
        assert np.array_equal(members.step((0, at, TOKENS[at : at + 1]))[0], expected[at])


@given(st.integers(1, 300), st.lists(st.integers(1, 40), min_size=1, max_size=9))
def test_every_unit_has_one_owner_and_no_member_idles_if_there_are_enough(units, weights):
    sizes = np.diff(edges := edges_of(units, weights))
    assert (edges[0], edges[-1]) == (0, units)
    assert sizes.min() >= (units >= len(weights))


def test_members_beyond_the_kv_heads_share_out_the_queries():
    mixer = open_checkpoint(str(saved("llama3"))).config.blocks[0].mixer
    owns = [slice_of(mixer, 64, Share(member, (1,) * 4)) for member in range(4)]
    assert [(own.config.heads, own.state[0][0]) for own in owns] == [(1, 0), (1, 0), (1, 1), (1, 1)]


def test_a_gather_larger_than_the_sockets_hold_does_not_deadlock():
    from pipeline.kernels.group import Columns

    def gather(group):
        own = [np.full((1, 3 << 20), group.own + 3 * tile, np.float32) for tile in range(2)]
        edges = tuple(member * (3 << 20) for member in range(4))
        tiles = [[Columns(one, np.empty((1, edges[-1]), "f4"), 1, edges)] for one in own]
        for step in group.begin, group.finish:
            for tile in tiles:
                step(tile)
        return [tile[0].whole[0, :: 3 << 20].tolist() for tile in tiles]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(gather, connected(3))) == [[[0, 1, 2], [3, 4, 5]]] * 3
