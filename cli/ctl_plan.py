"""pipeline-ctl plan: the plan that a head would make, with its predictions."""

import argparse
import json

from pipeline import ContextParams, InputError
from pipeline.options import flag

from .flags import Commands, add_options, given, new_command

_EXAMPLES = """examples:
  for workers that are waiting, with this machine as the head:
    pipeline-ctl plan -m model.gguf --peers A:7000,B:7000,C:7000 -c 8192
  for machines that a file describes:
    pipeline-ctl plan -m model.gguf --machines machines.toml --optimize throughput
"""
_PLANNED_BY = (
    *("model", "context", "quant", "cache_type", "optimize", "parallel", "chunk_size"),
    *("layer_split", "n_layer_window", "prefetch", "expert_cache", "expert_slots"),
    *("comm_datatype", "comm_sparse_percentage", "comm_plugin", "gpu_layers", "cpu_moe"),
)
_OF_LIVE_MACHINES = (
    *("local", "peers", "discover", "cluster_key", "peer_timeout", "cache_dir"),
    *("threads", "backend", "device", "max_memory", "disk_rate", "layer_images"),
    *("rpc_engine", "combined_split_mode", "combined_tensor_split", "combined_ot_pattern"),
    *("expert_residency", "draft"),
)


def add_command(commands: Commands) -> None:
    about = "show which machine would run which layers, how fast and in how much memory"
    usage = "-m MODEL [--peers H:P,H:P | --discover | --local N | --machines FILE] ..."
    plan = new_command(
        commands, "plan", _plan, about, _EXAMPLES, usage, more="No weights are loaded."
    )
    add = plan.add_argument
    add("--machines", metavar="FILE", help="plan for the machines that this file describes")
    add("--fresh", action="store_true", help="measure again, and replace the cached profiles")
    output = plan.add_mutually_exclusive_group().add_argument
    output("--json", action="store_true", help="print one JSON object")
    output("--describe", action="store_true", help="print the machines as a file for --machines")
    unused = ContextParams.options().keys() - {*_PLANNED_BY, *_OF_LIVE_MACHINES}
    add_options(plan, ContextParams, without=unused)


def _plan(flags: argparse.Namespace) -> None:
    options = given(flags, ContextParams)
    if not options.get("model"):
        raise InputError("--model is required")
    if flags.machines is not None:
        live = [name for name in _OF_LIVE_MACHINES if name in options]
        if flags.fresh:
            live.append("fresh")
        if live:
            raise InputError(f"--machines conflicts with {flag(live[0])}: the file describes them")

    # Imported late, so that --help and a bad flag need not wait for numpy.
    from pipeline.cluster.plan.advice import advise, advise_on
    from pipeline.engine.speculative.choose import draft_memory

    from .bench_output import print_rich
    from .machine_file import as_text, read_machines
    from .plan_output import as_json, as_tables

    if flags.machines is None:
        params = ContextParams.of(**options)
        advice = advise(params, flags.fresh, draft_memory(params))
    else:
        machines, links = read_machines(flags.machines)
        advice = advise_on(ContextParams.of(**options, local=len(machines)), machines, links)
    if flags.describe:
        print(as_text(advice.machines, advice.links))
    elif flags.json:
        print(json.dumps(as_json(advice)))
    else:
        print_rich(as_tables(advice))
