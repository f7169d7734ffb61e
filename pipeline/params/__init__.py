"""Every option, once. Flags, their help and their defaults all come from these fields."""

import os
import re
from dataclasses import dataclass, field, replace
from typing import Any, Self

from pipeline.comm.codecs import calibration
from pipeline.comm.codecs.datatypes import EXACT, for_links, load_plugins, normal_form, per_link
from pipeline.errors import InputError
from pipeline.options import (
    Kind,
    OptionError,
    Params,
    flag,
    integer,
    number,
    one_of,
    option,
    path,
    switch,
    without_scale,
)

from .memory import ExpertOptions, MemoryOptions, ReuseOptions
from .ring import MAX_RANKS as MAX_RANKS
from .ring import CombinedOptions
from .study import StudyOptions

AUTO, NONE, LOOKUP = "auto", "none", "lookup"
MAX_DEPTH = 8
MAX_CONTEXT = 1 << 24
MAX_CHUNK = 2048


def _source(value: Any) -> str:
    try:
        name = path(value)
    except InputError:
        raise InputError(f"{value!r} is not auto, none, lookup or a model") from None
    is_word = isinstance(value, str) and name.strip().lower() in (AUTO, NONE, LOOKUP)
    return name.strip().lower() if is_word else name


def _model(value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{value!r} is not a path or a hub id")
    return str(os.fspath(value))


def _adapters(value: Any) -> tuple[str, ...]:
    texts = tuple(map(path, (value,) if isinstance(value, str | os.PathLike) else value))
    for text in texts:
        number(-1e3, 1e3)(without_scale(text)[1][1:] or 1)
    return texts


def _models(value: Any) -> tuple[str, ...]:
    names = (value,) if isinstance(value, str | os.PathLike) else value
    return tuple(dict.fromkeys(map(_model, names)))


def _device(value: Any) -> str:
    name = str(value).strip().lower()
    if not re.fullmatch(r"auto|cpu|mps|(cuda|opencl)(:[0-9]{1,3})?", name):
        raise InputError(f"{value!r} is not auto, cpu, cuda, cuda:N, opencl, opencl:N or mps")
    return name


def _plugins(value: Any) -> tuple[str, ...]:
    files = (value,) if isinstance(value, str | os.PathLike) else tuple(value)
    load_plugins(files)
    return tuple(map(os.path.realpath, files))


def _calibration_files(value: Any) -> tuple[str, ...]:
    files = tuple(map(path, (value,) if isinstance(value, str | os.PathLike) else value))
    calibration.load(files)
    return tuple(map(os.path.abspath, files))


def _stops(value: Any) -> tuple[str, ...]:
    stops = (value,) if isinstance(value, str) else tuple(value)
    if not all(isinstance(stop, str) and stop for stop in stops):
        raise InputError("each stop string must be text, and not empty")
    return stops


# fmt: off
@dataclass(frozen=True, kw_only=True)
class CommParams(Params):
    """How a rank codes the activations that it sends."""

    datatype: str = option(
        "f32", normal_form, "TYPE",
        "what the ranks send: a datatype that --help lists, or one for each link, as in "
        "rot4/f16/f32; exchange=TYPE in that list is for within a group", "wire")
    sparse_percentage: float = option(
        50, number(1, 100), "P",
        "the share of each token's values that the sparse types KEEP, 1 to 100", "wire")
    compress: str = option(
        "none", one_of("none", "lz4"), "none|lz4", "compress each tensor that shrinks", "wire")

    @classmethod
    def _prefix(cls) -> str:
        return "comm_"


@dataclass(frozen=True, kw_only=True)
class SamplingParams(Params):
    """How one request picks its tokens, and when it ends."""

    max_tokens: int = option(
        -1, integer(-1, 1 << 31), "N", "tokens to generate; -1 runs to an end token or the context",
        "sampling", "-n", "--n-predict")
    temp: float = option(
        0.8, number(0, 1e6), "T", "temperature; 0 is greedy", "sampling", "--temperature")
    top_k: int = option(
        40, integer(0, 1 << 31), "K", "keep the K likeliest tokens; 0 keeps all", "sampling")
    top_p: float = option(
        0.95, number(0, 1), "P", "keep the fewest tokens whose probabilities reach P", "sampling")
    min_p: float = option(
        0.05, number(0, 1), "P", "drop tokens less than P times as likely as the best", "sampling")
    repeat_penalty: float = option(
        1, number(1e-3, 1e3), "X", "shrink the logits of recent tokens by this factor", "sampling")
    presence_penalty: float = option(
        0, number(-1e3, 1e3), "X", "subtract X from the logits of recent tokens", "sampling")
    frequency_penalty: float = option(
        0, number(-1e3, 1e3), "X", "subtract X for each time that a token is recent", "sampling")
    repeat_last_n: int = option(
        64, integer(-1, 1 << 31), "N", "how many tokens are recent; -1 is all", "sampling")
    seed: int = option(
        -1, integer(-1, (1 << 64) - 1), "N", "the random seed; -1 draws one", "sampling", "-s")
    stop: tuple[str, ...] = option(
        (), _stops, "TEXT", "end before this text; may be repeated", "sampling", repeats=True)
    ignore_eos: bool = option(False, switch, "", "never pick an end token", "sampling")


@dataclass(frozen=True, kw_only=True)
class DraftOptions(Params):
    """Where draft tokens come from, and how many are in flight."""

    draft: str = option(
        AUTO, _source, "auto|none|lookup|MODEL",
        "guess tokens ahead, from the text so far or with a small model on the head; "
        "auto uses lookup and the model's own draft layer, while they pay", "compute", "-md",
        kind=Kind.MODEL, keywords=(AUTO, NONE, LOOKUP))
    draft_length: int = option(
        4, integer(1, 16), "N", "the most draft tokens in one run", "compute")
    draft_depth: int = option(
        MAX_DEPTH, integer(1, MAX_DEPTH), "N",
        "the most runs of one request in flight; 1 drafts and then waits", "compute")

    @property
    def draft_model(self) -> str | None:
        return None if self.draft in (AUTO, NONE, LOOKUP) else self.draft


@dataclass(frozen=True, kw_only=True)
class ContextParams(
    StudyOptions, DraftOptions, ReuseOptions, MemoryOptions, ExpertOptions, CombinedOptions
):
    """The model, this rank's place in the ring, and how it computes."""

    model: str = option(
        "", _model, "MODEL", "a GGUF file, a model folder, a hub id, or hub-id:QUANT",
        "model", "-m", kind=Kind.MODEL)
    lora: tuple[str, ...] = option(
        (), _adapters, "FILE[:SCALE]",
        "apply a LoRA adapter: a PEFT folder or hub id, or a GGUF; may be repeated", "model",
        kind=Kind.SCALED, repeats=True)
    mmproj: str | None = option(
        None, path, "FILE", "a GGUF model's vision tower (default: the one beside the model)",
        "model")
    vision: str = option(
        AUTO, one_of(AUTO, "on", "off"), "auto|on|off",
        "take images; auto does if the model can, and its tower has room on the head", "model",
        kind=Kind.ON_OFF)
    image_tokens: int = option(
        4096, integer(64, 1 << 14), "N",
        "shrink an image to at most about N tokens, as far as the model allows", "model")
    encoder: tuple[str, ...] = option(
        (), _models, "MODEL",
        "also run this BERT or XLM-RoBERTa on the head, to embed or rerank; may be repeated",
        "model", kind=Kind.MODEL, repeats=True)
    context: int = option(
        0, integer(0, MAX_CONTEXT), "N", "the most tokens in a sequence; 0 takes the model's limit",
        "model", "-c", "--ctx-size")
    quant: str | None = option(
        None, one_of("q8_0", "q4_0"), "q8_0|q4_0", "quantise float weights as they load", "model")
    cache_type: str = option(
        "f16", one_of("f16", "f32", "q8_0"), "f16|f32|q8_0", "how keys and values are kept",
        "model")

    optimize: str | None = option(
        None, one_of("latency", "throughput"), "latency|throughput",
        "plan for one stream or for many, and allow machines to be left out or reordered", "ring")

    comm: CommParams = field(default_factory=CommParams)
    # Not one of the CommParams, which the head lends to its workers: a peer never names code.
    comm_plugin: tuple[str, ...] = option(
        (), _plugins, "FILE", "a Python file that registers a codec; may be repeated", "wire",
        kind=Kind.PATH, repeats=True)
    comm_calibration: tuple[str, ...] = option(
        (), _calibration_files, "FILE",
        "data that a codec's option names, which the head sends to every rank; may be repeated",
        "wire", kind=Kind.PATH, repeats=True)

    threads: int | None = option(
        None, integer(1, 1024), "N", "threads for each rank (default: the cores, shared out)",
        "compute", "-t")
    backend: str | None = option(
        None, one_of("native", "torch"), "native|torch",
        "the CPU's C kernels, or the plain torch ops (default: our own kernels)", "compute")
    device: str = option(
        "auto", _device, "auto|cpu|cuda[:N]|opencl[:N]|mps",
        "where this rank computes; auto takes a GPU if it can", "compute")
    gpu_layers: int | None = option(
        None, integer(0, 1 << 16), "N",
        "put the first N of this rank's layers on its GPU (default: as many as fit)",
        "compute", "-ngl")
    cpu_moe: bool = option(
        False, switch, "", "keep routed experts on the CPU, even if they fit on the GPU", "compute")
    chunk_size: int | None = option(
        None, integer(1, MAX_CHUNK), "N",
        "prompt tokens in a batch (default: by the prompt and the ring)", "compute", "-ub")
    parallel: int = option(
        16, integer(1, 1024), "N", "requests that run together; more wait their turn", "compute")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.model and not self.is_worker:
            raise InputError("--model is required")
        if self.lora and not self.model:
            raise OptionError("--lora needs -m. A worker is sent the head's adapters", "lora")
        if self.mmproj and self.vision == "off":
            raise OptionError("--mmproj conflicts with --vision off", "mmproj", "vision")
        if self.link and (self.local or 1) < 2:
            raise OptionError("--link needs --local with 2 ranks or more.", "link")
        if self.standby and not self.model:
            raise OptionError("--standby needs -m, with the head's model", "standby")
        try:
            per_link(self.comm.datatype, self.stages)
        except InputError as error:
            raise OptionError(str(error), "comm_datatype") from None
        if self.group_size > 1 and (name := self.bars_groups):
            message = f"--tensor-parallel conflicts with {flag(name)}: a member keeps its slices"
            raise OptionError(f"{message} of every layer in memory", "tensor_parallel", name)
        kind = self.device.partition(":")[0]
        if (self.backend == "native" and kind not in ("auto", "cpu")) or (
            self.backend == "torch" and kind == "opencl"
        ):
            message = f"--backend {self.backend} conflicts with --device {self.device}"
            raise OptionError(message, "backend", "device")
        if self.gpu_layers and self.device == "cpu":
            raise OptionError("--gpu-layers conflicts with --device cpu", "gpu_layers", "device")

    @property
    def bars_groups(self) -> str:
        """An option with which this rank cannot be in a tensor-parallel group, if it has one."""
        names = "expert_slots", "expert_cache", "n_layer_window"
        given = (name for name in names if getattr(self, name))
        return next(given, "rpc_engine" if self.expert_peers else "")

    @property
    def may_be_grouped(self) -> bool:
        """Whether a plan may put this rank in a group unasked, where it may have no link."""
        studies_links = self.dump_folder or for_links(self.comm.datatype) != EXACT
        is_barred = self.bars_groups or self.uses_torch or self.tensor_parallel == 1
        return not (is_barred or studies_links)

    @property
    def uses_torch(self) -> bool:
        return self.backend == "torch" or self.device == "mps"

    @property
    def keeps_experts_on_cpu(self) -> bool:
        """Experts from disk go through a GPU's memory only where --device names one."""
        is_bounded = bool(self.expert_slots or self.expert_cache)
        return self.cpu_moe or (is_bounded and self.device == "auto")

    def without_auto_gpu(self) -> Self:
        """For a benchmark of the CPU: these, with a GPU only if --device names one."""
        if self.device != "auto":
            return self
        return replace(self, device="cpu", gpu_layers=None, cpu_moe=False)

    @classmethod
    def of(cls, **options: Any) -> Self:
        for name in "comm_plugin", "comm_calibration":  # first, since comm_datatype may name them
            if name in options:
                options[name] = cls._convert(name, options[name])
        return super().of(**options)
# fmt: on
