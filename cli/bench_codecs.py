"""pipeline-bench codecs: its flags, its progress, and where its rows go."""

import argparse
import contextlib
import logging
import os
from typing import TYPE_CHECKING

from pipeline import ContextParams, InputError, PipelineError
from pipeline.bench.codecs.params import CodecsParams

from .bench_output import print_rich, progress_line
from .flags import Commands, add_options, given, new_command
from .text_files import LongText

if TYPE_CHECKING:
    from pipeline.bench.codecs.rows import Row

log = logging.getLogger("pipeline")

_EXAMPLES = """examples:
  every datatype at three cuts, with a plot:
    pipeline-bench codecs -m model.gguf -f wiki.txt --local 4 --windows 8 --plot quality.png
  some datatypes, as JSON:
    pipeline-bench codecs -m model.gguf -f wiki.txt --local 4 --windows 8 --json \\
        --comm-datatype q4_0,rot4,sparse --comm-sparse-percentage 10,25,50
  where one cut hurts least:
    pipeline-bench codecs -m model.gguf -f wiki.txt --local 2 --windows 8 --cuts 2-28:2 \\
        --comm-datatype q4_0,rot4 --plot cuts.png
"""
_STDOUT = "-"
_LISTS = ("comm_datatype", "comm_sparse_percentage")  # which a ring takes one at a time


def add_command(commands: Commands) -> None:
    about = "measure the bits, perplexity, KL divergence and speed of wire datatypes"
    usage = "-m MODEL -f TEXT (--local N | --peers H:P,H:P) [--comm-datatype A,B] ..."
    codecs = new_command(commands, "codecs", _codecs, about, _EXAMPLES, usage)
    add_options(codecs, CodecsParams)
    output = codecs.add_argument_group("output")
    output.add_argument("--json", action="store_true", help="print a JSON list of rows")
    output.add_argument(
        "--csv", nargs="?", const=_STDOUT, metavar="FILE", help="write CSV there, or print it"
    )
    output.add_argument(
        "--plot", metavar="FILE", help="draw KL against bits, or the cut: .png, .svg or .pdf"
    )
    add_options(codecs, ContextParams, without=("once", "parallel", "prefix_cache", *_LISTS))


def _codecs(flags: argparse.Namespace) -> None:
    ring = {name: x for name, x in given(flags, ContextParams).items() if name not in _LISTS}
    params = ContextParams.of(**ring)
    options = CodecsParams.of(**given(flags, CodecsParams))
    options.candidates(params)  # refused before the text is read
    _check_outputs(flags, params, options.file)

    # Imported late, so that --help and a bad flag need not wait for numpy.
    from pipeline.bench.codecs.study import Study

    with contextlib.closing(LongText(options.file)) as text:
        study = Study(params, options, text)
        try:
            with progress_line() as show:
                study.run(lambda step: show(step.description, step.passes_done, step.passes))
        except BaseException:
            if rows := study.rows():
                log.warning("the study did not finish; these rows cover the windows that it did")
                _deliver(rows, flags)
            raise
    _deliver(rows := study.rows(), flags)
    if failed := dict.fromkeys(row.label for row in rows if row.error):
        raise PipelineError(f"{', '.join(failed)} failed; the other rows are complete")


def _check_outputs(flags: argparse.Namespace, params: ContextParams, text: str) -> None:
    from pipeline.bench.output import check_plot_path, check_writable

    if flags.json and flags.csv == _STDOUT:
        raise InputError("--json and --csv cannot both be printed; give --csv a file")
    used = {os.path.realpath(text): "--file", os.path.realpath(params.model): "--model"}
    for flag, path, check in (
        ("--csv", flags.csv, check_writable),
        ("--plot", flags.plot, check_plot_path),
        ("--trace", params.trace, check_writable),
    ):
        if path is not None and (flag, path) != ("--csv", _STDOUT):
            check(path, flag)
            if (other := used.setdefault(os.path.realpath(path), flag)) != flag:
                raise InputError(f"{flag} and {other} both name {path}")


def _deliver(rows: "list[Row]", flags: argparse.Namespace) -> None:
    """Each output is tried, whatever happens to the others."""
    from pipeline.bench.codecs.output import as_csv, as_json, as_table
    from pipeline.bench.output import write_file

    with contextlib.ExitStack() as outputs:  # which runs them last first
        if flags.plot:
            outputs.callback(_plot, rows, flags.plot)
        if flags.csv not in (None, _STDOUT):
            outputs.callback(write_file, flags.csv, as_csv(rows).encode(errors="replace"))
        if flags.json:
            print(as_json(rows), flush=True)
        elif flags.csv == _STDOUT:
            print(as_csv(rows), end="", flush=True)
        else:
            print_rich(as_table(rows))


def _plot(rows: "list[Row]", path: str) -> None:
    from pipeline.bench.codecs.plot import save_plot

    save_plot(rows, path)
