"""The control messages, pipeline-ctl, and the layer ring under combined mode's names."""

import json

import pytest

from cli import bench, ctl
from pipeline import InputError, Ring, RingError
from pipeline.cluster.protocol import ControlTag
from pipeline.cluster.rank.admin import ask
from pipeline.comm.calls import Call
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.manifest import model_hash
from tests.cluster.expert_peers.peers import GREEDY, PROMPT, bits, solo
from tests.processes import PATIENCE, free_peers


@pytest.fixture
def command(capsys):
    def run(*words, program=ctl):
        flags = program.make_parser().parse_args(map(str, words))
        flags.command(flags)
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in words else out

    return run


def set_mode(address, mode):
    return ask(address, None, PATIENCE, ControlTag.SET_EXPERT_MODE, {"mode": mode})


def test_a_head_and_its_peer_describe_themselves(moe, peers, command):
    (address,) = free_peers(1)
    with Ring(moe, threads=1, rpc_engine=peers[2], listen=address):
        head, peer = (command("info", at, "--json") for at in (address, peers[2]))
        assert f"peer_addr               {peers[2]}\n" in command("info", address.split(":")[1])
        with Call(address, None, PATIENCE) as call:
            assert call.ask("\x45").tag == "NOT_IMPLEMENTED"
    assert head.pop("version")
    assert head == {
        "engine": "pipeline-run",
        "preset_aliases": [],
        "role": "head",
        "mode": "combined",
        "split_mode": "expert",
        "capabilities": ["engine_info", "set_expert_mode"],
        "peer_addr": peers[2],
        "peer_reachable": True,
        "peer_connected": True,
        "layer_split": "3",
        "combined_capable": True,
        "combined_head_attached": True,
        "pipeline_capable": False,
        "model_alias": "safetensors",
        "model_hash": model_hash(open_checkpoint(moe)),
        "model_path": moe,
        "expert_peers": [{"address": peers[2], "reachable": True, "connected": True}],
    }
    assert (peer["role"], peer["combined_head_attached"]) == ("worker", True)
    assert (peer["model_hash"], peer["model_path"]) == (head["model_hash"], "")


def test_the_mode_is_set_for_later_requests(moe, peers, command):
    (address,) = free_peers(1)
    with Ring(moe, threads=1, rpc_engine=peers[2], listen=address) as ring:
        for mode in ("solo", "combined"):
            assert command("expert-mode", address, mode, "--json") == {
                "success": True,
                "mode": mode,
            }
            assert command("expert-mode", address) == f"{mode}\n"
            assert ring.generate(PROMPT, **GREEDY).expert_mode == mode
        assert set_mode(address, "both")["error"] == "bad_mode"
        with pytest.raises(InputError, match="not one of solo, combined"):
            ring.generate(PROMPT, expert_mode="both")
    assert set_mode(peers[2], "solo")["error"] == "not_head"


def test_the_answer_is_the_mode_that_really_applies(moe, command):
    address, absent = free_peers(2)
    with Ring(moe, threads=1, rpc_engine=absent, listen=address, connect_timeout=0.1):
        assert set_mode(address, "combined") == {"success": True, "mode": "solo"}
        info = command("info", address, "--json")
    assert (info["peer_addr"], info["peer_reachable"], info["mode"]) == (absent, False, "solo")
    with pytest.raises(RingError, match="cannot be reached"):
        command("info", absent)


def test_layer_mode(moe, peers, command):
    address, absent = free_peers(2)
    options = {"threads": 1, "combined_split_mode": "layer", "combined_tensor_split": "1/2"}
    with Ring(moe, role="head", rpc_engine=peers[2], listen=address, **options) as ring:
        done = ring.generate(PROMPT, **GREEDY)
        assert (done.expert_mode, bits(done)) == ("combined", solo(moe))
        assert [rank.layers for rank in ring.ranks()] == [[[0, 1]], [[1, 3]]]
        info = command("info", address, "--json")
        assert (info["split_mode"], info["layer_split"]) == ("layer", "1/2")
        assert (info["peer_addr"], info["peer_connected"]) == (peers[2], True)
        with pytest.raises(InputError, match="combined_static"):
            ring.generate(PROMPT, expert_mode="solo")
        answer = set_mode(address, "solo")
        assert (answer["success"], answer["error"]) == (False, "combined_static")
        with pytest.raises(RingError, match="combined_static"):
            command("expert-mode", address, "solo")
    with pytest.raises(RingError, match=absent):
        Ring(moe, rpc_engine=absent, connect_timeout=0.2, **options).generate(PROMPT)


@pytest.mark.slow
def test_the_bench_starts_its_own_peer(moe, command):
    sizes = ("--prompt-tokens", 16, "--decode-tokens", 2, "--runs", 1)
    result = command("combined", "-m", moe, "-t", 1, *sizes, "--json", program=bench)
    assert (result["identical"], result["provenance"]["threads"]) == (True, [1])
    assert result["prefill_tokens_per_s"]["ratio"]["paired"] > 0
    assert result["memory"]["peer"]["weight_bytes"] < result["memory"]["both"]["weight_bytes"]
