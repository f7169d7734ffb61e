"""A sweep's runs as JSON, as CSV and as a table."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from statistics import median

from rich.table import Table

from pipeline.bench.output import csv_text, table

from .params import Host
from .sweep import Run, figures

_FIGURES = (
    *("load_s", "prefill_tokens_per_s", "decode_tokens_per_s", "prompt_tokens", "tokens"),
    *("layers", "activation_bytes_sent", "peak_rss_bytes"),
)
_HEADERS = ("runs", "layers", "load s", "prefill tokens/s", "decode tokens/s", "decode range")


def as_json(hosts: Sequence[Host], runs: Sequence[Run]) -> str:
    machines = [{"login": host.login, "address": str(host.address)} for host in hosts]
    return json.dumps({"hosts": machines, "runs": [asdict(run) for run in runs]}) + "\n"


def as_csv(swept: Sequence[str], runs: Sequence[Run]) -> str:
    rows = [
        run.setting
        | {"round": run.round, "error": run.error}
        | (figures(run.result) if run.result else {})
        for run in runs
    ]
    return csv_text([*swept, "round", *_FIGURES, "error"], rows)


def as_table(swept: Sequence[str], runs: Sequence[Run]) -> Table:
    """Medians, of the runs that ended well."""
    groups: dict[tuple[str, ...], list[Run]] = {}
    for run in runs:
        groups.setdefault(tuple(run.setting.values()), []).append(run)
    rows = []
    for values, group in groups.items():
        good = [figures(run.result) for run in group if run.result]
        cells = [""] * (len(_HEADERS) - 1)
        if good:
            decode = [one["decode_tokens_per_s"] for one in good]
            cells = [
                ", ".join(dict.fromkeys(one["layers"] for one in good)),
                *(f"{median(one[name] for one in good):.1f}" for name in _FIGURES[:3]),
                f"{min(decode):.1f} to {max(decode):.1f}" if len(good) > 1 else "",
            ]
        error = next((run.error for run in group if run.error), "")
        rows.append([*values, f"{len(good)} of {len(group)}", *cells, error])
    return table([*swept, *_HEADERS, "error"], rows, left=[*swept, "error"])
