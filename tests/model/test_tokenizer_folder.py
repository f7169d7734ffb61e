"""Tokenizers trained here, held to the libraries that trained them, from a folder and from GGUF."""

import io
import json
import random
from types import SimpleNamespace

import pytest
import sentencepiece
import tokenizers
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from pipeline.engine.output.grammar import Grammars, json_rule
from pipeline.errors import InputError
from pipeline.model.tokenizer import load_tokenizer
from tests.tiny_models import encode_chat

COMMON = ["the", "then", "other", "cat", "at", "é", "12", ".", " ", " ", "  ", "   ", "<tool>"]
RARE = ["\n", "\r\n", "\t", "\0", "🦙", "中", "e\u0301", "\xa0", "<", "<0x41>", "Q"]
MERGE_WITHOUT_A_TOKEN = {"type": "BPE", "vocab": {"a": 0}, "merges": ["a a"]}
CHAT = [{"role": "user", "content": "cat"}]


def texts(fragments, count, seed):
    rng = random.Random(seed)
    return ["".join(rng.choices(fragments, k=rng.randrange(12))) for _ in range(count)]


CORPUS = texts(COMMON, 500, seed=0)
ODD = texts(COMMON + RARE, 300, seed=1)


def load(folder=None, files=None, metadata=None):
    for name, content in (files or {}).items():
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        (folder / name).write_bytes(data)
    checkpoint = SimpleNamespace(
        name="tiny",
        config=SimpleNamespace(vocabulary=1000),
        gguf_metadata=metadata,
        side_file=lambda name: folder / name if (folder / name).exists() else None,
    )
    return load_tokenizer(checkpoint)


def output(tokenizer, tokens):
    return b"".join(map(tokenizer.token_bytes, tokens)).decode()


@pytest.fixture(scope="module")
def spm():
    """A SentencePiece model with Llama's settings."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=330,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        user_defined_symbols=["<tool>"],
        num_threads=1,
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def gguf_keys(spm, **changes):
    pieces = ModelProto.FromString(spm.serialized_model_proto()).pieces
    values = {
        "model": "llama",
        "tokens": [piece.piece for piece in pieces],
        "scores": [piece.score for piece in pieces],
        "token_type": [piece.type for piece in pieces],
        "bos_token_id": 1,
        "eos_token_id": 2,
    } | changes
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


@pytest.fixture
def bpe():
    """A byte-level BPE whose ids 0 and 1 are <s> and </s>."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=290,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(CORPUS, trainer)
    backend.add_tokens(["<é think>"])
    return backend


def as_files(backend, **options):
    return {"tokenizer.json": backend.to_str().encode(), "tokenizer_config.json": options}


def test_tokenizer_model_equals_sentencepiece(tmp_path, spm):
    tokenizer = load(tmp_path, {"tokenizer.model": spm.serialized_model_proto()})
    assert (tokenizer.bos, tokenizer.end_tokens, tokenizer.adds_space_prefix) == (1, {2}, True)
    for text in ODD:
        assert tokenizer.encode(text) == [1, *spm.encode(text)]
        assert output(tokenizer, tokenizer.encode(text)) == (text and " " + text)


def test_gguf_equals_sentencepiece(spm):
    tokenizer = load(metadata=gguf_keys(spm))
    assert (tokenizer.bos, tokenizer.end_tokens, tokenizer.adds_space_prefix) == (1, {2}, True)
    for text in (text.replace("<tool>", "") for text in ODD):
        assert tokenizer.encode(text) == [1, *spm.encode(text)]
        assert output(tokenizer, tokenizer.encode(text)) == (text and " " + text)
    cat, tool = spm.encode("cat"), spm.piece_to_id("<tool>")
    assert tokenizer.encode("cat</s>cat<tool>", False) == [*cat, 2, *cat, tool]
    assert output(tokenizer, [0, 1, tool, 2, 999]) == "<tool>"


@pytest.mark.parametrize("source", ["tokenizer.model", "gguf", "tokenizer.json"])
def test_a_schema_is_enforced_on_each_source(tmp_path, spm, bpe, source):
    if source == "gguf":
        tokenizer = load(metadata=gguf_keys(spm))
    elif source == "tokenizer.model":
        tokenizer = load(tmp_path, {source: spm.serialized_model_proto()})
    else:
        tokenizer = load(tmp_path, as_files(bpe))  # which names no end token
    value = {"the cat": ["é 🦙 <s> <tool>", 12]}
    grammar = Grammars(tokenizer).compile(f"start: {json_rule({'const': value})}")
    for seed in range(5):
        cursor, tokens, rng = grammar.cursor(), [], random.Random(seed)
        while not cursor.complete:
            tokens.append(cursor.pick(lambda mask, rng=rng: int(rng.choice(mask.nonzero()[0]))))
            cursor.advance(tokens[-1])
        assert json.loads(output(tokenizer, tokens)) == value


def test_gguf_without_a_space_prefix(spm):
    tokenizer = load(metadata=gguf_keys(spm, add_space_prefix=False))
    assert not tokenizer.adds_space_prefix
    assert tokenizer.encode(" cat", False) == spm.encode("cat")


def test_gguf_padded_with_unknown_and_repeated_pieces(spm):
    metadata = gguf_keys(spm)
    metadata["tokenizer.ggml.tokens"] += ["[PAD330]", "<s>", ""]
    metadata["tokenizer.ggml.scores"] += [0.0] * 3
    metadata["tokenizer.ggml.token_type"] += [2, 5, 1]
    tokenizer = load(metadata=metadata)
    assert tokenizer.encode("<s>the cat", False) == [1, *spm.encode("the cat")]
    assert output(tokenizer, [330, 331, 332]) == ""


@pytest.mark.parametrize(("legacy", "expected"), [(True, " cat cat"), (False, " catcat")])
def test_legacy_puts_a_space_after_special_tokens(tmp_path, spm, legacy, expected):
    files = {"tokenizer.model": spm.serialized_model_proto()}
    tokenizer = load(tmp_path, files | {"tokenizer_config.json": {"legacy": legacy}})
    assert output(tokenizer, tokenizer.encode("cat</s>cat")) == expected


def test_tokens_added_to_tokenizer_model(tmp_path, spm):
    added = {"330": {"content": "<e>"}, "331": {"content": "<e>>", "lstrip": True, "rstrip": True}}
    options = {"added_tokens_decoder": added, "eos_token": "<e>", "add_bos_token": False}
    files = {"tokenizer.model": spm.serialized_model_proto(), "tokenizer_config.json": options}
    tokenizer = load(tmp_path, files)
    assert tokenizer.encode("cat <e>> \n<e>") == [*spm.encode("cat"), 331, 330]
    assert output(tokenizer, [330, 331]) == "<e>>"
    assert tokenizer.end_tokens == {330}


def test_tokens_added_in_the_older_layout(tmp_path, spm):
    files = {
        "tokenizer.model": spm.serialized_model_proto(),
        "added_tokens.json": {"<e>": 330},
        "special_tokens_map.json": {"eos_token": {"content": "<e>"}},
    }
    tokenizer = load(tmp_path, files)
    assert (tokenizer.encode("<e>"), tokenizer.end_tokens) == ([1, 330], {330})


def test_byte_level_json_and_its_gguf_equal_the_library(tmp_path, bpe):
    names = [bpe.id_to_token(token) for token in range(bpe.get_vocab_size())]
    values = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": names,
        "token_type": [3, 3, *[1] * (len(names) - 3), 4],
        "merges": [" ".join(pair) for pair in json.loads(bpe.to_str())["model"]["merges"]],
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    for tokenizer in (load(tmp_path, as_files(bpe)), load(metadata=metadata)):
        assert (tokenizer.bos, tokenizer.adds_space_prefix) == (None, False)
        for text in ODD:
            tokens = tokenizer.encode(f"<s>{text}<é think>")
            assert tokens == bpe.encode(f"<s>{text}<é think>").ids
            assert output(tokenizer, [*tokens, 999]) == f"{text}<é think>"


def test_sentencepiece_spelling_in_json(tmp_path):
    names = ["▁", "a", "▁a", "<0xC3>", "<0xA9>"]
    ids = {name: token for token, name in enumerate(names)}
    backend = tokenizers.Tokenizer(models.BPE(ids, [("▁", "a")], byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    tokenizer = load(tmp_path, as_files(backend))
    pieces = [tokenizer.token_bytes(token) for token in tokenizer.encode("a é")]
    assert pieces == [b" a", b" ", b"\xc3", b"\xa9"]
    assert tokenizer.adds_space_prefix


@pytest.mark.parametrize(
    ("template", "options", "before", "after"),
    [
        ("<s> $A", {}, [0], []),
        ("<s> $A </s>", {}, [0], [1]),
        ("$A </s>", {}, [], [1]),
        ("<s> $A", {"add_bos_token": False}, [], []),
        ("$A", {"add_bos_token": True, "bos_token": "<s>"}, [0], []),
    ],
)
def test_bos_and_eos_follow_the_folder(tmp_path, bpe, template, options, before, after):
    plain = bpe.encode("the cat").ids
    special = [("<s>", 0), ("</s>", 1)]
    bpe.post_processor = processors.Sequence(
        [processors.ByteLevel(), processors.TemplateProcessing(template, special_tokens=special)]
    )
    tokenizer = load(tmp_path, as_files(bpe, **options))
    assert tokenizer.encode("the cat") == before + plain + after
    assert tokenizer.encode("the cat", add_special=False) == plain
    assert tokenizer.bos == (0 if before else None)


def test_stored_truncation_and_padding_are_ignored(tmp_path, bpe):
    expected = bpe.encode("the cat at 12").ids
    bpe.enable_truncation(2)
    bpe.enable_padding(length=50)
    assert load(tmp_path, as_files(bpe)).encode("the cat at 12") == expected


def test_settings_add_tokens_and_end_tokens(tmp_path, bpe):
    size = bpe.get_vocab_size()
    added = {str(size): {"content": "<new>", "special": False}}
    files = as_files(bpe, added_tokens_decoder=added, eos_token="<é think>") | {
        "generation_config.json": {"eos_token_id": [5, 6]},
        "config.json": {"eos_token_id": 1},
    }
    tokenizer = load(tmp_path, files)
    assert tokenizer.end_tokens == {1, 5, 6, size - 1}
    assert tokenizer.encode("<new><é think>") == [size, size - 1]
    assert output(tokenizer, [size, size - 1]) == "<new>"


def test_where_the_chat_template_comes_from(tmp_path, bpe):
    named = [{"name": "rag", "template": "no"}, {"name": "default", "template": "{{ bos_token }}1"}]
    files = as_files(bpe, chat_template=named, bos_token={"content": "<s>"})
    assert load(tmp_path, files).render_chat(CHAT) == "<s>1"
    assert load(tmp_path, {"chat_template.jinja": b"{{ bos_token }}2"}).render_chat(CHAT) == "<s>2"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_changes_nothing(tmp_path, bpe, encoding):
    files = as_files(bpe, bos_token="<s>", chat_template="\ufeff{{ bos_token }}é")
    texts = {
        name: bpe.to_str() if name == "tokenizer.json" else json.dumps(files[name])
        for name in files
    }
    copied = load(tmp_path, {name: text.encode(encoding) for name, text in texts.items()})
    assert copied.render_chat(CHAT) == "<s>é"
    tokenizer = load(tmp_path, {"chat_template.jinja": "{{ bos_token }}\r\né".encode(encoding)})
    assert tokenizer.render_chat(CHAT) == "<s>\né"
    assert tokenizer.encode("the cat é") == bpe.encode("the cat é").ids


def test_a_broken_template_leaves_raw_text_usable(tmp_path, bpe):
    tokenizer = load(tmp_path, as_files(bpe, chat_template="{% if %}"))
    assert tokenizer.encode("cat") == bpe.encode("cat").ids
    with pytest.raises(InputError, match="chat template failed"):
        encode_chat(tokenizer, CHAT)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenizer.json", b'{"model": ', "tokenizer.json is not valid"),
        ("tokenizer.json", {"model": MERGE_WITHOUT_A_TOKEN}, "tokenizer.json is not valid"),
        ("tokenizer_config.json", b"{", "tokenizer_config.json is not valid JSON"),
        ("tokenizer_config.json", [], "does not hold a JSON object"),
        ("tokenizer_config.json", {"eos_token": 2}, "2 where a token belongs"),
        ("tokenizer_config.json", {"add_bos_token": "no"}, "must be true or false"),
        ("tokenizer_config.json", {"add_bos_token": True}, "no known bos_token"),
        ("tokenizer_config.json", {"added_tokens_decoder": {"1": {}}}, "malformed"),
        ("added_tokens.json", {"<new>": 900}, "the id 900"),
        ("generation_config.json", {"eos_token_id": "2"}, "eos_token_id in generation_config"),
    ],
)
def test_a_bad_file_is_refused_by_cause(tmp_path, bpe, name, content, cause):
    with pytest.raises(InputError, match=f"tiny: .*{cause}"):
        load(tmp_path, as_files(bpe) | {name: content})


def test_other_folders_are_refused_by_cause(tmp_path, bpe, spm):
    with pytest.raises(InputError, match="neither"):
        load(tmp_path)
    for data in (b"", b"IQ== 0\nIg== 1\n", spm.serialized_model_proto()[:1000]):
        with pytest.raises(InputError, match=r"tokenizer\.model is"):
            load(tmp_path, {"tokenizer.model": data})
    bpe.decoder = decoders.WordPiece()
    with pytest.raises(InputError, match="WordPiece"):
        load(tmp_path, as_files(bpe))
