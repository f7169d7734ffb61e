"""Qwen3.5, dense and with experts. For text, its three-part rotation is the plain one."""

from functools import partial

from pipeline.model.config.recurrent import DeltaNetConfig
from pipeline.model.files.reader import Gguf
from pipeline.model.files.rules import Rules, stored

from . import qwen_hybrid


def _json_rules(mixer: object, feed_forward: object) -> Rules:
    return {
        **qwen_hybrid.JSON_RULES,
        "attn_qkv": stored("linear_attn.in_proj_qkv"),
        "attn_gate": stored("linear_attn.in_proj_z"),
        "ssm_beta": stored("linear_attn.in_proj_b"),
        "ssm_alpha": stored("linear_attn.in_proj_a"),
    }


def _gguf_rules(mixer: object, feed_forward: object) -> Rules:
    """Later converters join the delta net's four input matrices into two."""
    if not isinstance(mixer, DeltaNetConfig):
        return qwen_hybrid.GGUF_RULES
    wide, narrow = stored("attn_qkv_gate"), stored("ssm_beta_alpha")
    return {
        **qwen_hybrid.GGUF_RULES,
        "attn_qkv": stored("attn_qkv") | wide.part(0, mixer.channels, mixer.values),
        "attn_gate": stored("attn_gate") | wide.part(1, mixer.channels, mixer.values),
        "ssm_beta": stored("ssm_beta") | narrow.part(0, mixer.heads, mixer.heads),
        "ssm_alpha": stored("ssm_alpha") | narrow.part(1, mixer.heads, mixer.heads),
    }


READERS = (
    *(
        reader
        for name in ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")
        for reader in qwen_hybrid.safetensors(name, _json_rules)
    ),
    *(
        Gguf(name, partial(qwen_hybrid.from_gguf, tiled=True), _gguf_rules)
        for name in ("qwen35", "qwen35moe")
    ),
)
