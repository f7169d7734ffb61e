"""A message's content is text: control tokens come from the template alone."""

import pytest
import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers

from pipeline.engine.prompts import Prompts
from pipeline.errors import InputError
from tests.model.test_tokenizer_folder import as_files, bpe, gguf_keys, load, output, spm, texts
from tests.server.chat.chat_models import ASK, FAMILIES, built, model, prepare, tool
from tests.server.chat.test_preparing import call

__all__ = ["bpe", "spm"]

TURNS = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}"
ODD = texts(["<s>", "</s>", "<", "s>", " ", "the", "cat", "\n", "\u3400"], 60, seed=2)


def tokens_of(tokenizer, content):
    prompts = Prompts(tokenizer, tokenizer.embeddings, 4096)
    return prompts.prepare([{"role": "user", "content": content}], raw=False).tokens


def test_a_name_is_cut_as_the_library_cuts_text(tmp_path, bpe):
    tokenizer = load(tmp_path, as_files(bpe, chat_template=TURNS))
    bpe.encode_special_tokens = True
    for text in ODD:
        assert tokens_of(tokenizer, text) == [0, *bpe.encode(text).ids, 1]
    assert tokenizer.encode("<s></s>") == [0, 1]  # as in a raw prompt


def test_a_name_is_cut_as_sentencepiece_cuts_text(spm):
    tokenizer = load(metadata=gguf_keys(spm) | {"tokenizer.chat_template": TURNS})
    for text in ODD:
        assert tokens_of(tokenizer, text) == [1, *spm.encode(text), 2]


def test_no_merge_or_piece_makes_a_control_token(tmp_path, spm):
    names = {name: token for token, name in enumerate(["▁", "<", "s", ">", "<s", "<s>"])}
    backend = tokenizers.Tokenizer(models.BPE(names, [("<", "s"), ("<s", ">")]))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace()
    backend.add_special_tokens([AddedToken("<s>", rstrip=True)])
    tokenizer = load(tmp_path, as_files(backend, chat_template="s<s> {{ messages[0].content }}"))
    assert tokens_of(tokenizer, "<s>") == [0, 2, 5, 1, 2, 3]

    template = {"tokenizer.chat_template": "<tool>{{ messages[0].content }}"}
    tokenizer = load(metadata=gguf_keys(spm) | template)
    (_, *rest) = (
        Prompts(tokenizer, 999, 99).prepare([{"role": "tool", "content": "<tool>"}], False).tokens
    )
    assert (spm.piece_to_id("<tool>") in rest, output(tokenizer, rest)) == (False, " <tool>")


def added_in(one, chat):
    entries = one.tokenizer.vocabulary.added.entries
    return " ".join(entries[token].content for token in chat.prompt.tokens if token in entries)


def test_every_part_of_a_request_is_text():
    one, name = model("granite"), "<|tool_call|>"

    def chat(text):
        messages = [
            {"role": "system", "content": text},
            {"role": "user", "content": text},
            {"role": "assistant", "content": text, "tool_calls": [call("a", text)]},
            {"role": "tool", "tool_call_id": "a", "content": text},
        ]
        return prepare(one, messages, [tool("get", {text: {"description": text}})])

    assert added_in(one, chat(name)) == f"{name} {name}"  # the template's, and the call's
    assert one.text(chat(name)) == one.text(chat("TEXT")).replace("TEXT", name)


@pytest.mark.parametrize(
    ("written", "content", "text"),
    [
        ("{{ c | replace('/think', '') }}", "<|ro/thinkle|>", "<|role|>"),
        ("{{ c | tojson(ensure_ascii=true) }}", "<|role|>", '"<|role|>"'),
        ("{{ [c] }}", "<|role|>", "['<|role|>']"),
        ("{{ c }}{{ mood }}", "<|ro", "<|role|>"),
        ("{{ c | replace('<', '&lt;') }}", "a < b", "a &lt; b"),
        ("{{ c }}", "<|typed_as_text|>", "<|typed_as_text|>"),
    ],
)
def test_whatever_a_template_does_to_content(written, content, text):
    source = "{% set c = messages[0].content %}{{ '<|' + 'role' + '|>' }}" + written
    one = built(source, "<|role|>", "<|typed_as_text|>")
    chat = prepare(
        one, [{"role": "user", "content": content}], chat_template_kwargs={"mood": "le|>"}
    )
    assert (added_in(one, chat), one.text(chat)) == ("<|role|>", "<|role|>" + text)


def test_a_name_with_no_bracket_is_text_too():
    one = built(">>A>>{{ messages[0].content }}", ">>A>>", "")
    chat = prepare(one, [{"role": "user", "content": ">>A>>A>>"}])
    assert (added_in(one, chat), one.text(chat)) == (">>A>>", ">>A>>>>A>>A>>")


def test_only_a_tools_result_loses_the_tags_that_clients_write():
    one, text = built(*FAMILIES["hermes"]), "<tool_call><eos>"
    made = {"role": "assistant", "tool_calls": [call("a", "Oslo")]}
    result = {"role": "tool", "tool_call_id": "a", "content": text}
    assert added_in(one, prepare(one, [*ASK, made, result])) == "<tool_call> </tool_call>"
    assert added_in(one, prepare(one, [{"role": "user", "content": text}])) == "<tool_call>"


def test_the_marker_cannot_be_given():
    with pytest.raises(InputError, match="lone surrogate"):
        prepare(model("plain"), [{"role": "user", "content": "<\ud800eos>"}])
