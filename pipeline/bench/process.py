"""A bench's other processes, which have their own peak memory and cannot outlive it."""

import contextlib
import multiprocessing
import os
import queue
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil

from pipeline.errors import PipelineError
from pipeline.system import supervisor
from pipeline.system.processes import SHIELDED

Result = TypeVar("Result")

_EXIT_S = 3  # a killed process that is stuck in a driver is not awaited for longer
_SHOWN_LINES = 12


class DeadlinePassed(PipelineError):
    """A call was not finished by its deadline."""


class Subprocess(contextlib.AbstractContextManager["Subprocess"]):
    """A Python process that runs the functions it is given, and is idle between them.

    It starts on the first call, and dies with its parent. A call that fails ends it, and the next
    call starts another.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._running: tuple[BaseProcess, Any] | None = None  # a pipe's class differs by system

    def __exit__(self, *_: object) -> None:
        self._kill()

    def call(
        self, function: Callable[..., Result], *arguments: object, deadline: float | None = None
    ) -> Result:
        """`function(*arguments)`, all picklable. The deadline is a `time.monotonic()`."""
        if deadline is not None and deadline <= time.monotonic():
            raise DeadlinePassed("the time had run out")
        process, pipe = self._running or self._start()
        try:
            pipe.send((function, arguments))
            if pipe.poll(None if deadline is None else max(deadline - time.monotonic(), 0)):
                answer: Result | PipelineError = pipe.recv()
            else:
                answer = DeadlinePassed("the time ran out while it ran")
        except (EOFError, OSError):
            process.join(_EXIT_S)
            answer = PipelineError(f"{self._name} ended with status {process.exitcode}.")
        if isinstance(answer, PipelineError):
            self._kill()
            raise answer
        return answer

    def _start(self) -> tuple[BaseProcess, Any]:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs,), daemon=True)
        with theirs:
            process.start()
        self._running = process, ours
        return self._running

    def _kill(self) -> None:
        if self._running:
            (process, pipe), self._running = self._running, None
            process.kill()
            process.join(_EXIT_S)
            pipe.close()


def call_in_new_process(name: str, function: Callable[..., Result], *arguments: object) -> Result:
    with Subprocess(name) as process:
        return process.call(function, *arguments)


def _serve(parent: "Connection[Any, Any]") -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            function, arguments = parent.recv()
            try:
                parent.send(function(*arguments))
            except PipelineError as error:
                parent.send(error)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


class Usage(NamedTuple):
    """How a program ended, and what it used."""

    status: int  # negative for a signal
    peak_rss_bytes: int
    cpu_s: float


class Child(contextlib.AbstractContextManager["Child"]):
    """Another program, which is killed on leaving the `with` block or if this process dies."""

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
