"""Real pipeline-run processes, for tests."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
PATIENCE = 60  # seconds; only a hang comes near it
GREEDY = ("-p", "Why is the sky blue?", "--temp", 0, "--ignore-eos")


def free_peers(count, host="127.0.0.1"):
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    held = [socket.create_server((host.strip("[]"), 0), family=family) for _ in range(count)]
    peers = [f"{host}:{one.getsockname()[1]}" for one in held]
    for one in held:
        one.close()
    return peers


def eventually(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"never happened: {what()}"
        time.sleep(0.02)


class Process(subprocess.Popen):
    def __init__(self, command, logs, env, stdin):
        self._logs = logs.with_suffix(".out"), logs.with_suffix(".err")
        with self._logs[0].open("wb") as out, self._logs[1].open("wb") as err:
            super().__init__(command, cwd=ROOT, env=env, stdin=stdin, stdout=out, stderr=err)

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

    def __call__(self, *flags, env=(), prefix=(), setup="", stdin=subprocess.DEVNULL):
        """Start pipeline-run. `setup` is Python that runs first, and `prefix` wraps the command."""
        code = f"{setup}\nfrom cli.run import main\nmain()"
        command = [*prefix, sys.executable, "-c", code, *map(str, flags)]
        logs = self._folder / f"process{len(self._started)}"
        self._started.append(Process(command, logs, os.environ | dict(env), stdin))
        return self._started[-1]

    def rank(self, model, rank, peers, *flags, **settings):
        place = ("--rank", rank, "--peers", ",".join(peers))
        return self("-m", model, "-t", 1, *place, *flags, **settings)

    def end_all(self):
        for process in self._started:
            process.kill()
            process.communicate()
