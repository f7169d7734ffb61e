"""pipeline-bench combined: its flags, and printing its report."""

import argparse
import json
import sys
from dataclasses import dataclass
from typing import Any

from pipeline import ContextParams, InputError
from pipeline.options import Params, integer, option

from .flags import Commands, add_options, given, new_command

_MIB = 1 << 20
_NOT_TAKEN = ("once", "join", "rank", "expert_mode", "expert_residency", "combined_split_mode")


@dataclass(frozen=True, kw_only=True)
class _Work(Params):
    prompt_tokens: int = option(512, integer(1, 1 << 24), "N", "in each prompt", "workload")
    decode_tokens: int = option(64, integer(1, 1 << 24), "N", "generated after it", "workload")
    runs: int = option(7, integer(1, 1000), "N", "alternating rounds", "workload")


def add_command(commands: Commands) -> None:
    about = "measure solo against combined mode, and the memory that an expert peer frees"
    usage = "-m MODEL [-t N] [--rpc-engine HOST:PORT] ..."
    parser = new_command(
        commands,
        "combined",
        _combined,
        about,
        usage=usage,
        more="Without --rpc-engine, a peer is started on this machine.",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_options(parser, _Work)
    add_options(
        parser, ContextParams, without=(*_NOT_TAKEN, "combined_tensor_split", "prefix_cache")
    )


def _combined(flags: argparse.Namespace) -> None:
    work, options = _Work.of(**given(flags, _Work)), given(flags, ContextParams)
    if options.get("role", "head") != "head":
        raise InputError("the bench is the head, so --role can only be head")

    # Imported late, so that --help need not wait for numpy.
    from pipeline.bench.combined import measure_combined

    result = measure_combined(
        options,
        *(work.prompt_tokens, work.decode_tokens, work.runs),
        lambda step: print(step, file=sys.stderr, flush=True),
    )
    print(json.dumps(result) if flags.json else _text(result))


def _text(result: dict[str, Any]) -> str:
    lines = [f"{'tokens/s':10}{'solo':>10}{'combined':>10}{'peer only':>11}  combined / solo (95%)"]
    for phase in ("prefill", "decode"):
        row = result[f"{phase}_tokens_per_s"]
        interval = row["ratio"]["interval"]
        lines.append(
            f"{phase:10}{row['solo']:10.1f}{row['combined']:10.1f}{row['residency_peer']:11.1f}"
            f"  {row['ratio']['paired']:.2f}"
            + (f" ({interval[0]:.2f} to {interval[1]:.2f})" if interval else "")
        )
    lines.append(f"\n{'head, MiB':10}{'peak':>10}{'idle':>10}{'weights':>11}{'cache':>10}")
    for residency, sizes in result["memory"].items():
        peak, idle, weights, cache = (size / _MIB for size in sizes.values())
        lines.append(f"{residency:10}{peak:10.0f}{idle:10.0f}{weights:11.0f}{cache:10.0f}")
    same = "bit-identical" if result["identical"] else "NOT bit-identical"
    return "\n".join([*lines, f"\nTokens and log-probabilities are {same} to solo."])
