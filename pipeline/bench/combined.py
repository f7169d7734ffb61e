"""`pipeline-bench combined`: solo against combined, and the memory that a peer frees."""

import contextlib
import json
import os
import random
import socket
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from statistics import median
from typing import Any

from pipeline.cluster.worker.worker import Worker
from pipeline.engine.api.ring import Ring, config_of
from pipeline.engine.output.tasks import Completion
from pipeline.errors import InputError, PipelineError
from pipeline.params import ContextParams
from pipeline.params.combined import COMBINED, SOLO
from pipeline.system.processes import usable_cores

from .child import Child
from .ratios import compare

_SPEEDS = ("prefill_tokens_per_s", "decode_tokens_per_s")


def measure_combined(
    options: dict[str, Any], prompt: int, generate: int, runs: int, progress: Callable[[str], None]
) -> dict[str, Any]:
    """`options` are the head's. Without `rpc_engine`, a peer is started here, on half the cores."""
    with contextlib.ExitStack() as stack:
        if not options.get("rpc_engine"):
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            own = {"threads": max(usable_cores() // 2, 1), "rpc_engine": f"127.0.0.1:{port}"}
            params = ContextParams.of(**(own | options | {"draft": "none"}))
            stack.enter_context(_local_peer(params, port))
        else:
            params = ContextParams.of(**(options | {"draft": "none"}))

        def run(ring: Ring, mode: str, seed: int) -> Completion:
            tokens = random.Random(seed).choices(range(config_of(ring).vocabulary), k=prompt)
            done = ring.generate(
                tokens, max_tokens=generate + 1, temp=0, ignore_eos=True, expert_mode=mode
            )
            if done.expert_mode != mode:
                raise PipelineError("A combined run fell back to solo, so it cannot be compared.")
            return done

        if prompt + generate >= (context := Ring(params).context):
            raise InputError(f"{prompt + generate + 1} tokens do not fit a context of {context}")
        # First, since a process's peak never falls.
        progress("With --expert-residency peer")
        with Ring(replace(params, expert_residency="peer")) as ring:
            remote = [run(ring, COMBINED, seed) for seed in (-1, 0)][1:]
            memory = {"peer": _memory(ring)}
        series: dict[str, list[Completion]] = {SOLO: [], COMBINED: []}
        with Ring(replace(params, expert_residency="both")) as ring:
            run(ring, COMBINED, -1)
            for seed in range(runs):
                progress(f"Round {seed + 1} of {runs}")
                for mode in (SOLO, COMBINED)[:: 1 if seed % 2 else -1]:
                    series[mode].append(run(ring, mode, seed))
            memory["both"] = _memory(ring)

    pairs = [*zip(series[SOLO], series[COMBINED], strict=True), (series[SOLO][0], remote[0])]
    result: dict[str, Any] = {
        "threads": params.threads,
        "identical": all((a.tokens, a.logprobs) == (b.tokens, b.logprobs) for a, b in pairs),
        "memory": memory,
    }
    for speed in _SPEEDS:
        values = {mode: [getattr(done, speed) for done in series[mode]] for mode in series}
        result[speed] = {mode: median(values[mode]) for mode in values} | {
            "residency_peer": getattr(remote[0], speed),
            "ratio": asdict(compare(values[COMBINED], values[SOLO])),
        }
    return result


def _memory(ring: Ring) -> dict[str, int]:
    head = ring.ranks()[0]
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
