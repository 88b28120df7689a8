"""format-N/ holds tiny run directories as the first release of each format wrote them. They never change."""

import shutil
from pathlib import Path

import pytest

from voxlens.core.metrics import read_metrics
from voxlens.zoo.checkpoint import FORMAT

pytestmark = pytest.mark.usefixtures("limit_analyses", "disable_samples")

RUNS = sorted(Path(__file__).parents[2].glob("data/format-*/*"))


def test_current_format_has_a_run_for_each_model():
    assert {run.name for run in RUNS if run.parent.name == f"format-{FORMAT}"} == {
        "mlp",
        "stargan",
        "wavenet",
    }


@pytest.mark.parametrize("run", RUNS, ids=lambda run: f"{run.parent.name}-{run.name}")
def test_released_run_resumes_with_its_stored_current_and_initial_weights(
    run, run_cli, disable_report, tmp_path
):
    run_directory = shutil.copytree(run, tmp_path / "run")
    run_cli("fit", "--resume", run_directory, "--trainer.max_steps=4", "--trainer.accelerator=cpu")
    # after.csv is what the release itself logged for these two steps.
    shutil.copy(run / "after.csv", tmp_path / "metrics.csv")
    expected, actual = read_metrics(tmp_path), read_metrics(run_directory)
    for key in (key for key in expected if key.startswith(("val/", "train/", "weight_change/"))):
        assert actual[key] == pytest.approx(expected[key], rel=1e-2, abs=1e-3), key
