"""What a request's body asks for, checked as far as it can be without the model."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .fields import Fields, invalid, unsupported

MAX_CHOICES = 128
MAX_TOP_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_BIASES = 4096

_MOST = 1 << 31
_SEEDS = 1 << 64
_DEFAULTS = {"temp": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}  # OpenAI's, not the flags'
# These label a request for billing or routing, and change no reply.
_LABELS = (
    *("user", "metadata", "safety_identifier", "service_tier"),
    *("prompt_cache_key", "prompt_cache_retention"),
)


@dataclass(frozen=True, kw_only=True)
class CompletionRequest:
    model: str | None
    request_id: str | None
    n: int  # for each prompt
    stream: bool
    include_usage: bool
    top_logprobs: int | None  # None asks for no logprobs at all
    options: dict[str, Any]  # for Ring.stream; only those that the request gave

    @property
    def choices(self) -> int:
        return self.n

    def options_for(self, sample: int, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """For the `sample`th of a prompt's n choices, each of which has a seed of its own."""
        options = {**_DEFAULTS, **defaults, **self.options, "top_logprobs": self.top_logprobs or 0}
        if (seed := int(options.get("seed", -1))) != -1:
            options["seed"] = (seed + sample) % _SEEDS
        return options


@dataclass(frozen=True, kw_only=True)
class ChatRequest(CompletionRequest):
    messages: Any
    logit_options: dict[str, Any]  # the rest of what chat.prepare takes, and checks


@dataclass(frozen=True, kw_only=True)
class TextRequest(CompletionRequest):
    prompts: list[str | list[int]]
    echo: bool
    response_format: Any

    @property
    def choices(self) -> int:
        return self.n * len(self.prompts)

    def options_for(self, sample: int, defaults: Mapping[str, Any]) -> dict[str, Any]:
        return super().options_for(sample, {"max_tokens": 16, **defaults})


def chat_request(body: Mapping[str, Any]) -> ChatRequest:
    fields = Fields(body)
    messages = fields.required("messages")
    names = ("tools", "tool_choice", "parallel_tool_calls", "response_format")
    logit_options = {name: fields.take(name) for name in names}
    variables = fields.typed("chat_template_kwargs", dict) or {}
    if effort := fields.typed("reasoning_effort", str):
        variables = {"reasoning_effort": effort, **variables}
    logit_options["template_kwargs"] = variables or None
    logit_options["continues"] = _continues(fields, messages)
    wanted, top = (
        fields.typed("logprobs", bool),
        fields.integer("top_logprobs", 0, MAX_TOP_LOGPROBS),
    )
    if top and not wanted:
        raise invalid("top_logprobs", "needs logprobs to be true")
    for name in ("audio", "prediction", "web_search_options"):
        fields.only(name)
    for name, instead in (("functions", "tools"), ("function_call", "tool_choice")):
        if fields.take(name):
            raise unsupported(name, f"{name}, the older form of {instead},")
    fields.only("modalities", ["text"])
    fields.only("verbosity", "medium")
    common = _common(fields)
    fields.refuse_the_rest()
    top = (top or 0) if wanted else None
    return ChatRequest(messages=messages, logit_options=logit_options, top_logprobs=top, **common)


def _continues(fields: Fields, messages: Any) -> bool:
    """vLLM's two switches, of which either is enough. An assistant's last message goes on."""
    continues = fields.typed("continue_final_message", bool)
    new_turn = fields.typed("add_generation_prompt", bool)
    if continues is None and new_turn is None:
        return True
    name = "add_generation_prompt" if continues is None else "continue_final_message"
    if continues == new_turn:
        raise invalid(name, "and add_generation_prompt must differ")
    if continues is False or new_turn:
        return False
    last = messages[-1] if isinstance(messages, list) and messages else None
    if isinstance(last, dict) and (last.get("role") != "assistant" or last.get("tool_calls")):
        raise invalid(name, "needs the last message to be an assistant's, with no calls")
    return True


def text_request(body: Mapping[str, Any]) -> TextRequest:
    fields = Fields({**body, "logprobs": None} if body.get("logprobs") is False else body)
    prompts = _prompts(fields.required("prompt"))
    top, echo = fields.integer("logprobs", 0, MAX_TOP_LOGPROBS), bool(fields.typed("echo", bool))
    if echo and top is not None:
        raise unsupported("echo", "echo together with logprobs")
    common, shape = _common(fields), fields.take("response_format")
    fields.only("suffix", "")
    fields.only("best_of", 1, common["n"])
    fields.refuse_the_rest()
    ask = TextRequest(prompts=prompts, echo=echo, response_format=shape, top_logprobs=top, **common)
    if ask.choices > MAX_CHOICES:
        raise invalid("prompt", f"and n make {ask.choices} choices, and the most is {MAX_CHOICES}")
    return ask


def _prompts(value: Any) -> list[str | list[int]]:
    def is_prompt(one: Any) -> bool:
        return isinstance(one, str) or (isinstance(one, list) and set(map(type, one)) == {int})

    if is_prompt(value):
        return [value]
    if isinstance(value, list) and value and all(map(is_prompt, value)):
        return value
    raise invalid("prompt", "must be a string, an array of token ids, or an array of either")


def _common(fields: Fields) -> dict[str, Any]:
    for name in _LABELS:
        fields.take(name)
    fields.only("store", False)
    streaming = Fields(fields.typed("stream_options", dict) or {}, "stream_options.")
    include_usage = bool(streaming.typed("include_usage", bool))
    streaming.only("include_obfuscation", False)
    streaming.only("continuous_usage_stats", False)
    streaming.refuse_the_rest()
    request_id = fields.typed("request_id", str)
    if request_id is not None and not re.fullmatch(r"[!-~]{1,128}", request_id):
        raise invalid("request_id", "must be 1 to 128 printable ASCII characters, with no spaces")
    return {
        "model": fields.typed("model", str) or None,
        "request_id": request_id,
        "n": fields.integer("n", 1, MAX_CHOICES) or 1,
        "stream": bool(fields.typed("stream", bool)),
        "include_usage": include_usage,
        "options": _options(fields),
    }


def _options(fields: Fields) -> dict[str, Any]:
    lengths = [fields.integer(name, -1, _MOST) for name in ("max_completion_tokens", "max_tokens")]
    shrinks = [fields.number(name, 1e-3, 1e3) for name in ("repeat_penalty", "repetition_penalty")]
    top_k = fields.integer("top_k", -1, _MOST)  # other servers say -1 for all
    options = {
        "max_tokens": next((one for one in lengths if one is not None), None),
        "temp": fields.number("temperature", 0, 2),
        "top_k": top_k and max(top_k, 0),
        "top_p": fields.number("top_p", 0, 1),
        "min_p": fields.number("min_p", 0, 1),
        "presence_penalty": fields.number("presence_penalty", -2, 2),
        "frequency_penalty": fields.number("frequency_penalty", -2, 2),
        "repeat_penalty": shrinks[0] or shrinks[1],
        "repeat_last_n": fields.integer("repeat_last_n", -1, _MOST),
        "seed": fields.integer("seed", -_SEEDS // 2, _SEEDS - 1),
        "stop": _stops(fields.take("stop")),
        "ignore_eos": fields.typed("ignore_eos", bool),
        "logit_bias": _biases(fields.typed("logit_bias", dict)),
        "expert_mode": fields.typed("expert_mode", str),
    }
    return {name: value for name, value in options.items() if value is not None}


def _stops(value: Any) -> list[str] | None:
    if value is None:
        return None
    stops = [value] if isinstance(value, str) else value
    if not isinstance(stops, list) or len(stops) > MAX_STOPS:
        raise invalid("stop", f"must be a string, or an array of at most {MAX_STOPS}")
    if not all(isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_LENGTH for stop in stops):
        raise invalid("stop", f"must hold strings of 1 to {MAX_STOP_LENGTH} characters")
    return stops


def _biases(biases: dict[str, Any] | None) -> dict[int, float] | None:
    if not biases:
        return None
    if len(biases) > MAX_BIASES:
        raise invalid("logit_bias", f"may name at most {MAX_BIASES} tokens")
    for token, bias in biases.items():
        if not re.fullmatch(r"[0-9]{1,9}", token):
            raise invalid("logit_bias", f"has {token!r:.40} where a token id belongs")
        if type(bias) not in (int, float) or not -100 <= bias <= 100:
            raise invalid("logit_bias", f"must give token {token} a number from -100 to 100")
    return {int(token): float(bias) for token, bias in biases.items()}
