"""`analyze`, and the equality of offline results on one and two devices."""

import resource
from pathlib import Path

import pandas as pd
import pytest

import voxlens
from voxlens.core.errors import VoxlensError
from voxlens.core.memory_limit import report_memory_errors
from voxlens.datamodules.speech import SpeechData

pytestmark = pytest.mark.usefixtures("limit_analyses", "disable_rendering")

SPARSITY = f"{Path(__file__).parents[3]}/examples/plugin_package/voxlens_sparsity.py:Sparsity"


def test_a_plug_in_analysis_equals_its_formula_and_is_saved(
    get_trained_run, disable_report, tiny_corpus, tmp_path
):
    model = voxlens.open(get_trained_run("wavenet"))
    results = voxlens.analyze(SPARSITY, model, layers="L2", utterances=24, out=tmp_path)
    frames = [model.activations(path, "L2")["L2"].values[0].double() for path in tiny_corpus.glob("*/*.ogg")]
    sparsity = [(8**0.5 - x.norm(1, dim=1) / x.norm(2, dim=1)) / (8**0.5 - 1) for x in frames]
    expected = float(sum(x.sum() for x in sparsity) / sum(map(len, sparsity)))
    values = results.table.set_index("condition").value
    assert values["trained"] == pytest.approx(expected, abs=1e-3)
    assert values["gain"] == pytest.approx(values["trained"] - values["initial"])
    assert pd.read_csv(tmp_path / "analysis/Sparsity.csv").value.tolist() == pytest.approx(values.tolist())


@pytest.mark.parametrize(
    ("name", "metric"),
    [("svcca", "svcca"), ("linear_probes", "probe"), ("weight_statistics", "weight_change")],
)
def test_each_built_in_analysis_runs_by_name(
    name, metric, run_cli, get_trained_run, disable_report, tmp_path, capsys
):
    options = ["--targets", "speaker"] if name == "linear_probes" else []
    run_cli("analyze", name, get_trained_run("mlp"), "--utterances", 12, "--out", tmp_path, *options)
    assert metric in set(pd.read_csv(tmp_path / "analysis" / f"{name}.csv").metric)
    assert str(tmp_path) in capsys.readouterr().out


def test_probe_gives_the_same_values_on_two_devices(get_trained_run, disable_report, tmp_path):
    targets = ["waveform", "next_sample", "wideband", "f0", "abx_across"]
    options = {
        "targets": targets,
        "erase": "speaker",
        "utterances": 9,
        "positions": 400,
        "layers": ["L1", "L2"],
    }
    one, two = (
        voxlens.probe(get_trained_run("wavenet"), **options, out=tmp_path / str(n), devices=n) for n in (1, 2)
    )
    assert {"cumulative", "reference", "best_unit", "erased_gap", "gain"} <= set(one.table.kind)
    pd.testing.assert_frame_equal(one.table, two.table, atol=1e-4)
    assert one.record.series.keys() == two.record.series.keys()


def test_compare_gives_the_same_values_on_two_devices(get_trained_run):
    one, two = (
        voxlens.compare(get_trained_run("wavenet"), get_trained_run("mlp"), utterances=6, devices=n).table
        for n in (1, 2)
    )
    pd.testing.assert_frame_equal(one, two, atol=1e-5)


def test_data_is_accepted_as_in_fit(get_trained_run, tiny_corpus):
    model = voxlens.open(get_trained_run("wavenet"))
    assert model.prepare_data("demo").corpus == "demo"
    assert model.prepare_data(SpeechData(root=tiny_corpus, speakers="john")).summary.speakers[0] == "john"
    with pytest.raises(VoxlensError, match="data=3"):
        model.prepare_data(3)


def test_a_comparison_that_exceeds_the_address_space_limit_names_it(get_trained_run, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (10**9, 10**9))
    with pytest.raises(VoxlensError, match=r"limited to 1\.0 GB by `ulimit -v`"):
        voxlens.compare(get_trained_run("wavenet"), utterances=6)
    with pytest.raises(VoxlensError, match="ran out of memory"), report_memory_errors():
        bytearray(2**60)
