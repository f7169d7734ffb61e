"""Saved sessions: exact under another split, and refused or left alone when anything is wrong."""

import errno
import os
import struct
import sys
import tracemalloc
import zlib
from pathlib import Path

import psutil
import pytest

from pipeline import InputError, PipelineError, Ring
from pipeline.cluster.rank import rpc
from pipeline.engine import sessions
from pipeline.engine.sessions import read_contents, reading
from pipeline.model.files import settings as model_settings
from pipeline.model.state.sequences import HEAD_BYTES
from tests import tiny_models
from tests.families import rope
from tests.in_process import TOKENS, built, saved
from tests.server.serving import served

GREEDY = {"temp": 0, "ignore_eos": True, "max_tokens": 12}
SAMPLE = Path(__file__).with_name("version_1.session")


def ring_of(variant, **options):
    return Ring(saved(variant), **{"threads": 1} | options)


@pytest.fixture(scope="module")
def ring():
    with ring_of("llama") as ring:
        yield ring


@pytest.fixture
def file(ring, tmp_path):
    with ring.conversation() as conversation:
        conversation.generate(TOKENS, max_tokens=1)
        assert conversation.save(tmp_path / "chat") == len(TOKENS)
    return tmp_path / "chat"


@pytest.mark.skipif(sys.platform != "linux", reason="it needs O_TMPFILE")
def test_a_save_has_no_file_for_a_kill_to_leave(ring, file, monkeypatch):
    seen = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: seen.append(list(file.parent.iterdir())))
    with ring.conversation() as conversation:
        conversation.restore(file)
        conversation.save(file)
    assert seen[0] == [file]


@pytest.mark.parametrize(("variant", "before", "after"), [("gemma3", 2, 1), ("qwen3.5", 1, 3)])
def test_a_conversation_goes_on_exactly_after_a_restart_under_another_split(
    variant, before, after, tmp_path
):
    with ring_of(variant, local=before) as ring, ring.conversation() as conversation:
        turn = conversation.stream(TOKENS, **GREEDY)
        length = conversation.save(tmp_path / "chat")  # which waits for the turn
        said = TOKENS + turn.result().tokens
        prompts = [said + TOKENS[:40], said[:140] + TOKENS[:40]]
        wanted = [ring.generate(prompt, **GREEDY).logprobs for prompt in prompts]
        assert conversation.generate(prompts[0], **GREEDY).cached_tokens == length == len(said) - 1
    with ring_of(variant, local=after) as ring, ring.conversation() as conversation:
        for prompt, logprobs, cached in zip(prompts, wanted, (length, 140), strict=True):
            assert conversation.restore(tmp_path / "chat") == length
            done = conversation.generate(prompt, **GREEDY)
            assert (done.logprobs, done.cached_tokens) == (logprobs, cached)


def test_small_pieces_make_the_same_file(ring, file, monkeypatch):
    for module in (rpc, sessions):
        monkeypatch.setattr(module, "PIECE_BYTES", 1000)
    with ring.conversation() as conversation:
        conversation.restore(file)
        conversation.save(again := file.with_name("again"))
    assert again.read_bytes() == file.read_bytes()


def test_state_that_went_with_a_lost_rank_is_computed_again(file):
    others = psutil.Process().children()
    with ring_of("llama", local=2) as ring, ring.conversation() as conversation:
        conversation.restore(file)
        conversation.generate(TOKENS, max_tokens=1)
        (worker,) = (one for one in psutil.Process().children() if one not in others)
        worker.kill()
        conversation.save(again := file.with_name("again"))
        assert ring.recoveries == 1
    assert again.read_bytes() == file.read_bytes()


@pytest.mark.parametrize(
    ("variant", "options", "cause"),
    [
        ("llama-linear", {}, "is another model's"),
        ("llama", {"quant": "q8_0"}, "--quant none, and this has q8_0"),
        ("llama", {"cache_type": "f32"}, "--cache-type f16, and this has f32"),
        ("llama", {"context": 100}, "150 tokens, too many for -c 100"),
        ("llama", {"state_memory": 100_000}, "is too large"),
    ],
)
def test_state_that_does_not_suit_the_ring_is_refused(file, variant, options, cause):
    with ring_of(variant, **options) as ring, ring.conversation() as conversation:
        with pytest.raises(InputError, match=cause):
            conversation.restore(file)
        assert conversation.generate(TOKENS[:20], **GREEDY).cached_tokens == 0


def test_damage_anywhere_is_refused_with_little_memory_and_changes_nothing(ring, file):
    whole = file.read_bytes()
    first = whole.index(b"PRSTATE")
    places = [*range(24), *range(first - 16, first + HEAD_BYTES), *range(0, len(whole), 9973)]
    damaged = [whole[:at] + bytes([whole[at] ^ 0x40]) + whole[at + 1 :] for at in places]
    damaged += [whole[:at] for at in (0, 9, 30, first, first + 50, len(whole) - 1)] + [whole + b"x"]
    with ring.conversation() as conversation:
        conversation.generate(TOKENS[20:60], max_tokens=1)
        tracemalloc.start()
        for data in damaged:
            file.write_bytes(data)
            with pytest.raises(InputError, match="chat"):
                conversation.restore(file)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert most < 8 << 20
        assert conversation.generate(TOKENS[20:70], max_tokens=1).cached_tokens == 40


def test_layers_of_different_sequences_are_refused(ring, file):
    with ring.conversation() as conversation:
        conversation.generate(TOKENS[:20], max_tokens=1)
        conversation.save(short := file.with_name("short"))
        long, other = (path.read_bytes() for path in (file, short))
        file.write_bytes(
            long[: long.rindex(b"PRSTATE") - 8] + other[other.rindex(b"PRSTATE") - 8 :]
        )
        with pytest.raises(InputError, match="layer 2 has other positions than the rest"):
            conversation.restore(file)


def test_a_full_disk_or_a_wrong_name_loses_nothing(ring, file, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before, notes = file.read_bytes(), file.with_name("notes")
    notes.write_text("mine")
    with ring.conversation() as conversation:
        with pytest.raises(InputError, match="nothing to save"):
            conversation.save(file)
        conversation.generate(TOKENS[:9], max_tokens=1)
        with pytest.raises(InputError, match="notes is not a saved session"):
            conversation.save(notes)
        monkeypatch.setattr(os, "fsync", full)
        with pytest.raises(PipelineError, match="No space left"):
            conversation.save(file)
        assert conversation.generate(TOKENS[:20], max_tokens=1).cached_tokens == 9
    assert (file.read_bytes(), notes.read_text()) == (before, "mine")
    assert sorted(file.parent.iterdir()) == [file, notes]


def test_state_from_a_lossy_link_says_so_wherever_it_goes(ring, tmp_path, caplog):
    path = tmp_path / "chat"
    with ring_of("llama", local=2, layer_split="1/2", comm_datatype="q8_0") as lossy:
        (conversation := lossy.conversation()).generate(TOKENS, max_tokens=1)
        conversation.save(path)
        conversation.restore(path)
    assert "may differ" not in caplog.text
    with ring_of("llama") as exact, exact.conversation() as conversation:
        conversation.restore(path)
        conversation.save(path)
    assert "computed with q8_0 before layer 1, and this ring has exact links" in caplog.text
    with reading(path) as (_, header):
        assert header.origins == ["exact links", "q8_0 before layer 1"]


def test_the_sample_of_version_1_still_serves(ring, tmp_path):
    with reading(SAMPLE) as (file, header):
        places = read_contents(SAMPLE, file, 4, 3).places
    assert (header.tokens, header.messages) == (TOKENS[:4], [{"role": "user", "content": "hé"}])
    assert [size for _, size in places] == [1104] * 3
    # A tiny model's weights depend on the versions of torch and transformers in their last bits.
    ours = sessions.model_hash(ring._engine.checkpoint).encode()
    data, end = SAMPLE.read_bytes(), places[0][0] - 12
    covered = data[:end].replace(header.identity.model_hash.encode(), ours)
    (path := tmp_path / "chat").write_bytes(
        covered + struct.pack("<I", zlib.crc32(covered)) + data[end + 4 :]
    )
    with ring.conversation() as conversation:
        conversation.restore(path)
        done, wanted = (one.generate(TOKENS[:6], **GREEDY) for one in (conversation, ring))
    assert done.cached_tokens == 4
    assert done.logprobs == pytest.approx(wanted.logprobs, abs=1e-2)


@pytest.mark.parametrize("corrected", ["window", "YaRN"])
def test_a_session_from_before_a_models_correction_opens_and_is_computed_again(
    corrected, tmp_path, monkeypatch, caplog
):
    before, after, path = tmp_path / "before.gguf", tmp_path / "after.gguf", tmp_path / "chat"
    if corrected == "window":
        model = built("mistral")
    else:
        yarn = rope("yarn", factor=4.0, original_max_position_embeddings=64, attention_factor=0.87)
        model = tiny_models.build("llama", **yarn)
    tiny_models.save_gguf(model, before, keep_window=False)
    tiny_models.save_gguf(model, after)
    with monkeypatch.context() as earlier:
        earlier.setattr(model_settings, "yarn_factor_in_gguf", lambda *_: 0.87)
        with Ring(before, threads=1) as ring, ring.conversation() as conversation:
            conversation.generate(TOKENS[:100], max_tokens=1)
            conversation.save(path)
    with Ring(after, threads=1) as ring, ring.conversation() as conversation:
        assert conversation.restore(path) == 100
        assert "the state of its tokens is computed again" in caplog.text
        done, wanted = (one.generate(TOKENS, **GREEDY) for one in (conversation, ring))
    assert (done.cached_tokens, done.logprobs) == (100, wanted.logprobs)


def test_the_command_line_restores_or_says_why_not(launch, file):
    flags = ("-t", 1, "--session", file, "-p", "Hello there", "-n", 5, "--temp", 0, "--json")
    first = launch("-m", saved("qwen3.5"), *flags).ends(0, "another model's", "computed afresh")
    second = launch("-m", saved("qwen3.5"), *flags).json()
    assert first.json()["cached_tokens"] == 0
    assert second["cached_tokens"] == len(second["prompt_tokens"]) - 1
    assert second["logprobs"] == first.json()["logprobs"]


def test_a_chat_goes_on_where_it_stopped(launch, tmp_path):
    def chat(lines, *flags):
        (script := tmp_path / f"lines{len(lines)}").write_text(lines)
        with script.open() as stdin:
            options = ("-t", 1, "--chat", "-n", 6, "--temp", 0)
            return launch("-m", saved("qwen3.5"), *options, *flags, stdin=stdin)

    session = ("--session", tmp_path / "chat")
    whole, first = chat("One\nAnd two\n"), chat("One\n", *session).ends(0)
    refused = launch("-m", saved("qwen3.5"), "-p", "Hi", *session)
    second = chat("And two\n", *session).ends(0, "restored", "a chat of 2 messages")
    assert first.out + second.out == whole.ends(0).out
    refused.ends(2, "holds a chat")


def test_a_server_saves_and_restores_by_name(tmp_path, file):
    folder, messages = tmp_path / "sessions", [{"role": "user", "content": "Tell me more. " * 12}]
    flags = ("-m", saved("qwen3.5"), "--session-dir", folder)

    def ask(server):
        reply = server.client.chat.completions.create(
            model=None, messages=messages, temperature=0, max_tokens=6, logprobs=True
        )
        return reply.choices[0], reply.usage.prompt_tokens_details.cached_tokens

    with served(tmp_path, *flags, "--local", 2) as server:
        messages += [{"role": "assistant", "content": ask(server)[0].message.content}]
        entry = server.http.post("/v1/sessions/a.1/save", json={"messages": messages}).json()
        messages += [{"role": "user", "content": "Go on"}]
        wanted, shared = ask(server)
    with served(tmp_path, *flags) as server:
        http = server.http
        assert [one["tokens"] for one in http.get("/v1/sessions").json()["data"]] == [
            entry["tokens"]
        ]
        kept = http.post("/v1/sessions/a.1/restore").json()["cached_tokens"]
        assert kept == entry["tokens"]
        assert ask(server) == (wanted, shared)
        assert shared >= kept - 16

        file.rename(folder / "other.session")
        error = http.post("/v1/sessions/other/restore", json={}).json()["error"]
        assert (error["code"], "another model's" in error["message"]) == ("session_refused", True)
        for name, status in [(".hidden", 400), ("a%5Cb", 400), ("..%2Fup", 404), ("x" * 101, 400)]:
            assert (
                http.post(f"/v1/sessions/{name}/save", json={"prompt": "a"}).status_code == status
            )
        assert [http.delete("/v1/sessions/a.1").status_code for _ in range(2)] == [200, 404]
    assert [path.name for path in folder.iterdir()] == ["other.session"]
