"""The time from an image's file to a reply's first token, against transformers in float32.

Each side has a process of its own, and they take turns. Every round has a new picture, so that no
side can reuse anything.
"""

import importlib.util
import io
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from statistics import median

import numpy as np
from PIL import Image, ImageDraw
from rich.console import RenderableType
from rich.text import Text

from pipeline.engine.api.ring import Ring
from pipeline.errors import InputError
from pipeline.kernels.choose import threads_per_rank
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.vision import open_vision
from pipeline.params import ContextParams

from .output import Progress, Report, table
from .params import ImageParams
from .process import Subprocess
from .ratios import Ratio, compare, in_turn

_PEER, _PLAIN, _QUANTISED = "transformers, float32", "pipeline-run", "pipeline-run --quant q8_0"
_ALL_TOKENS = 1 << 14  # the most that any processor gives an image
_QUESTION = "What is in this picture?"


@dataclass(frozen=True)
class ImageSide:
    """One side's runs."""

    name: str
    prompt_tokens: int
    seconds: list[float]
    speed: Ratio | None  # the peer's time over this side's
    same_token: int  # the runs whose token is the peer's


@dataclass(frozen=True)
class ImageReport(Report):
    """The result of `pipeline-bench image`."""

    model: str
    threads: int
    width: int
    height: int
    sides: list[ImageSide]

    def parts(self) -> Iterator[RenderableType]:
        yield Text(f"{self.model}, {self.threads} threads, a JPEG of {self.width} x {self.height}")
        rows = [
            (
                *(one.name, str(one.prompt_tokens), f"{median(one.seconds):.2f} s"),
                one.speed.shown() if one.speed else "",
                f"{one.same_token} of {len(one.seconds)}" if one.speed else "",
            )
            for one in self.sides
        ]
        yield table(("", "prompt", "first token", "speed", "same token"), rows, ("",))

    def failure(self) -> str:
        is_alike = len({one.prompt_tokens for one in self.sides}) == 1
        return "" if is_alike else "The prompts differ in length, so the times cannot be compared."


def measure_image(ring: ContextParams, params: ImageParams, progress: Progress) -> ImageReport:
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise InputError("This bench runs transformers. Install it: pip install torch transformers")
    checkpoint, threads = open_checkpoint(ring.model), threads_per_rank(ring)
    if checkpoint.format == "gguf":
        raise InputError("This bench gives transformers the same model, so it takes safetensors.")
    open_vision(checkpoint)
    names = _PEER, _PLAIN, _QUANTISED
    runs: dict[str, list[tuple[float, int, int]]] = {name: [] for name in names}
    with ExitStack() as stack:
        processes = {name: stack.enter_context(Subprocess(name)) for name in names}
        for run in range(1 + params.runs):  # the first loads each side
            data = _photo(params.width, params.height, run)
            for name in in_turn(names, run):
                progress(name, sum(map(len, runs.values())), len(names) * (1 + params.runs))
                runs[name].append(processes[name].call(_timed, name, ring.model, threads, data))
    their_seconds, _, their_tokens = zip(*runs[_PEER][1:], strict=True)
    sides = []
    for name in names:
        seconds, lengths, tokens = zip(*runs[name][1:], strict=True)
        speed = None if name == _PEER else compare(their_seconds, seconds)
        same = sum(ours == theirs for ours, theirs in zip(tokens, their_tokens, strict=True))
        sides.append(ImageSide(name, lengths[0], list(seconds), speed, same))
    return ImageReport(ring.model, threads, params.width, params.height, sides)


def _photo(width: int, height: int, seed: int) -> bytes:
    random, file = np.random.default_rng(seed), io.BytesIO()
    picture = Image.fromarray(random.integers(192, 256, (height, width, 3), np.uint8))
    draw = ImageDraw.Draw(picture)
    for shape in draw.rectangle, draw.ellipse:
        x, y = int(random.integers(width // 2)), int(random.integers(height // 2))
        shape((x, y, x + width // 3, y + height // 3), tuple(random.integers(0, 192, 3).tolist()))
    picture.save(file, "JPEG")
    return file.getvalue()


def _timed(name: str, model: str, threads: int, data: bytes) -> tuple[float, int, int]:
    """The seconds, the prompt's length and the token."""
    first_token, began = _side(name, model, threads), time.perf_counter()
    length, token = first_token(data)
    return time.perf_counter() - began, length, token


@cache  # for the life of the side's process
def _side(name: str, model: str, threads: int) -> Callable[[bytes], tuple[int, int]]:
    if name == _PEER:
        from .transformers_peer import first_token_of

        return first_token_of(model, threads, _QUESTION)
    quant = "q8_0" if name == _QUANTISED else None
    ring = Ring(model, threads=threads, quant=quant, device="cpu", image_tokens=_ALL_TOKENS)

    def first_token(data: bytes) -> tuple[int, int]:
        parts = [{"type": "image", "image": data}, {"type": "text", "text": _QUESTION}]
        chat = [{"role": "user", "content": parts}]
        reply = ring.generate(chat, temp=0, max_tokens=1, ignore_eos=True)
        return len(reply.prompt_tokens), reply.tokens[0]

    return first_token
