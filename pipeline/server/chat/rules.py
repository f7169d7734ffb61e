"""Writing a grammar in llguidance's Lark syntax."""

import json

from pipeline.engine.output.grammar import json_rule
from pipeline.model.tokenizer import Tokenizer
from pipeline.server.protocol.tools import Schema, Tool

ANY_TEXT = "/(?s:.*)/"

# With any of these, an object may have members that `properties` does not name.
OPEN_KEYWORDS = frozenset({"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties"})


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(choices: list[str]) -> str:
    return f"({' | '.join(choices)})"


class Rules:
    """The rules of a grammar that is being written."""

    def __init__(self, tokenizer: Tokenizer, must_call: bool) -> None:
        self._tokenizer = tokenizer
        self._must_call = must_call
        self._lines: list[str] = []

    def add(self, body: str, lazy: bool = False) -> str:
        """The new rule's name. A lazy one is all terminals, and ends as soon as it can."""
        name = f"r{len(self._lines)}"
        if lazy:
            self._lines.append(f"{name}[lazy]: {name.upper()}\n{name.upper()}: {body}")
        else:
            self._lines.append(f"{name}: {body}")
        return name

    def mark(self, text: str) -> str:
        """The grammar of a mark: its own token if it has one, as the model saw it in training."""
        token = self._tokenizer.vocabulary.added_id(text)
        if token is None or token >= self._tokenizer.embeddings:
            return literal(text)
        return f"<[{token}]>"

    def enforces(self, tool: Tool) -> bool:
        return tool.strict or self._must_call

    def arguments(self, tool: Tool) -> str:
        return self.add(json_rule(self.schema(tool), lenient=not tool.strict))

    def schema(self, tool: Tool) -> Schema:
        """No argument that the tool does not name, unless its schema invites some."""
        if not self.enforces(tool):
            return {"type": "object"}
        schema = tool.parameters  # `json_rule` closes one that names any
        takes_none = schema.get("properties") == {} and not (
            OPEN_KEYWORDS & schema.keys() or schema.get("required")
        )
        return {"type": "object"} | ({"additionalProperties": False} if takes_none else {}) | schema

    def lark(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])
