"""What trials share: the models, their uninterrupted answers, and a source of processes."""

import threading

from pipeline import Ring
from scripts.random_gguf import HybridShape, Shape, write_model
from tests.faults.nursery import Nursery
from tests.faults.scenario import requests
from tests.faults.trial import Trial

_SMALL = {"layers": 8, "vocabulary": 512, "hidden": 256, "feed_forward": 256, "heads": 4}
_HYBRID = {"head_dim": 64, "experts": 4, "experts_used": 2, "key_heads": 2, "value_heads": 4}
_SHAPES = Shape(**_SMALL, kv_heads=2), HybridShape(**_SMALL, **_HYBRID, state_dim=64)


class Rig:
    def __init__(self, folder, model=None):
        self.folder, self._model = folder, model
        self._nursery = Nursery(folder / "cache")
        self._references, self._lock = {}, threading.Lock()
        self._count = 0

    def reference(self, hybrid):
        """A model, and what one rank alone answers to each request alone."""
        path = self._model or self.folder / f"{_SHAPES[hybrid].architecture}.gguf"
        with self._lock:
            if path not in self._references:
                if not self._model:
                    write_model(path, _SHAPES[hybrid])
                with Ring(path, threads=1) as ring:
                    answers = [ring.generate(**request) for request in requests(2)]
                self._references[path] = [
                    {"text": done.text, "tokens": done.tokens, "logprobs": done.logprobs}
                    for done in answers
                ]
        return path, self._references[path]

    def run(self, scenario, peer_timeout=1.0, deadline_s=60.0, expected=None, tries=3, **options):
        """The outcome, and the folder of its logs.

        A machine that stalls for longer than the timeout loses a rank before the fault is due.
        Only such a trial is run again, with more patience, and only if nothing else went wrong.
        """
        model, reference = self.reference(scenario.hybrid)
        for attempt in range(tries):
            with self._lock:
                self._count += 1
                folder = self.folder / f"seed{scenario.seed}-trial{self._count}"
            settings = options | {"peer_timeout": peer_timeout * 2**attempt}
            places = model, expected or reference, folder
            outcome = Trial(scenario, self._nursery, *places, deadline_s, **settings).run()
            outcome.repeats = attempt
            if outcome.problems or not outcome.missed:
                return outcome, folder
        outcome.problems.append(f"the faults did not land as meant, in {tries} tries")
        return outcome, folder

    def close(self):
        self._nursery.close()
