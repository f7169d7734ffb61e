"""Ranks in separate processes: how they meet, and what they refuse."""

import shutil
import socket
from pathlib import Path

import msgpack
import numpy as np
import pytest
import zmq

from pipeline import recv_tensors, send_tensors
from pipeline.cluster.protocol import Tag
from pipeline.model.checkpoint import open_checkpoint
from tests import tiny_models
from tests.processes import GREEDY, free_peers

ASK = (*GREEDY, "-n", 12, "--json")
WAITING = "waiting for the head"


@pytest.fixture(scope="module")
def expected(alone):
    return alone.generate(GREEDY[1], temp=0, ignore_eos=True, max_tokens=12).logprobs


@pytest.fixture
def dial():
    context = zmq.Context()

    def connect(endpoint):
        link = context.socket(zmq.DEALER)
        link.connect(f"tcp://{endpoint}")
        return link

    yield connect
    context.destroy(0)


def test_ranks_start_in_any_order_and_workers_wait_for_the_next_head(launch, tiny, expected):
    peers = free_peers(3)
    head = launch.rank(tiny, 0, peers, *ASK, "--layer-split", "2/3/2")
    head.await_log(f"waiting for rank 1 ({peers[1]}) on link rank 0 -> rank 1, rank 2 ({peers[2]})")
    last = launch.rank(tiny, 2, peers).await_log(WAITING)
    middle = launch.rank(tiny, 1, peers)
    assert head.json()["logprobs"] == expected
    for split in ("1/1/5", "1/1/5"):
        assert (
            launch.rank(tiny, 0, peers, *ASK, "--layer-split", split).json()["logprobs"] == expected
        )
    assert middle.err.count("loaded layers") == last.err.count("loaded layers") == 2


def test_workers_take_the_heads_comm_options_unless_given_their_own(launch, tiny):
    peers = free_peers(4)
    own = [[], ["--comm_datatype", "F16"], ["--comm-datatype", "bf16"]]
    workers = [launch.rank(tiny, i + 1, peers, "--once", *flags) for i, flags in enumerate(own)]
    sparse = ("--comm-datatype", "f32_sparsity", "--comm-sparse-percentage", 75)
    result = launch.rank(tiny, 0, peers, "--raw", "-p", "x", "-n", 1, "--json", *sparse).json()
    sent = [rank["activation_bytes_sent"] for rank in result["ranks"]]
    assert sent == [4 + 8 + 48 * 4] * 2 + [64 * 2] * 2
    for worker in workers:
        worker.ends(0)


@pytest.mark.parametrize("host", ["localhost", "[::1]", "127.0.0.2"])
def test_host_names_and_ipv6(launch, tiny, expected, host):
    try:
        peers = free_peers(2, host)
    except OSError as error:
        pytest.skip(f"this machine cannot listen on {host}: {error}")
    launch.rank(tiny, 1, peers, "--once")
    assert launch.rank(tiny, 0, peers, *ASK).json()["logprobs"] == expected


def test_an_unreachable_peer_ends_the_start(launch, tiny):
    peers = free_peers(3)
    worker = launch.rank(tiny, 1, peers, "--once").await_log(WAITING)
    head = launch.rank(tiny, 0, peers, *ASK, "--connect-timeout", 1)
    head.ends(1, f"--connect-timeout of 1 s from rank 2 ({peers[2]}) on link rank 0 -> rank 2")
    worker.ends(1, "rank 2")
    launch.rank(tiny, 1, peers, "--once", "--connect-timeout", 0.2).ends(1, "did not call")


def test_a_link_that_only_a_worker_needs_is_named(launch, tiny):
    advertised, hidden = free_peers(3)[:2], free_peers(1)[0]
    launch.rank(tiny, 1, advertised).await_log(WAITING)
    head = launch.rank(tiny, 0, advertised, *ASK, "--bind", hidden, "--connect-timeout", 1)
    head.ends(1, f"rank 0 ({advertised[0]}) on link rank 1 -> rank 0")


def test_another_protocol_version_is_refused(launch, tiny):
    peers = free_peers(2)
    newer = "import pipeline.comm.wire as wire; wire.PROTOCOL_VERSION = 99"
    worker = launch.rank(tiny, 1, peers, setup=newer)
    launch.rank(tiny, 0, peers, *ASK).ends(1, "rank 1", "protocol version 99 there, 6 here")
    worker.await_log("protocol version 6, where this rank has 99")


def test_another_peer_list_is_refused(launch, tiny):
    peers = free_peers(3)
    launch.rank(tiny, 1, peers)
    both = f"--peers differs: {','.join(peers)} here, {','.join(peers[:2])} on the head"
    launch.rank(tiny, 0, peers[:2], *ASK).ends(1, both)


@pytest.mark.parametrize(
    ("flag", "theirs", "ours"),
    [("--quant", "q4_0", "q8_0"), ("--layer-split", "3/4", "4/3"), ("--cache-type", "f32", "f16")],
)
def test_a_workers_own_ring_option_has_to_agree(launch, tiny, flag, theirs, ours):
    peers = free_peers(2)
    worker = launch.rank(tiny, 1, peers, "--once", flag, theirs)
    both = f"{flag} differs: {theirs} here, {ours} on the head"
    launch.rank(tiny, 0, peers, *ASK, flag, ours).ends(1, both)
    worker.ends(1, both)


def test_a_rank_taken_twice_is_refused(launch, tiny):
    peers = free_peers(3)
    first = launch.rank(tiny, 1, peers).await_log(WAITING)
    launch.rank(tiny, 1, peers).ends(1, f"rank 1 is taken twice: by process {first.pid}")
    second = launch.rank(tiny, 1, peers, "--bind", peers[2])
    launch.rank(tiny, 0, peers, *ASK).ends(1, "rank 1 is taken twice", f"process {second.pid}")


def test_a_second_head_is_refused_and_the_first_goes_on(launch, tiny):
    *peers, spare = free_peers(3)
    launch.rank(tiny, 1, peers)
    first = launch.rank(tiny, 0, peers, *GREEDY).await_output()
    for flags in ([], ["--bind", spare]):
        rival = launch.rank(tiny, 0, peers, *ASK, *flags)
        rival.ends(1, "rank 0 is taken twice", f"process {first.pid}", f"process {rival.pid}")
    assert first.poll() is None


def test_other_weights_of_the_same_shapes_are_refused(launch, tiny, tmp_path):
    other, name = shutil.copytree(tiny, tmp_path / "other"), "blk.5.ffn_up.weight"
    tiny_models.flip_a_bit(open_checkpoint(str(other)), name)
    peers = free_peers(2)
    launch.rank(other, 1, peers)
    launch.rank(tiny, 0, peers, *ASK).ends(1, "rank 1", f"SHA-256 of {name}", "on the head")


def test_each_rank_needs_only_its_own_shards(launch, tmp_path):
    whole = tiny_models.save_safetensors(tiny_models.build("qwen2"), tmp_path / "all", "60KB")
    checkpoint, peers = open_checkpoint(str(whole)), free_peers(2)
    needs = [checkpoint.end_tensors() + checkpoint.layer_tensors(range(1))]
    needs.append(checkpoint.layer_tensors(range(1, 3)))
    for rank, names in enumerate(needs):
        for path in Path(shutil.copytree(whole, tmp_path / str(rank))).glob("*.safetensors"):
            if not any(path.name in checkpoint.shards(name) for name in names):
                path.unlink()
    launch.rank(tmp_path / "1", 1, peers)
    head = launch.rank(tmp_path / "0", 0, peers, *ASK, "--layer-split", "1/2")
    assert head.json()["logprobs"] == launch("-m", whole, *ASK).json()["logprobs"]
    assert "are not verified" in head.err
    head = launch.rank(tmp_path / "0", 0, peers, *ASK, "--layer-split", "2/1")
    head.ends(2, "blk.1.", ".safetensors")


@pytest.mark.parametrize("allowed", [False, True])
def test_only_listed_addresses_are_admitted(launch, tiny, dial, allowed):
    try:
        free_peers(1, "127.0.0.9")
    except OSError as error:
        pytest.skip(f"this machine has no second loopback address: {error}")
    peers = free_peers(2)
    flags = ["--allow-from", "127.0.0.8/30"] if allowed else []
    worker = launch.rank(tiny, 1, peers, *flags).await_log(WAITING)
    link = dial(f"127.0.0.9:0;{peers[1]}")
    send_tensors(link, "hello", {})
    if allowed:
        assert recv_tensors(link, 30).meta["rank"] == 1
    else:
        worker.await_log("refused a connection from 127.0.0.9")
        assert not link.poll(200)


@pytest.mark.slow
def test_stray_bytes_harm_nothing(launch, tiny, alone, dial):
    peers, noise = free_peers(2), np.random.default_rng(0)
    worker = launch.rank(tiny, 1, peers).await_log(WAITING)

    def pester(peer):
        host, port = peer.split(":")
        for data in (b"GET / HTTP/1.1\r\n\r\n", noise.bytes(999), b"\xff" + b"\x7f" * 20, b""):
            with socket.create_connection((host, int(port))) as raw:
                raw.sendall(data)
        link = dial(peer)
        for frames in ([b""], [b"batch", noise.bytes(40)], [b"\xff", msgpack.packb([1]), b"x"]):
            link.send_multipart(frames)
        for tag in set(Tag) - {Tag.HELLO, Tag.PING, Tag.PROBE}:
            send_tensors(link, tag, {"x": np.ones((1, 64))}, meta={"epoch": 1, "error": "stop"})
        send_tensors(link, "ping", {})
        while recv_tensors(link, 30).tag != "pong":  # by which time it has read all of the above
            pass

    pester(peers[1])
    head = launch.rank(tiny, 0, peers, *GREEDY).await_output()
    for peer in peers:
        pester(peer)
    length = len(head.out)
    text = alone.generate(GREEDY[1], temp=0, ignore_eos=True, max_tokens=3000).text
    assert head.poll() is None
    assert worker.poll() is None
    assert head.out[: min(length, len(text))] == text[:length]
