"""The processes of one trial: how each is started, as its scenario says."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress

import psutil

from pipeline.comm.keys import create_key_file
from tests.faults.scenario import CHUNK, opening, requests
from tests.fork_server import ROOT, Forked
from tests.processes import free_peers

_OPEN_FILES, _IDLE_CONNECTIONS = 1024, 1100
# With the last, each --local worker would compile all that it imports.
_UNSET = ("PIPELINE_CLUSTER_KEY", "PIPELINE_API_KEY", "PYTHONDONTWRITEBYTECODE")
_REFUSALS = {
    "small cache": "--cache-limit",
    "weights moved": "has changed|other weights",
    "weights copied": "has changed|other weights",
}


class Ranks:
    """`models` are the one that answers, and another of the same shapes. `options` go to the head.

    Workers keep their weights in `cache`, or else each in a folder of its own.
    """

    def __init__(self, scenario, fork_server, models, folder, cache, options):
        self._scenario, self._fork_server, self._folder = scenario, fork_server, folder
        self._cache, self._options = cache, options
        self.journal = folder / "journal.jsonl"
        self.model, self._other = models
        if scenario.replaces_weights:
            self.model = shutil.copyfile(self.model, folder / "replaced.gguf")
        self.count = count = scenario.workers + 1
        self.is_local = scenario.complication == "local"
        self._discovers = scenario.complication == "new address"
        self.has_relays = not (self.is_local or self._discovers)
        self.tap = (
            folder / "tap" if scenario.key or scenario.group > 1 or not self.has_relays else None
        )
        # An address of its own, so that no other socket takes a port while its rank is dead.
        host = f"127.{1 + os.getpid() % 250}.{scenario.seed % 256}.{1 + scenario.seed // 256 % 250}"
        self._server, self._standby, *addresses = free_peers(4 * count + 2, host)
        # By rank, and then each rank's exchange port.
        self.public, self.private = addresses[: 2 * count], addresses[2 * count :]
        self.pids, self._started, self._starts = {}, [], [0] * count
        if scenario.key == "cluster":
            create_key_file(str(folder / "key"))

    def start_worker(self, rank):
        """Returns its log."""
        scenario = self._scenario
        self._starts[rank] += 1
        log = self._folder / f"rank{rank}-start{self._starts[rank]}.log"
        flags = self._common(rank) | {"cache_dir": self._cache or self._folder / f"cache{rank}"}
        flags |= {"model": self.model} if scenario.own_model else {}
        if scenario.complication == "small cache" and self._starts[rank] > 1:
            flags |= {"cache_dir": self._folder / "small", "cache_limit": "1KiB"}
        stands_by = rank == scenario.standby
        if stands_by:
            flags |= {"model": self.model, "standby": True, "serve": self._standby}
        log.touch()
        files, settings = (self.journal if stands_by else log, log), self._settings(rank)
        self.pids[rank] = self._start("cli.run", _words(flags), *files, **settings)
        return log

    def start_head(self, again=False):
        """With its user, who is in the same process unless it is a server."""
        scenario, options, settings = self._scenario, self._head_options(), self._settings(0)
        files = self.journal, self._folder / "head.log"
        orders = {
            "server": None,
            "ring": {"model": self.model, "options": options},
            "opening": opening() if scenario.prefix_cache else None,
            "requests": requests(scenario.requests),
            "ranks": self.count,
            "refusal": _REFUSALS.get(scenario.complication),
        }
        if scenario.server:
            options |= {"serve": self._server} | self._served()
            crowded = scenario.complication == "idle connections"
            settings |= {"open_files": _OPEN_FILES} if crowded else {}
            self.pids[0] = self._start("cli.run", _words(options), *files, **settings)
            if again:
                return
            idle = _IDLE_CONNECTIONS * crowded
            orders["server"] = {"address": self._server, "alias": "wanted", "idle": idle}
            if scenario.complication == "lost head":
                others = [self._standby] * bool(scenario.standby)
                orders["server"] |= {"others": others, "patience": options["peer_timeout"]}
            files, settings = (self.journal, self._folder / "client.log"), {}
        words = [json.dumps(orders, default=str)]
        self.pids.setdefault(0, self._start("tests.faults.client", words, *files, **settings))

    def pid(self, rank):
        if not self.is_local:
            return self.pids[rank]
        children = psutil.Process(self.pids[0]).children()
        return next(child.pid for child in children if child.cmdline()[-1] == str(rank))

    def replace_weights(self):
        if self._scenario.complication == "weights copied":
            shutil.copyfile(self._other, self.model)
        else:
            os.replace(shutil.copyfile(self._other, self._folder / "new"), self.model)

    def end(self):
        """A process is reaped only here, so until now its id has never been another's."""
        for process in reversed(self._started):
            process.kill()
            process.wait()

    def _start(self, module, words, out, err, **settings):
        """Run `module`'s main with these arguments and output files, and return its id."""
        code = f"from tests.faults.startup import run; run({module!r}, {settings!r})"
        env = {name: value for name, value in os.environ.items() if name not in _UNSET}
        env["PIPELINE_CACHE_DIR"] = str(self._folder.parent / "cache")
        with open(out, "ab") as stdout, open(err, "ab") as stderr:
            streams = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
            command = [sys.executable, "-c", code, *words]
            process = Forked(command, server=self._fork_server, cwd=ROOT, env=env, **streams)
        self._started.append(process)
        return process.pid

    def _common(self, rank):
        scenario, flags = self._scenario, {"threads": 1}
        flags |= {"cluster_key": self._folder / "key"} if scenario.key == "cluster" else {}
        flags |= {"expert_slots": 2} if scenario.expert_slots else {}
        if self.is_local:
            return flags | {"local": self.count}
        if self._discovers:
            wait = 1.5 * self._options["peer_timeout"]
            return flags | ({"join": True} if rank else {"discover": True, "discover_wait": wait})
        ports = (both[self.count + rank].rpartition(":")[2] for both in (self.public, self.private))
        flags |= {"peers": ",".join(self.public[: self.count]), "exchange_port": ":".join(ports)}
        return flags | {"rank": rank, "bind": self.private[rank]}

    def _settings(self, rank):
        tapped = (str(self.tap), rank) if self.tap else None
        return {
            "tapped": tapped,
            "is_head": rank in (0, self._scenario.standby),
            "spreads": self._discovers,
            "encrypts": self._scenario.key == "published",
        }

    def _head_options(self):
        scenario = self._scenario
        options = self._common(0) | {"chunk_size": CHUNK, "tensor_parallel": scenario.group}
        options |= {} if scenario.planned else {"layer_split": "/".join("1" * self.count)}
        options |= {"n_layer_window": 1} if scenario.laps else {}
        options["prefix_cache"] = "on" if scenario.prefix_cache else "off"
        # The model guesses right for itself, and the other one wrong.
        drafter = self._other if scenario.seed // 40 % 2 else self.model
        options["draft"] = drafter if scenario.draft == "model" else scenario.draft
        return options | self._options

    def _served(self):
        if self._scenario.complication != "swap":  # a client tells a frozen head by its silence
            return {"model": self.model, "keep_alive": self._options["peer_timeout"] / 4}
        presets = self._folder / "presets.ini"
        presets.write_text(f"[first]\nmodel = {self._other}\n[wanted]\nmodel = {self.model}\n")
        return {"models_preset": presets}


def has_ended(pid):
    """With all of its threads, and so with its sockets."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
    return True


def _words(flags):
    return [f"--{name}" + f"={value}" * (value is not True) for name, value in flags.items()]
