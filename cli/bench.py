"""pipeline-bench: measures a ring."""

from . import (
    bench_codecs,
    bench_combined,
    bench_experts,
    bench_hosts,
    bench_plan,
    bench_serve,
    bench_speed,
    bench_streaming,
    bench_trace,
    benches,
)
from .commands import command_parser, run_command
from .flags import Parser
from .program import run_program

_EXAMPLES = """examples:
  the speed of two ranks on this machine:
    pipeline-bench speed -m model.gguf --local 2
  what each datatype does to the model's predictions:
    pipeline-bench codecs -m model.gguf -f text.txt --local 2
  one command's flags:
    pipeline-bench speed --help
"""


def make_parser() -> Parser:
    commands = (
        *(bench_speed, bench_codecs, bench_experts, bench_combined, bench_plan),
        *(bench_serve, bench_streaming, bench_hosts, bench_trace, benches),
    )
    return command_parser("pipeline-bench", "Measure a ring.", _EXAMPLES, commands)


def main() -> None:
    run_program("pipeline-bench", lambda: run_command(make_parser()))


if __name__ == "__main__":
    main()
