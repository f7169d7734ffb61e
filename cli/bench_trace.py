"""pipeline-bench trace: where a traced run's time went."""

import argparse
import json
import os
import shutil
from dataclasses import asdict

from pipeline.errors import InputError
from pipeline.options import number

from .bench_output import print_rich
from .flags import Commands, new_command

_EXAMPLES = """examples:
  trace a run, then read it:
    pipeline-run -m model.gguf --local 3 -p "Why is the sky blue?" --trace run.json
    pipeline-bench trace run.json
  a tenth of a second of it, as an image:
    pipeline-bench trace run.json --from 0.5 --to 0.6 --plot gantt.png
"""


def add_command(commands: Commands) -> None:
    about = "show where the time went in a file from --trace, with a Gantt chart"
    parser = new_command(commands, "trace", _trace, about, _EXAMPLES)
    add = parser.add_argument
    add("file", metavar="FILE", help="the trace")
    add("--from", dest="start", metavar="S", default=0, help="start S seconds into the trace")
    add("--to", dest="end", metavar="S", help="end S seconds into the trace")
    add("--plot", metavar="FILE", help="also draw the chart in a .png, .svg or .pdf")
    add("--json", action="store_true", help="print one JSON object instead of tables and chart")


def _seconds(flag: str, value: str) -> float:
    try:
        return float(number(0, 1e9)(value))
    except InputError as error:
        raise InputError(f"{flag}: {error}") from None


def _trace(flags: argparse.Namespace) -> None:
    start = _seconds("--from", flags.start)
    end = None if flags.end is None else _seconds("--to", flags.end)
    if end is not None and end <= start:
        raise InputError(f"--to {end:g} must be later than --from {start:g}")

    # Imported late, so that --help and a bad flag need not wait for numpy.
    from pipeline.bench.output import check_plot_path, save_figure
    from pipeline.bench.trace.read import read_trace
    from pipeline.bench.trace.summary import summarise
    from pipeline.bench.trace.terminal import as_gantt, as_tables
    from pipeline.bench.trace.timeline import make_timeline

    if flags.plot is not None:
        check_plot_path(flags.plot, "--plot")
        if os.path.realpath(flags.plot) == os.path.realpath(flags.file):
            raise InputError("--plot names the trace itself")
    timeline = make_timeline(read_trace(flags.file), start, end)
    summary = summarise(timeline)
    if flags.plot is not None:
        from pipeline.bench.trace.plot import draw_gantt

        save_figure(draw_gantt(timeline), flags.plot)
    if flags.json:
        print(json.dumps(asdict(summary)))
    else:
        print_rich(as_tables(summary))
        print_rich(as_gantt(timeline, min(shutil.get_terminal_size((100, 0)).columns, 200)))
