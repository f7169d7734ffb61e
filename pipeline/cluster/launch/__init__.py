"""Ranks that torchrun, mpirun or srun started, all with one command line."""

import hashlib
import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from pipeline.address import Address, listed, parse_address, parse_host
from pipeline.errors import InputError
from pipeline.options import integer
from pipeline.params import CommParams, ContextParams
from pipeline.params.ring import MAX_RANKS

log = logging.getLogger(__name__)

MEET_VARIABLE = "PIPELINE_MEET"
_PORTS = range(20000, 29000)  # below those that the system hands out, and torchrun's own

Environment = Mapping[str, str]
# Each of these says what this process is, so the environment has no say.
_OWN_PLACE = ("local", "rank", "role", "join", "discover", "rpc_engine")
# A worker takes the head's datatype, and is sent its files.
_HEAD_ONLY = ("listen", "trace", "dump_tokens", "comm_calibration", *CommParams.options())


@dataclass(frozen=True)
class Launch:
    """This process's place in a launcher's job, as its environment gives it."""

    launcher: str
    rank: int
    size: int
    neighbours: int  # ranks on this machine, with this one
    job: str  # the same on every rank, and different for jobs that run at once
    head: str | None  # rank 0's host, where the launcher tells
    asked: str | None = None  # the user's word on where to meet

    @property
    def is_one_machine(self) -> bool:
        return self.neighbours == self.size

    @property
    def meeting_place(self) -> Address:
        number = int.from_bytes(hashlib.sha256(self.job.encode()).digest()[:4])
        port = _PORTS[number % len(_PORTS)]
        if self.asked:
            try:
                return parse_address(self.asked, default_port=port)
            except InputError as error:
                raise InputError(f"{MEET_VARIABLE}: {error}") from None
        if self.is_one_machine:
            return Address("127.0.0.1", port)
        if not self.head:
            raise InputError(
                f"{self.launcher} does not say which machine has rank 0. Set {MEET_VARIABLE} to "
                f"its name on every rank, as by `mpirun -x {MEET_VARIABLE}=HOST`, or give --peers."
            )
        return Address(parse_host(self.head.strip("[]")), port)


def read_launch(env: Environment) -> Launch | None:
    """None for a process that is alone. The innermost launcher counts: srun may start mpirun."""
    launch = _by_hand(env) or _torchrun(env) or _mpirun(env) or _srun(env)
    if not launch or launch.size == 1:
        return None
    if launch.rank >= launch.size:
        raise InputError(f"{launch.launcher} gives rank {launch.rank} of only {launch.size}")
    return replace(launch, asked=env.get(MEET_VARIABLE))


def _by_hand(env: Environment) -> Launch | None:
    if "PIPELINE_RANK" not in env:
        return None
    return Launch("the environment", *_place(env, "PIPELINE_RANK", "PIPELINE_RANKS"), 1, "", None)


def _torchrun(env: Environment) -> Launch | None:
    if "TORCHELASTIC_RUN_ID" not in env:  # RANK and WORLD_SIZE alone may be anyone's
        return None
    job = _job(env, "TORCHELASTIC_RUN_ID", "MASTER_PORT")
    here = _number(env, "LOCAL_WORLD_SIZE", 1)
    return Launch("torchrun", *_place(env, "RANK", "WORLD_SIZE"), here, job, env.get("MASTER_ADDR"))


def _mpirun(env: Environment) -> Launch | None:
    if "OMPI_COMM_WORLD_SIZE" in env:
        names = "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"
    elif "MPI_LOCALNRANKS" in env:  # MPICH and Intel MPI; srun may set PMI_RANK too
        names = "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"
    else:
        return None
    job = _job(env, "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "SLURM_JOB_ID")
    place = _place(env, *names[:2])
    return Launch("mpirun", *place, _number(env, names[2], 1), job, env.get("MASTER_ADDR"))


def _srun(env: Environment) -> Launch | None:
    # A batch script has SLURM_PROCID and SLURM_NTASKS as well, but is no step. A shell that
    # `srun --pty` started is one, and what is typed there runs once.
    if "SLURM_STEP_NUM_TASKS" not in env or "SLURM_PTY_PORT" in env:
        return None
    rank, size = _place(env, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    here = size if env.get("SLURM_STEP_NUM_NODES") == "1" else _tasks_here(env)
    head = _first_host(env.get("SLURM_STEP_NODELIST", ""))
    return Launch("srun", rank, size, here, _job(env, "SLURM_JOB_ID", "SLURM_STEP_ID"), head)


def _first_host(hosts: str) -> str:
    """Of a list such as `node[07-09,12],gpu3`."""
    return re.sub(r"\[([0-9]+)[^\]]*\]", r"\1", hosts).partition(",")[0]


def _tasks_here(env: Environment) -> int:
    """From counts such as `2(x3),1`: two on each of three machines, then one."""
    node = _number(env, "SLURM_NODEID", 0) if "SLURM_NODEID" in env else 0
    counts = env.get("SLURM_STEP_TASKS_PER_NODE", "")
    for tasks, repeats in re.findall(r"([0-9]+)(?:\(x([0-9]+)\))?", counts):
        if (node := node - int(repeats or 1)) < 0:
            return int(tasks)
    return 1


def _job(env: Environment, *names: str) -> str:
    return " ".join(env.get(name, "") for name in names)


def _place(env: Environment, rank: str, size: str) -> tuple[int, int]:
    return _number(env, rank, 0), _number(env, size, 1)


def _number(env: Environment, name: str, least: int) -> int:
    if name not in env:
        raise InputError(f"the environment is a launcher's, but lacks {name}")
    try:
        return int(integer(least, MAX_RANKS)(env[name]))
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def find_launch(options: Mapping[str, Any]) -> Launch | None:
    """This process's place in a launcher's job, unless the user's options give it another."""
    return None if any(name in options for name in _OWN_PLACE) else read_launch(os.environ)


def launched_options(launch: Launch, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options of this rank. Without --peers, it blocks until all ranks have met."""
    own: dict[str, Any] = {**options, "rank": launch.rank}
    if launch.rank:
        own = {name: value for name, value in own.items() if name not in _HEAD_ONLY}
        own["once"] = True  # the launcher waits for every process
        if not launch.is_one_machine and _is_absent_file(own.get("model", "")):
            log.info("%s is not on this machine, so the head sends the layers", own.pop("model"))
    if launch.neighbours > 1 and "threads" not in own:
        own["threads"] = _share_of_cores(launch.neighbours)
    log.info(
        "rank %d of %d, as %s started it (--role standalone would run alone)",
        *(launch.rank, launch.size, launch.launcher),
    )
    if "peers" in own:
        if (count := len(listed(own["peers"]))) != launch.size:
            raise InputError(f"--peers has {count} ranks, but {launch.launcher} has {launch.size}")
        return own
    from .rendezvous import meet

    # With stand-ins for the addresses, so that a bad option is refused before any wait.
    stand_ins = [f"127.0.0.1:{1 + rank}" for rank in range(launch.size)]
    return own | {"peers": meet(launch, ContextParams.of(**own, peers=stand_ins))}


def _is_absent_file(model: str) -> bool:
    is_path = model.startswith(("/", ".", "~")) or model.endswith((".gguf", ".safetensors"))
    is_path |= model.count("/") != 1  # a hub id has one
    return bool(model) and is_path and not os.path.exists(os.path.expanduser(model))


def _share_of_cores(ranks: int) -> int:
    from pipeline.system.topology import allowed_processors, usable_cores

    # A launcher that binds each rank to cores of its own has shared them out already.
    everything = os.cpu_count() or 1
    mine = len(allowed_processors())
    return usable_cores() if mine * ranks <= everything else max(usable_cores() // ranks, 1)
