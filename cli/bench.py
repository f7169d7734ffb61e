"""pipeline-bench: measures a ring."""

from .benches import add_command
from .flags import Parser
from .program import command_parser, run_command, run_program

_EXAMPLES = """examples:
  the speed of two ranks on this machine:
    pipeline-bench speed -m model.gguf --local 2
  what each datatype does to the model's predictions:
    pipeline-bench codecs -m model.gguf -f text.txt --local 2
  whether this machine's GPU gives the CPU's bits, and how fast it is:
    pipeline-bench device
  one command's flags:
    pipeline-bench speed --help
"""


def make_parser() -> Parser:
    return command_parser("pipeline-bench", "Measure a ring.", _EXAMPLES, add_command)


def main() -> None:
    run_program("pipeline-bench", lambda: run_command(make_parser().parse_args()))


if __name__ == "__main__":
    main()
