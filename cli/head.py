"""What pipeline-run does as rank 0: answer a prompt, chat, or measure perplexity."""

import argparse
import json
import logging
import sys
from dataclasses import asdict
from typing import Any

from pipeline import Completion, ContextParams, Generation, Ring, SamplingParams
from pipeline.options import pick

from .chat import chat
from .flags import given
from .session import SessionFile
from .task import TaskParams
from .text_files import read_text, show

log = logging.getLogger("pipeline")


def run_head(flags: argparse.Namespace, params: ContextParams, sampling: SamplingParams) -> None:
    task = TaskParams.of(**given(flags, TaskParams))
    text = (task.prompt or "") if task.file is None else read_text(task.file)
    system = [] if task.system is None else [{"role": "system", "content": task.system}]
    session = None if task.session is None else SessionFile(task.session, task.chat)
    chosen = pick(sampling.as_options(), given(flags, SamplingParams))  # the rest is the model's
    ring = Ring(params)
    try:
        if task.chat:
            chat(ring, system, chosen, session)
        elif task.perplexity:
            _perplexity(ring, text, task.json)
        else:
            prompt = [*system, {"role": "user", "content": text}] if system else text
            options = chosen | {"raw": task.raw}
            if session:
                ring.tokenize(prompt, raw=task.raw)  # a bad one is refused before any rank starts
                session.restore(conversation := ring.conversation())
                done = _answer(ring, conversation.stream(prompt, **options), sampling, task.json)
                session.save(conversation, done.prompt_tokens)
            else:
                _answer(ring, ring.stream(prompt, **options), sampling, task.json)
    finally:
        ring.close()


def _answer(
    ring: Ring, generation: Generation, sampling: SamplingParams, as_json: bool
) -> Completion:
    if not as_json:
        try:
            for piece in generation:
                show(piece)
        finally:
            show("\n")
    done = generation.result()
    length = len(done.prompt_tokens) + len(done.tokens)
    if length >= ring.context and done.finish_reason != "stop":
        log.warning("the context of %d tokens is full; a larger -c would go on", ring.context)
    elif done.finish_reason == "length" and len(done.tokens) != sampling.max_tokens:
        log.warning(
            "the memory for state is full at %d tokens; raise --state-memory or --max-memory, or "
            "plan for more with -c",
            length,
        )
    timings = {
        "load_s": ring.load_s,
        "prefill_tokens_per_s": done.prefill_tokens_per_s,
        "decode_tokens_per_s": done.decode_tokens_per_s,
    }
    if as_json:
        names = ("text", "prompt_tokens", "tokens", "logprobs", "finish_reason", "expert_mode")
        drafts = ("drafted_tokens", "accepted_tokens", "cancelled_tokens")
        fields = {name: getattr(done, name) for name in (*names, "cached_tokens", *drafts)}
        _print_json(ring, fields | {"timings": timings})
    else:
        log.info("load %.1f s, prefill %.1f tokens/s, decode %.1f tokens/s", *timings.values())
    return done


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
