"""A program that runs another for `pipeline.bench.process`: `supervisor.py COMMAND...`.

It kills the command when its own standard input ends, so the command cannot outlive the bench, and
prints what the command used as a last line. It imports nothing of the package because it must be
small: Linux starts a child's peak memory at its parent's.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading

USAGE_MARK = "\0usage"  # then the exit status, peak resident bytes and CPU seconds


def main(command: list[str]) -> None:
    if sys.platform == "win32":
        sys.exit("measuring another program needs Linux or macOS")

    def kill_when_abandoned() -> None:
        os.read(0, 1)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)

    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0)
    except OSError as error:
        sys.exit(f"cannot start it: {error.strerror}")
    threading.Thread(target=kill_when_abandoned, daemon=True).start()
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    with contextlib.suppress(BrokenPipeError):
        line = f"\n{USAGE_MARK} {child.returncode} {peak} {usage.ru_utime + usage.ru_stime}\n"
        os.write(1, line.encode())


if __name__ == "__main__":
    main(sys.argv[1:])
