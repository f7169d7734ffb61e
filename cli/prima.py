"""prima.cpp's flags, which are answered with the same command in ours."""

import argparse
import shlex
from collections.abc import Sequence

from pipeline.errors import InputError
from pipeline.options import integer
from pipeline.params import MAX_RANKS

from .flags import Parser

_RING = ("--world", "--master", "--next", "--data-port", "--signal-port")
_DATA_PORT = 9000  # its default
_RENAMED = {"-cnv": "--chat", "--conversation": "--chat", "--predict": "-n"}


def refuse_prima_flags(words: Sequence[str]) -> None:
    """If a refused command line is prima.cpp's, raise an error that gives ours for it."""
    used = [w for word in words if (w := word.partition("=")[0].replace("_", "-")) in _RING]
    if used:
        command, notes = _translated(words)
        lines = f"{used[0]} is prima.cpp's. Here, run:", f"  {shlex.join(command)}", *notes
        raise InputError("\n".join(lines))


def _translated(words: Sequence[str]) -> tuple[list[str], list[str]]:
    old, rest = _parser().parse_known_args(words)
    rank = _whole("--rank", old.rank, 0, MAX_RANKS - 1)
    world = _whole("--world", old.world or max(rank + 1, 2), rank + 1, MAX_RANKS)
    port = _whole("--data-port", old.data_port, 1, 65536 - world)
    command = ["pipeline-run", *(_RENAMED.get(word, word) for word in rest)]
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


def _parser() -> argparse.ArgumentParser:
    parser = Parser(prog="pipeline-run", add_help=False)
    for name in *_RING, "--rank":
        parser.add_argument(name)
    parser.add_argument("-lw", "--layer-window", "--n-layer-window", dest="windows")
    parser.add_argument("-gm", "--gpu-mem")
    # The planner and the defaults have taken the place of these.
    for name in "--prefetch", "--force", "--keep-out-in-cuda":
        parser.add_argument(name, action="store_true")
    parser.add_argument("--splits")
    parser.add_argument("-k", "--n-cycles")
    parser.add_argument("--master-priority")
    parser.set_defaults(rank=0, data_port=_DATA_PORT)
    return parser


def _whole(name: str, value: object, low: int, high: int) -> int:
    try:
        return int(integer(low, high)(value))
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
