"""Tiny models on disk with transformers' logits for them, and a ring to run them on."""

import copy
import tempfile
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch

from pipeline import ContextParams
from pipeline.batch import Batch, Excess, Span
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.shard import Backends, ModelShard
from tests import gguf_pins, tiny_models

TOKENS = np.random.default_rng(0).integers(0, 288, 150).tolist()
FORMS = ("safetensors", "sharded", "gguf", "split")

_folder = tempfile.TemporaryDirectory()  # lasts as long as the process


class Model:
    """A ring without sockets: a shard for each range between the cuts, or each assignment."""

    def __init__(self, path, cuts=(), quant=None, cache_type="f32", assignments=(), **options):
        checkpoint = open_checkpoint(str(path))
        backends = Backends(ContextParams(model=path, **{"threads": 1, **options}))
        edges = [0, *cuts, checkpoint.config.layers]
        parts = assignments or [range(*pair) for pair in pairwise(edges)]
        self.shards = [ModelShard(checkpoint, backends, part, quant, cache_type) for part in parts]
        self.ends = self.shards[0].load_ends()
        rope = getattr(checkpoint.config.blocks[0].mixer, "rope", None)
        self.excess = rope.excess(len(TOKENS), len(TOKENS)) if rope else 0  # as for one pass

    def run(self, *parts, released=()):
        """Each part is (sequence, start, tokens). Returns the logits of all their rows."""
        spans = tuple(Span(seq, start, len(tokens), len(tokens)) for seq, start, tokens in parts)
        ids = tuple(token for *_, tokens in parts for token in tokens)
        batch = Batch(0, spans, released, ids=ids)
        return self.ends.logits(self.forward(batch, self.ends.embed(ids)))

    def forward(self, batch, x):
        excess = tuple(Excess(span.sequence, self.excess) for span in batch.spans if self.excess)
        batch = batch._replace(rope_excess=excess)
        for lap in range(self.shards[0].laps):
            for shard in self.shards:
                x = shard.forward(batch._replace(lap=lap), x)
        return x

    def logits(self, tokens=TOKENS, chunk=1000):
        starts = range(0, len(tokens), chunk)
        return np.concatenate([self.run((0, at, tokens[at : at + chunk])) for at in starts])


@cache
def built(variant):
    """Shared between tests, so leave it unchanged."""
    return tiny_models.build(variant)


@cache
def saved(variant, form="safetensors"):
    """The path of a variant in one of FORMS. Shared as well."""
    model, at = built(variant), Path(_folder.name, variant, form)
    if form in ("safetensors", "sharded"):
        return tiny_models.save_safetensors(model, at, "60KB" if form == "sharded" else None)
    split = 9 if form == "split" else 0
    return gguf_pins.save(variant, model, at / "misleading-gemma.gguf", split_max_tensors=split)


def reference_logits(model, tokens=TOKENS):
    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


@cache
def expected(variant, form="safetensors"):
    """transformers' logits for TOKENS, from the model that the file in that form describes."""
    if form == "safetensors":
        return reference_logits(built(variant))
    if form != "sharded" and _as_in_gguf(variant) is not built(variant):
        return reference_logits(_as_in_gguf(variant))
    return expected(variant)


def dequantised(variant, quant):
    """The transformers model of the GGUF, with the weights that it has under `--quant`."""
    return gguf_pins.round_weights(variant, copy.deepcopy(_as_in_gguf(variant)), quant.upper())


@cache
def expected_with_quant(variant, quant):
    return reference_logits(dequantised(variant, quant))


def with_rounded_inputs(model):
    """Makes a dense model round what it multiplies by each matrix, as our kernels do.

    Each block of 32 values gets 8 bits, under a scale that also fits the sum of each pair.
    """

    def round_input(_, inputs):
        blocks = inputs[0].unflatten(-1, (-1, 32))
        sums = blocks.unflatten(-1, (-1, 2)).sum(-1)
        largest = torch.cat([blocks, sums], -1).abs().amax(-1, keepdim=True)
        return ((blocks * (127 / largest)).round() * (largest * (1 / 127))).flatten(-2)

    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(round_input)
    return model


def typical_error(got, wanted):
    """The median of the rows' relative errors. A rounding may send a few tokens far astray."""
    return np.median(np.linalg.norm(got - wanted, axis=1) / np.linalg.norm(wanted, axis=1))


@cache
def _as_in_gguf(variant):
    lost = getattr(tiny_models.FAMILIES[variant], "LOST_IN_GGUF", {}).get(variant)
    return tiny_models.build(variant, **lost) if lost else built(variant)
