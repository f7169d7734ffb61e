"""A program of several commands, each in a module with an `add_command`."""

from argparse import Namespace
from collections.abc import Callable, Iterable
from types import ModuleType

from pipeline import ContextParams
from pipeline.options import pick

from .flags import Parser, add_version

_CONFIG_HELP = "take the flags that apply here from pipeline-run's TOML file"


def command_parser(prog: str, about: str, examples: str, modules: Iterable[ModuleType]) -> Parser:
    parser = Parser(prog=prog, description=about, epilog=examples)
    add_version(parser)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in modules:
        module.add_command(commands)
    for command in commands.choices.values():
        if shared := {one.dest for one in command.actions.values()} & {*ContextParams.options()}:
            command.add_argument("--config", metavar="FILE", help=_CONFIG_HELP)
            command.set_defaults(configurable=shared)
    return parser


def run_command(parser: Parser) -> int | None:
    flags = parser.parse_args()
    command: Callable[[Namespace], int | None] = flags.command
    if getattr(flags, "config", None) is None:
        return command(flags)

    from .config_file import ConfigFile

    config = ConfigFile(flags.config)
    with config.applied(pick(config.for_head(), flags.configurable), flags):
        return command(flags)
