"""Every family against transformers, and against itself however the work is cut."""

import itertools
from functools import cache

import numpy as np
import pytest
import torch

from pipeline.batch import Batch, Commit, Span
from pipeline.kernels.interface import PAGE_TOKENS
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.families import all_readers
from pipeline.model.files.reader import Gguf
from tests import gguf_pins, tiny_models
from tests.in_process import (
    FORMS,
    TOKENS,
    Model,
    dequantised,
    expected,
    expected_with_quant,
    saved,
    typical_error,
    with_rounded_inputs,
)
from tests.layer_dumps import dump, load

CHUNK = PAGE_TOKENS  # also the chunk of transformers' delta nets

variants = pytest.mark.parametrize("variant", tiny_models.VARIANTS)
dense_variants = pytest.mark.parametrize("variant", ["llama-bias", "mistral", "qwen3"])
quants = pytest.mark.parametrize("quant", ["q8_0", "q4_0"])


def cases(name, values, slow):
    """Every variant with each value. With a `slow` value, most variants run only with --all."""

    def case(variant, value):
        is_slow = value in slow and variant not in tiny_models.ONE_OF_EACH_KIND
        return pytest.param(variant, value, marks=[pytest.mark.slow] if is_slow else [])

    pairs = itertools.product(tiny_models.VARIANTS, values)
    return pytest.mark.parametrize(("variant", name), [case(*pair) for pair in pairs])


variants_and_backends = cases("backend", ["native", "torch"], slow=["torch"])


def assert_close(got, wanted):
    np.testing.assert_allclose(got, wanted, atol=5e-4, equal_nan=False)


def assert_within_eight_bit_rounding(variant, got, wanted):
    """Rounding the activations may cost about what rounding the weights costs transformers."""
    of_weights = typical_error(expected_with_quant(variant, "q8_0"), expected(variant, "gguf"))
    assert typical_error(got, wanted) < 1.75 * of_weights


def every_cut(variant):
    """As many ranks as can be, so that a hybrid has some with no attention."""
    config = open_checkpoint(str(saved(variant))).config
    return [cut for cut in range(1, config.layers) if cut not in config.illegal_cuts]


@cache
def whole(variant):
    return Model(saved(variant)).logits()


def check(variant, backend, got, rows):
    """The logits of these positions are transformers', and on native exactly those of one pass."""
    assert_close(got, expected(variant)[rows])
    if backend == "native":
        np.testing.assert_array_equal(got, whole(variant)[rows])


@cases("form", FORMS, slow=["sharded", "split"])
def test_each_form_of_file_matches_transformers(variant, form):
    backend = "torch" if form in ("sharded", "split") else "native"
    assert_close(Model(saved(variant, form), backend=backend).logits(), expected(variant, form))


@variants_and_backends
def test_cut_at_every_layer_with_prompts_around_a_chunk(variant, backend):
    model = Model(saved(variant), every_cut(variant), backend=backend)
    for sequence, length in enumerate([1, CHUNK - 1, CHUNK, CHUNK + 1]):
        steps = [(0, length), (length, length + 1), (length + 1, length + 4)]
        got = [model.run((sequence, start, TOKENS[start:stop])) for start, stop in steps]
        check(variant, backend, np.concatenate(got), slice(length + 4))


@variants_and_backends
def test_batched_equals_alone(variant, backend):
    model = Model(saved(variant), [1], backend=backend, threads=2 if backend == "native" else 1)
    first = model.run((7, 0, TOKENS[:30:-1]), (0, 0, TOKENS[:70]), (3, 0, TOKENS[:1]))
    check(variant, backend, first[119:], [*range(70), 0])
    second = model.run((3, 1, TOKENS[1:80]), (7, 119, TOKENS[:5]), (0, 70, TOKENS[70:71]))
    check(variant, backend, np.delete(second, range(79, 84), axis=0), [*range(1, 80), 70])


@variants_and_backends
def test_rewound_equals_never_advanced(variant, backend):
    model, start = Model(saved(variant), [2], backend=backend), 0
    for stop, wrong in (1, 3), (CHUNK - 4, 80), (CHUNK, 1), (CHUNK + 1, 2), (len(TOKENS), 0):
        got = model.run((0, start, TOKENS[start:stop] + TOKENS[::-1][:wrong]))
        check(variant, backend, got[: stop - start], slice(start, stop))
        start = stop


@variants
@pytest.mark.slow_unless(variant=tiny_models.ONE_OF_EACH_KIND)
def test_saved_state_goes_on_under_another_split(variant):
    source, target = Model(saved(variant)), Model(saved(variant), every_cut(variant))
    batch = Batch(0, (Span(0, 0, 110, 0),), commits=(Commit(0, 97),), ids=tuple(TOKENS[:110]))
    source.forward(batch, source.ends.embed(batch.ids))
    dumps = dump(source.shards[0], 0)
    assert {load(shard, 5, dumps) for shard in target.shards} == {110}
    check(variant, "native", target.run((5, 101, TOKENS[101:])), slice(101, None))


@variants
@quants
@pytest.mark.slow_unless(variant=tiny_models.ONE_OF_EACH_KIND)
def test_quantised_weights_match_transformers_on_the_dequantised_ones(variant, quant):
    got = Model(saved(variant, "gguf"), quant=quant, backend="torch").logits()
    assert_close(got, expected_with_quant(variant, quant))


@dense_variants
@quants
def test_native_products_match_transformers_once_it_rounds_their_inputs_too(variant, quant):
    """On short prompts, since one value that rounds the other way moves all later tokens."""
    prompts = np.reshape(TOKENS, (-1, 3)).tolist()
    model = Model(saved(variant, "gguf"), quant=quant)
    got = model.run(*((sequence, 0, prompt) for sequence, prompt in enumerate(prompts)))
    with torch.no_grad():
        wanted = with_rounded_inputs(dequantised(variant, quant))(torch.tensor(prompts)).logits
    assert typical_error(got, wanted.flatten(0, 1).numpy()) < 1e-5


@variants
@pytest.mark.slow_unless(variant=tiny_models.ONE_OF_EACH_KIND)
def test_quantised_native_logits_also_ignore_the_split_chunk_and_threads(variant):
    path, kinds = saved(variant, "gguf"), {"quant": "q8_0", "cache_type": "f16"}
    one_pass = Model(path, **kinds).logits()
    cut = Model(path, every_cut(variant), threads=3, **kinds).logits(chunk=CHUNK - 1)
    np.testing.assert_array_equal(cut, one_pass)
    assert_within_eight_bit_rounding(variant, cut, expected_with_quant(variant, "q8_0"))


@dense_variants
def test_the_same_with_four_bit_weights_and_an_eight_bit_cache(variant):
    path, kinds = saved(variant, "gguf"), {"quant": "q4_0", "cache_type": "q8_0"}
    one_pass = Model(path, **kinds).logits()
    for cuts, chunk, threads in ([1], 1, 2), ([1, 2], CHUNK + 1, 3):
        cut = Model(path, cuts, threads=threads, **kinds).logits(chunk=chunk)
        np.testing.assert_array_equal(cut, one_pass)
    assert_within_eight_bit_rounding(variant, one_pass, expected_with_quant(variant, "q4_0"))


def test_every_reader_has_a_tiny_model():
    pinned = {gguf_pins.load(variant)["architecture"] for variant in tiny_models.VARIANTS}
    assert pinned == {reader.name for reader in all_readers() if isinstance(reader, Gguf)}
    tested = {
        values["model_type"].removesuffix("_text") for values in tiny_models.VARIANTS.values()
    }
    read = {reader.name for reader in all_readers() if not isinstance(reader, Gguf)}
    # transformers cannot build these; test_layouts and test_moe_families have them.
    remote_code = {"phi3_v", "phi4mm", "kimi_k2"}
    assert tested == {name.removesuffix("_text") for name in read} - remote_code
