"""Drafters that know the answers, and a policy that drafts whatever it costs."""

from pipeline.engine.request import DraftToken
from pipeline.engine.speculative.policy import Policy
from pipeline.params import DraftOptions

VOCABULARY = 288
KINDS = {
    "right": lambda position: False,
    "wrong": lambda position: True,
    "mixed": lambda position: position % 13 in (0, 1, 7),
}


class Oracle:
    """Knows these completions, and errs at the positions that its kind says."""

    def __init__(self, kind, answers, costly=False):
        self.costly, self._errs = costly, KINDS[kind]
        self._texts = [one.prompt_tokens + one.tokens for one in answers]
        self.open = 0

    def begin(self, sampling):
        self.open += 1
        return _Proposer(self)

    def close(self):
        pass

    def propose(self, tokens, draft_tokens):
        at = len(tokens) + len(draft_tokens)
        text = next((text for text in self._texts if text[: len(tokens)] == tokens), [])
        token = text[at] if at < len(text) else 5
        return DraftToken((token + self._errs(at)) % VOCABULARY, 0.9)


class _Proposer:
    def __init__(self, oracle):
        self._oracle, self.propose = oracle, oracle.propose

    def catch_up(self, tokens):
        return True

    def close(self):
        self._oracle.open -= 1


def draft_with(ring, drafter, **options):
    ring._engine.start().set_drafting(DraftOptions.of(draft="lookup", **options), lambda: drafter)


def be_eager(monkeypatch):
    """So that what is drafted does not hang on how busy the machine is."""
    monkeypatch.setattr(Policy, "depth", lambda self, streams: self._depth)
    monkeypatch.setattr(Policy, "follows", lambda *_: True)
    monkeypatch.setattr(Policy, "lengthens", lambda *_: True)
    monkeypatch.setattr(Policy, "waits", lambda *_: False)
