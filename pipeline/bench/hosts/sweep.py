"""Running each setting on the hosts."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from pipeline.comm.keys import ClusterKey
from pipeline.errors import RingError

from .params import Host, HostsParams, Setting, flags_of, ranks_of
from .remote import Remote, end_all

_PROMPT = "Explain, step by step and at length, why the sky is blue by day and red at sunset."
# A run that recovers from a lost rank would time another ring than the one asked for.
_DEFAULTS = ("--draft", "none", "-n", "64", "--temp", "0", "--ignore-eos", "--on-failure", "fail")
_TIMINGS = ("load_s", "prefill_tokens_per_s", "decode_tokens_per_s")


@dataclass(frozen=True)
class Run:
    setting: Setting
    round: int
    result: dict[str, Any] | None  # what the head printed for --json
    error: str | None


def command_line(
    flags: Sequence[str], has_prompt: bool, setting: Setting, hosts: Sequence[Host]
) -> list[str]:
    """The same for every rank. Of two values for a flag, the later counts."""
    peers = ",".join(str(host.address) for host in hosts)
    prompt = () if has_prompt else ("-p", _PROMPT)
    ring = ("--peers", peers) if len(hosts) > 1 else ()
    return [*_DEFAULTS, *prompt, *flags, *flags_of(setting), *ring, "--json"]


def check_hosts(params: HostsParams, hosts: Sequence[Host]) -> None:
    """That ssh can log in to each, and start the program there."""
    with _remotes() as remotes:
        for host in {host.login: host for host in hosts}.values():
            remotes.append(Remote(params, host, ["--help"], {}, None))
        _await(remotes, params.run_timeout, lambda index: remotes[index].host.login)


def sweep(
    params: HostsParams,
    hosts: Sequence[Host],
    flags: Sequence[str],
    has_prompt: bool,
    key: ClusterKey | None,
) -> Iterator[Run]:
    """Settings take turns, so that a machine's drift falls on all alike."""
    for number in range(1, params.runs + 1):
        for setting in params.settings:
            ring = ranks_of(setting, hosts)
            try:
                result = _run(params, ring, command_line(flags, has_prompt, setting, ring), key)
            except RingError as error:
                yield Run(setting, number, None, str(error))
            else:
                yield Run(setting, number, result, None)


def _run(
    params: HostsParams, ring: Sequence[Host], flags: Sequence[str], key: ClusterKey | None
) -> dict[str, Any]:
    with _remotes() as remotes:
        for rank, host in enumerate(ring):
            place = {"PIPELINE_RANK": rank, "PIPELINE_RANKS": len(ring)}
            remotes.append(Remote(params, host, flags, place, key))
        _await(remotes, params.run_timeout, lambda rank: f"rank {rank} on {ring[rank].login}")
        last_line = remotes[0].output.strip().rpartition("\n")[2]  # a login script may talk first
    try:
        result: dict[str, Any] = json.loads(last_line)
        figures(result)
    except (ValueError, TypeError, KeyError):
        raise RingError(f"rank 0 on {ring[0].login} printed no result of pipeline-run") from None
    return result


def figures(result: dict[str, Any]) -> dict[str, Any]:
    ranks = result["ranks"]
    layers = [sum(end - first for first, end in rank["layers"]) for rank in ranks]
    return {name: float(result["timings"][name]) for name in _TIMINGS} | {
        "prompt_tokens": len(result["prompt_tokens"]),
        "tokens": len(result["tokens"]),
        "layers": " + ".join(map(str, layers)),  # a spreadsheet would take 10/22 for a date
        "activation_bytes_sent": sum(int(rank["activation_bytes_sent"]) for rank in ranks),
        "peak_rss_bytes": max(int(rank["peak_rss_bytes"]) for rank in ranks),
    }


@contextmanager
def _remotes() -> Iterator[list[Remote]]:
    remotes: list[Remote] = []
    try:
        yield remotes
    finally:
        end_all(remotes)


def _await(remotes: Sequence[Remote], timeout: float, name: Callable[[int], str]) -> None:
    """Until all have ended well. The first to fail ends the wait, since the others await it."""
    deadline = time.monotonic() + timeout
    while None in (statuses := [remote.status for remote in remotes]) or any(statuses):
        if failed := [index for index, status in enumerate(statuses) if status]:
            raise RingError("; ".join(f"{name(i)}: {remotes[i].complaint}" for i in failed))
        if time.monotonic() > deadline:
            late = name(statuses.index(None))
            raise RingError(f"{late} did not end within --run-timeout of {timeout:g} s")
        time.sleep(0.05)
