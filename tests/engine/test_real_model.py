"""SmolLM2-135M from the hub, and Granite MoE on request, against transformers."""

import os

import pytest
import torch
import transformers

from pipeline import Ring
from tests.processes import free_peers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
MESSAGES = [{"role": "user", "content": "Why is the sky blue?"}]


@pytest.fixture(scope="module")
def reference():
    return greedy_reference(MODEL)


def greedy_reference(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    inputs = tokenizer.apply_chat_template(
        MESSAGES, add_generation_prompt=True, return_tensors="pt"
    )
    output = model.generate(
        **inputs,
        max_new_tokens=48,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    prompt, tokens = output.sequences[0].tensor_split([inputs["input_ids"].shape[1]])
    logprobs = torch.cat(output.logits).log_softmax(-1)[range(len(tokens)), tokens]
    text = tokenizer.decode(tokens, skip_special_tokens=True)
    return prompt.tolist(), tokens.tolist(), text, logprobs.tolist()


def test_greedy_text_matches_transformers_on_1_2_and_4_ranks(reference):
    runs = []
    for ranks in (1, 2, 4):
        with Ring(MODEL, local=ranks) as ring:
            runs.append(ring.generate(MESSAGES, temp=0, max_tokens=48))
        assert (runs[-1].prompt_tokens, runs[-1].tokens, runs[-1].text) == reference[:3]
    assert runs[0].logprobs == runs[1].logprobs == runs[2].logprobs
    assert runs[0].logprobs == pytest.approx(reference[3], abs=0.02)


@pytest.mark.parametrize("datatype", ["f16", "bf16", "f32_sparsity", "sparse"])
def test_each_datatype_still_answers(reference, datatype):
    with Ring(MODEL, local=3, comm_datatype=datatype, comm_sparse_percentage=95) as ring:
        done = ring.generate(MESSAGES, temp=0, max_tokens=4)
    assert done.tokens == reference[1][:4]


def test_a_long_prefill_is_not_taken_for_a_lost_rank(launch, reference):
    peers, slow = free_peers(2), {"PIPELINE_ISA": "portable"}
    launch.rank(MODEL, 1, peers, "--once", env=slow)
    flags = ("--layer-split", "1/29", "--chunk-size", 2048, "--peer-timeout", 1, "-n", 1, "--json")
    result = launch.rank(MODEL, 0, peers, "-p", "blue sky " * 200, *flags).json()
    assert (len(result["tokens"]), result["ranks"][1]["isa"]) == (1, "portable")


@pytest.mark.skipif(
    "PIPELINE_TEST_GRANITE" not in os.environ,
    reason="set PIPELINE_TEST_GRANITE=1 to download 2.6 GB, and use 8 GB of memory",
)
def test_granite_moe_matches_transformers_on_3_ranks():
    expected = greedy_reference(GRANITE)
    for cache_type in ("f16", "f32"):
        with Ring(GRANITE, local=3, cache_type=cache_type) as ring:
            done = ring.generate(MESSAGES, temp=0, max_tokens=48)
        assert (done.prompt_tokens, done.tokens, done.text) == expected[:3]
    assert done.logprobs == pytest.approx(expected[3], abs=1e-3)
