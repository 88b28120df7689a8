import shutil

import pytest

from voxlens.core.errors import VoxlensError
from voxlens.core.metrics import read_metrics
from voxlens.report.tables import format_cell


def test_each_score_is_printed_once_beside_its_baselines(
    run_cli, get_trained_run, disable_evaluators, disable_report, tmp_path, capsys
):
    run = shutil.copytree(get_trained_run("stargan"), tmp_path / "run")
    capsys.readouterr()
    run_cli("test", run)
    printed = capsys.readouterr().out
    assert "Statistics only" in printed
    assert "test/" not in printed
    assert "test/mcd_nearest/john>ljspeech" in (run / "metrics.csv").read_text()


@pytest.mark.parametrize("split", ["val", "test"])
def test_the_printed_score_is_that_of_the_checkpoint_just_tested(
    split, run_cli, get_trained_run, disable_report, tmp_path, capsys
):
    run = shutil.copytree(get_trained_run("wavenet"), tmp_path / "run")
    for step in (2, 4, 2):
        capsys.readouterr()
        run_cli("test", next(run.glob(f"checkpoints/step-*{step}.ckpt")), "--split", split)
    curve, printed = read_metrics(run)[f"{split}/nll"], capsys.readouterr().out
    assert format_cell(curve[2]) in printed
    assert format_cell(curve[4]) not in printed
    assert list(curve) == ([2, 4] if split == "val" else [4, 2])  # The report takes the last.


@pytest.mark.parametrize("name", ["report.html", "metrics.csv"])
@pytest.mark.parametrize("command", ["test", "probe"])
def test_a_copied_checkpoint_leaves_the_users_own_files_alone(
    command, name, run_cli, get_trained_run, tmp_path
):
    checkpoint = shutil.copy(get_trained_run("wavenet") / "checkpoints/best.ckpt", tmp_path)
    (tmp_path / name).write_text("My own work")
    with pytest.raises(VoxlensError, match="did not write"):
        run_cli(command, checkpoint)
    assert (tmp_path / name).read_text() == "My own work"
