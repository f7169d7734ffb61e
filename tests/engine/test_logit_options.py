"""Logit bias, alternatives, schemas and steps, on a real ring."""

import asyncio
import json
from dataclasses import replace

import numpy as np
import pytest

from pipeline import InputError, PipelineError, SamplingParams
from pipeline.engine.output.sampling import Sampler, likeliest, logprob

SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": ["né 🦙", "x y"]}, "b": {"type": "boolean"}},
    "required": ["a", "b"],
    "additionalProperties": False,
}


def test_alternatives_are_the_models_own_best():
    odds = np.array([0.1, 0.4, 0.1, 0.3, 0.1])
    logits = np.log(odds).astype(np.float32) + 3
    for count, tokens in ((3, [1, 3, 0]), (20, [1, 3, 0, 2, 4])):
        top = likeliest(logits, count, 4, logprob(logits, 4))
        assert [token for token, _ in top] == tokens
        assert [value for _, value in top] == pytest.approx(np.log(odds[tokens]), abs=1e-6)


@pytest.mark.parametrize(
    ("penalty", "expected"), [("presence_penalty", "0100000"), ("frequency_penalty", "0101012")]
)
def test_openais_penalties_count_all_the_reply_and_none_of_the_prompt(penalty, expected):
    params = SamplingParams(temp=0, repeat_last_n=1, **{penalty: 1})
    history, sampler = [0] * 9, Sampler(params, (), reply_from=9)
    for _ in expected:
        history.append(sampler.pick(np.array([2.5, 2.25, 0], np.float32), history))
    assert "".join(map(str, history[9:])) == expected


def test_a_bias_moves_the_pick_but_not_the_logprobs(alone):
    plain = alone.generate("Hi", temp=0, max_tokens=1, top_logprobs=2)
    (best, first), (second, its) = plain.top_logprobs[0]
    assert (plain.tokens, plain.logprobs) == ([best], [first])
    banned = alone.generate("Hi", temp=0, max_tokens=1, logit_bias={str(best): -100})
    assert (banned.tokens, banned.logprobs) == ([second], [pytest.approx(its, abs=1e-5)])
    assert alone.generate("Hi", max_tokens=3, logit_bias={70: 100}).tokens == [70] * 3


@pytest.mark.parametrize(
    "options",
    [
        {"logit_bias": [1]},
        {"logit_bias": {10**6: 1}},
        {"logit_bias": {"x": 1}},
        {"logit_bias": {1: 101}},
        {"logit_bias": {1: 10**400}},
        {"top_logprobs": 21},
        {"json_schema": "{}"},
        {"json_schema": {"type": "array", "uniqueItems": True}},
    ],
)
def test_bad_options_are_refused_at_once(alone, options):
    with pytest.raises(InputError, match=r"logit_bias|top_logprobs|schema"):
        alone.stream("Hi", **options)


async def test_steps_add_up_to_the_completion(alone):
    options = {"seed": 1, "max_tokens": 30, "ignore_eos": True, "top_logprobs": 3}
    generation = alone.stream("Hi", **options)
    steps = [step async for some in generation.steps() for step in some]
    done = await generation.aresult()
    assert "".join(step.text for step in steps) == done.text
    assert [(step.token, step.logprob, step.alternatives) for step in steps] == list(
        zip(done.tokens, done.logprobs, done.top_logprobs, strict=True)
    )


async def test_a_schema_holds_in_a_batch_and_repeats_with_its_seed(alone):
    asks = [alone.agenerate("Hi", seed=n // 2, json_schema=SCHEMA) for n in range(6)]
    texts = [done.text for done in await asyncio.gather(*asks)]
    assert texts[::2] == texts[1::2]
    for value in map(json.loads, texts):
        assert list(value) == ["a", "b"]
        assert value["a"] in ("né 🦙", "x y")
        assert type(value["b"]) is bool


class Faulty:
    def cursor(self):
        return self

    def pick(self, sample):
        raise ZeroDivisionError("no mask")


def test_a_failure_to_pick_ends_that_request_alone(alone):
    options = {"seed": 3, "max_tokens": 40, "ignore_eos": True}
    expected = alone.generate("Hi", **options).tokens
    other = alone.stream("Hi", **options)
    with pytest.raises(InputError, match="schema"):
        alone.generate("Hi", json_schema={"$ref": "#"})  # no value is one
    prompt = alone._engine.prompts.prepare("Hi", raw=False)
    with pytest.raises(PipelineError, match="no mask"):
        list(alone.stream(replace(prompt, grammar=Faulty())))
    assert other.result().tokens == expected == alone.generate("Hi", **options).tokens
