"""Runs a part of the bench in another process, so that the head's peak memory stays its own."""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from pipeline.errors import PipelineError

Question = TypeVar("Question")
Answer = TypeVar("Answer")
Service = contextlib.AbstractContextManager[Callable[[Question], Answer]]


@contextlib.contextmanager
def sidecar(
    name: str, open_service: Callable[[], Service[Question, Answer]]
) -> Iterator[Callable[[Question], Answer]]:
    """Like `with open_service() as ask`, but elsewhere. It is idle except while it is asked."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, open_service), daemon=True)

    def receive() -> Any:
        try:
            answer = ours.recv()
        except (EOFError, OSError):
            process.join()
            raise PipelineError(f"{name} ended with status {process.exitcode}.") from None
        if isinstance(answer, PipelineError):
            raise answer
        return answer

    def ask(question: Question) -> Answer:
        with contextlib.suppress(OSError):  # `receive` reports it
            ours.send(question)
        answer: Answer = receive()
        return answer

    process.start()
    try:
        theirs.close()
        receive()
        yield ask
    finally:
        process.kill()
        process.join()
        ours.close()


def _serve(parent: "Connection[Any, Any]", open_service: Callable[[], Service[Any, Any]]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with contextlib.suppress(EOFError, BrokenPipeError):
        try:
            with open_service() as answer:
                parent.send(None)
                while True:
                    parent.send(answer(parent.recv()))
        except PipelineError as error:
            parent.send(error)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
