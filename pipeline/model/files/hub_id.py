"""The name of a model on the hub: ORG/NAME, and then any of /FOLDER, @REVISION and :QUANT."""

import re
from typing import NamedTuple, Self

_FORM = re.compile(
    r"(?:(?:https://)?(?:hf|huggingface)\.co/)?(?P<repo>\w[\w.-]*/\w[\w.-]*)"
    r"(?:/(?P<folder>\w[\w.-]*(?:/\w[\w.-]*)*))?(?:@(?P<revision>\w[\w.-]*(?:/\w[\w.-]*)*))?"
    r"(?::(?P<quant>.+))?",
    re.ASCII,
)


class HubId(NamedTuple):
    """A part that is not given is empty."""

    repo: str
    folder: str = ""
    revision: str = ""  # a branch, a tag or a commit
    quant: str = ""  # or a GGUF file's name

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """None for a text of another form, such as a weight file's path."""
        match = _FORM.fullmatch(text)
        if not match or (not match["quant"] and text.endswith((".gguf", ".safetensors"))):
            return None
        found = cls(**match.groupdict(""))
        return found._replace(revision="") if found.revision == "main" else found

    def __str__(self) -> str:
        return "".join(
            mark + part for mark, part in zip(("", "/", "@", ":"), self, strict=True) if part
        )
