"""pipeline-bench speed: its flags, and printing its report."""

import argparse
import sys
from functools import partial

from pipeline import ContextParams
from pipeline.bench.speed_params import SpeedParams

from .bench_output import print_rich
from .flags import Commands, add_options, given, new_command

_EXAMPLES = """examples:
  one rank against llama.cpp:
    pipeline-bench speed -m model.gguf -t 2 --against ~/llama.cpp
  two ranks on slow links against two RPC servers:
    pipeline-bench speed -m model.gguf --local 2 -t 1 --link 50mbit,5ms --against ~/llama.cpp
  what a small model's drafts gain in chat, and against drafting and then waiting:
    pipeline-bench speed -m model.gguf --local 2 --measure chat --draft small.gguf --against-wait
"""


def add_command(commands: Commands) -> None:
    about = "measure prefill, decode, time to first token, many streams, drafts and peak memory"
    usage = "-m MODEL [--local N | --peers H:P,H:P] [--against FOLDER] ..."
    speed = new_command(commands, "speed", _speed, about, _EXAMPLES, usage)
    output = speed.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print one JSON object")
    output.add_argument("--csv", action="store_true", help="print CSV")
    add_options(speed, SpeedParams)
    add_options(speed, ContextParams, without=("once", "parallel", "prefix_cache"))


def _speed(flags: argparse.Namespace) -> None:
    params = ContextParams.of(**given(flags, ContextParams))
    speed = SpeedParams.of(**given(flags, SpeedParams))

    # Imported late, so that --help and a bad flag need not wait for numpy.
    from pipeline.bench.speed import measure_speed
    from pipeline.bench.speed_output import as_csv, as_json, as_tables

    # Plain lines: an animated display would take time from what is being timed.
    progress = partial(print, file=sys.stderr, flush=True)
    report = measure_speed(params, speed, progress, always_draft=hasattr(flags, "draft"))
    if flags.json:
        print(as_json(report))
    elif flags.csv:
        print(as_csv(report), end="")
    else:
        print_rich(as_tables(report))
