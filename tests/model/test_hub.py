import json
import os
import shutil
import socket
import subprocess
import sys
import time
from types import SimpleNamespace

import huggingface_hub
import pytest

from pipeline.errors import InputError
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.files.choose import choose_entry
from pipeline.model.manifest import ModelMismatch, describe, verify
from tests import tiny_models
from tests.model import mock_hub
from tests.tiny_models import read_gguf

LAST = range(2, 3)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    root = tmp_path_factory.mktemp("published")
    model = tiny_models.build("qwen2")
    tiny_models.save_safetensors(model, root / "single")
    tiny_models.save_safetensors(model, root / "sharded", shard_size=100_000)
    tiny_models.save_gguf(model, root / "gguf/tiny-BF16.gguf", "BF16")
    tiny_models.save_gguf(model, root / "gguf/tiny.f16.gguf", "F16")
    tiny_models.save_gguf(model, root / "gguf/mmproj-tiny-F16.gguf", "F16")
    tiny_models.save_gguf(model, root / "gguf/Q8_0/tiny-Q8_0.gguf", "Q8_0", split_max_tensors=8)
    wide = tiny_models.build("qwen2", vocab_size=12000, num_hidden_layers=1)  # a long header
    tiny_models.save_gguf(wide, root / "wide/wide.gguf", "Q4_0")
    return root


@pytest.fixture
def hub(published, tmp_path, monkeypatch):
    with mock_hub.serving(monkeypatch, tmp_path / "caches") as hub:
        hub.repos = {f"org/{folder.name}": folder for folder in published.iterdir()}
        yield hub


@pytest.fixture
def unplug(monkeypatch):
    """Point the client at a port that is ours and refuses connections."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield lambda: mock_hub.point_at(monkeypatch, closed.getsockname()[1])


def start(model, layers=LAST):
    """All that a rank asks of a model at start."""
    checkpoint = open_checkpoint(model)
    names = checkpoint.layer_tensors(layers)
    checkpoint.fetch(names)
    assert verify(checkpoint, names, describe(checkpoint, names)) == []
    for side in ("tokenizer.json", "tokenizer_config.json"):
        assert bool(checkpoint.side_file(side)) == (checkpoint.format == "safetensors")
    assert checkpoint.side_file("chat_template.jinja") is None
    return checkpoint


def test_a_repository_with_no_quantisation_named_gets_the_usual_one(hub, caplog):
    caplog.set_level("INFO")
    start("org/gguf")
    assert {name.split("/")[0] for name in hub.weight_downloads()} == {"Q8_0"}
    assert caplog.text.count("using org/gguf:Q8_0. It also has BF16, F16") == 1


@pytest.mark.parametrize(
    ("labels", "usual"),
    [
        ("Q2_K Q4_0 Q4_K_S Q4_K_M Q8_0", "Q4_K_M"),
        ("UD-IQ1_S UD-Q4_K_XL UD-Q8_K_XL", "UD-Q4_K_XL"),
        ("IQ2_XS Q3_K_M Q6_K F16", "Q6_K"),
        ("IQ1_S IQ2_M Q3_K_M", "Q3_K_M"),
    ],
)
def test_the_usual_quantisation_has_four_bits_or_else_more(labels, usual):
    source = SimpleNamespace(label="", files=lambda: [f"m-{one}.gguf" for one in labels.split()])
    assert choose_entry(source, "")[0] == f"m-{usual}.gguf"


def test_a_revision_and_a_folder_are_kept_apart_and_start_again_offline(
    hub, published, tmp_path, unplug
):
    for revision, variant in ("main", "qwen2"), ("refs/pr/1", "llama"):
        folder = tmp_path / variant
        tiny_models.save_safetensors(tiny_models.build(variant), folder / "deep/inside", 100_000)
        tiny_models.save_gguf(tiny_models.build(variant), folder / "gguf/tiny-Q8_0.gguf", "Q8_0")
        hub.revisions["org/nested", revision] = folder
    hub.repos["org/nested"] = tmp_path / "qwen2"
    with pytest.raises(InputError, match="Add one after a slash: inside"):
        start("org/nested/deep")
    families = {
        "org/nested/deep/inside": "qwen2",
        "hf.co/org/nested/deep/inside@refs/pr/1": "llama",
        "org/nested/gguf@refs/pr/1:q8_0": "llama",
    }
    for _ in range(2):
        assert {model: start(model).config.architecture for model in families} == families
        unplug()
    assert start(f"org/nested/deep/inside@{start('org/nested/deep/inside').weights.source.commit}")


def test_only_the_shards_with_a_ranks_layers_are_downloaded(hub, published):
    index = json.loads((published / "sharded/model.safetensors.index.json").read_text())
    needed = {shard for name, shard in index["weight_map"].items() if ".layers.2." in name}
    start("org/sharded")
    assert hub.weight_downloads() == sorted(needed)
    assert needed < set(index["weight_map"].values())


@pytest.mark.parametrize("ranges", [True, False])
def test_only_the_gguf_parts_with_a_ranks_layers_are_downloaded(hub, published, ranges):
    hub.honours_ranges = ranges
    parts = sorted((published / "gguf/Q8_0").iterdir())
    needed = [p for p in parts if any(n.startswith("blk.2.") for n in read_gguf(p).tensors)]
    checkpoint = start("org/gguf:q8_0")
    assert hub.weight_downloads() == [f"Q8_0/{part.name}" for part in needed]
    assert parts[0] not in needed
    assert checkpoint.gguf_metadata["tokenizer.ggml.tokens"] == tiny_models.TOKENS


@pytest.mark.parametrize("ranges", [True, False])
def test_a_long_header_is_read_in_several_ranges(hub, published, ranges):
    hub.honours_ranges = ranges
    remote = open_checkpoint("org/wide").gguf_metadata
    assert sum(path.endswith("wide.gguf") for path in hub.requests) > 1
    assert dict(remote) == dict(read_gguf(published / "wide/wide.gguf").metadata)


@pytest.mark.parametrize("model", ["org/single", "org/sharded", "org/gguf:F16", "org/gguf:Q8_0"])
def test_describing_downloads_no_weights_and_a_second_start_asks_nothing(hub, model):
    checkpoint = open_checkpoint(model)
    manifest = describe(checkpoint, checkpoint.layer_tensors(range(3)) + checkpoint.end_tensors())
    assert all("file_sha256" in entry for entry in manifest["tensors"].values())
    assert hub.weight_downloads() == []
    start(model)
    hub.requests.clear()
    start(model)
    assert hub.requests == []


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.slow_unless(listed=[True])
def test_a_model_that_another_program_downloaded_starts_with_no_request(hub, tmp_path, listed):
    huggingface_hub.snapshot_download("org/sharded")
    if not listed:  # older versions of the library kept no listing
        shutil.rmtree(tmp_path / "caches/hub/models--org--sharded/trees", ignore_errors=True)
    hub.requests.clear()
    if listed:
        start("org/sharded")
    else:  # the library also remembers listings in memory
        script = (
            "from pipeline.model.checkpoint import open_checkpoint\n"
            "from pipeline.model.manifest import describe\n"
            "c = open_checkpoint('org/sharded'); c.fetch(c.end_tensors())\n"
            "assert c.side_file('chat_template.jinja') is None\n"
            "assert 'file_sha256' in describe(c, ['output.weight'])['tensors']['output.weight']"
        )
        subprocess.run([sys.executable, "-c", script], check=True)
    assert hub.requests == []


def test_a_download_shows_its_progress_on_stderr(hub):
    script = (
        "from pipeline.model.checkpoint import open_checkpoint\n"
        "open_checkpoint('org/single').fetch(['output.weight'])"
    )
    environment = os.environ | {
        "TQDM_POSITION": "-1",  # a bar although stderr is not a terminal
        "HF_HUB_DISABLE_PROGRESS_BARS": "0",
        "HF_HUB_OFFLINE": "0",
    }
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True
    )
    assert done.stdout == ""
    assert "model.safetensors: 100%" in done.stderr


def test_parts_on_disk_are_enough_when_the_hub_is_away(hub, published, unplug):
    parts = sorted((published / "gguf/Q8_0").iterdir())
    for part in (parts[0], *parts[-2:]):
        huggingface_hub.hf_hub_download("org/gguf", f"Q8_0/{part.name}")
    unplug()
    start("org/gguf:Q8_0")


@pytest.mark.parametrize(("quant", "type"), [("F16", "F16"), ("bf16", "BF16"), ("Q8_0", "Q8_0")])
def test_a_quant_selects_its_file(hub, quant, type):
    assert open_checkpoint(f"org/gguf:{quant}").matrix("blk.0.ffn_up.weight", 96, 64).type == type


def test_a_quant_that_was_published_later_is_found(hub, published, tmp_path):
    folder = hub.repos["org/growing"] = tmp_path / "growing"
    folder.mkdir()
    shutil.copy(published / "gguf/tiny-BF16.gguf", folder)
    start("org/growing")
    shutil.copy(published / "gguf/tiny.f16.gguf", folder)
    start("org/growing:F16")
    start("org/growing:BF16")
    assert hub.weight_downloads() == ["tiny-BF16.gguf", "tiny.f16.gguf"]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("org/absent", "neither a path here nor a repository"),
        ("org/gguf:Q4_K_M", "has no Q4_K_M.*: BF16, F16, Q8_0.$"),
        ("org/gguf:Q8", "has no Q8"),
        ("org/single@absent", "no org/single@absent: it names no branch"),
        ("org/single/absent", "org/single/absent holds no safetensors"),
        ("org/single:Q8_0", "no GGUF files"),
        ("org/sharded", "gated.*hf auth login"),
        ("org/wide", "gated.*hf auth login"),
    ],
)
def test_a_bad_hub_id_is_explained(hub, model, message):
    hub.gated = {"org/sharded", "org/wide"}
    with pytest.raises(InputError, match=message):
        open_checkpoint(model)


@pytest.mark.parametrize("model", ["org/single", "org/sharded", "org/gguf:Q8_0"])
@pytest.mark.parametrize("listed_by", ["us", "an earlier release", "the library"])
def test_a_gated_model_starts_once_access_is_granted(hub, monkeypatch, model, listed_by):
    repo = model.partition(":")[0]
    hub.gated = {repo}
    if listed_by == "the library":
        with pytest.raises(huggingface_hub.errors.GatedRepoError):
            huggingface_hub.snapshot_download(repo)
    with monkeypatch.context() as patch:
        if listed_by == "an earlier release":
            patch.setattr("pipeline.model.files.hub._hides_digests", lambda listing: False)
        with pytest.raises(InputError, match="gated"):
            start(model)
    hub.gated = set()
    checkpoint = start(model)
    entries = describe(checkpoint, checkpoint.layer_tensors(LAST))["tensors"].values()
    assert all("file_sha256" in entry for entry in entries)
    hub.requests.clear()
    start(model)
    assert hub.requests == []


def test_side_files_are_never_taken_for_a_quant(hub, published, tmp_path):
    folder = hub.repos["org/sides"] = tmp_path / "sides"
    for name in ("m-F16", "._m-F16", "mtp-m-Q8_0", "eagle3-m-F16", "MTP/m-Q4_0-MTP"):
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copy(published / "gguf/tiny.f16.gguf", folder / f"{name}.gguf")
    for model in ("org/sides", "org/sides:F16"):
        assert start(model).shards("output.weight") == ["m-F16.gguf"]
    with pytest.raises(InputError, match=r"has no Q8_0.*: F16\.$"):
        open_checkpoint("org/sides:Q8_0")
    named = open_checkpoint("org/sides:mtp-m-Q8_0.gguf")
    assert named.shards("output.weight") == ["mtp-m-Q8_0.gguf"]


def test_a_mistyped_quant_leaves_the_cached_commit_in_use(hub, published, tmp_path):
    folder = hub.repos["org/moving"] = tmp_path / "moving"
    folder.mkdir()
    shutil.copy(published / "gguf/tiny-BF16.gguf", folder)
    start("org/moving:BF16")
    (folder / "README.md").write_text("A new commit.")
    with pytest.raises(InputError, match="has no Q9"):
        open_checkpoint("org/moving:Q9")
    hub.requests.clear()
    start("org/moving:BF16")
    assert hub.requests == []


def test_no_network_is_explained(hub, unplug):
    unplug()
    with pytest.raises(InputError, match=r"^Cannot reach the hub for org/single .*local copy\.$"):
        open_checkpoint("org/single")


def test_a_missing_shard_with_no_network_fails_without_retries(hub, unplug):
    start("org/sharded")
    unplug()
    began = time.monotonic()
    with pytest.raises(InputError, match="Cannot reach the hub"):
        start("org/sharded", range(1))
    assert time.monotonic() - began < 10


def test_offline_mode_is_explained(hub, monkeypatch):
    checkpoint = open_checkpoint("org/single")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for attempt in (
        lambda: open_checkpoint("org/wide"),
        lambda: checkpoint.locate("output.weight"),
    ):
        with pytest.raises(InputError, match="HF_HUB_OFFLINE is set"):
            attempt()


@pytest.mark.parametrize(("model", "copy"), [("sharded", "sharded"), ("gguf:Q8_0", "gguf/Q8_0")])
@pytest.mark.parametrize("hub_is_head", [True, False])
def test_hub_and_local_copy_agree_until_a_byte_changes(
    hub, published, tmp_path, model, copy, hub_is_head
):
    local = open_checkpoint(str(shutil.copytree(published / copy, tmp_path / "copy")))
    remote = open_checkpoint(f"org/{model}")
    head, worker = (remote, local) if hub_is_head else (local, remote)
    names = head.layer_tensors(LAST)
    assert verify(worker, names, describe(head, names)) == []
    tiny_models.flip_a_bit(local, names[3])
    local = open_checkpoint(str(tmp_path / "copy"))
    head, worker = (remote, local) if hub_is_head else (local, remote)
    with pytest.raises(ModelMismatch, match=r"[0-9a-f]{64}.* here.*[0-9a-f]{64}.* on the head"):
        verify(worker, names, describe(head, names))


def test_a_damaged_download_fails_its_own_manifest(hub):
    tiny_models.flip_a_bit(start("org/single"), "blk.2.ffn_up.weight")
    with pytest.raises(ModelMismatch, match="download is damaged"):
        start("org/single")
