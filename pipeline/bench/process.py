"""Runs a part of a bench in another process, which has its own peak memory and can be killed."""

import contextlib
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

from pipeline.errors import PipelineError

Result = TypeVar("Result")

_EXIT_S = 3  # a killed process that is stuck in a driver is not awaited for longer


class DeadlinePassed(PipelineError):
    """A call was not finished by its deadline."""


class Subprocess(contextlib.AbstractContextManager["Subprocess"]):
    """A Python process that runs the functions it is given, and is idle between them.

    It starts on the first call, and dies with its parent. A call that fails ends it, and the next
    call starts another.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._running: tuple[BaseProcess, Connection[Any, Any]] | None = None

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

    def _start(self) -> "tuple[BaseProcess, Connection[Any, Any]]":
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
