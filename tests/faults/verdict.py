"""Whether a trial went right, by its journal and its logs."""

from dataclasses import dataclass, field

_LONGEST_LOG = 100_000  # characters


@dataclass
class Outcome:
    problems: list[str] = field(default_factory=list)
    missed: bool = False  # a fault did not land as meant, so the trial proves nothing
    repeats: int = 0  # of the trial, for that reason
    recoveries: int = 0
    resumed_s: float | None = None  # from the first detection to the next text
    drafted: bool = False  # a batch with drafts was seen
    stopped: bool = False  # the head named the file that had been replaced, and gave no answer


def judge(outcome, scenario, journal, expected, landed_at):
    """`expected` has the uninterrupted result of each request."""
    problem, pieces = outcome.problems.append, journal.events("piece")
    for failure in journal.events("failed"):
        if scenario.replaces_weights and "replaced.gguf" in failure["text"]:
            outcome.stopped = True
        else:
            problem(f"the head failed: {failure['text']}")
    for log in sorted(journal.path.parent.glob("*.log")):
        if "Traceback" in (text := log.read_text()):
            problem(f"a traceback in {log.name}")
        if len(text) > _LONGEST_LOG:
            problem(f"{log.name} has {len(text)} characters")

    # A head that is restarted, or that thaws in time, may have nothing to recover from.
    is_spared = scenario.phase == "swap" or scenario.complication == "lost head"
    for answered in (answers := journal.events("answered")):
        outcome.recoveries = answered["status"]["recoveries"]
        if not all(map(_agrees, answered["results"], expected)):
            problem("the tokens or their log-probabilities differ")
        if landed_at and not outcome.recoveries and not is_spared:
            problem("the head counts no recovery")
    for number, whole in enumerate(one["text"] for one in expected):
        text = "".join(piece["text"] for piece in pieces if piece["request"] == number)
        if text != (whole if answers else whole[: len(text)]):
            problem(f"the stream of request {number} differs")
    for settled in journal.events("settled"):
        _judge_the_end(outcome, scenario, settled, expected[0])

    detected, ready = journal.detections(landed_at), journal.logged("recovered in")
    ready = journal.logged("taking over from") or ready
    if detected and ready:
        after = [piece["at"] - detected[0] for piece in pieces if piece["at"] > ready[0]]
        outcome.resumed_s = min(after, default=None)


def _judge_the_end(outcome, scenario, settled, expected):
    problem, results, status = outcome.problems.append, settled["results"], settled["status"]
    if not all(_agrees(result, expected) for result in results):
        problem("the answer differs once the faults are undone")
    if (listed := len(status["members"])) != scenario.workers + 1:
        problem(f"{listed} ranks are listed, of {scenario.workers + 1}")
    # A worker that cannot join must leave the ring, and so the prompts' opening, as it was.
    is_left_alone = scenario.complication == "small cache"
    if scenario.prefix_cache and not results[0 if is_left_alone else 1]["cached_tokens"]:
        before = outcome.recoveries if is_left_alone else settled["before"]["recoveries"]
        if status["recoveries"] == before:
            problem("the prefix cache was empty")
        else:  # the machine stalled, and a further rank counted as lost
            outcome.missed = True


def _agrees(result, expected):
    return all(result[name] == expected[name] for name in result.keys() & expected.keys())
