"""pipeline-run: one rank of a ring, or with --local the whole of one."""

import argparse
import contextlib
import shlex
import sys
from collections.abc import Sequence
from typing import Any

from pipeline import ContextParams, InputError, SamplingParams
from pipeline.address import Address
from pipeline.cluster.launch import find_launch, launched_options
from pipeline.options import conflict, flag, integer
from pipeline.params import MAX_RANKS

from .flags import Parser, add_options, add_version, given
from .program import Stopped, run_command, run_program
from .task import FLAG_GROUPS, TASKS, check_task

_EXAMPLES = """examples:
  a chat:
    pipeline-run HuggingFaceTB/SmolLM2-135M-Instruct
  a server of every model that has been pulled:
    pipeline-run --serve 8080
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
# prima.cpp's flags, which are answered with the same command in ours.
_PRIMA_RING = ("--world", "--master", "--next", "--data-port", "--signal-port")
_PRIMA_DATA_PORT = 9000  # its default
_PRIMA_RENAMED = {"-cnv": "--chat", "--conversation": "--chat", "--predict": "-n"}


def make_parser() -> Parser:
    parser = Parser(
        prog="pipeline-run",
        usage="%(prog)s [-m] MODEL [--local N | --rank N --peers H:P,H:P] "
        "[-p TEXT | --chat | --serve PORT] ...",
        description="Run one language model across several machines.",
        epilog=_EXAMPLES,
    )
    parser.set_defaults(command=_start)
    parser.add_argument(
        "named", nargs="?", metavar="MODEL", help="as -m, and chat unless told what to do"
    )
    parser.add_argument("asked", nargs="?", metavar="TEXT", help="as -p")
    add_version(parser)
    parser.add_argument("--config", metavar="FILE", help="take more flags from this TOML file")
    parser.add_argument("--verbose", action="store_true", help="log more, and show tracebacks")
    for group in FLAG_GROUPS:
        add_options(parser, group)
    return parser


def _checked(flags: argparse.Namespace, options: dict[str, Any]) -> ContextParams:
    """A server may go without -m, and is then checked with a stand-in."""
    if hasattr(flags, "models_preset") or (hasattr(flags, "serve") and "standby" not in options):
        params = ContextParams.of(**{"model": "preset"} | options)
        if not params.is_worker:
            return params
    return ContextParams.of(**options)


def _run() -> None:
    try:
        flags = make_parser().parse_intermixed_args()
    except InputError:
        refuse_prima_flags(sys.argv[1:])
        raise
    for word, name in ("named", "model"), ("asked", "prompt"):
        if (value := getattr(flags, word)) is not None:
            if hasattr(flags, name):
                raise InputError(f"{flag(name)} is given, so {value!r:.80} is one word too many")
            setattr(flags, name, value)
    run_command(flags)


def _as_serve(flags: argparse.Namespace) -> None:
    """--host and --port are other servers' way to say --serve."""
    if named := [name for name in ("host", "port") if hasattr(flags, name)]:
        if hasattr(flags, "serve"):
            raise conflict(named[0], "serve")
        host, port = vars(flags).pop("host", "127.0.0.1"), vars(flags).pop("port", 8080)
        flags.serve = str(Address(host.strip("[]"), port))


def _start(flags: argparse.Namespace) -> None:
    _as_serve(flags)
    options = given(flags, ContextParams)
    if launch := find_launch(options):
        options = launched_options(launch, options)
    params = _checked(flags, options)
    sampling = SamplingParams.of(**given(flags, SamplingParams))
    if flags.named and not (params.is_worker or any(task in flags for task in TASKS)):
        flags.chat = True
    if params.standby and not hasattr(flags, "serve"):
        flags.serve = "8080"
    if not (launch and launch.rank):  # a launcher gives its workers the head's flags too
        check_task(vars(flags), params)
    if params.is_worker and not params.standby:
        with contextlib.suppress(Stopped):  # which is how a worker is meant to end
            from pipeline.cluster.worker.worker import Worker

            from .running import publish

            publish((worker := Worker(params, options)).summary)
            worker.run()
    elif hasattr(flags, "serve"):
        from .serve import serve

        serve(flags, params, options)
    else:
        from .head import run_head

        run_head(flags, params, sampling)


def refuse_prima_flags(words: Sequence[str]) -> None:
    """If a refused command line is prima.cpp's, raise an error that gives ours for it."""
    names = (word.partition("=")[0].replace("_", "-") for word in words)
    if used := [name for name in names if name in _PRIMA_RING]:
        command, notes = _translated(words)
        lines = f"{used[0]} is prima.cpp's. Here, run:", f"  {shlex.join(command)}", *notes
        raise InputError("\n".join(lines))


def _translated(words: Sequence[str]) -> tuple[list[str], list[str]]:
    old, rest = _prima_parser().parse_known_args(words)
    rank = _whole("--rank", old.rank, 0, MAX_RANKS - 1)
    world = _whole("--world", old.world or max(rank + 1, 2), rank + 1, MAX_RANKS)
    port = _whole("--data-port", old.data_port, 1, 65536 - world)
    command = ["pipeline-run", *(_PRIMA_RENAMED.get(word, word) for word in rest)]
    notes = []
    if world > 1:
        known = {(rank + 1) % world: old.next} | ({0: old.master} if old.master else {})
        hosts = [known.get(at) or f"HOST{at}" for at in range(world)]
        hosts = [f"[{host}]" if ":" in host and "[" not in host else host for host in hosts]
        peers = ",".join(f"{host}:{port + at}" for at, host in enumerate(hosts))
        command += ["--rank", str(rank), "--peers", peers]
        if unknown := [f"HOST{at}" for at in range(world) if not known.get(at)]:
            notes.append(f"Put that rank's address in place of {', '.join(unknown)}.")
        notes.append("Give every rank the same --peers. Each needs only that one port.")
    if old.windows and world > 1 and not rank:
        command += ["--layer-split", old.windows.replace(",", "/")]
    if old.gpu_mem:
        note = "A GPU is used by itself. In place of --gpu-mem, --gpu-layers bounds its part."
        notes.append(note)
    return command, notes


def _prima_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="pipeline-run", add_help=False)
    for name in *_PRIMA_RING, "--rank":
        parser.add_argument(name)
    parser.add_argument("-lw", "--layer-window", "--n-layer-window", dest="windows")
    parser.add_argument("-gm", "--gpu-mem")
    # The planner and the defaults have taken the place of these.
    for name in "--prefetch", "--force", "--keep-out-in-cuda":
        parser.add_argument(name, action="store_true")
    parser.add_argument("--splits")
    parser.add_argument("-k", "--n-cycles")
    parser.add_argument("--master-priority")
    parser.set_defaults(rank=0, data_port=_PRIMA_DATA_PORT)
    return parser


def _whole(name: str, value: object, low: int, high: int) -> int:
    try:
        return int(integer(low, high)(value))
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def main() -> None:
    run_program("pipeline-run", _run)


if __name__ == "__main__":
    main()
