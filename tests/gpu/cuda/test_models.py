"""Tiny models on an emulated GPU: the CPU's bits, and what a decode step costs."""

import re

import numpy as np
import pytest

from pipeline import Ring, RingError
from pipeline.batch import Batch, Span
from pipeline.kernels.gpu.ops import GpuOps
from pipeline.kernels.gpu.products import GpuProducts
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.experts import ResidentExperts
from pipeline.model.loader import Loader
from pipeline.model.stage import Stage
from tests import tiny_models
from tests.gpu.cuda.variants import IdleDevice
from tests.in_process import Model, saved
from tests.processes import GREEDY, free_peers

pytestmark = pytest.mark.slow

LAYERS = 4
TOKENS = np.random.default_rng(0).integers(0, 288, 600).tolist()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    sizes = {"num_hidden_layers": LAYERS, "head_dim": 32, "max_position_embeddings": 1024}
    model = tiny_models.build("llama3", **sizes)
    return str(tiny_models.save_safetensors(model, tmp_path_factory.mktemp("model")))


def forward(model, *spans):
    """Each span is (sequence, start, tokens), and wants its last row."""
    x = np.random.default_rng(spans[0]).standard_normal((sum(n for *_, n in spans), 64), np.float32)
    return model.forward(Batch(0, tuple(Span(*span, 1) for span in spans)), x)


@pytest.mark.parametrize("lengths", [(5,), (5, 70, 9), (530,), (3, 530)], ids=str)
def test_a_decode_step_is_one_graph_of_few_launches(standin, path, monkeypatch, lengths):
    weights, allocate = [], GpuProducts.memory
    standin.plug(90)

    def noting(self, *arguments, **options):
        weights.append(allocate(self, *arguments, **options))
        return weights[-1]

    monkeypatch.setattr(GpuProducts, "memory", noting)
    gpu, cpu = (Model(path, (), "q4_0", "f16", device=device) for device in ("cuda", "cpu"))
    for model in gpu, cpu:
        for sequence, length in enumerate(lengths):
            forward(model, (sequence, 0, length))
    for step in range(3):  # it is recorded, then made a graph, and then only replayed
        spans = [(sequence, length + step, 1) for sequence, length in enumerate(lengths)]
        standin.start_counting()
        assert np.array_equal(forward(gpu, *spans), forward(cpu, *spans))

    assert 0 < standin.count("kernels") <= 8 * LAYERS
    calls = "cuGraphLaunch", "waits", "cuLaunchKernel", "cuMemAlloc", "cuMemFree"
    assert [standin.count(name) for name in calls] == [1, 1, 0, 0, 0]
    reads = np.sum([standin.reads(memory.buffer) for memory in weights], axis=0)
    layer_weights = 64 * (128 + 64 + 64 + 128 + 3 * 96)
    assert reads.tolist() == [LAYERS * layer_weights * 18 // 32, 0, 0]


_DENSE_FAMILIES = "llama|mistral$|ministral|smollm|qwen[23](-|$)|phi|granite(-|$)|gemma[23]"
DENSE = [
    variant
    for variant in tiny_models.VARIANTS
    if re.match(_DENSE_FAMILIES, variant) and not re.search("moe|next", variant)
]
UNUSUAL_HEADS = [(16, 1, 32), (32, 1, 32), (4, 2, 40), (20, 1, 40)]  # heads, KV heads, head size


def saved_with_heads(folder, variant, heads, kv_heads, size):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": size}
    model = tiny_models.build(variant, hidden_size=160, **sizes)
    return tiny_models.save_safetensors(model, folder)


@pytest.mark.parametrize("case", [*DENSE, *UNUSUAL_HEADS], ids=str)
def test_no_dense_layer_takes_more_than_eight_launches(case, tmp_path):
    """Counted on a device that runs nothing, since launches depend on shapes alone."""
    path = saved(case) if case in DENSE else saved_with_heads(tmp_path, "gemma3", *case)
    checkpoint, device, graphs = open_checkpoint(str(path)), IdleDevice(), []
    device.graph = lambda launches: graphs.append(launches) or (lambda: None)
    config = checkpoint.config
    load = Loader(checkpoint, GpuOps(device, checked=False), "q4_0")
    for layer in range(config.layers):
        stage = Stage(load, range(layer, layer + 1), "f16", ResidentExperts)
        for lengths in (5,), (1100,), (3, 600, 70), (3,) * 40:
            prompts = [Span(i, 0, length, 1) for i, length in enumerate(lengths)]
            step = [Span(i, length, 1, 1) for i, length in enumerate(lengths)]
            for batch in (Batch(0, tuple(spans)) for spans in (prompts, step, step)):
                stage.forward(batch, np.zeros((batch.tokens, config.hidden), np.float32))
            assert 7 <= len(graphs.pop()) <= 8


def test_a_last_norm_that_is_left_to_the_host_changes_no_bit(standin):
    standin.plug(90)
    gpu, cpu = (Model(saved("gemma3"), (), "q4_0", "f16", device=one) for one in ("cuda", "cpu"))
    for position in range(3):
        standin.start_counting()
        assert np.array_equal(forward(gpu, (0, position, 1)), forward(cpu, (0, position, 1)))
    assert [standin.count(name) for name in ("cuGraphLaunch", "waits")] == [1, 1]


def test_a_ring_of_two_gpus_gives_the_cpus_tokens_and_logprobs(standin, path, monkeypatch):
    options = {"quant": "q4_0", "threads": 1}
    asked = {"max_tokens": 6, "temp": 0.8, "seed": 1, "ignore_eos": True}
    with Ring(path, device="cpu", **options) as ring:
        expected = ring.generate(TOKENS[:40], **asked)
    standin.plug(90, 86)
    for name, value in standin.environment(90, 86).items():
        monkeypatch.setenv(name, value)
    with Ring(path, local=2, layer_split="2/2", device="cuda", **options) as ring:
        standin.start_counting()
        result = ring.generate(TOKENS[:40], **asked)
        assert standin.count("cuGraphLaunch") >= 4
        assert {rank.isa[:4] for rank in ring.ranks()} == {"cuda"}
        standin.lose(0), standin.lose(1)
        with pytest.raises(RingError, match=r"cuda:\d \(Emulated sm_\d+\) is lost"):
            ring.generate(TOKENS[:9], **asked)
    assert (result.tokens, result.logprobs) == (expected.tokens, expected.logprobs)


def rank_environments(launcher):
    """What a launcher gives each of two processes on one host. --local is one process."""
    if launcher == "local":
        return [{}]
    if launcher == "torchrun":
        rank, job = "RANK", {"TORCHELASTIC_RUN_ID": "x", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    else:
        rank, job = "SLURM_PROCID", {"SLURM_JOB_ID": "7", "SLURM_STEP_NUM_TASKS": "2"}
        job |= {"SLURM_STEP_NUM_NODES": "1", "SLURM_STEP_NODELIST": "localhost"}
    job["PIPELINE_MEET"] = free_peers(1)[0]
    return [job | {rank: number} for number in "01"]


@pytest.mark.parametrize("launcher", ["local", "torchrun", "srun"])
def test_ranks_on_one_host_take_a_gpu_each(built_standin, path, launch, tmp_path, launcher):
    flags = "-m", path, "--quant", "q4_0", "--device", "cuda", "--layer-split", "2/2", "-t", 1
    flags += *GREEDY, "-n", 1, "--json", *(("--local", 2) if launcher == "local" else ())
    machine = built_standin.environment(90, 90) | {"TMPDIR": str(tmp_path)}
    head, *_ = [launch(*flags, env=machine | own) for own in rank_environments(launcher)]
    assert sorted(rank["isa"] for rank in head.json()["ranks"]) == ["cuda:0", "cuda:1"]
