"""What a trial's head and client have seen, as lines of JSON on their standard output."""

import json
import logging
import os
import time
from contextlib import suppress


def tell(event, **fields):
    os.write(1, json.dumps({"event": event, "at": time.monotonic(), **fields}).encode() + b"\n")


def record_log():
    class Listener(logging.Handler):
        def emit(self, record):
            tell("log", text=record.getMessage())

    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("pipeline").setLevel(logging.INFO)
    logging.getLogger("pipeline").addHandler(Listener())


class Journal:
    def __init__(self, path):
        self.path, self._events, self._read = path, [], 0

    def events(self, *kinds):
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(self._read)
            for line in file:
                if line.endswith(b"\n"):
                    self._events.append(json.loads(line))
                    self._read += len(line)
        return [event for event in self._events if event["event"] in kinds]

    def logged(self, text):
        return [event["at"] for event in self.events("log") if text in event["text"]]

    def detections(self, since):
        """When the head said that it had lost a rank, or a standby that it had lost the head."""
        times = self.logged("; recovering") + self.logged("; preparing to take over")
        return sorted(at for at in times if since and at > since)
