"""Opens a BERT or an XLM-RoBERTa, from one safetensors file or one GGUF.

Tensors have GGUF's names here, whichever format they are in.
"""

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from pipeline.errors import InputError
from pipeline.kernels.encoder import plain_activation
from pipeline.model.config import EMBEDDING, Shape
from pipeline.model.families import ENCODERS
from pipeline.model.files.blob import Blob, FileVersion, TensorInfo, local_blob
from pipeline.model.files.copies import converted, loaded_type, stored_size
from pipeline.model.files.digests import span_digests
from pipeline.model.files.gguf_model import parse_gguf
from pipeline.model.files.locate import ModelFiles, find_files
from pipeline.model.files.safetensors_model import parse_safetensors
from pipeline.model.files.settings import MAX_LAYERS, Settings
from pipeline.model.files.source import missing_file
from pipeline.model.files.tensor import Tensor, blank, in_file
from pipeline.model.files.unfinished import refuse_gaps, refuse_in_progress
from pipeline.model.files.weights import some_of

from .pooler import (
    Dense,
    Pooler,
    activation_in,
    pooler_from_folder,
    pooler_from_gguf,
    settings_in,
    with_text_settings,
)
from .tokenizer import Framing, framing_from_folder, framing_from_gguf

log = logging.getLogger(__name__)

POSITIONS, TYPES = "position_embd.weight", "token_types.weight"
BATCH_TOKENS = 1024  # a longer text is a batch by itself
_MODULES = {
    "embeddings.word_embeddings": "token_embd",
    "embeddings.position_embeddings": "position_embd",
    "embeddings.token_type_embeddings": "token_types",
    "embeddings.LayerNorm": "token_embd_norm",
    "attention.self.query": "attn_q",
    "attention.self.key": "attn_k",
    "attention.self.value": "attn_v",
    "attention.output.dense": "attn_output",
    "attention.output.LayerNorm": "attn_output_norm",
    "intermediate.dense": "ffn_up",
    "output.dense": "ffn_down",
    "output.LayerNorm": "layer_output_norm",
    "pooler.dense": "pooler",
    "classifier.dense": "cls",
    "classifier.out_proj": "cls.output",
    "classifier": "cls.output",
}
_STORED = re.compile(r"(?:bert\.|roberta\.)?(?:encoder\.layer\.([0-9]+)\.)?(.*)\.(\w+)")
_KINDS = {"gamma": "weight", "beta": "bias"}
# Buffers, the heads of pretraining, and a pooler that only a classifier would use.
_NOT_RUN = re.compile(r".*_ids|(cls\.(predictions|seq_relationship)|lm_head|pooler)\..*")


@dataclass(frozen=True)
class BertConfig:
    """An encoder's sizes."""

    family: str
    hidden: int
    layers: int
    heads: int
    inner: int
    eps: float
    activation: str
    padding: int | None = None  # RoBERTa counts positions from after this id, and skips the token

    def tensors(self) -> dict[str, Shape]:
        """Those of the layers, and the first norm."""
        h, inner = self.hidden, self.inner
        layer: dict[str, Shape] = {f"attn_{name}": (h, h) for name in ("q", "k", "v", "output")}
        layer |= {"ffn_up": (inner, h), "ffn_down": (h, inner)}
        layer |= {"attn_output_norm": (h,), "layer_output_norm": (h,)}
        modules = {f"blk.{n}.{name}": layer[name] for n in range(self.layers) for name in layer}
        return _with_biases(modules | {"token_embd_norm": (h,)})


@dataclass(frozen=True)
class BertFiles:
    """An encoder whose files have been checked, and whose weights are not yet read."""

    name: str
    config: BertConfig
    tensors: Mapping[str, Tensor]
    read_framing: Callable[[], Framing]
    pooler: Pooler

    def loaded(self, name: str, quant: str | None) -> Tensor:
        """In the type that it has in memory. Any `quant` means 8 bits, since 4 spoil vectors."""
        tensor = self.tensors[name]
        if name in (POSITIONS, TYPES):
            return tensor
        return converted(tensor, loaded_type(name, tensor, quant and "q8_0"))

    def memory(self, quant: str | None) -> int:
        """The bytes of its weights, and of a batch's rows."""
        rows = max(BATCH_TOKENS, self.pooler.most_tokens) * 4
        weights = sum(stored_size(self.loaded(name, quant)) for name in self.tensors)
        return weights + rows * (10 * self.config.hidden + self.config.inner)


def open_bert(model: str) -> BertFiles:
    """Open a GGUF file, a model folder or a hub id. If it can run, its weights are downloaded."""
    return bert_in(*find_files(model))


def describe_bert(model: str) -> BertFiles:
    """As `open_bert`, but nothing large is downloaded, and every tensor holds zeros."""
    return _opened(*find_files(model), _described)


def encoders_memory(models: tuple[str, ...], quant: str | None) -> int:
    return sum(describe_bert(model).memory(quant) for model in models)


def bert_in(name: str, files: ModelFiles) -> BertFiles:
    _opened(name, files, _described)
    return _opened(name, files, _stored)


def _opened(
    name: str, files: ModelFiles, read: Callable[[ModelFiles], dict[str, Tensor]]
) -> BertFiles:
    source, label = files.source, f"{files.source.label}/{files.entry}"
    if files.is_gguf:
        metadata = parse_gguf(_header(files)).metadata
        keys = Settings(metadata, label, "bert.")
        config = _from_gguf(keys, _family(metadata.get("general.architecture"), name))
        framing = partial(framing_from_gguf, metadata, label)
    else:
        keys = settings_in(source, "config.json", "the model's shape")
        config = _from_json(keys, _family(keys.get("model_type"), name))
        if not files.entry.endswith(".safetensors"):
            raise keys.unsupported("an encoder in several shards")
        framing = partial(framing_from_folder, source)
    if config.hidden % (2 * config.heads):
        raise keys.unsupported(f"{config.heads} heads for rows of {config.hidden}")
    stored = read(files)
    tensors = _fitted(stored, config, label)
    if "cls.output.weight" in stored:
        pooler = _scorer(stored, config.hidden, keys, files)
    elif files.is_gguf:
        pooler = pooler_from_gguf(keys, config.hidden) or _by_mean(name, config.hidden)
    else:
        pooler = pooler_from_folder(source, config.hidden) or with_text_settings(
            _by_mean(name, config.hidden), source
        )
    if extra := [one for one in stored if one not in tensors and not _is_spare(one, pooler)]:
        raise keys.unsupported(f"the tensors {some_of(extra)}")
    positions = tensors[POSITIONS].height - (0 if config.padding is None else config.padding + 1)
    pooler = replace(pooler, most_tokens=min(pooler.most_tokens, positions))
    return BertFiles(name, config, tensors, framing, pooler)


def _family(kind: object, name: str) -> str:
    if kind not in ENCODERS:
        raise InputError(
            f"{name} has the architecture {kind!r:.80}, and the encoders that run are "
            f"{', '.join(ENCODERS)}. A decoder that embeds runs on the ring: give it with -m."
        )
    return str(kind)


def _from_json(keys: Settings, family: str) -> BertConfig:
    keys.expect("position_embedding_type", ("absolute",), "positions that are not absolute")
    keys.expect("is_decoder", (False,), "causal attention in an encoder")
    keys.expect("quantization_config", (), "quantised safetensors in an encoder")
    return BertConfig(
        family,
        keys.integer("hidden_size", 768),
        keys.integer("num_hidden_layers", 12, high=MAX_LAYERS),
        keys.integer("num_attention_heads", 12),
        keys.integer("intermediate_size", 3072),
        keys.number("layer_norm_eps", 1e-12),
        plain_activation(keys.get("hidden_act", "gelu")),
        None if family == "bert" else keys.integer("pad_token_id", 1, low=0),
    )


def _from_gguf(keys: Settings, family: str) -> BertConfig:
    """The converter has cut off the positions that RoBERTa skips."""
    keys.expect("attention.causal", (False,), "causal attention in an encoder")
    return BertConfig(
        family,
        keys.integer("embedding_length"),
        keys.integer("block_count", high=MAX_LAYERS),
        keys.integer("attention.head_count"),
        keys.integer("feed_forward_length"),
        keys.decimal("attention.layer_norm_epsilon"),
        plain_activation(keys.get("hidden_activation", "gelu")),
    )


def _header(files: ModelFiles) -> Blob:
    if not (blob := files.source.peek(files.entry)):
        raise missing_file(files.source, files.entry, "the model")
    return blob


def _listed(blob: Blob, is_gguf: bool) -> tuple[Mapping[str, TensorInfo], dict[str, str]]:
    """By stored name: each tensor's place, and its name here."""
    infos = parse_gguf(blob).tensors if is_gguf else parse_safetensors(blob)
    return infos, {name: name if is_gguf else _renamed(name) for name in infos}


def _described(files: ModelFiles) -> dict[str, Tensor]:
    infos, names = _listed(blob := _header(files), files.is_gguf)
    return {names[name]: blank(f"{name} in {blob.label}", info) for name, info in infos.items()}


def _stored(files: ModelFiles) -> dict[str, Tensor]:
    source, entry = files.source, files.entry
    if not (path := source.fetch(entry)):
        raise missing_file(source, entry, "the weights")
    version = FileVersion(path)
    infos, names = _listed(local_blob(path, version), files.is_gguf)
    _check_whole(path, version, source.sha256(entry), infos, names)
    return {names[name]: in_file(name, path, info, version) for name, info in infos.items()}


def _check_whole(
    path: Path,
    version: FileVersion,
    published: str | None,
    infos: Mapping[str, TensorInfo],
    names: Mapping[str, str],
) -> None:
    whole = 0, version.status.st_size
    if not published:
        refuse_in_progress([path])
        refuse_gaps(version, infos, lambda n: "" if _NOT_RUN.fullmatch(names[n]) else names[n])
    elif span_digests(path, [whole])[whole] != published:
        raise InputError(f"{path} is not what the hub published. Delete it, and start again.")


def _renamed(stored: str) -> str:
    if not (match := _STORED.fullmatch(stored)) or match[2] not in _MODULES:
        return stored
    layer = f"blk.{match[1]}." if match[1] else ""
    return f"{layer}{_MODULES[match[2]]}.{_KINDS.get(match[3], match[3])}"


def _with_biases(modules: Mapping[str, Shape]) -> dict[str, Shape]:
    weights = {f"{name}.weight": shape for name, shape in modules.items()}
    return weights | {f"{name}.bias": shape[:1] for name, shape in modules.items()}


def _fitted(stored: Mapping[str, Tensor], config: BertConfig, label: str) -> dict[str, Tensor]:
    """The files say how many rows the three tables have."""
    tables = [EMBEDDING, POSITIONS] + [TYPES] * (TYPES in stored)
    shapes = config.tensors()
    if lacking := [name for name in (*tables, *shapes) if name not in stored]:
        raise InputError(f"{label} lacks {some_of(lacking)}. It is not a complete encoder.")
    shapes |= {name: (max(stored[name].height, 1), config.hidden) for name in tables}
    for name in shapes:
        stored[name].require_weights()
    return {name: stored[name].fitted(shape) for name, shape in shapes.items()}


def _is_spare(name: str, pooler: Pooler) -> bool:
    return bool(_NOT_RUN.fullmatch(name)) or (pooler.is_scorer and name.startswith("cls."))


@cache  # so that it warns once
def _by_mean(name: str, hidden: int) -> Pooler:
    log.warning("%s does not say how it pools, so a vector is the mean of its tokens' rows", name)
    return Pooler(("mean",), hidden)


def _scorer(stored: Mapping[str, Tensor], hidden: int, keys: Settings, files: ModelFiles) -> Pooler:
    """A classifier with one label, on the first token's row."""
    first = "cls" if "cls.weight" in stored else "pooler"
    if (labels := stored["cls.output.weight"].height) != 1:
        raise keys.unsupported(f"a classifier of {labels} labels, where a reranker has one")
    shapes = _with_biases({first: (hidden, hidden), "cls.output": (1, hidden)})
    if lacking := [name for name in shapes if name not in stored]:
        raise InputError(
            f"{keys.label} lacks {some_of(lacking)}, which its scores need. llama.cpp's converter "
            "leaves those out of a BERT, so use the safetensors."
        )
    last = "torch.nn.Sigmoid"
    if not files.is_gguf:
        newer, own = keys.get("sentence_transformers"), "config_sentence_transformers.json"
        last = (
            settings_in(files.source, own).get("activation_fn")
            or (newer.get("activation_fn") if isinstance(newer, dict) else None)
            or keys.get("sbert_ce_default_activation_function", last)
        )
    values = {name: stored[name].fitted(shape).floats() for name, shape in shapes.items()}
    steps = tuple(
        Dense(values[f"{name}.weight"], values[f"{name}.bias"], activation)
        for name, activation in ((first, "Tanh"), ("cls.output", activation_in(keys, last)))
    )
    pooler = Pooler(("cls",), 1, steps, is_scorer=True)
    return pooler if files.is_gguf else with_text_settings(pooler, files.source)
