"""Grammars that a reply has to follow, compiled and enforced by llguidance."""

import hashlib
import json
import re
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import InputError, PipelineError
from pipeline.model.tokenizer import Tokenizer
from pipeline.options import shown_size

from . import grammar_trial
from .closed_schema import (
    closed,
)

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

Mask: TypeAlias = NDArray[np.bool_]

MAX_GRAMMAR_BYTES = 256 << 10
MAX_SCHEMA_DEPTH = 64
MAX_SCHEMA_VALUES = 20_000
MAX_MEMBERS = 500  # optional properties take quadratic time
MAX_REFERENCE_DEPTHS = 1200

# Bounded, or a model that would rather not go on fills its reply with white space.
SPACE = r"/[ \t\n]{1,8}/"
_JSON_SPACE = r"\x20|(\x0D?\x0A){1,2}[\x20\x09]{0,32}"
_CONTROL = b"\xff"  # llguidance's mark on a token that is no text
# With forcing, llguidance would tokenise fixed text itself, and SentencePiece adds spaces to it.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
_FEWEST_STATES, _MOST_STATES, _STATE_BYTES = 10_000, 50_000, 512  # of a cursor's lexer
_KNOWN_SIZES = 1024
_STACK_SIZE_LOCK = threading.Lock()  # the setting is the whole process's


class GrammarError(InputError):
    """A grammar that cannot be compiled, or that went past a limit during a reply."""


def json_rule(schema: Any, lenient: bool = False) -> str:
    """A rule's body for one value. `lenient` passes over keywords that cannot be enforced."""
    check_schema(schema)
    options = {"whitespace_pattern": _JSON_SPACE, "lenient": lenient, "coerce_one_of": lenient}
    try:
        return "%json " + json.dumps(closed(schema) | {"x-guidance": options}, allow_nan=False)
    except OverflowError as error:
        raise GrammarError(f"the schema is too large: {error}") from None
    except (TypeError, ValueError) as error:
        raise GrammarError(f"the schema is not JSON: {error}") from error


def check_schema(schema: Any) -> None:
    """Refuse a schema that is too large, since a stack overflow in llguidance ends the process.

    llguidance follows references by recursion, each just once on the way down. So the sum of their
    depths bounds its stack.
    """
    if not isinstance(schema, Mapping):
        raise GrammarError("a JSON schema must be an object")
    references: list[tuple[str, int]] = []
    rebased, values = False, 0  # under an inner $id, the same reference means something else
    todo: list[tuple[Any, Any, int]] = [("", schema, 1)]
    while todo:
        key, value, depth = todo.pop()
        if key in ("$ref", "$dynamicRef", "$recursiveRef") and isinstance(value, str):
            references.append((value, depth))
        rebased |= key in ("$id", "id") and isinstance(value, str) and depth > 2
        if not isinstance(value, Mapping | list | tuple):
            continue
        values += len(value)
        if depth > MAX_SCHEMA_DEPTH:
            raise GrammarError(f"the schema is nested more than {MAX_SCHEMA_DEPTH} deep")
        if values > MAX_SCHEMA_VALUES:
            raise GrammarError(f"the schema holds more than {MAX_SCHEMA_VALUES} values")
        if len(value) > MAX_MEMBERS and (key != "enum" or isinstance(value, Mapping)):
            raise GrammarError(f"{key!r:.40} in the schema has more than {MAX_MEMBERS} members")
        members = value.items() if isinstance(value, Mapping) else enumerate(value)
        todo += [(name, member, depth + 1) for name, member in members]
    deepest = references if rebased else dict(sorted(references)).items()
    if sum(depth for _, depth in deepest) > MAX_REFERENCE_DEPTHS:
        raise GrammarError(f"the schema has too many references ({len(deepest)}); inline some")


class Grammar:
    """A compiled grammar, which any number of requests may follow."""

    def __init__(self, matcher: "LLMatcher", of_byte: Mapping[int, int], size: int) -> None:
        self.size = size  # the bytes that it took to compile, which bound those of a new cursor
        self._matchers = [matcher]  # the first is the usual one; see `or_unforced`
        self._of_byte = of_byte
        self._lock = threading.Lock()

    def or_unforced(self, other: "Grammar") -> "Grammar":
        """This grammar, or else the other if the model begins that of its own accord."""
        both = Grammar(self._matchers[0], self._of_byte, self.size + other.size)
        both._matchers += other._matchers
        return both

    def after(self, text: str) -> "Grammar | None":
        """The grammar of what follows this text. None if nothing can begin so."""
        matcher, data = self._matchers[0].deep_copy(), text.encode()
        tokens = [self._of_byte[byte] for byte in data if byte in self._of_byte]
        fits = matcher.try_consume_tokens(tokens) == len(tokens) and not matcher.is_error()
        return Grammar(matcher, self._of_byte, self.size) if fits else None

    def cursor(self) -> "Cursor":
        with self._lock:
            return Cursor([matcher.deep_copy() for matcher in self._matchers])


class Cursor:
    """One reply's place in a grammar, or in each of those that it may yet follow."""

    def __init__(self, matchers: list["LLMatcher"]) -> None:
        self._matchers = matchers

    def pick(self, sample: Callable[[Mask | None], int]) -> int:
        """The next token, which `sample` draws from those that it is allowed, or from all.

        No mask may decide between grammars: the best token left is not one that the model wanted.
        """
        masks = [_allowed(matcher) for matcher in self._matchers]
        if len(masks) > 1:
            token = sample(None)
            fitting = [one for one, mask in zip(self._matchers, masks, strict=True) if mask[token]]
            self._matchers = fitting or self._matchers[:1]
            if fitting:
                return token
        return sample(masks[0])

    def advance(self, token: int) -> None:
        for matcher in self._matchers:
            matcher.consume_token(token)
            _check(matcher)

    @property
    def complete(self) -> bool:
        """Whether the text is whole, and nothing can be added."""
        return all(matcher.is_stopped() for matcher in self._matchers)


def _allowed(matcher: "LLMatcher") -> Mask:
    """For each token, whether it may come next. The end tokens may once the text is whole."""
    bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
    _check(matcher)
    return np.unpackbits(bits, bitorder="little").view(np.bool_)


def _check(matcher: "LLMatcher") -> None:
    if matcher.is_error():
        raise GrammarError(f"the schema cannot be enforced: {_cause(matcher)}")


class Grammars:
    """The grammar compiler for one model. Any thread but the compute thread may use it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._tries: dict[frozenset[int], tuple[LLTokenizer, Mapping[int, int]]] = {}
        self._sizes: dict[bytes, int] = {}  # by a grammar's digest
        self._states = _MOST_STATES
        self._lock = threading.Lock()

    def limit_cursors(self, size: int) -> None:
        """A cursor that grows past about this many bytes fails its reply."""
        self._states = min(max(size // _STATE_BYTES, _FEWEST_STATES), _MOST_STATES)

    def compile(self, lark: str, shown: frozenset[int] = frozenset()) -> Grammar:
        """The control tokens in `shown` count as the text of their names, as in the reply."""
        from llguidance import LLMatcher, LLParserLimits

        if len(lark) > MAX_GRAMMAR_BYTES:
            raise GrammarError(
                f"the schema makes a grammar of {len(lark)} bytes; {MAX_GRAMMAR_BYTES} is the most"
            )
        size = self._size(_OPTIONS + lark)
        limits = LLParserLimits(max_lexer_states=self._states, verbose_errors=False)
        trie, of_byte = self._trie(shown)
        make = partial(LLMatcher, trie, _OPTIONS + lark, log_level=0, limits=limits)
        matcher = _on_a_deep_stack(make)
        _allowed(matcher.deep_copy())  # whatever is wrong from the start shows here
        return Grammar(matcher, of_byte, size)

    def _size(self, grammar: str) -> int:
        key = hashlib.sha256(grammar.encode(errors="replace")).digest()
        if (size := self._sizes.get(key)) is not None:
            return size
        try:
            size = grammar_trial.memory_to_compile(grammar)
        except OSError as error:
            raise PipelineError(f"the schema could not be tried in a process: {error}") from error
        if size is None:
            raise GrammarError(
                "the schema is too large: compiling it takes more than "
                f"{shown_size(grammar_trial.MAX_BYTES)} or {grammar_trial.MAX_SECONDS} s"
            )
        if len(self._sizes) >= _KNOWN_SIZES:
            self._sizes.clear()
        self._sizes[key] = size
        return size

    def _trie(self, shown: frozenset[int]) -> tuple["LLTokenizer", Mapping[int, int]]:
        """The vocabulary for llguidance, and the token of each byte."""
        from llguidance import LLTokenizer, TokenizerWrapper

        with self._lock:
            if shown not in self._tries:
                source = _Source(self._tokenizer, shown)
                trie = LLTokenizer(TokenizerWrapper(source), eos_token=source.ends, slices=None)
                self._tries[shown] = trie, source.of_byte
            return self._tries[shown]


class _Source:
    """A vocabulary as llguidance reads it: exactly the bytes that each token adds to a reply."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, shown: frozenset[int]) -> None:
        count = tokenizer.embeddings
        self.tokens = [
            (tokenizer.spelling(token) if token in shown else tokenizer.token_bytes(token))
            for token in range(count)
        ]
        # One more id than the model has, so that there is an end token even if it has none.
        self.tokens.append(b"")
        self.ends = [*sorted(token for token in tokenizer.end_tokens if token < count), count]
        self.eos_token_id = self.ends[0]
        for token, data in enumerate(self.tokens):
            if not data or data.startswith(_CONTROL) or token in tokenizer.end_tokens:
                self.tokens[token] = b"%s<%d>" % (_CONTROL, token)
        self.of_byte = {data[0]: token for token, data in enumerate(self.tokens) if len(data) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """Required, though nothing is forced."""
        return [self.of_byte[byte] for byte in text if byte in self.of_byte]


def _on_a_deep_stack(make: Callable[[], "LLMatcher"]) -> "LLMatcher":
    """A thread's usual stack is as little as 2 MiB, which a schema within the limits can fill."""
    with ThreadPoolExecutor(1, "grammar") as pool:
        with _STACK_SIZE_LOCK:
            usual = threading.stack_size(grammar_trial.STACK_BYTES)
            try:
                made = pool.submit(make)
            finally:
                threading.stack_size(usual)
        return made.result()


def _cause(matcher: "LLMatcher") -> str:
    """The matcher's error on one line, without its place in a grammar that no user saw."""
    error = matcher.get_error().strip()
    if "panic" in error[:40]:  # as when its symbols run out
        return "it is too large for llguidance"
    detail = re.search(r"^error: (.*)", error, re.MULTILINE)  # of a regular expression
    line = error.partition("\n")[0] + (f" {detail[1]}" if detail else "")
    return re.sub(r"^at \d+\(\d+\): |failed to compile JSON schema: ", "", line)[:300]
