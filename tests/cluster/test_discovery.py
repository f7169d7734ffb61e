"""Whatever opens zeroconf here runs in a network namespace with no way out."""

import os
import subprocess
import sys
from ipaddress import IPv4Interface

import pytest

from pipeline.address import Address
from pipeline.cluster.discovery import MAX_ADDRESSES, SERVICE, Notice, choose
from pipeline.comm.keys import ClusterKey, create_key_file
from tests.networks import networks
from tests.processes import GREEDY, Process, eventually

KEY = ClusterKey(bytes(range(32)))


def notice(*addresses):
    return Notice(f"worker-{'0' * 16}.{SERVICE}", 7000, tuple(map(IPv4Interface, addresses)))


@pytest.fixture
def net():
    with networks() as made:
        yield made


@pytest.fixture
def key(tmp_path):
    create_key_file(path := str(tmp_path / "cluster.key"))
    return path


@pytest.fixture
def side(tmp_path):
    started = []

    def start(host, *words):
        command = [*host, sys.executable, "-m", "tests.cluster.discovery_probe", *map(str, words)]
        logs = tmp_path / f"side{len(started)}"
        started.append(Process(command, logs, os.environ, subprocess.DEVNULL))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def finds(finder, *addresses):
    eventually(
        lambda: finder.out.splitlines()[-1:] == [" ".join(addresses)],
        lambda: f"{addresses} in {finder.out!r}; the log has {finder.err!r}",
    )


def test_only_a_holder_can_make_or_change_a_notice():
    made = notice(*(f"192.168.100.{200 + i}/24" for i in range(MAX_ADDRESSES)))
    text = made.service(KEY).properties
    assert Notice.read(KEY, made.name, 7000, text) == made
    assert Notice.read(ClusterKey(bytes(32)), made.name, 7000, text) is None
    assert Notice.read(KEY, made.name, 22, text) is None
    assert Notice.read(KEY, made.name, 7000, text | {b"at": b"10.0.0.1/8"}) is None
    assert Notice.read(KEY, made.name, 7000, {b"proof": None}) is None


def test_a_notice_holds_addresses_and_a_proof_that_is_the_same_in_every_release():
    text = notice("10.0.0.2/24").service(KEY).properties
    assert text == {b"at": b"10.0.0.2/24", b"proof": b"c344278a76594ef34e2d18d3f620429c"}


def test_a_cable_that_other_workers_lack_is_passed_over():
    cabled, other = notice("10.0.0.2/24", "10.9.9.2/30"), notice("10.0.0.3/24")
    slow, fast = Address("10.0.0.2", 7000), Address("10.9.9.2", 7000)
    assert choose(cabled, {slow: 0.1, fast: 0.001}, [cabled]) == fast
    assert choose(cabled, {slow: 0.1, fast: 0.001}, [cabled, other]) == slow
    assert choose(cabled, {fast: 0.001}, [cabled, other]) == fast


@pytest.mark.parametrize(("slow", "fast"), [(0, 1), (1, 0)])
@pytest.mark.slow
def test_the_fastest_address_is_used(net, side, key, slow, fast):
    head = net.host("10.77.0.1", "10.77.1.1")
    worker = net.host("10.77.0.2", "10.77.1.2", "10.77.2.2")  # the head has no way to the last
    net.slow_down(head, f"eth{slow}")
    side(worker, "announce", key, 7000)
    finder = side(head, "find", key)
    finds(finder, f"10.77.{fast}.2:7000")
    assert f"10.77.{slow}.2" not in finder.out


@pytest.mark.slow
def test_workers_come_and_go_and_other_clusters_are_ignored(net, side, key, tmp_path):
    create_key_file(other := str(tmp_path / "other.key"))
    head, first, unplugged = net.host("10.77.0.1"), net.host("10.77.0.2"), net.host()
    stranger = side(first, "announce", other, 7001)
    side(unplugged, "announce", key, 7000).await_log("announcing 127.0.0.1:7000")
    finder = side(head, "find", key).await_log("ignoring workers that announce another cluster key")
    net.plug(unplugged, "10.77.0.3")
    late = side(first, "announce", key, 7000)
    finds(finder, "10.77.0.2:7000", "10.77.0.3:7000")
    late.kill()
    side(first, "announce", key, 7002)
    finds(finder, "10.77.0.2:7002", "10.77.0.3:7000")
    assert ":7001" not in finder.out
    assert "refused" not in stranger.await_log("a head with another cluster key").err
    assert "another cluster key" not in late.err


def test_join_on_the_spare_machines_and_one_command_on_the_head(
    net, launch, key, tiny, alone, tmp_path
):
    hosts = [net.host(f"10.77.0.{number}") for number in (1, 2, 3)]
    for host in hosts[1:]:
        flags = ("--join", "-t", 1, "--cache-dir", tmp_path / host[-1])
        launch(*flags, prefix=host, env={"PIPELINE_CLUSTER_KEY": key}).await_log("announcing")
    flags = ("--discover", "--use-all", "--cluster-key", key, "-t", 1, "--json")
    result = launch("-m", tiny, *GREEDY, "-n", 8, *flags, prefix=hosts[0]).json()
    expected = alone.generate(GREEDY[1], temp=0, ignore_eos=True, max_tokens=8)
    assert (result["logprobs"], len(result["ranks"])) == (expected.logprobs, 3)
