"""Saves that fail or are killed leave the old file, and nothing beside it."""

import signal
import subprocess
import sys

import pytest

from pipeline.system import files
from pipeline.system.files import replacing

KILLED = """
import os, pathlib, sys
from pipeline.system import files
if sys.argv[2] == "named":
    files._unnamed = lambda *_: None
with files.replacing(pathlib.Path(sys.argv[1])) as file:
    file.write(bytes(1 << 20))
    os.kill(os.getpid(), 9)
"""


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(params=["unnamed", "named"])
def kind(request, monkeypatch):
    """Only Linux has files with no name."""
    if request.param == "named":
        monkeypatch.setattr(files, "_unnamed", lambda *_: None)
    elif sys.platform != "linux":
        pytest.skip("it needs O_TMPFILE")
    return request.param


def test_a_killed_save_leaves_nothing_or_is_cleared_by_the_next(tmp_path, kind):
    (tmp_path / "saved").write_bytes(b"old")
    command = [sys.executable, "-c", KILLED, tmp_path / "saved", kind]
    assert subprocess.run(command, check=False).returncode == -signal.SIGKILL
    assert len(contents(tmp_path)) == (2 if kind == "named" else 1)
    with replacing(tmp_path / "other") as file:
        file.write(b"new")
    assert contents(tmp_path) == {"saved": b"old", "other": b"new"}


def test_a_save_spares_one_that_is_under_way_and_a_failed_one_changes_nothing(tmp_path, kind):
    with replacing(tmp_path / "slow", 0o600) as slow:
        slow.write(b"first")
        slow.flush()
        with pytest.raises(ZeroDivisionError), replacing(tmp_path / "slow") as failing:
            failing.write(bytes(1 // 0))
    assert contents(tmp_path) == {"slow": b"first"}
    assert (tmp_path / "slow").stat().st_mode & 0o777 == 0o600
