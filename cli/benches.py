"""The commands of pipeline-bench. Each imports its code late, so that --help needs no numpy."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from pipeline import ContextParams
from pipeline.bench.params import DeviceParams

from .bench_command import Bench, Options
from .flags import Commands

if TYPE_CHECKING:
    from pipeline.bench.output import Progress, Report


def _device(params: DeviceParams, ring: Options, progress: Progress) -> Iterator[Report]:
    from pipeline.bench.device.measure import measure_device

    return measure_device(ContextParams.of(model="random", **ring), params, progress)


DEVICE = Bench(
    "device",
    _device,
    DeviceParams,
    about="check a GPU against the CPU, time its kernels and two models, and write a report",
    usage="[--device NAME] [--output FILE] ...",
    examples="""examples:
  the GPU that pipeline-run would take; no model or network is needed:
    pipeline-bench device
""",
    ring=["device"],
)


def add_command(commands: Commands) -> None:
    DEVICE.add_to(commands)
