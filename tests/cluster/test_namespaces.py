"""A ring on three hosts: network namespaces made here, joined by a bridge in a fourth."""

import subprocess

import pytest

from tests.networks import networks, only_ciphertext
from tests.processes import GREEDY, eventually

PEERS = [f"10.77.0.{host}:7000" for host in (1, 2, 3)]


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True, text=True)


@pytest.fixture
def hosts():
    with networks() as made:
        yield [made.host(peer.partition(":")[0])[-1] for peer in PEERS]


@pytest.fixture
def on(hosts, launch, tiny):
    def start(host, rank, *flags):
        return launch.rank(tiny, rank, PEERS, *flags, prefix=("ip", "netns", "exec", hosts[host]))

    return start


def test_three_hosts_equal_one_rank_and_say_nothing_in_clear(on, hosts, alone, launch, tmp_path):
    second = ("ip", "netns", "exec", hosts[1])
    with only_ciphertext(second):
        bare = ("--rank", 1, "--peers", ",".join(PEERS), "--cache-dir", tmp_path)  # gets weights
        workers = [
            launch(*bare, "-t", 1, "--once", prefix=second),
            on(2, 2, "--once", "--bind", "0.0.0.0"),
        ]
        head = on(0, 0, *GREEDY, "-n", 30, "--json").ends(0)
    expected = alone.generate(GREEDY[1], temp=0, ignore_eos=True, max_tokens=30)
    assert head.json()["logprobs"] == expected.logprobs
    for rank in (head, *workers):
        assert rank.ends(0).err.count("traffic is encrypted") == 1


@pytest.mark.slow
def test_a_cut_between_two_workers_is_named(on, hosts):
    on(1, 1), on(2, 2)
    head = on(0, 0, *GREEDY, "--peer-timeout", 2, "--on-failure", "fail").await_output()
    ip("-n", hosts[1], "route", "add", "blackhole", "10.77.0.3")
    head.ends(1, f"rank 2 ({PEERS[2]}) is lost", "link rank 1 -> rank 2")


@pytest.mark.slow
def test_a_rank_on_the_wrong_host(on):
    on(2, 1).ends(2, "not this machine's address")
    on(1, 1).await_log("waiting for the head")
    on(2, 1).ends(1, "rank 1 is taken twice")


@pytest.mark.slow
def test_a_head_that_calls_from_another_address_is_told(on, hosts):
    ip("-n", hosts[0], "address", "add", "10.77.0.50/24", "dev", "eth0")
    ip("-n", hosts[0], "route", "add", "10.77.0.2", "dev", "eth0", "src", "10.77.0.50")
    worker = on(1, 1)
    on(0, 0, *GREEDY).ends(1, f"rank 1 ({PEERS[1]}) does not admit")
    worker.await_log("refused a connection from 10.77.0.50")


@pytest.mark.slow
def test_the_ring_goes_on_without_one_of_two_workers_that_are_cut_apart(on, hosts, alone):
    on(1, 1), on(2, 2)
    head = on(0, 0, *GREEDY, "--peer-timeout", 2, "--layer-split", "1/3/3").await_output()
    ip("-n", hosts[1], "route", "add", "blackhole", "10.77.0.3")
    head.await_log(f"going on without rank 2 ({PEERS[2]})").await_log("recovered in")
    before = len(head.out)
    eventually(lambda: len(head.out) > before + 20, lambda: head.err)
    text, pieces = head.out[:-4], ""  # which may end within a character
    for piece in alone.stream(GREEDY[1], temp=0, ignore_eos=True):
        if len(pieces := pieces + piece) >= len(text):
            break
    assert pieces.startswith(text)
