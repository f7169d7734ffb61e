"""Run seeded faults on rings of real processes, and hold each to the uninterrupted answer."""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from tests.faults.harness import Harness
from tests.faults.scenario import PROMPT_TOKENS, SEEDS, Fault, Scenario, scenario
from tests.faults.verdict import Outcome


def seeds(text):
    spans = [[int(end) for end in span.split("-")] for span in text.split(",")]
    return [seed for span in spans for seed in range(span[0], span[-1] + 1)]


def run_all(harness, flags):
    def run(one):
        try:
            outcome, logs = harness.run(one, flags.peer_timeout, flags.deadline)
        except Exception as error:  # one seed must not cost the count of the others
            outcome, logs = Outcome([f"the harness raised {error!r}"]), harness.folder
        verdict = f"FAILED: {'; '.join(outcome.problems)}; see {logs}" if outcome.problems else "ok"
        print(f"{one}; {outcome.recoveries} recoveries: {verdict}", flush=True)
        return outcome

    began, chosen = time.monotonic(), list(map(scenario, flags.seeds or SEEDS))
    with ThreadPoolExecutor(flags.jobs) as pool:
        outcomes = list(pool.map(run, chosen))
    drawn = Counter(feature for one in chosen for feature in one.features)
    print("drawn:", ", ".join(f"{name} {count}" for name, count in sorted(drawn.items())))
    print(f"{sum(o.drafted for o in outcomes)} sent drafts")
    print(f"{sum(o.stopped for o in outcomes)} stopped at a replaced file, and named it")
    print(f"{sum(o.repeats > 0 for o in outcomes)} ran again, since a fault had missed")
    failed = [str(one.seed) for one, o in zip(chosen, outcomes, strict=True) if o.problems]
    print(
        f"{len(chosen) - len(failed)} of {len(chosen)} passed in {time.monotonic() - began:.0f} s"
    )
    if failed:
        print("failed:", ",".join(failed))
    return not failed


def time_resumption(harness, flags):
    """One of two workers is lost in decode. The other has the model, or all of it in its cache.

    Then the head is lost instead.
    """
    cache, times = harness.folder / "weights", {True: [], False: []}
    filling = Scenario(0, "load", (), workers=1, planned=True)
    problems = harness.run(filling, 10, cache=cache, layer_split=[1, 1000])[0].problems
    for seed in flags.seeds or range(8, 12):
        one = scenario(seed)
        fault = replace(one.faults[0], rank=1 + seed % 2, reach="all")
        for own_model in times:
            one = Scenario(seed, one.phase, (fault,), 2, own_model=own_model, planned=True)
            outcome, _ = harness.run(one, flags.peer_timeout, flags.deadline, cache=cache)
            problems += outcome.problems
            times[own_model] += [outcome.resumed_s] if outcome.resumed_s else []
            print(f"{one}; {outcome.problems or f'resumed in {outcome.resumed_s:.2f} s'}")
    named = {"own copy": times[True], "cache": times[False], "kill": [], "stop": []}
    for seed in range(34, 34 + 40 * 6, 40):
        for kind in "kill", "stop":  # the head, whose standby is each worker in turn
            fault = Fault(kind, "decode", 0, PROMPT_TOKENS + 10, 0, "all")
            one = Scenario(seed, "decode", (fault,), 2, "lost head", planned=True, server=True)
            outcome, _ = harness.run(one, flags.peer_timeout, flags.deadline, cache=cache)
            problems += outcome.problems
            named[kind] += [outcome.resumed_s] if outcome.resumed_s else []
            print(f"{one}; {outcome.problems or f'resumed in {outcome.resumed_s:.2f} s'}")
    for name, seconds in named.items():
        if seconds:
            print(
                f"{name}: from detection to text, median "
                f"{statistics.median(seconds):.2f} s, longest {max(seconds):.2f} s"
            )
    return not problems


def main():
    parser = argparse.ArgumentParser(prog="scripts/faults", description=__doc__)
    add = parser.add_argument
    add("seeds", nargs="?", type=seeds, help="such as 3 or 0-23,57 (default: 0-999)")
    add("--jobs", type=int, default=4, help="trials at once (default: 4)")
    add("--peer-timeout", type=float, default=1, metavar="S", help="the ring's (default: 1)")
    add("--deadline", type=float, default=60, metavar="S", help="for a trial (default: 60)")
    add("--time", type=Path, metavar="MODEL", help="instead, time this model's recovery")
    flags = parser.parse_args()
    if flags.time and not flags.time.exists():
        parser.error(f"there is no model at {flags.time}")
    folder = Path(tempfile.mkdtemp(prefix="pipeline-faults-"))
    os.environ["PIPELINE_CACHE_DIR"] = str(folder / "cache")
    with closing(Harness(folder, flags.time and flags.time.absolute())) as harness:
        passed = (time_resumption if flags.time else run_all)(harness, flags)
    if passed:
        shutil.rmtree(folder)
    sys.exit(0 if passed else f"The logs are in {folder}")


if __name__ == "__main__":
    main()
