"""A request's `logit_bias` and `top_logprobs`, which only the API has and no flag sets."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from pipeline.errors import InputError
from pipeline.options import Converter, integer, number

MAX_TOP_LOGPROBS = 20


@dataclass(frozen=True, kw_only=True)
class LogitOptions:
    """How a request changes its logits, and how many of the best it reports."""

    logit_bias: Mapping[int, float] = field(default_factory=dict)
    top_logprobs: int = 0
    lists_top: bool = True  # in the Completion too, at ten times their size in the Steps

    @classmethod
    def taken_from(cls, options: dict[str, Any], vocabulary: int) -> Self:
        """Take these options out of `options`, and check them. None stands for the default."""
        bias, top = options.pop("logit_bias", None), options.pop("top_logprobs", None)
        if not isinstance(bias, Mapping | None):
            raise InputError("logit_bias must map token ids to numbers")
        as_token, as_bias = integer(0, vocabulary - 1), number(-100, 100)
        count = 0 if top is None else _checked("top_logprobs", integer(0, MAX_TOP_LOGPROBS), top)
        return cls(
            logit_bias={
                _checked("logit_bias", as_token, token): _checked("logit_bias", as_bias, value)
                for token, value in (bias or {}).items()
            },
            top_logprobs=count,
        )


def _checked(name: str, convert: Converter, value: Any) -> Any:
    try:
        return convert(value)
    except (InputError, OverflowError) as error:
        raise InputError(f"{name}: {error}") from None
