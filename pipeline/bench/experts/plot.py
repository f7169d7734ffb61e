"""A bar for each setting: where the time goes in prefill and in decode, and what decode reads."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from pipeline.bench.output import PLOT_STYLE

from .measure import BASE, RESIDENT, WHOLE, ExpertsReport, Phase

STYLE = PLOT_STYLE | {"font.size": 9, "axes.axisbelow": True}


@matplotlib.rc_context(STYLE)
def draw(report: ExpertsReport) -> Figure:
    rows = report.rows
    groups = [BASE if r.setting.varies in (RESIDENT, WHOLE) else r.setting.varies for r in rows]
    places = np.cumsum([1, *(1 if a == b else 1.5 for a, b in pairwise(groups))])
    figure = Figure(figsize=(11, 1.9 + 0.36 * places[-1]), dpi=130, layout="constrained")
    FigureCanvasAgg(figure)
    prefill, decode, reads = figure.subplots(1, 3, sharey=True)
    _times(prefill, places, [row.prefill for row in rows], 1)
    _times(decode, places, [row.decode for row in rows], 1000 / report.decode_tokens)
    prefill.set_xlabel(f"seconds to prefill {report.prompt_tokens} tokens")
    decode.set_xlabel("ms to decode a token")
    bars = reads.barh(places, [row.decode.bytes_per_token / 1e6 for row in rows], color="#999999")
    reads.bar_label(bars, [f"{row.decode.hit_rate:.0%} hits" for row in rows], padding=3)
    reads.set_xlabel("MB read to decode a token")
    for axes in prefill, decode, reads:
        axes.grid(axis="x")
        axes.margins(x=0.25)
    prefill.set_yticks(places, [row.setting.label() for row in rows])
    prefill.set_ylim(places[-1] + 0.7, 0.3)
    figure.legend(*prefill.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.suptitle(f"{Path(report.model).name[:100]}\nbase: {report.describe_base()}")
    return figure


def _times(axes: Axes, places: Any, phases: Sequence[Phase], scale: float) -> None:
    """Reading and repacking go on beside the computing thread, so they have thin bars below it."""
    total, wait, read, repack = (
        scale * np.array([getattr(phase, name) for phase in phases])
        for name in ("seconds", "wait_s", "read_s", "repack_s")
    )
    axes.barh(places - 0.17, total - wait, 0.46, color="#0072B2", label="compute")
    bars = axes.barh(places - 0.17, wait, 0.46, total - wait, color="#D55E00", label="wait")
    axes.barh(places + 0.16, read, 0.14, color="#555555", label="read, alongside")
    axes.barh(places + 0.32, repack, 0.14, color="#5BBF9A", label="repack (CPU time), alongside")
    axes.bar_label(bars, [f"{phase.tokens_per_s:.1f}/s" for phase in phases], padding=3)
