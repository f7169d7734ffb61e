"""pipeline-bench experts: its flags, and where its report goes."""

import argparse

from pipeline import ContextParams, InputError, PipelineError
from pipeline.bench.experts.params import RANK_OPTIONS, ExpertsParams

from .bench_output import print_rich, progress_line
from .flags import Commands, add_options, given, new_command
from .text_files import read_text

_EXAMPLES = """\
The first value of each list makes the base setting, and each other value is tried in its place.

examples:
  the whole sweep, with a plot:
    pipeline-bench experts -m model.gguf --plot experts.png
  only the size of the cache, on your own text:
    pipeline-bench experts -m model.gguf -f notes.txt --expert-cache 4GiB,1GiB,8GiB \\
        --chunk-kb 256 --io-threads 16 --expert-prefetch auto
"""


def add_command(commands: Commands) -> None:
    about = "measure experts from disk: hit rate, bytes a token, and where the time goes"
    usage = "-m MODEL [--expert-slots N,N] [--chunk-kb N,N] [--io-threads N,N] ..."
    parser = new_command(commands, "experts", _experts, about, _EXAMPLES, usage)
    parser.add_argument(
        "-f", "--file", metavar="FILE", help="the text (default: Python's language reference)"
    )
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print one JSON object")
    output.add_argument("--csv", action="store_true", help="print CSV")
    parser.add_argument("--plot", metavar="FILE", help="draw the times: .png, .svg or .pdf")
    add_options(parser, ExpertsParams)
    add_options(parser, ContextParams, without=ContextParams.options().keys() - set(RANK_OPTIONS))


def _experts(flags: argparse.Namespace) -> None:
    rank = {name: x for name, x in given(flags, ContextParams).items() if name in RANK_OPTIONS}
    if "model" not in rank:
        raise InputError("--model is required")
    params, options = ContextParams.of(**rank), ExpertsParams.of(**given(flags, ExpertsParams))

    # Imported late, so that --help and a bad flag need not wait for numpy.
    from pipeline.bench.experts.output import as_csv, as_json, as_tables
    from pipeline.bench.experts.sweep import measure_experts
    from pipeline.bench.output import check_plot_path

    if flags.plot is not None:
        check_plot_path(flags.plot, "--plot")
    text = None if flags.file is None else read_text(flags.file)
    with progress_line() as progress:
        report = measure_experts(params, options, text, lambda a, b, c: progress(c, a, b))
    if flags.json:
        print(as_json(report))
    elif flags.csv:
        print(as_csv(report), end="")
    else:
        print_rich(as_tables(report))
    if flags.plot:
        from pipeline.bench.experts.plot import save_plot

        save_plot(report, flags.plot)
    if not report.identical and "torch" not in report.backend:
        raise PipelineError("The runs' logits differ. Check the drive, and the model's files.")
