"""What single families need of a tokenizer: their ends of turn, and their odd tokens."""

import base64

import numpy as np
import pytest
from gguf import TokenType
from tokenizers import Tokenizer, decoders, models

from pipeline.errors import InputError
from pipeline.model.tokenizer.chat_prompt import ChatFormat
from pipeline.model.tokenizer.vocabulary import DSML
from tests.model.test_tokenizer_folder import as_files, load, output
from tests.model.test_tokenizer_gguf import ALPHABET, keys
from tests.server.chat.chat_models import Model

HARMONY = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"]
HARMONY_ENDS = ["<|return|>", "<|call|>"]
CONTENTS = "{% for message in messages %}[{{ message.content }}]{% endfor %}"
THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


def byte_level(source, folder, special, **options):
    """The first special token is the EOS."""
    if source == "gguf":
        types = [1] * 256 + [int(TokenType.CONTROL)] * len(special)
        metadata = keys(
            tokens=ALPHABET + special, token_type=types, merges=[], bos_token_id=None,
            eos_token_id=256,
        )  # fmt: skip
        return load(metadata=metadata | {f"tokenizer.{k}": v for k, v in options.items()})
    backend = Tokenizer(models.BPE({name: i for i, name in enumerate(ALPHABET)}, []))
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special)
    return load(folder, as_files(backend, eos_token=special[0], **options))


def sentencepiece(architecture, added, **changes):
    """Gives the tokenizer, and its tokens' names."""
    pieces = {"<unk>": TokenType.UNKNOWN, "<s>": TokenType.CONTROL} | added
    pieces |= {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    pieces |= dict.fromkeys(["▁", "a", "▁a"], TokenType.NORMAL)
    metadata = keys(
        model="llama", tokens=list(pieces), token_type=list(map(int, pieces.values())),
        scores=[0.0] * len(pieces), bos_token_id=1, eos_token_id=2, **changes,
    )  # fmt: skip
    return load(metadata=metadata | {"general.architecture": architecture}), list(pieces)


@pytest.mark.parametrize("source", ["gguf", "folder"])
def test_gpt_oss_goes_on_past_the_end_of_a_message_and_shows_its_channels(source, tmp_path):
    tokenizer = byte_level(source, tmp_path, HARMONY_ENDS + HARMONY)
    assert tokenizer.end_tokens == {256, 257}
    tokens = tokenizer.encode(THOUGHT + "<|return|>")
    assert b"".join(map(tokenizer.token_bytes, tokens)).decode() == THOUGHT


def test_phi_4_ends_at_the_token_that_gpt_oss_goes_past(tmp_path):
    tokenizer = byte_level("gguf", tmp_path, ["<|endoftext|>", "<|end|>"])
    assert (tokenizer.end_tokens, tokenizer.token_bytes(257)) == ({256, 257}, b"")


@pytest.mark.parametrize(
    ("reply", "kept"),
    [
        (THOUGHT + "<|channel|>final<|message|>Yes.", "Yes."),
        ("<|channel|>final <|constrain|>json<|message|>{}<|end|>", "{}"),
        (THOUGHT, ""),
        ("Yes.", "Yes."),
        ("The mark is <|channel|>.", "The mark is <|channel|>."),
    ],
)
def test_a_gpt_oss_reply_goes_back_into_the_chat_as_its_final_channel(tmp_path, reply, kept):
    tokenizer = byte_level("gguf", tmp_path, HARMONY_ENDS + HARMONY, chat_template=CONTENTS)
    chat = [{"role": "user", "content": THOUGHT}, {"role": "assistant", "content": reply}]
    text = ChatFormat(tokenizer, len).prompt(chat, {}, continues=False).text
    assert output(tokenizer, tokenizer.encode_chat(text)) == f"[{THOUGHT}][{kept}]"


def test_gemma_reads_a_closing_s_tag_as_text_and_runs_of_space_as_tokens():
    added = dict.fromkeys(["<end_of_turn>", "<eos>"], TokenType.CONTROL)
    added |= dict.fromkeys(["</s>", "  ", "   ", "\n\n"], TokenType.USER_DEFINED)
    tokenizer, names = sentencepiece("gemma3", added, add_space_prefix=False)
    assert {names[token] for token in tokenizer.end_tokens} == {"<end_of_turn>", "<eos>"}
    text = "a</s>     a a\n\n"
    tokens = tokenizer.encode(text, add_special=False)
    assert [names[token] for token in tokens] == ["a", "</s>", "   ", "  ", "a", "▁a", "\n\n"]
    assert b"".join(map(tokenizer.token_bytes, tokens)).decode() == text


def test_gemma_4_merges_across_words_and_falls_back_on_bytes():
    pieces = dict.fromkeys(["<eos>", "<bos>", "<turn|>"], TokenType.CONTROL)
    pieces |= dict.fromkeys(["<|channel>", "<|tool_response>"], TokenType.USER_DEFINED)
    pieces |= {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    pieces |= dict.fromkeys(["▁", "a", "▁a", "a▁a", "</s>"], TokenType.NORMAL)
    names = list(pieces)
    metadata = keys(
        model="gemma4", tokens=names, token_type=list(map(int, pieces.values())),
        merges=["▁ a", "a ▁a"], bos_token_id=1, eos_token_id=0, add_bos_token=False,
    )  # fmt: skip
    tokenizer = load(metadata=metadata)
    tokens = tokenizer.encode("a a <|channel>é")
    assert [names[t] for t in tokens] == ["<bos>", "a▁a", "▁", "<|channel>", "<0xC3>", "<0xA9>"]
    assert output(tokenizer, tokens) == "a a é"
    assert {names[t] for t in tokenizer.end_tokens} == {"<eos>", "<turn|>", "<|tool_response>"}


@pytest.mark.parametrize("source", ["gguf", "folder"])
@pytest.mark.parametrize(
    ("names", "written", "ends"),
    [
        (["<|user|>", "<|observation|>"], "<|user|><|observation|>", {257, 258}),
        (["<|user|>"], "<|user|>", set()),
        (["[e~["], "[e~[", {257}),
        (["<\uff5chy_eos:opensource\uff5c>"], "{{ '<\uff5chy_eos{}\uff5c>'.format(end) }}", {257}),
    ],
)
def test_a_turn_ends_at_a_token_that_the_files_do_not_name(source, names, written, ends, tmp_path):
    tokenizer = byte_level(source, tmp_path, ["<stop>", *names], chat_template=CONTENTS + written)
    assert tokenizer.end_tokens == {256, *ends}


@pytest.mark.parametrize("source", ["gguf", "folder"])
def test_a_suppressed_token_is_never_picked(source, tmp_path):
    best, second = ALPHABET.index("a"), ALPHABET.index("b")
    (tmp_path / "generation_config.json").write_text(f'{{"suppress_tokens": [{best}, 99999]}}')
    listed = {"ggml.suppress_tokens": [best, 99999]}
    one, row = Model(byte_level(source, tmp_path, ["<stop>"], **listed)), np.zeros(257, np.float32)
    row[[best, second]] = 2, 1
    assert one.run(one.prompts.prepare("c", True), lambda _: row, temp=0, max_tokens=2).text == "bb"


@pytest.mark.parametrize(("kind", "has_one"), [("deepseek_v32", True), ("deepseek_v3", False)])
def test_deepseeks_folder_is_given_a_template_by_its_type(kind, has_one, tmp_path):
    (tmp_path / "config.json").write_text(f'{{"model_type": "{kind}"}}')
    assert byte_level("folder", tmp_path, ["<stop>", DSML]).has_chat_template == has_one


@pytest.mark.parametrize(
    ("architecture", "after_user"), [("phi3", ["▁a"]), ("llama", ["▁", "<0x0A>", "a"])]
)
def test_phi_3s_marks_swallow_the_white_space_after_them(architecture, after_user):
    added = dict.fromkeys(["<|endoftext|>", "<|user|>", "<|end|>"], TokenType.CONTROL)
    tokenizer, names = sentencepiece(architecture, added)
    tokens = tokenizer.encode("<|user|>\na<|endoftext|>\n", add_special=False)
    assert [names[t] for t in tokens] == ["<|user|>", *after_user, "<|endoftext|>", "▁", "<0x0A>"]
    assert {names[token] for token in tokenizer.end_tokens} == {"<|endoftext|>", "<|end|>"}


@pytest.mark.parametrize("source", ["gguf", "folder"])
def test_a_code_model_ends_with_its_file_and_a_fine_tune_with_its_turn(source, tmp_path):
    special = ["<|endoftext|>", "<|file_sep|>", "<|im_end|>", "<|fim_prefix|>"]
    tokenizer = byte_level(source, tmp_path, special, chat_template=CONTENTS + "<|im_end|>")
    assert tokenizer.end_tokens == {256, 257, 258}


def test_control_tokens_that_a_gguf_types_as_normal_are_whole_and_silent():
    added = dict.fromkeys(["<stop>", "<|im_start|>", "<|im_end|>", "</s>"], TokenType.NORMAL)
    tokenizer, names = sentencepiece("llama", added)
    assert {names[token] for token in tokenizer.end_tokens} == {"<stop>", "<|im_end|>"}
    tokens = tokenizer.encode("<|im_start|><|im_end|><stop>", add_special=False)
    assert (tokens, output(tokenizer, [*tokens, 5])) == ([3, 4, 2], "</s>")


def test_a_multimodal_folder_has_its_template_and_its_eos_elsewhere(tmp_path):
    byte_level("folder", tmp_path, ["<|im_end|>", "<|endoftext|>"])
    files = {
        "config.json": {"text_config": {"eos_token_id": 257}},
        "chat_template.json": {"chat_template": CONTENTS},
    }
    tokenizer = load(tmp_path, files)
    assert tokenizer.end_tokens == {256, 257}
    assert tokenizer.render_chat([{"role": "user", "content": "a"}]) == "[a]"


KIMI_WORDS = [b"bc", b"ab", b"cd", b"abc", b"12", b"123", b"34", b"b'", b"'s"]
KIMI_WORDS += [b"\xe4\xb8", "中".encode(), "中a".encode()]
KIMI_LINES = [
    b"%s %d" % (base64.b64encode(token), rank)
    for rank, token in enumerate([*(bytes([byte]) for byte in range(256)), *KIMI_WORDS])
]


def kimi(folder, lines=KIMI_LINES, **options):
    names = {len(KIMI_LINES): "[BOS]", len(KIMI_LINES) + 5: "<|im_end|>"}
    added = {token: {"content": name, "special": True} for token, name in names.items()}
    settings = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added}
    settings |= {"bos_token": "[BOS]", "eos_token": "<|im_end|>"} | options
    return load(folder, {"tiktoken.model": b"\r\n".join(lines), "tokenizer_config.json": settings})


def test_kimis_ranks_merge_in_order_and_han_is_a_word_of_its_own(tmp_path):
    tokenizer = kimi(tmp_path)
    *tokens, end = tokenizer.encode("abcd1234中ab's<|im_end|>")
    pieces = [tokenizer.token_bytes(token).decode() for token in tokens]
    assert pieces == ["abc", "d", "123", "4", "中", "ab", "'s"]
    assert tokenizer.end_tokens == {end} == {len(KIMI_LINES) + 5}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"lines": KIMI_LINES[:-1]}, "cut off"),
        ({"added_tokens_decoder": {2**40: {"content": "[BOS]"}}}, "do not lead up"),
        (
            {"added_tokens_decoder": {n: {"content": str(n)} for n in (len(KIMI_LINES), 2**32)}},
            "out of range",
        ),
        ({"lines": [b"<html>"]}, "not valid"),
        ({"tokenizer_class": "OtherTokenizer"}, "only for Kimi"),
    ],
)
def test_a_tiktoken_file_that_would_give_wrong_tokens_is_refused(changes, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        kimi(tmp_path, **changes)
