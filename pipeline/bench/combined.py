"""`pipeline-bench combined`: solo against combined, and the memory that a peer frees."""

import contextlib
import json
import os
import random
import socket
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

from rich.console import RenderableType

from pipeline.cluster.worker.worker import Worker
from pipeline.engine.api.engine import Engine
from pipeline.engine.api.provenance import Provenance, provenance
from pipeline.engine.output.tasks import Completion
from pipeline.errors import InputError, PipelineError
from pipeline.params import ContextParams
from pipeline.params.ring import COMBINED, SOLO
from pipeline.system.topology import usable_cores

from .output import Progress, Report, table
from .params import CombinedParams
from .process import Child
from .ratios import Ratio, compare, in_turn


@dataclass(frozen=True)
class Speeds:
    """Tokens a second in one phase."""

    solo: float  # these two are medians
    combined: float
    residency_peer: float  # of one run in which only the peer holds its experts
    ratio: Ratio  # of combined over solo


@dataclass(frozen=True)
class CombinedReport(Report):
    """The report of `pipeline-bench combined`."""

    threads: int | None
    identical: bool
    memory: dict[str, dict[str, int]]  # the head's, by --expert-residency
    prefill_tokens_per_s: Speeds
    decode_tokens_per_s: Speeds
    provenance: Provenance

    def parts(self) -> Iterator[RenderableType]:
        phases = {"prefill": self.prefill_tokens_per_s, "decode": self.decode_tokens_per_s}
        rows = [
            [phase, *(f"{x:.1f}" for x in (s.solo, s.combined, s.residency_peer)), s.ratio.shown()]
            for phase, s in phases.items()
        ]
        headers = "tokens/s", "solo", "combined", "peer only", "combined / solo (95%)"
        yield table(headers, rows, left=["tokens/s"])
        rows = [
            [residency, *(f"{size / 2**20:.0f}" for size in sizes.values())]
            for residency, sizes in self.memory.items()
        ]
        yield table(["head, MiB", "peak", "idle", "weights", "cache"], rows, left=["head, MiB"])
        same = "bit-identical" if self.identical else "NOT bit-identical"
        yield f"Tokens and log-probabilities are {same} to solo."


def measure_combined(
    options: dict[str, Any], work: CombinedParams, progress: Progress
) -> CombinedReport:
    """`options` are the head's. Without `rpc_engine`, a peer is started here, on half the cores."""
    if options.get("role", "head") != "head":
        raise InputError("the bench is the head, so --role can only be head")
    prompt, generate, runs = work.prompt_tokens, work.decode_tokens, work.runs
    with contextlib.ExitStack() as stack:
        if not options.get("rpc_engine"):
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            own = {"threads": max(usable_cores() // 2, 1), "rpc_engine": f"127.0.0.1:{port}"}
            params = ContextParams.of(**(own | options | {"draft": "none"}))
            stack.enter_context(_local_peer(params, port))
        else:
            params = ContextParams.of(**(options | {"draft": "none"}))

        def run(engine: Engine, mode: str, seed: int) -> Completion:
            tokens = random.Random(seed).choices(range(engine.config.vocabulary), k=prompt)
            done = engine.generate(
                tokens, max_tokens=generate + 1, temp=0, ignore_eos=True, expert_mode=mode
            )
            if done.expert_mode != mode:
                raise PipelineError("A combined run fell back to solo, so it cannot be compared.")
            return done

        if prompt + generate >= (context := Engine(params).context):
            raise InputError(f"{prompt + generate + 1} tokens do not fit a context of {context}")
        # First, since a process's peak never falls.
        progress("With --expert-residency peer")
        with Engine(replace(params, expert_residency="peer")) as engine:
            run(engine, COMBINED, -1)  # to warm up
            remote = run(engine, COMBINED, 0)
            memory = {"peer": _memory(engine)}
        series: dict[str, list[Completion]] = {SOLO: [], COMBINED: []}
        with Engine(replace(params, expert_residency="both")) as engine:
            run(engine, COMBINED, -1)
            for seed in range(runs):
                progress(f"Round {seed + 1} of {runs}")
                for mode in in_turn((COMBINED, SOLO), seed):
                    series[mode].append(run(engine, mode, seed))
            memory["both"], made = _memory(engine), provenance(engine, 0)

    pairs = [*zip(series[SOLO], series[COMBINED], strict=True), (series[SOLO][0], remote)]
    identical = all((a.tokens, a.logprobs) == (b.tokens, b.logprobs) for a, b in pairs)

    def speeds(name: str) -> Speeds:
        solo, both = ([getattr(done, name) for done in series[mode]] for mode in (SOLO, COMBINED))
        return Speeds(median(solo), median(both), getattr(remote, name), compare(both, solo))

    prefill, decode = speeds("prefill_tokens_per_s"), speeds("decode_tokens_per_s")
    return CombinedReport(params.threads, identical, memory, prefill, decode, made)


def _memory(engine: Engine) -> dict[str, int]:
    head = engine.ranks()[0]
    names = ("peak_rss_bytes", "idle_rss_bytes", "weight_bytes", "peak_cache_bytes")
    return {name: getattr(head, name) for name in names}


@contextlib.contextmanager
def _local_peer(params: ContextParams, port: int) -> Iterator[None]:
    shared = ("model", "threads", "backend", "device", "cluster_key", "cache_dir")
    options = {name: getattr(params, name) for name in shared} | {"role": "worker", "listen": port}
    path = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    with Child([sys.executable, "-P", "-m", __name__, json.dumps(options)], path) as peer:
        peer.await_port(port, params.connect_timeout)
        yield


if __name__ == "__main__":
    Worker(ContextParams.of(**json.loads(sys.argv[1])), given=()).run()
