"""The bodies of requests as pydantic models, checked as far as they can be without the model.

The rest of the server knows only ChatRequest and TextRequest, into which apis/ translates others.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PrivateAttr, field_validator, model_validator

from pipeline.server.responses import ApiError, invalid

from .chat import (
    MAX_TOOLS,
    Messages,
    ResponseFormat,
    Schema,
    Tool,
    ToolChoice,
    ToolEntry,
    ToolPolicy,
)
from .validation import Body, FieldError, JsonObject, Whole, integer, number, unsupported

MAX_CHOICES = 128
MAX_TOP_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_BIASES = 4096

_MOST = 1 << 31
_SEEDS = 1 << 64
_DEFAULTS = {"temp": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}  # OpenAI's, not the flags'
_SAME_NAMED_OPTIONS = (
    *("top_p", "min_p", "presence_penalty", "frequency_penalty", "repeat_last_n"),
    *("seed", "stop", "ignore_eos", "expert_mode"),
)
_SERVER_VARIABLES = ("messages", "tools", "add_generation_prompt")  # of a chat template

# Options of llama.cpp, vLLM and Ollama that change a reply, with the values that ask for nothing.
_OF_OTHER_SERVERS: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("typical_p", "tfs_z", "length_penalty", "skip_special_tokens"), (1,)),
    **dict.fromkeys(
        ("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "top_a"), (0,)
    ),
    **dict.fromkeys(("use_beam_search", "include_stop_str_in_output", "n_probs"), (0,)),
    **dict.fromkeys(("grammar", "guided_grammar", "guided_regex", "chat_template"), ("",)),
    **dict.fromkeys(("guided_choice", "lora", "stop_token_ids", "bad_words", "documents"), ([],)),
    **dict.fromkeys(
        ("allowed_token_ids", "structured_outputs", "prompt_logprobs", "moderation"), ()
    ),
    "truncate_prompt_tokens": (),
    "top_n_sigma": (0, -1),
    "reasoning_format": ("auto", "deepseek"),
}

_Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
_Stops = Annotated[list[_Stop], Field(max_length=MAX_STOPS, fail_fast=True)]
_TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
_Bias = Annotated[float, Field(ge=-100, le=100)]
_Prompt = str | Annotated[list[int], Field(min_length=1, fail_fast=True)]


class _StreamOptions(Body):
    include_usage: bool = False


class Resume(JsonObject):
    """What a client has of a stream that broke off."""

    token_ids: list[Whole] = Field(fail_fast=True)
    chunks: Whole = Field(ge=0, le=_MOST)  # of those with a choice
    fingerprint: str = ""


class _Thinking(JsonObject):
    """As Anthropic's `thinking` and OpenRouter's or the Responses API's `reasoning` have it."""

    type: Literal["enabled", "adaptive", "disabled"] | None = None
    enabled: bool | None = None
    effort: str = ""
    budget_tokens: Whole | None = integer(0, _MOST)
    max_tokens: Whole | None = integer(0, _MOST)


class CompletionRequest(Body):
    """The fields that chats and plain completions share."""

    model: str | None = None
    request_id: str | None = Field(
        None,
        pattern=r"^[!-~]{1,128}$",
        description="1 to 128 printable ASCII characters, with no spaces",
    )
    n: Whole = integer(1, MAX_CHOICES, default=1)  # for each prompt
    stream: bool = False
    stream_options: _StreamOptions | None = None
    response_format: ResponseFormat | None = None
    json_schema: Schema | None = None  # llama.cpp's, and then vLLM's
    guided_json: Schema | None = None

    max_completion_tokens: Whole | None = integer(-1, _MOST)
    max_tokens: Whole | None = integer(-1, _MOST)
    n_predict: Whole | None = integer(-1, _MOST)
    min_tokens: Whole = integer(0, _MOST, default=0)
    temperature: float | None = number(0, 2)
    top_k: Whole | None = integer(-1, _MOST)  # other servers say -1 for all
    top_p: float | None = number(0, 1)
    min_p: float | None = number(0, 1)
    presence_penalty: float | None = number(-2, 2)
    frequency_penalty: float | None = number(-2, 2)
    repeat_penalty: float | None = number(1e-3, 1e3)
    repetition_penalty: float | None = number(1e-3, 1e3)
    repeat_last_n: Whole | None = integer(-1, _MOST)
    seed: Whole | None = integer(-_SEEDS // 2, _SEEDS - 1)
    stop: _Stops | None = Field(
        None,
        description=f"a string of 1 to {MAX_STOP_LENGTH} characters, or at most {MAX_STOPS} such",
    )
    ignore_eos: bool | None = None
    logit_bias: dict[_TokenId, _Bias] = Field(
        default_factory=dict, description="an object of token ids and numbers from -100 to 100"
    )
    expert_mode: str | None = None
    return_token_ids: bool = False
    resume: Resume | None = None

    # These label a request for billing or routing, and change no reply.
    user: Any = None
    store: Any = None
    metadata: Any = None
    safety_identifier: Any = None
    service_tier: Any = None
    prompt_cache_key: Any = None
    prompt_cache_retention: Any = None

    @field_validator("model")
    @classmethod
    def _empty_is_absent(cls, model: str) -> str | None:
        return model or None

    @model_validator(mode="before")
    @classmethod
    def _refuse_other_servers_options(cls, values: Any) -> Any:
        for name in _OF_OTHER_SERVERS.keys() & values.keys() if isinstance(values, dict) else ():
            if values[name] is not None and values[name] not in _OF_OTHER_SERVERS[name]:
                raise FieldError("is not supported", "unsupported_parameter", name)
        return values

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        stops = [stop] if isinstance(stop, str) else stop
        return [one for one in stops if one != ""] or None if isinstance(stops, list) else stops

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _count_biases(cls, biases: Any) -> Any:
        """pydantic would count them only after it had made an error for each bad one."""
        if isinstance(biases, dict) and len(biases) > MAX_BIASES:
            raise FieldError(f"may name at most {MAX_BIASES} tokens")
        return biases

    @model_validator(mode="after")
    def _check_resume(self) -> Self:
        if self.resume and self.seed in (None, -1):
            raise invalid("resume", "needs the seed of the reply that it goes on with")
        if self.resume and (not self.stream or self.choices > 1 or getattr(self, "echo", False)):
            raise invalid("resume", "is for a stream of one choice, with no echo")
        return self

    @property
    def choices(self) -> int:
        return self.n

    @property
    def include_usage(self) -> bool:
        return self.stream_options is not None and self.stream_options.include_usage

    @property
    def alternatives(self) -> int | None:
        """How many other tokens each logprob comes with. None asks for no logprobs at all."""
        raise NotImplementedError

    @property
    def has_schema(self) -> bool:
        is_text = not self.response_format or self.response_format.type == "text"
        return not is_text or self.json_schema is not None or self.guided_json is not None

    @property
    def content_schema(self) -> Schema | None:
        wanted = self.response_format
        if not wanted and (schema := self.json_schema or self.guided_json) is not None:
            wanted = ResponseFormat.model_validate({"type": "json_object", "schema": schema})
        return wanted.content_schema if wanted else None

    def options_for(self, sample: int, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """The engine's options for the `sample`th of a prompt's n choices, with its own seed."""
        lengths = self.max_completion_tokens, self.max_tokens, self.n_predict
        given = {name: getattr(self, name) for name in _SAME_NAMED_OPTIONS} | {
            "max_tokens": next((one for one in lengths if one is not None), None),
            "min_tokens": self.min_tokens,
            "temp": self.temperature,
            "top_k": 0 if self.top_k == -1 else self.top_k,
            "repeat_penalty": self.repeat_penalty or self.repetition_penalty,
            "logit_bias": {int(token): bias for token, bias in self.logit_bias.items()} or None,
            "top_logprobs": self.alternatives or 0,
        }
        options = {**_DEFAULTS, **defaults}
        options |= {name: value for name, value in given.items() if value is not None}
        if (seed := int(options.get("seed", -1))) != -1:
            options["seed"] = (seed + sample) % _SEEDS
        return options


class ChatRequest(CompletionRequest):
    """The body of /v1/chat/completions."""

    messages: Messages
    tools: list[ToolEntry] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    reasoning_effort: str = ""
    continue_final_message: bool | None = None  # this and the next are vLLM's; either is enough
    add_generation_prompt: bool | None = None
    logprobs: bool = False
    top_logprobs: Whole = integer(0, MAX_TOP_LOGPROBS, default=0)

    audio: Annotated[Any, unsupported()] = None
    prediction: Annotated[Any, unsupported()] = None
    web_search_options: Annotated[Any, unsupported()] = None
    modalities: Annotated[Any, unsupported(["text"])] = None
    verbosity: str = ""
    enable_thinking: bool | None = None
    thinking: _Thinking | None = None
    reasoning: _Thinking | None = None
    functions: Any = None
    function_call: Any = None

    @model_validator(mode="before")
    @classmethod
    def _as_tools(cls, values: Any) -> Any:
        """`functions` and `function_call` are the older forms of `tools` and `tool_choice`."""
        if not (isinstance(values, dict) and (functions := values.get("functions"))):
            return values
        if values.get("tools") or not isinstance(functions, list):
            raise FieldError("must be an array, and cannot go with tools", key="functions")
        choice, tools = values.get("function_call"), [{"function": one} for one in functions]
        choice = {"function": choice} if isinstance(choice, dict) else choice or "auto"
        return values | {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False}

    @field_validator("thinking", "reasoning", mode="before")
    @classmethod
    def _from_switch(cls, value: Any) -> Any:
        return {"enabled": value} if isinstance(value, bool) else value

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "needs logprobs to be true")
        for name in self.chat_template_kwargs.keys() & _SERVER_VARIABLES:
            raise invalid("chat_template_kwargs", f"cannot set {name}")
        continues, new_turn = self.continue_final_message, self.add_generation_prompt
        if continues is not None or new_turn is not None:
            name = "add_generation_prompt" if continues is None else "continue_final_message"
            if continues == new_turn:
                raise invalid(name, "and add_generation_prompt must differ")
            last = self.messages[-1]
            if self.continues and (last["role"] != "assistant" or "tool_calls" in last):
                raise invalid(name, "needs the last message to be an assistant's, with no calls")
        return self

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @property
    def continues(self) -> bool:
        """Whether the reply goes on with the last message, if that is an assistant's."""
        return self.continue_final_message is not False and not self.add_generation_prompt

    def tool_policy(self) -> ToolPolicy:
        choice, several = self.tool_choice, self.parallel_tool_calls
        tools: dict[str, Tool] = {}
        for index, entry in enumerate(self.tools):
            if (name := entry.function.name) in tools:
                raise invalid(f"tools[{index}].function.name", f"gives two tools the name {name}")
            tools[name] = entry.function
        if choice == "none":
            return ToolPolicy({}, {}, must_call=False, several=False)
        if choice != "auto" and not tools:
            raise invalid("tool_choice", "asks for a call, but there are no tools")
        if isinstance(choice, str):
            return ToolPolicy(tools, tools, must_call=choice == "required", several=several)
        if (name := choice.function.name) not in tools:
            raise invalid("tool_choice", f"names {name!r:.80}, which is not in tools")
        return ToolPolicy(tools, {name: tools[name]}, must_call=True, several=False)

    def template_variables(self) -> dict[str, Any]:
        asked = self.thinking or self.reasoning or _Thinking()
        switches = self.enable_thinking, asked.enabled, asked.type and asked.type != "disabled"
        given = {
            "enable_thinking": next((one for one in switches if one is not None), None),
            "reasoning_effort": self.reasoning_effort or asked.effort or None,
            "verbosity": self.verbosity or None,
        }
        return {k: v for k, v in given.items() if v is not None} | self.chat_template_kwargs

    def options_for(self, sample: int, defaults: Mapping[str, Any]) -> dict[str, Any]:
        asked = self.thinking or self.reasoning
        budget = asked and (asked.budget_tokens or asked.max_tokens)
        return super().options_for(sample, defaults) | {"thinking_budget": budget}

    def default_system(self, text: str | None) -> None:
        """Begin with this system message, unless the chat has its own."""
        if text is not None and self.messages[0]["role"] != "system":
            self.messages.insert(0, {"role": "system", "content": text})


class TextRequest(CompletionRequest):
    """The body of /v1/completions."""

    prompt: _Prompt | Annotated[list[_Prompt], Field(min_length=1, fail_fast=True)] = Field(
        description="a string, an array of token ids, or an array of either"
    )
    logprobs: Whole | None = integer(0, MAX_TOP_LOGPROBS)
    echo: bool = False
    suffix: str = ""
    best_of: Any = None
    _files: list[tuple[str, str]] | None = PrivateAttr(None)

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_absent(cls, logprobs: Any) -> Any:
        return None if logprobs is False else logprobs

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.echo and self.suffix:
            raise FieldError(
                "together with suffix is not supported", "unsupported_parameter", "echo"
            )
        if self.best_of not in (None, 1, self.n):
            raise FieldError("is not supported, except as n", "unsupported_parameter", "best_of")
        if self.choices > MAX_CHOICES:
            problem = f"and n make {self.choices} choices, and the most is {MAX_CHOICES}"
            raise invalid("prompt", problem)
        return self

    @property
    def prompts(self) -> list[Any]:
        """Each is a string or a list of token ids."""
        if isinstance(self.prompt, str) or isinstance(self.prompt[0], int):
            return [self.prompt]
        return self.prompt

    @property
    def choices(self) -> int:
        return self.n * len(self.prompts)

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    def options_for(self, sample: int, defaults: Mapping[str, Any]) -> dict[str, Any]:
        options = super().options_for(sample, {"max_tokens": 16, **defaults})
        return options | {"scores_prompt": self.echo and self.logprobs is not None}

    def fill_in_among(self, files: list[tuple[str, str]]) -> None:
        """Fill in even before an empty suffix, with these names and texts of other files."""
        self._files = files

    @property
    def fills_in(self) -> bool:
        return bool(self.suffix) or self._files is not None

    @property
    def other_files(self) -> list[tuple[str, str]]:
        return self._files or []


class CancelRequest(Body):
    """The body of /v1/cancel, which names a request by either field."""

    id: str | None = None
    request_id: str | None = None

    def target(self) -> str:
        if self.request_id and self.id is not None:
            raise ApiError(400, "give id or request_id, but not both", "unknown_parameter", "id")
        if (target := self.request_id or self.id) is None:
            raise ApiError(400, "id is required", "missing_required_parameter", "id")
        return target


class RestoreRequest(Body):
    """The body of /v1/sessions/NAME/restore."""

    model: str | None = None
