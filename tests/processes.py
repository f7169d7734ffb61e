"""Real pipeline-run processes, for tests."""

import json
import os
import socket
import subprocess
import sys
import time

from tests.fork_server import ROOT, Forked

PATIENCE = 60  # seconds; only a hang comes near it
GREEDY = ("-p", "Why is the sky blue?", "--temp", 0, "--ignore-eos")


def reserve_port(host="127.0.0.1"):
    """A port that a listener can bind, and that the system gives to no other socket for a minute.

    A connection that its server closes first leaves the port in TIME_WAIT, which does just that.
    """
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family) as server:
        port = server.getsockname()[1]
        with socket.create_connection((host, port)):
            server.accept()[0].close()
    return port


def free_peers(count, host="127.0.0.1"):
    return [f"{host}:{reserve_port(host.strip('[]'))}" for _ in range(count)]


def eventually(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"never happened: {what()}"
        time.sleep(0.02)


class Process(Forked):
    def __init__(self, command, logs, env, stdin, fresh=False):
        self._logs = logs.with_suffix(".out"), logs.with_suffix(".err")
        with self._logs[0].open("wb") as out, self._logs[1].open("wb") as err:
            streams = {"stdin": stdin, "stdout": out, "stderr": err}
            super().__init__(command, fresh=fresh, cwd=ROOT, env=env, **streams)

    @property
    def out(self):
        return self._logs[0].read_bytes().decode(errors="replace")

    @property
    def err(self):
        return self._logs[1].read_text(errors="replace")

    def await_log(self, text):
        eventually(lambda: text in self.err, lambda: f"{text!r} in {self.err!r}")
        return self

    def await_output(self):
        eventually(lambda: self.out, lambda: f"output; the log has {self.err!r}")
        return self

    def ends(self, status, *texts):
        assert self.wait(PATIENCE) == status, self.err
        assert "Traceback" not in self.err
        for text in texts:
            assert text in self.err, self.err
        return self

    def json(self):
        return json.loads(self.ends(0).out)


class Launcher:
    def __init__(self, folder):
        self._folder = folder
        self._started = []

    def __call__(self, *flags, env=(), prefix=(), setup="", stdin=subprocess.DEVNULL, fresh=False):
        """Start pipeline-run. `prefix` wraps the command.

        `setup` is Python that runs first, and fails if it assigns to a missing attribute.
        A `fresh` process is a new interpreter and not a fork, for tests of imports or of memory.
        """
        code = f"import tests.patches; tests.patches.run_setup({setup!r})\n"
        code += "from cli.run import main; main()"
        command = [*prefix, sys.executable, "-c", code, *map(str, flags)]
        logs = self._folder / f"process{len(self._started)}"
        self._started.append(Process(command, logs, os.environ | dict(env), stdin, fresh))
        return self._started[-1]

    def rank(self, model, rank, peers, *flags, **settings):
        place = ("--rank", rank, "--peers", ",".join(peers), "--name", f"rank {rank}")
        return self("-m", model, "-t", 1, *place, *flags, **settings)

    def end_all(self):
        for process in self._started:
            process.kill()
            process.communicate()
