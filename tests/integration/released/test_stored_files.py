"""Everything that 0.3.0 stored still opens.

scripts/write_release_fixtures.py wrote 0.3.0/*.tar.xz with that release. Never regenerate them.
test_released_formats.py covers the zoo models' run directories.
"""

import csv
import shutil
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pandas as pd
import pytest
import soundfile
import torch

import voxlens
from voxlens.callbacks import SVCCA, Probes
from voxlens.datamodules.speech import SpeechData
from voxlens.zoo.mlp.module import MLP

ARCHIVES = Path(__file__).parents[2] / "data" / "0.3.0"
FORMAT_2_RUNS = Path(__file__).parents[2] / "data" / "format-2"
MLP_SETTINGS = {"first_units": 4, "second_units": 4, "val_stride": 160, "warmup": 0}
STUDY_OPTIONS = {
    "preset": "demo",
    "model": MLP_SETTINGS,
    "trainer": {"max_steps": 2, "val_check_interval": 2, "precision": 32},
    "svcca": {"every": 2},
    "probes": {"every": 0},
    "wandb": {"mode": "disabled"},
}


@pytest.fixture
def unpack_fixture(tmp_path):
    """Return a function that extracts a fixture by name and returns its directory."""

    def unpack(name):
        shutil.unpack_archive(ARCHIVES / f"{name}.tar.xz", tmp_path, filter="data")
        return tmp_path / name

    return unpack


def read_metric_rows(path):
    """Return a metrics.csv as `{(step, key): value}`, without voxlens's own reader."""
    rows = csv.DictReader(path.read_text().splitlines())
    return {(int(row["step"]), row["key"]): float(row["value"]) for row in rows}


def test_saved_voice_converts_as_before_and_replaces_the_old_output(unpack_fixture, run_cli):
    directory = unpack_fixture("voice")
    output_path = directory / "converted" / "input.wav"
    expected, expected_rate = soundfile.read(output_path)
    flags = ["--target", directory / "norman.voice", "--out", output_path.parent]
    run_cli("convert", FORMAT_2_RUNS / "stargan", directory / "input.wav", *flags)
    actual, sample_rate = soundfile.read(output_path)
    assert sample_rate == expected_rate
    # Magnitude spectra, since rounding can shift the vocoder's pulses.
    spectra = [np.abs(np.fft.rfft(waveform.reshape(-1, 400))).ravel() for waveform in (actual, expected)]
    assert np.corrcoef(spectra)[0, 1] > 0.99


@pytest.mark.usefixtures("disable_rendering")
def test_probe_results_with_erasure_are_reported_whole(unpack_fixture, run_cli):
    directory = unpack_fixture("probe")
    stored = pd.read_csv(directory / "analysis" / "probes.csv").query("weights == 'trained'")
    run_cli("report", directory)
    tables = "".join(path.read_text() for path in directory.glob("report_figures/*.csv"))
    rows = stored.query("kind in ('layer', 'baseline', 'erased', 'erased_control')")
    assert set(rows.target) == {"f0", "phone", "abx_within", "cca_phone"}
    reported = [float(cell) for row in csv.reader(tables.splitlines()) for cell in row if is_number(cell)]
    for row in rows.itertuples():
        assert np.isclose(reported, row.value, rtol=1e-4, atol=0).any(), row


def is_number(text):
    return pd.notna(pd.to_numeric(text, errors="coerce"))


@pytest.mark.usefixtures("disable_rendering")
def test_compare_reruns_into_its_old_directory_with_the_same_columns(unpack_fixture, run_cli):
    directory = unpack_fixture("compare")
    expected = pd.read_csv(directory / "compare_figures" / "svcca_matrix.csv")
    run_cli("compare", FORMAT_2_RUNS / "mlp", FORMAT_2_RUNS / "wavenet", "--utterances=8", "--out", directory)
    actual = pd.read_csv(directory / "compare_figures" / "svcca_matrix.csv")
    pd.testing.assert_frame_equal(actual[expected.columns], expected, atol=0.1)


@pytest.mark.usefixtures("disable_rendering")
def test_finished_study_has_nothing_left_to_run_and_rewrites_its_page(unpack_fixture):
    directory = unpack_fixture("study")
    stored = {path: path.read_bytes() for path in directory.glob("only-seed0/*/*")}
    plan = voxlens.study(directory / "plan.yaml", out=directory, plan_only=True, **STUDY_OPTIONS)
    assert plan.commands == []
    results = voxlens.study(directory / "plan.yaml", out=directory, **STUDY_OPTIONS)
    assert list(results.runs) == ["only-seed0"]
    assert "test/mse" in set(results.metrics().key)
    assert "Two steps of a small MLP" in results.report.read_text()
    assert [path.name for path, content in stored.items() if path.read_bytes() != content] == []


@pytest.mark.usefixtures("disable_rendering")
def test_finetune_run_resumes_and_tests_without_the_pretrained_files(unpack_fixture):
    directory = unpack_fixture("finetune")
    expected = read_metric_rows(directory / "after.csv")  # What 0.3.0 logged on this resume.
    run = voxlens.fit(resume=directory, trainer={"max_steps": 4})
    actual = read_metric_rows(directory / "metrics.csv")
    for key in ("train/loss", "val/loss", "weight_change/T2"):
        assert actual[4, key] == pytest.approx(expected[4, key], rel=1e-2), key
    assert run.test()["test/per"] > 0


@pytest.mark.usefixtures("disable_rendering")
def test_callbacks_resume_from_their_state_into_their_output_directory(unpack_fixture, run_cli):
    directory = unpack_fixture("callback")
    stored = read_metric_rows(directory / "metrics.csv")
    callbacks = [SVCCA(every=2, out=directory), Probes(["phone"], positions=1000, every=2, out=directory)]
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer = pl.Trainer(max_steps=4, accelerator="cpu", callbacks=callbacks, **quiet)
    data = SpeechData("demo", speakers=["john"], batch_size=4, f0_tracker="dio")
    trainer.fit(MLP(**MLP_SETTINGS), datamodule=data, ckpt_path=directory / "trainer.ckpt")
    actual = read_metric_rows(directory / "metrics.csv")
    assert actual[2, "svcca/H1"] == pytest.approx(stored[2, "svcca/H1"])
    initial = torch.load(directory / "trainer.ckpt")["callbacks"]["SVCCA"]["initial"]
    start, end = (
        torch.cat([weights[f"network.hidden.{name}"].flatten() for name in ("weight", "bias")])
        for weights in (initial, trainer.lightning_module.state_dict())
    )
    assert actual[4, "weight_change/H2"] == pytest.approx(
        float((end - start).norm() / start.norm()), rel=1e-3
    )
    assert (4, "probe/phone/H1") in actual
    run_cli("report", directory)
    assert "H1" in (directory / "report_figures" / "svcca_by_layer.csv").read_text()
