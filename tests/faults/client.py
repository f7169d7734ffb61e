"""The head of a trial: a user of the public API, who prints what happens as lines of JSON."""

import json
import logging
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from pipeline import PipelineError, Ring

_lock = threading.Lock()


def tell(event, **fields):
    with _lock:
        print(json.dumps({"event": event, "at": time.monotonic(), **fields}), flush=True)


class _Listener(logging.Handler):
    def emit(self, record):
        tell("log", text=record.getMessage())


def _read(number, generation):
    for piece in generation:
        tell("piece", request=number, text=piece)
    done = generation.result()
    return {"text": done.text, "tokens": done.tokens, "logprobs": done.logprobs}


def _run(model, options, requests, ranks):
    with Ring(model, **options) as ring, ThreadPoolExecutor(len(requests)) as readers:
        tell("loaded")
        streams = [ring.stream(**request) for request in requests]
        results = list(readers.map(_read, range(len(streams)), streams))
        tell("answered", results=results, recoveries=ring.recoveries)
        while len(ring.ranks()) < ranks:  # the faults are now being undone
            time.sleep(0.1)
        tell("whole", logprobs=ring.generate(**requests[0]).logprobs)


def main():
    logging.basicConfig(format="%(relativeCreated)d ms: %(message)s")
    logging.getLogger("pipeline").setLevel(logging.INFO)
    logging.getLogger("pipeline").addHandler(_Listener())
    try:
        _run(**json.loads(sys.argv[1]))
        tell("closed")
    except PipelineError as error:
        tell("failed", text=str(error))
    os._exit(0)
