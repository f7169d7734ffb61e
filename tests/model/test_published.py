"""The real models' settings, which a tiny model's do not show: their sizes, and their quirks.

Each entry names a hub repository, and has the keys that matter from its config.json, from a GGUF of
it, or from both. They were noted from other projects' copies and from llama.cpp's logs. Where
an entry has both, the sizes that they share are written once.
"""

import json
import math
from dataclasses import replace
from typing import NamedTuple

import pytest

from pipeline.errors import InputError
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.config import OUTPUT, ROPE_FREQS
from pipeline.model.families import find_reader
from pipeline.model.files.gguf_config import GgufKeys
from pipeline.model.files.reader import Gguf
from pipeline.model.files.safetensors_model import text_model
from tests import gguf_pins
from tests.in_process import built

_SIZES = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "max_position_embeddings": "context_length",
    "vocab_size": "vocab_size",
}


class Published(NamedTuple):
    sizes: tuple[int, ...]  # as in _SIZES, for both formats unless their own keys differ
    count: str  # of the text model's parameters, in billions, to as many digits as were published
    json: dict | None = None
    gguf: dict | None = None
    tied: bool = False
    tensors: int = 0  # that the GGUF has and the model needs, where a log counts them
    illegal_cuts: frozenset[int] = frozenset()


def keys(text, **more):
    """`name=value` words, whose values are JSON."""
    return {k: json.loads(v) for k, v in (word.split("=") for word in text.split())} | more


def config(kind, text, **more):
    return keys(text, model_type=kind, **more)


def gguf(architecture, text, **more):
    """Some keys are shortened. `has` lists the tensors whose presence decides something."""
    short = {"a.": "attention.", "r.": "rope.scaling.", "e.": "expert_"}
    found = {short.get(k[:2], k[:2]) + k[2:]: v for k, v in keys(text, **more).items()}
    return found | {"architecture": architecture}


def listed(values):
    return json.dumps(list(values), separators=(",", ":"))


def slides(layers, period):
    return [(layer + 1) % period > 0 for layer in range(layers)]


def gemma4(layers, period, text, kind="gemma4_text"):
    kinds = [f"{'sliding' if one else 'full'}_attention" for one in slides(layers, period)]
    whole = keys('rope_type="proportional" rope_theta=1e6 partial_rotary_factor=0.25')
    ropes = {
        "full_attention": whole,
        "sliding_attention": keys('rope_type="default" rope_theta=1e4'),
    }
    text = f"head_dim=256 global_head_dim=512 final_logit_softcapping=30.0 {text}"
    return config(kind, text, layer_types=kinds, rope_parameters=ropes)


def gemma4_gguf(layers, period, text):
    return gguf(
        "gemma4",
        f"""a.sliding_window_pattern={listed(slides(layers, period))} final_logit_softcapping=30
        a.key_length=512 a.value_length=512 rope.dimension_count=512 rope.freq_base=1e6
        a.key_length_swa=256 a.value_length_swa=256 rope.dimension_count_swa=256
        rope.freq_base_swa=1e4 {EPS6} {text}""",
    )


def yarn(factor, original, text=""):
    text = f"beta_fast=32 beta_slow=1 mscale=1 mscale_all_dim=1 {text}"
    return keys(text, type="yarn", factor=factor, original_max_position_embeddings=original)


def lfm2(layers, attending):
    return ["full_attention" if layer in attending else "conv" for layer in range(layers)]


def where(pattern, letter, value):
    return listed(value * (one == letter) for one in pattern)


EPS5, EPS6 = (f"a.layer_norm_rms_epsilon=1e-{n}" for n in (5, 6))
HEADS = "a.key_length=128 a.value_length=128"
CAPS = "attn_logit_softcapping=50.0 final_logit_softcapping=30.0"
GEMMA2 = f'{CAPS} sliding_window=4096 rope_theta=1e4 hidden_act="gelu_pytorch_tanh"'
GEMMA4 = """sliding_window=1024 attention_k_eq_v=true hidden_size_per_layer_input=0
    num_kv_shared_layers=0 use_bidirectional_attention="vision" """
GEMMA4_E = "sliding_window=512 hidden_size_per_layer_input=256 vocab_size_per_layer_input=262144"
MISTRAL = "head_dim=128 rms_norm_eps=1e-5 sliding_window=null"
QWEN_VL = "head_dim=128 rms_norm_eps=1e-6 rope_theta=5e6"
QWEN_VL_MOE = f"{QWEN_VL} num_experts=128 num_experts_per_tok=8 norm_topk_prob=true"
QWEN_VL_GGUF = f"""{HEADS} {EPS6} rope.freq_base=5e6 rope.dimension_sections=[24,20,20,0]
    n_deepstack_layers=3 e.count=128 e.used_count=8"""
ROUTING = "n_shared_experts=1 num_experts_per_tok=8 norm_topk_prob=true n_group=1 topk_group=1"
ROUTING_GGUF = "e.shared_count=1 e.used_count=8 e.weights_norm=true e.gating_func=2"
GLM4 = f"""{ROUTING} head_dim=128 attention_bias=true partial_rotary_factor=0.5 rope_theta=1e6
    rms_norm_eps=1e-5 num_nextn_predict_layers=1"""
GLM4_GGUF = f"""{ROUTING_GGUF} {HEADS} {EPS5} rope.dimension_count=64 rope.freq_base=1e6
    nextn_predict_layers=1"""
LATENT = "kv_lora_rank=512 qk_rope_head_dim=64 qk_nope_head_dim=128 v_head_dim=128"
LATENT_GGUF = "a.kv_lora_rank=512 rope.dimension_count=64"
YARN_GGUF = 'r.type="yarn" r.original_context_length=4096'
V3 = f'{ROUTING} {LATENT} scoring_func="sigmoid" topk_method="noaux_tc" moe_intermediate_size=2048'
KIMI = f"""{V3} q_lora_rank=1536 n_routed_experts=384 first_k_dense_replace=1 rope_theta=5e4
    routed_scaling_factor=2.827 num_nextn_predict_layers=0"""
DSA = f"""{V3} n_routed_experts=256 first_k_dense_replace=3 routed_scaling_factor=2.5
    index_head_dim=128 index_topk=2048 num_nextn_predict_layers=1"""
GLM5 = f"""{DSA} q_lora_rank=2048 qk_nope_head_dim=192 v_head_dim=256 index_n_heads=32
    rms_norm_eps=1e-5 rope_interleave=true indexer_rope_interleave=true"""
CHOOSING = {0, 1, *range(2, 78, 4)}  # GLM-5.2's layers with an indexer
NEMOTRON = """head_dim=128 n_groups=8 ssm_state_size=128 conv_kernel=4 layer_norm_epsilon=1e-5
    mlp_hidden_act="relu2" mamba_hidden_act="silu" rope_theta=1e4 time_step_min=0.001"""
NANO = "MEMEM*" + 4 * "EMEMEM*" + "EMEMEMEM*EMEMEMEME"
SUPER = "MEMEMEM*" + 2 * "EMEMEMEM*" + 4 * "EMEMEMEMEM*" + "EMEMEMEM*EMEMEMEME"
LFM2 = "conv_L_cache=3 conv_bias=false norm_eps=1e-5 rope_theta=1e6"
LFM2_DENSE = f"""{LFM2} block_auto_adjust_ff_dim=true block_ffn_dim_multiplier=1.0
    block_multiple_of=256"""
ATTENDING = 2, 5, 8, 10, 12, 14

MODELS = {
    "google/gemma-2-2b-it": Published(
        (26, 2304, 9216, 8, 4, 8192, 256000),
        "2.61",
        config("gemma2", f"{GEMMA2} head_dim=256 query_pre_attn_scalar=256"),
        gguf("gemma2", f"{CAPS} {EPS6} a.key_length=256 a.sliding_window=4096"),
        tied=True,
        tensors=288,
    ),
    "google/gemma-2-27b-it": Published(
        (46, 4608, 36864, 32, 16, 8192, 256000),
        "27.227128320",
        config("gemma2", f"{GEMMA2} head_dim=128 query_pre_attn_scalar=144"),
        gguf("gemma2", f"{CAPS} {EPS6} {HEADS} a.sliding_window=4096"),
        tied=True,
    ),
    "google/gemma-4-E2B-it": Published(
        (35, 1536, 6144, 8, 1, 131072, 262144),
        "4.6",
        gemma4(35, 5, f"{GEMMA4_E} num_kv_shared_layers=20 use_double_wide_mlp=true"),
        gemma4_gguf(
            35,
            5,
            f"""a.sliding_window=512 a.shared_kv_layers=20 embedding_length_per_layer_input=256
            feed_forward_length={listed(15 * [6144] + 20 * [12288])}""",
        ),
        tied=True,
        tensors=541,
        illegal_cuts=frozenset(range(14, 35)),
    ),
    "google/gemma-4-E4B-it": Published(
        (42, 2560, 10240, 8, 2, 131072, 262144),
        "7.5",
        gemma4(42, 6, f"{GEMMA4_E} num_kv_shared_layers=18"),
        tied=True,
        illegal_cuts=frozenset(range(23, 42)),
    ),
    "google/gemma-4-12B-it": Published(
        (48, 3840, 15360, 16, 8, 262144, 262144),
        "12",
        gemma4(48, 6, f"{GEMMA4} num_global_key_value_heads=1", "gemma4_unified_text"),
        tied=True,
    ),
    "google/gemma-4-26B-A4B-it": Published(
        (30, 2816, 2112, 16, 8, 262144, 262144),
        "25.23",
        gemma4(
            30,
            6,
            f"""{GEMMA4} num_global_key_value_heads=2 enable_moe_block=true num_experts=128
            top_k_experts=8 moe_intermediate_size=704""",
        ),
        gemma4_gguf(
            30,
            6,
            f"""a.sliding_window=1024 a.shared_kv_layers=0 embedding_length_per_layer_input=0
            a.head_count_kv={listed(5 * [8, 8, 8, 8, 8, 2])} e.count=128 e.used_count=8
            e.feed_forward_length=704""",
        ),
        tied=True,
        tensors=658 + 30,  # each layer's ffn_gate_up_exps makes two
    ),
    "google/gemma-4-31B-it": Published(
        (60, 5376, 21504, 32, 16, 262144, 262144),
        "30.7",
        gemma4(60, 6, f"{GEMMA4} num_global_key_value_heads=4 num_experts=null"),
        tied=True,
    ),
    "mistralai/Mistral-Small-3.1-24B-Instruct-2503": Published(
        (40, 5120, 32768, 32, 8, 131072, 131072),
        "23.57",
        config("mistral", f"{MISTRAL} rope_theta=1e9"),
    ),
    "mistralai/Ministral-3-3B-Instruct-2512": Published(
        (26, 3072, 9216, 32, 8, 262144, 131072),
        "3.4",
        config(
            "ministral3",
            MISTRAL,
            rope_parameters=yarn(16, 16384, "rope_theta=1e6 llama_4_scaling_beta=0.1"),
        ),
        tied=True,
    ),
    "mistralai/Devstral-Small-2-24B-Instruct-2512": Published(
        (40, 5120, 32768, 32, 8, 393216, 131072),
        "23.57",
        gguf=gguf(
            "mistral3",
            f"""{HEADS} {EPS5} rope.freq_base=1e8 r.type="yarn" r.factor=48 r.yarn_beta_fast=32
            r.yarn_log_multiplier=1 r.original_context_length=8192 a.temperature_scale=0.1""",
        ),
        tensors=363,
    ),
    "mistralai/Devstral-2-123B-Instruct-2512": Published(
        (88, 12288, 28672, 96, 8, 262144, 131072),
        "125.025988608",
        config(
            "ministral3",
            MISTRAL,
            rope_parameters=yarn(
                64, 4096, "rope_theta=1e6 beta_fast=4 mscale_all_dim=0 llama_4_scaling_beta=0"
            ),
        ),
    ),
    "mistralai/Mistral-Small-4-119B-2603": Published(
        (36, 4096, 12288, 32, 32, 1048576, 131072),
        "119",
        config(
            "mistral4",
            f"""{ROUTING} q_lora_rank=1024 kv_lora_rank=256 qk_nope_head_dim=64 qk_rope_head_dim=64
            v_head_dim=128 n_routed_experts=128 num_experts_per_tok=4 moe_intermediate_size=2048
            first_k_dense_replace=0 routed_scaling_factor=1.0 rms_norm_eps=1e-6""",
            rope_parameters=yarn(128, 8192, "rope_theta=1e4 llama_4_scaling_beta=0.1"),
        ),
        gguf(
            "mistral4",
            f"""{EPS6} a.head_count_kv=1 a.key_length=320 a.value_length=256 a.key_length_mla=128
            a.value_length_mla=128 a.q_lora_rank=1024 a.kv_lora_rank=256 rope.dimension_count=64
            rope.freq_base=1e4 r.type="yarn" r.factor=128 r.original_context_length=8192
            r.yarn_log_multiplier=0.1 e.count=128 e.used_count=4 e.shared_count=1 e.group_count=1
            e.feed_forward_length=2048 e.weights_norm=true leading_dense_block_count=0""",
        ),
    ),
    "Qwen/Qwen3-VL-2B-Instruct": Published(
        (28, 2048, 6144, 16, 8, 262144, 151936),
        "1.720574976",
        config("qwen3_vl_text", QWEN_VL),
        tied=True,
    ),
    "Qwen/Qwen3-VL-30B-A3B-Instruct": Published(
        (48, 2048, 6144, 32, 4, 262144, 151936),
        "30.532122624",
        config("qwen3_vl_moe_text", f"{QWEN_VL_MOE} moe_intermediate_size=768"),
        gguf("qwen3vlmoe", f"{QWEN_VL_GGUF} e.feed_forward_length=768"),
        tensors=579,
    ),
    "Qwen/Qwen3-VL-235B-A22B-Instruct": Published(
        (94, 4096, 12288, 64, 4, 262144, 151936),
        "235",
        config("qwen3_vl_moe_text", f"{QWEN_VL_MOE} moe_intermediate_size=1536"),
        gguf("qwen3vlmoe", f"{QWEN_VL_GGUF} e.feed_forward_length=1536"),
    ),
    "HuggingFaceTB/SmolLM3-3B": Published(
        (36, 2048, 11008, 16, 4, 65536, 128256),
        "3.075098624",
        config("smollm3", "rope_theta=5e6 rms_norm_eps=1e-6", no_rope_layers=9 * [1, 1, 1, 0]),
        gguf("smollm3", f"{EPS6} rope.freq_base=5e6 rope.dimension_count=128"),
        tied=True,
    ),
    "zai-org/GLM-4.5-Air": Published(
        (46, 4096, 10944, 96, 8, 131072, 151552),
        "106.852251264",
        config(
            "glm4_moe",
            f"""{GLM4} n_routed_experts=128 moe_intermediate_size=1408 first_k_dense_replace=1
            routed_scaling_factor=1.0 use_qk_norm=false""",
        ),
        gguf(
            "glm4moe",
            f"""{GLM4_GGUF} block_count=47 e.count=128 e.feed_forward_length=1408
            leading_dense_block_count=1 e.weights_scale=1""",
            has=["attn_q.bias"],
        ),
        tensors=803 - 23,  # less the draft layer's, here and below
    ),
    "zai-org/GLM-4.6": Published(
        (92, 5120, 12288, 96, 8, 202752, 151552),
        "352.797829024",
        gguf=gguf(
            "glm4moe",
            f"""{GLM4_GGUF} block_count=93 e.count=160 e.feed_forward_length=1536
            leading_dense_block_count=3 e.weights_scale=2.5""",
            has=["attn_q.bias", "attn_q_norm.weight"],
        ),
        tensors=1759 - 23,
    ),
    "zai-org/GLM-4.7-Flash": Published(
        (47, 2048, 10240, 20, 20, 202752, 154880),
        "29.943393920",
        config(
            "glm4_moe_lite",
            f"""{LATENT} q_lora_rank=768 qk_nope_head_dim=192 v_head_dim=256 n_routed_experts=64
            num_experts_per_tok=4 moe_intermediate_size=1536 routed_scaling_factor=1.8""",
        ),
    ),
    "moonshotai/Kimi-K2-Instruct": Published(
        (61, 7168, 18432, 64, 64, 131072, 163840),
        "1026.408232448",
        config("kimi_k2", f"{KIMI} rms_norm_eps=1e-6", rope_scaling=yarn(32, 4096, "beta_fast=1")),
        gguf(
            "deepseek2",
            f"""{ROUTING_GGUF} {LATENT_GGUF} {YARN_GGUF} {EPS6} a.q_lora_rank=1536 a.key_length=192
            a.value_length=128 rope.freq_base=5e4 r.factor=32 r.yarn_log_multiplier=0.1 e.count=384
            e.feed_forward_length=2048 e.weights_scale=2.827 leading_dense_block_count=1""",
        ),
        tensors=1096,
    ),
    "nvidia/Kimi-K2.6-NVFP4": Published(
        (61, 7168, 18432, 64, 64, 262144, 163840),
        "1026.408232448",
        config("deepseek_v3", f"{KIMI} rms_norm_eps=1e-5", rope_scaling=yarn(64, 4096)),
    ),
    "deepseek-ai/DeepSeek-Coder-V2-Lite-Instruct": Published(
        (27, 2048, 10944, 16, 16, 163840, 102400),
        "15.71",
        gguf=gguf(
            "deepseek2",
            f"""{LATENT_GGUF} {YARN_GGUF} {EPS6} a.key_length=192 a.value_length=128 r.factor=40
            r.yarn_log_multiplier=0.0707 e.count=64 e.used_count=6 e.shared_count=2
            e.feed_forward_length=1408 leading_dense_block_count=1""",
            has=["ffn_gate_inp.weight"],
        ),
        tensors=377 + 27,  # each layer's attn_kv_b makes two
    ),
    "MiniMaxAI/MiniMax-M2.5": Published(  # the GGUF is of M2.7
        (62, 3072, 1536, 48, 8, 196608, 200064),
        "228.69",
        config(
            "minimax_m2",
            """head_dim=128 rotary_dim=64 rope_theta=5e6 num_local_experts=256 num_experts_per_tok=8
            qk_norm_type="per_layer" scoring_func="sigmoid" use_mtp=true num_mtp_modules=3""",
        ),
        gguf(
            "minimax-m2",
            f"""{HEADS} {EPS6} rope.dimension_count=64 rope.freq_base=5e6 e.count=256 e.used_count=8
            e.gating_func=2 e.feed_forward_length=1536""",
        ),
        tensors=809,
    ),
    "tencent/Hy3": Published(  # less the YaRN that the GGUF's maker added
        (80, 4096, 13312, 64, 8, 262144, 120832),
        "295.033543488",
        config(
            "hy_v3",
            """head_dim=128 rms_norm_eps=1e-5 rope_theta=11158840 qk_norm=true route_norm=true
            num_experts=192 num_experts_per_tok=8 num_shared_experts=1 moe_intermediate_size=1536
            router_scaling_factor=2.826 first_k_dense_replace=1 num_nextn_predict_layers=1""",
        ),
        gguf(
            "hy_v3",
            f"""{HEADS} {EPS5} rope.freq_base=11158840 e.count=192 e.used_count=8 e.gating_func=2
            e.feed_forward_length=1536 e.shared_feed_forward_length=1536 e.weights_norm=true
            e.weights_scale=2.826""",
        ),
        tensors=1278,
    ),
    "nvidia/NVIDIA-Nemotron-3-Nano-4B-BF16": Published(
        (42, 3136, 12544, 40, 8, 262144, 131072),
        "3.973556832",
        config(
            "nemotron_h",
            f"{NEMOTRON} mamba_num_heads=96 mamba_head_dim=80",
            hybrid_override_pattern="M-M-M-MM-M-M*-M-M*-M-M-M*-M-M-MM*-MMM-M-M-",
        ),
    ),
    "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": Published(
        (52, 2688, 1856, 32, 2, 262144, 131072),
        "31.577940288",
        config(
            "nemotron_h",
            f"""{NEMOTRON} mamba_num_heads=64 mamba_head_dim=64 n_routed_experts=128
            num_experts_per_tok=6 moe_intermediate_size=1856 routed_scaling_factor=2.5
            moe_shared_expert_intermediate_size=3712""",
            hybrid_override_pattern=NANO,
        ),
        gguf(
            "nemotron_h_moe",
            f"""{HEADS} {EPS5} context_length=1048576 rope.dimension_count=84 ssm.conv_kernel=4
            a.head_count_kv={where(NANO, "*", 2)} feed_forward_length={where(NANO, "E", 1856)}
            ssm.state_size=128 ssm.group_count=8 ssm.inner_size=4096 ssm.time_step_rank=64
            e.count=128 e.used_count=6 e.feed_forward_length=1856 e.shared_feed_forward_length=3712
            e.weights_norm=true e.weights_scale=2.5""",
            has=["ssm_conv1d.bias"],
        ),
        tensors=401,
    ),
    "nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-FP8": Published(
        (88, 4096, 2688, 32, 2, 262144, 131072),
        "120.668707840",
        config(
            "nemotron_h",
            f"""{NEMOTRON} mamba_num_heads=128 mamba_head_dim=64 time_step_limit=[0.0,Infinity]
            n_routed_experts=512 num_experts_per_tok=22 moe_intermediate_size=2688
            moe_latent_size=1024 moe_shared_expert_intermediate_size=5376 routed_scaling_factor=5
            num_nextn_predict_layers=1""",
            hybrid_override_pattern=SUPER,
        ),
    ),
    "LiquidAI/LFM2.5-350M": Published(
        (16, 1024, 6656, 16, 8, 128000, 65536),
        "0.354483968",
        config("lfm2", f"{LFM2_DENSE} tie_embedding=true", layer_types=lfm2(16, ATTENDING)),
        tied=True,
    ),
    "LiquidAI/LFM2-1.2B": Published(  # the GGUF is of a fine-tune
        (16, 2048, 8192, 32, 8, 128000, 65536),
        "1.170340608",
        config(
            "lfm2",
            f"{LFM2_DENSE} intermediate_size=null block_ff_dim=12288",
            full_attn_idxs=list(ATTENDING),
        ),
        gguf(
            "lfm2",
            f"""{EPS5} rope.freq_base=1e6 shortconv.l_cache=3
            a.head_count_kv={where(lfm2(16, ATTENDING), "full_attention", 8)}""",
        ),
        tied=True,
        tensors=148,
    ),
    "LiquidAI/LFM2.5-8B-A1B": Published(
        (24, 2048, 7168, 32, 8, 128000, 128000),
        "8.467856832",
        config(
            "lfm2_moe",
            f"""{LFM2} rope_theta=5e6 num_experts=32 num_experts_per_tok=4 num_dense_layers=2
            moe_intermediate_size=1792""",
            layer_types=lfm2(24, (2, 6, 10, 14, 18, 21)),
        ),
        gguf(
            "lfm2moe",
            f"""{EPS5} rope.freq_base=5e6 shortconv.l_cache=3 e.count=32 e.used_count=4
            e.feed_forward_length=1792 leading_dense_block_count=2
            a.head_count_kv={where(lfm2(24, (2, 6, 10, 14, 18, 21)), "full_attention", 8)}""",
        ),
        tied=True,
    ),
    "deepseek-ai/DeepSeek-V3.2": Published(
        (61, 7168, 18432, 128, 128, 163840, 129280),
        "671.877944064",
        config(
            "deepseek_v32",
            f"{DSA} q_lora_rank=1536 index_n_heads=64 n_group=8 topk_group=4 rope_theta=1e4",
            rope_scaling=yarn(40, 4096),
        ),
    ),
    "zai-org/GLM-5.1": Published(
        (78, 6144, 12288, 64, 64, 202752, 154880),
        "744",
        config("glm_moe_dsa", GLM5, rope_parameters=keys('rope_type="default" rope_theta=1e6')),
    ),
    "zai-org/GLM-5.2": Published(  # config.json is GLM-5.3's
        (78, 6144, 12288, 64, 64, 1048576, 154880),
        "743.377019904",
        config(
            "glm_moe_dsa",
            f"{GLM5} index_topk_freq=4 index_skip_topk_offset=3 index_topk_pattern=null",
            rope_parameters=keys('rope_type="default" rope_theta=8e6'),
            indexer_types=["full" if layer in CHOOSING else "shared" for layer in range(78)],
            layer_types=78 * ["deepseek_sparse_attention"],
        ),
        gguf(
            "glm-dsa",
            f"""{ROUTING_GGUF} {LATENT_GGUF} {EPS5} block_count=79 nextn_predict_layers=1
            a.head_count_kv=1 a.key_length=576 a.value_length=512 a.key_length_mla=256
            a.value_length_mla=256 a.q_lora_rank=2048 rope.freq_base=8e6 e.count=256
            e.feed_forward_length=2048 e.weights_scale=2.5 e.group_count=1 e.group_used_count=1
            leading_dense_block_count=3 a.indexer.head_count=32 a.indexer.key_length=128
            a.indexer.top_k=2048""",
        ),
        tensors=1809 - 27 - 57 * 5,  # it also has an indexer in each layer that uses none
        illegal_cuts=frozenset(range(78)) - CHOOSING,
    ),
}


def from_json(name, **changes):
    model = MODELS[name]
    reader, found = text_model(
        dict(zip(_SIZES, model.sizes, strict=True)) | model.json | changes, name
    )
    return reader.config(found)


def from_gguf(name, **changes):
    model = MODELS[name]
    own = dict(zip(_SIZES.values(), model.sizes, strict=True)) | model.gguf | changes
    architecture, tensors = own.pop("architecture"), own.pop("has", ())
    values = {f"{architecture}.{key}": value for key, value in own.items()}
    found = GgufKeys(values, name, f"{architecture}.", tensors)
    return find_reader(Gguf, architecture, found).config(found)


def shapes(model, tied):
    """Of each tensor, once. Gemma 4's files have one projection and one norm for all layers."""
    found = {
        name: shape for name, shape in model.end_tensors().items() if not tied or name != OUTPUT
    }
    for layer in range(model.layers):
        for name, shape in model.layer_tensors(layer).items():
            if name.endswith("per_layer_model_proj.weight"):
                found["per_layer_model_proj"] = model.layers, *shape
            else:
                found["per_layer_proj_norm" if "per_layer_proj_norm" in name else name] = shape
    return found


def named(*formats):
    names = [name for name, model in MODELS.items() if all(getattr(model, f) for f in formats)]
    return pytest.mark.parametrize("name", names)


@named()
def test_parameters_and_illegal_cuts(name):
    published = MODELS[name]
    model = from_json(name) if published.json else from_gguf(name)
    count = sum(map(math.prod, shapes(model, published.tied).values()))
    assert f"{count / 1e9:.{len(published.count.partition('.')[2])}f}" == published.count
    assert model.illegal_cuts == published.illegal_cuts


@named("tensors")
def test_a_gguf_has_the_tensors_that_are_needed(name):
    published = MODELS[name]
    divisors = published.gguf["architecture"] == "gemma4"
    assert len(shapes(from_gguf(name), published.tied)) + divisors == published.tensors


def as_in_gguf(block):
    """Gemma 4's GGUF stops pairs from turning through its divisors."""
    rope = replace(block.mixer.rope, still_pairs=0, takes_divisors=block.mixer.rope.still_pairs > 0)
    return replace(block, mixer=replace(block.mixer, rope=rope))


@named("json", "gguf")
def test_both_formats_give_one_model(name):
    got, wanted = from_gguf(name), from_json(name)
    if got.architecture == "gemma4":
        wanted = replace(wanted, blocks=tuple(map(as_in_gguf, wanted.blocks)))
    context = MODELS[name].gguf.get("context_length", wanted.context)
    assert got == replace(wanted, architecture=got.architecture, context=context)


def test_the_first_ggufs_of_gemma_2_are_capped_too():
    name, absent = "google/gemma-2-27b-it", dict.fromkeys([*keys(CAPS), "attention.sliding_window"])
    assert from_gguf(name, **absent) == from_gguf(name)


def test_gemma_2s_scale_goes_by_its_width_and_not_its_depth():
    for name, layers in ("google/gemma-2-27b-it", 40), ("google/gemma-2-2b-it", 46):
        assert from_gguf(name, block_count=layers).blocks[0] == from_json(name).blocks[0]


def test_a_mistral_whose_gguf_says_llama_keeps_its_yarn():
    name, plain = "mistralai/Devstral-Small-2-24B-Instruct-2512", {"attention.temperature_scale": 0}
    for architecture in "llama", "mistral3":
        rope = from_gguf(name, architecture=architecture, **plain).blocks[0].mixer.rope
        assert (rope.factor, rope.attention_factor) == (48, 1)


@pytest.mark.parametrize(
    ("read", "name", "change", "message"),
    [
        (from_json, "26B", 'rope_scaling={"type":"linear","factor":2}', "a scaled rope"),
        (from_gguf, "26B", "rope.scaling.factor=2", "a scaled rope"),
        (from_json, "Ministral", "rope_parameters=null", "rope_parameters is missing"),
        (from_json, "Small-4", "rope_parameters=null", "rope_parameters is"),
        (from_json, "Super", "mamba_dt_limit=[0,0.1]", "a limit on Mamba's time step"),
        (from_json, "GLM-5.1", f'index_topk_pattern="F{77 * "x"}"', "the type of indexer 'x'"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else None,
)
def test_what_would_give_wrong_text_is_refused(read, name, change, message):
    (name,) = (one for one in MODELS if name in one)
    with pytest.raises(InputError, match=message):
        read(name, **keys(change))


@pytest.mark.slow
@pytest.mark.parametrize("split", [0, 20])
def test_gemma_4_is_refused_without_its_ropes_divisors(split, tmp_path):
    def change(metadata, tensors):
        del tensors[ROPE_FREQS]

    path = gguf_pins.save("gemma4", built("gemma4"), tmp_path / "m.gguf", "F32", split, change)
    with pytest.raises(InputError, match=f"lacks {ROPE_FREQS}"):
        open_checkpoint(str(path))
