"""Free memory, the cached measurements, and what a peer may say."""

import json
import time

import pytest
from msgspec.structs import asdict, replace

from pipeline import ContextParams
from pipeline.cluster.plan import local_profile as gauge_module
from pipeline.cluster.plan.local_profile import LocalProfiler, Record
from pipeline.cluster.plan.machines import Speeds
from pipeline.cluster.plan.planner import machines_of, value_bytes
from pipeline.cluster.plan.speeds import Timed
from pipeline.cluster.protocol import Description, LinkTimes, Sample, TimingRequest, Timings
from pipeline.comm.probe import LinkSpeed, still_holds
from pipeline.comm.schema import read
from pipeline.errors import WireError
from pipeline.system.memory import free_memory, host_id

MIB = 1 << 20
SAMPLE = Sample("Q4_0", 256, 256, 4 * MIB)


def limits_in(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))
    return sorted(free for name, free in free_memory(root).items() if name != host_id())


def test_cgroup_v2_counts_every_group_above_and_not_the_page_cache(tmp_path):
    files = {"proc/self/cgroup": "0::/jobs/one/task\n"}
    for group, most, high, used in [
        ("jobs", 1000, "max", 900),
        ("jobs/one", "max", 600, 300),
        ("jobs/one/task", "max", "max", 100),
    ]:
        values = {"max": most, "high": high, "current": used, "stat": "anon 1\ninactive_file 50\n"}
        files |= {f"sys/fs/cgroup/{group}/memory.{name}": text for name, text in values.items()}
    assert limits_in(tmp_path, files) == [150, 350]


@pytest.mark.parametrize(("limit", "free"), [(1000, [300]), (9223372036854771712, [])])
def test_cgroup_v1_in_a_container_that_sees_its_group_as_the_top(tmp_path, limit, free):
    files = {
        "proc/self/cgroup": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n0::/\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": limit,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": 800,
        "sys/fs/cgroup/memory/memory.stat": "cache 500\ntotal_inactive_file 100\n",
    }
    assert limits_in(tmp_path, files) == free


def test_ranks_share_only_the_memory_that_they_have_in_common():
    plain = replace(LocalProfiler(ContextParams(model="m")).describe(), idle=50)

    def memories(*changes, needs=None):
        ranks = {str(i): replace(plain, **change) for i, change in enumerate(changes)}
        return [round(m.memory / 0.95) for m in machines_of(ranks, {}, None, needs)]

    host, other = {"pools": {"a": 6000}}, {"pools": {"b": 6000}}
    assert memories(host, host, other) == [3000, 3000, 6000]
    assert memories(host, host, needs=[1, 2]) == [2000, 4000]
    assert memories(host, host | {"max_memory": 1000}) == [5000, 1000]
    boxes = [{"pools": {"a": 6000, name: 2000}} for name in ("a/1", "a/1", "a/2")]
    assert memories(*boxes) == [1000, 1000, 2000]


def test_memory_that_a_rank_holds_counts_as_free(monkeypatch):
    local_profiler = LocalProfiler(ContextParams(model="m", max_memory="1TiB"))
    monkeypatch.setattr(gauge_module, "free_memory", lambda: {"host": 100 * MIB})
    before = local_profiler.describe()
    monkeypatch.setattr(gauge_module, "rss", lambda: before.idle + 30 * MIB)
    after = local_profiler.describe()
    assert (after.pools, after.cap) == ({"host": 130 * MIB}, before.cap)


def test_a_record_of_version_1_opens_and_a_bad_one_is_absent(tmp_path):
    record = Record(str(tmp_path), "link", ["b:1"], LinkSpeed._fields)
    record.save([1e6, 0.5])
    figures, until = {"bytes_per_s": 1e6, "delay_s": 0.5}, time.time() + 100
    good = {"version": 1, "until": until, "figures": figures}
    assert json.loads(record.path.read_text()) | {"until": until} == good
    record.path.write_text(json.dumps(good))
    assert record.load() == [1e6, 0.5]
    changes = [{"version": 2}, {"until": 5}, {"figures": figures | {"delay_s": -1}}, {"figures": 3}]
    for text in ["", "[]", '{"version', *(json.dumps(good | change) for change in changes)]:
        record.path.write_text(text)
        assert record.load() is None


def test_a_machine_is_timed_once_for_its_threads_and_sample(tmp_path, monkeypatch):
    timed = []

    def time_apart(threads, sample, check):
        timed.append(threads)
        return Timed(Speeds(1e9 * len(timed)), False)

    def timings(fresh=False, sample=SAMPLE, **flags):
        params = ContextParams(model="m", cache_dir=tmp_path, **{"threads": 1} | flags)
        return LocalProfiler(params).time_machine(sample, False, fresh, lambda: None)

    monkeypatch.setattr(gauge_module, "time_apart", time_apart)
    monkeypatch.setattr(gauge_module, "time_disk", lambda *_: 1e9 + len(timed))
    first = timings()
    assert timings() == first
    assert timed == [1]
    assert timings(threads=2).speeds != first.speeds
    assert timed == [1, 2]
    timings(sample=SAMPLE._replace(weight_type="Q8_0"))
    fresh = timings(fresh=True)
    assert (fresh.speeds.memory, fresh.disk) == (4e9, 0.85 * (1e9 + 4))
    assert timings() == fresh
    capped = timings(disk_rate="1MB")
    assert (capped.disk, capped.drive) == (1e6, "")
    assert fresh.drive


def test_a_machine_that_cannot_be_timed_says_so(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PIPELINE_ISA", "none")
    local_profiler = LocalProfiler(ContextParams(model="m", cache_dir=tmp_path / "file"))
    assert local_profiler.time_machine(SAMPLE, False, False, lambda: None).speeds == Speeds()
    assert "guesses its speed" in caplog.text
    assert "cannot be timed, so the plan" in caplog.text


def test_a_cached_link_is_dropped_when_the_network_has_changed():
    def link(rate, delay):
        return lambda size: 2 * delay + size / rate

    known = LinkSpeed(1e7, 0.002)
    assert still_holds(known, link(1.1e7, 0.0021))
    for rate, delay in (1e8, 0.002), (5e6, 0.002), (1e7, 0.004), (1e7, 1e-4):
        assert not still_holds(known, link(rate, delay))


def test_the_wire_counts_each_links_datatype():
    params = ContextParams.of(model="m", local=3, comm_datatype="f16/q8_0")
    assert value_bytes(params, 1024) == pytest.approx((2, 1.1), abs=0.05)


def test_impossible_figures_from_a_peer_are_refused():
    described = asdict(LocalProfiler(ContextParams(model="m")).describe())
    assert asdict(read(described, Description)) == described
    timed = {"speeds": [1.0] * 4, "processor": [1.0] * 4, "disk": 1.0, "drive": ""}
    read(timed, Timings)
    asked = {"sample": list(SAMPLE), "has_experts": False, "fresh": False}
    read(asked, TimingRequest)
    for kind, meta in [
        (Description, described | {"pools": {}}),
        (Description, described | {"pools": {"a": "much"}}),
        (Description, described | {"idle": -1}),
        (Timings, timed | {"speeds": [1.0]}),
        (Timings, timed | {"disk": float("nan")}),
        (LinkTimes, {"bytes_per_s": 0.0, "delay_s": 1.0}),
        (TimingRequest, asked | {"sample": list(SAMPLE._replace(size=1 << 40))}),
        (TimingRequest, asked | {"sample": list(SAMPLE._replace(hidden=1 << 20))}),
        (TimingRequest, asked | {"sample": list(SAMPLE._replace(weight_type="I64"))}),
    ]:
        with pytest.raises(WireError):
            read(meta, kind)
