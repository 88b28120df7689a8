import csv
import shutil

import pytest

import voxlens
from voxlens.core.metrics import read_metrics

pytestmark = pytest.mark.usefixtures("limit_analyses", "disable_samples", "disable_rendering")


def test_a_run_against_its_initial_weights_gives_the_live_curves(get_trained_run):
    history, live = (
        voxlens.compare(get_trained_run("wavenet")).record.history,
        read_metrics(get_trained_run("wavenet")),
    )
    assert list(history) == [2, 4]
    assert len(history[2]["svcca"]) == 3
    for step, scores in history.items():
        for key in ("svcca", "svcca_low", "svcca_null", "cka"):
            expected = {layer: live[f"{key}/{layer}"][step] for layer in scores[key]}
            assert scores[key] == pytest.approx(expected, abs=1e-5)


def test_networks_of_different_depth_start_with_the_same_early_layers(
    run_cli, make_fit_arguments, disable_report, tmp_path
):
    for blocks in (1, 2):
        flags = f"--model.blocks={blocks} --model.lr=0 --svcca.every=0 --probes.every=0".split()
        run_cli("fit", *make_fit_arguments("wavenet", 1), *flags, "--out", tmp_path / str(blocks))
    table = voxlens.compare(tmp_path / "1", tmp_path / "2", utterances=6).table.set_index(["first", "second"])
    assert len(table) == 3 * 6
    assert table.svcca["L3", "L3"] == pytest.approx(1)
    assert table.svcca["L1", "L6"] < 0.999


def test_models_that_read_different_features_are_compared(run_cli, get_trained_run, tmp_path, capsys):
    run = shutil.copytree(get_trained_run("mlp"), tmp_path / "run")
    run_cli("compare", run, get_trained_run("stargan"), "--utterances=10")
    (figure_directory,) = run.glob("compare/4-with-*/compare_figures")
    with (figure_directory / "svcca_matrix.csv").open() as file:
        assert {row[0] for row in csv.reader(file)} > {"H1", "H2"}
    assert "H2" in capsys.readouterr().out
