"""Real models from the hub against transformers: SmolLM2, also quantised, and Granite's MoE.

A reply is judged by running transformers over the same tokens. So every step of the reply is
compared, even after a near tie has gone the other way.
"""

import gguf
import numpy as np
import pytest
import torch
import transformers

from pipeline import Ring
from tests.processes import free_peers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
MESSAGES = [{"role": "user", "content": "Why is the sky blue?"}]


class Reference:
    """A model in transformers, in float32."""

    def __init__(self, name):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.model.requires_grad_(False)

    def logprobs(self, reply):
        """`[tokens of the reply, vocabulary]`, each row given the tokens before it."""
        tokens = torch.tensor([reply.prompt_tokens + reply.tokens[:-1]])
        return self.model(tokens).logits[0, -len(reply.tokens) :].log_softmax(-1).numpy()

    def error(self, reply):
        """The mean difference in log-probability, over the likeliest tokens of each step."""
        steps = zip(self.logprobs(reply), reply.top_logprobs, strict=True)
        return np.mean([abs(row[token] - value) for row, top in steps for token, value in top])

    def check_is_greedy(self, reply, tolerance):
        """The reply has the prompt, tokens, text and log-probabilities of a greedy one."""
        prompt = self.tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)
        logprobs = self.logprobs(reply)
        assert reply.prompt_tokens == prompt["input_ids"]
        assert reply.tokens == logprobs.argmax(-1).tolist()
        assert reply.text == self.tokenizer.decode(reply.tokens, skip_special_tokens=True)
        assert reply.logprobs == pytest.approx(logprobs.max(-1).tolist(), abs=tolerance)


def greedy_reply(model, tokens=48, **options):
    with Ring(model, **options) as ring:
        reply = ring.generate(MESSAGES, temp=0, max_tokens=tokens, top_logprobs=10)
    assert len(reply.tokens) == tokens
    return reply


@pytest.fixture(scope="module")
def smol():
    return Reference(SMOL)


@pytest.fixture(scope="module")
def on_two_ranks():
    return greedy_reply(SMOL, local=2)


def test_greedy_text_matches_transformers(smol, on_two_ranks):
    smol.check_is_greedy(on_two_ranks, tolerance=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 4])
def test_any_ring_gives_the_same_bits(on_two_ranks, ranks):
    reply = greedy_reply(SMOL, local=ranks)
    for field in "prompt_tokens", "tokens", "text", "logprobs":
        assert getattr(reply, field) == getattr(on_two_ranks, field)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("datatype", "limit"),
    [("f16", 0.004), ("bf16", 0.015), ("f32_sparsity", 0.04), ("sparse", 0.04)],
)
def test_each_datatype_stays_near_transformers(smol, datatype, limit):
    options = {"comm_datatype": datatype, "comm_sparse_percentage": 95}
    reply = greedy_reply(SMOL, 24, local=3, layer_split="1/1/1", **options)
    assert reply.tokens[:4] == smol.logprobs(reply).argmax(-1)[:4].tolist()
    assert smol.error(reply) < limit


@pytest.mark.slow
@pytest.mark.parametrize("quant", ["q8_0", "q4_0"])
def test_a_quantised_model_matches_transformers_on_the_dequantised_weights(quant):
    """The kernels also round activations, which costs about 0.1. The torch ops do not."""
    reply = greedy_reply(SMOL, local=2, quant=quant)
    on_torch = greedy_reply(SMOL, 4, quant=quant, backend="torch", cache_type="f32")
    reference, limit = Reference(SMOL), 0.12
    for name, weight in reference.model.named_parameters():
        if weight.ndim == 2:
            kind = gguf.GGMLQuantizationType["Q8_0" if "embed" in name else quant.upper()]
            weight[:] = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    assert reference.error(reply) < limit
    assert reference.error(on_torch) < 1e-3

    # The limit would catch a fault in one matrix of 211: its first block is left out of each sum.
    reference.model.model.layers[15].self_attn.v_proj.weight[:, :32] = 0
    assert reference.error(reply) > limit


@pytest.mark.slow
def test_a_mixture_of_experts_matches_transformers_on_3_ranks():
    """It downloads 2.7 GB, and takes 8 GB of memory."""
    half, full = (greedy_reply(GRANITE, local=3, cache_type=kind) for kind in ("f16", "f32"))
    reference, limit = Reference(GRANITE), 1e-3
    assert (half.tokens, half.text) == (full.tokens, full.text)
    reference.check_is_greedy(full, tolerance=limit)
    assert reference.error(full) < limit

    # The limit would catch a fault in one layer of 24: two of its 32 experts change places.
    (router,) = reference.model.model.layers[12].block_sparse_moe.router.parameters()
    router[[0, 1]] = router[[1, 0]]
    assert reference.error(full) > limit


@pytest.mark.slow
def test_a_long_prefill_is_not_taken_for_a_lost_rank(launch):
    """The prompt grows until its one batch outlasts the timeout, however fast the machine is."""
    peers, timeout = free_peers(2), 1.5
    launch.rank(SMOL, 1, peers, "--once", env={"PIPELINE_ISA": "portable"})
    options = {"layer_split": "1/29", "chunk_size": 2048, "threads": 1, "prefix_cache": "off"}
    with Ring(SMOL, peers=peers, peer_timeout=timeout, on_failure="fail", **options) as ring:
        lengths = (32 << doublings for doublings in range(7))
        waits = (ring.generate([1000] * length, max_tokens=1).first_token_s for length in lengths)
        assert any(wait > 2 * timeout for wait in waits)
        assert ring.ranks()[1].isa == "portable"
