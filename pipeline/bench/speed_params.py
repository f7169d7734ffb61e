"""The options of `pipeline-bench speed`, other than those of the ring."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.address import listed
from pipeline.errors import InputError
from pipeline.options import Params, flag, integer, number, one_of, option, switch
from pipeline.params import MAX_CONTEXT

from .link import LinkShape, as_link
from .workloads import (
    DECODE,
    DEPTH_DECODE,
    DEPTH_PREFILL,
    FIRST_TOKEN,
    PREFILL,
    STREAMS,
    Workload,
)

USUAL, DRAFTED = ("prefill", "decode", "streams"), ("copy", "chat")
MEASURES = (*USUAL, "depth", *DRAFTED)
USUAL_DEPTH = 4096
STREAM_PROMPT = 32


def _measures(value: Any) -> tuple[str, ...]:
    return tuple(map(one_of(*MEASURES), listed(value)))


# fmt: off
@dataclass(frozen=True, kw_only=True)
class SpeedParams(Params):
    measure: tuple[str, ...] | None = option(
        None, _measures, "A,B",
        f"some of {', '.join(MEASURES)} (default: the first three, and depth with --depth); "
        "copy and chat compare --draft with none", "measures")
    prompt_tokens: int = option(
        512, integer(1, MAX_CONTEXT), "N", "tokens to prefill", "measures")
    decode_tokens: int = option(
        128, integer(1, MAX_CONTEXT), "N", "tokens to decode, in each stream", "measures", "-n")
    streams: int = option(
        8, integer(1, 1024), "N", f"streams at once, each after {STREAM_PROMPT} tokens of prompt",
        "measures")
    depth: int | None = option(
        None, integer(1, MAX_CONTEXT), "N",
        f"also prefill and decode after N cached tokens, such as {USUAL_DEPTH}", "measures")
    runs: int = option(
        5, integer(1, 1000), "N", "runs of each side; a confidence interval takes 6", "measures")
    link: LinkShape | None = option(  # noqa: RUF009
        None, as_link, "RATE,DELAY", "slow each link of a --local ring, as in 50mbit,5ms",
        "measures")

    against_single: bool = option(
        False, switch, "", "alternate a --local ring with one rank of the same thread count",
        "comparisons")
    against_wait: bool = option(
        False, switch, "", "in copy and chat, also draft and then wait, at the best length",
        "comparisons")
    against: Path | None = option(  # noqa: RUF009
        None, Path, "FOLDER", "alternate with the llama.cpp that was built there", "comparisons")
    against_flash_attn: str | None = option(
        None, one_of("on", "off"), "on|off", "fix llama.cpp's -fa (default: its best)",
        "comparisons")
    against_ubatch: int | None = option(
        None, integer(1, 2048), "N", "fix llama.cpp's -ub (default: its best)", "comparisons")
    against_split: str | None = option(
        None, one_of("layer", "tensor"), "layer|tensor",
        "fix llama.cpp's -sm over RPC (default: its best)", "comparisons")
    against_timeout: float = option(
        1800, number(0.1, 1e6), "S", "seconds that one run of llama.cpp may take", "comparisons")
    # fmt: on

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.measure and self.depth and "depth" not in self.measure:
            raise InputError("--depth has no effect unless --measure includes depth")
        for name in ("against_flash_attn", "against_ubatch", "against_split"):
            if getattr(self, name) and not self.against:
                raise InputError(f"{flag(name)} needs --against FOLDER")
        if self.against_wait and not self.drafted:
            raise InputError("--against-wait needs --measure copy or chat")
        for name in ("against", "against_single"):
            if getattr(self, name) and not self.workloads():
                raise InputError(f"{flag(name)} has no effect on --measure copy or chat")
        if (self.against_split, self.against_flash_attn) == ("tensor", "off"):
            raise InputError("llama.cpp cannot split tensors with --against-flash-attn off")

    @property
    def drafted(self) -> list[str]:
        return [name for name in DRAFTED if name in (self.measure or ())]

    def workloads(self) -> list[Workload]:
        """Those on random tokens."""
        chosen = self.measure or [*USUAL, *(["depth"] if self.depth else [])]
        prompt, generate = self.prompt_tokens, self.decode_tokens
        workloads = []
        measures: tuple[str, ...] = (PREFILL, FIRST_TOKEN) if "prefill" in chosen else ()
        if "decode" in chosen:
            workloads.append(Workload("prompt", prompt, generate, (*measures, DECODE)))
        elif measures:
            workloads.append(Workload("prompt", prompt, 0, measures))
        if "streams" in chosen:
            workloads.append(Workload("streams", STREAM_PROMPT, generate, (STREAMS,), self.streams))
        if "depth" in chosen:
            measures, depth = (DEPTH_PREFILL, DEPTH_DECODE), self.depth or USUAL_DEPTH
            workloads.append(Workload("depth", prompt, generate, measures, depth=depth))
        return workloads
