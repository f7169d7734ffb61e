"""Text that is encoded in pieces gets the ids of the whole."""

import io
import random
from pathlib import Path

import pytest
import sentencepiece
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from pipeline.errors import InputError
from pipeline.model.tokenizer import interface
from pipeline.model.tokenizer.interface import MAX_UNBROKEN, TooManyTokensError, encode_in_pieces

WORDS = Path(interface.__file__).read_text().split()
RUNS = [" ", "\n", " \n", "\t", "a", "ab", "1", "07", ".", "=-", "字", "e\u0301", "🧬", "'s", "<s>"]
LLAMA_3 = (
    r"'s|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def mixed_text(seed):
    draw = random.Random(seed)
    return "".join(
        draw.choice(WORDS) + " " * draw.randrange(2)
        if draw.random() < 0.6
        else draw.choice(RUNS) * draw.choice([1, 2, 3, 10, draw.randrange(200)])
        for _ in range(300)
    )


def library(pre_tokenizer, normalizer=None):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.normalizer = pre_tokenizer, normalizer
    options = {"special_tokens": ["<s>"], "max_token_length": 16, "show_progress": False}
    trainer = trainers.BpeTrainer(vocab_size=600, **options)
    tokenizer.train_from_iterator(map(mixed_text, range(3)), trainer)
    return lambda text: tokenizer.encode(text).ids


def sentence_pieces(**options):
    model, lines = io.BytesIO(), "".join(map(mixed_text, range(3))).splitlines()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, model_type="bpe", vocab_size=600,
        byte_fallback=True, minloglevel=2, num_threads=1, **options
    )  # fmt: skip
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode


SPLIT = pre_tokenizers.Split(Regex(LLAMA_3), "isolated")
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
KINDS = {
    "gpt-2": lambda: library(pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "llama 3": lambda: library(pre_tokenizers.Sequence([SPLIT, BYTES]), normalizers.NFC()),
    "no words": lambda: library(pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "squeezed spaces": sentence_pieces,
    "kept spaces": lambda: sentence_pieces(
        remove_extra_whitespaces=False, normalization_rule_name="identity"
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_ids_are_those_of_the_whole_text(kind, monkeypatch):
    monkeypatch.setattr(interface, "_PIECE", 100)
    monkeypatch.setattr(interface, "_CONTEXT", 64)
    encode, lengths = KINDS[kind](), []

    def noting(text):
        lengths.append(len(text))
        return encode(text)

    for text in map(mixed_text, range(15)):
        assert encode_in_pieces(noting, text) == encode(text)
        assert max(lengths) < len(text) / 2
        lengths.clear()


def test_it_stops_soon_after_the_most_that_is_wanted():
    lengths = []

    def encode(text):
        lengths.append(len(text))
        return list(text.encode())

    with pytest.raises(TooManyTokensError):
        encode_in_pieces(encode, "many words " * 700_000, 20_000)
    assert sum(lengths) < 30_000
    with pytest.raises(TooManyTokensError):
        encode_in_pieces(encode, "a" * MAX_UNBROKEN + " b", 20_000)
    assert max(lengths) < 10_000
    assert len(encode_in_pieces(encode, "a" * MAX_UNBROKEN)) == MAX_UNBROKEN
    with pytest.raises(InputError, match="without the end of a word"):
        encode_in_pieces(encode, "a" * 7_000_000)
    with pytest.raises(TooManyTokensError):
        encode_in_pieces(encode, "a" * 7_000_000, 20_000)
    assert max(lengths) == MAX_UNBROKEN
