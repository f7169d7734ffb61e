"""What pipeline-run does as rank 0: answer a prompt, chat, or measure perplexity."""

import argparse
import json
import logging
import sys
from dataclasses import asdict
from typing import Any

from pipeline import ContextParams, Ring, SamplingParams
from pipeline.engine.prompts import Prompt

from .chat import chat
from .text_files import read_text, show

log = logging.getLogger("pipeline")


def run_head(flags: argparse.Namespace, params: ContextParams, sampling: SamplingParams) -> None:
    text = flags.prompt if flags.file is None else read_text(flags.file)
    system = [] if flags.system is None else [{"role": "system", "content": flags.system}]
    ring = Ring(params)
    try:
        if flags.chat:
            chat(ring, system, sampling.as_options())
        elif flags.perplexity:
            _perplexity(ring, text, flags.json)
        else:
            prompt = [*system, {"role": "user", "content": text}] if system else text
            _answer(ring, prompt, sampling.as_options() | {"raw": flags.raw}, flags.json)
    finally:
        ring.close()


def _answer(ring: Ring, prompt: Prompt, options: dict[str, Any], as_json: bool) -> None:
    generation = ring.stream(prompt, **options)
    if not as_json:
        try:
            for piece in generation:
                show(piece)
        finally:
            show("\n")
    done = generation.result()
    if len(done.prompt_tokens) + len(done.tokens) >= ring.context and done.finish_reason != "stop":
        log.warning("the context of %d tokens is full; a larger -c would go on", ring.context)
    timings = {
        "load_s": ring.load_s,
        "prefill_tokens_per_s": done.prefill_tokens_per_s,
        "decode_tokens_per_s": done.decode_tokens_per_s,
    }
    if as_json:
        names = ("text", "prompt_tokens", "tokens", "logprobs", "finish_reason", "expert_mode")
        drafts = ("drafted_tokens", "accepted_tokens", "cancelled_tokens")
        fields = {name: getattr(done, name) for name in (*names, *drafts)}
        _print_json(ring, fields | {"timings": timings})
    else:
        log.info("load %.1f s, prefill %.1f tokens/s, decode %.1f tokens/s", *timings.values())


def _perplexity(ring: Ring, text: str, as_json: bool) -> None:
    def progress(done: int, windows: int) -> None:
        if sys.stderr.isatty():
            print(
                f"window {done} of {windows}", end="\r" if done < windows else "\n", file=sys.stderr
            )
        elif done % max(windows // 10, 1) == 0:
            log.info("window %d of %d", done, windows)

    result = ring.perplexity(text, progress=progress)
    if as_json:
        _print_json(ring, asdict(result))
    else:
        print(
            f"perplexity {result.perplexity:.4f} +/- {result.standard_error:.4f} over "
            f"{result.scored_tokens} tokens in {result.windows} windows of {result.window}"
        )


def _print_json(ring: Ring, result: dict[str, Any]) -> None:
    ranks = [asdict(rank) for rank in ring.ranks()]
    print(json.dumps(result | {"recoveries": ring.recoveries, "ranks": ranks}))
