"""Runs workloads with llama.cpp's own benchmark programs, under the settings that suit it best."""

import contextlib
import json
import logging
import os
import re
import socket
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import NamedTuple

from pipeline.address import Address
from pipeline.bench.params import SpeedParams
from pipeline.bench.process import Child, Usage
from pipeline.bench.workloads import FIRST_TOKEN, Sample, Workload
from pipeline.cluster.launch.shapers import Shapers
from pipeline.errors import InputError, PipelineError
from pipeline.params.study import LinkShape

log = logging.getLogger(__name__)

BATCHED_BENCH, BENCH, SERVER = "llama-batched-bench", "llama-bench", "ggml-rpc-server"
_EARLIER_NAMES = {SERVER: "rpc-server"}
_SERVER_START_S = 30
_SECOND_PORT_OFFSET = 1000
_TABLE_HEADER = re.compile(r"\|\s*PP\s*\|")
_PROGRESS = re.compile(r"llama-bench: benchmark \S+ (.*)")

Settings = tuple[str, ...]  # flags that change llama.cpp's speed but not its work
# The share of the best speed, in some measure, that keeps settings in after each round.
_BARS = (0.8, 0.95, 1.0)
_SPLIT_TENSORS = ("-sm", "tensor")
# The output matrix on the client, as ours is on the head, so that no logits cross a slow link.
_OUTPUT_ON_CLIENT = ("-ot", r"^(output|token_embd)\.weight$=CPU")


class LlamaRun(NamedTuple):
    """One run of llama.cpp: its figures, its commands, and what each process used."""

    sample: Sample
    commands: list[str]  # the servers', then the client's
    usages: list[Usage]  # in the same order


def find_programs(folder: Path, workloads: list[Workload], rpc: bool) -> dict[str, Path]:
    """The programs that these workloads need, from a checkout, its build or its bin folder."""
    names = {_client(workload) for workload in workloads} | ({SERVER} if rpc else set())
    programs = {}
    for name in sorted(names):
        paths = [
            (folder / below / spelling).absolute()
            for below in (".", "bin", "build/bin")
            for spelling in (name, _EARLIER_NAMES.get(name, name))
        ]
        found = [path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)]
        if not found:
            option = " with -DGGML_RPC=ON" if name == SERVER else ""
            raise InputError(
                f"--against: there is no {name} in {folder}, or in its bin or build/bin. "
                f"Name a folder where llama.cpp was built{option}."
            )
        programs[name] = found[0]
    return programs


@dataclass(frozen=True)
class LlamaCpp:
    """A build of llama.cpp, set up to do the same work as our ring."""

    programs: dict[str, Path]
    model: Path
    threads: int  # of each process
    cache_type: str
    servers: int  # 0 for one plain process
    link: LinkShape | None
    timeout_s: float

    def run(self, workload: Workload, settings: Settings) -> LlamaRun:
        """Every process starts and ends here, so none is left to disturb the other side's run."""
        with contextlib.ExitStack() as stack:
            started = [self._start_server(stack) for _ in range(self.servers)]
            servers, endpoints = [one for one, _ in started], [address for _, address in started]
            shapers = stack.enter_context(Shapers(self.link)) if self.link else None
            if shapers:
                endpoints = [shapers.front(address) for address in endpoints]
                shapers.set_shaping(False)  # the client sends the weights over these links first

            def follow(line: str) -> None:
                if shapers and (timed := _starts_timed_part(line)) is not None:
                    shapers.set_shaping(timed)

            # Servers that split tensors would otherwise connect to each other, around the proxies.
            variables = {"GGML_RPC_NO_COMM": "1"} if shapers else {}
            client = _start(stack, [*self._command(workload, endpoints), *settings], variables)
            usage = client.finish(self.timeout_s, follow)
            sample = _read_sample(client, workload)
            if servers:
                _check_placement(client, endpoints)
            commands = [child.command for child in (*servers, client)]
            return LlamaRun(sample, commands, [*(server.stop() for server in servers), usage])

    def _start_server(self, stack: contextlib.ExitStack) -> tuple[Child, Address]:
        address = _free_address()
        flags = f"-H {address.host} -p {address.port} -t {self.threads}"
        server = _start(stack, [str(self.programs[SERVER]), *flags.split()], {})
        server.await_port(address.port, _SERVER_START_S)
        return server, address

    def _command(self, workload: Workload, endpoints: list[Address]) -> list[str]:
        flags = f"-t {self.threads} -ctk {self.cache_type} -ctv {self.cache_type}"
        if workload.kind == "depth":
            # It fills its cache for the prompt's test, and restores that for the decode test.
            flags += f" -d {workload.depth} -p {workload.prompt} -n {workload.generate}"
            flags += " -r 1 -o jsonl --progress" + (" -v" if endpoints else "")
        else:
            flags += f" -npp {workload.prompt} -ntg {workload.generate} -npl {workload.streams}"
            flags += f" -c {workload.streams * workload.positions}"
            flags += " -lv 4" if endpoints else ""
        # Without servers, no layer may go to a GPU that the build happens to support.
        flags += f" -ngl 999 --rpc {','.join(map(str, endpoints))}" if endpoints else " -ngl 0"
        return [str(self.programs[_client(workload)]), "-m", str(self.model), *flags.split()]


def _client(workload: Workload) -> str:
    """Only the first can start from a depth; only the second times decode after its prompt."""
    return BENCH if workload.kind == "depth" else BATCHED_BENCH


def _free_address() -> Address:
    """Servers that split tensors also meet on a second port, so that one must be free too."""
    for _ in range(100):
        with (
            socket.create_server(("127.0.0.1", 0)) as probe,
            contextlib.suppress(OSError, OverflowError),
            socket.create_server(("127.0.0.1", probe.getsockname()[1] + _SECOND_PORT_OFFSET)),
        ):
            return Address(*probe.getsockname())
    raise PipelineError("There is no free port for an RPC server.")


def _start(stack: contextlib.ExitStack, command: list[str], variables: dict[str, str]) -> Child:
    child = stack.enter_context(Child(command, variables))
    log.debug("Running %s", child.command)
    return child


def _starts_timed_part(line: str) -> bool | None:
    """Whether what follows this line of the client's is timed. None if the line does not say."""
    if progress := _PROGRESS.search(line):
        return progress[1].startswith(("prompt run", "generation run"))
    return True if _TABLE_HEADER.search(line) else None


def _read_sample(client: Child, workload: Workload) -> Sample:
    read = _times_from_json if workload.kind == "depth" else _times_from_table
    try:
        return workload.sample(*read(client.lines, workload))
    except (ValueError, LookupError, TypeError, ZeroDivisionError):
        raise client.failure("printed no usable result") from None


def _times_from_json(lines: list[str], workload: Workload) -> tuple[float, float]:
    tests = [json.loads(line) for line in lines if line.startswith("{") and "avg_ns" in line]
    seconds = {(test["n_prompt"], test["n_gen"]): test["avg_ns"] / 1e9 for test in tests}
    return seconds[workload.prompt, 0], seconds[0, workload.generate]


def _times_from_table(lines: list[str], workload: Workload) -> tuple[float, float]:
    """The table, not JSON, as its header marks the end of loading. Its rates have more digits."""
    rows = [[cell.strip() for cell in line.split("|")[1:]] for line in lines if line.count("|") > 8]
    row = dict(zip(rows[0], rows[-1], strict=True))
    prefill_s = workload.streams * workload.prompt / float(row["S_PP t/s"])
    decoded = workload.streams * workload.generate
    return prefill_s, decoded / float(row["S_TG t/s"]) if decoded else 0.0


def _check_placement(client: Child, endpoints: list[Address]) -> None:
    """llama.cpp falls back to its own CPU when a server is out of reach, and still succeeds."""
    output = "\n".join(client.lines)
    # A server is named with its share of the layers, or as part of the device that splits tensors.
    shares = [rf"\[{name}\] model buffer|- device .*\({name}\)" for name in map(str, endpoints)]
    if not all(re.search(sign, output) for sign in [r"offloaded (\d+)/\1 layers", *shares]):
        raise client.failure("did not put all the layers on its RPC servers, with some on each")


def candidates(
    workload: Workload, params: SpeedParams, rpc: bool, cache_type: str, slow: bool = False
) -> list[Settings]:
    """`slow` says that the links are."""
    flash = [params.against_flash_attn] if params.against_flash_attn else ["on", "off"]
    if cache_type == "q8_0":
        flash = ["on"]  # llama.cpp quantises its values only with it
    # Servers overlap on a prompt only in small batches. A fill is too slow to try two sizes.
    sizes = {
        "prompt": [32, 128] if rpc else [512, 128],
        "depth": [64 if rpc else 512],
        "streams": [512],
    }[workload.kind]
    if params.against_ubatch:
        sizes = [params.against_ubatch]
    caches: list[Settings] = [("-kvu",), ("-no-kvu",)] if workload.kind == "streams" else [()]

    found: list[Settings] = []
    if params.against_split != "tensor":
        for mode in flash:
            same = [("-fa", mode, "-ub", str(size), *cache) for size in sizes for cache in caches]
            found += [*same, (*same[0], *_OUTPUT_ON_CLIENT)] if slow else same
    # A split by tensor crosses the links twice in every layer, which is hopeless on slow ones.
    worth_trying = rpc and "on" in flash and not slow and not params.against_split
    if worth_trying or params.against_split == "tensor":
        size = params.against_ubatch or 512
        found.append(("-fa", "on", "-ub", str(size), *caches[0], *_SPLIT_TENSORS))
    return found


class Tuner:
    """llama.cpp's runs of one workload under each of the settings that may be its best.

    No setting wins on every model and machine, so all are run, and the slower ones drop out over
    the first rounds. Each measure is credited to the remaining settings with the best median.
    """

    def __init__(self, workload: Workload, to_try: list[Settings], llama: LlamaCpp) -> None:
        self.runs: dict[Settings, list[LlamaRun]] = {}
        self._workload, self._llama = workload, llama
        self._left = list(to_try)
        self._rounds = 0

    def run_round(self) -> None:
        for settings in list(self._left):
            try:
                run = self._llama.run(self._workload, settings)
            except PipelineError as error:
                # Only some builds and models can split tensors; everything else has to work.
                if settings[-2:] != _SPLIT_TENSORS or settings in self.runs or not self.runs:
                    raise
                log.warning("Leaving out llama.cpp's split by tensor: %s", error)
                self._left.remove(settings)
            else:
                self.runs.setdefault(settings, []).append(run)
        bar = _BARS[min(self._rounds, len(_BARS) - 1)]
        self._rounds += 1
        bars = {m: bar * self._speed(self.winner(m), m) for m in self._workload.measures}
        self._left = [s for s in self._left if any(self._speed(s, m) >= bars[m] for m in bars)]

    def winner(self, measure: str) -> Settings:
        """The best of the settings that ran in every round."""
        return max(self._left, key=lambda settings: self._speed(settings, measure))

    def values(self, settings: Settings, measure: str) -> list[float]:
        return [run.sample[measure] for run in self.runs[settings]]

    def _speed(self, settings: Settings, measure: str) -> float:
        value = median(self.values(settings, measure))
        return 1 / value if measure == FIRST_TOKEN else value
