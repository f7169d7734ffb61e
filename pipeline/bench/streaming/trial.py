"""One timed run, with a fresh process as its head, so that its peak memory is its own."""

import json
import logging
import os
import random
import subprocess
import sys
from dataclasses import asdict
from typing import Any, NamedTuple

from pipeline.cluster.protocol import RankReport
from pipeline.comm.schema import read
from pipeline.engine.api.ring import Ring, config_of
from pipeline.errors import InputError, PipelineError
from pipeline.params import ContextParams

PROMPT_TOKENS = 8


class Trial(NamedTuple):
    output: list[Any]  # tokens, and their log probabilities
    tokens_per_s: float
    ranks: list[RankReport]


def run_trial(params: ContextParams, tokens: int) -> Trial:
    done = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=json.dumps([params.as_options(), tokens]),
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        check=False,
    )
    if done.returncode:
        raise PipelineError(f"a timed run ended with status {done.returncode}")
    answer = json.loads(done.stdout)
    if "error" in answer:
        raise (InputError if answer["bad_input"] else PipelineError)(answer["error"])
    return Trial(answer["output"], answer["rate"], read(answer["ranks"], list[RankReport]))


def _answer(options: dict[str, Any], tokens: int) -> dict[str, Any]:
    try:
        with Ring(ContextParams.of(**options), draft="none") as ring:
            prompt = random.Random(0).choices(range(config_of(ring).vocabulary), k=PROMPT_TOKENS)
            # The first token comes from the prompt; each one after it is a decode step.
            done = ring.generate(prompt, max_tokens=tokens + 1, temp=0, ignore_eos=True)
            return {
                "output": [done.tokens, done.logprobs],
                "rate": (len(done.tokens) - 1) / done.decode_s,
                "ranks": list(map(asdict, ring.ranks())),
            }
    except PipelineError as error:
        return {"error": str(error), "bad_input": isinstance(error, InputError)}


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    print(json.dumps(_answer(*json.load(sys.stdin))))
