"""The sizes that are worked out from headers, against those of a model that is loaded."""

import pytest

from pipeline.cluster.plan.costs import model_costs
from pipeline.model.checkpoint import Checkpoint, open_checkpoint
from pipeline.placement import Share
from tests.in_process import TOKENS, Model, saved


@pytest.mark.parametrize(
    ("variant", "form", "quant"),
    [
        ("llama3", "gguf", None),
        ("llama3", "sharded", "q4_0"),
        ("gemma3", "safetensors", "q8_0"),
        ("deepseek-v3", "safetensors", None),
        ("qwen3.5-moe", "gguf", None),
        ("granite4", "safetensors", None),
    ],
)
@pytest.mark.parametrize("cache_type", ["f16", "q8_0"])
def test_weights_and_cache(variant, form, quant, cache_type):
    path = saved(variant, form)
    costs = model_costs(open_checkpoint(str(path)), quant, cache_type)
    model = Model(path, quant=quant, cache_type=cache_type)
    model.logits(chunk=50)
    (shard,) = model.shards
    assert shard.weight_bytes <= costs.size <= shard.weight_bytes * 1.1  # with its vectors
    cache = sum(layer.cache(len(TOKENS)) for layer in costs.layers)
    if any(layer.state for layer in costs.layers):  # which is planned with all its snapshots
        assert shard.cache_bytes <= cache <= 3 * shard.cache_bytes
    else:
        assert cache == shard.cache_bytes


def test_no_shard_is_fetched(monkeypatch):
    checkpoint = open_checkpoint(str(saved("llama3", "sharded")))
    expected = model_costs(checkpoint, None, "f16")
    monkeypatch.delattr(Checkpoint, "_find")
    got = model_costs(open_checkpoint(str(saved("llama3", "sharded"))), None, "f16")
    assert got._replace(sliced=expected.sliced) == expected
    assert got.of(Share(1, (1, 2))) == expected.of(Share(1, (1, 2)))
