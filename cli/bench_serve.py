"""pipeline-bench serve: its flags, and printing its report."""

import argparse
import json
import logging
import sys
from dataclasses import asdict
from statistics import median
from typing import TYPE_CHECKING

from pipeline import ContextParams
from pipeline.bench.ratios import Ratio
from pipeline.bench.serve.params import ServeBenchParams
from pipeline.options import shown_size
from pipeline.params.draft import DraftOptions
from pipeline.params.reuse import ReuseOptions

from .flags import Commands, add_options, given, new_command

if TYPE_CHECKING:
    from pipeline.bench.serve.soak import Soak
    from pipeline.bench.serve.study import Study

_EXAMPLES = """examples:
  the cost of HTTP, a chat's second turn, and a short soak:
    pipeline-bench serve -m model.gguf --local 2
  64 clients for ten minutes; the exit status is 1 if the soak fails:
    pipeline-bench serve -m model.gguf --local 2 --parts soak --seconds 600
"""
_OPTIONS = (
    *("model", "context", "quant", "cache_type", "local", "layer_split", "threads", "parallel"),
    *("backend", "device", "gpu_layers", "cpu_moe", "chunk_size", "cache_dir", "comm_datatype"),
    *DraftOptions.options(),
    *ReuseOptions.options(),
)
_MEMORY_POINTS = 10


def add_command(commands: Commands) -> None:
    about = "measure a server: the cost of HTTP, a chat's second turn, and a soak with many clients"
    usage = "-m MODEL [--local N] [--parts LIST] ..."
    command = new_command(commands, "serve", _serve, about, _EXAMPLES, usage)
    command.add_argument("--json", action="store_true", help="print one JSON object")
    add_options(command, ServeBenchParams)
    add_options(command, ContextParams, without=ContextParams.options().keys() - _OPTIONS)


def _serve(flags: argparse.Namespace) -> int:
    options = given(flags, ContextParams)
    ContextParams.of(**options)
    params = ServeBenchParams.of(**given(flags, ServeBenchParams))
    if not flags.verbose:
        logging.getLogger("pipeline").setLevel(logging.WARNING)

    # Imported late, so that --help and a bad flag need not wait for numpy.
    from pipeline.bench.serve.study import study_server

    program = [sys.executable, "-m", f"{__package__}.run"]
    study = study_server(
        program, options, params, lambda step: print(step, file=sys.stderr, flush=True)
    )
    if flags.json:
        print(json.dumps(asdict(study)))
    else:
        _print_study(study, params)
    return 1 if study.soak and not study.soak.passed else 0


def _print_study(study: "Study", params: ServeBenchParams) -> None:
    for one in study.overhead:
        print(
            f"{one.streams} at once: {median(one.http):.1f} tokens/s over HTTP and "
            f"{median(one.python):.1f} in Python: {_ratio(one.ratio, 3)}"
        )
    if turns := study.turns:
        print(
            f"First text: {median(turns.first_s):.3f} s for {median(turns.prompt_tokens):.0f} "
            f"tokens, then {median(turns.second_s):.3f} s for the next turn, which computed "
            f"{median(turns.computed_tokens):.0f}: {_ratio(turns.ratio, 1)} sooner"
        )
    if study.soak:
        _print_soak(study.soak, params)


def _ratio(ratio: Ratio, digits: int) -> str:
    text = f"{ratio.paired:.{digits}f}x"
    if ratio.interval:
        text += f" (95%: {ratio.interval[0]:.{digits}f} to {ratio.interval[1]:.{digits}f})"
    return text


def _print_soak(soak: "Soak", params: ServeBenchParams) -> None:
    counts = ", ".join(f"{count} {what.replace('_', ' ')}" for what, count in soak.counts.items())
    print(f"Soak: {soak.clients} clients, {soak.seconds:.0f} s, {soak.tokens} tokens; {counts}")
    for fault in soak.faults:
        print(f"  fault: {fault[:600]!a}")
    for rank in soak.memory:
        step = max(len(rank.private_bytes) // _MEMORY_POINTS, 1)
        series = " ".join(f"{size / 2**20:.0f}" for size in rank.private_bytes[step - 1 :: step])
        verdict = "flat" if rank.is_flat else f"NOT flat (over {shown_size(params.max_growth)})"
        print(f"  rank {rank.rank}: {series} MiB; {rank.growth_bytes / 2**20:+.1f} MiB, {verdict}")
    print("The soak passed." if soak.passed else "The soak FAILED.")
