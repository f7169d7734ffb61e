"""Adapters against transformers with the adapter merged in, and however the work is cut."""

import numpy as np
import pytest
import torch

from pipeline import ContextParams, InputError
from pipeline.cluster.plan.costs import model_costs
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.lora.fit import with_lora
from pipeline.model.manifest import model_hash
from pipeline.placement import Assignment
from tests import adapters, groups, in_process, tiny_models
from tests.in_process import TOKENS, Model, built, reference_logits, saved
from tests.model import mock_hub

SHORT = TOKENS[:40]
Q = "model.layers.0.self_attn.q_proj"


@pytest.fixture
def use(monkeypatch):
    """Gives these adapters to each model that the test opens from then on."""

    def use(*lora):
        for module in in_process, groups:
            opener = lambda path: with_lora(open_checkpoint(path), lora)  # noqa: E731
            monkeypatch.setattr(module, "open_checkpoint", opener)

    return use


@pytest.fixture(scope="module")
def llama():
    return built("llama3"), adapters.factors(built("llama3"))


def assert_close(got, model):
    np.testing.assert_allclose(got, reference_logits(model), atol=1e-3)


def opened(*lora, variant="llama3", form="safetensors"):
    return with_lora(open_checkpoint(str(saved(variant, form))), lora)


@pytest.mark.parametrize("variant", tiny_models.VARIANTS)
@pytest.mark.slow_unless(variant=["llama3", "deepseek-v3"])
def test_every_linear_module_of_every_family_takes_a_peft_adapter(tmp_path, use, variant):
    pairs = adapters.factors(built(variant))
    use(adapters.save_peft(tmp_path, pairs))
    merged = adapters.merged(in_process._as_in_gguf(variant), pairs)
    assert_close(Model(saved(variant, "gguf")).logits(), merged)  # by the rules of both formats


@pytest.mark.parametrize("form", ["safetensors", "gguf"])
def test_a_gguf_adapter_is_the_same_adapter(tmp_path, llama, form):
    both = adapters.save_gguf(tmp_path / "a.gguf", *llama), adapters.save_peft(tmp_path, llama[1])
    assert len({model_hash(opened(one, form=form)) for one in both}) == 1


@pytest.mark.parametrize("prefix", ["backbone.", "model.language_model.", ""])
def test_the_layers_may_lie_under_any_name_that_a_models_own_do(tmp_path, prefix):
    names = Q, prefix + Q.removeprefix("model.")
    both = (adapters.save_peft(tmp_path / name, {name: _pair()}) for name in names)
    assert len({opened(one).adapters.digest for one in both}) == 1


def test_matrices_that_a_layer_stores_and_never_uses_may_be_adapted(tmp_path):
    """Gemma 4's last layers use another's cache."""
    used = adapters.factors(built("gemma4-e"), only=r"\.0\.self_attn.k_proj")
    unused = {name.replace(".0.", ".5."): (-a, -b) for name, (a, b) in used.items()}

    def digest(name, pairs):
        lora = adapters.save_peft(tmp_path / name, pairs)
        return opened(lora, variant="gemma4-e").adapters.digest

    assert digest("both", used | unused) == digest("used", used)
    with pytest.raises(InputError, match=r"layers\.5.*another model"):
        digest("unused", unused)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_adapters_add_up_each_with_its_own_scales(tmp_path, use, backend):
    model = built("llama3")
    first = adapters.factors(model, 1, 9, "q_proj|v_proj|down_proj")
    second = adapters.factors(model, 2, 2, "v_proj|up_proj") | adapters.factors(model, 3, 5, Q)
    patterns = {"alpha_pattern": {r"1\.mlp.up_proj": 1, "proj": 99}, "rank_pattern": {Q: 5}}
    use(
        adapters.save_peft(tmp_path / "1", first, lora_alpha=6, use_rslora=True) + ":-0.5",
        adapters.save_peft(tmp_path / "2", second, **patterns) + "/adapter_model.safetensors",
    )
    scales = {"model.layers.1.mlp.up_proj": 1 / 2, Q: 8 / 5}
    model = adapters.merged(model, first, lambda name: -1)
    model = adapters.merged(model, second, lambda name: scales.get(name, 4))
    assert_close(Model(saved("llama3"), backend=backend).logits(), model)


def test_the_base_stays_as_it_is_stored(tmp_path, use, llama):
    plain = Model(saved("llama3"), quant="q4_0")
    use(lora := adapters.save_peft(tmp_path, llama[1]) + ":0")
    model = Model(saved("llama3"), quant="q4_0")
    assert np.array_equal(model.logits(SHORT), plain.logits(SHORT))
    size = sum(4 * (a.numel() + b.numel()) for a, b in llama[1].values())
    assert model.shards[0].weight_bytes == plain.shards[0].weight_bytes + size
    costs = [model_costs(one, "q4_0", "f16").size for one in (opened(), opened(lora))]
    assert size <= costs[1] - costs[0] <= 2 * size


@pytest.mark.parametrize("variant", tiny_models.ONE_OF_EACH_KIND)
@pytest.mark.slow_unless(variant=["llama3"])
def test_the_bits_are_the_same_under_any_split(tmp_path, use, variant):
    path, pairs = saved(variant, "gguf"), adapters.factors(built(variant))
    use(adapters.save_peft(tmp_path, pairs))
    model = Model(path, quant="q8_0")
    whole, layers = model.logits(SHORT), model.shards[0].windows[0]
    cuts = sorted(set(layers[1:]) - opened(variant=variant).config.illegal_cuts)
    assert np.array_equal(Model(path, cuts, "q8_0").logits(SHORT, chunk=1), whole)
    groups.assert_a_group_equals_one_rank(path, (5, 1, 2), "q8_0", "f16")


def test_streamed_layers_keep_their_adapters(tmp_path, use):
    model = tiny_models.build("llama3", num_hidden_layers=7)
    path = tiny_models.save_safetensors(model, tmp_path / "model")
    use(adapters.save_peft(tmp_path, adapters.factors(model)))
    streamed = Model(path, assignments=[Assignment((range(7),), weight_budget=600_000)])
    assert streamed.shards[0].streams
    assert np.array_equal(streamed.logits(SHORT, chunk=9), Model(path).logits(SHORT))
    streamed.shards[0].close()


def test_the_hash_goes_by_values_and_scales_and_leaves_the_bases_alone(tmp_path, llama):
    one, copy = (adapters.save_peft(tmp_path / name, llama[1]) for name in "ab")
    other = adapters.save_peft(tmp_path / "c", adapters.factors(llama[0], seed=1))
    hashes = [
        model_hash(opened(*lora)) for lora in ([], [one], [f"{one}:2"], [other], [one, other])
    ]
    assert len(set(hashes)) == 5
    assert model_hash(opened(f"{copy}:1")) == hashes[1]
    assert model_hash(opened(one).base) == hashes[0]


@pytest.mark.slow
def test_a_hub_id_is_downloaded_once(tmp_path, llama, monkeypatch):
    local = adapters.save_peft(tmp_path / "peft", llama[1])
    with mock_hub.serving(monkeypatch, tmp_path / "caches") as hub:
        hub.repos = {"org/tuned": tmp_path / "peft"}
        wanted = model_hash(opened(f"{local}:0.5"))
        assert model_hash(opened("org/tuned:0.5")) == wanted
        hub.requests.clear()
        assert (model_hash(opened("org/tuned:0.5")), hub.requests) == (wanted, [])


def _pair(rows=64, columns=64, rank=4):
    return torch.ones(rank, columns), torch.ones(rows, rank)


@pytest.mark.parametrize(
    ("pairs", "config", "message"),
    [
        ({}, {"use_dora": True}, "DoRA"),
        ({}, {"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({}, {"init_lora_weights": "pissa"}, "changed the base's weights.*pissa"),
        ({}, {"peft_type": "IA3"}, "IA3"),
        ({}, {"alora_invocation_tokens": [1]}, "activated LoRA"),
        ({}, {"use_something_new": True}, "use_something_new"),
        ({}, {"lora_alpha": "8"}, "lora_alpha"),
        ({}, {"alpha_pattern": {"(.*)*x": 1}}, "not a simple pattern"),
        ({}, {"more": {"model.norm.weight": torch.ones(64)}}, "model.norm.weight"),
        ({}, {"more": {"x.lora_A.weight": torch.ones(4, 64)}}, "factors of x"),
        ({"lm_head": _pair(288)}, {}, "the output matrix"),
        ({Q: _pair(128)}, {}, r"\[128, 64\].*another model"),
        ({Q: _pair(64, 32)}, {}, r"\[64, 32\].*another model"),
        ({Q.replace("0", "3"): _pair()}, {}, "layers.3.*another model"),
        ({Q: (torch.ones(4, 64), torch.full((64, 4), torch.nan))}, {}, "NaN"),
    ],
)
def test_what_cannot_be_applied_exactly_is_refused_by_name(tmp_path, pairs, config, message):
    with pytest.raises(InputError, match=f"--lora: .*{message}"):
        opened(adapters.save_peft(tmp_path, {Q: _pair()} | pairs, **config))


def test_other_files_and_experts_are_refused(tmp_path, llama):
    expert = {"model.layers.1.mlp.experts.0.up_proj": _pair(32)}
    granite = tmp_path / "g.gguf", llama[0], {"model.layers.1.self_attn.q_proj": _pair()}
    for lora, variant, message in [
        (adapters.save_gguf(*granite, "granitehybrid"), "granite4", "either of two orders"),
        (adapters.save_peft(tmp_path / "experts", expert), "deepseek-v3", "routed experts"),
        (
            adapters.save_gguf(tmp_path / "a.gguf", *llama, "qwen2"),
            "llama3",
            "architecture 'qwen2'",
        ),
        (str(saved("llama3", "gguf")), "llama3", "not a LoRA adapter"),
        (str(saved("llama3")), "llama3", "holds no adapter"),
        (str(tmp_path / "absent.gguf:0.5"), "llama3", "no file or folder at .*absent.gguf. "),
    ]:
        with pytest.raises(InputError, match=message):
            opened(lora, variant=variant)
    with pytest.raises(InputError, match="--lora: '1e9' is not a number"):
        ContextParams(model="m", lora="a:1e9")
