"""Feeds damaged input to the parsers, each in a process of its own. Exits with 1 on a finding."""

import argparse
import logging
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

from . import messages, model_files, stored  # noqa: F401
from .cases import TARGETS, is_accepted
from .models import Models

HANG_S = 60
PROCESSES = multiprocessing.get_context("fork")


def fuzz(target, models, folder, args, current):
    feed, found, accepted = target.prepare(models, folder), {}, 0
    deadline, case = time.process_time() + args.seconds, args.first
    while case == args.first or time.process_time() < deadline:
        current.value = case
        try:
            accepted += is_accepted(target, feed, case)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a library in Rust panics with one that is no Exception
            frame = traceback.extract_tb(error.__traceback__)[-1]
            if found.setdefault((type(error), frame.filename, frame.lineno), case) == case:
                print(f"{_replay(target, case)}:\n{traceback.format_exc()[-2500:]}", flush=True)
        case += 1
    counts = f"{case - args.first:7} cases, {accepted:6} accepted, {len(found)} findings"
    print(f"{target.name:18} {counts}", flush=True)
    current.value = -1
    os._exit(
        bool(found) or (not accepted and case - args.first > 100)
    )  # a target that tests nothing


def passes(target, models, folder, args):
    folder.mkdir()
    current = PROCESSES.RawValue("q", -1)
    child = PROCESSES.Process(target=fuzz, args=(target, models, folder, args, current))
    child.start()
    seen = None
    while child.is_alive() and (seen != current.value or seen < 0):
        seen = current.value
        child.join(HANG_S)
    if current.value >= 0:
        print(f"{_replay(target, current.value)}: it {'hangs' if child.is_alive() else 'crashes'}")
    child.kill()
    child.join()
    return child.exitcode == 0


def _replay(target, case):
    return f"FINDING with {target.name} --first {case} --seconds 0"


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"some of {', '.join(TARGETS)} (default: all)")
    parser.add_argument("--seconds", type=float, default=3, help="of processor time for each")
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    parser.add_argument("--models", type=Path, help="a folder made by tests.fuzz.models")
    args = parser.parse_args()
    if unknown := set(args.targets) - set(TARGETS):
        parser.error(f"there is no target {unknown.pop()}")
    logging.disable()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ["PIPELINE_CACHE_DIR"] = str(scratch / "cache")
        models = Models(args.models) if args.models else Models.saved(scratch / "models")
        chosen = args.targets or TARGETS
        passed = [passes(TARGETS[one], models, scratch / one, args) for one in chosen]
        return not all(passed)


if __name__ == "__main__":
    sys.exit(main())
