"""The bodies of requests as pydantic models, checked as far as they can be without the model.

The rest of the server knows only ChatRequest and TextRequest. To serve another protocol,
translate its body to OpenAI's and give that to `ChatRequest.parse`.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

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
from .validation import Body, FieldError, Whole, integer, number, unsupported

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

_Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
_Stops = Annotated[list[_Stop], Field(max_length=MAX_STOPS, fail_fast=True)]
_TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
_Bias = Annotated[float, Field(ge=-100, le=100)]
_Prompt = str | Annotated[list[int], Field(min_length=1, fail_fast=True)]


class _StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: Annotated[Any, unsupported(False)] = None
    continuous_usage_stats: Annotated[Any, unsupported(False)] = None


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
    store: Annotated[Any, unsupported(False)] = None

    max_completion_tokens: Whole | None = integer(-1, _MOST)
    max_tokens: Whole | None = integer(-1, _MOST)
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
    stop: _Stop | _Stops | None = Field(
        None,
        description=f"a string of 1 to {MAX_STOP_LENGTH} characters, or at most {MAX_STOPS} such",
    )
    ignore_eos: bool | None = None
    logit_bias: dict[_TokenId, _Bias] = Field(
        default_factory=dict, description="an object of token ids and numbers from -100 to 100"
    )
    expert_mode: str | None = None

    # These label a request for billing or routing, and change no reply.
    user: Any = None
    metadata: Any = None
    safety_identifier: Any = None
    service_tier: Any = None
    prompt_cache_key: Any = None
    prompt_cache_retention: Any = None

    @field_validator("model")
    @classmethod
    def _empty_is_absent(cls, model: str) -> str | None:
        return model or None

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _count_biases(cls, biases: Any) -> Any:
        """pydantic would count them only after it had made an error for each bad one."""
        if isinstance(biases, dict) and len(biases) > MAX_BIASES:
            raise FieldError(f"may name at most {MAX_BIASES} tokens")
        return biases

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
    def content_schema(self) -> Schema | None:
        return self.response_format.content_schema if self.response_format else None

    def options_for(self, sample: int, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """The engine's options for the `sample`th of a prompt's n choices, with its own seed."""
        length = self.max_completion_tokens
        given = {name: getattr(self, name) for name in _SAME_NAMED_OPTIONS} | {
            "max_tokens": self.max_tokens if length is None else length,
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
    verbosity: Annotated[Any, unsupported("medium")] = None
    functions: Any = None
    function_call: Any = None

    @field_validator("functions", "function_call")
    @classmethod
    def _refuse_older_form(cls, value: Any, field: ValidationInfo) -> None:
        if value:
            newer = "tools" if field.field_name == "functions" else "tool_choice"
            problem = f"is the older form of {newer}, and is not supported"
            raise FieldError(problem, "unsupported_parameter")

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
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        return effort | self.chat_template_kwargs


class TextRequest(CompletionRequest):
    """The body of /v1/completions."""

    prompt: _Prompt | Annotated[list[_Prompt], Field(min_length=1, fail_fast=True)] = Field(
        description="a string, an array of token ids, or an array of either"
    )
    logprobs: Whole | None = integer(0, MAX_TOP_LOGPROBS)
    echo: bool = False
    suffix: Annotated[Any, unsupported("")] = None
    best_of: Any = None

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_absent(cls, logprobs: Any) -> Any:
        return None if logprobs is False else logprobs

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.echo and self.logprobs is not None:
            problem = "together with logprobs is not supported"
            raise FieldError(problem, "unsupported_parameter", "echo")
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
        return super().options_for(sample, {"max_tokens": 16, **defaults})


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
