"""Nemotron 3, whose layers have one part each: Mamba-2, attention with no rope, an MLP or experts.

Its MLPs have no gate.
"""

from collections.abc import Callable

from pipeline.model.config import EMBEDDING, OUTPUT_NORM, Absent, BlockConfig, ModelConfig
from pipeline.model.config.feed_forward import ExpertsConfig, MlpConfig
from pipeline.model.config.recurrent import MambaConfig
from pipeline.model.files.gguf_config import GgufKeys
from pipeline.model.files.reader import Gguf, Safetensors
from pipeline.model.files.rules import Rules, each_expert, stored
from pipeline.model.files.settings import MAX_LAYERS, scan_sizes, scan_sizes_from_gguf
from pipeline.model.files.transformers_config import JsonKeys

from . import granite_hybrid

_LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*"}
_LETTERS |= {"moe": "E", "mlp": "-"}
_NO_LIMIT = *granite_hybrid.NO_LIMIT, [0, 1e308]  # the last is for strict JSON


def _from_json(keys: JsonKeys) -> ModelConfig:
    for key in "time_step_limit", "mamba_dt_limit":
        keys.expect(key, _NO_LIMIT, "a limit on Mamba's time step")
    keys.expect("mlp_hidden_act", ("relu2",), "an activation other than squared ReLU")
    keys.expect("mamba_hidden_act", ("silu",), "an activation other than SiLU")
    keys.expect("block_configs", ([],), "experts that differ by layer")
    blocks: dict[str, Callable[[], BlockConfig]] = {
        "M": lambda: BlockConfig(_mamba(keys), Absent()),
        "*": lambda: BlockConfig(
            keys.attention(rope=None, qkv_bias=False, output_bias=False), Absent()
        ),
        "-": lambda: BlockConfig(Absent(), keys.mlp(activation="relu2")),
        "E": lambda: BlockConfig(Absent(), _json_experts(keys)),
    }
    pattern = keys.get("layers_block_type") or keys.get("hybrid_override_pattern")
    if not isinstance(pattern, str | list) or not 0 < len(pattern) <= MAX_LAYERS:
        raise keys.invalid("hybrid_override_pattern", "a letter for each layer")
    letters = [_LETTERS.get(str(kind), str(kind)) for kind in pattern]
    if unknown := set(letters) - set(blocks):
        raise keys.unsupported(f"the layer type {min(unknown)!r:.40}")
    eps = keys.number("layer_norm_epsilon", 1e-5)
    return keys.model((blocks[letter]() for letter in letters), norm_eps=eps)


def _mamba(keys: JsonKeys) -> MambaConfig:
    values = keys.integer("mamba_num_heads") * keys.integer("mamba_head_dim")
    names = "mamba_num_heads", "n_groups", "ssm_state_size", "conv_kernel"
    conv_bias, bias = bool(keys.get("use_conv_bias", True)), bool(keys.get("use_bias"))
    return MambaConfig(*scan_sizes(keys, *names, values=values), conv_bias=conv_bias, bias=bias)


def _json_experts(keys: JsonKeys) -> ExpertsConfig:
    return ExpertsConfig(
        keys.integer("n_routed_experts"),
        keys.integer("num_experts_per_tok"),
        keys.integer("moe_intermediate_size"),
        scoring="sigmoid",
        normalise=bool(keys.get("norm_topk_prob", True)),
        scale=keys.number("routed_scaling_factor", 1),
        groups=keys.integer("n_group", 1),
        groups_used=keys.integer("topk_group", 1),
        choice_bias=True,
        activation="relu2",
        shared_width=keys.integer("moe_shared_expert_intermediate_size"),
        latent=keys.integer("moe_latent_size", 0, low=0),
    )


def _from_gguf(keys: GgufKeys) -> ModelConfig:
    def block(kv_heads: int, width: int) -> BlockConfig:
        if width:
            dense = MlpConfig(width, activation="relu2")
            return BlockConfig(Absent(), _gguf_experts(keys) if keys.get("expert_count") else dense)
        if kv_heads:
            return BlockConfig(keys.attention(kv_heads=kv_heads, rope=None), Absent())
        conv_bias, bias = (f"ssm_{name}.bias" in keys.tensors for name in ("conv1d", "in"))
        mamba = MambaConfig(*scan_sizes_from_gguf(keys), conv_bias=conv_bias, bias=bias)
        return BlockConfig(mamba, Absent())

    counts = map(keys.counts_by_layer, ("attention.head_count_kv", "feed_forward_length"))
    rms = "_rms" if keys.get("attention.layer_norm_rms_epsilon") else ""
    eps = keys.decimal(f"attention.layer_norm{rms}_epsilon")
    return keys.model(map(block, *counts), norm_eps=eps)


def _gguf_experts(keys: GgufKeys) -> ExpertsConfig:
    return ExpertsConfig(
        keys.integer("expert_count"),
        keys.integer("expert_used_count"),
        keys.integer("expert_feed_forward_length"),
        scoring="sigmoid",
        normalise=bool(keys.get("expert_weights_norm")),
        scale=keys.decimal("expert_weights_scale", 1),
        groups=keys.integer("expert_group_count", 1),
        groups_used=keys.integer("expert_group_used_count", 1),
        choice_bias=True,
        activation="relu2",
        shared_width=keys.integer("expert_shared_feed_forward_length"),
        latent=keys.integer("moe_latent_size", 0, low=0),
    )


def _json_rules(mixer: object, part: object) -> Rules:
    rules = {
        **granite_hybrid.mamba_rules("mixer", mixer),
        **dict.fromkeys(("attn_norm", "ffn_norm"), stored("norm")),
        **{f"attn_{name}": stored(f"mixer.{name}_proj") for name in "qkv"},
        "attn_output": stored("mixer.o_proj"),
        "ffn_gate_inp": stored("mixer.gate"),
        "exp_probs_b.bias": stored("mixer.gate.e_score_correction_bias"),
        "ffn_latent_down": stored("mixer.fc1_latent_proj"),
        "ffn_latent_up": stored("mixer.fc2_latent_proj"),
    }
    for name, stacked in ("up", "fc1"), ("down", "fc2"):
        rules[f"ffn_{name}"] = stored(f"mixer.{name}_proj")
        rules[f"ffn_{name}_shexp"] = stored(f"mixer.shared_experts.{name}_proj")
        if isinstance(part, ExpertsConfig):
            rules[f"ffn_{name}_exps.weight"] = each_expert(
                f"mixer.experts.{{}}.{name}_proj.weight", part.count
            ) | stored(f"mixer.experts.{name}_proj", f"mixer.switch_mlp.{stacked}.weight")
    return rules


def _gguf_rules(mixer: object, part: object) -> Rules:
    return {**granite_hybrid.gguf_rules(mixer, part), "ffn_norm": stored("attn_norm")}


_ENDS = {
    EMBEDDING: stored("model.embeddings.weight"),
    OUTPUT_NORM: stored("model.norm_f.weight"),
}
_DEFAULTS = {"head_dim": 128, "num_key_value_heads": 8, "n_groups": 8, "conv_kernel": 4}

READERS = (
    Safetensors("nemotron_h", _from_json, _json_rules, _ENDS, defaults=_DEFAULTS),
    Gguf("nemotron_h", _from_gguf, _gguf_rules),
    Gguf("nemotron_h_moe", _from_gguf, _gguf_rules),
)
