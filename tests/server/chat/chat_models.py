"""Small templates in each family's form, on a vocabulary of bytes, and a model that guesses."""

import itertools
from functools import cache
from types import SimpleNamespace

import numpy as np
from tokenizers import pre_tokenizers

from pipeline import SamplingParams
from pipeline.engine.output.sampling import LogitOptions
from pipeline.engine.output.tasks import Generating
from pipeline.engine.prompts import Prompts
from pipeline.engine.request import Request
from pipeline.model.tokenizer import load_tokenizer
from pipeline.server.chat import prepare as prepare_chat
from pipeline.server.protocol import ChatRequest

CONTEXT = 8192
ASK = [{"role": "user", "content": "Go."}]


def template(calls, turn="[{{ m.role }}]", result="{{ m.content }}", before="", after=""):
    return (
        "{% if tools %}{{ tools | tojson }}" + before + "{% endif %}{% for m in messages %}"
        + turn + "{% if m.role == 'tool' %}" + result + "{% else %}{{ m.content }}{% endif %}"
        + "{% if m.tool_calls %}" + calls + "{% endif %}{% endfor %}[assistant]" + after
    )  # fmt: skip


def each(text):
    return "{% for c in m.tool_calls %}{% set f = c.function %}" + text + "{% endfor %}"


NINE = "{% if c.id | length != 9 %}{{ raise_exception('nine') }}{% endif %}"
ONE = "{% if m.tool_calls | length > 1 %}{{ raise_exception('one') }}{% endif %}"
OPENS = "{% if enable_thinking is false %}<think></think>{% else %}<think>{{ '\\n' }}{% endif %}"
CHANNEL_MARKS = "<|return|> <|call|> <|start|> <|channel|> <|constrain|> <|message|> <|end|>"

# Each family's template, its control tokens, and its added tokens that are text.
FAMILIES = {
    "hermes": (
        template(each("<tool_call>{{ f | tojson }}</tool_call>")),
        "",
        "<tool_call> </tool_call> <think> </think>",
    ),
    "hermes-text": (
        template(
            each('<tool_call>{"name": "{{ f.name }}", "arguments": {{ "" + f.arguments }}}')
            + "</tool_call>"
        ),
        "",
        "",
    ),
    "xml": (
        template(
            each(
                "<tool_call><function={{ f.name }}>{% for k, v in f.arguments.items() %}"
                "<parameter={{ k }}>{{ v }}</parameter>{% endfor %}</function></tool_call>"
            ),
            after=OPENS,
        ),
        "<think> </think> <tool_call> </tool_call>",
        "",
    ),
    "llama": (
        template(
            ONE + each('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'),
            turn="{{ m.role }}<|end_header_id|>",
        ),
        "<|python_tag|>",
        "",
    ),
    "mistral-list": (
        template("[TOOL_CALLS][" + each(NINE + "{{ f | tojson }}") + "]"),
        "[TOOL_CALLS]",
        "",
    ),
    "mistral-id": (
        template(
            each(
                NINE + "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments|tojson }}"
            ),
            result="{{ m.tool_call_id }}:{{ m.content }}",
        ),
        "[TOOL_CALLS] [CALL_ID] [ARGS]",
        "",
    ),
    "mistral": (
        template(each("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}")) + "{#[THINK]#}",
        "[TOOL_CALLS] [ARGS] [THINK] [/THINK]",
        "",
    ),
    "granite": (
        template("", turn="<|start_of_role|>{{ m.role }}:", before="Use <|tool_call|>."),
        "<|tool_call|>",
        "",
    ),
    "harmony": (
        template(
            "{% set f = m.tool_calls[0].function %} to=functions.{{ f.name }}"
            "<|channel|>commentary<|message|>{{ f.arguments | tojson }}<|call|>"
        ),
        CHANNEL_MARKS,
        "",
    ),
    "plain": ("{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}{{ mood }}", "", ""),
    "foreign": (template(each("call {{ f.name }} with {{ f.arguments }}")), "", ""),
}
WITH_TOOLS = [name for name in FAMILIES if name not in ("plain", "foreign")]


class Model:
    """As much of an Engine as `prepare` reads."""

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.prompts = Prompts(tokenizer, tokenizer.embeddings, CONTEXT)

    def text(self, chat):
        return b"".join(map(self.tokenizer.spelling, chat.prompt.tokens)).decode()

    def run(self, prompt, logits, logit_options=None, **options):
        """`logits` is given the reply's tokens so far."""
        request, params = Request(list(prompt.tokens), 0), SamplingParams(**options)
        logit_options = logit_options or LogitOptions()
        parts = prompt, params, logit_options, self.tokenizer, CONTEXT, str, lambda step: None
        task = Generating(request, *parts)
        while not task.outcome.done():
            task.take(logits(request.tokens[len(prompt.tokens) :]))
        return task.outcome.result()

    def babble(self, prompt, seed, **options):
        """Random tokens, with a liking for those that open and close things."""
        random, size = np.random.default_rng(seed), self.tokenizer.embeddings
        liking, phrase = _likings(self), self.tokenizer.encode("</parameter>", False)

        def logits(reply):
            row = random.gumbel(size=size).astype(np.float32) + liking
            row[phrase[0]] += liking.max()
            for count in range(1, len(phrase)):
                row[phrase[count]] += 99 * (reply[-count:] == phrase[:count])
            return row

        return self.run(prompt, logits, temp=0, **{"max_tokens": 1500} | options)

    def recite(self, prompt, text):
        """A model that wants to write this text, and then to end. Returns what it may write."""
        wanted = [*self.tokenizer.encode(text, False), min(self.tokenizer.end_tokens)]

        def logits(reply):
            row = np.zeros(self.tokenizer.embeddings, np.float32)
            row[wanted[min(len(reply), len(wanted) - 1)]] = 1
            return row

        return self.run(prompt, logits, temp=0, max_tokens=len(wanted)).text


@cache
def _likings(model):
    tokenizer = model.tokenizer
    liked = {b'"', b"}", b"]", b"</think>", b"[/THINK]", b"<|end|>", b"<think>"}
    liked |= {b"<tool_call>", b"[TOOL_CALLS]", b"<|tool_call|>", b"<|python_tag|>"}
    row = np.zeros(tokenizer.embeddings, np.float32)
    for token in range(tokenizer.embeddings):
        if token in tokenizer.end_tokens or tokenizer.spelling(token) in liked:
            row[token] = np.log(tokenizer.embeddings / 12)
    return row


def from_keys(metadata):
    config = SimpleNamespace(vocabulary=len(metadata["tokenizer.ggml.tokens"]))
    return Model(load_tokenizer(SimpleNamespace(name="m", config=config, gguf_metadata=metadata)))


@cache
def model(family):
    return built(*FAMILIES[family])


def built(source, controls, added, more=None):
    kinds = dict.fromkeys([*sorted(pre_tokenizers.ByteLevel.alphabet()), "</parameter>", '"}'], 1)
    kinds |= dict.fromkeys(["<eos>", *controls.split()], 3) | dict.fromkeys(added.split(), 4)
    keys = {"model": "gpt2", "pre": "gpt-2", "merges": ['" }'], "tokens": list(kinds)}
    keys |= {"token_type": list(kinds.values()), "eos_token_id": list(kinds).index("<eos>")}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return from_keys(metadata | {"tokenizer.chat_template": source} | (more or {}))


def prepare(one, messages, tools=None, tool_choice=None, response_format=None, **fields):
    """What the server makes of a body with these fields."""
    fields |= {"tools": tools, "tool_choice": tool_choice, "response_format": response_format}
    return prepare_chat(one, ChatRequest.parse(fields | {"messages": messages}))


def tool(name, properties, strict=False, **more):
    schema = {"type": "object", "properties": properties, "required": list(properties)[:2]} | more
    return {"type": "function", "function": {"name": name, "parameters": schema, "strict": strict}}


def tools(strict=False):
    place = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}
    return [
        tool("get", {"city": {"type": "string"}, "days": {"type": "integer"}}, strict),
        tool(
            "get_more",
            {
                "unit": {"anyOf": [{"enum": ["1", "c"], "type": "string"}, {"type": "null"}]},
                "at": {"type": "array", "items": {"$ref": "#/$defs/Place"}, "maxItems": 2},
                "note": {"type": "string", "minLength": 1, "maxLength": 3},
                "all": {"type": "boolean"},
            },
            strict,
            **{"$defs": {"Place": place | {"additionalProperties": False}}},
        ),
        {"type": "function", "function": {"name": "now", "strict": strict}},
    ]


def parsed(chat, text, cuts=()):
    """The message, as a client would put it together from the deltas, but for the random ids."""
    parser, deltas = chat.parser(), []
    for start, end in itertools.pairwise([0, *sorted(cuts), len(text)]):
        deltas += parser.push(text[start:end])
    deltas += parser.finish()
    whole, calls = {"role": "assistant", "content": ""}, []
    for delta in deltas:
        ((key, value),) = delta.items()
        if key != "tool_calls":
            whole[key] = whole.get(key, "") + value
        elif "id" in value[0]:
            assert value[0]["index"] == len(calls)
            calls.append({"id": value[0]["id"], "type": "function", "function": {}})
            calls[-1]["function"] |= value[0]["function"]
        else:
            calls[value[0]["index"]]["function"]["arguments"] += value[0]["function"]["arguments"]
    if calls:
        whole |= {"content": whole["content"] or None, "tool_calls": calls}
    assert whole == parser.message()
    assert len({call["id"] for call in calls}) == len(calls)
    assert parser.finish_reason("stop") == ("tool_calls" if calls else "stop")
    called = [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
    return whole.get("reasoning_content", ""), whole["content"] or "", called
