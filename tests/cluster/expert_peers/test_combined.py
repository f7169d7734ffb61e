"""Combined = solo, with real peers that have no model."""

import pytest

from pipeline import Ring
from pipeline.cluster.experts import shared
from tests.cluster.expert_peers.peers import (
    GREEDY,
    PROMPT,
    bits,
    peer_reports,
    solo,
    start_peer,
    warnings,
)
from tests.in_process import saved
from tests.processes import free_peers, reserve_port

FAMILIES = (
    *("granite-moe-shared", "granite4", "mixtral", "qwen2-moe", "qwen3-moe", "qwen3-next"),
    *("qwen3.5-moe", "deepseek-v3", "gpt-oss"),
)


def combined(model, peers, **options):
    """The peers' reports after a request, which must be combined and equal solo."""
    with Ring(model, threads=1, rpc_engine=peers, **options) as ring:
        done = ring.generate(PROMPT, **GREEDY)
        assert done.expert_mode == "combined"
        assert bits(done) == solo(model, quant=options.get("quant"))
        return peer_reports(ring)


@pytest.mark.parametrize("variant", FAMILIES)
def test_every_family(variant, peers):
    combined(saved(variant), peers[0])
    combined(saved(variant, "gguf"), peers[:2], expert_residency="peer")


@pytest.mark.parametrize("residency", ["both", "peer"])
def test_three_peers_and_quantised_weights(moe, peers, residency):
    reports = combined(moe, peers, quant="q8_0", expert_residency=residency)
    assert all(report["round_trips"] for report in reports)


def test_both_sides_compute_with_one_round_trip_a_layer(moe, peers, monkeypatch):
    own, partial_sum = [], shared.partial_sum
    monkeypatch.setattr(shared, "partial_sum", lambda *a: own.append(a[-1]) or partial_sum(*a))
    (report,) = combined(moe, peers[0], chunk_size=len(PROMPT), draft="none")
    assert 3 < report["round_trips"] <= 3 * GREEDY["max_tokens"]  # only where they may pay
    assert own
    own.clear()
    (report,) = combined(
        moe, peers[0], chunk_size=len(PROMPT), draft="none", expert_residency="peer"
    )
    assert report["round_trips"] == 3 * GREEDY["max_tokens"]
    assert not own


def test_decode_steps_go_over_the_exchange_with_no_python_in_their_layers(moe, peers, monkeypatch):
    rows, run = [], shared.SharedExperts.run
    monkeypatch.setattr(shared.SharedExperts, "run", lambda *a: rows.append(len(a[1])) or run(*a))
    combined(moe, peers[0], chunk_size=len(PROMPT), draft="none")
    assert rows == [
        len(PROMPT),
        len(PROMPT),
        1,
        1,
        1,
        1,
    ]  # the prompt, and the step that is recorded


def test_a_peer_whose_exchange_port_is_shut_still_serves(moe, launch, tmp_path, caplog):
    (address,), (shut, real) = free_peers(1), (reserve_port(), reserve_port())
    start_peer(launch, address, tmp_path, "--exchange-port", f"{shut}:{real}").await_log("waiting")
    (report,) = combined(moe, address, chunk_size=len(PROMPT), draft="none")
    assert report["round_trips"] == 3 * GREEDY["max_tokens"]
    (warning,) = warnings(caplog)
    assert f"its exchange port, 127.0.0.1:{shut}" in warning


def test_patterns_that_name_some_layers(moe, peers):
    patterns = [r"blk\.0\..*_exps", r"blk\.[02]\..*_exps"]
    reports = combined(moe, peers[:2], combined_ot_pattern=patterns, expert_residency="peer")
    assert [report["layers"] for report in reports] == [[0], [0, 2]]


def test_residency_peer_frees_the_heads_copy(moe, peers):
    def weight_bytes(**options):
        with Ring(moe, threads=1, rpc_engine=peers[0], **options) as ring:
            return ring.ranks()[0].weight_bytes

    assert weight_bytes() - weight_bytes(expert_residency="peer") == 3 * 6 * 3 * 32 * 64 * 4


@pytest.mark.parametrize("options", [{}, {"expert_residency": "peer"}, {"expert_slots": 2}])
def test_each_request_chooses_its_mode(moe, peers, options):
    with Ring(moe, threads=1, rpc_engine=peers[0], expert_mode="solo", **options) as ring:
        assert ring.generate(PROMPT, **GREEDY).expert_mode == "solo"
        assert peer_reports(ring)[0]["round_trips"] == 0
        modes, longer = ["solo", "combined", "solo", "combined"], GREEDY | {"max_tokens": 30}
        streams = [ring.stream(PROMPT, expert_mode=mode, **longer) for mode in modes]
        results = [stream.result() for stream in streams]
    assert [done.expert_mode for done in results] == modes
    assert all(bits(done) == solo(moe, 30) for done in results)


def test_a_batch_too_large_for_one_job(moe, peers, monkeypatch):
    monkeypatch.setattr(shared, "most_rows", lambda hidden: 32)
    options = {"chunk_size": len(PROMPT), "draft": "none", "expert_residency": "peer"}
    (report,) = combined(moe, peers[0], **options)
    assert report["round_trips"] == 3 * GREEDY["max_tokens"] + 2 * 2


def test_one_peer_serves_every_rank_of_a_ring(moe, peers):
    with Ring(moe, local=2, layer_split="1/2", rpc_engine=peers[0]) as ring:
        done = ring.generate(PROMPT, **GREEDY)
        assert (done.expert_mode, bits(done)) == ("combined", solo(moe))
        assert [peer_reports(ring, rank)[0]["layers"] for rank in (0, 1)] == [[0], [1, 2]]


def test_a_worker_without_a_model_has_a_peer_of_its_own(moe, peers, launch, tmp_path):
    ring_at = free_peers(2)
    place = ("--rank", 1, "--peers", ",".join(ring_at))
    launch(*place, "-t", 1, "--cache-dir", tmp_path, "--rpc-engine", peers[1])
    with Ring(moe, threads=1, peers=ring_at, layer_split="1/2") as ring:
        for mode in ("solo", "combined"):
            done = ring.generate(PROMPT, expert_mode=mode, **GREEDY)
            assert (done.expert_mode, bits(done)) == (mode, solo(moe))
            assert bool(peer_reports(ring, 1)[0]["round_trips"]) == (mode == "combined")


def test_a_peer_uses_its_own_copy_streams_it_and_leaves_with_its_head(moe, launch, tmp_path):
    (address,), cache = free_peers(1), tmp_path / "weights"
    peer = start_peer(launch, address, cache, "-m", moe, "--expert-slots", 2, "--once")
    peer.await_log("waiting")
    combined(moe, address)
    peer.ends(0)
    assert not [path for path in cache.rglob("*") if path.is_file() and path.stat().st_size > 4096]


@pytest.mark.parametrize("options", [{"backend": "torch"}, {"comm_datatype": "f16"}])
def test_what_cannot_be_bit_identical_is_said_once(moe, peers, caplog, options):
    # Drafts depend on timing, and the torch ops' last bits on the batch.
    with Ring(moe, threads=1, rpc_engine=peers[0], draft="none", **options) as ring:
        first, second = (ring.generate(PROMPT, **GREEDY) for _ in range(2))
    assert first.expert_mode == "combined"
    assert bits(first) == bits(second)
    assert first.logprobs == pytest.approx(solo(moe)[1], abs=0.02)
    assert sum("not bit-identical" in text for text in warnings(caplog)) == 1
