"""Prompts with images: held to transformers, and the same however the work is cut or reused."""

import shutil
import struct
import threading
import time

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load, load_file, save_file

from pipeline import InputError, PipelineError, Ring
from pipeline.engine import image_feed
from pipeline.engine.output.tasks import Scoring
from pipeline.engine.sessions import read_header
from pipeline.engine.speculative.layer_drafter import LayerProposer
from pipeline.model.vision import Vision
from tests import adapters, draft_layers, vision_models
from tests.cluster.test_recovery import struck
from tests.engine.oracles import Oracle, be_eager, draft_with
from tests.image_chats import OTHER, TALL, WIDE, said, seeing, watch_tower
from tests.processes import PATIENCE, eventually, free_peers
from tests.vision_models import encoded, picture

CHAT = [
    said("Look: ", WIDE, "and at this", TALL),
    said("I have.", role="assistant"),
    said(WIDE, "Is it the first again?"),
]
SAMPLED = {"temp": 1, "seed": 3, "max_tokens": 14, "ignore_eos": True}
FAMILIES = "idefics3", "qwen3-vl", "qwen3.5", "gemma3", "gemma4", "gemma4-e", "mistral3"
# With deepstack and three axes, with recurrent layers, and with whole images in sliding windows.
HARDEST = "qwen3-vl", "qwen3.5", "gemma3"


@pytest.fixture
def folder(variant, tmp_path_factory):
    return seeing(variant, tmp_path_factory)[0]


def outcome(done):
    return done.tokens, done.logprobs


def alone(folder, *chats):
    with Ring(folder, threads=1, draft="none") as ring:
        return [ring.generate(chat, **SAMPLED) for chat in chats]


@pytest.mark.slow_unless(variant=["qwen3-vl", "gemma3"])
@pytest.mark.parametrize("variant", [*FAMILIES, "gemma4-unified"])
def test_the_logits_are_those_of_transformers(variant, folder, tmp_path_factory, monkeypatch):
    inputs = vision_models.inputs(variant, CHAT, [WIDE, TALL, WIDE])
    expected = vision_models.logits(seeing(variant, tmp_path_factory)[1], inputs)[:-1]
    rows, take = [], Scoring.take
    monkeypatch.setattr(Scoring, "take", lambda self, row: (rows.append(row), take(self, row)))
    for size in 512, 1, 7:  # the second takes the path of a reply's tokens
        with Ring(folder, threads=1, cache_type="f32", chunk_size=size) as ring:
            assert ring.tokenize(CHAT) == inputs["input_ids"][0].tolist()
            ring.score(CHAT)
    whole, *chunked = np.split(np.array(rows), 3)
    np.testing.assert_allclose(whole, expected, atol=2e-4 * np.abs(expected).max())
    assert all(np.array_equal(one, whole) for one in chunked)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["qwen3-vl", "gemma4", "gemma4-e"])
def test_a_gguf_with_its_mmproj_and_torch_agree(variant, folder, tmp_path_factory, tmp_path):
    """The picture has a size that neither file's processor changes differently."""
    path = vision_models.save_gguf(variant, seeing(variant, tmp_path_factory)[1], tmp_path)
    chat, scores = [said("Look: ", encoded(picture(64, 48)), "and say")], []
    for model, backend in (folder, "native"), (path, "native"), (folder, "torch"):
        with Ring(model, threads=1, cache_type="f32", backend=backend, image_tokens=64) as ring:
            scores.append(ring.score(chat))
    np.testing.assert_allclose(scores[1:], scores[:1] * 2, atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("qwen3-vl", {"local": 3, "layer_split": "1/1/2", "chunk_size": 9}),
        ("qwen3-vl", {"local": 2, "tensor_parallel": 2}),
        ("qwen3-vl", {"local": 2, "n_layer_window": 1}),
        ("qwen3.5", {"local": 2, "chunk_size": 11}),
        ("gemma3", {"local": 2, "tensor_parallel": 2, "chunk_size": 5}),
        ("gemma4-e", {"local": 2}),
    ],
)
def test_a_ring_with_other_requests_and_drafts_equals_one_rank(folder, options, monkeypatch):
    chats = [CHAT, "No picture here. " * 4, [said(OTHER, "What?")], CHAT[:1]]
    expected = alone(folder, *chats)
    with Ring(folder, threads=1, **options) as ring:
        running = [ring.stream(chat, **SAMPLED) for chat in chats]
        assert [outcome(one.result()) for one in running] == list(map(outcome, expected))
        be_eager(monkeypatch)
        draft_with(ring, Oracle("mixed", expected))
        done = ring.generate(CHAT, **SAMPLED)
        assert outcome(done) == outcome(expected[0])
        assert 0 < done.accepted_tokens < done.drafted_tokens


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["qwen3-vl"])
def test_a_draft_model_and_a_lossy_link_change_nothing_between_batches(folder, monkeypatch):
    be_eager(monkeypatch)
    chats, options = [CHAT, "No picture here. " * 9], {"local": 2, "layer_split": "1/3"}
    with Ring(folder, threads=1, comm_datatype="sparse", draft=folder, **options) as ring:
        apart = [ring.generate(chat, **SAMPLED) for chat in chats]
        running = [ring.stream(chat, **SAMPLED) for chat in chats]
        assert [outcome(one.result()) for one in running] == list(map(outcome, apart))
    with Ring(folder, threads=1, draft=folder) as ring:
        done = ring.generate(CHAT, **SAMPLED)
    assert done.drafted_tokens
    assert outcome(done) == outcome(*alone(folder, CHAT))


@pytest.mark.slow
def test_a_models_own_draft_layer_changes_nothing(tmp_path, monkeypatch):
    folder = vision_models.save("qwen3.5", vision_models.build("qwen3.5"), tmp_path / "both")
    text = draft_layers.save_safetensors(*draft_layers.build("qwen3.5"), tmp_path / "text")
    layer = {k: v for k, v in load_file(f"{text}/model.safetensors").items() if k[:4] == "mtp."}
    path = folder / "model.safetensors"
    save_file(load(path.read_bytes()) | layer, path, {"format": "pt"})
    [expected], asked, logits = alone(folder, CHAT), [], LayerProposer.logits
    monkeypatch.setattr(LayerProposer, "logits", lambda *a: asked.append(logits(*a)) or asked[-1])
    be_eager(monkeypatch)
    with Ring(folder, threads=1, local=2, chunk_size=11) as ring:
        assert outcome(ring.generate(CHAT, **SAMPLED)) == outcome(expected)
    assert any(found is not None for found in asked)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["qwen3-vl"])
def test_a_replay_gets_rows_that_were_evicted_from_the_tower_again(folder, launch, monkeypatch):
    [expected], peers = alone(folder, CHAT), free_peers(3)
    monkeypatch.setattr(image_feed, "_KEPT_IMAGES", 1)
    lost, _ = (launch.rank(folder, rank, peers) for rank in (1, 2))
    with Ring(folder, threads=1, peers=peers, layer_split="1/1/2", draft="none") as ring:
        seen = watch_tower(monkeypatch)
        running = struck(lost.kill, monkeypatch, lambda: ring.stream(CHAT, **SAMPLED))
        assert outcome(running.result()) == outcome(expected)
        assert ring.recoveries == 1
        assert seen.count(TALL) == 2


@pytest.mark.slow_unless(variant=["gemma3"])
@pytest.mark.parametrize("variant", HARDEST)
def test_an_image_is_computed_once_and_is_never_taken_for_another(folder, monkeypatch):
    asks = (WIDE, "What?"), (WIDE, "And which colours does it have, and why?"), (OTHER, "What?")
    chats = [[said("Here is one. ", *ask)] for ask in asks]
    expected = alone(folder, *chats)
    monkeypatch.setattr(image_feed, "_KEPT_IMAGES", 1)
    seen = watch_tower(monkeypatch)
    with Ring(folder, threads=1, prefix_cache="on", chunk_size=10) as ring:
        first, other, second = (ring.generate(chats[at], **SAMPLED) for at in (0, 2, 1))
        [run] = ring._engine.prompts.prepare(chats[0], False).images.runs
    assert list(map(outcome, (first, second, other))) == list(map(outcome, expected))
    assert other.prompt_tokens == first.prompt_tokens
    assert other.logprobs != first.logprobs
    assert other.cached_tokens <= run.start < run.stop <= second.cached_tokens
    assert seen == [WIDE, OTHER]


@pytest.mark.slow
@pytest.mark.parametrize("variant", HARDEST)
def test_a_session_goes_on_with_its_own_images_alone(folder, tmp_path, monkeypatch):
    with Ring(folder, threads=1) as ring, ring.conversation() as chat:
        chat.generate("No picture.", max_tokens=1)
        chat.save(tmp_path / "text")
        chat.generate(CHAT[:1], max_tokens=1)
        chat.save(path := tmp_path / "saved")
    versions = [struct.unpack_from("<I", one.read_bytes(), 8) for one in (tmp_path / "text", path)]
    assert versions == [(1,), (2,)]
    (first, _, _), (_, last, _) = read_header(path).images
    same, changed = [CHAT[0], said("Well?")], [said("Look: ", OTHER, "and at this", TALL)]
    expected, seen = alone(folder, same, changed), watch_tower(monkeypatch)
    with Ring(folder, threads=1, local=2) as ring, ring.conversation() as chat:
        chat.restore(path)
        done = chat.generate(same, **SAMPLED)
        assert (outcome(done), seen) == (outcome(expected[0]), [])
        assert done.cached_tokens >= last
        chat.restore(path)
        done = chat.generate(changed, **SAMPLED)
        assert outcome(done) == outcome(expected[1])
        assert done.cached_tokens <= first


@pytest.mark.parametrize("variant", ["gemma3"])
def test_streams_go_on_beside_the_tower_and_a_cancel_stops_it(folder, monkeypatch):
    stopped = threading.Event()

    def endless(check):
        try:
            while len(seen) == 1:
                check()
                time.sleep(0.005)
        finally:
            stopped.set()

    seen = watch_tower(monkeypatch, endless)
    with Ring(folder, threads=1) as ring:
        ring.generate("No picture.", **SAMPLED)
        assert ring._engine._encoder._tower is None
        held = ring.stream("What?", images=[WIDE], **SAMPLED)
        eventually(lambda: seen, lambda: "the tower's start")
        assert len(ring.generate("No picture.", **SAMPLED).tokens) == SAMPLED["max_tokens"]
        assert (held.done(), stopped.is_set()) == (False, False)
        held.cancel()
        assert stopped.wait(PATIENCE)
        assert held.result().finish_reason == "cancelled"
        assert ring.generate("What?", images=[WIDE], **SAMPLED).finish_reason == "length"


@pytest.mark.parametrize("variant", ["gemma3"])
def test_an_image_may_be_a_path_or_pillows_and_a_bad_one_fails_alone(folder, tmp_path, monkeypatch):
    (path := tmp_path / "wide.png").write_bytes(WIDE)
    with Ring(folder, threads=1) as ring, Image.open(path) as opened:
        expected = outcome(ring.generate([said(WIDE, "What?")], **SAMPLED))
        for image in WIDE, path, str(path), opened:
            assert outcome(ring.generate("What?", images=[image], **SAMPLED)) == expected
        for prompt, options, problem in [
            ("What?", {"images": [WIDE, b"GIF"]}, "^image 2: "),
            ("What?", {"images": [tmp_path / "none"]}, "cannot be read"),
            ("What?", {"images": [WIDE], "raw": True}, "cannot be raw"),
            ([5, 6], {"images": [WIDE]}, "not with token ids"),
            ([said("Hi"), said(WIDE, role="assistant")], {}, "the assistant's"),
            ("What?", {"images": [WIDE] * 500}, "too long"),
        ]:
            with pytest.raises(InputError, match=problem):
                ring.generate(prompt, **options)
        watch_tower(monkeypatch, lambda check: ring.tokenize(b""))
        with pytest.raises(InputError, match="a prompt is text"):
            ring.generate("What?", images=[OTHER])
        assert outcome(ring.generate("What?", images=[WIDE], **SAMPLED)) == expected


@pytest.mark.parametrize("variant", ["qwen3-vl"])
def test_text_that_looks_like_an_image_stays_text(variant, folder):
    marker, ring = vision_models.VARIANTS[variant].marker, Ring(folder)
    controls = {vision_models.TOKENS.index(name) for name in vision_models.ADDED}

    def of_images(*parts):
        return [token for token in ring.tokenize([said(*parts)]) if token in controls]

    assert of_images(marker) == []
    assert of_images(marker, WIDE, marker) == of_images(WIDE) != []


OF_STRINGS = "{% for m in messages %}<|im_start|>{{ m.content + '!' }}{% endfor %}"
OF_PARTS = (
    "{% for m in messages %}<|im_start|>{% for part in m.content %}{{ part.text }}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' }}{% endfor %}!"
    "{% endfor %}"
)


@pytest.mark.parametrize("variant", ["qwen3-vl"])
def test_a_template_may_take_only_strings_or_only_parts(folder, tmp_path):
    def with_template(text):
        copy = shutil.copytree(folder, tmp_path / str(len(text)))
        (copy / "chat_template.jinja").write_text(text)
        return Ring(copy)

    chat = [{"role": "user", "content": "Hi"}, *CHAT, said("Here: ", OTHER, role="tool")]
    first, second = (with_template(one)._engine.prompts for one in (OF_STRINGS, OF_PARTS))
    prompt = first.chats.prompt(chat, {})
    assert prompt == second.chats.prompt(chat, {})
    assert prompt.text.startswith("<|im_start|>Hi!<|im_start|>Look: <|vision_start|><|image_pad|>")
    assert [data for _, data in prompt.images] == [WIDE, TALL, WIDE, OTHER]
    with pytest.raises(InputError, match="does not write each"):
        with_template("{{ messages[-1].content + '' }}").tokenize(chat)


@pytest.mark.parametrize("variant", ["gemma3"])
def test_a_ring_that_cannot_see_says_why(folder, tiny, monkeypatch):
    for ring, why in (Ring(tiny), "text model"), (Ring(folder, vision="off"), "--vision off"):
        with pytest.raises(InputError, match=why):
            ring.generate("What?", images=[WIDE])
    with pytest.raises(InputError, match="text model"):
        Ring(tiny, vision="on")
    monkeypatch.setattr(Vision, "memory", lambda *_: 1 << 50)
    with Ring(folder, threads=1) as ring:
        assert ring.generate("No picture.", **SAMPLED).tokens
        with pytest.raises(InputError, match=r"layers need the .* that its vision tower would"):
            ring.generate("What?", images=[WIDE])
    with pytest.raises(PipelineError, match="does not fit"), Ring(folder, vision="on"):
        pass


@pytest.mark.parametrize("variant", ["smolvlm"])
@pytest.mark.parametrize("module", ["connector.modality_projection.proj", "vision_model.q_proj"])
def test_an_adapter_that_changes_the_tower_keeps_images_out(folder, variant, tmp_path, module):
    pairs = adapters.factors(vision_models.build(variant))

    def ring_with(b):
        tower = {f"model.{module}": (torch.ones(4, 8), torch.full((8, 4), b))}
        return Ring(folder, threads=1, lora=adapters.save_peft(tmp_path / str(b), pairs | tower))

    with ring_with(0.0) as untouched, ring_with(0.5) as changed:
        assert untouched.generate("What?", images=[WIDE], max_tokens=1).tokens
        assert changed.score("Only text.") == untouched.score("Only text.")
        with pytest.raises(InputError, match="also changes the vision tower"):
            changed.generate("What?", images=[WIDE])
