"""--local: the workers of a ring as processes on this machine, over TCP loopback.

Each worker exits when its standard input closes. The system closes it however the head ends, so
not even SIGKILL leaves an orphan.
"""

import contextlib
import json
import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

from ..address import Address, parse_address
from ..errors import PipelineError
from ..kernels.choose import threads_per_rank
from ..params import CommParams, ContextParams
from ..system.processes import SHIELDED, await_end_of_input
from . import local_codecs

_ONLY_THE_HEADS: dict[str, Any] = {"role": None, "listen": None, "allow_from": (), "once": False}


class LocalWorkers:
    """`front` may put a proxy before a rank's port, and returns the address to advertise."""

    def __init__(
        self, params: ContextParams, front: Callable[[Address], Address] | None = None
    ) -> None:
        with contextlib.ExitStack() as stack:  # held together, so that no port is chosen twice
            held = [socket.create_server(("127.0.0.1", 0)) for _ in range(params.ranks + 1)]
            ports = [Address(*stack.enter_context(one).getsockname()) for one in held]
            taken = parse_address(params.listen).port if params.listen else None  # but not bound
            ports = [one for one in ports if one.port != taken][: params.ranks]
            peers = tuple(str(front(port) if front else port) for port in ports)
        threads = threads_per_rank(params)
        self._ranks = [
            replace(
                params,
                local=None,
                peers=peers,
                rank=rank,
                bind=str(port),
                threads=threads,
                **(_ONLY_THE_HEADS if rank else {}),
            )
            for rank, port in enumerate(ports)
        ]
        self.head_params = self._ranks[0]
        self._processes: list[subprocess.Popen[bytes]] = []

    def __enter__(self) -> Self:
        verbose = logging.getLogger("pipeline").isEnabledFor(logging.DEBUG)
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        codecs = local_codecs.export()
        try:
            for params in self._ranks[1:]:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__, "--rank", str(params.rank)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    env=environment,
                    **SHIELDED,  # Ctrl-C goes to the head, which ends the rest
                )
                self._processes.append(process)
            # Once all have started, since a write may wait for its reader.
            for params, process in zip(self._ranks[1:], self._processes, strict=True):
                options = replace(params, comm=CommParams()).as_options()  # they take the head's
                if process.stdin:
                    with contextlib.suppress(BrokenPipeError):  # `exits` reports it
                        process.stdin.write(json.dumps([options, codecs, verbose]).encode() + b"\n")
                        process.stdin.flush()
        except BaseException:
            self.__exit__()
            raise
        return self

    def exits(self) -> dict[str, int]:
        """By its address, the status of each worker that has ended."""
        workers = zip(self.head_params.peers[1:], self._processes, strict=False)
        return {address: one.returncode for address, one in workers if one.poll() is not None}

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.kill()  # a worker stores nothing, and this also ends one that is frozen
        for process in self._processes:
            process.communicate()
        self._processes = []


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
        logging.getLogger("pipeline.cluster.worker").setLevel(logging.ERROR)

    from .worker import Worker

    try:
        local_codecs.install(codecs)
        Worker(ContextParams.of(**options), given=()).run()
    except PipelineError as error:
        sys.exit(f"rank {options['rank']}: {error}")


if __name__ == "__main__":
    _serve()
