"""DeepSeek V3.2 and GLM-5: V3's layers, whose tokens attend only to what an indexer chooses.

In GLM, a layer may take the choice of an earlier one.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from pipeline.model.config import ModelConfig
from pipeline.model.config.attention import IndexerConfig, LatentConfig
from pipeline.model.files.gguf_config import GgufKeys
from pipeline.model.files.reader import Safetensors
from pipeline.model.files.rules import Rule, Rules, stored, unpaired
from pipeline.model.files.settings import Settings
from pipeline.model.files.transformers_config import JsonKeys

from . import deepseek

_SHARES_FROM = 1 << 20  # the context of GLM-5.2, the first to share. Its early GGUFs do not say so


def _from_json(keys: JsonKeys, is_glm: bool) -> ModelConfig:
    keys.expect("rope_interleave", (True,), "another order of rotary pairs")
    keys.expect("indexer_rope_interleave", (is_glm,), "another order of rotary pairs")
    keys.layer_types("indexed_attention", "deepseek_sparse_attention", "full_attention")
    mixer = replace(deepseek.latent_attention(keys), paired_in_file=True)
    model = deepseek.model(keys, mixer, deepseek.sigmoid_experts(keys))
    heads, dim, top_k = map(keys.integer, ("index_n_heads", "index_head_dim", "index_topk"))
    kinds = keys.layer_types("full", "shared", key="indexer_types") or keys.get(
        "index_topk_pattern"
    )
    if kinds is None:
        period = keys.integer("index_topk_freq", 1)
        chooses = _every(period, keys.integer("index_skip_topk_offset", 2, low=0), keys.layers)
    elif isinstance(kinds, str | list) and len(kinds) == keys.layers:
        if unknown := [kind for kind in kinds if kind not in ("full", "F", "shared", "S")]:
            raise keys.unsupported(f"the type of indexer {unknown[0]!r:.40}")
        chooses = [kind in ("full", "F") for kind in kinds]
    else:
        raise keys.invalid("index_topk_pattern", "an F or an S for each layer")
    return _indexed(keys, model, IndexerConfig(heads, dim, top_k, is_glm), chooses)


def _from_gguf(keys: GgufKeys, is_glm: bool) -> ModelConfig:
    names = "head_count", "key_length", "top_k"
    heads, dim, top_k = (keys.integer(f"attention.indexer.{name}") for name in names)
    chooses: Iterable[object] = [True] * keys.layers
    if (stated := keys.get("attention.indexer.types")) is not None:
        if not isinstance(stated, list) or len(stated) < keys.layers:
            raise keys.invalid("attention.indexer.types", f"a list of {keys.layers} flags")
        chooses = stated
    elif is_glm and keys.context >= _SHARES_FROM:
        chooses = _every(4, 3, keys.layers)
    return _indexed(
        keys, deepseek.from_gguf(keys), IndexerConfig(heads, dim, top_k, is_glm), chooses
    )


def _every(period: int, offset: int, layers: int) -> list[bool]:
    return [max(layer - offset + 1, 0) % period == 0 for layer in range(layers)]


def _indexed(
    keys: Settings, model: ModelConfig, indexer: IndexerConfig, chooses: Iterable[object]
) -> ModelConfig:
    blocks, source = [], None
    for layer, (block, own) in enumerate(zip(model.blocks, chooses, strict=False)):
        assert isinstance(block.mixer, LatentConfig)
        if own:
            mixer, source = replace(block.mixer, indexer=indexer), layer
        elif source is None:
            raise keys.unsupported("a first layer with no indexer")
        else:
            mixer = replace(block.mixer, source=source)
        blocks.append(replace(block, mixer=mixer))
    return replace(model, blocks=tuple(blocks))


def _indexer_rules(mixer: LatentConfig, q: Rule, k: Rule, norm: Rule) -> Rules:
    if (indexer := mixer.indexer) and indexer.paired_in_file:
        order = np.r_[unpaired(1, mixer.rope_dim), mixer.rope_dim : indexer.dim]
        q = q.rows(np.arange(indexer.heads)[:, None] * indexer.dim + order)
        k, norm = k.rows(order), norm.rows(order)
    return {"indexer.attn_q_b": q, "indexer.attn_k": k, "indexer.k_norm": norm}


def _json_rules(mixer: LatentConfig, feed_forward: object) -> Rules:
    own = (stored(f"self_attn.indexer.{name}") for name in ("wq_b", "wk", "k_norm"))
    return {
        **deepseek.json_rules(mixer, feed_forward),
        **_indexer_rules(mixer, *own),
        "indexer.proj": stored("self_attn.indexer.weights_proj", "self_attn.indexers_proj"),
    }


def _gguf_rules(mixer: LatentConfig, feed_forward: object) -> Rules:
    own = (stored(f"indexer.{name}") for name in ("attn_q_b", "attn_k", "k_norm"))
    return {**deepseek.GGUF.layer(mixer, feed_forward), **_indexer_rules(mixer, *own)}


_V32 = deepseek.V3_DEFAULTS | {"index_topk": 2048, "index_head_dim": 128, "index_n_heads": 64}
_GLM = _V32 | {
    "max_position_embeddings": 202752,
    "index_n_heads": 32,
    "q_lora_rank": 2048,
    "n_group": 1,
    "topk_group": 1,
    "rms_norm_eps": 1e-5,
}
_UNUSED = r".*\.indexer\..*"  # in a layer that takes another's choice
_GGUF = replace(deepseek.GGUF, layer=_gguf_rules, skipped=f"{deepseek.GGUF.skipped}|{_UNUSED}")

READERS = (
    Safetensors("deepseek_v32", partial(_from_json, is_glm=False), _json_rules, defaults=_V32),
    Safetensors(
        "glm_moe_dsa", partial(_from_json, is_glm=True), _json_rules, skipped=_UNUSED, defaults=_GLM
    ),
    replace(_GGUF, name="deepseek32", config=partial(_from_gguf, is_glm=False)),
    replace(_GGUF, name="glm-dsa", config=partial(_from_gguf, is_glm=True)),
)
