import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import signal, stats

from voxlens.callbacks.probes import scores
from voxlens.callbacks.probes.scores import Problem


def make_problem(y, block_rows) -> Problem:
    blocks = torch.arange(len(y)) // block_rows
    return Problem(y, blocks % 4, blocks, torch.zeros_like(blocks), blocks)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.sampled_from([3, 1000]))
def test_rank_correlations_equal_scipys_with_ties(seed, levels):
    torch.manual_seed(seed)
    a, b = torch.randint(levels, (2, 90, 2)).double()
    direct = [stats.spearmanr(a[:, d], b[:, d])[0] for d in range(2)]
    score = scores.spearman(a, make_problem(b, 18))
    assert score.parts == pytest.approx(direct, abs=1e-09)
    assert score.value == pytest.approx(np.mean(direct))


def test_snr_is_not_raised_by_an_offset_in_the_signal():
    truth = torch.tensor([1.0, -1.0] * 10)[:, None] + 100
    assert scores.snr(truth + 0.1, make_problem(truth, 4)).value == pytest.approx(20, abs=1e-3)


def generate_trial(measure, utterances, rng):
    """Return a prediction of autocorrelated signals, with an error variance that differs by utterance."""
    white = rng.normal(size=(2, utterances, 150))
    autocorrelated = signal.lfilter([np.sqrt(1 - 0.9**2)], [1, -0.9], white)[..., 50:]
    truth = autocorrelated[0] + 0.3 * rng.normal(size=(utterances, 1))
    prediction = truth + autocorrelated[1] * rng.uniform(0.4, 1.0, (utterances, 1))
    prediction, truth = (torch.from_numpy(values).reshape(-1, 1) for values in (prediction, truth))
    return prediction, make_problem(
        truth.exp() if measure == "itakura_saito" else truth, utterances // 20 * 100
    )


@pytest.mark.parametrize("measure", ["snr", "itakura_saito"])
def test_intervals_of_a_fixed_prediction_cover_at_their_stated_rate_or_a_little_more(measure):
    rng, score = np.random.default_rng(0), getattr(scores, measure)
    true = score(*generate_trial(measure, 4000, rng)).value
    trials = [score(*generate_trial(measure, 20, rng)) for _ in range(200)]
    assert 0.92 <= np.mean([trial.low <= true <= trial.high for trial in trials]) <= 0.995


def test_a_perfect_accuracy_on_few_utterances_has_a_wilson_interval():
    truth = torch.arange(400) // 100
    score = scores.accuracy(truth, make_problem(truth, 100))
    assert (score.value, score.high, score.chance) == (1, 1, 0.25)
    assert score.low == pytest.approx(stats.binomtest(4, 4).proportion_ci(method="wilson").low, abs=1e-3)


def test_a_gain_is_paired():
    """Accuracy varies widely between blocks, but each block gains exactly one correct row."""
    index, truth = torch.arange(1000), torch.zeros(1000, dtype=torch.long)
    better, worse = (
        scores.accuracy((index % 100 >= index // 100 * 10 + extra_correct).long(), make_problem(truth, 100))
        for extra_correct in (1, 0)
    )
    gain = scores.compute_gain(better, worse)
    assert better.high - better.low > 0.3
    assert (gain.low, gain.value, gain.high) == pytest.approx((0.01, 0.01, 0.01))
