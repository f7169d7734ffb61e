"""The one way that a bench becomes a command: its flags, its run, and where its report goes."""

import argparse
import contextlib
import logging
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from pipeline import ContextParams, InputError, PipelineError
from pipeline.bench.params import STDOUT, OutputParams
from pipeline.comm.codecs.datatypes import load_plugins
from pipeline.options import Params, flag, pick

from .bench_output import print_rich, progress_line
from .flags import Commands, add_options, given, new_command

if TYPE_CHECKING:
    from pipeline.bench.output import Progress, Report

Options: TypeAlias = dict[str, Any]
Measure: TypeAlias = Callable[[Any, Options, "Progress"], "Report | Iterator[Report]"]


@dataclass(frozen=True)
class Bench:
    """A command of pipeline-bench, which has the name of its `measure`.

    `measure` takes the bench's params, the given `ring` options and `arguments`, and a Progress.
    It returns a report. If unfinished results are worth keeping, it yields reports as it goes, and
    the latest is shown however the run ends.
    """

    measure: Measure
    params: type[Params]
    about: str
    usage: str | None = None
    examples: str | None = None
    ring: Collection[str] = ()  # the options of ContextParams that it takes
    outputs: Collection[str] = ()  # those of OutputParams, beside --json
    arguments: Mapping[str, Options] = field(default_factory=dict)  # others, for add_argument
    quiet: bool = False  # whether the ring's ordinary log lines are left out

    def add_to(self, commands: Commands) -> None:
        name = self.measure.__name__
        parser = new_command(commands, name, self._run, self.about, self.examples, self.usage)
        for name, settings in self.arguments.items():
            parser.add_argument(name, **settings)
        add_options(parser, self.params)
        add_options(parser, OutputParams, OutputParams.options().keys() - {"json", *self.outputs})
        add_options(parser, ContextParams, ContextParams.options().keys() - set(self.ring))

    def _run(self, flags: argparse.Namespace) -> None:
        load_plugins(getattr(flags, "comm_plugin", ()))  # whose datatypes the params may name
        params = self.params.of(**given(flags, self.params))
        output = OutputParams.of(**given(flags, OutputParams))
        others = [settings.get("dest", name) for name, settings in self.arguments.items()]
        options = pick(vars(flags), [*self.ring, *others])
        if "model" in self.ring and not options.get("model"):
            raise InputError("--model is required")
        _check_files(output, options | params.as_options())
        if self.quiet and not flags.verbose:
            logging.getLogger("pipeline").setLevel(logging.WARNING)

        report = None
        try:
            with progress_line() as progress:
                measured = self.measure(params, options, progress)
                for report in measured if isinstance(measured, Iterator) else [measured]:
                    if path := getattr(params, "output", None):
                        is_csv = "csv" in self.outputs and not path.lower().endswith(".json")
                        _write(path, report.as_csv() if is_csv else f"{report.as_json()}\n")
        finally:
            if report:
                _deliver(report, output)
        if report and (failure := report.failure()):
            raise PipelineError(failure)


def bench(params: type[Params], **fields: Any) -> Callable[[Measure], Bench]:
    """A decorator that makes a function the `measure` of a Bench."""
    return lambda measure: Bench(measure, params, **fields)


def _check_files(output: OutputParams, options: Options) -> None:
    """Refuse now what could not be written after the run, or would replace one of its files."""
    from pipeline.bench.output import check_plot_path, check_writable

    if output.json and output.csv == STDOUT:
        raise InputError("--json and --csv cannot both be printed; give --csv a file")
    csv = None if output.csv == STDOUT else output.csv
    files: Options = {**options, "csv": csv, "plot": output.plot}
    inputs = ("file", "model", "host_file", "cluster_key")
    used = {os.path.realpath(files[name]): flag(name) for name in inputs if files.get(name)}
    if trace := files.get("path"):
        used[os.path.realpath(trace)] = "the trace's FILE"
    for name in "csv", "plot", "trace", "output":
        if path := files.get(name):
            (check_plot_path if name == "plot" else check_writable)(path, flag(name))
            if other := used.get(os.path.realpath(path)):
                raise InputError(f"{flag(name)} and {other} both name {path}")
            used[os.path.realpath(path)] = flag(name)


def _deliver(report: "Report", output: OutputParams) -> None:
    """Each output is tried, whatever happens to the others."""
    with contextlib.ExitStack() as files:  # which writes them last first
        if output.plot:
            files.callback(report.plot, output.plot)
        if output.csv and output.csv != STDOUT:
            files.callback(_write, output.csv, report.as_csv())
        if output.json:
            print(report.as_json(), flush=True)
        elif output.csv == STDOUT:
            print(report.as_csv(), end="", flush=True)
        else:
            print_rich(report)


def _write(path: str, text: str) -> None:
    from pipeline.bench.output import write_file

    write_file(path, text.encode(errors="replace"))
