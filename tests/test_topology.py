"""Cores and NUMA nodes, from made-up system files."""

import ctypes
import sys
from pathlib import Path

import pytest

from pipeline.system import topology
from pipeline.system.memory import pages


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Two nodes of four cores, whose second threads are processors 8 to 15."""

    def make(allowed=range(16), files=None):
        monkeypatch.setattr(topology, "allowed_processors", lambda: list(allowed))
        texts = dict(files or {})
        for n in range(16):
            cpu = f"sys/devices/system/cpu/cpu{n}"
            texts[f"{cpu}/topology/thread_siblings_list"] = f"{n % 8},{n % 8 + 8}"
            texts[f"{cpu}/node{n % 8 // 4}"] = ""
        for name, text in texts.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        return tmp_path

    return make


V1, V2 = {"proc/self/cgroup": "3:cpu,cpuacct:/a"}, {"proc/self/cgroup": "0::/a/b"}
PERIOD = {"sys/fs/cgroup/cpu/a/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("allowed", "files", "cores"),
    [
        (range(16), {}, 8),
        ([0, 1, 8, 9], {}, 2),
        (range(16), V2 | {"sys/fs/cgroup/cpu.max": "250000 100000"}, 3),
        (range(16), V2 | {"sys/fs/cgroup/a/cpu.max": "50000 100000"}, 1),
        (range(16), V2 | {"sys/fs/cgroup/a/b/cpu.max": "max 100000"}, 8),
        (range(16), V1 | PERIOD | {"sys/fs/cgroup/cpu/a/cpu.cfs_quota_us": "400000"}, 4),
        (range(16), V1 | PERIOD | {"sys/fs/cgroup/cpu/a/cpu.cfs_quota_us": "-1"}, 8),
    ],
)
def test_threads_default_to_physical_cores_within_the_quota(machine, allowed, files, cores):
    assert topology.usable_cores(machine(allowed, files)) == cores


@pytest.mark.parametrize(("allowed", "nodes"), [(range(16), [0, 1]), ([4, 5, 12], [1])])
def test_only_the_nodes_of_allowed_processors_count(machine, allowed, nodes):
    assert topology.numa_nodes(machine(allowed)) == nodes


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux places pages")
@pytest.mark.parametrize(("nodes", "policy"), [([0, 1], "interleave"), ([0], "default")])
def test_weights_are_interleaved_over_several_nodes(monkeypatch, caplog, nodes, policy):
    """The kernel drops a node that it lacks from the list, and keeps the policy."""
    monkeypatch.setattr(topology, "numa_nodes", lambda: nodes)
    memory = pages(1 << 22, huge=True)
    if not Path("/proc/self/numa_maps").exists() or "will not spread" in caplog.text:
        pytest.skip("this system has no NUMA policies, or bars them")
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    maps = [line.split() for line in Path("/proc/self/numa_maps").read_text().splitlines()]
    assert [line[1] for line in maps if int(line[0], 16) <= start][-1].startswith(policy)
