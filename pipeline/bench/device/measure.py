"""The stages of `pipeline-bench device`, each within its share of the time limit.

Only child processes touch the device, and one that passes its deadline is killed. So neither a slow
device, nor a kernel that hangs, nor a driver that crashes can keep the report from being written.
"""

import platform
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from statistics import median
from typing import Any, NamedTuple

from rich.console import RenderableType

from pipeline.bench.output import Progress, Report, table
from pipeline.bench.params import DeviceParams
from pipeline.bench.process import DeadlinePassed, Subprocess
from pipeline.bench.workloads import DECODE, PREFILL
from pipeline.errors import InputError, PipelineError
from pipeline.kernels.gpu.attention import AttentionKind
from pipeline.kernels.gpu.cases import cases_for, every_need
from pipeline.kernels.gpu.device import Device
from pipeline.kernels.gpu.experts import Routed
from pipeline.kernels.gpu.ops import GpuOps, compare
from pipeline.kernels.gpu.products import Types
from pipeline.kernels.gpu.recurrent import ScanKind
from pipeline.kernels.gpus import auto_choices, gpu_of
from pipeline.params import ContextParams
from pipeline.system.memory import free_memory

from .kernels import KernelCase, attention_spec, kernel_cases, time_copy, time_kernel
from .models import (
    LLAMA_2_7B,
    QWEN3_30B_A3B,
    ModelShape,
    growing_sizes,
    layers_that_fit,
    time_model,
)

FORMAT_VERSION = 1
PASSED, MEASURED, FAILED, SKIPPED = "passed", "measured", "failed", "skipped"
# The shares of the time limit by which these stages end. The models share the rest.
_CHECKS_END, _KERNELS_END = 0.4, 0.58
_OF_THE_MODELS = Types(("Q4_0",)), Types(("Q6_K",)), Types(("F32",)), Routed("F32"), Routed("Q4_0")
_PROCESS = "The process on the device"


@dataclass
class Item:
    """One check or measurement. A figure that was not measured is None."""

    name: str
    status: str = SKIPPED
    reason: str = "the run ended before it"  # why it failed or was skipped


@dataclass
class Timing(Item):
    """One call of an op, or one copy of memory."""

    kernels: list[str] | None = None  # what the call launches
    seconds: float | None = None  # the median of `runs`
    runs: list[float] | None = None
    bytes: int | None = None  # that the call must read, and for a copy also write
    operations: int | None = None  # multiplications and additions
    working_set_bytes: int | None = None  # what the calls go through before they repeat
    bytes_per_s: float | None = None
    bandwidth_share: float | None = None


@dataclass
class ModelSpeed(Item):
    """Decode or prefill of one model, for exactly the layers and tokens that are stated."""

    layers: int | None = None
    tokens: int | None = None
    tokens_per_s: float | None = None  # the median of `runs`
    runs: list[float] | None = None
    bytes_per_token: int | None = None  # for decode
    bandwidth_share: float | None = None
    cuts: list[str] = field(default_factory=list)  # how it falls short of the full measurement


@dataclass(frozen=True, kw_only=True)
class DeviceReport(Report):
    """The report, which lists every item from the start. Each is filled in at its turn."""

    format_version: int = FORMAT_VERSION
    release: str
    host: str
    device: dict[str, Any]
    time_limit_s: float
    seconds: float = 0.0
    checks: list[Item]
    bandwidth: Timing
    kernels: list[Timing]
    models: list[ModelSpeed]

    def failure(self) -> str:
        if failed := [item.name for item in self._items() if item.status == FAILED]:
            return f"{len(failed)} of the report's items failed, the first being {failed[0]}"
        return "" if any(c.status == PASSED for c in self.checks) else "no check could be finished"

    def parts(self) -> Iterator[RenderableType]:
        """Of the kernels, only those of the two models. The JSON has the other weight types."""
        yield "{name}: {model}, {driver}".format(**self.device)
        for title, items in ("Checks against the CPU", self.checks), ("Kernels", self.kernels):
            counts = Counter(item.status for item in items)
            yield f"{title}: {', '.join(f'{n} {status}' for status, n in counts.items())}."
        if rate := self.bandwidth.bytes_per_s:
            yield f"Memory bandwidth, by a copy: {rate / 1e9:.1f} GB/s."
        rows = [
            [one.name, f"{one.seconds * 1e6:,.1f} us", _share(one.bandwidth_share), ""]
            for one in self.kernels
            if one.seconds and ("Q4_0" in one.name or not one.name.startswith("product"))
        ]
        for one in self.models:
            speed = f"{one.tokens_per_s:,.1f} tokens/s" if one.tokens_per_s else one.status
            notes = one.reason if one.status == SKIPPED else "; ".join(one.cuts)
            rows.append([one.name, speed, _share(one.bandwidth_share), notes])
        yield table(["", "Measured", "Of bandwidth", "Cut short"], rows, left=["", "Cut short"])
        yield from (f"{i.name} FAILED: {i.reason}" for i in self._items() if i.status == FAILED)

    def _items(self) -> list[Item]:
        return [*self.checks, self.bandwidth, *self.kernels, *self.models]


def _share(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


class Suite(NamedTuple):
    """What is checked and timed."""

    needs: tuple[object, ...] = tuple(every_need())  # beside those of the models
    models: tuple[ModelShape, ...] = (LLAMA_2_7B, QWEN3_30B_A3B)
    decode_tokens: int = 128
    prompt_tokens: int = 512
    depth: int = 4096  # cached positions, where attention alone is timed
    working_set: int = 512 << 20  # bytes, which is well beyond a GPU's cache


def measure_device(
    params: ContextParams, options: DeviceParams, progress: Progress
) -> Iterator[DeviceReport]:
    """Yields the report after each stage, and when it is interrupted."""
    yield from _DeviceBench(params, options.time_limit, progress, Suite()).run()
    progress(f"The report is in {options.output}.")


class _DeviceBench:
    """One run of the bench. Making it opens the device, and refuses one that is not there."""

    def __init__(
        self, params: ContextParams, limit_s: float, progress: Progress, suite: Suite
    ) -> None:
        self._began, self._limit_s = time.monotonic(), limit_s
        self._progress, self._suite = progress, suite
        with Subprocess(_PROCESS) as process:
            about = process.call(_describe, params, deadline=self._began + limit_s)
        self._params = replace(params, device=about["name"])
        self._free_memory = about["free_memory"]
        attention = [AttentionKind.of(attention_spec(model)) for model in suite.models]
        self._needs = {_name_of(need): need for need in (*_OF_THE_MODELS, *attention, *suite.needs)}
        self._checks = {name: Item(name) for name in self._needs}
        self._bandwidth = Timing("copy")
        cases = kernel_cases(suite.models, suite.prompt_tokens, suite.depth)
        self._kernels = [(case, Timing(case.name)) for case in cases]
        self._speeds = {
            model: {phase: ModelSpeed(f"{model.name} {phase}") for phase in (DECODE, PREFILL)}
            for model in suite.models
        }
        self._report = DeviceReport(
            release=version("pipeline-run"),
            host=f"{platform.platform()}, Python {platform.python_version()}",
            device=about,
            time_limit_s=limit_s,
            checks=list(self._checks.values()),
            bandwidth=self._bandwidth,
            kernels=[timing for _, timing in self._kernels],
            models=[speed for speeds in self._speeds.values() for speed in speeds.values()],
        )

    def run(self) -> Iterator[DeviceReport]:
        """A stage that ends early leaves its time to the next, and at last to skipped checks."""
        checks, kernels, models = self._run_checks, self._time_kernels, self._time_models
        for stage, end in (checks, _CHECKS_END), (kernels, _KERNELS_END), (models, 1), (checks, 1):
            try:
                stage(self._began + end * self._limit_s)
            finally:
                yield replace(self._report, seconds=time.monotonic() - self._began)

    def _run_checks(self, deadline: float) -> None:
        with Subprocess(_PROCESS) as process:
            for name, check in self._checks.items():
                if check.status == SKIPPED:
                    with self._attempt(check, deadline, PASSED):
                        process.call(_check, self._params, self._needs[name], deadline=deadline)

    def _time_kernels(self, deadline: float) -> None:
        passed = {name for name, check in self._checks.items() if check.status == PASSED}
        working_set = min(self._suite.working_set, self._free_memory // 4)
        with Subprocess(_PROCESS) as process:
            for case, timing in (None, self._bandwidth), *self._kernels:
                if case and _name_of(case.need) not in passed:
                    timing.reason = f"the check of {_name_of(case.need)} had not passed"
                    continue
                with self._attempt(timing, deadline):
                    fields = process.call(_time, self._params, working_set, case, deadline=deadline)
                    vars(timing).update(fields, seconds=median(fields["runs"]))
                    timing.bytes_per_s = fields["bytes"] / median(fields["runs"]) or None
                    timing.bandwidth_share = self._share(timing.bytes_per_s)

    def _time_models(self, end: float) -> None:
        for done, (model, speeds) in enumerate(self._speeds.items()):
            now = time.monotonic()
            deadline = now + (end - now) / (len(self._speeds) - done)
            most = layers_that_fit(model, self._free_memory)
            for speed in speeds.values():
                speed.reason = "the device has no memory for one layer"
            for layers in growing_sizes(1, most, deadline):
                if not self._time_layers(model, layers, most, deadline):
                    break

    def _time_layers(self, model: ModelShape, layers: int, most: int, deadline: float) -> bool:
        """Whether both phases were measured. Their figures replace those of fewer layers."""
        tokens = {DECODE: self._suite.decode_tokens, PREFILL: self._suite.prompt_tokens}
        ends = {DECODE: (time.monotonic() + 2 * deadline) / 3, PREFILL: deadline}
        with Subprocess(_PROCESS) as process:
            for phase, speed in self._speeds[model].items():
                with self._attempt(speed, deadline, note=f", {layers} of {model.layers} layers"):
                    run = self._params.device, model, layers, phase, tokens[phase], ends[phase]
                    fields = process.call(time_model, *run, deadline=deadline)
                    vars(speed).update(fields, tokens_per_s=median(fields["runs"]))
                    if speed.tokens_per_s and speed.bytes_per_token:
                        rate = speed.tokens_per_s * speed.bytes_per_token
                        speed.bandwidth_share = self._share(rate)
                    if layers < model.layers:
                        short_of = "memory" if layers == most else "time"
                        speed.cuts.insert(0, f"{layers} of {model.layers} layers, for {short_of}")
        return all(speed.layers == layers for speed in self._speeds[model].values())

    def _share(self, bytes_per_s: float | None) -> float | None:
        bandwidth = self._bandwidth.bytes_per_s
        return bytes_per_s / bandwidth if bytes_per_s and bandwidth else None

    @contextmanager
    def _attempt(
        self, item: Item, deadline: float, success: str = MEASURED, note: str = ""
    ) -> Iterator[None]:
        """Notes in the item how the block ended. Running out of time undoes no earlier result."""
        if time.monotonic() < deadline:
            self._progress(f"{'Checking' if success == PASSED else 'Timing'} {item.name}{note}")
        try:
            yield
        except DeadlinePassed as error:
            if item.status == SKIPPED:
                item.reason = str(error)
        except PipelineError as error:
            item.status, item.reason = FAILED, str(error)
        else:
            item.status, item.reason = success, ""


def _name_of(need: object) -> str:
    match need:
        case Types(names):
            return f"products of {' and '.join(names)}"
        case Routed(kind):
            return f"experts of {kind}"
        case AttentionKind(cache, dim, latent, group):
            return f"attention, {cache} cache, heads of {dim}, latent {latent}, groups of {group}"
        case ScanKind():
            return f"{need.rule} scan, keys of {need.key_dim}"
    return str(need)


# The rest runs in the child processes.


def _open(params: ContextParams) -> Device:
    if gpu := gpu_of(params):
        return gpu.device
    problem = auto_choices()[1] if params.device == "auto" else "--device cpu names none"
    raise InputError(f"there is no GPU to measure: {problem or 'see pipeline-ctl devices'}")


def _describe(params: ContextParams) -> dict[str, Any]:
    """Without its identity, since the report is meant to be passed on."""
    if params.uses_torch:
        raise InputError(f"--device {params.device} runs the torch ops, and not our kernels")
    device = _open(params)
    limits = free_memory().values() if device.info.shares_memory else ()
    about = device.info._asdict() | {"free_memory": min([device.free_memory(), *limits])}
    del about["identity"]
    return about


def _check(params: ContextParams, need: object) -> None:
    """The start-up check, whether or not it has passed here before."""
    ops = GpuOps(_open(params), checked=False)
    for case in cases_for(need):
        compare(ops, case)


def _time(params: ContextParams, working_set: int, case: KernelCase | None) -> dict[str, Any]:
    device = _open(params)
    return time_kernel(device, working_set, case) if case else time_copy(device, working_set)
