"""What pipeline-run does as rank 0: answer a prompt, chat, or measure perplexity."""

import argparse
import contextlib
import json
import logging
from dataclasses import asdict, replace
from typing import Any

from pipeline import ContextParams, Generation, SamplingParams
from pipeline.engine.api.engine import Engine
from pipeline.engine.api.provenance import provenance
from pipeline.engine.image_sources import image_bytes, with_images
from pipeline.engine.lifecycle.monitor import summary
from pipeline.options import pick
from pipeline.params import AUTO, NONE
from pipeline.progress import Progress

from .chat import Chat
from .flags import given
from .running import publish
from .session_file import SessionFile
from .task import TaskParams
from .text_files import read_text, show

log = logging.getLogger("pipeline")


def run_head(flags: argparse.Namespace, params: ContextParams, sampling: SamplingParams) -> None:
    task = TaskParams.of(**given(flags, TaskParams))
    text = (task.prompt or "") if task.file is None else read_text(task.file)
    system = [] if task.system is None else [{"role": "system", "content": task.system}]
    session = None if task.session is None else SessionFile(task.session, task.chat)
    chosen = pick(sampling.as_options(), given(flags, SamplingParams))  # the rest is the model's
    images = list(map(image_bytes, task.image))
    if images and params.vision == AUTO:
        params = replace(params, vision="on")
    if task.chat:
        Chat(params, task.system, chosen, session, images).run()
        return
    if task.perplexity:
        params = replace(params, draft=NONE, vision="off", mmproj=None)  # so they take no memory
    with contextlib.closing(Engine(params, shows_start=not task.json)) as engine:
        publish(lambda: summary(engine.status(), engine.checkpoint.name))
        if task.perplexity:
            _perplexity(engine, text, task)
        else:
            prompt = [*system, {"role": "user", "content": text}] if system else text
            # A bad one is refused here, before any rank starts.
            ready = engine.prompts.prepare(with_images(prompt, images, task.raw), task.raw)
            if session:
                session.restore(conversation := engine.conversation())
                _answer(engine, conversation.stream(ready, **chosen), sampling, task)
                session.save(conversation, ready)
            else:
                _answer(engine, engine.stream(ready, **chosen), sampling, task)


def _answer(
    engine: Engine, generation: Generation, sampling: SamplingParams, task: TaskParams
) -> None:
    if not task.json:
        try:
            for piece in generation:
                show(piece)
        finally:
            show("\n")
    done = generation.result()
    length = len(done.prompt_tokens) + len(done.tokens)
    if length >= engine.context and done.finish_reason != "stop":
        log.warning("the context of %d tokens is full; a larger -c would go on", engine.context)
    elif done.finish_reason == "length" and len(done.tokens) != sampling.max_tokens:
        log.warning(
            "the memory for state is full at %d tokens; raise --state-memory or --max-memory, or "
            "plan for more with -c",
            length,
        )
    timings = {
        "load_s": engine.load_s,
        "prefill_tokens_per_s": done.prefill_tokens_per_s,
        "decode_tokens_per_s": done.decode_tokens_per_s,
    }
    if task.json:
        first_token = {"first_token_s": done.first_token_s}
        names = ("text", "prompt_tokens", "tokens", "logprobs", "finish_reason", "expert_mode")
        drafts = ("drafted_tokens", "accepted_tokens", "cancelled_tokens")
        fields = {name: getattr(done, name) for name in (*names, "cached_tokens", "seed", *drafts)}
        _print_json(engine, task, fields | {"timings": timings | first_token})
    else:
        log.info("load %.1f s, prefill %.1f tokens/s, decode %.1f tokens/s", *timings.values())


def _perplexity(engine: Engine, text: str, task: TaskParams) -> None:
    def advance(done: int, windows: int) -> None:
        progress.total = windows
        progress.advance(done - progress.done)

    with Progress("scoring", unit="windows", is_outer=True) as progress:
        result = engine.perplexity(text, advance)
    if task.json:
        _print_json(engine, task, asdict(result))
    else:
        print(
            f"perplexity {result.perplexity:.4f} +/- {result.standard_error:.4f} over "
            f"{result.scored_tokens} tokens in {result.windows} windows of {result.window}"
        )


def _print_json(engine: Engine, task: TaskParams, result: dict[str, Any]) -> None:
    if task.provenance:
        result |= {"provenance": asdict(provenance(engine, result.get("seed")))}
    ranks = [asdict(rank) for rank in engine.ranks()]
    print(json.dumps(result | {"recoveries": engine.status().recoveries, "ranks": ranks}))
