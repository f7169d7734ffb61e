"""pipeline-ctl info: what a running rank says of itself."""

import argparse
import json
from typing import Any

from pipeline.errors import InputError
from pipeline.options import number
from pipeline.params.ring import RingOptions

from .flags import Commands, Parser, new_command


def add_command(commands: Commands) -> None:
    about = "show a running rank's role, mode, peers and model"
    info = new_command(commands, "info", _info, about)
    add_rank_flags(info)


def add_rank_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("address", metavar="[HOST:]PORT", help="the rank's --listen, or its entry in --peers")
    add("--cluster-key", metavar="FILE", help="the key, if the rank has one")
    add("--timeout", metavar="S", default=10, help="seconds to wait for the answer (default: 10)")
    add("--json", action="store_true", help="print the answer as one JSON object")


def ask_rank(flags: argparse.Namespace, name: str, meta: dict[str, Any]) -> dict[str, Any]:
    """The answer to the control message of this name."""
    try:
        address = RingOptions.options()["listen"].metadata["option"].convert(flags.address)
        timeout = number(0.1, 1e6)(flags.timeout)
    except InputError as error:
        raise InputError(f"{error} (see pipeline-ctl --help)") from None

    # Imported late, so that --help and a bad flag need not wait for numpy.
    from pipeline.cluster.protocol import ControlTag
    from pipeline.cluster.rank.admin import ask
    from pipeline.comm.keys import find_key

    return ask(address, find_key(flags.cluster_key), timeout, ControlTag[name], meta)


def as_json(answer: dict[str, Any]) -> str:
    return json.dumps(answer, default=repr)


def shown(value: object) -> str:
    """A rank's words, with nothing that a terminal would obey."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return ", ".join(map(shown, value)) or "-"
    if isinstance(value, dict):
        return "(" + ", ".join(f"{shown(key)} {shown(item)}" for key, item in value.items()) + ")"
    return "".join(c if c.isprintable() else " " for c in str(value)) or "-"


def _info(flags: argparse.Namespace) -> None:
    answer = ask_rank(flags, "ENGINE_INFO", {})
    lines = [f"{shown(name):24}{shown(value)}" for name, value in answer.items()]
    print(as_json(answer) if flags.json else "\n".join(lines))
