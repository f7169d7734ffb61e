"""pipeline-ctl: inspects and steers a cluster."""

from . import ctl_cache, ctl_expert_mode, ctl_info, ctl_keygen, ctl_plan
from .flags import Parser
from .program import run_program


def make_parser() -> Parser:
    parser = Parser(prog="pipeline-ctl", description="Inspect and steer a cluster.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (ctl_info, ctl_plan, ctl_expert_mode, ctl_keygen, ctl_cache):
        module.add_command(commands)
    return parser


def _run() -> int | None:
    flags = make_parser().parse_args()
    status: int | None = flags.command(flags)
    return status


def main() -> None:
    run_program("pipeline-ctl", _run)


if __name__ == "__main__":
    main()
