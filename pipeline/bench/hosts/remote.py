"""A process on another machine that cannot outlive this one."""

import contextlib
import logging
import os
import re
import shlex
import subprocess
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import IO, NamedTuple

from pipeline.address import Address, parse_address
from pipeline.bench.params import HostsParams
from pipeline.comm.keys import KEY_VARIABLE, ClusterKey
from pipeline.errors import InputError
from pipeline.params import MAX_RANKS
from pipeline.system.processes import SHIELDED

log = logging.getLogger(__name__)

_SSH_OPTIONS = ("BatchMode=yes", "ConnectTimeout=15", "ServerAliveInterval=5")
_EXIT_S = 10.0
_MAX_OUTPUT_BYTES = 64 << 20
# The key comes as the first line of input, where no list of processes shows it. The input then
# stays open, and closes however the bench ends. That kills the command, and with setsid also
# whatever it started. Shells give a command in the background no input, hence descriptor 3.
_SCRIPT = "; ".join(
    [
        "read -r key",
        f'if [ -n "$key" ]; then export {KEY_VARIABLE}="$key"; fi',
        "exec 3<&0",
        "$(command -v setsid) env {command} 3<&- & rank=$!",
        "(read -r line <&3; kill -9 -$rank || kill -9 $rank) >/dev/null 2>&1 & guard=$!",
        "wait $rank",
        "status=$?",
        "kill $guard 2>/dev/null",
        "exit $status",
    ]
)


class Host(NamedTuple):
    """One machine of a sweep."""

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


class Remote:
    """pipeline-run on a host, through ssh. It ends when this process does."""

    def __init__(
        self,
        params: HostsParams,
        host: Host,
        flags: Sequence[str],
        variables: Mapping[str, object],
        key: ClusterKey | None,
    ) -> None:
        self.host = host
        settings = shlex.join(f"{name}={value}" for name, value in variables.items())
        script = _SCRIPT.replace("{command}", f"{settings} {params.program} {shlex.join(flags)}")
        ssh = [*map(os.path.expanduser, shlex.split(params.ssh)), "-T"]
        ssh += [f"-o{option}" for option in _SSH_OPTIONS]
        log.debug("on %s: %s %s", host.login, params.program, shlex.join(flags))
        self._out, self._err = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._ssh = subprocess.Popen(
                [*ssh, host.login, f"sh -c {shlex.quote(script)}"],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=self._out,
                stderr=self._err,
                **SHIELDED,  # Ctrl-C must leave it alive, to report the rank's end
            )
        except OSError as error:
            raise InputError(f"--ssh: cannot run {ssh[0]}: {error.strerror}") from None
        assert self._ssh.stdin
        self._input = self._ssh.stdin
        with contextlib.suppress(BrokenPipeError):  # `status` reports it
            self._input.write(f"{key.reveal() if key else ''}\n".encode())

    @property
    def status(self) -> int | None:
        return self._ssh.poll()

    @property
    def output(self) -> str:
        return _tail(self._out, _MAX_OUTPUT_BYTES)

    @property
    def last_error(self) -> str:
        """The last line of its standard error, safe to print."""
        lines = _tail(self._err, 4096).strip().splitlines() or [f"exit status {self.status}"]
        return "".join(c if c.isprintable() else " " for c in lines[-1][:500])


def _tail(file: IO[bytes], limit: int) -> str:
    size = os.fstat(file.fileno()).st_size
    file.seek(max(size - limit, 0))
    return file.read().decode(errors="replace")


def end_all(remotes: Iterable[Remote]) -> None:
    """Returns once each has ended on its machine, or else says which may not have."""
    remotes = list(remotes)
    for remote in remotes:
        remote._input.close()
    deadline = time.monotonic() + _EXIT_S
    for remote in remotes:
        try:
            remote._ssh.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            remote._ssh.kill()
            remote._ssh.wait()
            log.warning("%s does not answer; its rank ends with the connection", remote.host.login)
        remote._out.close()
        remote._err.close()
