"""pipeline-bench hosts, against an sshd with keys of its own in each of two network namespaces."""

import csv
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from cli.bench import make_parser
from pipeline import InputError
from pipeline.bench import hosts
from pipeline.bench.hosts import HostsReport, Run, distinct, parse_hosts
from pipeline.bench.journal import Journal
from pipeline.bench.params import HostsParams
from pipeline.comm.keys import create_key_file
from tests.networks import networks
from tests.processes import ROOT, Process, eventually

HOSTS = ("10.77.0.1", "10.77.0.2")
PROGRAM = f"{shlex.quote(sys.executable)} -m cli.run"
ODD_PROMPT = 'it\'s $HOME; `true` "so" {command} \\ *'


def test_hosts_get_addresses():
    hosts = parse_hosts(["me@a", "a", "alias=10.0.0.2", "b=c:9", "fd00::1"], 7000)
    assert [host.login for host in hosts] == ["me@a", "a", "alias", "b", "fd00::1"]
    addresses = ["a:7000", "a:7001", "10.0.0.2:7000", "c:9", "[fd00::1]:7000"]
    assert [str(host.address) for host in hosts] == addresses


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("-- -m m", "give 1 to 256 hosts"),
        ("--hosts=-V -- -m m", "is not .USER@.HOST"),
        ("--hosts a=x:1,b=x:1 -- -m m", "two hosts have the address"),
        ("--hosts a --sweep threads -- -m m", "not FLAG=VALUE"),
        ("--hosts a --sweep t=1 --sweep t=2 -- -m m", "swept twice"),
        ("--hosts a,b --sweep ranks=2,3 -- -m m", "'3' is not a whole number from 1 to 2"),
        ("--hosts a,b --sweep comm_datatype=f16,f17 -- -m m", "f17"),
        ("--hosts a --sweep nonsense=1 -- -m m", "unrecognized"),
        ("--hosts a -- -m m --local 2", "--local does not fit"),
        ("--hosts a --plot p.png -- -m m", "--plot needs --codecs"),
        ("--hosts a --codecs -- -m m -f t", "one rank has no link"),
        ("--hosts a,b --codecs -- -m m -f t --csv r.csv", "--csv goes before"),
        ("--hosts a,b --codecs -- -m m -f t --link 5mbit", "--link does not fit"),
        ("--hosts a,b --codecs -- -m m -f t --plot-by bits", "--plot-by does not fit"),
        ("--hosts a,b --codecs --sweep t=1,2 -- -m m -f t --token-rows r", "the one file"),
        ("--hosts a,b --codecs --sweep t=1,2 -- -m m -f t --resume r", "the one file"),
        ("--hosts a,b --codecs --program x -- -m m -f t", "needs --bench-program"),
        ("--hosts a", "--model is required"),
        ("--hosts a --output /no/such/folder.csv -- -m m", "--output: cannot write"),
        ("--hosts a -- -m m", "--ssh: cannot run"),
    ],
)
def test_bad_input_is_refused_before_any_host_is_called(words, cause):
    flags = make_parser().parse_args(["hosts", "--ssh", "/no/such/ssh", *words.split()])
    with pytest.raises(InputError, match=cause):
        flags.command(flags)


def test_settings_that_change_nothing_are_left_out():
    sweep = ["ranks=1,2", "comm-datatype=f16,sparse", "comm-sparse-percentage=10,25"]
    settings = distinct(HostsParams(sweep=sweep).settings, parse_hosts("ab", 7000), "f32")
    assert [" ".join(one.values()).strip() for one in settings] == [
        *("1", "2 f16", "2 sparse 10", "2 sparse 25")
    ]


def test_a_resumed_sweep_is_refused_with_a_changed_calibration_file(tmp_path):
    def facts(digest):
        row = {"datatype": f"own:means=m.npz@{digest * 16}", "error": None, "plugin_hashes": []}
        row |= {"release": "", "model_hash": "", "processors": []}
        return hosts._facts({"rows": [row]}, hosts.Job({}, [], []), [])

    with Journal(str(tmp_path / "sweep"), "hosts", dict) as journal:
        journal.agree(facts("a"))
        with pytest.raises(InputError, match=r"another version of own:means=m\.npz"):
            journal.agree(facts("b"))


def test_cells_stay_text():
    text = HostsReport([], [Run({"prompt": "=1+1"}, 1, None, "@a, b")]).as_csv()
    (row,) = csv.DictReader(text.splitlines())
    assert (row["prompt"], row["error"], row["load_s"]) == ("'=1+1", "'@a, b", "")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    sshd = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
    if not (sshd and shutil.which("ssh")):
        pytest.skip("OpenSSH is not installed")
    folder = tmp_path_factory.mktemp("ssh")
    for name in ("host", "user"):
        keygen = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name]
        subprocess.run(keygen, check=True)
    (folder / "known").write_text(f"* {(folder / 'host.pub').read_text()}")
    (folder / "server").write_text(
        f"HostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\nStrictModes no\n"
        "PidFile none\nPasswordAuthentication no\nPermitUserRC no\n"
        f"SetEnv HOME={folder} PYTHONPATH={ROOT} PIPELINE_CACHE_DIR={folder}/cache\n"
    )
    (folder / "client").write_text(
        f"IdentityFile {folder}/user\nIdentitiesOnly yes\nIdentityAgent none\n"
        f"UserKnownHostsFile {folder}/known\nKexAlgorithms curve25519-sha256\n"
    )
    # sshd wants /run/sshd. `ip netns exec` gives it mounts of its own, so none is made outside.
    start = f"mount -t tmpfs none /run && mkdir /run/sshd && exec {sshd} -D -e -f {folder}/server"
    with networks() as net:
        client, hosts = net.host("10.77.0.9"), [net.host(address) for address in HOSTS]
        servers = [
            Process([*host, "sh", "-c", start], folder / f"sshd{i}", os.environ, subprocess.DEVNULL)
            for i, host in enumerate(hosts)
        ]

        def ranks():
            found = []
            for pid in set().union(*map(net.processes, hosts)):
                try:
                    words = psutil.Process(pid).cmdline()
                except psutil.NoSuchProcess:
                    continue
                if "cli.run" in " ".join(words):
                    found.append(words)
            return found

        try:
            for server in servers:
                server.await_log("Server listening")
            yield SimpleNamespace(client=client, ssh=f"ssh -F {folder}/client", ranks=ranks)
        finally:
            for server in servers:
                server.kill()
                server.wait()


@pytest.fixture
def bench(cluster, tmp_path):
    started = []

    def start(*words, program=PROGRAM):
        command = [
            *cluster.client,
            sys.executable,
            "-m",
            "cli.bench",
            "hosts",
            "--ssh",
            cluster.ssh,
        ]
        command += ["--program", program, *map(str, words)]
        started.append(Process(command, tmp_path / "bench", os.environ, subprocess.DEVNULL))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.mark.slow
def test_a_sweep_gathers_every_run_and_goes_on_after_a_failure(
    bench, cluster, tiny, alone, tmp_path
):
    hosts, key, output = tmp_path / "hosts", tmp_path / "key", tmp_path / "runs.csv"
    hosts.write_text("\ufeff# the head first\r\n" + "\r\n\r\n".join(HOSTS))
    create_key_file(str(key))
    done = bench(
        *("--host-file", hosts, "--cluster-key", key, "--runs", 1, "--json", "--output", output),
        *("--sweep", "layer-split=2/5,5/2", "--sweep", f"model={tiny},/absent.gguf"),
        *("--", "-t", 1, "-n", 6, "-p", ODD_PROMPT),
    )
    runs = json.loads(done.ends(1).out)["runs"]
    expected = alone.generate(ODD_PROMPT, temp=0, ignore_eos=True, max_tokens=6)
    assert [run["result"]["logprobs"] for run in runs[::2]] == [expected.logprobs] * 2
    assert all("rank 0 on 10.77.0.1" in run["error"] for run in runs[1::2])
    rows = list(csv.DictReader(output.read_text().splitlines()))
    assert [row["layers"] for row in rows] == ["2 + 5", "", "5 + 2", ""]
    assert "no model file" in rows[1]["error"]
    assert (rows[2]["cuts"], rows[2]["threads"], len(rows[2]["model_hash"])) == ("5", "1 1", 64)
    assert not cluster.ranks()  # though the failed runs' workers would have waited for their head


@pytest.mark.slow
def test_codecs_are_studied_across_hosts_and_a_sweep_resumes(bench, cluster, tiny, tmp_path):
    (text := tmp_path / "text").write_text("the user is in the room " * 20)
    own = ["--hosts", ",".join(HOSTS), "--codecs", "--json", "--resume", tmp_path / "sweep"]
    own += ["--bench-program", PROGRAM.replace("cli.run", "cli.bench")]
    flags = ["--", "-m", tiny, "-f", text, "-t", 1, "-c", 32, "--windows", 2, "--cuts", "2,5"]
    flags += ["--comm-datatype", "q4_0"]
    first = bench(*own, "--sweep", "cache-type=f32", "--plot", tmp_path / "plot.svg", *flags)
    rows = json.loads(first.ends(0).out)
    assert [(row["cuts"], row["bits_per_value"], row["kl"] > 0) for row in rows] == [
        ([cut], *figures) for cut in (2, 5) for figures in [(32, False), (4.5, True)]
    ]
    assert {(row["setting"], *row["threads"]) for row in rows} == {("cache-type=f32", 1, 1)}
    assert "cache-type=f32: decode" in (tmp_path / "plot.svg").read_text()
    assert not cluster.ranks()
    text.write_text("the room is in the user " * 20)
    resumed = bench(*own, "--sweep", "cache-type=f32,f16", *flags)
    assert json.loads(resumed.ends(2, "as before", "measured with another text").out) == rows


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_no_rank_outlives_the_bench(bench, cluster, tiny, tmp_path, how):
    key = create_key_file(str(tmp_path / "key"))
    flags = ("--cluster-key", tmp_path / "key", "--", "-m", tiny, "-t", 1, "-n", 100_000)
    wrapper = f"sh -c '\"$@\"; exit' wrapper {PROGRAM}"
    running = bench("--hosts", ",".join(HOSTS), *flags, program=wrapper)

    def have_started():
        assert running.poll() is None, running.err
        return sum(w[0] == sys.executable and "--peers" in w for w in cluster.ranks()) == 2

    eventually(have_started, lambda: running.err)
    assert key.reveal()[15:31] not in str(cluster.ranks())
    running.send_signal(how)
    running.ends(128 + how if how == signal.SIGINT else -how)
    eventually(lambda: not cluster.ranks(), cluster.ranks)


@pytest.mark.slow
def test_a_host_without_the_program_is_named(bench):
    failed = bench("--hosts", HOSTS[1], "--", "-m", "m", program="no-such-program")
    failed.ends(1, "10.77.0.2: ", "no-such-program")
