"""The rule for writing, as `probe`, `compare`, `report` and `analyze` apply it."""

import math
import resource
from pathlib import Path
from types import SimpleNamespace

import pytest

from voxlens.comparison_results import check_comparison_directory, make_comparison
from voxlens.core.comparison import ComparedModel, LayerComparison
from voxlens.core.errors import VoxlensError
from voxlens.core.measures import Measure
from voxlens.core.metrics import MetricsFile
from voxlens.probe_results import choose_probe_directory, save_probe_results
from voxlens.report.probe_files import ProbeFiles, ProbeRecord, ProbeScore, ProbeSettings
from voxlens.result_directory import choose_analysis_directory

MODEL = SimpleNamespace(name="final", step=None, folder=None)
"""Stands for both exp1/final and exp2/final, which differ only in their scores."""


@pytest.fixture(autouse=True)
def change_directory(disable_rendering, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def save_probe(score, notices=()):
    targets = {"f0": Measure("f0", "F0", kind="probe", by_layer=True, better="higher")}
    settings = ProbeSettings(None, 16000, [], {"T1": None}, {"f0": "spearman"}, None, [], targets, "final")
    settings.notices.extend(notices)
    record = ProbeRecord(settings)
    record.scores["trained", "layer", "f0"]["T1"] = ProbeScore(score, 0.0, 1.0, math.nan)
    save_probe_results(record, MODEL, choose_probe_directory(MODEL, "out"))


def read_score(directory):
    return ProbeFiles(Path(directory)).read().scores["trained", "layer", "f0"]["T1"].value


def save_comparison(score, out=None):
    models = [ComparedModel("final", {"T1": 4})] * 2
    measures = [Measure("svcca", "SVCCA", kind="similarity", by_layer=True)]
    pair = "T1", "T1"
    record = LayerComparison(*models, measures, {pair: {"svcca": score}}, dict([pair]), {pair: 9})
    return make_comparison(record, MODEL, MODEL).write(out)


def test_comparisons_of_models_with_one_name_get_separate_directories():
    first, second, repeated = (save_comparison(score) for score in (0.125, 0.875, 0.875))
    assert repeated == second
    assert "0.125" in first.read_text(encoding="utf-8")
    assert "0.875" in second.read_text(encoding="utf-8")
    assert not list(Path().rglob("earlier-*"))


def test_second_comparison_in_one_directory_archives_the_first():
    for score in (0.125, 0.875):
        save_comparison(score, "out")
    for directory, score in (("out/earlier-1", "0.125"), ("out", "0.875")):
        assert any(score in path.read_text() for path in Path(directory).glob("compare_figures/*.csv"))


def test_probes_of_models_with_one_name_are_both_kept_with_their_pages():
    save_probe(0.125, notices=["Filled the cache."])
    save_probe(0.125)
    save_probe(0.875)
    assert read_score("out") == 0.875
    assert read_score("out/analysis/earlier-1") == 0.125
    assert "0.125" in Path("out/earlier-1/report.html").read_text(encoding="utf-8")
    assert len(list(Path().rglob("earlier-*"))) == 2


@pytest.mark.parametrize("max_file_size", [0, 300, 2000])
def test_second_probe_can_be_repeated_after_a_full_disk(max_file_size):
    save_probe(0.125)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, limits[1]))
        try:
            save_probe(0.875)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    save_probe(0.875)
    assert read_score("out") == 0.875
    assert read_score("out/analysis/earlier-1") == 0.125


@pytest.mark.parametrize("is_complete", [True, False])
def test_probe_directory_without_manifests_is_recognized(is_complete):
    save_probe(0.125)
    for manifest in Path().rglob(".*.voxlens"):
        manifest.unlink()
    if not is_complete:
        Path("out/analysis/probes.json").unlink()
    save_probe(0.875)
    assert read_score("out") == 0.875
    assert "0.125" in Path("out/analysis/earlier-1/probes.csv").read_text()


@pytest.mark.parametrize(
    ("name", "check"),
    [
        ("report.html", lambda: choose_probe_directory(MODEL, "out")),
        ("analysis/probes.csv", lambda: choose_probe_directory(MODEL, "out")),
        ("metrics.csv", lambda: choose_analysis_directory("lens", [MODEL], "out")),
        ("analysis/lens.json", lambda: choose_analysis_directory("lens", [MODEL], "out")),
        ("compare.html", lambda: check_comparison_directory("out")),
        ("compare_figures/methods.txt", lambda: check_comparison_directory("out")),
    ],
)
def test_user_file_is_refused_before_the_analysis(name, check):
    Path("out", name).parent.mkdir(parents=True)
    Path("out", name).write_text("My notes")
    with pytest.raises(VoxlensError, match=r"another (--out|`out=`)"):
        check()


@pytest.mark.parametrize("name", ["report.html", "report_figures/methods.txt"])
def test_report_refuses_a_user_file(run_cli, name):
    MetricsFile("run").append(1, {"loss": 1})
    Path("out", name).parent.mkdir(parents=True)
    Path("out", name).write_text("My notes")
    with pytest.raises(VoxlensError, match=r"another (--out|`out=`)"):
        run_cli("report", "run", "--out", "out")
    assert Path("out", name).read_text() == "My notes"


def test_report_replaces_a_page_of_the_same_run_and_archives_another(run_cli):
    for step, (run, loss) in enumerate([("exp1/run", 0.5), ("exp1/run", 0.125), ("exp2/run", 0.875)]):
        MetricsFile(run).append(step, {"loss": loss})
        run_cli("report", run, "--out", "out")
    (archive,) = Path("out").glob("earlier-*")
    assert "0.125" in (archive / "report.html").read_text(encoding="utf-8")
    assert "0.875" in Path("out/report.html").read_text(encoding="utf-8")
