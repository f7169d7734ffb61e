"""A quick subset of scripts/faults, and proof that its verdicts can be bad."""

import copy
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest

from tests.faults.harness import Harness
from tests.faults.scenario import COMPLICATIONS, KINDS, PHASES, SEEDS, scenario

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs all of 127.0.0.0/8")

QUICK = (0, 3, 5, 10, 11, 18, 20, 31, 34, 35, 75)
KILL_IN_DECODE = scenario(8)


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    with closing(Harness(tmp_path_factory.mktemp("faults"))) as harness:
        yield harness


@pytest.fixture(scope="module")
def trials(harness, request):
    """The selected seeds run side by side, since they mostly wait."""
    tests = (one for one in request.session.items if "trials" in one.fixturenames)
    seeds = [one.callspec.params["seed"] for one in tests]
    with ThreadPoolExecutor(4) as pool:
        yield {seed: pool.submit(harness.run, scenario(seed)) for seed in seeds}


@pytest.mark.parametrize("seed", QUICK)
@pytest.mark.slow_unless(seed=[5, 20])
def test_a_fault_changes_no_token(trials, seed):
    outcome, logs = trials[seed].result()
    assert outcome.problems == [], f"{scenario(seed)}; the logs are in {logs}"
    assert outcome.recoveries or scenario(seed).complication == "lost head"


def test_the_seeds_cover_every_kind_phase_count_and_feature():
    scenarios = list(map(scenario, SEEDS))
    cases = [(one.faults[0].kind, one.phase, len(one.faults)) for one in scenarios]
    plain = Counter(
        case for case, one in zip(cases, scenarios, strict=True) if not one.complication
    )
    assert list(plain.values()) == [25] * (2 * len(KINDS) * len(PHASES))
    assert [{cases[seed][at] for seed in QUICK} for at in range(3)] == [{*KINDS}, {*PHASES}, {1, 2}]
    drawn = Counter(feature for one in scenarios for feature in one.features)
    features = {"cluster key", "published key", "draft model", "prefix cache", "server"}
    assert features <= {feature for seed in QUICK for feature in scenarios[seed].features}
    assert min(drawn[name] for name in {*features, *COMPLICATIONS} - {None}) >= 50


@pytest.mark.slow
def test_a_failed_run_a_wrong_value_and_a_hang_are_caught(harness):
    outcome, _ = harness.run(KILL_IN_DECODE, peer_timeout=30, on_failure="fail")
    assert "the head failed" in outcome.problems[0]
    expected = copy.deepcopy(harness.reference(KILL_IN_DECODE.hybrid)[1])
    expected[0]["logprobs"][-1] += 1e-6
    outcome, _ = harness.run(replace(KILL_IN_DECODE, faults=()), peer_timeout=30, expected=expected)
    assert "log-probabilities differ" in outcome.problems[0]
    outcome, _ = harness.run(scenario(9), peer_timeout=1000, deadline_s=1)
    assert "no end within" in outcome.problems[0]


@pytest.mark.slow
def test_a_fault_in_another_phase_than_meant_does_not_count(harness):
    early = replace(KILL_IN_DECODE.faults[0], phase="prefill", kind="restart")
    outcome, _ = harness.run(replace(KILL_IN_DECODE, faults=(early,)), peer_timeout=30, tries=1)
    assert "did not land as meant" in outcome.problems[0]
