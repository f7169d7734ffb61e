"""Runs another project's program: its output, its use of the machine, and a sure end."""

import contextlib
import os
import queue
import shlex
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from pipeline.errors import PipelineError
from pipeline.system import supervisor
from pipeline.system.processes import SHIELDED

_SHOWN_LINES = 12


class Usage(NamedTuple):
    """How a program ended, and what it used."""

    status: int  # negative for a signal
    peak_rss_bytes: int
    cpu_s: float


class Child(contextlib.AbstractContextManager["Child"]):
    """A running program, which is killed on leaving the `with` block or if this process dies."""

    def __init__(self, command: Sequence[str], variables: Mapping[str, str] | None = None) -> None:
        variables = variables or {}
        self.command = shlex.join([*map("=".join, variables.items()), *command])
        self.lines: list[str] = []  # standard output and error together
        self._name = Path(command[0]).name
        self._usage: Usage | None = None
        self._fresh: queue.SimpleQueue[str | None] = queue.SimpleQueue()  # None ends it
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", supervisor.__file__, *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            env={**os.environ, **variables},
            **SHIELDED,
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __exit__(self, *_: object) -> None:
        self._end()

    def finish(self, timeout_s: float, on_line: Callable[[str], None]) -> Usage:
        """Wait for the program to succeed, passing on each line as it comes."""
        deadline = time.monotonic() + timeout_s
        fresh = iter(lambda: self._fresh.get(timeout=max(deadline - time.monotonic(), 0)), None)
        try:
            for line in fresh:
                on_line(line)
        except queue.Empty:
            raise self.failure(f"did not finish in {timeout_s:g} s (--against-timeout)") from None
        usage = self.stop()
        if usage.status:
            how = "status" if usage.status > 0 else "signal"
            raise self.failure(f"ended with {how} {abs(usage.status)}")
        return usage

    def await_port(self, port: int, timeout_s: float) -> psutil.Process:
        """Wait until this very program listens there. Connecting could reach some other one."""
        deadline = time.monotonic() + timeout_s
        while not (listener := self._listener(port)):
            if self.has_ended() or time.monotonic() > deadline:
                raise self.failure(f"did not start listening on port {port}")
            time.sleep(0.02)
        return listener

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def stop(self) -> Usage:
        self._end()
        if self._usage is None:
            raise self.failure("did not run")
        return self._usage

    def failure(self, what: str) -> PipelineError:
        """Stop the program, and describe what went wrong with it."""
        self._end()
        last = "".join(f"\n  {line[:300]}" for line in self.lines[-_SHOWN_LINES:]) or " none"
        return PipelineError(f"{self._name} {what}.\nCommand: {self.command}\nLast output:{last}")

    def _end(self) -> None:
        if self._process.stdin:
            self._process.stdin.close()
        self._process.wait()
        self._reader.join(1)

    def _listener(self, port: int) -> psutil.Process | None:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in psutil.Process(self._process.pid).children(recursive=True):
                for one in process.net_connections("tcp"):
                    if one.status == psutil.CONN_LISTEN and one.laddr[1:] == (port,):
                        return process
        return None

    def _read(self) -> None:
        assert self._process.stdout
        with self._process.stdout as output:
            for line in map(str.rstrip, output):
                if line.startswith(supervisor.USAGE_MARK):
                    _, status, peak, cpu_s = line.split()
                    self._usage = Usage(int(status), int(peak), float(cpu_s))
                    break
                if line:
                    self.lines.append(line)
                    self._fresh.put(line)
        self._fresh.put(None)
