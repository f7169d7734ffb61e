"""Slow links on loopback: the value of `--link`, and the proxies that impose it."""

import contextlib
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pipeline.address import Address
from pipeline.errors import InputError, PipelineError
from pipeline.system.processes import SHIELDED

_NUMBER = r"([0-9]+(?:\.[0-9]+)?)"
_LINK = re.compile(rf"{_NUMBER}([kmg])bit(?:,{_NUMBER}(us|ms|s))?")
_BITS = {"k": 1e3, "m": 1e6, "g": 1e9}
_SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1.0}


@dataclass(frozen=True)
class LinkShape:
    """The rate and the delay of a link."""

    bits_per_s: float  # in each direction
    delay_s: float  # one way

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _LINK.fullmatch(text.lower().replace(" ", ""))
        if not match:
            raise InputError(f"{text!r} is not a rate and a delay such as 50mbit,5ms")
        rate = float(match[1]) * _BITS[match[2]]
        delay = float(match[3]) * _SECONDS[match[4]] if match[3] else 0.0
        if not 1e4 <= rate <= 1e10 or delay > 2:
            raise InputError(f"{text!r} is not a rate of 10kbit to 10gbit with a delay of up to 2s")
        return cls(rate, delay)

    def __str__(self) -> str:
        return f"{self.bits_per_s / 1e6:g}mbit,{self.delay_s * 1e3:g}ms"


def as_link(value: object) -> LinkShape:
    return value if isinstance(value, LinkShape) else LinkShape.parse(str(value))


class Shapers(contextlib.AbstractContextManager["Shapers"]):
    """Shaping proxies, each a process of its own so that it shares no GIL with what is timed."""

    def __init__(self, shape: LinkShape) -> None:
        self._shape = shape
        self._relays: list[subprocess.Popen[str]] = []

    def __exit__(self, *_: object) -> None:
        for relay in self._relays:
            relay.kill()
            relay.communicate()

    def front(self, listening: Address) -> Address:
        """Start a proxy for a port, and return the address to use in its place."""
        script = Path(__file__).parents[1] / "cluster" / "launch" / "relay.py"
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


def _answer(relay: subprocess.Popen[str]) -> str:
    line = relay.stdout.readline() if relay.stdout else ""
    if not line:
        raise PipelineError(f"The proxy for --link ended with status {relay.wait()}.")
    return line
