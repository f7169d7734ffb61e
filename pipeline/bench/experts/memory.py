"""Peak memory, from a fresh process, since a process's peak never falls."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from pipeline.engine.api.ring import Ring
from pipeline.errors import PipelineError
from pipeline.params import ContextParams

from .report import Memory


def measure_memory(options: dict[str, Any], prompt: Sequence[int], generate: int) -> Memory:
    done = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=json.dumps([options, list(prompt), generate]),
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        why = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
        raise PipelineError(f"The run that measures memory failed: {why}")
    return Memory(**json.loads(done.stdout))


def _measure(options: dict[str, Any], prompt: list[int], generate: int) -> Memory:
    with Ring(ContextParams.of(**options), draft="none") as ring:
        ring.generate(prompt, max_tokens=generate, temp=0, ignore_eos=True)
        rank = ring.ranks()[0]
    slots = int(rank.experts["slot_bytes"])
    parts = rank.idle_rss_bytes, rank.weight_bytes, slots, rank.peak_cache_bytes
    return Memory(rank.peak_rss_bytes, *parts, rank.peak_rss_bytes - sum(parts))


if __name__ == "__main__":
    print(json.dumps(asdict(_measure(*json.load(sys.stdin)))))
