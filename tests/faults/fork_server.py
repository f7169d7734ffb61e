"""Starts ranks by forking a process that has imported everything, so that a start is cheap.

A child is reaped only when it is ended here, so until then its id is never another process's.
"""

import gc
import json
import os
import resource
import signal
import subprocess
import sys
import threading
from importlib import import_module

from pipeline.cluster.plan import Planner
from pipeline.comm.gate import Gate
from pipeline.placement import place_layers
from tests.faults import journal, tap
from tests.faults.scenario import LAYERS
from tests.processes import ROOT

_PRELOADED = (
    *("cli.run", "cli.serve", "tests.faults.client", "encodings.idna", "numpy.random"),
    *("pipeline.cluster.worker.worker", "pipeline.cluster.discovery", "pipeline.kernels.native"),
    *("pipeline.server.models", "pipeline.server.serving", "uvicorn.protocols.http.auto"),
)
_ISOLATE = (
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
)


class ForkServer:
    """If `isolated`, its children share a network namespace that has only loopback."""

    def __init__(self, cache_dir, isolated=False):
        env = os.environ | {"PIPELINE_CACHE_DIR": str(cache_dir), "OPENBLAS_NUM_THREADS": "1"}
        env.pop("PYTHONDONTWRITEBYTECODE", None)  # or each --local worker compiles all it imports
        env.pop("PIPELINE_CLUSTER_KEY", None)
        env.pop("PIPELINE_API_KEY", None)
        self._lock = threading.Lock()
        self._process = subprocess.Popen(
            [*_ISOLATE * isolated, sys.executable, "-m", __name__],
            cwd=ROOT,
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # Ctrl-C must not end it before it has ended its children
        )

    def start(self, module, words, out, err, **settings):
        """Run `module`'s main with these arguments and output files, and return its id."""
        return self._ask([module, list(map(str, words)), str(out), str(err), settings])

    def end(self, pid):
        self._ask(pid)

    def close(self):
        self._process.communicate()

    def _ask(self, order):
        with self._lock:
            print(json.dumps(order), file=self._process.stdin, flush=True)
            return int(self._process.stdout.readline())


def _prepare(tapped=None, is_head=False, encrypts=False, open_files=None, spreads=False):
    if tapped:
        tap.install(*tapped)
    if is_head:
        journal.record_log()
    if encrypts:  # as a port does that other machines can reach
        prepare = Gate.prepare
        Gate.prepare = lambda gate, address, forwarded: prepare(gate, address, True)
    if spreads:  # the planner would rightly leave out discovered workers, for so small a model
        Planner._fixed_layers = lambda planner, members: place_layers(LAYERS, len(members))
    if open_files:
        resource.setrlimit(resource.RLIMIT_NOFILE, (open_files, open_files))


def _become(module, words, out, err, settings):
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for number, path in (1, out), (2, err):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    sys.argv = [module, *words]
    try:
        _prepare(**settings)
        import_module(module).main()
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)


def _end(child):
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)


def main():
    for module in _PRELOADED:
        import_module(module)
    gc.freeze()  # or each child's collector would copy every page
    children = set()
    try:
        for order in map(json.loads, sys.stdin):
            if isinstance(order, int):
                children.remove(child := order)
                _end(child)
            elif child := os.fork():
                children.add(child)
            else:
                _become(*order)
            print(child, flush=True)
    finally:
        for child in children:
            _end(child)


if __name__ == "__main__":
    main()
