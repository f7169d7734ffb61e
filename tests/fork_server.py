"""Starts Python processes cheaply, by forking a server that has already imported the package.

Importing takes most of a rank's start, and the tests start hundreds of ranks. A forked process
becomes a real child of the test's process, so signals, waits and psutil treat it as any other.
That needs Linux. Elsewhere, and for any command that a fork cannot stand in for, a new interpreter
starts as usual.
"""

import ctypes
import gc
import inspect
import json
import os
import pkgutil
import runpy
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).parent.parent

_PRELOADED_PACKAGES = ("pipeline.engine", "pipeline.cluster", "pipeline.model", "pipeline.server")
_PRELOADED_MODULES = (
    *("cli.run", "cli.head", "pipeline.kernels.native"),
    *("encodings.idna", "numpy.random", "uvicorn.protocols.http.auto"),
)
_READ_AT_START = ("LD_", "HF_", "PYTHONH", "PYTHONIO", "PYTHONUTF8", "LC_", "LANG")  # as prefixes
_PR_SET_CHILD_SUBREAPER = 36
_adoption = threading.Lock()


class ForkServer:
    """A handle on the server's process. Closing it kills the forks that are still running.

    `prefix` wraps the server's command, for example to give all of its forks one namespace.
    """

    def __init__(self, prefix=()):
        self.environment, self._is_ready = dict(os.environ), False
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            command = [*prefix, sys.executable, "-m", __name__]
            self._process = subprocess.Popen(
                command, cwd=ROOT, stdin=theirs, start_new_session=True
            )

    def fork(self, order, descriptors):
        """The id of a new child of this process, with `descriptors` as its standard streams."""
        with _adoption:
            if not self._is_ready:  # only now, so that a run which starts no rank imports nothing
                self._socket.send(b"import")
                assert self._socket.recv(16) == b"ready", "the fork server did not start"
                self._is_ready = True
            with _adopting_orphans():
                socket.send_fds(self._socket, [json.dumps(order).encode()], descriptors)
                return int(self._socket.recv(16))

    def close(self):
        self._socket.close()
        self._process.wait()


class Forked(subprocess.Popen):
    """A Popen that asks a fork server for `python -c CODE ...` and `python -P -m MODULE ...`."""

    shared_server = None  # which conftest.py sets

    def __init__(self, command, *, server=None, fresh=False, **settings):
        """A `server` that is named always forks the command, since it may be in a namespace."""
        environment, shared = settings.get("env") or os.environ, self.shared_server
        can_share = shared and not fresh and _can_fork(command, environment, shared.environment)
        self._server = server or (shared if can_share else None)
        super().__init__(command, **settings)

    def _execute_child(self, *args):
        start = super()._execute_child
        if not self._server:
            return start(*args)
        given = inspect.signature(start).bind(*args).arguments
        words = list(map(os.fspath, given["args"][1:]))
        environment = dict(given["env"] or os.environ)
        order = words, environment, str(given["cwd"] or os.getcwd()), given["start_new_session"]
        streams = enumerate([given["p2cread"], given["c2pwrite"], given["errwrite"]])
        self.pid = self._server.fork(order, [own if one == -1 else one for own, one in streams])
        self._child_created = True
        ends = "p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite"
        return self._close_pipe_fds(*(given[end] for end in ends))


def _can_fork(command, environment, servers_environment):
    """The environments must agree on what the interpreter and libraries read as they load."""
    program, *words = command
    changed = {name for name, _ in environment.items() ^ servers_environment.items()}
    is_python = program == sys.executable and (words[0] == "-c" or words[:2] == ["-P", "-m"])
    return is_python and not any(name.startswith(_READ_AT_START) for name in changed)


@contextmanager
def _adopting_orphans():
    prctl = ctypes.CDLL(None).prctl
    assert prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1)) == 0
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(0))


def _preload():
    for package in _PRELOADED_PACKAGES:
        for module in pkgutil.walk_packages(import_module(package).__path__, f"{package}."):
            import_module(module.name)
    for name in _PRELOADED_MODULES:
        import_module(name)
    assert "torch" not in sys.modules, "a native rank must not import torch"
    gc.freeze()  # or each child's collector would copy every page


def _serve(client):
    """Returns only in a fork, with its order and its standard streams."""
    if client.recv(16):
        _preload()
        client.send(b"ready")
    while (request := socket.recv_fds(client, 1 << 20, 3))[0]:
        order, descriptors = json.loads(request[0]), request[1]
        reader, writer = os.pipe()
        if not (parent := os.fork()):
            if child := os.fork():  # which is orphaned at once, so the client adopts it
                os.write(writer, b"%d" % child)
                os._exit(0)
            os.close(reader)
            os.close(writer)
            return order, descriptors
        os.waitpid(parent, 0)
        for descriptor in (writer, *descriptors):
            os.close(descriptor)
        with open(reader, "rb", buffering=0) as pipe:
            client.send(pipe.read(16))
    return os.killpg(0, signal.SIGKILL)  # the group is this server and its forks


def _run(order, descriptors):
    """Do what a new interpreter would do with the order's command line."""
    words, environment, folder, new_session = order
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, number)
        os.close(descriptor)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
    sys.stderr = open(2, "w", 1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    if new_session:
        os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    sys.modules.pop("sitecustomize", None)
    with suppress(ModuleNotFoundError):
        import_module("sitecustomize")
    if words[0] == "-c":
        sys.argv = ["-c", *words[2:]]
        exec(words[1], {"__name__": "__main__"})
    else:
        sys.argv = words[2:]
        sys.modules.pop(words[2], None)
        runpy.run_module(words[2], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    with socket.socket(fileno=os.dup(0)) as connection:
        assignment = _serve(connection)
    _run(*assignment)
