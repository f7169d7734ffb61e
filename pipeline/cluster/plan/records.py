"""Measurements that are kept between runs, each a small JSON file in the user's cache."""

import json
import math
import socket
import time
from collections.abc import Sequence
from contextlib import suppress

from pipeline.system.cache import cache_folder, key_for, write_atomically

VERSION = 1
WEEK_S = 7 * 24 * 3600.0


class Record:
    """Some positive figures about `subject`. A damaged, old or foreign file reads as absent."""

    def __init__(
        self, cache_dir: str | None, kind: str, subject: Sequence[object], names: Sequence[str]
    ) -> None:
        key = key_for(socket.gethostname(), *subject)  # hosts may share a home folder
        self.path = cache_folder("profiles", cache_dir) / f"{kind}-{key}.json"
        self._names = names

    def load(self) -> list[float] | None:
        try:
            with self.path.open("rb") as file:
                record = json.loads(file.read(1 << 16))
            figures = [float(record["figures"][name]) for name in self._names]
            current = record["version"] == VERSION and 0 < record["until"] - time.time() <= WEEK_S
        except (OSError, ValueError, LookupError, TypeError, OverflowError, RecursionError):
            return None
        return figures if current and all(0 < value < math.inf for value in figures) else None

    def save(self, figures: Sequence[float], for_s: float = WEEK_S) -> None:
        named = dict(zip(self._names, figures, strict=True))
        record = {"version": VERSION, "until": int(time.time() + for_s), "figures": named}
        write_atomically(self.path, json.dumps(record).encode())
        with suppress(OSError):
            for other in self.path.parent.glob("*.json"):
                if other.stat().st_mtime < time.time() - WEEK_S:
                    other.unlink()
