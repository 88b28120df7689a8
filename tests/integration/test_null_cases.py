"""A few seeded trials of benchmarks/null_cases.py. A label that leaks gets a claim in most trials."""

import runpy
from pathlib import Path

import pytest

BENCHMARK = runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "null_cases.py")
TRIAL_COUNTS = {
    "untrained": 1,
    "unrelated": 1,
    "file": 3,
    "recording": 3,
    "text": 3,
    "speaker": 3,
    "erasure": 2,
}


@pytest.mark.parametrize(("case", "trial_count"), TRIAL_COUNTS.items())
def test_a_null_case_is_scored_and_seldom_gets_a_claim(case, trial_count):
    trials = list(BENCHMARK["iter_trials"](case, trial_count, seed=0))
    assert sum(trial.is_scored for trial in trials) == trial_count
    assert sum(trial.has_false_claim for trial in trials) <= trial_count // 3
