"""pipeline-ctl expert-mode: whether a running head's requests use its expert peers."""

import argparse
import logging

from pipeline.errors import RingError
from pipeline.params.combined import COMBINED, SOLO

from .ctl_info import add_rank_flags, as_json, ask_rank, shown
from .flags import Parser

log = logging.getLogger("pipeline")


def add_command(commands: "argparse._SubParsersAction[Parser]") -> None:
    about = "show or set whether a head's requests run solo or combined"
    parser = commands.add_parser(
        "expert-mode",
        help=about,
        prog="pipeline-ctl expert-mode",
        description=f"{about.capitalize()}. Prints the mode that really applies.",
    )
    parser.set_defaults(command=_expert_mode)
    add_rank_flags(parser)
    parser.add_argument(
        "mode", nargs="?", choices=(SOLO, COMBINED), help="for requests that start from now on"
    )


def _expert_mode(flags: argparse.Namespace) -> None:
    if flags.mode:
        answer = ask_rank(flags, "SET_EXPERT_MODE", {"mode": flags.mode})
    else:
        answer = {"mode": ask_rank(flags, "ENGINE_INFO", {"quick": True}).get("mode")}
    if flags.json:
        print(as_json(answer))
    if answer.get("success") is False:
        raise RingError(shown(answer.get("reason")))
    if flags.mode not in (None, answer.get("mode")):
        log.warning("no expert peer is connected, so requests run solo until one is")
    if not flags.json:
        print(shown(answer.get("mode")))
