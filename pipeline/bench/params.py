"""Each bench's own options, beside those of the ring that it measures."""

from dataclasses import dataclass

from pipeline.options import Params, number, option, path, switch

STDOUT = "-"


# fmt: off
@dataclass(frozen=True, kw_only=True)
class OutputParams(Params):
    """The forms in which a bench gives its report. With none, it prints tables."""

    json: bool = option(False, switch, "", "print the report as JSON", "output")
    csv: str | None = option(
        None, path, "FILE", "print the report as CSV, or write that in FILE", "output", bare=STDOUT)
    plot: str | None = option(None, path, "FILE", "also draw it in a .png, .svg or .pdf", "output")


@dataclass(frozen=True, kw_only=True)
class DeviceParams(Params):
    """The options of `pipeline-bench device`."""

    time_limit: float = option(
        465, number(10, 1e6), "S", "seconds after which whatever is left is skipped", "measure")
    output: str = option("pipeline-device.json", path, "FILE", "the JSON report", "measure")
# fmt: on
