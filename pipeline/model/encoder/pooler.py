"""How a model's rows become one vector or one score, as its own files say.

A folder says it in sentence-transformers' files, and a GGUF in its `pooling_type`.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import InputError, PipelineError
from pipeline.kernels.interface import Floats
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.config import OUTPUT
from pipeline.model.files.blob import explain_os_errors, local_blob, read_json
from pipeline.model.files.safetensors_model import parse_safetensors
from pipeline.model.files.settings import Settings
from pipeline.model.files.source import Source, missing_file, stays_inside
from pipeline.model.files.tensor import in_file

Vector: TypeAlias = NDArray[np.float64]

MODULES = "modules.json"
_OLDER_KEYS = {  # in the order in which their results are joined
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
_GGUF_MODES = {1: "mean", 2: "cls", 3: "lasttoken"}
_ACTIVATIONS: dict[str, Callable[[Vector], Vector]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "Sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "ReLU": lambda x: np.maximum(x, 0),
}
_NO_LIMIT = 1 << 30


@dataclass(frozen=True, eq=False)
class Dense:
    """A product with a pooled vector."""

    weight: Floats
    bias: Floats | None
    activation: str

    def __call__(self, x: Vector) -> Vector:
        y = np.einsum("ij,j->i", self.weight, x.astype(np.float32)).astype(np.float64)
        return _ACTIVATIONS[self.activation](y if self.bias is None else y + self.bias)


def normalised(x: Vector) -> Vector:
    return x / max(float(np.sqrt(np.square(x).sum())), 1e-12)


@dataclass(frozen=True)
class Pooler:
    """What comes before a text's tokens, and after the model's last layer."""

    modes: tuple[str, ...]
    width: int  # of the result
    steps: tuple[Callable[[Vector], Vector], ...] = ()
    includes_prompt: bool = True  # in what is pooled
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    most_tokens: int = _NO_LIMIT
    lowers_case: bool = False
    is_scorer: bool = False  # it takes a query and a document, and gives one number


class Pool:
    """One text's rows so far. It keeps none of them, however many there are."""

    def __init__(self, pooler: Pooler, position: int = 0) -> None:
        self._pooler, self._first, self._count = pooler, position, 0
        self._parts: dict[str, Any] = {}

    def add(self, rows: Floats) -> None:
        for mode in self._pooler.modes:
            before = self._parts.get(mode)
            if mode in ("cls", "lasttoken"):
                own = rows[-1] if mode == "lasttoken" else rows[0] if before is None else before
            elif mode == "max":
                own = rows.max(0) if before is None else np.maximum(before, rows.max(0))
            else:
                terms: Any = rows
                if mode == "weightedmean":
                    terms = rows * (self._first + self._count + 1 + np.arange(len(rows)))[:, None]
                own = terms.sum(0, np.float64) + (0 if before is None else before)
            self._parts[mode] = np.array(own, np.float64)
        self._count += len(rows)

    def result(self) -> Vector:
        n = self._count
        weights = n * self._first + n * (n + 1) / 2
        divisors = {"mean": n, "mean_sqrt_len_tokens": n**0.5, "weightedmean": weights}
        x = np.concatenate([self._parts[m] / divisors.get(m, 1) for m in self._pooler.modes])
        for step in self._pooler.steps:
            x = step(x)
        if not np.isfinite(x).all():
            raise PipelineError("the model produced a NaN or an infinity for this text")
        return x


def decoder_pooler(checkpoint: Checkpoint) -> Pooler:
    """Raises InputError for a model that was not made to embed."""
    hidden = checkpoint.config.hidden
    if keys := _gguf_keys(checkpoint):
        pooler = pooler_from_gguf(keys, hidden)
    else:
        pooler = pooler_from_folder(checkpoint.weights.source, hidden)
    if not pooler:
        raise InputError(
            f"{checkpoint.name} makes no embeddings or scores, since its files do not say how it "
            "pools. --encoder MODEL runs an embedding model or a reranker beside it."
        )
    if not keys:  # many such models are a decoder's weights under attention in both directions
        config = settings_in(checkpoint.weights.source, "config.json")
        config.expect("use_bidirectional_attention", (False,), "bidirectional attention")
        config.expect("auto_map", ({},), "code of its own for its embeddings")
    return pooler


def only_embeds(checkpoint: Checkpoint) -> bool:
    """Whether a decoder says how it pools, and has no output matrix."""
    if OUTPUT in checkpoint.weights.recipes:
        return False
    keys = _gguf_keys(checkpoint)
    return bool(keys.get("pooling_type") if keys else MODULES in checkpoint.weights.source.files())


def _gguf_keys(checkpoint: Checkpoint) -> Settings | None:
    if (metadata := checkpoint.gguf_metadata) is None:
        return None
    return Settings(metadata, checkpoint.name, f"{metadata.get('general.architecture')}.")


def pooler_from_gguf(keys: Settings, hidden: int) -> Pooler | None:
    """GGUF does not say whether to normalise, and the programs that run it do."""
    if not (kind := keys.integer("pooling_type", 0, low=0)):
        return None
    if kind not in _GGUF_MODES:
        raise keys.unsupported(f"the pooling type {kind}")
    return Pooler((_GGUF_MODES[kind],), hidden, (normalised,))


def pooler_from_folder(source: Source, hidden: int) -> Pooler | None:
    """None if the folder has no modules that pool."""
    if not (modules := _modules(source)[1:]):
        return None
    (kind, path), *rest = modules
    if kind != "Pooling":
        raise _unsupported_module(source, kind)
    keys = settings_in(source, f"{path}/config.json", "its pooling")
    older = [mode for mode, key in _OLDER_KEYS.items() if keys.get(f"pooling_mode_{key}")]
    modes = keys.get("pooling_mode", older or "mean")
    modes = modes if isinstance(modes, list) and modes else [modes]
    for mode in modes:
        if str(mode) not in _OLDER_KEYS:
            raise keys.unsupported(f"the pooling {mode!r:.40}")
    steps, width = list[Callable[[Vector], Vector]](), hidden * len(modes)
    for kind, path in rest:
        if kind == "Dense":
            steps.append(dense := _dense(source, path, width))
            width = len(dense.weight)
        elif kind == "Normalize":
            steps.append(normalised)
        elif kind != "Dropout":
            raise _unsupported_module(source, kind)
    pooler = Pooler(tuple(modes), width, tuple(steps), bool(keys.get("include_prompt", True)))
    return with_text_settings(pooler, source)


def with_text_settings(pooler: Pooler, source: Source) -> Pooler:
    """With the folder's prompts, and its limit on a text."""
    model = settings_in(source, "config_sentence_transformers.json")
    text = settings_in(source, "sentence_bert_config.json")
    tokenizer = settings_in(source, "tokenizer_config.json")
    prompts = model.get("prompts", {})
    if not isinstance(prompts, dict) or not all(
        isinstance(p, str | None) for p in prompts.values()
    ):
        raise model.invalid("prompts", "an object of strings")
    prompts = {name: prompt or "" for name, prompt in prompts.items()}
    if (default := model.get("default_prompt_name")) and str(default) not in prompts:
        raise model.invalid("default_prompt_name", "one of its prompts")
    tokenizer.expect("truncation_side", ("right",), "texts cut at their start")
    text.expect("processing_kwargs", ({},), "options for its processor")
    if "message" in str(text.get("modality_config")):
        raise text.unsupported("a chat template around each text")
    stated = tokenizer.get("model_max_length")  # which is 1e30 for none
    stated = int(stated) if type(stated) in (int, float) and 0 < stated < _NO_LIMIT else _NO_LIMIT
    return replace(
        pooler,
        width=min(model.integer("truncate_dim", pooler.width), pooler.width),
        prompts=prompts,
        default_prompt=prompts[default] if default else "",
        most_tokens=text.integer("max_seq_length", stated),
        lowers_case=bool(text.get("do_lower_case")),
    )


def activation_in(keys: Settings, path: object) -> str:
    """From the name of one of torch's classes."""
    name = str(path).rpartition(".")[2]
    if not str(path).startswith("torch.") or name not in _ACTIVATIONS:
        raise keys.unsupported(f"the activation {path!r:.80}")
    return name


def settings_in(source: Source, filename: str, holds: str = "") -> Settings:
    """A file is required if the caller says what it `holds`."""
    if not (path := source.fetch(filename)) and holds:
        raise missing_file(source, filename, holds)
    return Settings(read_json(path) if path else {}, f"{source.label}/{filename}")


def _modules(source: Source) -> list[tuple[str, str]]:
    """The class and the folder of each."""
    if not (file := source.fetch(MODULES)):
        return []
    try:
        with explain_os_errors(file):
            listed = [(str(one["type"]), str(one["path"])) for one in json.loads(file.read_bytes())]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise InputError(f"{file} is not a list of modules. Download it again.") from None
    modules = []
    for index, (name, path) in enumerate(listed):
        kind, is_own = name.rpartition(".")[2], name.startswith("sentence_transformers.")
        if not is_own or (kind == "Transformer") != (index == 0):
            raise _unsupported_module(source, name)
        if index and not stays_inside(path):
            raise InputError(f"{file} names a folder outside the model's: {path!r:.80}")
        modules.append((kind, path))
    return modules


def _unsupported_module(source: Source, name: str) -> InputError:
    return Settings({}, source.label).unsupported(f"the module {name!r:.80}")


def _dense(source: Source, folder: str, width: int) -> Dense:
    keys = settings_in(source, f"{folder}/config.json", "the shape of a dense layer")
    keys.expect("use_residual", (False,), "a residual dense layer")
    for key in "module_input_name", "module_output_name":
        keys.expect(key, ("sentence_embedding",), "a dense layer on other than the pooled vector")
    if not (path := source.fetch(filename := f"{folder}/model.safetensors")):
        raise missing_file(source, filename, "a dense layer (pickled weights are never loaded)")
    tensors, rows = parse_safetensors(local_blob(path)), keys.integer("out_features")

    def floats(name: str, *shape: int) -> Floats:
        if name not in tensors:
            raise InputError(f"{path} lacks {name}. Download it again.")
        return in_file(name, path, tensors[name]).fitted(shape).floats()

    return Dense(
        floats("linear.weight", rows, width),
        floats("linear.bias", rows) if keys.get("bias", True) else None,
        activation_in(keys, keys.get("activation_function", "torch.nn.Tanh")),
    )
