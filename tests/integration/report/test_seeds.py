"""Runs that differ only in their seed are averaged. SciPy gives the expected intervals."""

import shutil

import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch import LightningModule
from scipy import stats
from torch.utils.data import DataLoader

import voxlens
from voxlens.commands.report import main
from voxlens.core.metrics import MetricsFile
from voxlens.report.probe_files import ProbeFiles, ProbeScore
from voxlens.report.results import read_results
from voxlens.report.run_page import build_run_page
from voxlens.report.seeds import combine_seeds


def write_config(directory, seed, **settings):
    config = {
        "seed_everything": seed,
        "model": {"name": "mlp"},
        "wandb": {"mode": str(directory)},
        **settings,
    }
    (directory / "config.yaml").write_text(yaml.safe_dump(config))
    return directory


def build_page(directories):
    return build_run_page(combine_seeds(read_results(directories)))


def compute_interval(values):
    return pytest.approx([np.mean(values), *stats.ttest_1samp(values, 0).confidence_interval()])


def get_row(page, figure, line, x):
    (row,) = [row[3:] for row in page.figures[figure].rows if row[1:3] == (line, x)]
    return list(row)


@pytest.mark.parametrize("count", [2, 3, 7])
def test_values_controls_and_gaps_get_an_interval_over_seeds(log_measure, count):
    scores, other = np.random.default_rng(count).uniform(size=(2, count))
    directories = [
        write_config(log_measure("sim", {"A": (scores[n], other[n], 0.01)}, run=f"base-seed{n}"), n)
        for n in range(count)
    ]
    page = build_page(directories)
    assert page.title == f"base ({count} seeds)"
    assert get_row(page, "sim_by_layer", "Initial weights", "A") == compute_interval(scores)
    assert get_row(page, "sim_by_layer", "Unrelated initialization", "A") == compute_interval(other)
    assert get_row(page, "sim_gap", "Gap", "A") == compute_interval(scores - other)


@pytest.mark.parametrize("seed", range(5))
def test_every_interval_over_seeds_is_within_the_limits(log_measure, seed):
    directories = []
    for index, (score, control) in enumerate(np.random.default_rng(seed).uniform(size=(2, 2))):
        for step in (1, 2):
            layers = {"A": (score, control, 0.3)}
            directory = log_measure("accuracy", layers, step, "quality", run=f"r{index}", limits=(0, 1))
        directories.append(write_config(directory, index))
    other = log_measure("accuracy", {"A": (0.9, 0.1, 0.3)}, 1, "quality", run="other", limits=(0, 1))
    figures = build_page([*directories, other]).figures
    assert set(figures) == {"accuracy_by_layer", "accuracy_gap", "accuracy_by_step"}
    for name, figure in figures.items():
        bounds = [row[4:] for row in figure.rows]
        assert np.nanmin(bounds) >= (-1 if name == "accuracy_gap" else 0)
        assert np.nanmax(bounds) <= 1


def test_claim_requires_every_seed_and_the_interval_over_seeds(log_measure):
    directories = []
    for seed, scattered in enumerate([0.15, 0.2, 0.9]):
        layers = {
            "clear": (0.8 + seed / 100, 0.1, 0.01),
            "within_the_speech": (0.11 + seed / 1e4, 0.1, 0.05),
            "scattered": (scattered, 0.1, 0.01),
        }
        directories.append(write_config(log_measure("sim", layers, run=f"run{seed}"), seed))
    (finding,) = build_page(directories).findings
    assert "exceeds the control's in clear." in finding.text


def test_runs_with_different_settings_or_equal_seeds_are_not_averaged(log_measure):
    def get_labels(*runs):
        directories = [
            write_config(
                log_measure("sim", {"A": (0.5, 0.1, 0.01)}, run=name), seed, data={"batch_size": size}
            )
            for name, seed, size in runs
        ]
        return [run.label for run in combine_seeds(read_results(directories))]

    assert get_labels(("a", 0, 4), ("b", 1, 8)) == ["a", "b"]
    assert get_labels(("c", 0, 4), ("d", 0, 4)) == ["c", "d"]
    assert get_labels(("x1", 0, 4), ("x2", 0, 8), ("x3", 1, 4), ("x4", 1, 8)) == [
        "x1 (2 seeds)",
        "x2 (2 seeds)",
    ]


def test_curves_stop_with_the_shortest_seed_and_tests_take_each_best_step(tmp_path):
    losses, tests = [[3.0, 2.0, 1.0], [5.0, 2.5]], [0.5, 0.75]
    for seed, curve in enumerate(losses):
        for step, value in enumerate(curve):
            MetricsFile(tmp_path / f"r{seed}").append(step, {"val_loss": value})
        MetricsFile(tmp_path / f"r{seed}").append(len(curve) - 1, {"test/error": tests[seed]})
    (mean,) = combine_seeds(read_results([write_config(tmp_path / f"r{n}", n) for n in range(2)]))
    assert mean.metrics["val_loss"] == {0: 4.0, 1: 2.25}
    assert list(mean.metrics["test/error"].values()) == [0.625]
    assert any("ended at steps 2, 1" in line for line in mean.notices)
    assert get_row(build_run_page([mean]), "val_loss_by_step", "Model", 1) == compute_interval([2.0, 2.5])


def test_probes_and_erasure_are_averaged_only_if_every_seed_has_them(probe_directory, tmp_path):
    directories, values = [], [0.8, 0.82, 0.87]
    for seed, value in enumerate(values):
        directories.append(write_config(shutil.copytree(probe_directory, tmp_path / f"seed{seed}"), seed))
        probed = ProbeFiles(directories[-1]).read()
        for kind in ("layer", "erased"):
            probed.scores["trained", kind, "phone"]["T1"] = ProbeScore(value, value - 0.02, value + 0.02, 0.1)
        ProbeFiles(directories[-1]).write(probed)
    page = build_page(directories)
    assert get_row(page, "probed-phone_by_layer", "Trained", "T1") == compute_interval(values)
    assert get_row(page, "erased-phone_by_layer", "Erased", "T1") == compute_interval(values)
    assert any(finding.text.startswith("The model uses it in T1.") for finding in page.findings)

    ProbeFiles(directories[0]).settings.unlink()
    (mean,) = combine_seeds(read_results(directories))
    assert mean.probe_record is None
    assert any("`probe` are omitted" in line for line in mean.notices)


@pytest.mark.usefixtures("disable_rendering")
def test_command_averages_seeds_unless_separate(log_measure, tmp_path):
    directories = [
        str(write_config(log_measure("sim", {"A": (n / 2, 0.1, 0.01)}, run=f"r{n}"), n)) for n in range(2)
    ]
    for flags, combined in (([], True), (["--separate"], False)):
        main([*directories, "--out", str(tmp_path / "page.html"), *flags])
        assert ("r (2 seeds)" in (tmp_path / "page.html").read_text()) == combined


def test_runs_with_custom_loaders_are_not_averaged(tmp_path, disable_report):
    class Net(LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    overrides = {"svcca": {"every": 0}, "probes": {"every": 0}, "trainer": {"max_steps": 1}}
    runs = [
        voxlens.fit(
            Net,
            data=DataLoader(torch.full((2, 4), n + 1.0)),
            seed_everything=n,
            out=tmp_path / f"r{n}",
            **overrides,
        )
        for n in range(2)
    ]
    assert len(combine_seeds(read_results(runs))) == 2
