"""Starts the server that each part of the bench needs, and runs the part."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from pipeline.bench.output import Progress, Report
from pipeline.bench.params import ServeParams
from pipeline.engine.api.ring import Ring
from pipeline.errors import InputError
from pipeline.options import flag

from .client import started
from .soak import Soak, run_soak, run_solos
from .speeds import Overhead, Turns, measure_overhead, measure_turns

_PLAIN = {"prefix_cache": "off", "draft": "none"}  # what a solo run is
_SOAK_CACHE = "64MiB"  # which fills soon; until it has, memory is meant to grow
_ROOM = 200  # in the context, beyond a part's longest prompt or reply


@dataclass(frozen=True)
class ServeReport(Report):
    """The report of `pipeline-bench serve`. A part that was not asked for is empty."""

    overhead: list[Overhead]
    turns: Turns | None
    soak: Soak | None

    def failure(self) -> str:
        return "the soak failed" if self.soak and not self.soak.passed else ""

    def parts(self) -> Iterator[str]:
        for one in self.overhead:
            yield (
                f"{one.streams} at once: {median(one.http):.1f} tokens/s over HTTP and "
                f"{median(one.python):.1f} in Python: {one.ratio.shown(3)}"
            )
        if turns := self.turns:
            yield (
                f"First text: {median(turns.first_s):.3f} s for {median(turns.prompt_tokens):.0f} "
                f"tokens, then {median(turns.second_s):.3f} s for the next turn, which computed "
                f"{median(turns.computed_tokens):.0f}: {turns.ratio.shown(1)} sooner"
            )
        if self.soak:
            yield from self.soak.lines()


def measure_server(
    program: Sequence[str], options: Mapping[str, Any], params: ServeParams, progress: Progress
) -> ServeReport:
    """`program` starts pipeline-run, and `options` are the ring's, as the flags gave them."""

    def command(options: Mapping[str, Any], places: int) -> list[str]:
        given = {flag(name): value for name, value in options.items() if value is not False}
        flags = [name if value is True else f"{name}={value}" for name, value in given.items()]
        return [*program, *flags, f"--max-queue={places}"]

    overhead, turns, soak = [], None, None
    cached = {"prefix_cache": "on", **options}
    ring = Ring(cached["model"], **cached)  # which only `overhead` starts
    _check_context(ring.context, params)
    if {"overhead", "turns"} & set(params.parts):
        with started(command(cached, max(params.streams))) as server:
            if "overhead" in params.parts:
                with ring:
                    overhead = [
                        measure_overhead(server.client, ring, streams, params, progress)
                        for streams in params.streams
                    ]
            if "turns" in params.parts:
                turns = measure_turns(server.client, ring.tokenize, params, progress)
    if "soak" in params.parts:
        progress("soak: the solo runs")
        with started(command({**options, **_PLAIN}, 1)) as server:
            solos = run_solos(server.client, params)
        # A client that hangs up asks again at once, and its old place takes a moment to clear.
        places = 4 * params.clients
        with started(command({"prefix_cache": _SOAK_CACHE, **options}, places)) as server:
            soak = run_soak(server, solos, params, progress)
    return ServeReport(overhead, turns, soak)


def _check_context(context: int, params: ServeParams) -> None:
    needs = {"overhead": params.decode_tokens, "turns": params.chat_tokens}
    for part in params.parts:
        if (need := needs.get(part, 0) + _ROOM) > context:
            raise InputError(f"{part} needs a context of {need} tokens, and has {context} (-c)")
