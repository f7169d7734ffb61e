"""Compiles a grammar in a child process first, to learn what memory that takes.

llguidance multiplies schemas out, so one kilobyte of `allOf`, of `required` beside
`additionalProperties` or of `multipleOf` can take gigabytes, and a failed allocation ends its
process. No rule over the keywords foresees every such case.

The child runs this file as a script. To start quickly, it imports nothing of the package.
"""

import contextlib
import faulthandler
import os
import re
import sys
import threading

MAX_BYTES = 32 << 20
MAX_SECONDS = 10
STACK_BYTES = 32 << 20  # a schema within the limits can fill a thread's usual stack

_LOOK_EVERY_S = 0.002
_ONE_AT_A_TIME = threading.Lock()


def memory_to_compile(grammar: str) -> int | None:
    """The bytes that compiling takes, or None if it goes past MAX_BYTES or MAX_SECONDS.

    Other faults are left to the caller. Raises OSError if no child can be started.
    """
    import subprocess

    import psutil
    from llguidance import _lib

    from pipeline.system.processes import limit_memory

    command = [sys.executable, "-I", "-S", __file__, os.path.dirname(_lib.__file__)]
    pipe, size = subprocess.PIPE, 0
    with (
        _ONE_AT_A_TIME,
        psutil.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as child,
    ):
        try:
            if not (pid := child.stdout.readline()):
                raise OSError("the process ended as it started")
            compiler = psutil.Process(int(pid))  # on Windows, the child is only its launcher
            limit_memory(compiler.pid, 8 * MAX_BYTES)  # in case this process dies or is held up
            idle = compiler.memory_info().rss
            child.stdin.write(grammar.encode(errors="replace"))
            child.stdin.close()
            while size <= MAX_BYTES:
                with contextlib.suppress(psutil.TimeoutExpired):
                    return None if child.wait(_LOOK_EVERY_S) else size
                with contextlib.suppress(psutil.NoSuchProcess):
                    size = max(size, compiler.memory_info().rss - idle)
            return None
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()


def _serve_the_parent(library: str) -> None:
    sys.path.insert(0, library)
    from _lib import LLMatcher, LLTokenizer  # type: ignore[import-not-found]

    def compile_(grammar: str) -> None:
        LLMatcher(LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()

    compile_('start: %json {"properties": {"a": {"type": "number"}}}')  # to page the library in
    print(os.getpid(), flush=True)
    grammar = sys.stdin.buffer.read().decode()
    compile_(re.sub(r"<\[\d+\]>", "<[0]>", grammar))  # the model's tokens are unknown here


if __name__ == "__main__":
    faulthandler.dump_traceback_later(MAX_SECONDS, exit=True)
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=_serve_the_parent, args=sys.argv[1:]).start()
