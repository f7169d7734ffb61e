"""`pipeline-bench hosts`: a sweep of settings on a ring of machines that ssh reaches."""

import contextlib
import hashlib
import json
import logging
import os
import re
import shlex
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product, starmap
from statistics import median
from typing import IO, Any, NamedTuple

import msgspec
from rich.table import Table

from pipeline.address import Address, parse_address
from pipeline.comm.codecs.datatypes import is_sparse
from pipeline.comm.keys import KEY_VARIABLE, ClusterKey, find_key
from pipeline.comm.schema import printable
from pipeline.errors import InputError, RingError
from pipeline.options import integer
from pipeline.params import MAX_RANKS
from pipeline.system.processes import SHIELDED

from .codecs.report import COMPLETE, PROVENANCE_COLUMNS, CodecsReport, Row, codec_label
from .journal import Journal
from .output import Progress, Report, csv_text, table
from .params import HostsParams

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
_TIMINGS = ("load_s", "prefill_tokens_per_s", "decode_tokens_per_s")
_COUNTS = ("prompt_tokens", "tokens", "layers", "activation_bytes_sent", "peak_rss_bytes")
_HEADERS = (
    *("runs", "layers", "load s", "prefill tokens/s", "decode tokens/s", "decode range"),
    "first token ms",
)
_MADE = (*PROVENANCE_COLUMNS, "cuts")
Setting = dict[str, str]  # values by flag, which has no leading dashes; empty for no effect
_PROMPT = "Explain, step by step and at length, why the sky is blue by day and red at sunset."
# A run that recovers from a lost rank would time another ring than the one asked for.
_DEFAULTS = ("--draft", "none", "-n", "64", "--temp", "0", "--ignore-eos", "--on-failure", "fail")
_RANKS = "ranks"  # in a sweep, how many of the hosts take part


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


class _Remote:
    """A program on a host, through ssh. It ends when this process does."""

    def __init__(
        self,
        params: HostsParams,
        host: Host,
        flags: Sequence[str],
        settings: str,
        key: str,
        program: str | None = None,
    ) -> None:
        """`settings` are for `env`, as NAME=VALUE. `key` may be empty."""
        self._login = host.login
        program = program or params.program
        script = _SCRIPT.replace("{command}", f"{settings} {program} {shlex.join(flags)}")
        ssh = [*map(os.path.expanduser, shlex.split(params.ssh)), "-T"]
        ssh += [f"-o{option}" for option in _SSH_OPTIONS]
        log.debug("on %s: %s %s", host.login, program, shlex.join(flags))
        self.out, self.err = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self.ssh = subprocess.Popen(
                [*ssh, host.login, f"sh -c {shlex.quote(script)}"],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=self.out,
                stderr=self.err,
                **SHIELDED,  # Ctrl-C must leave it alive, to report the rank's end
            )
        except OSError as error:
            raise InputError(f"--ssh: cannot run {ssh[0]}: {error.strerror}") from None
        assert self.ssh.stdin
        self.input = self.ssh.stdin
        with contextlib.suppress(BrokenPipeError):  # its exit status reports it
            self.input.write(f"{key}\n".encode())

    def last_error(self) -> str:
        """The last line of its standard error, safe to print."""
        lines = _tail(self.err, 4096).strip().splitlines() or [f"exit status {self.ssh.poll()}"]
        return printable(lines[-1][:500])

    def end(self, deadline: float) -> None:
        """Once its input is closed: wait until it has ended on its machine, or say otherwise."""
        try:
            self.ssh.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            self.ssh.kill()
            self.ssh.wait()
            log.warning("%s does not answer; its rank ends with the connection", self._login)
        self.out.close()
        self.err.close()


def _tail(file: IO[bytes], limit: int) -> str:
    file.seek(max(os.fstat(file.fileno()).st_size - limit, 0))
    return file.read().decode(errors="replace")


def _is_whole(head: _Remote, status: int | None) -> bool:
    """A sweep of codecs that lost a rank also prints its rows, but of only some windows."""
    return not status or COMPLETE in _tail(head.err, 4096)


def _run_all(
    starting: Iterable[_Remote], names: Sequence[str], timeout: float, until_rows: bool = False
) -> str:
    """The first's output, once all have ended well. One failure ends all, since they await it.

    With `until_rows`, it is enough that the first has printed a list and ended. Its status is 1
    if some of those rows are of failures.
    """
    remotes = []
    try:
        for remote in starting:
            remotes.append(remote)
        deadline = time.monotonic() + timeout
        while None in (statuses := [remote.ssh.poll() for remote in remotes]) or any(statuses):
            is_done = until_rows and statuses[0] in (0, 1)
            if is_done and _tail(remotes[0].out, 2) == "]\n" and _is_whole(remotes[0], statuses[0]):
                break
            if failed := [index for index, status in enumerate(statuses) if status]:
                raise RingError("; ".join(f"{names[i]}: {remotes[i].last_error()}" for i in failed))
            if time.monotonic() > deadline:
                late = names[statuses.index(None)]
                raise RingError(f"{late} did not end within --run-timeout of {timeout:g} s")
            time.sleep(0.05)
        return _tail(remotes[0].out, _MAX_OUTPUT_BYTES)
    finally:
        for remote in remotes:
            remote.input.close()
        deadline = time.monotonic() + _EXIT_S
        for remote in remotes:
            remote.end(deadline)


@dataclass(frozen=True)
class Run:
    """One setting in one round: its result, or why it has none."""

    setting: Setting
    round: int
    result: dict[str, Any] | None  # what the head printed for --json
    error: str | None


def _figures(result: dict[str, Any]) -> dict[str, Any]:
    ranks = result["ranks"]
    layers = [sum(end - first for first, end in rank["layers"]) for rank in ranks]
    return {name: float(result["timings"][name]) for name in (*_TIMINGS, "first_token_s")} | {
        **{name: result["provenance"][name] for name in _MADE},
        "prompt_tokens": len(result["prompt_tokens"]),
        "tokens": len(result["tokens"]),
        "layers": " + ".join(map(str, layers)),  # a spreadsheet would take 10/22 for a date
        "activation_bytes_sent": sum(int(rank["activation_bytes_sent"]) for rank in ranks),
        "peak_rss_bytes": max(int(rank["peak_rss_bytes"]) for rank in ranks),
    }


@dataclass(frozen=True)
class HostsReport(Report):
    """The runs so far, of which there is at least one."""

    hosts: list[dict[str, str]]  # each one's login and address
    runs: list[Run]

    def failure(self) -> str:
        failed = sum(bool(run.error) for run in self.runs)
        return f"{failed} of {len(self.runs)} runs failed" if failed else ""

    def as_csv(self) -> str:
        rows = [
            (_figures(run.result) if run.result else {})
            | {"round": run.round, "error": run.error}
            | run.setting
            for run in self.runs
        ]
        own = ["round", *_TIMINGS, *_COUNTS, "error", "first_token_s", *_MADE]
        return csv_text(list(dict.fromkeys([*self.runs[0].setting, *own])), rows)

    def parts(self) -> Iterator[Table]:
        """Medians, of the runs that ended well."""
        groups: dict[tuple[str, ...], list[Run]] = {}
        for run in self.runs:
            groups.setdefault(tuple(run.setting.values()), []).append(run)
        rows = []
        for values, group in groups.items():
            good = [_figures(run.result) for run in group if run.result]
            cells = [""] * (len(_HEADERS) - 1)
            if good:
                decode = [one["decode_tokens_per_s"] for one in good]
                cells = [
                    ", ".join(dict.fromkeys(one["layers"] for one in good)),
                    *(f"{median(one[name] for one in good):.1f}" for name in _TIMINGS),
                    f"{min(decode):.1f} to {max(decode):.1f}" if len(good) > 1 else "",
                    f"{1e3 * median(one['first_token_s'] for one in good):.0f}",
                ]
            error = next((run.error for run in group if run.error), "")
            rows.append([*values, f"{len(good)} of {len(group)}", *cells, error])
        swept = self.runs[0].setting
        yield table([*swept, *_HEADERS, "error"], rows, left=[*swept, "error"])


@dataclass(frozen=True)
class HostsCodecsReport(CodecsReport):
    """The rows of every setting that gave any."""

    errors: tuple[str, ...] = ()  # of the others

    def failure(self) -> str:
        return "; ".join(self.errors) or super().failure()


def distinct(settings: Sequence[Setting], hosts: Sequence[Host], datatype: str) -> list[Setting]:
    """With no value for a flag that changes nothing there, and then each setting once.

    `datatype` holds where that is not swept.
    """
    found = {}
    for setting in settings:
        is_alone = len(ranks_of(setting, hosts)) == 1
        idle = {name for name in setting if is_alone and name.startswith("comm-")}
        if not is_sparse(setting.get("comm-datatype", datatype).replace(",", "/")):
            idle.add("comm-sparse-percentage")
        own = {name: "" if name in idle else value for name, value in setting.items()}
        found[str(own)] = own
    if skipped := len(settings) - len(found):
        log.info(
            "%d of %d settings are left out, since they change nothing", skipped, len(settings)
        )
    return list(found.values())


def ranks_of(setting: Setting, hosts: Sequence[Host]) -> Sequence[Host]:
    try:
        return hosts[: integer(1, len(hosts))(setting.get(_RANKS, len(hosts)))]
    except InputError as error:
        raise InputError(f"--sweep {_RANKS}: {error}") from None


def flags_of(setting: Setting) -> list[str]:
    dashes = {name: "-" if len(name) == 1 else "--" for name in setting}
    given = {name: value for name, value in setting.items() if value and name != _RANKS}
    return [f"{dashes[name]}{name}={value}" for name, value in given.items()]


def ring_flags(hosts: Sequence[Host]) -> list[str]:
    return ["--peers", ",".join(str(host.address) for host in hosts)] if len(hosts) > 1 else []


def command_line(
    flags: Sequence[str], has_prompt: bool, setting: Setting, hosts: Sequence[Host]
) -> list[str]:
    """The same for every rank. Of two values for a flag, the later counts."""
    prompt, ring = () if has_prompt else ("-p", _PROMPT), ring_flags(hosts)
    return [*_DEFAULTS, *prompt, *flags, *flags_of(setting), *ring, "--json", "--provenance"]


class Job(NamedTuple):
    """One setting's command lines."""

    setting: Setting
    head: list[str]
    workers: list[str]  # under --codecs, where the head's are another program's


def measure_hosts(
    params: HostsParams, hosts: Sequence[Host], jobs: Sequence[Job], progress: Progress
) -> Iterator[Report]:
    """Yields a report after each run. Settings take turns, so that drift falls on all alike."""
    key, runs = find_key(params.cluster_key), list[Run]()
    machines = [{"login": host.login, "address": str(host.address)} for host in hosts]
    schedule = list(product(range(1, params.rounds + 1), jobs))
    bench = "hosts --codecs" if params.codecs else "hosts"
    with Journal[dict[str, Any]](params.resume, bench, dict[str, Any]) as journal:
        journal.agree({"--hosts": machines, "--program": params.program})
        for job in jobs:
            swept = flags_of(job.setting)
            flags = [word for word in job.head if word not in swept]
            journal.agree({f"command line on {len(ranks_of(job.setting, hosts))} ranks": flags})
        # First check that ssh can log in to each host, and start the program there.
        by_login = {host.login: host for host in hosts}
        checks = (_Remote(params, host, ["--help"], "", "") for host in by_login.values())
        _run_all(checks, list(by_login), params.run_timeout)
        for number, job in schedule:
            ring, name = ranks_of(job.setting, hosts), f"{number} {_shown(job.setting)}"
            try:
                result, outcome = journal.results.get(name), "as before"
                if result is None:
                    result, outcome = _run(params, ring, job, key), "done"
                    journal.agree(_facts(result, job, ring))
                    if not any(row["error"] for row in result.get("rows", ())):
                        journal.add(name, result)
                if not params.codecs:
                    outcome += f", decode {_figures(result)['decode_tokens_per_s']:.1f} tokens/s"
                runs.append(Run(job.setting, number, result, None))
            except RingError as error:
                runs.append(Run(job.setting, number, None, str(error)))
                outcome = f"failed: {error}"
            if not params.codecs:
                yield HostsReport(machines, runs)
            elif any(run.result for run in runs):
                yield _codecs_report(runs)
            progress(
                f"run {len(runs)} of {len(schedule)} {_shown(job.setting)}".strip() + f": {outcome}"
            )
    if params.codecs and not any(run.result for run in runs):
        raise RingError(runs[0].error)


def _shown(setting: Setting) -> str:
    return " ".join(f"{name}={value}" for name, value in setting.items() if value)


def _codecs_report(runs: Sequence[Run]) -> HostsCodecsReport:
    rows = [
        replace(row, setting=_shown(run.setting) or None)
        for run in runs
        if run.result
        for row in msgspec.convert(run.result["rows"], list[Row])
    ]
    errors = (f"{_shown(run.setting)}: {run.error}" for run in runs if run.error)
    return HostsCodecsReport(rows, "speed", tuple(errors))


def _facts(result: dict[str, Any], job: Job, ring: Sequence[Host]) -> dict[str, Any]:
    """What a run shows of the hosts, each named for no more of the setting than decides it."""

    def at(*names: str) -> str:
        shown = _shown({name: job.setting.get(name, "") for name in names})
        return shown and f" at {shown}"

    made = result["rows"][0] if "rows" in result else result["provenance"]
    model = at("m", "model", "lora")
    facts = {"release": made["release"], f"model_hash{model}": made["model_hash"]}
    texts = at("m", "model", "f", "file", "p", "prompt", "system", "choices")
    prompt = hashlib.sha256(str(result.get("prompt_tokens")).encode()).hexdigest()[:16]
    facts[f"text{texts}"] = [made.get("text_hash", prompt), made.get("choices_hash")]
    for row in (row for row in result.get("rows", ()) if not row["error"]):
        name = codec_label(row["datatype"], None) + at("comm-plugin", "comm-calibration")
        facts[f"version of {name}"] = [row["datatype"], row["plugin_hashes"]]
    if not any(word.startswith("--optimize") for word in job.head):  # which may reorder the ranks
        for rank, host in enumerate(ring[: len(made["processors"])]):
            facts[f"processor on {host.address}"] = made["processors"][rank]
            facts[f"count of threads on {host.address}{at('t', 'threads')}"] = made["threads"][rank]
            devices = at(
                "device", "backend", "gpu-layers", "ngl", "m", "model", _RANKS, "layer-split"
            )
            facts[f"device on {host.address}{devices}"] = made["devices"][rank]
    return facts


def _run(
    params: HostsParams, ring: Sequence[Host], job: Job, key: ClusterKey | None
) -> dict[str, Any]:
    secret = key.reveal() if key else ""

    def start(rank: int, host: Host) -> _Remote:
        if not params.codecs:
            place = f"PIPELINE_RANKS={len(ring)} PIPELINE_RANK={rank}"
            return _Remote(params, host, job.head, place, secret)
        if rank:  # it outlasts a ring, since each placement has its own
            return _Remote(params, host, [*job.workers, f"--rank={rank}"], "", secret)
        return _Remote(params, host, job.head, "", secret, params.bench_command)

    names = [f"rank {rank} on {host.login}" for rank, host in enumerate(ring)]
    output = _run_all(starmap(start, enumerate(ring)), names, params.run_timeout, params.codecs)
    last_line = output.strip().rpartition("\n")[2]  # a login script may talk first
    try:
        result: dict[str, Any] = json.loads(last_line)
        if params.codecs:
            msgspec.convert(result, list[Row])
            result = {"rows": result}
        else:
            _figures(result)
        _facts(result, job, ring)
    except (ValueError, TypeError, LookupError, msgspec.ValidationError):
        raise RingError(f"{names[0]} printed no result that this release knows") from None
    return result
