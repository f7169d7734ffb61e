"""The server's speed against the Python API's, and a chat's second turn against its first."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any

from pipeline.bench.output import Progress
from pipeline.bench.params import ServeParams
from pipeline.bench.ratios import Ratio, compare, in_turn
from pipeline.engine.api.ring import Ring
from pipeline.errors import PipelineError

from .client import Answer, Client
from .texts import Messages, question, story

_TURN_TOKENS = 32


@dataclass(frozen=True)
class Overhead:
    """The speed through HTTP against that through Python, for one number of streams."""

    streams: int
    http: list[float]  # tokens a second in all, from the requests to their ends
    python: list[float]
    ratio: Ratio


@dataclass(frozen=True)
class Turns:
    """The time to the first text in each chat's first turn, and in its second."""

    prompt_tokens: list[int]  # of each chat's first turn
    first_s: list[float]  # until the first text
    second_s: list[float]
    computed_tokens: list[int]  # of each second turn's prompt
    ratio: Ratio


def measure_overhead(
    client: Client, ring: Ring, streams: int, params: ServeParams, progress: Progress
) -> Overhead:
    """Streamed chats against `Generation.result()`, which is the API at its fastest."""
    random, count = Random(params.seed), params.decode_tokens
    prompts = [question(random, 1) for _ in range(streams)]
    body = {"stream": True, "temperature": 0, "max_tokens": count, "ignore_eos": True}

    def over_http() -> list[int]:
        answers = threads.map(client.chat, [body | {"messages": one} for one in prompts])
        return [answer.usage["completion_tokens"] for answer in answers]

    def in_python() -> list[int]:
        started = [ring.stream(one, temp=0, max_tokens=count, ignore_eos=True) for one in prompts]
        return [len(generation.result().tokens) for generation in started]

    def rate(run: Callable[[], list[int]]) -> float:
        began = time.perf_counter()
        if run() != [count] * streams:
            raise PipelineError(f"a reply had fewer than {count} tokens; is -c large enough?")
        return streams * count / (time.perf_counter() - began)

    http: list[float] = []
    python: list[float] = []
    sides = [(over_http, http), (in_python, python)]
    with ThreadPoolExecutor(streams) as threads:
        for run, _ in sides:  # from here on, both have the prompts in their caches
            rate(run)
        for index in range(params.runs):
            progress(f"overhead with {streams} at once: run {index + 1} of {params.runs}")
            for run, rates in in_turn(sides, index):
                rates.append(rate(run))
    return Overhead(streams, http, python, compare(http, python))


def measure_turns(
    client: Client,
    tokenize: Callable[[Messages], list[int]],
    params: ServeParams,
    progress: Progress,
) -> Turns:
    random = Random(params.seed)
    turn = partial(_turn, client)
    turn(question(random, 1))  # so that no first turn pays for the server's own first request
    firsts, seconds = [], []
    for index in range(params.chats):
        progress(f"turns: chat {index + 1} of {params.chats}")
        messages = _long_chat(random, tokenize, params.chat_tokens)
        firsts.append(turn(messages))
        reply = {"role": "assistant", "content": firsts[-1].text}
        seconds.append(turn([*messages, reply, *question(random, 1)]))
    first_s, second_s = ([one.first_text_s for one in turns] for turns in (firsts, seconds))
    return Turns(
        [one.usage["prompt_tokens"] for one in firsts],
        first_s,
        second_s,
        [_computed(one.usage) for one in seconds],
        compare(first_s, second_s),
    )


def _turn(client: Client, messages: Messages) -> Answer:
    body = {"messages": messages, "stream": True, "temperature": 0, "max_tokens": _TURN_TOKENS}
    return client.chat(body)


def _computed(usage: dict[str, Any]) -> int:
    return int(usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"])


def _long_chat(random: Random, tokenize: Callable[[Messages], list[int]], tokens: int) -> Messages:
    """Longer than `tokens` by less than a sentence."""
    messages = question(random, 1)
    while (missing := tokens - len(tokenize(messages))) > 0:
        more = story(random, max(missing // 60, 1))  # no sentence has more tokens than that
        messages[0]["content"] = f"{more} {messages[0]['content']}"
    return messages
