import json
import logging
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from pipeline import InputError, RingError
from pipeline.cluster.launch import Launch, find_launch, launched_options, read_launch
from tests.networks import networks, only_ciphertext
from tests.processes import GREEDY, PATIENCE, ROOT, free_peers

TORCHRUN = {"TORCHELASTIC_RUN_ID": "x", "RANK": "3", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"}
TORCHRUN |= {"MASTER_ADDR": "first", "MASTER_PORT": "29500"}
OPEN_MPI = {
    f"OMPI_COMM_WORLD_{k}": v for k, v in [("RANK", "1"), ("SIZE", "2"), ("LOCAL_SIZE", "1")]
}
MPICH = {"PMI_RANK": "2", "PMI_SIZE": "3", "MPI_LOCALNRANKS": "3"}
SBATCH = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "5", "SLURM_NODELIST": "n[1-3]"}
SRUN = SBATCH | {"SLURM_PROCID": "3", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "5"}
SRUN |= {"SLURM_STEP_NODELIST": "rack[2-3]-n[07,09],gpu1", "SLURM_STEP_NUM_NODES": "3"}
SRUN |= {"SLURM_STEP_TASKS_PER_NODE": "2(x2),1", "SLURM_NODEID": "1"}


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        (TORCHRUN, ("torchrun", 3, 4, 2, "first")),
        (SRUN, ("srun", 3, 5, 2, "rack2-n07")),
        (SRUN | {"SLURM_NODEID": "2", "PMI_RANK": "3"}, ("srun", 3, 5, 1, "rack2-n07")),
        (SRUN | TORCHRUN, ("torchrun", 3, 4, 2, "first")),
        (SRUN | OPEN_MPI | {"MASTER_ADDR": "a"}, ("mpirun", 1, 2, 1, "a")),
        (OPEN_MPI | {"PIPELINE_MEET": "b"}, ("mpirun", 1, 2, 1, "b")),
        (MPICH, ("mpirun", 2, 3, 3, "127.0.0.1")),
    ],
)
def test_each_launchers_variables(env, expected):
    found = read_launch(env)
    place = found.meeting_place.host
    assert (found.launcher, found.rank, found.size, found.neighbours, place) == expected


@pytest.mark.parametrize(
    "env",
    [
        {},
        SBATCH,
        SRUN | {"SLURM_PTY_PORT": "4000"},
        SRUN | {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"},
        SRUN | TORCHRUN | {"RANK": "0", "WORLD_SIZE": "1"},
        {"RANK": "1", "WORLD_SIZE": "2"},
    ],
)
def test_a_lone_process_stays_alone(env):
    assert read_launch(env) is None


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        (TORCHRUN | {"RANK": "one"}, "RANK: 'one' is not a whole number"),
        (TORCHRUN | {"RANK": "4"}, "rank 4 of only 4"),
        (TORCHRUN | {"WORLD_SIZE": "1000"}, "WORLD_SIZE: .* to 256"),
        ({"PIPELINE_RANK": "1"}, "lacks PIPELINE_RANKS"),
        (OPEN_MPI, "does not say which machine has rank 0. Set PIPELINE_MEET"),
        (OPEN_MPI | {"PIPELINE_MEET": "a:b"}, "PIPELINE_MEET: .* needs a port"),
    ],
)
def test_a_bad_environment_is_named(env, cause):
    with pytest.raises(InputError, match=cause):
        _ = read_launch(env).meeting_place


def test_flags_win_over_a_launcher(monkeypatch):
    monkeypatch.setattr(os, "environ", TORCHRUN)
    assert find_launch({"model": "m"}).rank == 3
    for name in ("local", "rank", "role", "join", "discover"):
        assert find_launch({name: "1"}) is None


def test_a_worker_drops_what_is_the_heads():
    options = {"model": "absent.gguf", "peers": "a:1,b:1", "comm_datatype": "f16", "listen": "9"}
    head, worker = (read_launch(OPEN_MPI | {"OMPI_COMM_WORLD_RANK": rank}) for rank in "01")
    assert launched_options(head, options) == options | {"rank": 0}
    assert launched_options(worker, options) == {"peers": "a:1,b:1", "rank": 1, "once": True}
    assert launched_options(worker, options | {"model": "org/name"})["model"] == "org/name"
    with pytest.raises(InputError, match="--peers has 1 ranks, but mpirun has 2"):
        launched_options(worker, {"peers": "a:1"})


def meet(place, rank, job="ours", timeout=PATIENCE):
    launch = Launch("srun", rank, 3, 3, job, None, place)
    return launched_options(launch, {"model": "m", "connect_timeout": timeout})["peers"]


def test_ranks_meet_in_any_order_and_turn_away_another_job():
    (place,) = free_peers(1)
    with ThreadPoolExecutor(3) as pool:
        early, head = pool.submit(meet, place, 2), pool.submit(meet, place, 0)
        with pytest.raises(RingError, match="two jobs meet at one port"):
            meet(place, 1, job="theirs")
        assert meet(place, 1) == head.result() == early.result()
    assert len(set(head.result())) == 3


def test_ranks_that_never_come_are_named(caplog):
    caplog.set_level(logging.WARNING)
    (place,) = free_peers(1)
    with pytest.raises(RingError, match="rank 1, 2 of srun's 3 did not call"):
        meet(place, 0, timeout=0.1)
    with pytest.raises(RingError, match=r"rank 0 \(at .* cannot be reached"):
        meet(place, 1, timeout=0.1)
    assert not caplog.text  # on loopback there is nothing to warn of


@pytest.fixture
def host():
    """Launchers listen on every address, so they too get a network of their own."""
    with networks() as net:
        yield net.host("10.77.0.1")


def run_job(launcher, tiny, alone):
    flags = ["-m", tiny, *map(str, GREEDY), "-n", "8", "--json"]
    done = subprocess.run(
        [*launcher, sys.executable, "-m", "cli.run", *flags],
        cwd=ROOT,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=2 * PATIENCE,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    assert "ignoring" not in done.stderr
    result = json.loads(done.stdout)
    expected = alone.generate(GREEDY[1], temp=0, ignore_eos=True, max_tokens=8)
    assert (result["logprobs"], len(result["ranks"])) == (expected.logprobs, 2)


@pytest.mark.slow
def test_real_torchrun(host, tiny, alone):
    torchrun = [*host, sys.executable, "-m", "torch.distributed.run", "--no-python"]
    run_job([*torchrun, "--nproc-per-node", "2", "--master-addr", "127.0.0.1"], tiny, alone)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("ompi_info"), reason="Open MPI is not installed")
def test_real_mpirun(host, tiny, alone):
    run_job([*host, "mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2"], tiny, alone)


@pytest.mark.slow
def test_a_step_on_two_machines_whose_first_knows_itself_as_loopback(launch, tiny, alone):
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_NUM_TASKS": "3", "SLURM_STEP_NUM_NODES": "2"}
    with networks() as net:
        first, second = net.host("10.77.0.1"), net.host("10.77.0.2")
        places = [(first, "localhost"), (first, "localhost"), (second, "10.77.0.[1-2]")]
        with only_ciphertext(second):
            ranks = [
                launch(
                    *("-m", tiny, "-t", 1, *GREEDY, "-n", 8, "--json"),
                    prefix=prefix,
                    env=step | {"SLURM_PROCID": str(rank), "SLURM_STEP_NODELIST": names},
                )
                for rank, (prefix, names) in enumerate(places)
            ]
            ranks[0].ends(0)
        expected = alone.generate(GREEDY[1], temp=0, ignore_eos=True, max_tokens=8)
        assert ranks[0].json()["logprobs"] == expected.logprobs
        assert [worker.ends(0).out for worker in ranks[1:]] == ["", ""]
