"""pipeline-bench: its commands, which import their code late so that --help needs no numpy."""

from __future__ import annotations

import argparse
import logging
import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from pipeline import ContextParams, InputError, PipelineError, SamplingParams
from pipeline.bench import params as own
from pipeline.bench.params import STDOUT, OutputParams
from pipeline.comm.codecs import calibration
from pipeline.comm.codecs.datatypes import EXACT, load_plugins
from pipeline.options import Params, flag, number, pick
from pipeline.params import DraftOptions
from pipeline.params.memory import ReuseOptions

from .bench_output import print_rich, progress_line
from .flags import Commands, Parser, add_options, given, new_command
from .program import command_parser, run_command, run_program
from .text_files import LongText, read_text

if TYPE_CHECKING:
    from pipeline.bench.hosts import Host, Job
    from pipeline.bench.output import Progress, Report

Options: TypeAlias = dict[str, Any]
Measure: TypeAlias = Callable[[Any, Options, "Progress"], "Report | Iterator[Report]"]
_MODEL = ("model", "context", "quant", "cache_type", "threads")
_DEVICE = ("backend", "device", "gpu_layers", "cpu_moe", "chunk_size")
_OF_A_SERVICE = ("once", "parallel", "prefix_cache")
_NOT_FOR_A_SWEEP = (
    *("local", "rank", "role", "join", "discover", "rpc_engine"),
    *("chat", "perplexity", "serve", "models_preset", "link"),
)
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
        calibration.load(getattr(flags, "comm_calibration", ()))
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
    if output.plot and options.get("codecs") is False:
        raise InputError("--plot needs --codecs")
    csv = None if output.csv == STDOUT else output.csv
    files: Options = {**options, "csv": csv, "plot": output.plot}
    inputs = ("file", "model", "host_file", "cluster_key", "choices")
    used = {os.path.realpath(files[name]): flag(name) for name in inputs if files.get(name)}
    for name in "comm_plugin", "comm_calibration":
        used |= {os.path.realpath(path): flag(name) for path in files.get(name, ())}
    if trace := files.get("path"):
        used[os.path.realpath(trace)] = "the trace's FILE"
    for name in "csv", "plot", "trace", "output", "window_rows", "token_rows", "resume":
        if path := files.get(name):
            (check_plot_path if name == "plot" else check_writable)(path, flag(name))
            if other := used.get(os.path.realpath(path)):
                raise InputError(f"{flag(name)} and {other} both name {path}")
            used[os.path.realpath(path)] = flag(name)


def _deliver(report: Report, output: OutputParams) -> None:
    """Each output is tried, whatever happens to the others."""
    with ExitStack() as files:  # which writes them last first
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


def _all_but(*names: str) -> set[str]:
    return ContextParams.options().keys() - set(names)


@bench(
    own.SpeedParams,
    about="measure prefill, decode, time to first token, many streams, drafts and peak memory",
    usage="-m MODEL [--local N | --peers H:P,H:P] [--against FOLDER] ...",
    examples="""examples:
  one rank against llama.cpp:
    pipeline-bench speed -m model.gguf -t 2 --against ~/llama.cpp
  two ranks on slow links against two RPC servers:
    pipeline-bench speed -m model.gguf --local 2 -t 1 --link 50mbit,5ms --against ~/llama.cpp
  what a small model's drafts gain in chat, and against drafting and then waiting:
    pipeline-bench speed -m model.gguf --local 2 --measure chat --draft small.gguf --against-wait
""",
    ring=_all_but(*_OF_A_SERVICE),
    outputs=["csv"],
)
def speed(params: own.SpeedParams, options: Options, progress: Progress) -> Report:
    from pipeline.bench.speed.measure import measure_speed

    return measure_speed(ContextParams.of(**options), params, progress, "draft" in options)


@bench(
    own.CodecsParams,
    about="measure wire datatypes: their bits, their quality and the ring's speed",
    usage="-m MODEL -f TEXT (--local N | --peers H:P,H:P) [--comm-datatype A,B] ...",
    examples="""examples:
  every datatype at three cuts, with a plot:
    pipeline-bench codecs -m model.gguf -f wiki.txt --local 4 --windows 8 --plot quality.png
  quality against speed on two links, in a sweep that can be resumed:
    pipeline-bench codecs -m model.gguf -f wiki.txt --local 2 --windows 8 --resume study.jsonl \\
        --link 5mbit,5ms --link 50mbit,5ms --comm-datatype f16,q4_0,rot4 --plot speed.png
  some datatypes, as JSON:
    pipeline-bench codecs -m model.gguf -f wiki.txt --local 4 --windows 8 --json \\
        --comm-datatype q4_0,rot4,sparse --comm-sparse-percentage 10,25,50
  where one cut hurts least:
    pipeline-bench codecs -m model.gguf -f wiki.txt --local 2 --windows 8 --cuts 2-28:2 \\
        --comm-datatype q4_0,rot4 --plot cuts.png
""",
    ring=_all_but(*_OF_A_SERVICE, *own.CodecsParams.options()),
    outputs=["csv", "plot"],
)
def codecs(params: own.CodecsParams, options: Options, progress: Progress) -> Iterator[Report]:
    from pipeline.bench.codecs.choices import read_questions
    from pipeline.bench.codecs.measure import measure_codecs

    ring = ContextParams.of(**options)
    questions = read_questions(read_text(params.choices), params.choices) if params.choices else []
    with closing(LongText(params.file)) as text:
        yield from measure_codecs(ring, params, text, questions, progress)


@bench(
    own.ExpertsParams,
    about="measure experts from disk: hit rate, bytes a token, and where the time goes",
    usage="-m MODEL [--expert-slots N,N] [--chunk-kb N,N] [--io-threads N,N] ...",
    examples="""\
The first value of each list makes the base setting, and each other value is tried in its place.

examples:
  the whole sweep, with a plot:
    pipeline-bench experts -m model.gguf --plot experts.png
  only the size of the cache, on your own text:
    pipeline-bench experts -m model.gguf -f notes.txt --expert-cache 4GiB,1GiB,8GiB \\
        --chunk-kb 256 --io-threads 16 --expert-prefetch auto
""",
    ring=[*_MODEL, *_DEVICE],
    outputs=["csv", "plot"],
)
def experts(params: own.ExpertsParams, options: Options, progress: Progress) -> Report:
    from pipeline.bench.experts import measure_experts

    ring = ContextParams.of(**options)
    text = None if params.file is None else read_text(params.file)
    return measure_experts(ring, params, text, progress)


@bench(
    own.CombinedParams,
    about="measure solo against combined mode, and the memory that an expert peer frees",
    usage="-m MODEL [-t N] [--rpc-engine HOST:PORT] ...",
    examples="Without --rpc-engine, a peer is started on this machine.",
    ring=_all_but("once", "join", "rank", "prefix_cache", "expert_mode", "expert_residency")
    - {"combined_split_mode", "combined_tensor_split"},
)
def combined(params: own.CombinedParams, options: Options, progress: Progress) -> Report:
    from pipeline.bench.combined import measure_combined

    return measure_combined(options, params, progress)


@bench(
    own.PlanParams,
    about="measure the planner's choice and prediction, against splits that are tried",
    usage="-m MODEL --machine SETTINGS --machine SETTINGS ...",
    examples="""examples:
  a head with two threads, and a worker with one behind a slow link:
    pipeline-bench plan -m model.gguf --machine threads=2 --machine "threads=1 link=50mbit,5ms"
""",
    ring=[
        *(*_MODEL, "optimize", "parallel", "cache_dir", "n_layer_window", "prefetch"),
        *("comm_datatype", "comm_sparse_percentage"),
    ],
    quiet=True,
)
def plan(params: own.PlanParams, options: Options, progress: Progress) -> Report:
    from pipeline.bench.plan import measure_plan

    return measure_plan(ContextParams.of(**options), params, progress)


@bench(
    own.ServeParams,
    about="measure a server: the cost of HTTP, a chat's second turn, and a soak with many clients",
    usage="-m MODEL [--local N] [--parts LIST] ...",
    examples="""examples:
  the cost of HTTP, a chat's second turn, and a short soak:
    pipeline-bench serve -m model.gguf --local 2
  64 clients for ten minutes; the exit status is 1 if the soak fails:
    pipeline-bench serve -m model.gguf --local 2 --parts soak --seconds 600
""",
    ring=[
        *(
            *_MODEL,
            *_DEVICE,
            "local",
            "layer_split",
            "tensor_parallel",
            "parallel",
            "cache_dir",
            "comm_datatype",
        ),
        *(*DraftOptions.options(), *ReuseOptions.options()),
    ],
    quiet=True,
)
def serve(params: own.ServeParams, options: Options, progress: Progress) -> Report:
    from pipeline.bench.serve import measure_server

    return measure_server([sys.executable, "-m", f"{__package__}.run"], options, params, progress)


@bench(
    own.StreamingParams,
    about="measure decode with too little memory, and what prefetch and windows gain",
    usage="-m MODEL [--local N] [--memory-share X | --max-memory SIZE] ...",
    examples="""examples:
  two ranks with memory for half of the model:
    pipeline-bench streaming -m model.gguf --local 2
  the same, as if each rank had a slower drive of its own:
    pipeline-bench streaming -m model.gguf --local 2 --disk-rate 1GB
""",
    ring=_all_but(*_OF_A_SERVICE, "prefetch", "n_layer_window"),
)
def streaming(params: own.StreamingParams, options: Options, progress: Progress) -> Report:
    from pipeline.bench.streaming import measure_streaming

    return measure_streaming(ContextParams.of(**options), params, progress)


@bench(
    own.HostsParams,
    about="measure a sweep of settings on several machines, over ssh",
    usage="--hosts H,H [--sweep FLAG=A,B] ... -- -m MODEL [flags of pipeline-run]",
    examples="""examples:
  three datatypes on two and on three machines, of which only the first needs the model:
    pipeline-bench hosts --hosts a,b,c --sweep comm-datatype=f32,f16,q8_0 --sweep ranks=2,3 \\
        --output results.csv -- -m models/model.gguf -n 128
  their quality against their speed, with the text on the first machine too:
    pipeline-bench hosts --hosts a,b,c --codecs --plot speed.png -- -m models/model.gguf \\
        -f wiki.txt --windows 8 --comm-datatype f16,q8_0,rot4
""",
    outputs=["csv", "plot"],
    arguments={"flags": {"nargs": "*", "metavar": "FLAG", "help": "for pipeline-run, after --"}},
)
def hosts(params: own.HostsParams, options: Options, progress: Progress) -> Iterator[Report]:
    from pipeline.bench.hosts import measure_hosts, parse_hosts

    entries = list(params.hosts)
    if params.host_file:
        lines = (line.partition("#")[0].strip() for line in read_text(params.host_file).split("\n"))
        entries = list(filter(None, lines))
    machines, flags = parse_hosts(entries, params.port), options["flags"]
    jobs = (_codec_jobs if params.codecs else _run_jobs)(params, machines, flags)
    return measure_hosts(params, machines, list(jobs), progress)


def _run_jobs(
    params: own.HostsParams, machines: Sequence[Host], words: Sequence[str]
) -> Iterator[Job]:
    """Refuses what the head would, before any host is called."""
    from pipeline.bench.hosts import Job, command_line, distinct, flags_of, ranks_of

    from .run import make_parser

    parser = make_parser()
    first = parser.parse_args([*words, *flags_of(params.settings[0])])
    _refuse_in_a_sweep(first)
    has_prompt = hasattr(first, "prompt") or hasattr(first, "file")
    for setting in distinct(params.settings, machines, getattr(first, "comm_datatype", EXACT)):
        line = command_line(words, has_prompt, setting, ranks_of(setting, machines))
        parsed = parser.parse_args(line)
        SamplingParams.of(**given(parsed, SamplingParams))
        if not _names_files(parsed):
            ContextParams.of(**given(parsed, ContextParams))
        yield Job(setting, line, [])


def _codec_jobs(
    params: own.HostsParams, machines: Sequence[Host], words: Sequence[str]
) -> Iterator[Job]:
    """As `_run_jobs`. A worker gets the flags that are about its own machine."""
    from pipeline.bench.codecs.candidates import candidates
    from pipeline.bench.hosts import Job, distinct, flags_of, ranks_of, ring_flags

    from .task import SET_BY_THE_HEAD

    parser = make_parser()
    first = parser.parse_args(["codecs", *words, *flags_of(params.settings[0])])
    _refuse_in_a_sweep(first)
    for name in given(first, OutputParams):
        raise InputError(f"{flag(name)} goes before the --, since the report is made here")
    if hasattr(first, "plot_by"):
        raise InputError("--plot-by does not fit a sweep over hosts, which plots against speed")
    for name in ("window_rows", "token_rows", "resume") if len(params.settings) > 1 else ():
        if name in vars(first):
            raise InputError(f"each setting would use the one file of {flag(name)}; run them apart")
    for setting in distinct(params.settings, machines, getattr(first, "comm_datatype", "sparse")):
        peers = ring_flags(ranks_of(setting, machines))
        line = ["codecs", *words, *flags_of(setting), *peers, "--json"]
        parsed = parser.parse_args(line)
        ring = pick(vars(parsed), codecs.ring)
        if not _names_files(parsed):
            options = own.CodecsParams.of(**given(parsed, own.CodecsParams))
            candidates(ContextParams.of(**ring), options)
        workers = [
            flag(name) if one is True else f"{flag(name)}={one}"
            for name, value in ring.items()
            if name not in (*SET_BY_THE_HEAD, "model", "lora", "listen", "bind")
            for one in (value if isinstance(value, list) else [value])
        ]
        yield Job(setting, line, workers)


def _refuse_in_a_sweep(flags: argparse.Namespace) -> None:
    for name in ("peers", *_NOT_FOR_A_SWEEP):
        if getattr(flags, name, False):
            raise InputError(f"{flag(name)} does not fit a sweep, which makes and times the ring")


def _names_files(flags: argparse.Namespace) -> bool:
    """Whether checking them would need a file that may be on the hosts alone."""
    return hasattr(flags, "comm_plugin") or hasattr(flags, "comm_calibration")


@bench(
    Params,
    about="show where the time went in a file from --trace, with a Gantt chart",
    examples="""examples:
  trace a run, then read it:
    pipeline-run -m model.gguf --local 3 -p "Why is the sky blue?" --trace run.json
    pipeline-bench trace run.json
  a tenth of a second of it, as an image:
    pipeline-bench trace run.json --from 0.5 --to 0.6 --plot gantt.png
""",
    outputs=["plot"],
    arguments={
        "path": {"metavar": "FILE", "help": "the trace"},
        "--from": {"dest": "start", "metavar": "S", "help": "start S seconds into the trace"},
        "--to": {"dest": "end", "metavar": "S", "help": "end S seconds into the trace"},
    },
)
def trace(params: Params, options: Options, progress: Progress) -> Report:
    from pipeline.bench.trace.read import read_trace
    from pipeline.bench.trace.report import TraceReport
    from pipeline.bench.trace.timeline import make_timeline

    start, end = _seconds("--from", options["start"]) or 0.0, _seconds("--to", options["end"])
    if end is not None and end <= start:
        raise InputError(f"--to {end:g} must be later than --from {start:g}")
    return TraceReport(make_timeline(read_trace(options["path"]), start, end))


def _seconds(name: str, value: str | None) -> float | None:
    try:
        return None if value is None else float(number(0, 1e9)(value))
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


@bench(
    own.DeviceParams,
    about="check a GPU against the CPU, time its kernels and two models, and write a report",
    usage="[--device NAME] [--output FILE] ...",
    examples="It needs no model file and no network, and ends within eight minutes.",
    ring=["device"],
)
def device(params: own.DeviceParams, options: Options, progress: Progress) -> Iterator[Report]:
    from pipeline.bench.device.measure import measure_device

    return measure_device(ContextParams.of(model="random", **options), params, progress)


@bench(
    own.TypesParams,
    about="time the CPU's decode of some weight types, each against the GGUF type most like it",
    ring=["threads"],
)
def types(params: own.TypesParams, options: Options, progress: Progress) -> Report:
    from pipeline.bench.weight_types import measure_types

    return measure_types(params, ContextParams.of(model="random", **options).threads, progress)


@bench(
    own.ImageParams,
    about="measure the time to the first token with one image, against transformers",
    usage="-m MODEL [-t N] ...",
    ring=["model", "threads"],
    quiet=True,
)
def image(params: own.ImageParams, options: Options, progress: Progress) -> Report:
    from pipeline.bench.image import measure_image

    return measure_image(ContextParams.of(**options), params, progress)


@bench(
    own.EmbedParams,
    about="measure how fast short passages are embedded, against sentence-transformers",
    usage="-m MODEL [-t N] ...",
    ring=["model", "threads"],
    quiet=True,
)
def embed(params: own.EmbedParams, options: Options, progress: Progress) -> Iterator[Report]:
    from pipeline.bench.embedding import measure_embedding

    return measure_embedding(ContextParams.of(**options), params, progress)


def _add_commands(commands: Commands) -> None:
    for one in (
        speed,
        codecs,
        experts,
        combined,
        plan,
        serve,
        streaming,
        hosts,
        trace,
        device,
        types,
        embed,
        image,
    ):
        one.add_to(commands)


def make_parser() -> Parser:
    return command_parser("pipeline-bench", "Measure a ring.", _EXAMPLES, _add_commands)


def main() -> None:
    run_program("pipeline-bench", lambda: run_command(make_parser().parse_args()))


if __name__ == "__main__":
    main()
