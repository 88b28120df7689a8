import math
import runpy
from pathlib import Path

import pytest
import torch
from scipy import stats

from voxlens.callbacks.probes import differences, transfer
from voxlens.callbacks.probes.classifiers import classify, classify_means
from voxlens.callbacks.probes.rows import project, unproject
from voxlens.callbacks.probes.scores import REFITTING_AT_CHANCE

BENCHMARK = runpy.run_path(str(Path(__file__).parents[4] / "benchmarks" / "null_differences.py"))


@pytest.mark.parametrize("case", ["accuracy of frames", "correlation of frames"])
def test_each_test_ignores_noise_and_finds_a_planted_difference(case):
    null, planted = (BENCHMARK["count_claims"](case, strength, 4) for strength in (1, 0.2))
    assert null.total() <= 1
    assert min(planted[question] for question in BENCHMARK["QUESTIONS"]) >= 3


def make_predictions(speaker_count, seed=0):
    """Return the predictions, labels and speakers of 50 rows a speaker, with an accuracy for each."""
    torch.manual_seed(seed)
    speakers = torch.arange(speaker_count).repeat_interleave(50)
    y = torch.arange(len(speakers)) % 2
    is_correct = torch.rand(len(y)) < torch.rand(speaker_count)[speakers]
    return y.where(is_correct, 1 - y), y, speakers


def test_shared_blocks_give_a_paired_t_interval():
    rows = [make_predictions(10, seed) for seed in (0, 1)]
    _, low, high, _ = differences.subtract_scores(*(differences.score_rows("accuracy", *r, 4) for r in rows))
    means = [(prediction == y).double().view(10, -1).mean(1) for prediction, y, _ in rows]
    expected = stats.ttest_rel(*means).confidence_interval()
    assert low + high == pytest.approx(expected.low + expected.high)
    assert high - low == pytest.approx(REFITTING_AT_CHANCE * (expected.high - expected.low))


def test_groups_of_different_speakers_get_welchs_standard_error():
    prediction, y, speakers = make_predictions(60)
    groups = {"a": speakers < 20, "b": speakers >= 20}
    value, _, high, block_count = differences.compare_groups("accuracy", prediction, y, speakers, groups)[1][
        "a", "b"
    ]
    means = (prediction == y).double().view(60, -1).mean(1)
    standard_error = (high - value) / REFITTING_AT_CHANCE / stats.t.ppf(0.975, 19)
    assert block_count == 20
    assert value / standard_error == pytest.approx(
        stats.ttest_ind(means[:20], means[20:], equal_var=False).statistic, rel=0.03
    )


def test_a_group_with_few_speakers_has_a_score_and_no_test():
    prediction, y, speakers = make_predictions(20)
    groups = {"few": speakers < 4, "a": (speakers >= 4) & (speakers < 12), "b": speakers >= 12}
    scores, tests = differences.compare_groups("accuracy", prediction, y, speakers, groups)
    assert scores["few"].value == pytest.approx(float((prediction == y)[:200].double().mean()))
    assert not scores["few"].has_interval
    assert math.isnan(tests["few", differences.OTHER_GROUPS][1])
    assert math.isfinite(tests["a", differences.OTHER_GROUPS][1])


@pytest.mark.parametrize(("fit", "unit_count"), [(classify, 5), (classify_means, 5), (classify_means, 90)])
def test_each_folds_probe_reproduces_its_predictions_from_raw_units(fit, unit_count):
    torch.manual_seed(0)
    y, folds, probes = torch.arange(80) // 4 % 3, torch.arange(80) % 4, []
    y[0] = 3  # A class that fold 0's probe never sees.
    x = (torch.randn(4, unit_count)[y] + torch.randn(80, unit_count)) * torch.rand(unit_count) * 30 + 100
    prediction = fit(x, y, folds, fits=probes)
    for fold, probe in enumerate(probes):
        assert torch.equal(probe(x[folds == fold].double()).argmax(1), prediction[folds == fold])


def test_unprojected_weights_equal_the_projection_followed_by_the_probe():
    x, weight = torch.randn(5, 23, dtype=torch.float64), torch.randn(7, 3, dtype=torch.float64)
    torch.testing.assert_close(x @ unproject(weight, 23), project(x, 7) @ weight)


def test_a_test_utterance_is_scored_by_the_fold_that_excludes_its_relatives():
    fitted_keys = [["ann", "ann/1"], ["bob", "bob/1"], ["cy", "cy/1"]]
    keys = [["x", "x/1"], ["x", "x/2"], ["ann", "ann/9"], ["cy", "cy/9"], ["new", "new/1"]]
    rows = transfer.assign_test_blocks(
        keys,
        fitted_keys,
        {0: (0, 0), 1: (1, 1), 2: (2, 2)},
        [1, 0, 2, 0, 2],
        [True, False, False, True, False],
    )
    renamed_copy, same_speaker_as_copy, same_name, conflict, unrelated = rows.tolist()
    assert renamed_copy == same_speaker_as_copy == [1, 1]
    assert same_name == [0, 0]
    assert conflict[0] == -1
    assert unrelated == [2, transfer.MAX_BLOCKS]
