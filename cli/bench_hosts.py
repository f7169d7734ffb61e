"""pipeline-bench hosts: its flags, and printing its results."""

import argparse
import sys
from collections.abc import Sequence

from pipeline import ContextParams, InputError, SamplingParams
from pipeline.bench.hosts.params import Host, HostsParams, parse_hosts, ranks_of
from pipeline.options import flag

from .bench_output import print_rich
from .flags import Commands, add_options, given, new_command
from .text_files import read_text

_EXAMPLES = """examples:
  three datatypes on two and on three machines, of which only the first needs the model:
    pipeline-bench hosts --hosts a,b,c --sweep comm-datatype=f32,f16,q8_0 --sweep ranks=2,3 \\
        --output results.csv -- -m models/model.gguf -n 128
"""
_NOT_FOR_A_SWEEP = (
    *("local", "rank", "role", "join", "discover", "rpc_engine"),
    *("chat", "perplexity", "serve", "models_preset"),
)


def add_command(commands: Commands) -> None:
    about = "measure a sweep of settings on several machines, over ssh"
    usage = "--hosts H,H [--sweep FLAG=A,B] ... -- -m MODEL [flags of pipeline-run]"
    hosts = new_command(commands, "hosts", _hosts, about, _EXAMPLES, usage)
    hosts.add_argument("flags", nargs="*", metavar="FLAG", help="for pipeline-run, after --")
    output = hosts.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print one JSON object")
    output.add_argument("--csv", action="store_true", help="print CSV")
    add_options(hosts, HostsParams)


def _hosts(flags: argparse.Namespace) -> int:
    params = HostsParams.of(**given(flags, HostsParams))
    entries = list(params.hosts)
    if params.host_file:
        lines = (line.partition("#")[0].strip() for line in read_text(params.host_file).split("\n"))
        entries = list(filter(None, lines))
    hosts = parse_hosts(entries, params.port)

    from pipeline.bench.hosts.results import as_csv, as_json, as_table
    from pipeline.bench.hosts.sweep import Run, check_hosts, sweep
    from pipeline.bench.output import check_writable, write_file
    from pipeline.comm.keys import find_key

    has_prompt = _check_flags(params, hosts, flags.flags)
    key = find_key(params.cluster_key)
    if params.output:
        check_writable(params.output, "--output")
    check_hosts(params, hosts)

    runs: list[Run] = []
    swept, total = list(params.settings[0]), params.runs * len(params.settings)
    try:
        for run in sweep(params, hosts, flags.flags, has_prompt, key):
            runs.append(run)
            if params.output:
                is_json = params.output.lower().endswith(".json")
                text = as_json(hosts, runs) if is_json else as_csv(swept, runs)
                write_file(params.output, text.encode())
            setting = "".join(f" {name}={value}" for name, value in run.setting.items())
            outcome = f"failed: {run.error}"
            if run.result:
                outcome = f"decode {run.result['timings']['decode_tokens_per_s']:.1f} tokens/s"
            print(f"run {len(runs)} of {total}{setting}: {outcome}", file=sys.stderr, flush=True)
    finally:  # what has been measured is shown after Ctrl-C too
        if flags.json or flags.csv:
            print(as_json(hosts, runs) if flags.json else as_csv(swept, runs), end="")
        elif runs:
            print_rich(as_table(swept, runs))
    return 1 if any(run.error for run in runs) else 0


def _check_flags(params: HostsParams, hosts: Sequence[Host], words: Sequence[str]) -> bool:
    """Refuse what the head would, before any host is called. Returns whether there is a prompt."""
    from pipeline.bench.hosts.params import flags_of
    from pipeline.bench.hosts.sweep import command_line

    from .run import make_parser

    parser = make_parser()
    own = parser.parse_args([*words, *flags_of(params.settings[0])])
    for name in ("peers", *_NOT_FOR_A_SWEEP):
        if getattr(own, name, False):
            raise InputError(f"{flag(name)} does not fit a sweep, which makes and times the ring")
    has_prompt = own.prompt is not None or own.file is not None
    for setting in params.settings:
        parsed = parser.parse_args(
            command_line(words, has_prompt, setting, ranks_of(setting, hosts))
        )
        SamplingParams.of(**given(parsed, SamplingParams))
        if not hasattr(parsed, "comm_plugin"):  # whose file may be on the hosts alone
            ContextParams.of(**given(parsed, ContextParams))
    return has_prompt
