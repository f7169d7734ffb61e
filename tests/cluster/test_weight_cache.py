"""The cache of weights: what is sent again, what is evicted, and pipeline-ctl cache."""

import errno
import hashlib
import json
import logging
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from cli.ctl import make_parser
from pipeline import ContextParams
from pipeline.cluster.plan.local_profile import storage_for
from pipeline.cluster.weights import listing, receiver
from pipeline.cluster.weights.cache import CacheFolder, list_cache, prune_cache
from pipeline.cluster.weights.sender import WeightsRefused
from pipeline.errors import InputError
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.manifest import model_hash
from tests import tiny_models
from tests.cluster.weight_receivers import stored_bytes
from tests.processes import GREEDY, PATIENCE, ROOT, eventually, free_peers

UP = "blk.1.ffn_up.weight"
PIECE = 10_000


class Interrupted(Exception):
    pass


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    monkeypatch.setattr(receiver, "_ROOM_PATIENCE_S", 0.05)


@pytest.fixture(scope="module")
def head(tiny):
    return open_checkpoint(tiny)


@pytest.fixture(scope="module")
def layer(head):
    """The bytes of one layer."""
    return stored_bytes(head, head.layer_tensors(range(1)))


def take(worker, head, start, stop, **settings):
    names = head.layer_tensors(range(start, stop))
    received, sent = worker.take(head, names, piece=PIECE, **settings)
    assert all((received.floats(name) == head.floats(name)).all() for name in names)
    return received, sent


def size(worker):
    return sum(path.stat().st_size for path in worker.files())


def ctl(capsys, tmp_path, *words):
    flags = make_parser().parse_args(["cache", *words, "--cache-dir", str(tmp_path / "cache")])
    flags.command(flags)
    printed = capsys.readouterr().out
    return json.loads(printed) if "--json" in words else printed


def break_off(worker, head, names, pieces):
    """Returns the bytes that are then on disk."""

    def check():
        if worker.receiver.received >= pieces * PIECE:
            raise Interrupted

    with pytest.raises(Interrupted):
        worker.take(head, names, piece=PIECE, check=check)
    eventually(lambda: not worker.receiver._transfers, lambda: "the end of the transfer")
    drained = threading.Event()
    worker.receiver._jobs.put(drained.set)
    assert drained.wait(PATIENCE)
    return size(worker)


def test_a_second_start_moves_nothing_and_a_changed_split_the_difference(new_receiver, head, layer):
    first = new_receiver()
    assert take(first, head, 1, 4)[1] == 3 * layer
    assert take(first, head, 1, 4)[1] == 0
    first.close()
    assert take(new_receiver(), head, 2, 5)[1] == layer


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("damage", ["bit", "cut", "longer", "gone"])
def test_a_damaged_entry_is_fetched_again(new_receiver, head, damage, restart):
    worker = new_receiver()
    received, _ = take(worker, head, 1, 2)
    path, info = received.locate(UP)
    if damage == "bit":
        tiny_models.flip_a_bit(received, UP)
    elif damage == "gone":
        path.unlink()
    else:
        os.truncate(path, info.size + (1 if damage == "longer" else -1))
    assert take(new_receiver() if restart else worker, head, 1, 2)[1] == info.size


def test_a_cache_deleted_under_a_waiting_worker_is_filled_again(
    new_receiver, head, layer, tmp_path
):
    worker = new_receiver()
    take(worker, head, 1, 2)
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    assert take(worker, head, 1, 2)[1] == layer


@pytest.mark.parametrize("restart", [False, True])
def test_a_transfer_resumes_within_a_tensor(new_receiver, head, restart):
    worker, names = new_receiver(), head.layer_tensors(range(1, 3))
    kept = break_off(worker, head, names, 5)
    assert any(path.parent.name == "parts" for path in worker.files())
    if restart:
        worker.close()
        worker = new_receiver()
    assert take(worker, head, 1, 3)[1] == stored_bytes(head, names) - kept
    assert not any(path.parent.name == "parts" for path in worker.files())


def test_a_damaged_part_costs_its_entry_only(new_receiver, head, caplog):
    worker, names = new_receiver(), head.layer_tensors(range(1, 3))
    kept = break_off(worker, head, names, 5)
    (part,) = worker.folder.glob("parts/*")
    part.write_bytes(bytes(part.stat().st_size))
    with caplog.at_level(logging.WARNING):
        _, sent = take(worker, head, 1, 3)
    entry = worker.folder / "entries" / part.stem
    assert sent == stored_bytes(head, names) - kept + entry.stat().st_size
    assert "arrived damaged" in caplog.text


def test_bytes_that_never_match_their_digest_are_never_used(new_receiver, head, monkeypatch):
    real, worker = listing.read_range, new_receiver()
    monkeypatch.setattr(listing, "read_range", lambda *where: real(*where) ^ 1)
    with pytest.raises(WeightsRefused, match="damaged, 3 times running"):
        worker.take(head, [UP])
    assert worker.files() == []


def test_an_entry_that_is_replaced_by_an_equal_one_is_still_read(new_receiver, head):
    worker, names = new_receiver(), head.layer_tensors([0])
    received, _ = worker.take(head, names)
    for entry in worker.files():
        copy = entry.with_suffix(".copy")
        copy.write_bytes(entry.read_bytes())
        copy.replace(entry)
    for name in names:
        assert received.floats(name).tobytes() == head.floats(name).tobytes()


def test_the_least_recently_used_make_room(new_receiver, head, layer):
    worker = new_receiver(cache_limit=3 * layer)
    for start in 0, 1, 2, 0, 3:
        take(worker, head, start, start + 1)
        assert size(worker) <= 3 * layer
    assert [take(worker, head, start, start + 1)[1] for start in (0, 2, 3, 1)] == [0, 0, 0, layer]


def test_entries_in_use_stay_and_a_refusal_evicts_nothing(new_receiver, head, layer):
    one, other = new_receiver(cache_limit=3 * layer), new_receiver(cache_limit=3 * layer)
    take(other, head, 6, 7)
    used, _ = take(one, head, 0, 2)
    before = one.files()
    with pytest.raises(WeightsRefused, match=r"more is in use, but --cache-limit is") as refusal:
        take(other, head, 2, 4)
    assert refusal.value.bad_input
    assert one.files() == before
    take(other, head, 2, 3)
    assert (used.floats(UP) == head.floats(UP)).all()
    del used
    cache = partial(list_cache, str(one.folder.parents[1]))  # which reads leases under their lock
    eventually(lambda: not any(model.in_use_bytes for model in cache().models), cache)
    assert take(other, head, 2, 5)[1] == 2 * layer


def test_a_full_cache_asks_its_rank_to_unload_idle_weights(new_receiver, head, layer, monkeypatch):
    monkeypatch.setattr(receiver, "_ROOM_PATIENCE_S", PATIENCE)
    worker = new_receiver(cache_limit=layer)
    loaded = [take(worker, head, 0, 1)[0]]
    worker.receiver.make_room = loaded.clear
    assert take(worker, head, 1, 2)[1] == layer


def test_workers_and_callers_that_share_a_folder_at_once(new_receiver, head, layer):
    workers = [new_receiver(cache_limit=5 * layer) for _ in range(2)] * 2
    with ThreadPoolExecutor(4) as heads:
        list(heads.map(lambda worker, at: take(worker, head, at, at + 2), workers, range(4)))
    assert sum(path.stat().st_size for path in workers[0].folder.glob("entries/*")) == 5 * layer


def test_a_full_disk_is_named_and_loses_nothing(new_receiver, head, layer, monkeypatch):
    worker, real = new_receiver(cache_limit=100 * layer), Path.open

    def full(path, mode="r", *others, **settings):
        if mode == "ab":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(path, mode, *others, **settings)

    take(worker, head, 0, 1)
    for words, *change in (
        ("disk has room for", CacheFolder, "free_bytes", lambda self: 0),
        ("No space left", Path, "open", full),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(*change)
            with pytest.raises(WeightsRefused, match=words):
                take(worker, head, 1, 3)
    assert take(worker, head, 0, 3)[1] == 2 * layer


def test_a_worker_with_all_its_weights_starts_on_a_full_disk(
    new_receiver, head, layer, monkeypatch
):
    def full(path):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    earlier = new_receiver()
    take(earlier, head, 0, 3)
    earlier.close()
    monkeypatch.setattr("pipeline.cluster.weights.cache.replacing", full)
    monkeypatch.setattr(CacheFolder, "free_bytes", lambda self: 0)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
    cache_dir = str(earlier.folder.parents[1])
    assert storage_for(ContextParams(model="any", cache_dir=cache_dir)) >= 3 * layer
    worker = new_receiver()
    received, sent = take(worker, head, 0, 2)
    assert sent == 0
    assert prune_cache(cache_dir).freed_bytes == 0
    assert (received.floats(UP) == head.floats(UP)).all()
    assert take(worker, head, 3, 4)[1] == layer  # in the room of the one that it does not use


def test_a_cache_that_cannot_be_written_fails_the_start(launch, tmp_path):
    (tmp_path / "file").touch()
    worker = launch(
        "--role", "worker", "--listen", *free_peers(1), "--cache-dir", tmp_path / "file"
    )
    worker.ends(2, "Cannot write to the cache", "--cache-dir")


def test_a_version_1_cache_stays_readable(new_receiver, head, tmp_path, capsys):
    """Written by hand, as that version lays it out."""
    data, folder = head.floats(UP).tobytes(), tmp_path / "cache/v1/weights"
    digest, norm = hashlib.sha256(data).hexdigest(), head.floats("blk.1.ffn_norm.weight").tobytes()
    record = {"version": 1, "name": "[red]old\x1b", "used": {digest: 86400.0}}
    for name, content in {
        f"entries/{digest}": data,
        f"parts/{hashlib.sha256(norm).hexdigest()}.{'0' * 32}": norm[:100],
        f"models/{'a' * 64}.json": json.dumps(record).encode(),
        f"leases/{'0' * 32}.json": json.dumps({digest: len(data)}).encode(),  # of a dead process
    }.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    assert ctl(capsys, tmp_path, "--json")["models"][1] == {
        "name": "[red]old",
        "model_hash": "a" * 64,
        "entries": 1,
        "bytes": len(data),
        "unfinished_bytes": 0,
        "in_use_bytes": 0,
        "last_used": 86400.0,
    }
    assert "[red]old " in ctl(capsys, tmp_path)
    assert new_receiver().take(head, [UP, "blk.1.ffn_norm.weight"])[1] == len(norm) - 100


def test_pruning_spares_what_is_in_use_and_what_is_not_ours(
    new_receiver, head, layer, tmp_path, capsys
):
    assert "No weights" in ctl(capsys, tmp_path, "prune")
    assert not (tmp_path / "cache").exists()
    earlier = new_receiver()
    for start in range(1, 4):
        take(earlier, head, start, start + 1)
    earlier.close()
    worker = new_receiver()
    used, _ = take(worker, head, 0, 1)
    (worker.folder / "entries/notes.txt").write_text("the user's")
    (model,) = ctl(capsys, tmp_path, "list", "--json")["models"]
    assert (model["name"], model["model_hash"]) == (head.name, model_hash(head))
    assert (model["bytes"], model["in_use_bytes"]) == (4 * layer, layer)
    with pytest.raises(InputError, match="no model 'other'"):
        ctl(capsys, tmp_path, "prune", "other")
    pruned = ctl(capsys, tmp_path, "prune", "--cache_limit", str(3 * layer), "--json")
    assert (pruned["freed_bytes"], pruned["spared_bytes"]) == (layer, 0)
    command = sys.executable, "-m", "cli.ctl", "cache", "prune", model_hash(head)[:12], "--json"
    printed = subprocess.check_output([*command, "--cache-dir", tmp_path / "cache"], cwd=ROOT)
    assert (json.loads(printed)["bytes"], json.loads(printed)["spared_bytes"]) == (layer, layer)
    assert (used.floats("blk.0.ffn_up.weight") == head.floats("blk.0.ffn_up.weight")).all()
    assert (worker.folder / "entries/notes.txt").exists()


def test_real_workers_with_no_model_follow_a_changed_split(launch, tiny, alone, layer, tmp_path):
    """They share a cache that has room for their layers and no more."""
    peers = free_peers(3)
    cache = "--cache-dir", tmp_path / "cache", "--cache-limit", 5 * layer
    for rank in 1, 2:
        launch("-t", 1, "--rank", rank, "--peers", ",".join(peers), *cache)
    expected = alone.generate(GREEDY[1], temp=0, ignore_eos=True, max_tokens=8).logprobs
    for split, transfers in ("2/3/2", 2), ("2/1/4", 0):
        head = launch.rank(tiny, 0, peers, *GREEDY, "-n", 8, "--json", "--layer-split", split)
        assert head.json()["logprobs"] == expected
        assert head.err.count("sending weights to") == transfers
