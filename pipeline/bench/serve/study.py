"""Starts what each part needs, and runs it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pipeline.engine.api.ring import Ring
from pipeline.errors import InputError
from pipeline.options import flag

from .client import started
from .params import ServeBenchParams
from .soak import Soak, run_soak, run_solos
from .speeds import Overhead, Progress, Turns, measure_overhead, measure_turns

_PLAIN = {"prefix_cache": "off", "draft": "none"}  # what a solo run is
_SOAK_CACHE = "64MiB"  # which fills soon; until it has, memory is meant to grow
_ROOM = 200  # in the context, beyond a part's longest prompt or reply


@dataclass
class Study:
    overhead: list[Overhead] = field(default_factory=list)
    turns: Turns | None = None
    soak: Soak | None = None


def study_server(
    program: Sequence[str], options: Mapping[str, Any], params: ServeBenchParams, progress: Progress
) -> Study:
    """`program` starts pipeline-run, and `options` are the ring's, as the flags gave them."""

    def command(options: Mapping[str, Any], places: int) -> list[str]:
        flags = [f"{flag(name)}={value}" for name, value in options.items()]
        return [*program, *flags, f"--max-queue={places}"]

    study, cached = Study(), {"prefix_cache": "on", **options}
    ring = Ring(cached["model"], **cached)  # which only `overhead` starts
    _check_context(ring.context, params)
    if {"overhead", "turns"} & set(params.parts):
        with started(command(cached, max(params.streams))) as server:
            if "overhead" in params.parts:
                with ring:
                    study.overhead = [
                        measure_overhead(server.client, ring, streams, params, progress)
                        for streams in params.streams
                    ]
            if "turns" in params.parts:
                study.turns = measure_turns(server.client, ring.tokenize, params, progress)
    if "soak" in params.parts:
        progress("soak: the solo runs")
        with started(command({**options, **_PLAIN}, 1)) as server:
            solos = run_solos(server.client, params)
        # A client that hangs up asks again at once, and its old place takes a moment to clear.
        places = 4 * params.clients
        with started(command({"prefix_cache": _SOAK_CACHE, **options}, places)) as server:
            study.soak = run_soak(server, solos, params, progress)
    return study


def _check_context(context: int, params: ServeBenchParams) -> None:
    needs = {"overhead": params.decode_tokens, "turns": params.chat_tokens}
    for part in params.parts:
        if (need := needs.get(part, 0) + _ROOM) > context:
            raise InputError(f"{part} needs a context of {need} tokens, and has {context} (-c)")
