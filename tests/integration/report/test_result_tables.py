"""Any `ResultTable` reaches the findings, the page, the terminal and W&B, live and offline."""

from types import SimpleNamespace

import pytest

from voxlens import report
from voxlens.callbacks.live.panels import Panels
from voxlens.core.measures import Measure, save_measures
from voxlens.core.metrics import MetricsFile
from voxlens.core.results import Estimate, ResultTable
from voxlens.report.claims import get_findings
from voxlens.report.results import read_results
from voxlens.report.run_page import build_run_page
from voxlens.report.table_files import save_tables
from voxlens.report.terminal import print_directory


def make_table(target="", conditions=("trained",), half_width=0.01, layers=("A", "B"), **fields):
    table = ResultTable([Measure(f"sparsity/{target}".rstrip("/"), "Sparsity", better="higher")], **fields)
    values = {"trained": (0.8, 0.25), "initial": (0.25, 0.25), "gap": (0.55, 0.0)}
    for condition in conditions:
        for layer, value in zip(layers, values[condition], strict=False):
            estimate = Estimate(value, value - half_width, value + half_width)
            table.add("sparsity", estimate, layer=layer, target=target, condition=condition)
    return table


@pytest.mark.parametrize("is_live", [False, True])
@pytest.mark.parametrize("target", ["", "phone"])
@pytest.mark.parametrize("half_width", [0.01, float("nan")])
@pytest.mark.parametrize("condition_count", [1, 2, 3])
def test_measure_by_layer_is_displayed(tmp_path, capsys, is_live, target, half_width, condition_count):
    table = make_table(target, ("trained", "initial", "gap")[:condition_count], half_width)
    if is_live:
        save_measures(tmp_path, table.describe())
        MetricsFile(tmp_path).append(5, table.to_metrics())
    else:
        save_tables(tmp_path, "plugin", [table])
    page = build_run_page(read_results([tmp_path]))
    (finding,) = page.findings
    has_paired_gap = condition_count == 3 and half_width > 0
    assert finding.text.startswith("The value ranges from 0.250")
    assert finding.positive == has_paired_gap
    assert ("better than with initial weights in A." in finding.text) == has_paired_gap
    expected = [("Model", "A", 0.8), ("Model", "B", 0.25), ("Initial weights", "A", 0.25)]
    assert [row[1:4] for row in page.figures[finding.figure].rows[:3]] == expected[: condition_count + 1]
    assert any(name.endswith("_gap") for name in page.figures) == (condition_count == 3)
    assert not any(figure.detail for figure in page.figures.values())
    print_directory(tmp_path)
    assert ["Sparsity", "A", "0.800"] in [line.split()[:3] for line in capsys.readouterr().out.splitlines()]


def test_wandb_charts_separate_a_metric_from_its_targets(monkeypatch):
    monkeypatch.setattr(
        "wandb.plot.line_series", lambda xs, ys, keys, *args, **kwargs: dict(zip(keys, ys, strict=True))
    )
    table, charts = make_table(conditions=("trained", "initial")), {}
    table.extend(make_table("phone"))
    panels = Panels(SimpleNamespace(define_metric=lambda *args, **kwargs: None, log=charts.update), None)
    panels.update(table.describe(), table.to_metrics(), 5)
    panels.wait()
    assert charts["layers/sparsity"] == {"Sparsity": [0.8, 0.25], "Initial weights": [0.25, 0.25]}
    assert charts["layers/sparsity_phone"] == {"Sparsity": [0.8, 0.25]}
    assert charts["layers/sparsity_by_step"] == {"A": [0.8], "B": [0.25]}


def test_sources_are_overlaid_and_analyses_with_one_metric_stay_separate(tmp_path, capsys):
    save_tables(tmp_path, "lens", [make_table(source="first"), make_table(source="second", step=3)])
    save_tables(tmp_path, "ablation", [make_table(layers=("C",), notices=["One layer was skipped."])])
    figures = report.draw_figures([tmp_path])
    assert set(figures) == {"lens-sparsity_by_layer", "ablation-sparsity_by_layer"}
    legend = [text.get_text().strip() for text in figures["lens-sparsity_by_layer"].legends[0].get_texts()]
    assert legend == ["first", "second, step 3"]
    assert build_run_page(read_results([tmp_path])).sections[0].lists["Notices"] == ["One layer was skipped."]
    print_directory(tmp_path, "lens")
    output = capsys.readouterr().out
    assert "Sparsity (second, step 3)" in output
    assert " C " not in output


def test_rows_without_a_layer_or_a_measure_are_displayed(tmp_path):
    table = make_table(conditions=("trained", "initial", "gap"), layers=("",))
    table.add("undescribed", 7.0, layer="A")
    save_tables(tmp_path, "plugin", [table])
    score, undescribed = get_findings(tmp_path)
    assert score.positive
    assert undescribed.text.startswith("The value is 7.000 at A.")
    assert set(report.draw_figures([tmp_path])) == {score.figure, undescribed.figure}
