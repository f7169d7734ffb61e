"""What runs on this machine: each pipeline-run keeps its status in a file, for pipeline-ctl.

running/PID.json    {"version": 1, "started": ..., "status": a ProcessStatus}

A head with one rank has no port to ask. The file holds no prompt, and only its user can read it.
"""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from pipeline.cluster.protocol import ProcessStatus
from pipeline.system.cache import cache_folder, key_for
from pipeline.system.files import replacing
from pipeline.system.memory import host_id

VERSION = 1
_EVERY_S = 0.5


class _Record(msgspec.Struct):
    version: int
    started: float  # tells the process from a later one with its id
    status: ProcessStatus


def _folder() -> Path:
    return cache_folder("running") / key_for(host_id())  # hosts may share a home folder


def publish(status: Callable[[], ProcessStatus]) -> None:
    """Keep this process's file up to date, from a thread of its own, until the process ends."""

    def run() -> None:
        last, started = None, psutil.Process().create_time()
        while True:
            time.sleep(_EVERY_S)
            if (now := status()) != last:
                with suppress(OSError):  # a cache that cannot be written has been warned of
                    if not last:
                        running()  # which removes the files of processes that have ended
                    _folder().mkdir(parents=True, exist_ok=True)
                    with replacing(_folder() / f"{os.getpid()}.json", 0o600) as file:
                        file.write(msgspec.json.encode(_Record(VERSION, started, now)))
                last = now

    threading.Thread(target=run, name="status", daemon=True).start()


def running() -> dict[int, ProcessStatus]:
    """By process id."""
    found = {}
    for path in sorted(_folder().glob("[0-9]*.json")):
        with suppress(OSError, ValueError, msgspec.DecodeError):
            record, pid = msgspec.json.decode(path.read_bytes(), type=_Record), int(path.stem)
            if _is_alive(pid, record.started):
                found[pid] = record.status
            else:
                path.unlink()
    return found


def _is_alive(pid: int, started: float) -> bool:
    try:
        process = psutil.Process(pid)
        return abs(process.create_time() - started) < 2 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
