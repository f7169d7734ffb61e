"""Patterns, flags, the cut and the checks on a job: all that needs no second process."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline import ContextParams, InputError, Ring, WireError
from pipeline.cluster.experts import service
from pipeline.cluster.experts.link import Job
from pipeline.cluster.experts.pattern import place_experts
from pipeline.cluster.experts.shared import Pace, deal, used_subtrees
from pipeline.cluster.protocol import MAX_SUBTREES, ExpertsJob
from pipeline.comm.wire import pack, unpack
from pipeline.model.checkpoint import open_checkpoint
from tests.in_process import saved

MIB = 1 << 20
LAYER_MODE = {"combined_split_mode": "layer", "rpc_engine": "a:1"}


def placed(variant, *patterns, engines="a:1"):
    params = ContextParams.of(model="m", rpc_engine=engines, combined_ot_pattern=patterns)
    return place_experts(params, open_checkpoint(str(saved(variant))).config)


@pytest.mark.parametrize(
    ("variant", "pattern", "layers"),
    [
        ("granite-moe", r"ffn_.*_exps", [0, 1, 2]),
        ("granite-moe", r"^blk\.[0-9]{1,2}\.ffn_(gate|up|down)_exps$", [0, 1, 2]),
        ("granite-moe", r"blk\.[02]\.ffn_.*_exps\.weight", [0, 2]),
        ("granite-moe", "nothing", []),
        ("gpt-oss", r"blk\.1\.ffn_.*_exps\.weight", [1]),
    ],
)
def test_a_pattern_takes_the_layers_that_it_names(variant, pattern, layers):
    assert placed(variant, pattern) == dict.fromkeys(layers, ("a:1",))


def test_each_peer_may_have_its_own_pattern():
    found = placed("granite-moe", r"blk\.[01].*exps", r"blk\.1.*exps", engines="a:1,b:1")
    assert found == {0: ("a:1",), 1: ("a:1", "b:1")}


@pytest.mark.parametrize(
    ("variant", "pattern", "reason"),
    [
        ("granite-moe", r"blk\.1\.", "not routed experts: blk.1.attn"),
        ("granite-moe", "ffn_gate", "not routed experts: blk.0.ffn_gate_inp"),
        ("granite-moe", "exps|token_embd", "not routed experts: token_embd"),
        ("granite-moe-shared", "exp", "not routed experts: blk.0.ffn_gate_shexp"),
        ("granite-moe", "ffn_(up|gate)_exps", "part of an expert.*without blk.0.ffn_down_exps"),
        ("gpt-oss", r"exps\.bias", "part of an expert"),
    ],
)
def test_a_bad_pattern_is_refused_before_anything_starts(variant, pattern, reason):
    with pytest.raises(InputError, match=reason):
        Ring(saved(variant), rpc_engine="127.0.0.1:1", combined_ot_pattern=pattern)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"combined_ot_pattern": "exps"}, "needs --rpc-engine"),
        ({"expert_residency": "peer"}, "needs --rpc-engine"),
        ({"combined_split_mode": "layer"}, "needs --rpc-engine"),
        ({"rpc_engine": "a:1", "combined_ot_pattern": "("}, "not a regular expression"),
        ({"rpc_engine": "a:1", "combined_ot_pattern": ["a", "b"]}, "one for each peer"),
        ({"rpc_engine": "a:1,a:1"}, "twice"),
        ({"rpc_engine": "0.0.0.0:1"}, "listen on"),
        ({"rpc_engine": "127.0.0.1:7", "listen": 7}, "own address"),
        ({"rpc_engine": "a:1", "role": "standalone"}, "standalone"),
        ({"rpc_engine": "a:1", "combined_tensor_split": "1/1"}, "needs --combined-split-mode"),
        (LAYER_MODE | {"combined_ot_pattern": "exps"}, "conflicts"),
        (LAYER_MODE | {"expert_residency": "peer"}, "conflicts"),
        (LAYER_MODE | {"local": 2}, "--local"),
        (LAYER_MODE | {"peers": "b:1,c:1"}, "--peers"),
        (LAYER_MODE | {"combined_tensor_split": "1/1/1"}, "needs 2 shares"),
        (LAYER_MODE | {"combined_tensor_split": "1/1", "layer_split": "1/1"}, "give one"),
        (LAYER_MODE | {"expert_mode": "solo"}, "combined_static"),
    ],
)
def test_flags_that_conflict(options, reason):
    with pytest.raises(InputError, match=reason):
        ContextParams.of(model="m", **options)


@given(st.integers(1, 600), st.integers(1, 64), st.floats(0.01, 100))
def test_ranges_cover_the_experts_and_any_cut_fits_a_job(count, peers, slowness):
    ranges, below, pace = deal(count, peers), range(count + 1), Pace()
    assert [expert for ids in ranges for expert in ids] == list(range(count))
    pace.learn(1.0, slowness, 0.0, waited=True)
    for ids in filter(None, ranges):
        for cut in (ids.start, pace.cut(ids, count, below, 1, peers)):
            assert 0 < len(used_subtrees(range(cut, ids.stop), count, below)) <= MAX_SUBTREES


@pytest.mark.parametrize(
    ("far", "lag", "cut"), [(1, 0, 16), (3, 0, 24), (1 / 3, 0, 8), (1, 1600, 24), (1, 1e9, 28)]
)
def test_the_cut_follows_the_speeds_and_always_leaves_the_peer_work(far, lag, cut):
    pace = Pace()
    for _ in range(50):
        pace.learn(1.0, far, lag, waited=True)
    assert pace.cut(range(32), 32, range(0, 3300, 100), 10, 1) == cut


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"layer": 2}, "no experts of layer 2"),
        ({"h": np.zeros((1, 63), "f4")}, "rows of 64"),
        ({"ids": np.array([[0, 1]])}, "3 ids and weights"),
        ({"ids": np.array([[0, 1, 6]])}, "must ascend"),
        ({"ids": np.array([[1, 1, 2]])}, "must ascend"),
        ({"subtrees": ()}, "length >= 1 .*subtrees"),
        ({"subtrees": (range(4, 6),)}, "only experts 0 to 3"),
        ({"subtrees": (range(1, 3),)}, "no subtree"),
        ({"subtrees": (range(4), range(2))}, "subtrees must ascend"),
    ],
)
def test_a_peer_checks_each_job(moe, change, reason):
    def parse(job):
        message = unpack(pack("job", {"h": job.h}, None, job.as_message(0)))
        sent, h = message.read(ExpertsJob), message.tensors["h"]
        return Job.checked(sent, h, open_checkpoint(moe).config, {1: range(4)})

    good = Job(1, (range(4),), np.ones((1, 64), "f4"), np.array([[0, 3, 5]]), np.ones((1, 3), "f4"))
    assert parse(good).ids.tolist() == [[0, 3, 5]]
    with pytest.raises(WireError, match=reason):
        parse(good._replace(**change))


def test_ranks_share_a_peers_memory(monkeypatch):
    monkeypatch.setattr(service, "rss", lambda: 100 * MIB)
    memory = service.ShardMemory(ContextParams.of(role="worker", listen=1, max_memory="324MiB"))
    assert memory.take("fits", [(80, MIB)]) == (0, None)
    assert memory.take("streams", [(100, MIB)]) == (0, 70 * MIB)
    with pytest.raises(InputError, match="lacks"):
        memory.take("has no room for one", [(2, 11 * MIB)])
    memory.give_back("streams")
    assert memory.take("fits now", [(2, 11 * MIB)]) == (0, None)
