"""Qwen3-Next, whose delta net's input matrices hold all their parts for one key head together."""

from functools import partial

import numpy as np

from pipeline.model.config.recurrent import DeltaNetConfig
from pipeline.model.files.reader import Gguf
from pipeline.model.files.rules import Rule, Rules, stored

from . import qwen_hybrid


def _ungrouped(mixer: DeltaNetConfig, qkvz: Rule, ba: Rule) -> dict[str, Rule]:
    def by_key_head(*sizes: int) -> list[np.ndarray]:
        rows = np.arange(sum(sizes)).reshape(mixer.key_heads, -1)
        return np.split(rows, np.cumsum(sizes[:-1]) // mixer.key_heads, axis=1)

    *qkv, gate = by_key_head(mixer.keys, mixer.keys, mixer.values, mixer.values)
    beta, alpha = by_key_head(mixer.heads, mixer.heads)
    rows = mixer.channels + mixer.values
    return {
        "attn_qkv": qkvz.rows(np.concatenate(qkv, axis=None), rows),
        "attn_gate": qkvz.rows(gate, rows),
        "ssm_beta": ba.rows(beta, 2 * mixer.heads),
        "ssm_alpha": ba.rows(alpha, 2 * mixer.heads),
    }


def _json_rules(mixer: object, feed_forward: object) -> Rules:
    if not isinstance(mixer, DeltaNetConfig):
        return qwen_hybrid.JSON_RULES
    qkvz, ba = stored("linear_attn.in_proj_qkvz"), stored("linear_attn.in_proj_ba")
    return {**qwen_hybrid.JSON_RULES, **_ungrouped(mixer, qkvz, ba)}


def _gguf_rules(mixer: object, feed_forward: object) -> Rules:
    """Early converters kept the first matrix as it was, and later ones take it apart."""
    if not isinstance(mixer, DeltaNetConfig):
        return qwen_hybrid.GGUF_RULES
    rules = _ungrouped(mixer, stored("ssm_in"), stored("ssm_ba"))
    apart = {name: stored(name) | rules[name] for name in ("attn_qkv", "attn_gate")}
    return {**qwen_hybrid.GGUF_RULES, **rules, **apart}


READERS = (
    *qwen_hybrid.safetensors("qwen3_next", layer=_json_rules),
    Gguf("qwen3next", partial(qwen_hybrid.from_gguf, tiled=False), _gguf_rules),
)
