"""Fits adapters to a model. Either format goes on either, by the rules of the model's family."""

import inspect
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from pipeline.errors import InputError
from pipeline.kernels.interface import Bytes, Floats
from pipeline.model import families
from pipeline.model.checkpoint import Checkpoint, open_checkpoint
from pipeline.model.config import ModelConfig, Shape
from pipeline.model.config.recurrent import DeltaNetConfig
from pipeline.model.files.reader import Gguf, Reader
from pipeline.model.files.tensor import Tensor
from pipeline.model.files.weights import all_ways, some_of
from pipeline.options import without_scale
from pipeline.params import ContextParams

from .adapters import DELTA, A, Adapters, B, digest_of, summed
from .files import MERGE_IT, AdapterFile, Module, read_adapter

_OTHER_BASE = "It was probably made for another model."
# Routers, a product by head, and the mixers of streams.
_NOT_PLAIN = re.compile(r"\.(ffn_gate_inp|attn_output_a|hc_)")
_LAYER = re.compile(r"\.[0-9]+\b")
Make = Callable[[Tensor], Tensor]


class _Use(NamedTuple):
    """A matrix of the model that is made from a stored one which an adapter changes."""

    name: str
    shape: Shape
    source: str
    make: Make


class _Term(NamedTuple):
    """One adapter's part in one matrix: factors where there are such, and their product."""

    factors: tuple[Tensor, Tensor] | None
    whole: Tensor


def open_model(params: ContextParams) -> Checkpoint:
    """The model of -m, with the adapters of --lora."""
    return with_lora(open_checkpoint(params.model, params.cache_dir), params.lora)


def with_lora(checkpoint: Checkpoint, lora: Sequence[str]) -> Checkpoint:
    """Each of `lora` is FILE or FILE:SCALE."""
    if not lora:
        return checkpoint
    terms: dict[str, list[_Term]] = defaultdict(list)
    of_tower = ""
    for text in lora:
        path, scale = without_scale(text)
        try:
            file = read_adapter(path)
            of_tower = file.label if file.changes_tower else of_tower
            for name, term in _terms(checkpoint, file, float(scale[1:] or 1)):
                terms[name].append(term)
        except InputError as error:
            raise InputError(f"--lora: {error}") from None
    tensors = {}
    for name, own in terms.items():
        pairs = [term.factors for term in own if term.factors]
        if len(pairs) == len(own) and _takes_factors(checkpoint.config, name):
            tensors[name + A] = _joined([a for a, _ in pairs], 0)
            tensors[name + B] = _joined([b for _, b in pairs], 1)
        else:
            tensors[name + DELTA] = reduce(summed, (term.whole for term in own))
    return checkpoint.with_adapters(Adapters(tensors, digest_of(tensors), of_tower))


def _takes_factors(config: ModelConfig, name: str) -> bool:
    """Whether only plain products use the matrix. A shared expert with a gate is routed to."""
    layer = int(name.split(".")[1])
    is_routed = f"blk.{layer}.ffn_gate_inp_shexp.weight" in config.layer_tensors(layer)
    return not _NOT_PLAIN.search(name) and not (is_routed and "_shexp." in name)


def _terms(checkpoint: Checkpoint, file: AdapterFile, scale: float) -> Iterator[tuple[str, _Term]]:
    config, own = checkpoint.config, checkpoint.weights.reader
    reader, uses = _best_reading(checkpoint, file)
    for name, shape, source, make in uses:
        if not name.startswith("blk.") or "_exps." in name:
            what = "routed experts" if "_exps." in name else "the embedding or the output matrix"
            raise InputError(
                f"{file.label} adapts {what} ({source}), which is not supported. {MERGE_IT}"
            )
        module = file.modules[source]
        module = module._replace(scale=module.scale * scale)
        try:
            term = _term(module, make, shape)
        except InputError:
            found = [module.b.shape[-2], module.a.shape[-1]]
            raise InputError(
                f"{file.label} adapts {source} as a matrix of {found}, which {checkpoint.name} "
                f"does not have there. {_OTHER_BASE}"
            ) from None
        layer, role = name.split(".")[1:3]
        mixer = config.blocks[int(layer)].mixer
        if file.architecture == "granitehybrid" and role in ("attn_q", "attn_k"):
            raise InputError(
                f"{file.label} adapts {source}, whose rows llama.cpp's converter writes in either "
                "of two orders for Granite 4. Give the adapter as PEFT saved it."
            )
        if isinstance(mixer, DeltaNetConfig) and isinstance(reader, Gguf) != isinstance(own, Gguf):
            if isinstance(reader, Gguf):  # whose order of heads only a model's own file tells
                raise InputError(
                    f"{file.label} adapts a delta net in GGUF's order of heads, so it needs a GGUF "
                    "model. Give that, or the adapter as PEFT saved it."
                )
            term = _tiled(term, mixer, role) if mixer.tiled else term
        yield name, term


def _best_reading(checkpoint: Checkpoint, file: AdapterFile) -> tuple[Reader[Any], list[_Use]]:
    """The first reader that knows all the adapter's modules, and what it makes of them."""
    unknown = list(file.modules)
    for reader in _readers(checkpoint, file):
        uses = []
        with suppress(AttributeError, KeyError):  # its rules are for a relative with other parts
            uses = list(_uses(reader, checkpoint.config, file))
        if not (left := _unknown(reader, file, {use.source for use in uses})):
            return reader, uses
        unknown = min(unknown, left, key=len)
    raise InputError(
        f"{file.label} adapts matrices that {checkpoint.name} does not have: {some_of(unknown)}. "
        + _OTHER_BASE
    )


def _unknown(reader: Reader[Any], file: AdapterFile, known: set[str]) -> list[str]:
    """A layer that takes another's cache or indexer may store matrices of its own for nothing."""
    roles = {_LAYER.sub("", name) for name in known}
    return [
        name
        for name in file.modules
        if name not in known
        and not (_LAYER.sub("", name) in roles and re.fullmatch(reader.skipped, name))
    ]


def _readers(checkpoint: Checkpoint, file: AdapterFile) -> list[Reader[Any]]:
    """The model's own, or else its family's for the adapter's format."""
    own, is_gguf = checkpoint.weights.reader, file.architecture is not None
    readers = [own]
    if isinstance(own, Gguf) != is_gguf:
        readers = [one for one in _relatives(own) if isinstance(one, Gguf) == is_gguf]
    if is_gguf and not (readers := [one for one in readers if one.name == file.architecture]):
        raise InputError(
            f"{file.label} is for the architecture {file.architecture!r:.80}, "
            f"and {checkpoint.name} has {checkpoint.config.architecture}."
        )
    return readers


def _relatives(reader: Reader[Any]) -> list[Reader[Any]]:
    """The readers of its family's file, and then those of the families that this builds on."""
    modules = [module for _, module in inspect.getmembers(families, inspect.ismodule)]
    own = next(one for one in modules if reader in getattr(one, "READERS", ()))
    imported = [module for _, module in inspect.getmembers(own, inspect.ismodule)]
    return [one for module in (own, *imported) for one in getattr(module, "READERS", ())]


def _uses(reader: Reader[Any], config: ModelConfig, file: AdapterFile) -> Iterator[_Use]:
    for name, shape, ways in all_ways(reader, config):
        if way := next((way for way in ways if file.modules.keys() & way.sources), None):
            for source in file.modules.keys() & way.sources:
                yield _Use(name, shape, source, way.make if len(way.sources) == 1 else _no_way)


def _no_way(tensor: Tensor) -> Tensor:
    raise tensor.misshapen("several tensors")


def _term(module: Module, make: Make, shape: Shape) -> _Term:
    """Raises InputError unless the module fits. A rule that only picks rows can pick them of B."""
    whole = make(_product(module)).fitted(shape)
    if len(shape) == len(module.a.shape) == 2 and module.a.shape[1] == shape[1]:
        with suppress(InputError):
            b = make(_floats(module.b, module.scale))
            if b.shape == (shape[0], module.a.shape[0]) and module.a.shape[0] != shape[1]:
                return _Term((_floats(module.a, 1), b), whole)
    return _Term(None, whole)


def _tiled(term: _Term, mixer: DeltaNetConfig, role: str) -> _Term:
    """From transformers' order, in which neighbouring heads share a key head."""
    heads = np.arange(mixer.heads).reshape(mixer.key_heads, -1).T.ravel()
    values = (heads[:, None] * mixer.value_dim + np.arange(mixer.value_dim)).ravel()
    factors, whole = term
    if role == "ssm_out":
        return _Term(factors and (factors[0].columns(values), factors[1]), whole.columns(values))
    qkv = np.concatenate([np.arange(2 * mixer.keys), 2 * mixer.keys + values])
    orders = {"attn_qkv": qkv, "attn_gate": values, "ssm_beta": heads, "ssm_alpha": heads}
    if (rows := orders.get(role)) is None:
        return term
    return _Term(factors and (factors[0], factors[1].rows(rows)), whole.rows(rows))


def _computed(label: str, shape: Shape, rows: Callable[[int, int], Floats]) -> Tensor:
    def read(start: int, stop: int) -> Bytes:
        return np.ascontiguousarray(rows(start, stop), np.float32).view(np.uint8)

    return Tensor(label, "F32", shape, read)


def _floats(tensor: Tensor, scale: float) -> Tensor:
    return _computed(tensor.label, tensor.shape, lambda *rows: tensor.read_floats(*rows) * scale)


def _joined(tensors: list[Tensor], axis: int) -> Tensor:
    def rows(start: int, stop: int) -> Floats:
        return np.concatenate([tensor.floats() for tensor in tensors], axis)[start:stop]

    shape = list(tensors[0].shape)
    shape[axis] = sum(tensor.shape[axis] for tensor in tensors)
    return _computed(tensors[0].label, tuple(shape), rows) if tensors[1:] else tensors[0]


def _product(module: Module) -> Tensor:
    """`scale * b @ a`, for each matrix of a stack. Unlike BLAS, it sums alike on every machine."""
    a, b = module.a, _floats(module.b, module.scale)
    (rank, columns), height = a.shape[-2:], b.shape[-2]
    counts = math.prod(a.shape[:-2]), math.prod(b.shape[:-2])
    if min(counts) not in (1, max(counts)):
        raise a.misshapen(list(b.shape))

    def rows(start: int, stop: int) -> Floats:
        total = np.zeros((stop - start, columns), np.float32)
        for matrix in range(start // height, -(-stop // height)):
            first, last = max(start - matrix * height, 0), min(stop - matrix * height, height)
            in_a, in_b = matrix % counts[0] * rank, matrix % counts[1] * height
            right, left = a.read_floats(in_a, in_a + rank), b.read_floats(in_b + first, in_b + last)
            part = total[matrix * height + first - start :][: last - first]
            for term in range(rank):
                part += left[:, term, None] * right[term]
        return total

    stack = (max(counts),) if len(a.shape) > 2 else ()
    return _computed(b.label, (*stack, height, columns), rows)
