"""Slow links on loopback: the proxies that impose `--link`."""

import contextlib
import subprocess
import sys
import weakref
from pathlib import Path

from pipeline.address import Address
from pipeline.errors import PipelineError
from pipeline.params.study import LinkShape
from pipeline.system.processes import SHIELDED


class Shapers(contextlib.AbstractContextManager["Shapers"]):
    """Shaping proxies, each a process of its own so that it shares no GIL with what is timed."""

    def __init__(self, shape: LinkShape) -> None:
        self._shape = shape
        self._relays: list[subprocess.Popen[str]] = []
        self._stop = weakref.finalize(self, _stop, self._relays)  # also if a start fails half way

    def __exit__(self, *_: object) -> None:
        self._stop()

    def front(self, listening: Address) -> Address:
        """Start a proxy for a port, and return the address to use in its place."""
        script = Path(__file__).with_name("relay.py")
        arguments = listening.host, listening.port, self._shape.bits_per_s / 8, self._shape.delay_s
        relay = subprocess.Popen(
            [sys.executable, "-I", str(script), *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            **SHIELDED,  # Ctrl-C is for the parent, which then stops things in order
        )
        self._relays.append(relay)
        return Address("127.0.0.1", int(_answer(relay)))

    def set_shaping(self, on: bool) -> None:
        """While it is off, data passes at full speed. It is on at first."""
        for relay in self._relays:
            with contextlib.suppress(BrokenPipeError):  # `_answer` reports it
                print("shape" if on else "pass", file=relay.stdin, flush=True)
            _answer(relay)


def _stop(relays: list[subprocess.Popen[str]]) -> None:
    for relay in relays:
        relay.kill()
        relay.communicate()


def _answer(relay: subprocess.Popen[str]) -> str:
    line = relay.stdout.readline() if relay.stdout else ""
    if not line:
        raise PipelineError(f"The proxy for --link ended with status {relay.wait()}.")
    return line
