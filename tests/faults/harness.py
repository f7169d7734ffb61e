"""What trials share: the models, their uninterrupted answers, and a source of processes."""

import shutil
import threading

from pipeline import Ring
from scripts.random_gguf import HybridShape, Shape, write_model
from tests.faults.ranks import Ranks
from tests.faults.scenario import LAYERS, requests
from tests.faults.trial import Trial
from tests.fork_server import ForkServer

_ONLY_LOOPBACK = (
    *("unshare", "--map-root-user", "--net"),
    *("sh", "-c", 'ip link set lo up && exec "$@"', "-"),
)
_SMALL = {"layers": LAYERS, "vocabulary": 512, "hidden": 256, "feed_forward": 256, "heads": 4}
_HYBRID = {"head_dim": 64, "experts": 4, "experts_used": 2, "key_heads": 2, "value_heads": 4}
_SHAPES = Shape(**_SMALL, kv_heads=2), HybridShape(**_SMALL, **_HYBRID, state_dim=64)


class Harness:
    def __init__(self, folder, model=None):
        self.folder, self._model = folder, model
        self._fork_servers, self._references, self._lock = {}, {}, threading.Lock()
        self._count = 0

    def reference(self, hybrid):
        """A model with another of its shapes, and what one rank answers to each request alone."""
        shape = _SHAPES[hybrid]
        paths = [
            self._model or self.folder / f"{shape.architecture}-{seed}.gguf" for seed in (0, 1)
        ]
        with self._lock:
            if paths[0] not in self._references:
                for seed, path in enumerate([] if self._model else paths):
                    write_model(path, shape, seed)
                with Ring(paths[0], threads=1, draft="none") as ring:
                    answers = [ring.generate(**request) for request in requests(2)]
                self._references[paths[0]] = [
                    {"text": done.text, "tokens": done.tokens, "logprobs": done.logprobs}
                    for done in answers
                ]
        return paths, self._references[paths[0]]

    def run(
        self,
        scenario,
        peer_timeout=1.0,
        deadline_s=60.0,
        expected=None,
        tries=3,
        cache=None,
        **options,
    ):
        """The outcome, and the folder of its logs, which is kept only if it has a problem.

        A machine that stalls for longer than the timeout loses a rank before the fault is due.
        Only such a trial is run again, with more patience, and only if nothing else went wrong.
        """
        models, reference = self.reference(scenario.hybrid)
        multicasts = scenario.complication == "new address"
        fork_server = self._fork_server(isolated=multicasts)
        for attempt in range(tries):
            with self._lock:
                self._count += 1
                folder = self.folder / f"seed{scenario.seed}-trial{self._count}"
            folder.mkdir()
            settings = options | {"peer_timeout": peer_timeout * 2**attempt}
            ranks = Ranks(scenario, fork_server, models, folder, cache, settings)
            outcome = Trial(scenario, ranks, folder).run(expected or reference, deadline_s)
            outcome.repeats = attempt
            if outcome.missed and attempt == tries - 1 and not outcome.problems:
                outcome.problems.append(f"the faults did not land as meant, in {tries} tries")
            if outcome.problems:
                break
            shutil.rmtree(folder, ignore_errors=True)  # a --local worker may still be ending
            if not outcome.missed:
                break
        return outcome, folder

    def close(self):
        for fork_server in self._fork_servers.values():
            fork_server.close()

    def _fork_server(self, isolated):
        with self._lock:
            if isolated not in self._fork_servers:
                self._fork_servers[isolated] = ForkServer(_ONLY_LOOPBACK if isolated else ())
            return self._fork_servers[isolated]
