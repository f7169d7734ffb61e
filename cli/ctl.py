"""pipeline-ctl: inspects and steers a cluster.

Each command imports what it needs late, so that --help and a bad flag need not wait for numpy.
"""

import json
import logging
import os
import sys
from argparse import Namespace
from dataclasses import asdict
from datetime import datetime
from typing import TYPE_CHECKING, Any

from pipeline import ContextParams, InputError, RingError
from pipeline.address import parse_address
from pipeline.errors import DeviceError
from pipeline.options import flag, number, options_of, pick, shown_size
from pipeline.params.memory import MemoryOptions
from pipeline.params.ring import COMBINED, SOLO

from .bench_output import print_rich
from .flags import Command, Commands, Parser, add_options, given, new_command
from .program import command_parser, run_command, run_program

if TYPE_CHECKING:
    from pipeline.cluster.weights.cache import CacheContents

log = logging.getLogger("pipeline")

_EXAMPLES = """examples:
  download a model, see what is here, and see what runs:
    pipeline-ctl pull HuggingFaceTB/SmolLM2-135M-Instruct
    pipeline-ctl list
    pipeline-ctl status
  find out why a worker is not used:
    pipeline-ctl doctor --cluster-key ring.key
  make a key for a cluster:
    pipeline-ctl keygen ring.key
  see how a model would be split:
    pipeline-ctl plan -m model.gguf --discover --cluster-key ring.key
  one command's flags:
    pipeline-ctl plan --help
"""
_PLAN_EXAMPLES = """examples:
  for workers that are waiting, with this machine as the head:
    pipeline-ctl plan -m model.gguf --peers A:7000,B:7000,C:7000 -c 8192
  for machines that a file describes:
    pipeline-ctl plan -m model.gguf --machines machines.toml --optimize throughput
"""
_KEYGEN_EXAMPLES = """examples:
  pipeline-ctl keygen cluster.key && scp -p cluster.key spare:
  pipeline-ctl keygen --check cluster.key
"""
_CACHE_EXAMPLES = """examples:
  pipeline-ctl cache                             what is cached
  pipeline-ctl cache prune                       remove all that no worker is using
  pipeline-ctl cache prune --cache-limit 20GiB   only the least recently used, down to that size
  pipeline-ctl cache prune smol135-q8_0          only that model
"""
_PLANNED_BY = (
    *("model", "lora", "context", "quant", "cache_type", "optimize", "use_all", "parallel"),
    *("chunk_size", "mmproj", "vision", "image_tokens", "encoder"),
    *(
        "layer_split",
        "tensor_parallel",
        "n_layer_window",
        "prefetch",
        "expert_cache",
        "expert_slots",
    ),
    *("comm_datatype", "comm_sparse_percentage", "comm_plugin", "gpu_layers", "cpu_moe"),
)
_OF_LIVE_MACHINES = (
    *("local", "peers", "discover", "discover_wait", "cluster_key", "peer_timeout", "cache_dir"),
    *("threads", "backend", "device", "max_memory", "disk_rate", "layer_images"),
    *("rpc_engine", "combined_split_mode", "combined_tensor_split", "combined_ot_pattern"),
    *("expert_residency", "draft"),
)
_OF_WORKERS = "peers", "discover", "discover_wait", "cluster_key", "peer_timeout"


def make_parser() -> Parser:
    return command_parser("pipeline-ctl", "Inspect and steer a cluster.", _EXAMPLES, _add_commands)


def _add_commands(commands: Commands) -> None:
    _add_model_commands(commands)

    about = "show a running rank's role, mode, peers and model"
    _add_rank_flags(new_command(commands, "info", _info, about))

    about = "list this machine's devices, and those that --device auto would use"
    add = new_command(commands, "devices", _devices, about).add_argument
    add("--json", action="store_true", help="print one JSON object")

    about = "show which machine would run which layers, how fast and in how much memory"
    usage = "-m MODEL [--peers H:P,H:P | --discover | --local N | --machines FILE] ..."
    more = "No weights are loaded."
    plan = new_command(commands, "plan", _plan, about, _PLAN_EXAMPLES, usage, more)
    add = plan.add_argument
    add("--machines", metavar="FILE", help="plan for the machines that this file describes")
    add("--fresh", action="store_true", help="measure again, and replace the cached profiles")
    output = plan.add_mutually_exclusive_group().add_argument
    output("--json", action="store_true", help="print one JSON object")
    output("--describe", action="store_true", help="print the machines as a file for --machines")
    unused = ContextParams.options().keys() - {*_PLANNED_BY, *_OF_LIVE_MACHINES}
    add_options(plan, ContextParams, without=unused)

    about = "show or set whether a head's requests run solo or combined"
    more = "Prints the mode that really applies."
    _add_rank_flags(mode := new_command(commands, "expert-mode", _expert_mode, about, more=more))
    add = mode.add_argument
    add("mode", nargs="?", choices=(SOLO, COMBINED), help="for requests that start from now on")

    about = "make a key for --cluster-key"
    more = "Only you can read it. Its fingerprint is printed."
    add = new_command(commands, "keygen", _keygen, about, _KEYGEN_EXAMPLES, more=more).add_argument
    add("file", metavar="FILE", help="where the key goes; a file that exists is never replaced")
    add("--check", action="store_true", help="make none: read FILE, and print its fingerprint")
    add("--json", action="store_true", help="print one JSON object")

    about = "list or prune the weights that heads have sent to this machine"
    add = new_command(commands, "cache", _cache, about, _CACHE_EXAMPLES).add_argument
    add("action", nargs="?", choices=("list", "prune"), default="list", help="(default: list)")
    add("models", nargs="*", metavar="MODEL", help="prune only these: names, or starts of hashes")
    add("--cache-dir", metavar="DIR", help="as the workers were given it")
    add("--cache-limit", metavar="SIZE", help="stop pruning at this size")
    add("--json", action="store_true", help="print one JSON object instead of a table")


def _add_model_commands(commands: Commands) -> None:
    def add(name: str, run: Command, about: str, more: str, *others: str) -> Parser:
        command = new_command(commands, name, run, about, more=more)
        unused = ContextParams.options().keys() - {*_OF_WORKERS, *others}
        add_options(command, ContextParams, without=unused)
        if name not in ("pull", "rm"):
            command.add_argument("--json", action="store_true", help="print one JSON object")
        return command

    about = "say whether a model can run, and how much memory it needs"
    more = "Only headers and the tokenizer are downloaded. A model that cannot run is an error."
    check = new_command(commands, "check", _check, about, more=more)
    check.add_argument("checked", metavar="MODEL", help="a hub id, a GGUF file or a folder")
    check.add_argument("--json", action="store_true", help="print one JSON object")
    used = {"lora", "context", "quant", "cache_type", "draft", "vision", "mmproj", "image_tokens"}
    unused = ContextParams.options().keys() - used
    add_options(check, ContextParams, without=unused)

    about = "download a model, or its latest version"
    more = "With --discover or --peers, each worker is sent the layers that a plan would give it."
    planned = {*_PLANNED_BY, "cache_dir", "threads", "max_memory", "device"} - {"model"}
    pull = add("pull", _pull, about, more, *planned)
    pull.add_argument("hub_id", metavar="MODEL", help="ORG/NAME[/FOLDER][@REVISION][:QUANT]")

    more = "--discover or --peers adds what the workers have."
    add("list", _list, "list the models on this machine, with their sizes", more, "cache_dir")

    about = "remove models, with their quantised copies and cached layers"
    more = "--discover or --peers removes them from the workers too."
    remove = add("rm", _remove, about, more, "cache_dir")
    remove.add_argument("models", nargs="+", metavar="MODEL", help="as `list` names it")

    about = "show what runs on this machine, and which machine has which layers"
    add("status", _status, about, "--discover or --peers asks other machines as well.")

    about = "say why machines do not find or reach each other"
    more = "It checks versions, keys, ports, multicast and links. Exit status 1 is a problem."
    doctor = add("doctor", _doctor, about, more)
    doctor.add_argument("workers", nargs="*", metavar="HOST:PORT", help="workers to call as well")


def _params(flags: Namespace, model: str = "any") -> ContextParams:
    return ContextParams.of(**given(flags, ContextParams) | {"model": model})


def _check(flags: Namespace) -> None:
    from .check import print_needs

    print_needs(_params(flags, flags.checked), flags.json)


def _pull(flags: Namespace) -> None:
    from .models import pull_model

    pull_model(_params(flags, flags.hub_id))


def _list(flags: Namespace) -> int:
    from .models import print_list

    return print_list(_params(flags), flags.json)


def _remove(flags: Namespace) -> int:
    from .models import remove_models

    return remove_models(_params(flags), flags.models)


def _status(flags: Namespace) -> int:
    from .status import print_status

    return print_status(_params(flags), flags.json)


def _doctor(flags: Namespace) -> int:
    addresses = [str(parse_address(one)) for one in flags.workers]

    from .doctor import print_findings

    return print_findings(_params(flags), addresses, flags.json)


def _add_rank_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("address", metavar="[HOST:]PORT", help="the rank's --listen, or its entry in --peers")
    add("--cluster-key", metavar="FILE", help="the key, if the rank has one")
    add("--timeout", metavar="S", default=10, help="seconds to wait for the answer (default: 10)")
    add("--json", action="store_true", help="print the answer as one JSON object")


def _ask_rank(flags: Namespace, name: str, meta: dict[str, Any]) -> dict[str, Any]:
    """The answer to the control message of this name."""
    try:
        address = options_of(ContextParams)["listen"].convert(flags.address)
        timeout = number(0.1, 1e6)(flags.timeout)
    except InputError as error:
        raise InputError(f"{error} (see pipeline-ctl --help)") from None

    from pipeline.cluster.protocol import ControlTag
    from pipeline.cluster.rank.admin import ask
    from pipeline.comm.keys import find_key

    return ask(address, find_key(flags.cluster_key), timeout, ControlTag[name], meta)


def _shown(value: object) -> str:
    """A rank's words, with nothing that a terminal would obey."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return ", ".join(map(_shown, value)) or "-"
    if isinstance(value, dict):
        return "(" + ", ".join(f"{_shown(key)} {_shown(item)}" for key, item in value.items()) + ")"
    return "".join(c if c.isprintable() else " " for c in str(value)) or "-"


def _info(flags: Namespace) -> None:
    answer = _ask_rank(flags, "ENGINE_INFO", {})
    lines = [f"{_shown(name):24}{_shown(value)}" for name, value in answer.items()]
    print(json.dumps(answer, default=repr) if flags.json else "\n".join(lines))


def _expert_mode(flags: Namespace) -> None:
    if flags.mode:
        answer = _ask_rank(flags, "SET_EXPERT_MODE", {"mode": flags.mode})
    else:
        answer = {"mode": _ask_rank(flags, "ENGINE_INFO", {"quick": True}).get("mode")}
    if flags.json:
        print(json.dumps(answer, default=repr))
    if answer.get("success") is False:
        raise RingError(_shown(answer.get("reason")))
    if flags.mode not in (None, answer.get("mode")):
        log.warning("no expert peer is connected, so requests run solo until one is")
    if not flags.json:
        print(_shown(answer.get("mode")))


def _devices(flags: Namespace) -> None:
    import psutil

    from pipeline.kernels.gpu.device import DeviceInfo
    from pipeline.kernels.gpus import HOSTS, auto_choices, host_module
    from pipeline.system.topology import usable_cores

    from .tables import aligned

    memory = psutil.virtual_memory().total
    devices = [DeviceInfo("cpu", f"{usable_cores()} cores", "", "", memory, True, True)]
    problems = {}
    for host in HOSTS:
        try:
            devices += host_module(host).devices()
        except (InputError, DeviceError) as error:
            problems[host] = str(error)
    auto = [one.name for one in auto_choices()[0]] or ["cpu"]
    if flags.json:
        listed = [one._asdict() for one in devices]
        print(json.dumps({"devices": listed, "auto": auto, "unavailable": problems}))
        return
    rows = [("Device", "Kind", "Memory", "Model", "Driver")]
    for one in devices:
        kind = "CPU" if one.is_cpu else "integrated GPU" if one.shares_memory else "GPU"
        rows.append((one.name, kind, shown_size(one.memory), one.model or "-", one.driver or "-"))
    print("\n".join(aligned(rows)))
    print(f"\n--device auto takes {', then '.join(auto)}")
    for host, problem in problems.items():
        print(f"No {host} device: {_shown(problem)}")


def _plan(flags: Namespace) -> None:
    options = given(flags, ContextParams)
    if not options.get("model"):
        raise InputError("--model is required")
    if flags.machines is not None:
        for name in *pick(options, _OF_LIVE_MACHINES), *(["fresh"] if flags.fresh else []):
            raise InputError(f"--machines conflicts with {flag(name)}: the file describes them")

    from .plan import print_plan

    print_plan(flags, options)


def _keygen(flags: Namespace) -> None:
    from pipeline.comm.keys import create_key_file, read_key_file

    key = read_key_file(flags.file) if flags.check else create_key_file(flags.file)
    facts = {"file": flags.file, "fingerprint": key.fingerprint}
    print(json.dumps(facts) if flags.json else f"fingerprint {key.fingerprint}")
    if not (flags.check or flags.json):
        advice = "Copy it to each machine, and give it to --cluster-key there."
        print(f"Wrote {flags.file}. {advice}", file=sys.stderr)


def _cache(flags: Namespace) -> None:
    options = MemoryOptions(cache_dir=flags.cache_dir, cache_limit=flags.cache_limit)
    pruning = flags.action == "prune"
    if not pruning and (flags.models or options.cache_limit):
        raise InputError("a model and --cache-limit go with `pipeline-ctl cache prune`")
    if options.cache_dir and os.path.isfile(options.cache_dir):
        raise InputError(f"--cache-dir: {options.cache_dir} is a file, not a folder")

    from pipeline.cluster.weights.cache import list_cache, prune_cache

    if pruning:
        contents = prune_cache(options.cache_dir, options.cache_limit, flags.models)
    else:
        contents = list_cache(options.cache_dir)
    if flags.json:
        print(json.dumps(asdict(contents)))
        return
    if pruning:
        spared = f" Workers are using {shown_size(contents.spared_bytes)}, which stays."
        print(f"Freed {shown_size(contents.freed_bytes)}.{spared if contents.spared_bytes else ''}")
    if contents.models:
        _print_table(contents)
    print(f"{shown_size(contents.bytes) if contents.models else 'No weights'} in {contents.folder}")


def _print_table(contents: "CacheContents") -> None:
    from rich.table import Table
    from rich.text import Text

    table = Table("model", "hash", box=None, pad_edge=False)
    for heading in "entries", "size", "unfinished", "in use", "last used":
        table.add_column(heading, justify="right")
    for model in contents.models:
        sizes = model.bytes, model.unfinished_bytes, model.in_use_bytes
        table.add_row(
            Text(model.name or "(unknown)"),
            model.model_hash[:12],
            str(model.entries),
            *(shown_size(size) if size else "-" for size in sizes),
            datetime.fromtimestamp(model.last_used).astimezone().strftime("%Y-%m-%d %H:%M"),
        )
    print_rich(table)


def main() -> None:
    run_program("pipeline-ctl", lambda: run_command(make_parser().parse_args()))


if __name__ == "__main__":
    main()
