"""The argument parser: flags from the fields of the params, and --help's list of datatypes."""

import argparse
import sys
import textwrap
from collections.abc import Callable, Collection, Mapping
from dataclasses import MISSING
from typing import Any, NoReturn, TypeAlias

from pipeline.comm.codecs import datatypes
from pipeline.errors import InputError
from pipeline.options import Kind, Option, Params, flag

Commands: TypeAlias = "argparse._SubParsersAction[Parser]"
Command: TypeAlias = Callable[[argparse.Namespace], int | None]
_DATATYPES = {
    "f32": "exact",
    "f16, bf16": "16-bit floats",
    "f32_sparsity, sparse": "each row's largest values, as f32 or f16",
    "q8_0, q4_0, q2_k": "llama.cpp's block types",
    "rot2, rot3, rot4, rot6": "outliers apart, the rest rotated and quantised to that many bits",
    "shaped:bits=B": "fitted to the model at the start; B from 2 to 6, headers included",
    "auto": "times each link, and picks the most exact type that hides behind compute",
}
_COLUMN = 26


class Parser(argparse.ArgumentParser):
    """An argument parser whose long flags also take underscores, and which raises InputError."""

    def __init__(self, **settings: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(**{"allow_abbrev": False, "formatter_class": formatter, **settings})
        self._words: list[str] = []

    @property
    def actions(self) -> Mapping[str, argparse.Action]:
        return self._option_string_actions

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = list(sys.argv[1:] if args is None else args)
        for i, word in enumerate(words):
            name, equals, value = word.partition("=")
            if name.startswith("--") and name.replace("_", "-") in self._option_string_actions:
                words[i] = name.replace("_", "-") + equals + value
        self._words = words
        return super().parse_known_args(words, namespace)

    def format_help(self) -> str:
        """With the datatypes, including those of a --comm-plugin before or after --help."""
        if "--comm-datatype" not in self._option_string_actions:
            return super().format_help()
        finder = Parser(prog=self.prog, add_help=False)
        finder.add_argument("--comm-plugin", action="append", default=[])
        datatypes.load_plugins(finder.parse_known_args(self._words)[0].comm_plugin)
        return f"{super().format_help()}\n{_datatype_help()}"

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def new_command(
    commands: Commands,
    name: str,
    run: Command,
    about: str,
    examples: str | None = None,
    usage: str | None = None,
    more: str = "",
) -> Parser:
    """`about` goes in the list of commands, and with `more` in its own help."""
    command = commands.add_parser(
        name,
        help=about,
        usage=usage and f"%(prog)s {usage}",
        description=f"{about[0].upper()}{about[1:]}. {more}".strip(),
        epilog=examples,
    )
    command.set_defaults(command=run)
    command.add_argument("--verbose", action="store_true", help="log more, and show tracebacks")
    return command


class _Version(argparse.Action):
    """--version, which looks the version up only when it is asked for."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> None:
        from importlib.metadata import version

        print(parser.prog, version("pipeline-run"))
        parser.exit()


def add_version(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")


def add_options(
    parser: argparse.ArgumentParser, params: type[Params], without: Collection[str] = ()
) -> None:
    """One flag for each option. Values stay text, for the params to convert and check."""
    groups: dict[str, Any] = {}
    for name, field in params.options().items():
        if name in without:
            continue
        option: Option = field.metadata["option"]
        if option.group not in groups:
            groups[option.group] = parser.add_argument_group(option.group)
        settings: dict[str, Any] = {"action": "store_true"}
        if option.kind is not Kind.SWITCH:
            action = "append" if option.repeats else "store"
            settings = {"metavar": option.metavar, "action": action}
        if option.bare:
            settings |= {"nargs": "?", "const": option.bare}
        shown = option.metavar and field.default not in (None, (), "", MISSING)
        groups[option.group].add_argument(
            *sorted([flag(name), *option.aliases], key=lambda text: text.startswith("--")),
            dest=name,
            default=argparse.SUPPRESS,
            help=option.help + (f" (default: {field.default})" if shown else ""),
            **settings,
        )


def given(flags: argparse.Namespace, params: type[Params]) -> dict[str, Any]:
    """The options of `params` that the user set."""
    return {name: getattr(flags, name) for name in params.options() if hasattr(flags, name)}


def _datatype_help() -> str:
    lines = [
        "datatypes:",
        *(_row(f"  {names}", about) for names, about in _DATATYPES.items()),
    ]
    for plugin in filter(None, map(datatypes.registered.get, datatypes.names())):
        state = " (keeps state, so results are not exact)" * plugin.stateful
        lines.append(_row(f"  {plugin.name}", plugin.help + state))
        for key, option in plugin.options.items():
            limits = [
                f"{label} {value}"
                for label, value in (("at least", option.low), ("at most", option.high))
                if value is not None
            ]
            if option.choices is not None:
                limits.append("one of " + ", ".join(map(str, option.choices)))
            usual = (
                "a --comm-calibration file" if option.is_file else f"default: {option.default!s}"
            )
            facts = "; ".join([*limits, usual])
            lines.append(_row(f"    :{key}=VALUE", f"{option.help} ({facts})"))
    for name, reason in datatypes.broken.items():
        if name not in datatypes.registered:
            lines.append(_row(f"  {name}", f"unusable: {reason}"))
    return "\n".join(lines) + "\n"


def _row(term: str, about: str) -> str:
    first, rest = f"{term}  ".ljust(_COLUMN), " " * _COLUMN
    text = " ".join(about.split())
    return textwrap.fill(text, 80, initial_indent=first, subsequent_indent=rest) or term
