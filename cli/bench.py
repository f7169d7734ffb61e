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
)
from .flags import Parser
from .program import run_program


def make_parser() -> Parser:
    parser = Parser(prog="pipeline-bench", description="Measure a ring.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    bench_speed.add_command(commands)
    bench_codecs.add_command(commands)
    bench_experts.add_command(commands)
    bench_combined.add_command(commands)
    bench_plan.add_command(commands)
    bench_serve.add_command(commands)
    bench_streaming.add_command(commands)
    bench_hosts.add_command(commands)
    bench_trace.add_command(commands)
    return parser


def _run() -> int | None:
    flags = make_parser().parse_args()
    status: int | None = flags.command(flags)
    return status


def main() -> None:
    run_program("pipeline-bench", _run)


if __name__ == "__main__":
    main()
