"""pipeline-run: one rank of a ring, or with --local the whole of one."""

import argparse
import logging
import sys
from os.path import realpath
from typing import Any

from pipeline import ContextParams, InputError, SamplingParams
from pipeline.cluster.launch import find_launch, launched_options
from pipeline.comm.codecs.datatypes import is_sparse
from pipeline.options import flag
from pipeline.params.presets import PresetParams
from pipeline.params.serve import ServeParams

from .flags import Parser, add_options, add_version, given
from .prima import refuse_prima_flags
from .program import Stopped, run_program

log = logging.getLogger("pipeline")

_EXAMPLES = """examples:
  two ranks on this machine:
    pipeline-run -m HuggingFaceTB/SmolLM2-135M-Instruct --local 2 -p "Why is the sky blue?"
  an OpenAI endpoint at http://127.0.0.1:8080/v1:
    pipeline-run -m HuggingFaceTB/SmolLM2-135M-Instruct --local 2 --serve 8080
  one rank on each of the hosts A and B:
    pipeline-run -m model.gguf --rank 1 --peers A:7000,B:7000
    pipeline-run -m model.gguf --rank 0 --peers A:7000,B:7000 --comm-datatype f16 --chat
  a cluster that sets itself up, with a key from `pipeline-ctl keygen ring.key`:
    pipeline-run --join --cluster-key ring.key
    pipeline-run -m model.gguf --discover --cluster-key ring.key --chat
  one file of flags for every host:
    pipeline-run --config ring.toml --rank 1
"""
_TASKS = ("prompt", "file", "chat", "serve")
_HEAD_FLAGS = (*_TASKS, "perplexity", "system", "raw", "json", "session")
_HEAD_OPTIONS = (
    "chunk_size",
    "parallel",
    "trace",
    "expert_mode",
    "optimize",
    "n_layer_window",
    "prefix_cache",
    "state_memory",
)


def make_parser() -> Parser:
    parser = Parser(
        prog="pipeline-run",
        usage="%(prog)s -m MODEL [--local N | --rank N --peers H:P,H:P] "
        "[-p TEXT | --chat | --serve PORT] ...",
        description="Run one language model across several machines.",
        epilog=_EXAMPLES,
    )
    add_version(parser)
    parser.add_argument("--config", metavar="FILE", help="take more flags from this TOML file")
    parser.add_argument("--verbose", action="store_true", help="log more, and show tracebacks")
    add = parser.add_argument_group("what the head does").add_argument
    add("-p", "--prompt", metavar="TEXT", help="answer this")
    add("-f", "--file", metavar="FILE", help="take the prompt from a file; - is standard input")
    add("--chat", action="store_true", help="chat in the terminal")
    add("--perplexity", action="store_true", help="measure the perplexity of -f's text")
    add("--system", metavar="TEXT", help="the system message for the chat template")
    add("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    add("--session", metavar="FILE", help="restore the state from FILE if it exists, and save it")
    add("--json", action="store_true", help="print one JSON object instead of streaming text")
    add_options(parser, ServeParams)
    add_options(parser, PresetParams)
    add_options(parser, ContextParams)
    add_options(parser, SamplingParams)
    return parser


def _check_task(flags: argparse.Namespace, params: ContextParams) -> None:
    used = [name for name in _HEAD_FLAGS if getattr(flags, name, None) not in (None, False)]
    sampling = list(given(flags, SamplingParams))
    serving = [*given(flags, ServeParams), *given(flags, PresetParams)]
    if params.is_worker:
        place = f"rank {params.rank}" if params.rank else "a worker"
        for name in used:
            if name in _TASKS:
                raise InputError(f"{flag(name)} is for the head; this is {place}")
        options = [name for name in _HEAD_OPTIONS if hasattr(flags, name)]
        if unused := used + sampling + serving + options:
            log.warning("ignoring %s, which only the head uses", ", ".join(map(flag, unused)))
        return
    conflicts = {
        "prompt": ["file", "chat"],
        "chat": ["file", "raw", "json", "perplexity"],
        "serve": ["prompt", "file", "chat", "perplexity", "system", "raw", "json", "session"],
        "raw": ["system"],
        "perplexity": ["system", "session", *sampling],
    }
    for name in used:
        for other in conflicts.get(name, []):
            if other in used + sampling:
                raise InputError(f"{flag(name)} conflicts with {flag(other)}")
    if serving and "serve" not in used:
        raise InputError(f"{flag(serving[0])} needs --serve")
    if params.trace and flags.file and realpath(params.trace) == realpath(flags.file):
        raise InputError(f"--trace and --file both name {params.trace}")
    if params.trace and flags.session and realpath(params.trace) == realpath(flags.session):
        raise InputError(f"--trace and --session both name {params.trace}")
    if not set(_TASKS) & set(used):
        raise InputError("the head has nothing to do: give it -p TEXT, -f FILE, --chat or --serve")
    if hasattr(flags, "comm_sparse_percentage") and not is_sparse(params.comm.datatype):
        log.warning(
            "--comm-sparse-percentage changes nothing that this rank sends as %s",
            params.comm.datatype,
        )


def _checked(flags: argparse.Namespace, options: dict[str, Any]) -> ContextParams:
    """Presets name their own models, so a head that has them is checked with a stand-in for -m."""
    if hasattr(flags, "models_preset"):
        params = ContextParams.of(**{"model": "preset"} | options)
        if not params.is_worker:
            return params
    return ContextParams.of(**options)


def _run() -> None:
    parser = make_parser()
    try:
        flags = parser.parse_args()
    except InputError:
        refuse_prima_flags(sys.argv[1:])
        raise
    if flags.config is None:
        return _start(flags)

    from .config_file import read_config
    from .config_roles import settings_for

    config = read_config(flags.config, parser.actions)
    config.apply(settings_for(config, flags, _TASKS, {*_HEAD_FLAGS, *_HEAD_OPTIONS}), flags)
    with config.blamed():
        return _start(flags)


def _start(flags: argparse.Namespace) -> None:
    options = given(flags, ContextParams)
    if launch := find_launch(options):
        options = launched_options(launch, options)
    params = _checked(flags, options)
    sampling = SamplingParams.of(**given(flags, SamplingParams))
    if not (launch and launch.rank):  # a launcher gives its workers the head's flags too
        _check_task(flags, params)
    if not params.is_worker and hasattr(flags, "serve"):
        from .serve import run_server

        return run_server(flags, options)
    if not params.is_worker:
        from .head import run_head

        return run_head(flags, params, sampling)
    try:
        from pipeline.cluster.worker.worker import Worker

        return Worker(params, options).run()
    except Stopped:
        return None  # which is how a worker is meant to end


def main() -> None:
    run_program("pipeline-run", _run)


if __name__ == "__main__":
    main()
