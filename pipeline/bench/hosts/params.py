"""The machines and the settings of a sweep."""

import itertools
import math
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pipeline.address import Address, listed, parse_address
from pipeline.errors import InputError
from pipeline.options import Params, integer, number, option, path
from pipeline.params.ring import MAX_RANKS

MAX_SETTINGS = 10_000
RANKS = "ranks"  # in a sweep, how many of the hosts take part

Setting = dict[str, str]  # values by flag, which has no leading dashes


class Host(NamedTuple):
    login: str  # as ssh takes it
    address: Address  # where the other ranks reach it


def parse_hosts(entries: Sequence[str], first_port: int) -> list[Host]:
    """`[USER@]HOST[=ADDRESS[:PORT]]` each. A machine that is listed again takes the next port."""
    hosts: list[Host] = []
    if not 0 < len(entries) <= MAX_RANKS:
        raise InputError(f"give 1 to {MAX_RANKS} hosts, by --hosts or --host-file")
    for entry in entries:
        login, _, named = (part.strip() for part in entry.partition("="))
        if not re.fullmatch(r"\w[\w.@:%-]*", login, re.ASCII):  # ssh would obey a leading dash
            raise InputError(f"{entry!r} is not [USER@]HOST or [USER@]HOST=ADDRESS[:PORT]")
        name = login.rpartition("@")[2]
        named = named or (f"[{name}]" if name.count(":") > 1 else name)
        machine = parse_address(named, default_port=first_port).host
        earlier = sum(host.address.host == machine for host in hosts)
        address = parse_address(named, default_port=first_port + earlier)
        if any(host.address == address for host in hosts):
            raise InputError(f"two hosts have the address {address}")
        hosts.append(Host(login, address))
    return hosts


def _sweeps(value: Any) -> tuple[str, ...]:
    entries = (value,) if isinstance(value, str) else tuple(value)
    _axes(entries)
    return entries


def _axes(sweeps: Sequence[str]) -> dict[str, list[str]]:
    axes: dict[str, list[str]] = {}
    for sweep in sweeps:
        name, _, values = sweep.partition("=")
        name = name.strip().lstrip("-").replace("_", "-")
        if name in axes:
            raise InputError(f"{name} is swept twice")
        axes[name] = [value.strip() for value in values.split(",")]
        if not name or not all(axes[name]):
            raise InputError(f"{sweep!r} is not FLAG=VALUE,VALUE as in comm-datatype=f32,f16")
        if len(set(axes[name])) < len(axes[name]):
            raise InputError(f"{sweep!r} has a value twice")
    if math.prod(map(len, axes.values())) > MAX_SETTINGS:
        raise InputError(f"a sweep has at most {MAX_SETTINGS} settings")
    return axes


def _command(value: Any) -> str:
    try:
        if shlex.split(str(value)):
            return str(value)
    except ValueError:
        pass
    raise InputError(f"{value!r} is not a command")


# fmt: off
@dataclass(frozen=True, kw_only=True)
class HostsParams(Params):
    hosts: tuple[str, ...] = option(
        (), lambda value: tuple(listed(value)), "H,H",
        "the machines in ring order, the head first, each as [USER@]HOST[=ADDRESS[:PORT]]", "hosts")
    host_file: str | None = option(None, path, "FILE", "the same, one on each line", "hosts")
    port: int = option(7000, integer(1, 65535 - MAX_RANKS), "N", "where ranks listen", "hosts")
    ssh: str = option("ssh", _command, "COMMAND", "how to log in, as in 'ssh -p 2222'", "hosts")
    program: str = option(
        "pipeline-run", _command, "COMMAND", "how each host's shell starts pipeline-run", "hosts")
    cluster_key: str | None = option(
        None, path, "FILE", "a key on this machine, handed to the ranks through ssh", "hosts")
    sweep: tuple[str, ...] = option(
        (), _sweeps, "FLAG=A,B",
        "try each value of a flag of pipeline-run, or of `ranks`; several multiply", "sweep",
        repeats=True)
    runs: int = option(3, integer(1, 1000), "N", "rounds, each over every setting", "sweep")
    run_timeout: float = option(
        3600, number(0.1, 1e6), "S", "seconds after which a run counts as failed", "sweep")
    output: str | None = option(
        None, path, "FILE", "keep the results so far in FILE: JSON if it ends in .json, else CSV",
        "sweep")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hosts and self.host_file:
            raise InputError("--hosts conflicts with --host-file")

    @property
    def settings(self) -> list[Setting]:
        axes = _axes(self.sweep)
        return [dict(zip(axes, one, strict=True)) for one in itertools.product(*axes.values())]
# fmt: on


def ranks_of(setting: Setting, hosts: Sequence[Host]) -> Sequence[Host]:
    try:
        return hosts[: integer(1, len(hosts))(setting.get(RANKS, len(hosts)))]
    except InputError as error:
        raise InputError(f"--sweep {RANKS}: {error}") from None


def flags_of(setting: Setting) -> list[str]:
    dashes = {name: "-" if len(name) == 1 else "--" for name in setting}
    return [f"{dashes[name]}{name}={value}" for name, value in setting.items() if name != RANKS]
