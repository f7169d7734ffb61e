"""pipeline-bench streaming: its flags, and printing its report."""

import argparse
import json
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING

from pipeline import ContextParams
from pipeline.bench.streaming.params import StreamingParams
from pipeline.options import shown_size

from .bench_output import print_rich
from .flags import Commands, add_options, given, new_command

if TYPE_CHECKING:
    from pipeline.bench.streaming.study import Study

_EXAMPLES = """examples:
  two ranks with memory for half of the model:
    pipeline-bench streaming -m model.gguf --local 2
  the same, as if each rank had a slower drive of its own:
    pipeline-bench streaming -m model.gguf --local 2 --disk-rate 1GB
"""


def add_command(commands: Commands) -> None:
    about = "measure decode with too little memory, and what prefetch and windows gain"
    usage = "-m MODEL [--local N] [--memory-share X | --max-memory SIZE] ..."
    command = new_command(commands, "streaming", _streaming, about, _EXAMPLES, usage)
    command.add_argument("--json", action="store_true", help="print one JSON object")
    add_options(command, StreamingParams)
    not_taken = ("once", "parallel", "prefetch", "n_layer_window", "prefix_cache")
    add_options(command, ContextParams, without=not_taken)


def _streaming(flags: argparse.Namespace) -> int:
    params = ContextParams.of(**given(flags, ContextParams))
    options = StreamingParams.of(**given(flags, StreamingParams))

    # Imported late, so that --help and a bad flag need not wait for numpy.
    from pipeline.bench.streaming.study import study_streaming

    study = study_streaming(params, options, lambda step: print(step, file=sys.stderr, flush=True))
    if flags.json:
        print(json.dumps(asdict(study)))
    else:
        _print_table(study)
    return 0


def _print_table(study: "Study") -> None:
    from rich import box
    from rich.table import Table

    limit = f", and each rank reads at most {study.disk_rate / 1e9:.2f}" if study.disk_rate else ""
    print(
        f"Weights: {shown_size(study.model_bytes)}. A cap of {shown_size(study.max_memory)} a rank "
        f"leaves room for {study.memory_share:.0%} of them.\n"
        f"The drive gives {study.drive_bytes_per_s / 1e9:.2f} GB/s "
        f"({study.wide_drive_bytes_per_s / 1e9:.2f} into 64 MiB of memory){limit}. "
        f"All resident: {study.resident_tokens_per_s:.2f} tokens/s."
    )
    columns = "laps", "tokens/s", "gain", "read a token", "of drive", "of ideal", "peak", "output"
    table = Table("", *columns, box=box.SIMPLE_HEAD)
    for one in study.settings:
        table.add_row(
            one.name,
            str(one.laps),
            f"{one.tokens_per_s:.2f}",
            f"{one.gain.paired:.2f}x",
            shown_size(one.streamed_bytes),
            f"{one.share_of_drive:.0%}",
            f"{one.share_of_ideal:.0%}",
            shown_size(max(one.peak_rss_bytes)) + ("" if one.within_caps else " OVER THE CAP"),
            "same" if one.same_output else "DIFFERS",
        )
    print_rich(table)
