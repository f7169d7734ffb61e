"""Ranks that torchrun, mpirun or srun started, all with one command line."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from pipeline.address import listed
from pipeline.errors import InputError
from pipeline.params import CommParams, ContextParams

from .environment import Launch, read_launch

log = logging.getLogger(__name__)

# Each of these says what this process is, so the environment has no say.
_OWN_PLACE = ("local", "rank", "role", "join", "discover", "rpc_engine")
_HEAD_ONLY = ("listen", "trace", *CommParams.options())  # a worker takes the head's datatype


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
    from pipeline.system.processes import allowed_processors, usable_cores

    # A launcher that binds each rank to cores of its own has shared them out already.
    everything = os.cpu_count() or 1
    mine = len(allowed_processors())
    return usable_cores() if mine * ranks <= everything else max(usable_cores() // ranks, 1)
