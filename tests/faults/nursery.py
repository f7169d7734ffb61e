"""Starts ranks by forking a process that has imported everything, so that a restart is quick.

Children are reaped only when the nursery ends, so a process id is never another process's.
"""

import json
import os
import signal
import subprocess
import sys
import threading
from importlib import import_module

from tests.processes import ROOT


class Nursery:
    def __init__(self, cache_dir):
        env = os.environ | {"PIPELINE_CACHE_DIR": str(cache_dir), "OPENBLAS_NUM_THREADS": "1"}
        self._lock = threading.Lock()
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            cwd=ROOT,
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # Ctrl-C must not end it before it has ended its children
        )

    def start(self, module, words, out, err):
        """Run `module`'s main with these arguments and output files, and return its id."""
        with self._lock:
            order = json.dumps([module, list(map(str, words)), str(out), str(err)])
            print(order, file=self._process.stdin, flush=True)
            return int(self._process.stdout.readline())

    def close(self):
        self._process.communicate()


def _become(module, words, out, err):
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for number, path in (1, out), (2, err):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    sys.argv = [module, *words]
    try:
        import_module(module).main()
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)


def main():
    for module in "cli.run", "pipeline.cluster.worker", "tests.faults.client":
        import_module(module)
    children = []
    try:
        for line in sys.stdin:
            if not (child := os.fork()):
                _become(*json.loads(line))
            children.append(child)
            print(child, flush=True)
    finally:
        for child in children:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


if __name__ == "__main__":
    main()
