"""The chat, on a terminal of the test's own."""

import os
import re
import select
import subprocess
import sys
from contextlib import suppress

import pytest

from pipeline import Ring
from tests import tiny_models
from tests.fork_server import ROOT, Forked
from tests.processes import eventually

pty = pytest.importorskip("pty")

# Ctrl-C needs a controlling terminal. The prompts go to the log, so that the test sees them.
START = """
import fcntl, os, sys, termios
os.setsid()
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
from pipeline import Conversation
from cli.run import main

def told(self, prompt, stream=Conversation.stream, **options):
    print(repr((prompt, options)), file=open(os.environ["TOLD"], "a"), flush=True)
    return stream(self, prompt, **options)

Conversation.stream = told
main()
"""
UP, LEFT, CTRL_C, CTRL_D = "\x1b[A", "\x1b[D", "\3", "\4"


class User:
    def __init__(self, folder, *flags):
        self._told, self.screen, self._read = folder / "told", "", 0
        self._end, theirs = pty.openpty()
        env = {
            "TOLD": str(self._told),
            "PIPELINE_HISTORY": str(folder / "history"),
            "TERM": "xterm",
        }
        command = [sys.executable, "-c", START, *map(str, flags), "-t", "1", "--temp", "0"]
        streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
        self.process = Forked(command, fresh=True, cwd=ROOT, env=os.environ | env, **streams)
        os.close(theirs)
        self.sees(r"Ctrl-D ends\.\s+\S*> ")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._end)

    def sees(self, pattern):
        def find():
            with suppress(OSError):
                if select.select([self._end], [], [], 0)[0]:
                    self.screen += os.read(self._end, 1 << 16).decode(errors="replace")
            return re.search(pattern, self.screen[self._read :], re.DOTALL)

        eventually(find, lambda: f"{pattern!r} in {self.screen[self._read :][-2000:]!r}")
        self._read += (found := find()).end()
        return found

    def types(self, keys, until=r"[\r\n]\S{0,12}> $"):
        os.write(self._end, keys.encode())
        return self.sees(f"(.*?){until}")[1]

    @property
    def asked(self):
        """The messages and the options of the last request."""
        return eval(self._told.read_text().splitlines()[-1])

    @property
    def said(self):
        return [message["content"] for message in self.asked[0]]


def test_a_user_stops_a_reply_edits_lines_and_uses_each_command(tiny, tmp_path):
    other = tiny_models.save_safetensors(tiny_models.build("qwen2"), tmp_path / "other")
    with User(tmp_path, tiny, "--ignore-eos", "--local", 2) as user:
        assert re.search(
            r"-1 runs layers 3 to 6 on CPU.*predicted: prefill", user.screen, re.DOTALL
        )
        user.types("first\n", until=r"first\r\n.{40}")
        user.types(CTRL_C, until=r"stopped\s+\S*> $")
        assert "/exit ends" in user.types(f"half a line{CTRL_C}")
        assert "max_tokens  3" in user.types("/set max-tokens 3\n")
        assert "from 0 to" in user.types("/set temp hot\n")
        assert "try top-k" in user.types("/set topk 3\n")
        assert "/help lists them" in user.types("/nothing\n")
        user.types("/system Be brief.\n")
        user.types(f"secnd{LEFT}{LEFT}o\n")
        system, first, stopped, second = user.said
        assert (system, first, second, user.asked[1]["max_tokens"]) == (
            "Be brief.",
            "first",
            "second",
            3,
        )
        assert stopped
        assert re.search(r"reply: 3 tokens at.*-1 +127.* 3 to 6", user.types("/stats\n"), re.DOTALL)
        assert "no model file" in user.types("/model ./absent.gguf\n")
        user.types(f"/model {other}\n", until=r"other goes on with the chat.*> $")
        user.types('"""two\nlines"""\n', until=r"lines.*\n.*\n\S{0,12}> $")
        assert (user.said[1], user.said[-1]) == ("first", "two\nlines")
        assert all(
            word in user.types("/help\n") for word in ("/system", "/set", "/model", "/stats")
        )
        user.types("/clear\n")
        user.types("last\n")
        assert user.said == ["Be brief.", "last"]
        user.types(CTRL_D, until="")
        assert user.process.wait(60) == 0
    assert (tmp_path / "history").stat().st_mode & 0o077 == 0
    with User(tmp_path, tiny, "-n", 1) as user:
        user.types(f"{UP}\n")
        assert user.said == ["last"]


def test_a_full_context_drops_the_oldest_turns_and_says_so(launch, tiny):
    lines, flags = [f"question {n}" for n in range(6)], ("--temp", 0, "--ignore-eos", "-n", 20)
    chat = launch(tiny, "-c", 200, "--system", "be", *flags, "-t", 1, stdin=subprocess.PIPE)
    chat.communicate("\n".join([*lines, "x" * 300]).encode())
    chat.ends(2, "the context is full, so the oldest turn is dropped", "too long")
    with Ring(tiny, threads=1) as ring:
        turns, replies = [], []
        for line in lines:
            turns.append({"role": "user", "content": line})
            system = [{"role": "system", "content": "be"}]
            while len(ring.tokenize(system + turns)) + 20 > 200:
                del turns[:2]
            replies.append(
                ring.generate(system + turns, temp=0, ignore_eos=True, max_tokens=20).text
            )
            turns.append({"role": "assistant", "content": replies[-1]})
    assert chat.out == "\n".join([*replies, ""])


def test_a_reply_that_fills_the_context_goes_on_once_old_turns_have_gone(launch, tiny):
    flags = "-c", 300, "--temp", 0, "--ignore-eos", "-t", 1, "--verbose"
    chat = launch(tiny, *flags, stdin=subprocess.PIPE)
    chat.communicate(b"/set n 4\n" + b"a" * 100 + b"\n/set n -\nmore\n")
    log = chat.ends(0).err
    assert re.search(r"cached.*cached.*oldest turn is dropped.*cached.*cut short", log, re.DOTALL)
