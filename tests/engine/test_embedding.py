"""Ring.embed and Ring.rerank, held to transformers."""

import json
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
import torch
import transformers

from pipeline import InputError, Ring
from pipeline.cluster.plan import Planner
from pipeline.model.encoder.bert_files import open_bert
from tests import encoder_models, tiny_models
from tests.encoder_models import TEXTS, unit

LONG = "some words " * 30
PROMPTS = {"config_sentence_transformers": {"prompts": {"query": "ask ", "passage": "tell "}}}


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, atol=2e-5)


@pytest.mark.parametrize(
    ("family", "backend"), [("bert", "native"), ("xlm-roberta", "native"), ("bert", "torch")]
)
def test_an_encoders_vectors_are_those_of_transformers(tmp_path, family, backend):
    rows = encoder_models.encoder(tmp_path, family)
    with Ring(tmp_path, backend=backend, threads=1) as ring:
        got = ring.embed([*TEXTS, LONG], truncate=True)
    assert_close(got, [unit(rows(text).mean(0)) for text in [*TEXTS, LONG]])


@pytest.mark.parametrize("quant", [None, "q8_0"])
def test_a_vector_depends_on_no_neighbour_and_no_thread(tmp_path, quant):
    rows, texts = encoder_models.encoder(tmp_path), TEXTS * 30
    with (
        Ring(tmp_path, threads=1, quant=quant) as one,
        Ring(tmp_path, threads=3, quant=quant and "q4_0") as many,  # which also means 8 bits
    ):
        alone = np.array([one.embed(text) for text in TEXTS] * 30)
        with ThreadPoolExecutor(2) as pool:
            forwards, backwards = pool.map(many.embed, [texts, texts[::-1]])
    np.testing.assert_array_equal(forwards, alone)
    np.testing.assert_array_equal(backwards[::-1], alone)
    assert alone[0] @ unit(rows(TEXTS[0]).mean(0)) > 0.999


@pytest.mark.parametrize("family", ["bert", "xlm-roberta"])
def test_a_rerankers_scores_are_those_of_transformers(tmp_path, family):
    logit = encoder_models.encoder(tmp_path, family, scores=True)
    with Ring(tmp_path, threads=1) as ring:
        for query in "a cat", LONG[:-30]:
            expected = [1 / (1 + np.exp(-logit(query, text)[0])) for text in [*TEXTS[:2], LONG]]
            assert_close(ring.rerank(query, [*TEXTS[:2], LONG], truncate=True), expected)
        with pytest.raises(InputError, match="document 1 is too long"):
            ring.rerank("a", ["b", LONG])
        with pytest.raises(InputError, match="is a reranker"):
            ring.embed("a")


def test_pooling_dense_layers_and_prompts_are_the_models_own(tmp_path):
    modes = "cls_token", "max_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"
    pooling = {f"pooling_mode_{mode}": True for mode in modes} | {"include_prompt": False}
    rows = encoder_models.encoder(tmp_path, modules=(pooling, "Dense"), **PROMPTS)
    dense = encoder_models.add_dense(tmp_path, 9, 5 * 64)
    with Ring(tmp_path, threads=1) as ring:
        for name, prompt, skipped in (None, "", 0), ("query", "ask ", 4), ("document", "tell ", 5):
            x = rows(prompt + "two cats")[skipped:]
            weighted = np.average(x, 0, skipped + 1 + np.arange(len(x)))
            pooled = np.concatenate([x[0], x.max(0), x.sum(0) / len(x) ** 0.5, weighted, x[-1]])
            assert_close(ring.embed("two cats", prompt_name=name), dense(pooled))
        assert_close(ring.embed("a", dimensions=4), ring.embed("a")[:4])


def test_a_gguf_gives_the_vectors_of_its_folder(tmp_path):
    rows = encoder_models.encoder(tmp_path / "bert")
    with Ring(encoder_models.as_gguf(tmp_path / "bert", tmp_path / "bert.gguf")) as ring:
        assert_close(ring.embed(TEXTS), [unit(rows(text).mean(0)) for text in TEXTS])


def test_bad_input_is_named(tmp_path):
    encoder_models.encoder(tmp_path, sentence_bert_config={"max_seq_length": 10})
    with Ring(tmp_path, threads=1) as ring:
        for texts, options, problem in [
            (["a", "abcdefghi"], {}, "input 1 is too long: .* takes 10 tokens"),
            (["a " * 10**6], {}, "2000000 characters is too long"),
            ([[0, 9999]], {}, "9999 is not a token id"),
            ([[]], {}, "input 0 is empty"),
            ([None], {}, "text or a list of token ids"),
            (["\ud800"], {}, "not valid Unicode"),
            (["a"], {"dimensions": 65}, "from 1 to 64"),
            (["a"], {"prompt_name": "poem"}, "no prompt named 'poem'"),
        ]:
            with pytest.raises(InputError, match=problem):
                ring.embed(texts, **options)
        cut = ring.embed(["a " * 10**6, "a " * 8], truncate=True)
        np.testing.assert_array_equal(cut[0], cut[1])
        for truncate in False, True:  # its tokens fit, however many its characters are
            sparse = ring.embed((one for one in [" " * 5000 + "a", "a"]), truncate=truncate)
            np.testing.assert_array_equal(sparse[0], sparse[1])
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("pipeline.engine.api.embedding._MOST_CHARACTERS", 4500)
            with pytest.raises(InputError, match="first 4500 characters are only 0 tokens"):
                ring.embed(" " * 5000 + "a", truncate=True)
        with pytest.raises(InputError, match="only embeds or reranks"):
            ring.generate("a")
    for options, named in ({"local": 2}, "no workers"), ({"lora": tmp_path}, "no --lora"):
        with pytest.raises(InputError, match=named):
            Ring(tmp_path, **options)


@pytest.mark.parametrize(
    ("file", "change", "named"),
    [
        ("config", {"position_embedding_type": "relative_key"}, "not absolute"),
        ("config", {"model_type": "mpnet"}, "architecture 'mpnet'"),
        ("config", {"num_hidden_layers": 1}, r"the tensors blk\.1\."),
        ("config", {"num_hidden_layers": 3}, r"lacks blk\.2\."),
        ("config", {"intermediate_size": 32}, "the config implies"),
        ("1_Pooling/config", {"pooling_mode": "median"}, "the pooling 'median'"),
        ("modules", [{"path": "", "type": "custom.Transformer"}], "module 'custom.Transformer'"),
    ],
)
def test_what_cannot_be_computed_is_refused_by_name(tmp_path, file, change, named):
    encoder_models.encoder(tmp_path)
    values = json.loads((path := tmp_path / f"{file}.json").read_text())
    path.write_text(json.dumps(values + change if file == "modules" else values | change))
    with pytest.raises(InputError, match=named):
        open_bert(str(tmp_path))


def test_only_the_result_grows_with_the_number_of_texts(tmp_path):
    encoder_models.encoder(tmp_path)
    with Ring(tmp_path, threads=1) as ring:
        ring.embed("a")
        peaks = []
        for texts in [TEXTS[-1]] * 200, [TEXTS[-1]] * 1200:
            tracemalloc.start()
            size = ring.embed(texts).nbytes
            peaks.append(tracemalloc.get_traced_memory()[1] - size)
            tracemalloc.stop()
    assert peaks[1] < peaks[0] + 100_000


def test_an_encoder_runs_beside_the_model_in_memory_that_the_plan_leaves(
    tmp_path, tiny, alone, monkeypatch
):
    rows, reserved, reserve = encoder_models.encoder(tmp_path), [], Planner.reserve
    monkeypatch.setattr(
        Planner, "reserve", lambda *a: (reserve(*a), reserved.append(a[0].reserved))
    )
    with Ring(tiny, encoder=tmp_path, threads=1) as ring:
        reply = ring.stream("hello", max_tokens=30, temp=0)
        assert_close(ring.embed("a cat"), unit(rows("a cat").mean(0)))
        assert reply.result().text == alone.generate("hello", max_tokens=30, temp=0).text
    assert reserved[-1] > (tmp_path / "model.safetensors").stat().st_size
    with pytest.raises(InputError, match="makes no embeddings"):
        alone.embed("a")


@pytest.mark.parametrize("pooling", ["lasttoken", "mean"])
def test_a_decoders_vectors_are_those_of_transformers_on_any_ring(tmp_path, pooling):
    rows, texts = encoder_models.decoder(tmp_path, pooling, **PROMPTS), [*TEXTS, LONG] * 2
    with Ring(tmp_path, threads=1, cache_type="f32") as ring:
        alone = np.array([ring.embed(text, prompt_name="query") for text in texts])
        with pytest.raises(InputError, match="only makes embeddings"):
            ring.generate("a")
    pool = (lambda x: x[-1]) if pooling == "lasttoken" else (lambda x: x.mean(0))
    assert_close(alone, [unit(pool(rows(f"ask {text}"))) for text in texts])
    shape = {"chunk_size": 50, "parallel": 3, "prefix_cache": "on"}
    shape["tensor_parallel"] = 1 if pooling == "lasttoken" else 2
    with Ring(tmp_path, local=2, threads=1, cache_type="f32", **shape) as ring:
        np.testing.assert_array_equal(ring.embed(texts, prompt_name="query"), alone)


def test_a_decoder_that_may_attend_both_ways_is_refused(tmp_path):
    encoder_models.decoder(tmp_path)
    values = json.loads((path := tmp_path / "config.json").read_text())
    for change in {"use_bidirectional_attention": True}, {"auto_map": {"AutoModel": "own.Model"}}:
        path.write_text(json.dumps(values | change))
        with pytest.raises(InputError, match=next(iter(change))):
            Ring(tmp_path).embed("a")


def test_a_decoders_gguf_says_how_it_pools(tmp_path, monkeypatch):
    def finish(writer, path, finish=tiny_models.finish):
        writer.add_pooling_type(gguf.PoolingType.LAST)
        return finish(writer, path)

    monkeypatch.setattr(tiny_models, "finish", finish)
    model = tiny_models.build("qwen3", tie_word_embeddings=True)
    with Ring(tiny_models.save_gguf(model, tmp_path / "e.gguf"), cache_type="f32") as ring:
        got = ring.embed([[5, 6, 7]], dimensions=20)[0]
    assert_close(got, unit(model.model(torch.tensor([[5, 6, 7]]))[0][0, -1, :20].detach().numpy()))


PASSAGES = ["Berlin has 3.5 million inhabitants.", "Naïve cafés, 日本語 and 😀.", "Wet " * 200]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
def test_a_real_embedder(name):
    given = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name).requires_grad_(False)
    expected = [model(**given(text, return_tensors="pt"))[0][0].mean(0) for text in PASSAGES]
    with Ring(name, threads=1) as ring:
        assert_close(ring.embed(PASSAGES), [unit(one.numpy()) for one in expected])


@pytest.mark.slow
def test_a_real_reranker():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How many people live in Berlin?"
    given = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    expected = [model(**given(query, text, return_tensors="pt"))[0].item() for text in PASSAGES]
    with Ring(name, threads=1) as ring:
        np.testing.assert_allclose(ring.rerank(query, PASSAGES), expected, atol=1e-4)
