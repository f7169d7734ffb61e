"""pipeline-ctl check, pull, list, rm and status, with a hub on loopback."""

import json
import shutil

import pytest
from safetensors.torch import load, save_file

from cli.ctl import make_parser
from cli.program import run_command
from pipeline import ContextParams, InputError, PipelineError, Ring
from pipeline.engine.speculative.drafters import draft_memory
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.config import OUTPUT_NORM
from pipeline.model.vision import Vision
from tests import draft_layers, encoder_models, gguf_pins, tiny_models, vision_models
from tests.in_process import saved
from tests.model import mock_hub
from tests.processes import eventually, free_peers


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    model = tiny_models.build("qwen2")
    for kind in "Q8_0", "Q4_0":
        tiny_models.save_gguf(model, tmp_path / f"gguf/tiny-{kind}.gguf", kind)
    tiny_models.save_safetensors(model, tmp_path / "sharded", shard_size=100_000)
    with mock_hub.serving(monkeypatch, tmp_path / "caches") as hub:
        hub.repos = {f"org/{name}": tmp_path / name for name in ("gguf", "sharded")}
        hub.repos["org/tiny"] = shutil.copytree(tiny, tmp_path / "tiny")
        yield hub


@pytest.fixture
def ctl(capsys):
    def run(*words, status=0):
        assert (run_command(make_parser().parse_args(list(map(str, words)))) or 0) == status
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in words else out

    return run


def listed(ctl, *flags):
    return [(one["name"], one["kind"]) for one in ctl("list", "--json", *flags)["models"]]


@pytest.mark.parametrize("model", ["org/sharded", "org/gguf:Q8_0"])
def test_a_check_downloads_no_weights_and_counts_the_bytes_of_the_real_ones(hub, ctl, model):
    facts = ctl("check", model, "--json", "-c", 128, "--quant", "q8_0")
    assert "can run: qwen2, 3 layers" in ctl("check", model)
    assert hub.weight_downloads() == []
    assert facts["caches"] == [{"context": 128, "bytes": 128 * 3 * 2 * 32 * 2}]
    assert (facts["draft_bytes"], facts["image_bytes"]) == (0, 0)
    real = open_checkpoint(model)
    loaded = [real.loaded(name, "q8_0") for name in real.all_tensors() if name != OUTPUT_NORM]
    assert facts["weight_bytes"] == sum(one.read_rows(0, one.height).size for one in loaded)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"model_type": "gpt2"}, "architecture 'gpt2'"), ({"intermediate_size": 128}, "the shape")],
)
def test_a_check_names_what_keeps_a_model_from_running(hub, ctl, changes, cause):
    path = hub.repos["org/sharded"] / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(InputError, match=cause):
        ctl("check", "org/sharded")
    assert hub.weight_downloads() == []


def test_a_check_counts_a_draft_layer_and_a_tower_without_downloading_them(hub, ctl, tmp_path):
    draft_layers.save_safetensors(*draft_layers.build("glm4-moe"), tmp_path / "drafts")
    vision_models.save("gemma3", vision_models.build("gemma3"), tmp_path / "sees")
    hub.repos |= {f"org/{name}": tmp_path / name for name in ("drafts", "sees")}
    drafts, sees = ctl("check", "org/drafts", "--json"), ctl("check", "org/sees", "--json")
    assert "more for drafts" in ctl("check", "org/drafts")
    assert "more for images" in ctl("check", "org/sees")
    assert hub.weight_downloads() == []
    assert drafts["draft_bytes"] == draft_memory(ContextParams.of(model=tmp_path / "drafts")) > 0
    assert sees["image_bytes"] == Ring(tmp_path / "sees")._engine._encoder.size


@pytest.mark.slow
def test_a_check_says_why_a_draft_layer_or_a_tower_is_of_no_use(ctl, tmp_path):
    draft_layers.save_safetensors(*draft_layers.build("glm4-moe"), tmp_path / "draft")
    vision_models.save("gemma3", vision_models.build("gemma3"), tmp_path / "image")
    off = ctl("check", tmp_path / "image", "--vision", "off", "--json")
    assert (off["image_bytes"], "--vision off" in off["image_problem"]) == (0, True)
    for use, part in ("draft", "eh_proj.weight"), ("image", "layers.0.mlp.fc1.weight"):
        tensors = load((path := tmp_path / use / "model.safetensors").read_bytes())
        name = next(name for name in tensors if name.endswith(part))
        save_file(tensors | {name: tensors[name][:10]}, path, {"format": "pt"})
        facts = ctl("check", path.parent, "--json")
        assert (facts[f"{use}_bytes"], "the shape [10, " in facts[f"{use}_problem"]) == (0, True)


@pytest.mark.slow
def test_side_files_are_found_outside_a_hub_ids_folder_and_a_cut_one_is_named(hub, ctl, tmp_path):
    model, drafts = draft_layers.build("glm4-moe")
    gguf_pins.save("glm4-moe", model, tmp_path / "drafts/F32/tiny.gguf")
    side = tmp_path / "drafts/mtp-tiny.gguf"
    draft_layers.save_gguf("glm4-moe", model, drafts, side, only_drafts=True)
    (folder := tmp_path / "sees/F32").mkdir(parents=True)
    vision_models.save_gguf("gemma3", vision_models.build("gemma3"), folder)
    shutil.move(next(folder.glob("*mmproj*")), folder.parent)
    hub.repos |= {f"org/{name}": tmp_path / name for name in ("drafts", "sees")}
    assert ctl("check", "org/drafts/F32", "--json")["draft_bytes"]
    assert ctl("check", "org/sees/F32", "--json")["image_bytes"]
    with Ring("org/sees/F32", threads=1) as ring:
        assert ring.generate("What?", images=[vision_models.picture()], max_tokens=1).tokens
    (tmp_path / "drafts/F32" / side.name).write_bytes(side.read_bytes()[:500])
    assert "cut off" in ctl("check", tmp_path / "drafts/F32/tiny.gguf", "--json")["draft_problem"]


@pytest.mark.slow
def test_a_plan_leaves_room_for_a_tower_unless_the_layers_need_it(ctl, tmp_path, monkeypatch):
    vision_models.save("gemma3", vision_models.build("gemma3"), tmp_path)

    def free(tower, *flags):
        monkeypatch.setattr(Vision, "memory", lambda *_: tower)
        plan = ctl("plan", "-m", tmp_path, "--max-memory", "4GiB", "--json", *flags)
        return plan["ranks"][0]["free_bytes"] / 2**30

    without = free(0, "--vision", "off")
    assert free(1 << 30) == pytest.approx(without - 1, abs=0.25)
    assert free(1 << 50) == pytest.approx(without, abs=0.25)
    with pytest.raises(PipelineError, match="does not fit"):
        free(1 << 50, "--vision", "on")


def test_an_encoder_is_checked_and_pulled(hub, ctl, tmp_path):
    encoder_models.encoder(folder := tmp_path / "encoder")
    hub.repos["org/encoder"] = folder
    assert "can run: bert, 2 layers" in ctl("check", "org/encoder")
    assert hub.weight_downloads() == []
    assert "is here" in ctl("pull", "org/encoder")
    assert hub.weight_downloads()


@pytest.mark.parametrize("form", ["sharded", "split"])
@pytest.mark.parametrize("variant", tiny_models.ONE_OF_EACH_KIND)
def test_each_kind_of_model_passes_its_check(ctl, variant, form):
    assert " can run: " in ctl("check", saved(variant, form))


def test_a_pulled_model_is_listed_runs_by_its_short_name_with_no_hub_and_is_removed(
    hub, ctl, tmp_path
):
    open_checkpoint("org/sharded").fetch(["blk.0.attn_q.weight"])
    assert ctl("list").startswith("No models.")  # since that is only a part of it
    for words in ["org/sharded", "--quant", "q8_0"], ["hf.co/org/gguf"], ["org/gguf:q8_0"]:
        assert " is here, with " in ctl("pull", *words)
    ggufs = [("org/gguf:Q4_0", "gguf"), ("org/gguf:Q8_0", "gguf")]
    assert listed(ctl) == [
        *ggufs,
        ("org/sharded", "safetensors"),
        ("org/sharded", "quantised copy"),
    ]
    size = (tmp_path / "gguf/tiny-Q4_0.gguf").stat().st_size
    assert ctl("list", "--json")["models"][0]["bytes"] == size

    hub.requests.clear()
    with Ring("Sharded", threads=1) as ring:
        assert ring.generate("hi", max_tokens=2, ignore_eos=True).tokens
    assert open_checkpoint("gguf").name == "org/gguf:Q4_0"
    with pytest.raises(InputError, match="Try org/sharded"):
        open_checkpoint("shardd")
    with pytest.raises(InputError, match="no model 'absent'"):
        ctl("rm", "org/sharded", "absent")
    assert len(listed(ctl)) == 4
    assert "Removed org/gguf:Q8_0" in ctl("rm", "sharded", "gguf:q8_0")
    assert (listed(ctl), hub.requests) == (ggufs[:1], [])
    blobs = (tmp_path / "caches").glob("hub/*/blobs/*")
    assert [blob.stat().st_size for blob in blobs] == [size]
    ctl("pull", "org/sharded")
    assert len(listed(ctl)) == 2


def test_a_pull_updates_and_one_that_fails_leaves_the_old_version(hub, ctl, tmp_path):
    ctl("pull", "org/tiny")
    old = open_checkpoint("tiny").config
    tiny_models.save_safetensors(tiny_models.build("qwen2"), tmp_path / "tiny")
    sound = (config := tmp_path / "tiny/config.json").read_text()
    config.write_text(sound.replace('"qwen2"', '"gpt2"'))
    hub.downloads.clear()
    with pytest.raises(InputError, match="unsupported architecture"):
        ctl("pull", "tiny")
    assert (open_checkpoint("tiny").config, hub.weight_downloads()) == (old, [])
    config.write_text(sound)
    ctl("pull", "tiny")
    assert open_checkpoint("tiny").config != old
    new, earlier = (name for name, _ in listed(ctl))
    ctl("rm", earlier)  # which shares its tokenizer's files
    hub.requests.clear()
    assert (Ring(new).tokenize("hi") != [], hub.requests) == (True, [])
    with pytest.raises(InputError, match="needs no pulling"):
        ctl("pull", tmp_path / "tiny")


def test_the_workers_are_sent_listed_shown_and_cleared(hub, ctl, launch, tmp_path):
    peers = ",".join(addresses := free_peers(2))
    flags = "--peers", peers, "-t", 1
    worker = launch(*flags, "--rank", 1, "--name", "attic", "--cache-dir", tmp_path / "attic")
    worker.await_log("waiting for the head")
    label = f"attic ({addresses[1]})"
    assert f"{label} has layers 3 to 6" in ctl("pull", "org/tiny", *flags, "--layer-split", "3/4")
    last = ctl("list", "--json", "--peers", peers)["models"][-1]
    assert (last["name"], last["machine"], last["bytes"] > 0) == ("org/tiny", label, True)

    head = launch("tiny", *flags, "--layer-split", "3/4", "--name", "desk", "--serve", 0)
    assert "has its weights in its cache" in head.await_log("is ready at").err
    eventually(lambda: "serving, org/tiny (" in ctl("status"), lambda: ctl("status"))
    first = ctl("status", "--json", "--peers", peers)["processes"][0]
    machines = [(one["name"], one["layers"], one["weight_bytes"] > 0) for one in first["machines"]]
    assert machines == [("desk", [[0, 3]], True), ("attic", [[3, 7]], True)]
    with pytest.raises(InputError, match=f"process {head.pid} is using org/tiny"):
        ctl("rm", "tiny")

    head.terminate()
    head.wait()
    assert f"Removed it from {label}" in ctl("rm", "tiny", "--peers", peers)
    assert listed(ctl, "--peers", peers) == []
    worker.kill()
    worker.wait()
    assert ctl("status", "--peers", peers, status=1) == "Nothing is running.\n"
