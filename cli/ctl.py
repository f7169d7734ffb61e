"""pipeline-ctl: inspects and steers a cluster."""

from importlib import import_module
from importlib.util import find_spec

from .flags import Parser
from .program import run_program


def make_parser() -> Parser:
    parser = Parser(prog="pipeline-ctl", description="Inspect and steer a cluster.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in ("info", "plan", "expert_mode", "keygen", "cache"):
        if find_spec(f".ctl_{name}", __package__):
            import_module(f".ctl_{name}", __package__).add_command(commands)
    return parser


def _run() -> int | None:
    flags = make_parser().parse_args()
    status: int | None = flags.command(flags)
    return status


def main() -> None:
    run_program("pipeline-ctl", _run)


if __name__ == "__main__":
    main()
