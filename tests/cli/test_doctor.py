"""pipeline-ctl doctor, against workers on loopback and in network namespaces made here."""

import json
import socket

import pytest

from pipeline.comm.keys import create_key_file
from tests.networks import networks
from tests.processes import PATIENCE, free_peers

CTL = "from cli.ctl import main; main()"


@pytest.fixture
def keys(tmp_path):
    for path in (paths := [str(tmp_path / name) for name in ("ours", "other")]):
        create_key_file(path)
    return paths


def findings(process):
    status, found = process.wait(PATIENCE), json.loads(process.out)["findings"]
    assert status == any(one["level"] == "problem" for one in found), process.err
    return [f"{one['level']} {one['topic']} {one['text']}" for one in found]


def has(found, start, words):
    return any(line.startswith(start) and words in line for line in found)


def test_it_names_a_wrong_key_a_closed_port_a_stranger_and_another_version(launch, keys):
    own, sound, second, keyed, old, closed = addresses = free_peers(6)
    newer = "from pipeline.comm import wire; wire.PROTOCOL_VERSION = 99"
    cases = (sound, keys[0], ""), (second, keys[0], ""), (keyed, keys[1], ""), (old, keys[0], newer)
    workers = [
        launch("--role", "worker", "--listen", at, "--cluster-key", key, "--name", "w", setup=setup)
        for at, key, setup in cases
    ]
    for worker in workers:
        worker.await_log("waiting for the head")
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        peers = ",".join([*addresses, silent := f"127.0.0.1:{stranger.getsockname()[1]}"])
        quick = f"import cli.doctor as d; d._PATIENCE_S = 2\n{CTL}"
        found = findings(
            launch("doctor", "--peers", peers, "--cluster-key", keys[0], "--json", setup=quick)
        )
    assert has(found, "ok link", f"this machine to w ({sound})")
    assert has(found, "ok link", f"w ({sound}) to w ({second})")
    assert has(found, "problem key", f"wrong cluster key: {keyed}")
    assert has(found, "problem version", "version 99 there")
    assert has(found, "problem port", f"nothing listens on its port {closed.split(':')[1]}")
    assert has(found, "problem port", f"{silent} is open")
    assert not has(found, "", own)


@pytest.mark.slow
def test_it_names_dropped_multicast_a_slow_link_and_another_clusters_worker(launch, keys):
    with networks() as net:
        head, near, far = (net.host(f"10.77.0.{number}") for number in (1, 2, 3))

        def doctor(*words):
            flags = "--cluster-key", keys[0], "--json", "--discover-wait", 1.5
            return launch("doctor", *words, *flags, prefix=head, setup=CTL)

        assert has(
            findings(doctor()), "problem multicast", "no worker is announced on 10.77.0.0/24"
        )
        launch("--join", "--cluster-key", keys[1], prefix=near).await_log("announcing")
        flags = "--join", "--cluster-key", keys[0], "--listen", "0.0.0.0:7000", "--name", "far"
        launch(*flags, prefix=far).await_log("announcing")
        net.slow_down(head, "eth0")
        found = findings(doctor())
        assert has(found, "warning key", "workers at 10.77.0.2:")
        assert has(found, "warning link", "this machine to far (10.77.0.3:7000)")
        assert has(found, "warning link", "--comm-datatype auto")
        net.drop_multicast(head)
        found = findings(doctor("10.77.0.3:7000"))
        assert has(found, "problem multicast", "far (10.77.0.3:7000) announces itself")
