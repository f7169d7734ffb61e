"""Choosing the drafter that --draft names."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from pipeline.errors import InputError
from pipeline.model.checkpoint import Checkpoint, open_checkpoint
from pipeline.model.tokenizer import Tokenizer, load_tokenizer
from pipeline.options import shown_size
from pipeline.params import ContextParams

from .drafter import Drafter
from .lookup import LookupDrafter
from .small_model import ModelDrafter, memory_needed

_ONE_SIDED = 0.01  # the share of ids that may be text in one vocabulary alone, as <think> often is


def open_drafter(
    params: ContextParams, checkpoint: Checkpoint, tokenizer: Tokenizer, context: int
) -> Callable[[], Drafter] | None:
    """A function that loads the drafter. A model that cannot draft for this one is refused now."""
    if params.draft == "none":
        return None
    if not params.draft_model:
        return LookupDrafter
    try:
        small = open_checkpoint(params.draft_model)
        own = load_tokenizer(small)
    except InputError as error:
        raise InputError(f"--draft is not auto, lookup, none or a usable model: {error}") from None
    if problem := vocabulary_problem(tokenizer, own):
        raise InputError(
            f"--draft: {small.name} does not have the vocabulary of {checkpoint.name}: {problem}. "
            "Use a smaller model of the same family, or --draft lookup."
        )
    params = replace(params, context=context)
    if params.max_memory and (needed := sum(memory_needed(small, params))) >= params.max_memory:
        raise InputError(
            f"--draft: {small.name} and its cache need {shown_size(needed)}, which leaves nothing "
            f"of --max-memory {shown_size(params.max_memory)}."
        )
    return partial(ModelDrafter, small, params, tokenizer.embeddings, tokenizer.end_tokens)


def draft_memory(params: ContextParams) -> int:
    """The bytes that the planner must leave free on the head, for a draft model and its cache."""
    if not params.draft_model:
        return 0
    return sum(memory_needed(open_checkpoint(params.draft_model), params))


def vocabulary_problem(model: Tokenizer, draft: Tokenizer) -> str | None:
    """How the two spell an id differently, if they do. Control tokens and padding do not count."""
    one_sided = 0
    for token in range(max(model.embeddings, draft.embeddings)):
        ours = model.token_bytes(token) if token < model.embeddings else b""
        theirs = draft.token_bytes(token) if token < draft.embeddings else b""
        if ours != theirs:
            if ours and theirs:
                shown = [text[:40].decode(errors="replace") for text in (theirs, ours)]
                return f"its token {token} is {shown[0]!r}, not {shown[1]!r}"
            one_sided += 1
    if one_sided > _ONE_SIDED * model.embeddings:
        return f"{one_sided} tokens are in only one of them"
    return None
