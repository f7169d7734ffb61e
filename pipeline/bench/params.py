"""Each bench's own options, beside those of the ring that it measures."""

import itertools
import math
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.address import listed
from pipeline.comm.codecs import datatypes
from pipeline.errors import InputError
from pipeline.options import (
    Converter,
    Params,
    flag,
    integer,
    number,
    one_of,
    option,
    path,
    size,
    switch,
)
from pipeline.params import MAX_CONTEXT
from pipeline.params.memory import MAX_CHUNK_KB, MAX_IO_THREADS, MAX_SLOTS
from pipeline.params.ring import MAX_RANKS
from pipeline.params.study import LinkShape, as_link

from .workloads import DECODE, DEPTH_DECODE, DEPTH_PREFILL, FIRST_TOKEN, PREFILL, STREAMS, Workload

STDOUT = "-"
USUAL, DRAFTED = ("prefill", "decode", "streams"), ("copy", "chat")
MEASURES = (*USUAL, "depth", *DRAFTED)
USUAL_DEPTH = 4096
STREAM_PROMPT = 32
SERVE_PARTS = ("overhead", "turns", "soak")
MAX_SETTINGS = 10_000  # of a sweep over hosts
_TOKENS, _REPEATS, _MODE = integer(1, MAX_CONTEXT), integer(1, 1000), one_of("on", "off", "auto")
_CUT = re.compile(r"all|([0-9]{1,6})(?:-([0-9]{1,6})(?::([1-9][0-9]{0,5}))?)?")
_NO_LINK = "none"
_MACHINE_OPTIONS = ("threads", "max_memory", "disk_rate", "backend", "device", "expert_cache")


def _each(convert: Converter) -> Converter:
    """For a list with commas. A value that is given twice counts once."""

    def convert_all(value: Any) -> tuple[Any, ...]:
        values = tuple(dict.fromkeys(map(convert, listed(value))))
        if not values:
            raise InputError("give one value, or several with commas between them")
        return values

    return convert_all


class MachineSettings(NamedTuple):
    """What makes one rank of `pipeline-bench plan` unlike the others."""

    options: dict[str, str]
    link: LinkShape | None


def _machine(text: Any) -> MachineSettings:
    if isinstance(text, MachineSettings):
        return text
    options, link = {}, None
    for word in str(text).split():
        name, _, value = word.partition("=")
        if name == "link":
            link = LinkShape.parse(value)
        elif name.replace("-", "_") in _MACHINE_OPTIONS and value:
            options[name.replace("-", "_")] = value
        else:
            names = ", ".join((*_MACHINE_OPTIONS, "link")).replace("_", "-")
            raise InputError(f"{word!r} is not NAME=VALUE with one of {names}")
    return MachineSettings(options, link)


def check_cuts(value: Any) -> tuple[str, ...]:
    """The value of --cuts. A cut is the number of layers before a link."""
    entries = tuple(entry.replace(" ", "").lower() for entry in listed(value))
    for entry in entries:
        if not all(_CUT.fullmatch(part) for part in entry.split("/")):
            raise InputError(f"{entry!r} is not a cut such as 8, 4-28:4 or all, for each link")
    return entries


def _links(value: Any) -> tuple[str, ...]:
    texts = [value] if isinstance(value, str) else value
    links = (_NO_LINK if str(one).strip().lower() == _NO_LINK else as_link(one) for one in texts)
    return tuple(dict.fromkeys(links))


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
class OutputParams(Params):
    """The forms in which a bench gives its report. With none, it prints tables."""

    json: bool = option(False, switch, "", "print the report as JSON", "output")
    csv: str | None = option(
        None, path, "FILE", "print the report as CSV, or write that in FILE", "output", bare=STDOUT)
    plot: str | None = option(None, path, "FILE", "also draw it in a .png, .svg or .pdf", "output")


@dataclass(frozen=True, kw_only=True)
class SpeedParams(Params):
    """The options of `pipeline-bench speed`."""

    measure: tuple[str, ...] | None = option(
        None, _each(one_of(*MEASURES)), "A,B",
        f"some of {', '.join(MEASURES)} (default: the first three, and depth with --depth); "
        "copy and chat compare --draft with none", "measures")
    prompt_tokens: int = option(512, _TOKENS, "N", "tokens to prefill", "measures")
    decode_tokens: int = option(
        128, _TOKENS, "N", "tokens to decode, in each stream", "measures", "-n")
    streams: int = option(
        8, integer(1, 1024), "N", f"streams at once, each after {STREAM_PROMPT} tokens of prompt",
        "measures")
    depth: int | None = option(
        None, _TOKENS, "N",
        f"also prefill and decode after N cached tokens, such as {USUAL_DEPTH}", "measures")
    runs: int = option(
        5, _REPEATS, "N", "runs of each side; a confidence interval takes 6", "measures")

    against_single: bool = option(
        False, switch, "", "alternate a --local ring with one rank that has a stage's threads",
        "comparisons")
    against_pipeline: bool = option(
        False, switch, "", "alternate --tensor-parallel with the same ranks in a plain ring",
        "comparisons")
    against_wait: bool = option(
        False, switch, "", "in copy and chat, also draft and then wait, at the best length",
        "comparisons")
    against: Path | None = option(  # noqa: RUF009
        None, Path, "FOLDER", "alternate with the llama.cpp that was built there", "comparisons")
    against_flash_attn: str | None = option(
        None, one_of("on", "off"), "on|off", "fix llama.cpp's -fa (default: its best)",
        "comparisons")
    against_ubatch: int | None = option(
        None, integer(1, 2048), "N", "fix llama.cpp's -ub (default: its best)", "comparisons")
    against_split: str | None = option(
        None, one_of("layer", "tensor"), "layer|tensor",
        "fix llama.cpp's -sm over RPC (default: its best)", "comparisons")
    against_timeout: float = option(
        1800, number(0.1, 1e6), "S", "seconds that one run of llama.cpp may take", "comparisons")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.measure and self.depth and "depth" not in self.measure:
            raise InputError("--depth has no effect unless --measure includes depth")
        for name in ("against_flash_attn", "against_ubatch", "against_split"):
            if getattr(self, name) and not self.against:
                raise InputError(f"{flag(name)} needs --against FOLDER")
        if self.against_wait and not self.drafted:
            raise InputError("--against-wait needs --measure copy or chat")
        for name in ("against", "against_single", "against_pipeline"):
            if getattr(self, name) and not self.workloads():
                raise InputError(f"{flag(name)} has no effect on --measure copy or chat")
        if (self.against_split, self.against_flash_attn) == ("tensor", "off"):
            raise InputError("llama.cpp cannot split tensors with --against-flash-attn off")

    @property
    def drafted(self) -> list[str]:
        return [name for name in DRAFTED if name in (self.measure or ())]

    def workloads(self) -> list[Workload]:
        """The timed runs on random tokens, which are all but copy and chat."""
        chosen = self.measure or [*USUAL, *(["depth"] if self.depth else [])]
        prompt, generate = self.prompt_tokens, self.decode_tokens
        workloads = []
        measures: tuple[str, ...] = (PREFILL, FIRST_TOKEN) if "prefill" in chosen else ()
        if "decode" in chosen:
            workloads.append(Workload("prompt", prompt, generate, (*measures, DECODE)))
        elif measures:
            workloads.append(Workload("prompt", prompt, 0, measures))
        if "streams" in chosen:
            workloads.append(Workload("streams", STREAM_PROMPT, generate, (STREAMS,), self.streams))
        if "depth" in chosen:
            measures, depth = (DEPTH_PREFILL, DEPTH_DECODE), self.depth or USUAL_DEPTH
            workloads.append(Workload("depth", prompt, generate, measures, depth=depth))
        return workloads


@dataclass(frozen=True, kw_only=True)
class CodecsParams(Params):
    """The options of `pipeline-bench codecs`."""

    file: str = option(MISSING, os.fspath, "TEXT", "the text; - is standard input", "sweep", "-f")
    comm_datatype: tuple[str, ...] | None = option(
        None, _each(datatypes.normal_form), "A,B",
        "the datatypes to compare with f32 (default: all)", "sweep")
    comm_sparse_percentage: tuple[float, ...] | None = option(
        None, _each(number(1, 100)), "P,Q",
        "what each sparse type keeps (default: 50, or 10,25,50 with all datatypes)", "sweep")
    windows: int | None = option(
        None, integer(1, 1 << 31), "N",
        "use only the text's first N windows, each of -c tokens or 512", "sweep", "--chunks")
    cuts: tuple[str, ...] | None = option(
        None, check_cuts, "CUTS",
        "layers before the cut, to sweep: 8,16 or 4-28:4 or all; by slash for more ranks, as in "
        "2-14/16/24", "sweep")
    link: tuple[str, ...] = option(
        (), _links, "RATE,DELAY",
        "slow each link of a --local ring, as in 50mbit,5ms, or none; may be repeated", "sweep",
        repeats=True)
    sweep: tuple[str, ...] = option(
        (), _sweeps, "OPTION=A,B",
        "try each value of an option, in the datatypes that have it; several multiply", "sweep",
        repeats=True)
    resume: str | None = option(
        None, path, "FILE", "keep the results in FILE, and measure only what it lacks", "sweep")

    decode_tokens: int = option(
        32, integer(0, MAX_CONTEXT), "N",
        "greedy tokens after each window's prompt, to time and to compare with f32's", "measures",
        "-n")
    score_from: int | None = option(
        None, _TOKENS, "N", "the first position to score (default: half a window)", "measures")
    by_cut: bool = option(
        False, switch, "", "also measure each codec's KL on each link alone", "measures")
    choices: str | None = option(
        None, path, "FILE", "also measure accuracy on these multiple-choice questions", "measures")
    baseline: str = option(
        datatypes.EXACT, str, "TYPE", "the codec that each other is paired with", "measures")
    seed: int = option(0, integer(0, 1 << 62), "N", "of the intervals' resampling", "measures")

    window_rows: str | None = option(
        None, path, "FILE", "write a CSV with a row for each window", "finer output")
    token_rows: str | None = option(
        None, path, "FILE", "write a CSV with a row for each scored token", "finer output")
    plot_by: str | None = option(
        None, one_of("bits", "speed", "position"), "bits|speed|position",
        "what --plot sets KL against (default: speed with --link or --peers, else bits or cuts)",
        "finer output")

    @property
    def links(self) -> list[str | None]:
        return [None if link == _NO_LINK else link for link in self.link] or [None]

    @property
    def axes(self) -> dict[str, list[str]]:
        return _axes(self.sweep)


@dataclass(frozen=True, kw_only=True)
class ExpertsParams(Params):
    """The options of `pipeline-bench experts`."""

    expert_slots: tuple[int, ...] | None = option(
        None, _each(integer(1, MAX_SLOTS)), "N,N",
        "experts in memory (default: 1/8 of them, then 1/32, 1/4 and 1/2)", "sweep")
    expert_cache: tuple[int, ...] | None = option(
        None, _each(size), "SIZE,SIZE", "the same as sizes, such as 1GiB,4GiB", "sweep")
    chunk_kb: tuple[int, ...] | None = option(
        None, _each(integer(4, MAX_CHUNK_KB)), "N,N", "KiB in a piece (default: 256,64,1024)",
        "sweep")
    io_threads: tuple[int, ...] | None = option(
        None, _each(integer(1, MAX_IO_THREADS)), "N,N", "threads that read (default: 16,1,4)",
        "sweep")
    expert_prefetch: tuple[str, ...] | None = option(
        None, _each(_MODE), "A,B", "of on, off and auto (default: all)", "sweep")
    resident: str = option(
        "auto", _MODE, "on|off|auto",
        "also run with every expert in memory; auto does if they fit", "sweep")

    file: str | None = option(
        None, os.fspath, "FILE", "the text (default: Python's language reference)", "workload",
        "-f")
    prompt_tokens: int = option(512, _TOKENS, "N", "tokens to prefill", "workload")
    decode_tokens: int = option(64, _TOKENS, "N", "tokens to decode after them", "workload", "-n")
    runs: int = option(
        3, _REPEATS, "N", "rounds of all settings; a confidence interval takes 6", "workload")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.expert_slots and self.expert_cache:
            raise InputError("--expert-slots and --expert-cache conflict: give one bound")


@dataclass(frozen=True, kw_only=True)
class CombinedParams(Params):
    """The options of `pipeline-bench combined`."""

    prompt_tokens: int = option(512, integer(1, 1 << 24), "N", "in each prompt", "workload")
    decode_tokens: int = option(64, integer(1, 1 << 24), "N", "generated after it", "workload")
    runs: int = option(7, _REPEATS, "N", "alternating rounds", "workload")


@dataclass(frozen=True, kw_only=True)
class PlanParams(Params):
    """The options of `pipeline-bench plan`."""

    machine: tuple[MachineSettings, ...] = option(
        (), lambda texts: tuple(map(_machine, texts)), "SETTINGS",
        "one rank, as in 'threads=1 max-memory=1GiB link=50mbit,5ms'; the first is the head",
        "measure", repeats=True)
    step: int | None = option(
        None, integer(1, 1 << 16), "N", "layers between the cuts tried (default: an eighth of all)",
        "measure")
    decode_tokens: int = option(
        64, integer(2, 1 << 16), "N", "tokens to time in each stream", "measure", "-n")
    runs: int = option(
        3, _REPEATS, "N", "further runs of the plan and the two best splits", "measure")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 2 <= len(self.machine) <= 8:
            raise InputError("give --machine for each of 2 to 8 ranks, the head first")


@dataclass(frozen=True, kw_only=True)
class ServeParams(Params):
    """The options of `pipeline-bench serve`."""

    parts: tuple[str, ...] = option(
        ",".join(SERVE_PARTS), _each(one_of(*SERVE_PARTS)), "LIST", "what to measure", "measure")
    runs: int = option(
        10, _REPEATS, "N", "overhead: pairs of runs, through HTTP and Python", "measure")
    streams: tuple[int, ...] = option(
        "1,8", _each(integer(1, 256)), "LIST", "overhead: requests at once", "measure")
    decode_tokens: int = option(
        128, integer(2, 1 << 16), "N", "overhead: tokens in each reply", "measure", "-n")
    chats: int = option(3, _REPEATS, "N", "turns: chats to time", "measure")
    chat_tokens: int = option(
        2000, integer(100, 1 << 20), "N", "turns: tokens in a chat's first prompt", "measure")
    clients: int = option(64, integer(1, 1024), "N", "soak: clients at once", "measure")
    seconds: float = option(60, number(1, 1e7), "S", "soak: how long", "measure")
    cancels: float = option(
        0.25, number(0, 0.9), "P", "soak: the share of requests that are cancelled", "measure")
    max_growth: int = option(
        "4MiB", size, "SIZE", "soak: the growth of a rank's memory that still counts as flat",
        "measure")
    seed: int = option(0, integer(0, 1 << 62), "N", "of the prompts and the cancels", "measure")


@dataclass(frozen=True, kw_only=True)
class StreamingParams(Params):
    """The options of `pipeline-bench streaming`."""

    memory_share: float = option(
        0.5, number(0.01, 0.99), "X",
        "without --max-memory: the share of the model that all ranks together have memory for",
        "measures")
    windows: tuple[int, ...] = option(
        (2,), _each(integer(1, 1 << 16)), "N,N",
        "values of --n-layer-window to compare with one lap", "measures")
    decode_tokens: int = option(16, _TOKENS, "N", "tokens to decode in each run", "measures", "-n")
    runs: int = option(3, _REPEATS, "N", "runs of each setting, in turn", "measures")


@dataclass(frozen=True, kw_only=True)
class HostsParams(Params):
    """The options of `pipeline-bench hosts`."""

    hosts: tuple[str, ...] = option(
        (), lambda value: tuple(listed(value)), "H,H",
        "the machines in ring order, the head first, each as [USER@]HOST[=ADDRESS[:PORT]]", "hosts")
    host_file: str | None = option(None, path, "FILE", "the same, one on each line", "hosts")
    port: int = option(7000, integer(1, 65535 - MAX_RANKS), "N", "where ranks listen", "hosts")
    ssh: str = option("ssh", _command, "COMMAND", "how to log in, as in 'ssh -p 2222'", "hosts")
    program: str = option(
        "pipeline-run", _command, "COMMAND", "how each host's shell starts pipeline-run", "hosts")
    bench_program: str | None = option(
        None, _command, "COMMAND",
        "how the head's shell starts pipeline-bench (default: as --program, by that name)", "hosts")
    cluster_key: str | None = option(
        None, path, "FILE", "a key on this machine, handed to the ranks through ssh", "hosts")
    sweep: tuple[str, ...] = option(
        (), _sweeps, "FLAG=A,B",
        "try each value of a flag of pipeline-run, or of `ranks`; several multiply", "sweep",
        repeats=True)
    codecs: bool = option(
        False, switch, "",
        "run `pipeline-bench codecs` on the head, once for each setting, with the flags after --",
        "sweep")
    runs: int | None = option(
        None, _REPEATS, "N", "rounds, each over every setting (default: 3)", "sweep")
    resume: str | None = option(
        None, path, "FILE", "keep the runs in FILE, and make only those that it lacks", "sweep")
    run_timeout: float = option(
        3600, number(0.1, 1e6), "S", "seconds after which a run counts as failed", "sweep")
    output: str | None = option(
        None, path, "FILE", "keep the results so far in FILE: JSON if it ends in .json, else CSV",
        "sweep")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hosts and self.host_file:
            raise InputError("--hosts conflicts with --host-file")
        if self.codecs and self.runs:
            raise InputError("--runs conflicts with --codecs, which repeats over its --windows")
        if self.codecs and not (self.bench_program or "pipeline-run" in self.program):
            raise InputError("with this --program, --codecs also needs --bench-program")

    @property
    def rounds(self) -> int:
        return self.runs or (1 if self.codecs else 3)

    @property
    def bench_command(self) -> str:
        return self.bench_program or "pipeline-bench".join(self.program.rsplit("pipeline-run", 1))

    @property
    def settings(self) -> list[dict[str, str]]:
        """Each is a value for every swept flag, whose name has no leading dashes."""
        axes = _axes(self.sweep)
        return [dict(zip(axes, one, strict=True)) for one in itertools.product(*axes.values())]


@dataclass(frozen=True, kw_only=True)
class DeviceParams(Params):
    """The options of `pipeline-bench device`."""

    time_limit: float = option(
        465, number(10, 1e6), "S", "seconds after which whatever is left is skipped", "measure")
    output: str = option("pipeline-device.json", path, "FILE", "the JSON report", "measure")


@dataclass(frozen=True, kw_only=True)
class ImageParams(Params):
    """The options of `pipeline-bench image`."""

    width: int = option(1024, integer(64, 8192), "N", "of the pictures, in pixels", "measure")
    height: int = option(768, integer(64, 8192), "N", "of the pictures, in pixels", "measure")
    runs: int = option(
        6, _REPEATS, "N", "runs of each side; a confidence interval takes 6", "measure")


@dataclass(frozen=True, kw_only=True)
class TypesParams(Params):
    """The options of `pipeline-bench types`."""

    weights: int = option(
        "256MiB", size, "SIZE", "of each type; several times the processor's cache", "measure")
    runs: int = option(
        31, _REPEATS, "N", "runs of each type; a confidence interval takes 6", "measure")


@dataclass(frozen=True, kw_only=True)
class EmbedParams(Params):
    """The options of `pipeline-bench embed`."""

    passages: int = option(1000, integer(1, 1 << 20), "N", "of 10 to 60 words each", "measure")
    runs: int = option(
        7, _REPEATS, "N", "runs of each side; a confidence interval takes 6", "measure")
# fmt: on
