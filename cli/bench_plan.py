"""pipeline-bench plan: its flags, and printing its report."""

import argparse
import json
import logging
import sys
from dataclasses import asdict
from statistics import median
from typing import TYPE_CHECKING

from pipeline import ContextParams, InputError
from pipeline.bench.plan.params import PlanBenchParams
from pipeline.options import shown_size

from .bench_output import print_rich
from .flags import Commands, add_options, given, new_command

if TYPE_CHECKING:
    from pipeline.bench.plan.study import Study

_EXAMPLES = """examples:
  a head with two threads, and a worker with one behind a slow link:
    pipeline-bench plan -m model.gguf --machine threads=2 --machine "threads=1 link=50mbit,5ms"
"""
_OPTIONS = (
    *("model", "context", "quant", "cache_type", "optimize", "parallel", "threads", "cache_dir"),
    *("comm_datatype", "comm_sparse_percentage", "n_layer_window", "prefetch"),
)


def add_command(commands: Commands) -> None:
    about = "measure the planner's choice and prediction, against splits that are tried"
    usage = "-m MODEL --machine SETTINGS --machine SETTINGS ..."
    command = new_command(commands, "plan", _plan, about, _EXAMPLES, usage)
    command.add_argument("--json", action="store_true", help="print one JSON object")
    add_options(command, PlanBenchParams)
    add_options(command, ContextParams, without=ContextParams.options().keys() - _OPTIONS)


def _plan(flags: argparse.Namespace) -> None:
    if not getattr(flags, "model", ""):
        raise InputError("--model is required")
    params = ContextParams.of(**given(flags, ContextParams))
    bench = PlanBenchParams.of(**given(flags, PlanBenchParams))
    if not flags.verbose:
        logging.getLogger("pipeline").setLevel(logging.WARNING)

    # Imported late, so that --help and a bad flag need not wait for numpy.
    from pipeline.bench.plan.study import study_plan

    study = study_plan(params, bench, lambda step: print(step, file=sys.stderr, flush=True))
    if flags.json:
        print(json.dumps(asdict(study)))
    else:
        _print_table(study)


def _print_table(study: "Study") -> None:
    from rich import box
    from rich.table import Table

    table = Table(
        "layers", "laps", "runs", "prefill", "decode", "speed", "peaks", box=box.SIMPLE_HEAD
    )
    for trial in *study.splits, study.plan:
        name = "plan " * (trial is study.plan) + "/".join(map(str, trial.layers))
        series = trial.prefill, trial.decode, trial.speed
        rates = [f"{median(runs):.1f}" if runs else "-" for runs in series]
        peaks = ", ".join(map(shown_size, trial.peak_rss_bytes))
        table.add_row(name, str(trial.laps), str(len(trial.speed)), *rates, peaks)
    print_rich(table)
    best = "/".join(map(str, study.best))
    print(f"The plan has {study.of_best.paired:.2f}x the speed of the best split tried, {best}.")
    for name, predicted, runs in (
        ("prefill", study.predicted_prefill, study.plan.prefill),
        ("decode", study.predicted_decode, study.plan.decode),
    ):
        if predicted and runs:
            print(
                f"Predicted {name}: {predicted:.1f}, {predicted / median(runs):.2f}x the measured."
            )
    for note in study.notes:
        print(f"Note: {note}")
