"""--local: the workers of a ring as processes on this machine, over TCP loopback.

Each worker exits when its standard input closes. The system closes it however the head ends, so
not even SIGKILL leaves an orphan. A worker that ends before its head is started again.
"""

import contextlib
import json
import logging
import os
import socket
import subprocess
import sys
import threading
import time
from dataclasses import replace
from typing import Any, Self

from pipeline.address import Address, parse_address
from pipeline.comm.codecs.datatypes import export_codecs, install_codecs
from pipeline.errors import PipelineError
from pipeline.kernels.choose import threads_per_rank
from pipeline.params import CommParams, ContextParams
from pipeline.system.processes import SHIELDED, await_end_of_input

from .shapers import Shapers

log = logging.getLogger(__name__)

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 2.0, 300.0
_ONLY_THE_HEADS: dict[str, Any] = {"role": None, "listen": None, "allow_from": (), "once": False}


class LocalWorkers:
    """The worker processes of a --local ring, and with --link a proxy before each rank's port."""

    def __init__(self, params: ContextParams) -> None:
        self._shapers = Shapers(shape) if (shape := params.link_shape) else None
        front = self._shapers.front if self._shapers else None
        with contextlib.ExitStack() as stack:  # held together, so that no port is chosen twice
            held = [socket.create_server(("127.0.0.1", 0)) for _ in range(2 * params.ranks + 1)]
            ports = [Address(*stack.enter_context(one).getsockname()) for one in held]
            taken = parse_address(params.listen).port if params.listen else None  # but not bound
            free = [one for one in ports if one.port != taken]
            ports, spare = free[: params.ranks], free[params.ranks + 1 : 2 * params.ranks]
            may_group = params.group_size > 1 or (params.optimize and params.tensor_parallel != 1)
            second = [
                None,
                *(
                    f"{front(one).port}:{one.port}" if front and may_group else None
                    for one in spare
                ),
            ]
            peers = tuple(str(front(port) if front else port) for port in ports)
        threads, binds = threads_per_rank(params), [str(port) for port in ports]
        head = replace(params, local=None, link=None, peers=peers, bind=binds[0], threads=threads)
        self.head_params = head
        self._workers = [
            replace(
                head, rank=rank, bind=binds[rank], exchange_port=second[rank], **_ONLY_THE_HEADS
            )
            for rank in range(1, len(binds))
        ]
        self._children: list[WorkerProcess] = []

    def __enter__(self) -> Self:
        try:
            for params in self._workers:
                self._children.append(WorkerProcess(params))
                self._children[-1].start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def exits(self) -> dict[str, int]:
        """By its address, the status of each worker that has ended since the last call.

        Call it regularly: it also starts those again whose pause is over.
        """
        workers = zip(self.head_params.peers[1:], self._children, strict=False)
        return {address: status for address, one in workers if (status := one.tend()) is not None}

    def __exit__(self, *_: object) -> None:
        children, self._children = self._children, []
        for child in children:
            child.kill()  # a worker stores nothing, and this also ends one that is frozen
        for child in children:
            child.reap()
        if self._shapers:
            self._shapers.__exit__()


class WorkerProcess:
    """One worker's process. If it keeps ending, each new one starts after twice the pause."""

    def __init__(self, params: ContextParams) -> None:
        verbose = logging.getLogger("pipeline").isEnabledFor(logging.DEBUG)
        options = replace(params, comm=CommParams(), comm_calibration=()).as_options()  # the head's
        self._orders = json.dumps([options, export_codecs(), verbose]).encode() + b"\n"
        self._rank, self._folder = params.rank, os.getcwd()
        paths = os.pathsep.join(map(os.path.abspath, sys.path))
        self._environment = os.environ | {"PYTHONPATH": paths}
        self._process: subprocess.Popen[bytes] | None = None
        self._started_at = self._pause_s = self._due_at = 0.0

    def start(self) -> None:
        self._started_at = time.monotonic()
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, "--rank", str(self._rank)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            cwd=self._folder,
            env=self._environment,
            **SHIELDED,  # Ctrl-C goes to the head, which ends the rest
        )
        # On a thread, since a write may wait for its reader.
        threading.Thread(target=self._instruct, args=[process], name="local", daemon=True).start()

    def tend(self) -> int | None:
        """The process's status, the first time that it is found to have ended."""
        if self._process:
            if (status := self._process.poll()) is not None:
                self.reap()
                self._put_off()
            return status
        if time.monotonic() >= self._due_at:
            log.info("starting rank %d again", self._rank)
            try:
                self.start()
            except OSError as error:
                log.warning("rank %d cannot be started again yet: %s", self._rank, error)
                self._put_off()
        return None

    def kill(self) -> None:
        if self._process:
            self._process.kill()

    def reap(self) -> None:
        process, self._process = self._process, None
        if process:
            process.communicate()

    def _put_off(self) -> None:
        now = time.monotonic()
        if now - self._started_at > _LONGEST_PAUSE_S:
            self._pause_s = 0.0
        self._due_at = now + self._pause_s
        self._pause_s = min(2 * self._pause_s or _FIRST_PAUSE_S, _LONGEST_PAUSE_S)

    def _instruct(self, process: subprocess.Popen[bytes]) -> None:
        rest = memoryview(self._orders)
        with contextlib.suppress(OSError, ValueError):  # it has ended, which `tend` reports
            while rest and process.stdin:
                rest = rest[process.stdin.write(rest) :]


def _exit_with_the_head() -> None:
    await_end_of_input()
    os._exit(0)


def _serve() -> None:
    line = sys.stdin.buffer.readline()
    if not line:
        return
    options, codecs, verbose = json.loads(line)
    threading.Thread(target=_exit_with_the_head, daemon=True).start()
    logging.basicConfig(format=f"rank {options['rank']}: %(message)s")
    logging.getLogger("pipeline").setLevel(logging.DEBUG if verbose else logging.WARNING)
    if not verbose:  # the head reports how the run ended
        logging.getLogger("pipeline.cluster.worker.worker").setLevel(logging.ERROR)

    from pipeline.cluster.worker.worker import Worker

    try:
        install_codecs(codecs)
        Worker(ContextParams.of(**options), given=(), is_restarted=True).run()
    except PipelineError as error:
        sys.exit(f"rank {options['rank']}: {error}")


if __name__ == "__main__":
    _serve()
