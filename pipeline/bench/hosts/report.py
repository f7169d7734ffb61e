"""The report of `pipeline-bench hosts`."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median
from typing import Any

from rich.table import Table

from pipeline.bench.output import Report, csv_text, table

_TIMINGS = ("load_s", "prefill_tokens_per_s", "decode_tokens_per_s")
_COUNTS = ("prompt_tokens", "tokens", "layers", "activation_bytes_sent", "peak_rss_bytes")
_HEADERS = ("runs", "layers", "load s", "prefill tokens/s", "decode tokens/s", "decode range")


Setting = dict[str, str]  # values by flag, which has no leading dashes


@dataclass(frozen=True)
class Run:
    """One setting in one round: its result, or why it has none."""

    setting: Setting
    round: int
    result: dict[str, Any] | None  # what the head printed for --json
    error: str | None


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
            run.setting
            | {"round": run.round, "error": run.error}
            | (figures(run.result) if run.result else {})
            for run in self.runs
        ]
        return csv_text([*self.runs[0].setting, "round", *_TIMINGS, *_COUNTS, "error"], rows)

    def parts(self) -> Iterator[Table]:
        """Medians, of the runs that ended well."""
        groups: dict[tuple[str, ...], list[Run]] = {}
        for run in self.runs:
            groups.setdefault(tuple(run.setting.values()), []).append(run)
        rows = []
        for values, group in groups.items():
            good = [figures(run.result) for run in group if run.result]
            cells = [""] * (len(_HEADERS) - 1)
            if good:
                decode = [one["decode_tokens_per_s"] for one in good]
                cells = [
                    ", ".join(dict.fromkeys(one["layers"] for one in good)),
                    *(f"{median(one[name] for one in good):.1f}" for name in _TIMINGS),
                    f"{min(decode):.1f} to {max(decode):.1f}" if len(good) > 1 else "",
                ]
            error = next((run.error for run in group if run.error), "")
            rows.append([*values, f"{len(good)} of {len(group)}", *cells, error])
        swept = self.runs[0].setting
        yield table([*swept, *_HEADERS, "error"], rows, left=[*swept, "error"])
