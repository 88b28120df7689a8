"""Each zoo model's own losses and scores, after `fit`."""

import shutil

import numpy as np
import pytest
import torch

from voxlens.core.metrics import read_metrics
from voxlens.datamodules.audio.files import read_audio
from voxlens.datamodules.corpora import CORPORA
from voxlens.training.runs import open_run
from voxlens.zoo import load

pytestmark = pytest.mark.usefixtures("limit_analyses", "disable_samples")


def test_identity_network_equals_statistics_baseline(
    run_cli, make_fit_arguments, disable_report, disable_evaluators, tmp_path
):
    flags = ["--model.lr=0", "--model.skip=true", "--svcca.every=0", "--probes.every=0"]
    run_cli("fit", *make_fit_arguments("stargan", 1), *flags, "--out", tmp_path)
    run_cli("test", tmp_path)
    scores = {key: curve[1] for key, curve in read_metrics(tmp_path).items()}
    for name in ("mcd", "f0_error", "variance_ratio", "modulation_distance"):
        assert scores[f"test/{name}"] == pytest.approx(scores[f"test/{name}_statistics"], rel=0.01)
        directions = [scores[f"test/{name}/{way}"] for way in ("john>ljspeech", "ljspeech>john")]
        assert scores[f"test/{name}"] == pytest.approx(np.mean(directions))
    assert scores["test/f0_error"] < 0.6 * scores["test/f0_error_source"]


def test_falsely_paired_texts_get_only_nonparallel_measures(
    run_cli, make_fit_arguments, tiny_corpus, disable_report, disable_evaluators, tmp_path
):
    voices = shutil.copytree(tiny_corpus, tmp_path / "voices", ignore=shutil.ignore_patterns("*.lab"))
    for index, file in enumerate(sorted((voices / "john").iterdir())):  # The same names, and other texts.
        shutil.copy(CORPORA["demo"].root / f"john/s{index + 21}.ogg", file)
    run_cli(
        "fit",
        *make_fit_arguments("stargan", 1),
        f"--data.root={voices}",
        "--probes.every=0",
        "--svcca.every=0",
        "--out",
        tmp_path / "run",
    )
    run_cli("test", tmp_path / "run")
    keys = read_metrics(tmp_path / "run").keys()
    assert {"val/distance_nearest", "test/mcd_nearest", "test/modulation_distance"} <= keys
    assert not {"val/distance", "val/mcd", "test/mcd"} & keys
    assert (tmp_path / "run/checkpoints/best.ckpt").exists()


def test_the_papers_losses_train_all_but_the_frozen_layers(
    run_cli, make_fit_arguments, disable_report, tmp_path
):
    flags = ["--preset=paper", "--data.sample_rate=16000", "--model.frozen=[R2]", "--probes.every=0"]
    run_cli("fit", *make_fit_arguments("stargan", 2), *flags, "--out", tmp_path)
    run = open_run(tmp_path)
    unchanged = {
        name
        for name, weights in run.module.named_parameters()
        if torch.equal(weights, run.initial_weights[name])
    }
    assert unchanged == {f"generator.R2.{name}" for name in ("conv.weight", "gamma", "beta")}
    logged = {key: curve[2] for key, curve in read_metrics(tmp_path).items() if key.startswith("train/")}
    equation_5 = logged["train/adversarial"] + 10 * logged["train/cycle"] + 5 * logged["train/identity"]
    assert logged["train/generator"] == pytest.approx(equation_5, rel=1e-5)


def test_the_last_sample_baseline_equals_a_direct_count(
    run_cli, get_trained_run, tiny_corpus, disable_report, tmp_path
):
    run = shutil.copytree(get_trained_run("mlp"), tmp_path / "run")
    run_cli("test", run)
    summary = load(run).summary
    recordings = [
        read_audio(next(tiny_corpus.glob(f"{name}*.ogg")), 16000) for name in summary.splits["test"]
    ]
    errors = np.concatenate([np.diff(audio)[319:-159] for audio in recordings]) / summary.audio_std
    (score,) = read_metrics(run)["test/mse_last_sample"].values()
    assert score == pytest.approx(np.square(errors).mean(), rel=1e-4)
    assert max(read_metrics(run)["test/mse_linear"].values()) < 0.8 * score


def test_both_layers_have_a_weight_change_and_a_gradient_norm(get_trained_run):
    metrics = read_metrics(get_trained_run("mlp"))
    for key in ("weight_change/H1", "weight_change/H2", "grad_norm/H1", "grad_norm/H2"):
        assert metrics[key][4] > 0
