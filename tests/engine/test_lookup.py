"""The lookup drafter, on texts of made-up token ids."""

from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.engine.speculative.drafters import LookupDrafter
from pipeline.params import SamplingParams

TEXT = list(range(100, 160))


def begin():
    return LookupDrafter().begin(SamplingParams())


def drafts(prompt, reply):
    """The draft before each token of the reply."""
    proposer = begin()
    return [proposer.propose(prompt + reply[:i], []) for i in range(len(reply))]


def missed(prompt, reply):
    pairs = zip(drafts(prompt, reply), reply, strict=True)
    return [token for draft, token in pairs if not draft or draft.token != token]


def test_a_copy_is_followed_from_its_second_token_with_growing_confidence():
    prompt = [*TEXT, 1, 2]
    assert missed(prompt, TEXT) == TEXT[:1]
    confidences = [draft.confidence for draft in drafts(prompt, TEXT)[1:]]
    assert confidences == sorted(confidences)
    assert 0 < confidences[0] < 0.3 < 0.95 < confidences[-1] < 1


def test_a_text_that_never_repeats_gets_no_draft():
    assert drafts(TEXT[:30], TEXT[30:]) == [None] * 30


def test_a_changed_word_costs_one_draft():
    assert missed([*TEXT, 1], [*TEXT[:20], 7, *TEXT[21:]]) == [TEXT[0], 7]


def test_after_a_cut_the_copy_resumes_nearby_and_not_at_a_later_namesake():
    prompt = [*TEXT, TEXT[24], 3, 1]
    assert missed(prompt, TEXT[:20] + TEXT[24:]) == [TEXT[0], TEXT[24]]


def test_the_longest_match_wins_over_the_latest():
    assert begin().propose([1, 2, 3, 4, 9, 3, 5, 1, 2, 3], []).token == 4


def test_drafts_run_on_into_each_other():
    proposer, draft_tokens = begin(), []
    for _ in range(9):
        draft_tokens.append(proposer.propose([1, 2, 3, 1], draft_tokens).token)
    assert draft_tokens == [2, 3, 1] * 3


def test_a_long_prompt_is_read_in_slices():
    proposer, prompt = begin(), [*range(5000), 10, 11]
    assert [proposer.catch_up(prompt) for _ in range(3)] == [False, False, True]
    assert proposer.propose(prompt, []).token == 12


_TOKENS = st.lists(st.integers(0, 3), min_size=1, max_size=30)


@settings(max_examples=40)
@given(_TOKENS, _TOKENS, _TOKENS)
def test_rejected_drafts_leave_no_trace(prompt, reply, draft_tokens):
    proposer = begin()
    for i, wanted in enumerate(drafts(prompt, reply)):
        if draft := proposer.propose(prompt + reply[:i], draft_tokens):
            assert draft.token in prompt + reply + draft_tokens
            assert 0 < draft.confidence < 1
        assert proposer.propose(prompt + reply[:i], []) == wanted
