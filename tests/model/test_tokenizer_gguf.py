"""Tokenizers rebuilt from GGUF keys: small cases, and the public test files where they are."""

import logging
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from gguf import TokenType
from tokenizers import pre_tokenizers

from pipeline.errors import InputError
from pipeline.model.tokenizer import load_tokenizer
from pipeline.model.tokenizer.split_rules import SPLIT_RULES
from tests.tiny_models import encode_chat, read_gguf

ALPHABET = sorted(pre_tokenizers.ByteLevel.alphabet())
TO_LETTERS = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
EXTRA = {
    "ab": TokenType.NORMAL,
    "abc": TokenType.NORMAL,  # no merge makes it
    "</s>": TokenType.NORMAL,
    "<bos>": TokenType.CONTROL,
    "<eos>": TokenType.CONTROL,
    "<stop>": TokenType.CONTROL,
    "<|eot_id|>": TokenType.CONTROL,
    "<|im_end|>": TokenType.USER_DEFINED,
    "<é think>": TokenType.USER_DEFINED,
    "[PAD9]": TokenType.USER_DEFINED,
    "spare": TokenType.UNUSED,
}
ID = {name: token for token, name in enumerate([*ALPHABET, *EXTRA])}


def load(metadata, embeddings=10**6):
    config = SimpleNamespace(vocabulary=embeddings)
    return load_tokenizer(SimpleNamespace(name="m.gguf", config=config, gguf_metadata=metadata))


def keys(**changes):
    values = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": list(ID),
        "token_type": [1] * len(ALPHABET) + [int(kind) for kind in EXTRA.values()],
        "merges": ["a b"],
        "bos_token_id": ID["<bos>"],
        "eos_token_id": ID["<eos>"],
    } | changes
    return {f"tokenizer.ggml.{key}": value for key, value in values.items() if value is not None}


def words(rule, text):
    """The words that a rule cuts, seen through a vocabulary that can merge any run of the text."""
    letters = TO_LETTERS.pre_tokenize_str(text)[0][0]
    runs = {letters[a:b] for b in range(len(letters) + 1) for a in range(b - 1)}
    ordered = sorted(runs, key=lambda run: (len(run), run))
    merges = [f"{run[:cut]} {run[cut:]}" for run in ordered for cut in range(1, len(run))]
    names = ALPHABET + ordered
    tokenizer = load(keys(pre=rule, tokens=names, token_type=[1] * len(names), merges=merges))
    return "|".join(tokenizer.token_bytes(t).decode() for t in tokenizer.encode(text, False))


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("gpt-2", "I|'|M| myCat|'s| | 1234|!/|\n|(|x"),
        ("smollm", "I|'|M| myCat|'s|  |1|2|3|4|!/|\n|(|x"),
        ("llama-bpe", "I|'M| myCat|'s| | |123|4|!/\n|(x"),
        ("qwen2", "I|'M| myCat|'s| | |1|2|3|4|!/\n|(x"),
        ("deepseek-r1-qwen", "I|'M| myCat|'s| | |1|2|3|4|!/\n|(x"),
        ("tekken", "I|'M| my|Cat|'s| | |1|2|3|4|!/\n|(x"),
        ("gpt-4o", "I'M| my|Cat's| | |123|4|!/\n|(x"),
        ("minimax-m2", "I'M| my|Cat's| | |123|4|!/\n|(x"),
        ("tekken-num3", "I|'M| my|Cat|'s| | |1|234|!/\n|(x"),
        ("lfm2", "I|'M| myCat|'s| | |123|4|!/\n|(x"),
        ("hunyuan", "I|'M| myCat|'s| | |1|2|3|4|!/\n|(x"),
        ("hunyuan-dense", "I|'M| myCat|'s|  |123|4|!/\n|(x"),
        ("joyai-llm", "I|'M| myCat|'s|  |123|4|!/\n|(x"),
        ("falcon", "I|'|M| myCat|'|s| | |123|4|!/|\n|(|x"),
        ("deepseek-v3", "I|'M| myCat|'s|  |123|4|!/\n|(x"),
        ("deepseek-llm", "I|'|M| myCat|'|s|  |1234|!/|\n|(|x"),
        ("deepseek-coder", "I|'|M| myCat|'|s|  |1|2|3|4|!/|\n|(|x"),
    ],
)
def test_each_rule_cuts_its_own_words(rule, expected):
    assert words(rule, "I'M myCat's  1234!/\n(x") == expected


@pytest.mark.parametrize("rule", SPLIT_RULES)
def test_token_bytes_give_the_text_back(rule):
    tokenizer = load(keys(pre=rule))
    text = "".join(map(chr, range(0x100))) + " ab  中文 🦙\r\n<é think> "
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text))) == text.encode()
    assert not tokenizer.adds_space_prefix


def test_only_some_rules_take_whole_words_or_compose_accents():
    llama, qwen = load(keys(pre="llama-bpe")), load(keys(pre="qwen2"))
    assert llama.encode("abc", False) == [ID["abc"]]
    assert qwen.encode("abc") == [ID["ab"], ID["c"]]
    assert qwen.encode("e\u0301") == qwen.encode("é")
    assert llama.encode("e\u0301") != llama.encode("é")
    told = load(keys(pre="minimax-m2", **{"normalizer.nfc": True}))
    assert told.encode("e\u0301") == told.encode("é")


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ["a"]),
        ({"pre": "llama-bpe"}, ["<bos>", "a"]),
        ({"pre": "llama-bpe", "add_bos_token": False}, ["a"]),
        ({"add_bos_token": True, "add_eos_token": True}, ["<bos>", "a", "<eos>"]),
    ],
)
def test_bos_and_eos_are_added_as_the_file_says(changes, expected):
    tokenizer = load(keys(**changes))
    assert tokenizer.encode("a") == [ID[name] for name in expected]
    assert tokenizer.encode("a", add_special=False) == [ID["a"]]
    assert tokenizer.encode("".join(expected)) == [ID[name] for name in expected]  # not twice
    assert tokenizer.bos == (ID["<bos>"] if "<bos>" in expected else None)


def test_special_tokens_are_matched_and_only_user_defined_ones_print():
    tokenizer = load(keys())
    assert tokenizer.encode("a<eos><é think>") == [ID["a"], ID["<eos>"], ID["<é think>"]]
    assert tokenizer.token_bytes(ID["<é think>"]) == "<é think>".encode()
    silent = [ID["<eos>"], ID["<|im_end|>"], ID["[PAD9]"], ID["spare"], len(ID), 2**40, -1]
    assert {tokenizer.token_bytes(token) for token in silent} == {b""}


def test_end_tokens_leave_out_ordinary_text_that_looks_like_one():
    ends = load(keys(eom_token_id=ID["<stop>"])).end_tokens
    assert ends == {ID[name] for name in ("<eos>", "<stop>", "<|eot_id|>", "<|im_end|>")}


def test_both_ids_of_a_repeated_name_print():
    tokenizer = load(keys(tokens=[name.replace("abc", "ab") for name in ID]))
    assert tokenizer.token_bytes(ID["ab"]) == tokenizer.token_bytes(ID["abc"]) == b"ab"


def test_a_chat_has_one_bos():
    template = "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}"
    named = {"tokenizer.chat_template": template, "tokenizer.chat_template.rag": "b"}
    tokenizer = load(keys(add_bos_token=True) | named)
    chat = [{"role": "user", "content": "a"}]
    assert encode_chat(tokenizer, chat) == [ID["<bos>"], ID["a"], ID["<eos>"]]
    assert tokenizer.has_chat_template
    assert not load(keys()).has_chat_template
    with pytest.raises(InputError, match="no chat template"):
        encode_chat(load(keys()), chat)


def test_a_missing_rule_and_a_missing_byte_are_logged(caplog):
    with caplog.at_level(logging.WARNING):
        tokenizer = load(keys(pre=None, tokens=["zz" if name == "z" else name for name in ID]))
        tokenizer.encode("a")
        assert ["tokenizer.ggml.pre" in message for message in caplog.messages] == [True]
        tokenizer.encode("az")
    assert "0x7A" in caplog.messages[1]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model": "bert"}, "kind 'bert'"),
        ({"model": None}, "holds none"),
        ({"pre": "mystery"}, "rule 'mystery'"),
        ({"pre": 3}, "pre must be of type str"),
        ({"tokens": None}, "tokens is missing"),
        ({"merges": [1]}, "merges is missing, or not an array of str"),
        ({"merges": ["a zz"]}, "merges does not fit"),
        ({"merges": ["x y"]}, "merges does not fit"),
        ({"merges": ["</s> <|eot_id|>"]}, "merges does not fit"),
        ({"merges": ["ab"]}, "merges does not fit"),
        ({"token_type": [1]}, "1 entries"),
        ({"token_type": [9] * len(ID)}, "unknown type 9"),
        ({"eos_token_id": 5000}, "eos_token_id is 5000"),
        ({"add_bos_token": True, "bos_token_id": None}, "bos_token_id is missing"),
        ({"model": "llama"}, "scores is missing"),
    ],
)
def test_a_bad_file_is_refused_by_cause(changes, cause):
    with pytest.raises(InputError, match=f"m.gguf: .*{cause}"):
        load(keys(**changes))


@pytest.mark.parametrize(
    ("text", "cause"), [("a\udc80", "U\\+DC80"), (b"a", "not bytes"), ("<eos>", "only 256 tokens")]
)
def test_bad_text_is_refused_by_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        load(keys(), embeddings=256).encode(text)


@pytest.mark.skipif(
    "LLAMA_CPP_VOCABS" not in os.environ,
    reason="set LLAMA_CPP_VOCABS to llama.cpp's models folder, which holds ggml-vocab-*.gguf",
)
def test_public_test_files():
    checked = 0
    for inputs in sorted(Path(os.environ["LLAMA_CPP_VOCABS"]).glob("ggml-vocab-*.gguf.inp")):
        metadata = read_gguf(inputs.with_suffix("")).metadata
        if metadata["tokenizer.ggml.model"] not in ("gpt2", "llama", "gemma4"):
            continue
        tokenizer = load(metadata)
        mark = "\n__ggml_vocab_test__\n"
        texts = inputs.read_bytes().decode().removesuffix(mark).split(mark)
        lines = inputs.with_suffix(".out").read_text().splitlines()
        for text, line in zip(texts, lines, strict=True):
            tokens = tokenizer.encode(text, add_special=False)
            assert tokens == [int(token) for token in line.split()], (inputs.name, text)
            prefix = " " if text and tokenizer.adds_space_prefix else ""
            assert b"".join(map(tokenizer.token_bytes, tokens)).decode() == prefix + text
            checked += 1
    assert checked, "LLAMA_CPP_VOCABS names a folder with no test files"
