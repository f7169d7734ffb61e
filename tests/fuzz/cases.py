"""Targets, and what makes a case of one a finding."""

import random
import tracemalloc
from collections.abc import Callable
from typing import NamedTuple

from pipeline import RingError

MEMORY = 64 << 20  # no input here is over 2 MiB
TARGETS = {}


class Target(NamedTuple):
    name: str
    prepare: Callable  # (models, an empty folder) -> a function that makes and feeds one input
    errors: tuple[type[Exception], ...]  # with which it may refuse
    memory: int


def target(*errors, memory=MEMORY):
    def register(prepare):
        TARGETS[prepare.__name__] = Target(prepare.__name__, prepare, errors, memory)
        return prepare

    return register


def is_overflow(error):
    """Input of the right form may hold any numbers. This is how a rank refuses absurd ones."""
    return "produced a NaN or an infinity" in str(error)


def is_accepted(target, feed, case):
    """Runs a numbered case. Any exception is a finding."""
    tracemalloc.start()
    try:
        feed(random.Random(f"{target.name} {case}"))
        accepted = True
    except target.errors:
        accepted = False
    except RingError as error:
        if not is_overflow(error):
            raise
        accepted = False
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    if peak > target.memory:
        raise MemoryError(f"it allocated {peak >> 20} MiB")
    return accepted
