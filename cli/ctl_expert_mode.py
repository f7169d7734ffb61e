"""pipeline-ctl expert-mode: whether a running head's requests use its expert peers."""

import argparse
import logging

from pipeline.errors import RingError
from pipeline.params.ring import COMBINED, SOLO

from .ctl_info import add_rank_flags, as_json, ask_rank, shown
from .flags import Commands, new_command

log = logging.getLogger("pipeline")


def add_command(commands: Commands) -> None:
    about = "show or set whether a head's requests run solo or combined"
    parser = new_command(
        commands, "expert-mode", _expert_mode, about, more="Prints the mode that really applies."
    )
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
