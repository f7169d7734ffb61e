"""What a family says about one file format: how to read its config, and where its tensors are."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

from pipeline.model.config import EMBEDDING, OUTPUT, OUTPUT_NORM, ROPE_FREQS, ModelConfig, Shape

from .gguf_config import GgufKeys
from .rules import Rule, Rules, each_expert, fused_qkv, stored
from .settings import Settings
from .transformers_config import JsonKeys

Keys = TypeVar("Keys", bound=Settings)


@dataclass(frozen=True)
class Reader(Generic[Keys]):
    """A family's description of one file format: its config, and its tensors' names."""

    name: str  # config.json's `model_type`, or GGUF's `general.architecture`
    config: Callable[[Keys], ModelConfig]
    # (mixer's config, feed-forward part's config) -> the rules that differ from `usual_rules`
    layer: Callable[[Any, Any], Rules] = lambda mixer, feed_forward: {}
    ends: Rules = field(default_factory=dict)  # likewise, by whole names
    skipped: str = ""  # a regular expression for whole stored names that are left out on purpose
    when: Callable[[Settings], object] | None = None  # goes before another reader of its name
    rope_tensors: tuple[str, ...] = ()  # optional, and needed by every rank
    ending: Callable[[Any], Rules] = lambda ending: {}  # as `layer`, for a block that has one

    layer_prefix: ClassVar[str]
    usual_ends: ClassVar[Rules]

    def usual_rules(self, shapes: Mapping[str, Shape]) -> Rules:
        """Where most families keep a layer's tensors. One with no rule keeps its own name."""
        raise NotImplementedError


@dataclass(frozen=True)
class Gguf(Reader[GgufKeys]):
    """A Reader for GGUF files, with llama.cpp's usual tensor names."""

    rope_tensors: tuple[str, ...] = (ROPE_FREQS,)
    needs_rope_tensors: bool = False  # then a file without them is refused

    layer_prefix = "blk.{}."
    usual_ends: ClassVar[Rules] = {}

    def usual_rules(self, shapes: Mapping[str, Shape]) -> Rules:
        rules: dict[str, Rule] = {}
        if "attn_k.weight" in shapes:
            rules |= gguf_qkv(shapes["attn_q.weight"][0], shapes["attn_k.weight"][0])
        if "ffn_up_exps.weight" in shapes:
            count, width, _ = shapes["ffn_up_exps.weight"]
            for name in "ffn_gate", "ffn_up", "ffn_down":  # early files have a tensor an expert
                rules[f"{name}_exps"] = stored(f"{name}_exps") | each_expert(name + ".{}", count)
            rules["ffn_gate_exps"] |= stored("ffn_gate_up_exps").part(0, width, width)
            rules["ffn_up_exps"] |= stored("ffn_gate_up_exps").part(1, width, width)
        return rules


def gguf_qkv(q: int, kv: int) -> Rules:
    """q, k and v of so many rows, which the converter may be asked to fuse."""
    return {name: stored(name) | rule for name, rule in fused_qkv("attn_qkv", q, kv).items()}


_TRANSFORMERS_LAYER = {
    "attn_norm": stored("input_layernorm"),
    "attn_q": stored("self_attn.q_proj"),
    "attn_k": stored("self_attn.k_proj"),
    "attn_v": stored("self_attn.v_proj"),
    "attn_output": stored("self_attn.o_proj"),
    "attn_q_norm": stored("self_attn.q_norm"),
    "attn_k_norm": stored("self_attn.k_norm"),
    "ffn_norm": stored("post_attention_layernorm"),
    "ffn_gate": stored("mlp.gate_proj"),
    "ffn_up": stored("mlp.up_proj"),
    "ffn_down": stored("mlp.down_proj"),
    "ffn_gate_inp": stored("mlp.gate"),
    "ffn_gate_inp_shexp": stored("mlp.shared_expert_gate"),
    **{
        f"ffn_{name}_shexp": stored(*(f"mlp.shared_expert{s}.{name}_proj" for s in ("", "s")))
        for name in ("gate", "up", "down")
    },
}


@dataclass(frozen=True)
class Safetensors(Reader[JsonKeys]):
    """A Reader for config.json and safetensors, with transformers' usual tensor names."""

    defaults: Mapping[str, Any] = field(default_factory=dict)  # for keys config.json leaves out
    schemes: tuple[str, ...] = ()  # the `quant_method`s that its rules read by themselves

    layer_prefix = "model.layers.{}."
    usual_ends: ClassVar[Rules] = {
        EMBEDDING: stored("model.embed_tokens.weight"),
        OUTPUT_NORM: stored("model.norm.weight"),
        OUTPUT: stored("lm_head.weight"),
    }

    def usual_rules(self, shapes: Mapping[str, Shape]) -> Rules:
        if "ffn_up_exps.weight" not in shapes:
            return _TRANSFORMERS_LAYER
        count, width, _ = shapes["ffn_up_exps.weight"]
        return {**_TRANSFORMERS_LAYER, **expert_rules("mlp.experts", count, width)}


def expert_rules(
    module: str,
    count: int,
    width: int,
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    fused: tuple[Rule, Rule] | None = None,
) -> Rules:
    """Experts as transformers saves them: one by one under `names`, or fused in two tensors."""
    gate, up, down = (each_expert(f"{module}.{{}}.{name}.weight", count) for name in names)
    gate_up, fused_down = fused or (stored(f"{module}.gate_up_proj"), stored(f"{module}.down_proj"))
    rules = {
        "ffn_gate_exps.weight": gate | gate_up.part(0, width, width),
        "ffn_up_exps.weight": up | gate_up.part(1, width, width),
        "ffn_down_exps.weight": down | fused_down,
    }
    return or_as_in_mlx(rules, f"{module.rpartition('.')[0]}.switch_mlp", f"{module}.switch_glu")


def or_as_in_mlx(rules: Rules, *modules: str) -> Rules:
    """MLX keeps the experts as three stacks, in one of these modules."""
    stacks = {
        f"ffn_{name}_exps.{kind}": stored(*(f"{at}.{name}_proj.{kind}" for at in modules))
        for name in ("gate", "up", "down")
        for kind in ("weight", "bias")
    }
    return {name: rule | stacks[name] if name in stacks else rule for name, rule in rules.items()}
