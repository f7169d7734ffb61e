"""The tokenizer as the engine sees it, the same whichever file described it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from pipeline.errors import InputError

from .chat_template import ChatTemplate
from .long_text import encode_in_pieces
from .vocabulary import AddedTokens


class Vocabulary(Protocol):
    """One algorithm for cutting text into tokens."""

    added: AddedTokens

    def encode(self, text: str) -> list[int]:
        """Recognises the added tokens whose names hold no AS_TEXT, and adds none."""

    def token_bytes(self, token: int) -> bytes:
        """The output of a 32-bit id; empty for a control token or an id that names none."""

    def added_id(self, name: str) -> int | None:
        """The id of a token that is matched whole in the text, if there is one of this name."""

    def name(self, token: int) -> str:
        """A token's name in the vocabulary's file; empty for an id that names none."""


@dataclass(frozen=True)
class Tokenizer:
    """A vocabulary, with the model's special tokens and its chat template."""

    vocabulary: Vocabulary
    embeddings: int  # how many ids the model can read; may be more or fewer than the vocabulary's
    prefix: tuple[int, ...]  # what `add_special` puts before and after the text
    suffix: tuple[int, ...]
    end_tokens: frozenset[int]  # each of these ends a generation
    chat_template: ChatTemplate | None

    @property
    def bos(self) -> int | None:
        """The id that `encode` puts first, if it adds one."""
        return self.prefix[0] if self.prefix else None

    @property
    def adds_space_prefix(self) -> bool:
        """Whether encoding puts a space before the text, so that a reply starts with one too."""
        return b"".join(map(self.token_bytes, self.vocabulary.encode("a"))).startswith(b" ")

    @property
    def has_chat_template(self) -> bool:
        return self.chat_template is not None

    @property
    def template_source(self) -> str:
        return self.chat_template.source() if self.chat_template else ""

    def encode(self, text: str, add_special: bool = True, most: int | None = None) -> list[int]:
        """Token ids of the text. `add_special` adds the model's BOS and EOS if it lacks them.

        Text that has far more than `most` raises TooManyTokensError, before it is all encoded.
        """
        check_unicode(text)
        tokens = encode_in_pieces(self.vocabulary.encode, text, most)
        if add_special and tuple(tokens[: len(self.prefix)]) != self.prefix:
            tokens[:0] = self.prefix
        if add_special and self.suffix and tuple(tokens[1:][-len(self.suffix) :]) != self.suffix:
            tokens += self.suffix
        return self._readable(tokens)

    def encode_chat(self, text: str, most: int | None = None) -> list[int]:
        """Token ids of a `ChatPrompt`, in which only the template's control tokens are such."""
        return self._readable(encode_in_pieces(self.vocabulary.encode, text, most))

    def _readable(self, tokens: list[int]) -> list[int]:
        if tokens and max(tokens) >= self.embeddings:
            raise InputError(
                f"the text holds token {max(tokens)}, but the model has embeddings for only "
                f"{self.embeddings} tokens; its tokenizer does not fit its weights"
            )
        return tokens

    def token_bytes(self, token: int) -> bytes:
        """The bytes that a token adds to the output, which may be part of a UTF-8 character.

        Control tokens add none, nor do the ids with which a model pads its vocabulary.
        """
        return self.vocabulary.token_bytes(token) if 0 <= token < 2**32 else b""

    def spelling(self, token: int) -> bytes:
        """As `token_bytes`, but a control token gives its name."""
        return self.token_bytes(token) or self.vocabulary.name(token).encode()

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """`variables` are the template's to read: `tools`, `enable_thinking` and the like."""
        if self.chat_template is None:
            raise InputError("the model has no chat template; give it raw text instead (--raw)")
        return self.chat_template.render(messages, add_generation_prompt, variables)


def check_unicode(text: str) -> None:
    if not isinstance(text, str):
        raise InputError(f"the text must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"the text is not valid Unicode: character {error.start} is the lone surrogate "
            f"U+{ord(text[error.start]):04X}; check that the input is UTF-8"
        ) from None
