"""Gaps between a model and its baseline, checked against SciPy."""

import numpy as np
import pytest
import torch
from scipy import stats

from voxlens.datamodules.batch import Needs
from voxlens.datamodules.speech import SpeechData
from voxlens.report.results import read_results
from voxlens.report.run_page import assess_runs
from voxlens.zoo.gaps import compute_gap_scores
from voxlens.zoo.wavenet import mulaw
from voxlens.zoo.wavenet.baseline import compute_bigram_nll, fit_bigram_table

pytestmark = pytest.mark.usefixtures("disable_samples")


@pytest.mark.parametrize("seed", range(3))
def test_the_interval_is_a_t_interval_over_sentences_and_not_over_readings(seed):
    differences = np.random.default_rng(seed).normal(size=(8, 3))
    scores = compute_gap_scores(
        "x", [(row, value, 2.0) for row, values in enumerate(differences) for value in values]
    )
    interval = stats.ttest_1samp(differences.mean(1), 0).confidence_interval()
    assert list(scores.values()) == pytest.approx([differences.mean(), *interval])
    assert not compute_gap_scores("x", [(row % 4, 1.0, 1.0) for row in range(100)])


def test_counted_pairs_score_the_conditional_entropy_of_the_training_speech(tiny_corpus):
    data = SpeechData("folder", tiny_corpus)
    data.prepare(Needs())
    speech, table = [batch["audio"] for batch in data.get_batcher("train", ["audio"])], fit_bigram_table(data)
    pairs = np.concatenate([mulaw.encode(audio)[0].unfold(0, 2, 1) for audio in speech])
    entropies = [stats.entropy(np.unique(x, axis=0, return_counts=True)[1]) for x in (pairs, pairs[:, 0])]
    nats = torch.cat([compute_bigram_nll(table, audio)[0] for audio in speech]).mean()
    assert float(nats) == pytest.approx(entropies[0] - entropies[1], abs=0.01)


@pytest.mark.parametrize(
    ("model", "key", "baseline"),
    [("wavenet", "nll", "pairs"), ("mlp", "mse", "linear"), ("stargan", "mcd", "statistics")],
)
def test_untrained_model_has_no_positive_finding(
    run_cli, make_fit_arguments, disable_report, tmp_path, model, key, baseline
):
    flags = [flag for flag in make_fit_arguments(model, steps=2) if not flag.startswith("--data.root")]
    flags += ["--data.speakers=[john,cori]" if model == "stargan" else "--data.speakers=[john]"]
    run_cli("fit", *flags, "--model.lr=0", "--svcca.every=0", "--probes.every=0", "--out", tmp_path / "run")
    (run,) = read_results([tmp_path / "run"])
    score, baseline_score, gap = (run.metrics[f"val/{key}{end}"][2] for end in ("", f"_{baseline}", "_gap"))
    assert gap == pytest.approx(score - baseline_score, abs=1e-4)
    (finding, *_) = findings = assess_runs(run)
    assert "the gap is" in finding.text
    assert not any(finding.positive for finding in findings)
