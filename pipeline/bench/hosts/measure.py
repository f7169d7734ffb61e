"""Runs each setting of a sweep on the hosts."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from typing import Any

from pipeline.bench.output import Progress
from pipeline.bench.params import HostsParams
from pipeline.comm.keys import ClusterKey, find_key
from pipeline.errors import InputError, RingError
from pipeline.options import integer

from .remote import Host, Remote, end_all
from .report import HostsReport, Run, Setting, figures

_PROMPT = "Explain, step by step and at length, why the sky is blue by day and red at sunset."
# A run that recovers from a lost rank would time another ring than the one asked for.
_DEFAULTS = ("--draft", "none", "-n", "64", "--temp", "0", "--ignore-eos", "--on-failure", "fail")


RANKS = "ranks"  # in a sweep, how many of the hosts take part


def ranks_of(setting: Setting, hosts: Sequence[Host]) -> Sequence[Host]:
    try:
        return hosts[: integer(1, len(hosts))(setting.get(RANKS, len(hosts)))]
    except InputError as error:
        raise InputError(f"--sweep {RANKS}: {error}") from None


def flags_of(setting: Setting) -> list[str]:
    dashes = {name: "-" if len(name) == 1 else "--" for name in setting}
    return [f"{dashes[name]}{name}={value}" for name, value in setting.items() if name != RANKS]


def command_line(
    flags: Sequence[str], has_prompt: bool, setting: Setting, hosts: Sequence[Host]
) -> list[str]:
    """The same for every rank. Of two values for a flag, the later counts."""
    peers = ",".join(str(host.address) for host in hosts)
    prompt = () if has_prompt else ("-p", _PROMPT)
    ring = ("--peers", peers) if len(hosts) > 1 else ()
    return [*_DEFAULTS, *prompt, *flags, *flags_of(setting), *ring, "--json"]


def _check_hosts(params: HostsParams, hosts: Sequence[Host]) -> None:
    """That ssh can log in to each, and start the program there."""
    with _remotes() as remotes:
        for host in {host.login: host for host in hosts}.values():
            remotes.append(Remote(params, host, ["--help"], {}, None))
        _await(remotes, params.run_timeout, lambda index: remotes[index].host.login)


def measure_hosts(
    params: HostsParams,
    hosts: Sequence[Host],
    flags: Sequence[str],
    has_prompt: bool,
    progress: Progress,
) -> Iterator[HostsReport]:
    """Yields a report after each run. Settings take turns, so that drift falls on all alike."""
    key, runs = find_key(params.cluster_key), list[Run]()
    _check_hosts(params, hosts)
    machines = [{"login": host.login, "address": str(host.address)} for host in hosts]
    schedule = list(product(range(1, params.runs + 1), params.settings))
    for number, setting in schedule:
        ring = ranks_of(setting, hosts)
        try:
            result = _run(params, ring, command_line(flags, has_prompt, setting, ring), key)
            runs.append(Run(setting, number, result, None))
            outcome = f"decode {figures(result)['decode_tokens_per_s']:.1f} tokens/s"
        except RingError as error:
            runs.append(Run(setting, number, None, str(error)))
            outcome = f"failed: {error}"
        yield HostsReport(machines, runs)
        values = "".join(f" {name}={value}" for name, value in setting.items())
        progress(f"run {len(runs)} of {len(schedule)}{values}: {outcome}")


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
            raise RingError("; ".join(f"{name(i)}: {remotes[i].last_error}" for i in failed))
        if time.monotonic() > deadline:
            late = name(statuses.index(None))
            raise RingError(f"{late} did not end within --run-timeout of {timeout:g} s")
        time.sleep(0.05)
