import csv
import io
import json
from dataclasses import replace

import pytest
from rich.console import Console

from pipeline import ContextParams, InputError
from pipeline.bench.params import SpeedParams
from pipeline.bench.speed import drafts
from pipeline.bench.speed.drafts import draft_figures
from pipeline.bench.speed.measure import measure_speed
from pipeline.engine.api.engine import Engine
from pipeline.engine.output.tasks import Completion
from pipeline.params import DraftOptions
from tests.engine.oracles import be_eager

SMALL = {"prompt_tokens": 8, "decode_tokens": 12, "runs": 1}


@pytest.fixture
def replies(monkeypatch):
    """Every reply that is generated, on four short prompts."""
    be_eager(monkeypatch)
    monkeypatch.setattr(drafts, "prompts_for", lambda work: ["one", "two", "three", "four"])
    seen, generate = [], Engine.generate

    def record(*arguments, **options):
        seen.append(generate(*arguments, **options))
        return seen[-1]

    monkeypatch.setattr(Engine, "generate", record)
    return seen


def measure(model, always_draft=False, draft="auto", **speed):
    params = ContextParams(model=model, threads=1, draft=draft, quant="q8_0")
    return measure_speed(params, SpeedParams(**SMALL | speed), lambda step: None, always_draft)


def reply(tokens, seconds):
    unused = {"text": "", "prompt_tokens": [], "logprobs": [], "cached_tokens": 0}
    return Completion(
        **unused, tokens=tokens, finish_reason="stop", first_token_s=1, decode_s=seconds
    )


def test_there_are_a_dozen_prompts_of_each_kind():
    assert [len(set(drafts.prompts_for(work))) for work in ("copy", "chat")] == [12, 12]


def test_three_sides_take_turns_and_only_two_of_them_draft(tiny, replies):
    report = measure(tiny, draft=tiny, measure="prefill,chat", against_wait=True)
    ours, plain, waiting = report.drafts
    assert [(one.side, one.draft, one.draft_depth > 1) for one in report.drafts] == [
        ("pipeline-run", tiny, True),
        ("no drafts", "none", True),
        ("draft-then-wait", tiny, False),
    ]
    assert min(ours.accepted, waiting.accepted) > plain.drafted == 0
    assert [one.equal_prompts for one in report.drafts] == [4, 4, 4]
    assert plain.speedup.overall == ours.tokens_per_s / plain.tokens_per_s
    # After the warm-ups and the prefill: six sides on one prompt, and five backwards on the next.
    drafted = "".join("x" if one.drafted_tokens else "-" for one in replies[3:14])
    assert drafted == "x-xxxx" + "xxx-x"

    assert json.loads(report.as_json())["drafts"][0]["accepted"] == ours.accepted
    rows = [row for row in csv.DictReader(io.StringIO(report.as_csv())) if row["measure"] == "chat"]
    assert float(rows[1]["speedup"]) == pytest.approx(plain.speedup.overall, rel=1e-3)
    console = Console(width=120, record=True, file=io.StringIO())
    console.print(report)
    assert f"{waiting.speedup.overall:.2f}x" in console.export_text()


@pytest.mark.parametrize("asked", [False, True])
def test_random_prompts_get_drafts_only_if_asked(tiny, replies, monkeypatch, asked):
    monkeypatch.setattr("pipeline.bench.speed.measure._why_no_share", lambda params: "not metered")
    report = measure(tiny, asked, draft=tiny, measure="decode,copy")
    assert bool(replies[1].drafted_tokens) == asked
    assert any("flatters --draft" in note for note in report.notes) == asked


def test_a_reply_that_differs_is_reported(tiny, replies, monkeypatch):
    honest = drafts._reply

    def faulty(switch, side, prompt, tokens):
        done = honest(switch, side, prompt, tokens)
        return replace(done, tokens=[0]) if (side.draft, prompt) == ("auto", "two") else done

    monkeypatch.setattr(drafts, "_reply", faulty)
    report = measure(tiny, measure="copy")
    assert [one.equal_prompts for one in report.drafts] == [3, 4]
    assert "In copy, pipeline-run gave other tokens for 1 of the prompts" in report.notes[-1]


def test_speed_is_all_tokens_over_all_time_with_each_prompt_at_its_median():
    ours, plain = DraftOptions(), DraftOptions(draft="none")
    long, short = [1] * 31, [2] * 11
    times = {ours: ([1, 9, 1], [4, 4, 4]), plain: ([6, 6, 6], [2, 2, 2])}
    replies = {
        side: [[reply(long, s) for s in first], [reply(short, s) for s in second]]
        for side, (first, second) in times.items()
    }
    drafted, other = draft_figures("copy", replies, ours, plain)
    assert (drafted.tokens_per_s, drafted.by_prompt, other.tokens_per_s) == (8, [30, 2.5], 5)
    assert (other.speedup.overall, other.speedup.worst, other.speedup.best) == (1.6, 0.5, 6)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"against_wait": True}, "--against-wait needs --measure copy or chat"),
        ({"measure": "chat", "against_single": True}, "--against-single has no effect"),
        ({"measure": "copy", "draft": "none"}, "compare drafts with --draft none"),
    ],
)
def test_flags_that_make_no_sense_together(tiny, options, cause):
    with pytest.raises(InputError, match=cause):
        measure(tiny, **options)
