import csv
import shutil
from pathlib import Path

import pytest

from voxlens import report
from voxlens.core.comparison import ComparedModel, LayerComparison
from voxlens.core.errors import VoxlensError
from voxlens.core.measures import Measure, Series, save_measures
from voxlens.core.metrics import MetricsFile
from voxlens.core.results import Estimate
from voxlens.report import charts, terminal
from voxlens.report.comparisons import build_comparison_page
from voxlens.report.probe_files import ProbeFiles, ProbeRecord, ProbeScore, ProbeSettings
from voxlens.report.results import read_results
from voxlens.report.run_page import build_run_page
from voxlens.report.tables import Table

FORMAT_1 = Path(__file__).parents[2] / "data" / "format-1"


def get_figures(*directories):
    return build_run_page(read_results(directories)).figures


def get_lines(figure):
    """Return the plotted estimates by label, and then by layer or step."""
    lines = {}
    for _, label, x, *numbers in figure.rows:
        lines.setdefault(label, {})[x] = Estimate(*numbers)
    return lines


def test_baselines_are_not_inferred_from_key_names(tmp_path):
    mcd = Measure("val/mcd", "MCD", baselines=(Series("copied", "Source"),))
    save_measures(tmp_path, [mcd, Measure("val/mcd_nearest", "Nearest MCD")])
    keys = ["val/mcd", "val/mcd_nearest", "val/loss", "val/loss_ctc", "val_loss", "train_loss"]
    for step in (1, 2):
        MetricsFile(tmp_path).append(step, {key: n + step for n, key in enumerate([*keys, "copied"])})
    plotted = [get_lines(figure) for figure in get_figures(tmp_path).values()]
    assert [list(lines) for lines in plotted] == [["Model", "Source"]] + [["Model"]] * 5
    assert [lines["Model"][1].value for lines in plotted] == [1, 2, 3, 4, 5, 6]


def test_plugin_measure_is_drawn_with_interval_control_and_gap(log_measure):
    directory = log_measure("mine", {"a/b": (0.8, 0.4, 0.1), "_c": (0.6, 0.5, 0.1)})
    figures = report.draw_figures([directory])
    (axes,) = figures["mine_by_layer"].axes
    assert [list(line.get_ydata()) for line in axes.lines] == [[0.8, 0.6], [0.4, 0.5]]
    assert [line.get_linestyle() == "-" for line in axes.lines] == [True, False]
    bands = [band.get_paths()[0].get_extents() for band in axes.collections]
    assert [end for band in bands for end in (band.y0, band.y1)] == pytest.approx([0.5, 0.9, 0.3, 0.6])
    assert [label.get_text() for label in axes.get_xticklabels()] == ["a/b", "_c"]
    assert figures["mine_gap"].axes[0].lines[0].get_ydata() == pytest.approx([0.4, 0.1])
    assert figures["mine_gap"]._repr_png_().startswith(b"\x89PNG")


def test_models_of_different_depths_are_overlaid_by_relative_depth(log_measure):
    directories = [
        log_measure("sim", {f"L{n}": (0.8, 0.4, 0.1) for n in range(d)}, run=f"deep{d}") for d in (3, 5)
    ]
    (axes,) = get_figures(*directories)["sim_by_layer"].create_figure().axes
    assert [list(line.get_xdata()) for line in axes.lines[:2]] == [[0, 0.5, 1], [0, 0.25, 0.5, 0.75, 1]]
    assert "Relative depth" in axes.get_xlabel()


@pytest.fixture
def two_models(tmp_path):
    """Return the `probe` results of two models that differ in depth, counts and scored layers."""
    for depth, utterance_count in ((3, 80), (5, 128)):
        layers = [f"T{index}" for index in range(depth)]
        method = f"A linear probe. It reads {depth},000 frames, from {utterance_count} utterances."
        targets = {
            name: Measure(name, name, limits=(0, 1), method=method, facts={"utterances": utterance_count})
            for name in ("speaker", f"only{depth}")
        }
        scores = dict.fromkeys(targets, "accuracy")
        probed = ProbeRecord(ProbeSettings(None, 16000, [], dict.fromkeys(layers), scores, None, [], targets))
        for target, scored in zip(targets, (layers, layers[1:]), strict=True):
            probed.scores["trained", "layer", target] = dict.fromkeys(
                scored, ProbeScore(0.99, 0.9, 1.14, 0.002)
            )
        ProbeFiles(tmp_path / f"m{depth}").write(probed)
    return tmp_path / "m3", tmp_path / "m5"


def test_two_models_each_state_their_counts(two_models):
    page = build_run_page(read_results(two_models))
    for text in (page.figures["probed-speaker_by_layer"].caption, page.methods):
        assert "m3: It reads 3,000 frames, from 80 utterances." in text
        assert "m5: It reads 5,000 frames, from 128 utterances." in text


def test_two_models_share_one_depth_axis_and_a_linear_scale(two_models):
    axes = {name: figure.axes[0] for name, figure in report.draw_figures(two_models).items()}
    assert len(axes) == 3
    assert {panel.get_xlabel() for panel in axes.values()} == {"Relative depth (first layer 0, last layer 1)"}
    assert {panel.get_yscale() for panel in axes.values()} == {"linear"}
    assert list(axes["probed-only5_by_layer"].lines[0].get_xdata()) == [0.25, 0.5, 0.75, 1]


def test_stored_interval_is_clipped_to_the_limits(two_models):
    lines = get_lines(get_figures(two_models[0])["probed-speaker_by_layer"])
    assert lines["Trained"]["T0"] == Estimate(0.99, 0.9, 1.0)


def test_format_1_curves_are_plain_and_only_the_corrected_value_has_the_interval(tmp_path):
    directory = shutil.copytree(FORMAT_1 / "mlp", tmp_path / "run")
    written = {
        key: float(value) for _, key, value in list(csv.reader((directory / "metrics.csv").open()))[1:]
    }
    figures = get_figures(directory)
    uncorrected, corrected = (
        get_lines(figures[f"{key}_by_layer"]) for key in ("svcca_plain", "svcca_corrected")
    )
    assert uncorrected["Initial weights"]["H1"].value == written["svcca/H1"]
    assert not uncorrected["Initial weights"]["H1"].has_interval
    assert uncorrected["Unrelated initialisation"]["H1"].value == written["svcca_seed/H1"]
    assert corrected["Initial weights"]["H1"] == Estimate(
        *(written[f"svcca_{k}/H1"] for k in ("corrected", "low", "high"))
    )
    assert "svcca_by_layer" not in figures


def test_a_format_1_probes_control_is_its_first_point(tmp_path):
    MetricsFile(tmp_path).append(0, {"probe/my label/a/b": 0.25, "probe_chance/my label/a/b": 0.2})
    MetricsFile(tmp_path).append(10, {"probe/my label/a/b": 0.75})
    by_layer, _ = get_figures(tmp_path).values()
    values = {label: points["a/b"].value for label, points in get_lines(by_layer).items()}
    assert values == {"Trained": 0.75, "Initial weights": 0.25, "Chance": 0.2}
    assert " " not in by_layer.name


def test_a_pretrained_model_has_its_baselines_and_counts_and_no_training_panel(probe_directory):
    figures = get_figures(probe_directory)
    phone = figures["probed-phone_by_layer"]
    assert list(get_lines(phone)) == ["Trained", "Random weights", "Log-mel", "Chance"]
    assert "unseen speakers, 39 classes, 80 utterances" in phone.caption
    assert not any("training" in figure.title or "step" in figure.caption for figure in figures.values())
    assert get_lines(figures["phone_recovery"])["Intact model"]["T0"].value == 0.2
    assert {k: v.value for k, v in get_lines(figures["phone_recovery"])["Erased at T1"].items()} == {
        "T1": 0.1,
        "T2": 0.25,
    }


def test_long_curves_are_subsampled_with_their_endpoints(tmp_path):
    save_measures(
        tmp_path, [Measure("s", "S", kind="similarity", by_layer=True), Measure("l", "L", kind="loss")]
    )
    for step in range(10 * charts.MAX_POINTS):
        MetricsFile(tmp_path).append(step, {"s/A": step, "l": step % 2})
    figures = get_figures(tmp_path)
    similarity, loss = get_lines(figures["s_by_step"])["A"], get_lines(figures["l_by_step"])["Model"]
    assert len(similarity) == len(loss) == charts.MAX_POINTS
    assert {0, step} <= set(similarity)
    assert {point.value for point in loss.values()} == {0.5}


def test_tables_escape_user_text():
    table = Table("t", "T", ["Name", "Score"], [["=1+1", Estimate(-0.5, -0.6, -0.4)], [r"\input{a}_&", None]])
    assert table.to_csv().splitlines() == [
        "Name,Score,Score low,Score high",
        "'=1+1,-0.5,-0.6,-0.4",
        r"\input{a}_&,,,",
    ]
    assert r"\textbackslash{}input\{a\}\_\& &  \\" in table.to_latex()


def test_the_command_saves_figures_tables_and_methods(run_cli, log_measure):
    directory = log_measure(
        "mine", {"A": (0.8, 0.4, 0.1)}, method="Measured with care.", facts={"utterances": 12}
    )
    run_cli("report", directory)
    saved = directory / "report_figures"
    assert {path.suffix for path in saved.glob("mine_by_layer.*")} == {".csv", ".pdf", ".png"}
    assert "0.800 {[}0.700, 0.900]" in (saved / "mine_table.tex").read_text()
    assert "MINE: Measured with care. 12 utterances." in (saved / "methods.txt").read_text()


def test_a_damaged_file_is_named(log_measure):
    directory = log_measure("mine", {"A": (0.8, 0.4, 0.1)})
    (directory / "analysis" / "layers.json").write_text("[{")
    with pytest.raises(VoxlensError, match=r"layers\.json"):
        get_figures(directory)


def test_a_comparison_of_different_architectures_names_the_most_similar_pair(capsys):
    values = {(a, b): {"svcca": 0.2} for a in ("T0", "T1") for b in ("C1", "C2", "C3")}
    values["T0", "C1"], values["T1", "C3"] = {"svcca": 0.5, "null": 0.1}, {"svcca": 0.9, "null": 0.1}
    comparison = LayerComparison(
        ComparedModel("one", {"T0": 4, "T1": 4}),
        ComparedModel("two", {"C1": 8, "C2": 8, "C3": 8}),
        [Measure("svcca", "SVCCA", kind="similarity", controls=(Series("null", "Chance"),))],
        values,
        {"T0": "C1", "T1": "C3"},
        dict.fromkeys(values, 100),
    )
    assert "between T1 of one and C3 of two" in build_comparison_page(comparison).findings[-1].text
    grid = report.draw_figures(comparison)["svcca_matrix"].axes[0].images[0].get_array()
    assert grid.tolist() == [[0.5, 0.2], [0.2, 0.2], [0.2, 0.9]]
    terminal.print_comparison(comparison)
    assert ["T1,", "C3", "0.900", "0.100"] in [line.split() for line in capsys.readouterr().out.splitlines()]


def test_the_terminal_puts_each_score_beside_its_control_within_80_columns(log_measure, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    name = "encoder.layers.{}.feed_forward.[bold]output_dense"
    log_measure("sim", {name.format(n): (0.8, 0.4, 0.1) for n in range(50)})
    directory = log_measure(
        "a_long_name_for_a_target" * 2,
        {"A": (0.5, 0.25, 0.1), "B": (0.7, 0.3, 0.1)},
        10,
        "probe",
        "Initial weights",
    )
    terminal.print_results(*read_results([directory]))
    printed = capsys.readouterr().out.splitlines()
    assert max(map(len, printed)) <= 80
    assert "[bold]" in "".join(printed)
    assert sum("0.800" in line and line.rstrip().endswith("0.400") for line in printed) == terminal.MAX_LAYERS
    assert printed[-1] == "These are 20 evenly spaced layers. The report has them all."
    assert any("0.600 to 0.800" in line and line.rstrip().endswith("0.300") for line in printed)


def test_the_f0_figure_marks_the_first_receptive_field_of_two_periods(tmp_path):
    """Two periods at 200 Hz are 160 samples, and L8 is the first receptive field of that length."""
    fields = {f"L{n}": 2**n / 16000 for n in range(1, 11)}
    setting = ProbeSettings(
        7, 16000, [0, 4000, 8000], fields, {"f0": "spearman"}, 200.0, [], {"f0": Measure("f0", "F0")}
    )
    probed = ProbeRecord(setting)
    probed.scores["trained", "layer", "f0"] = dict.fromkeys(fields, ProbeScore(0.5, 0.4, 0.6, 0.0))
    probed.series["trained", "band_energy"] = {"L1": [0.25, 0.5], "L2": [0.75, 1.0]}
    ProbeFiles(tmp_path).write(probed)
    figures = report.draw_figures([tmp_path])
    assert list(figures["probed-f0_by_layer"].axes[0].lines[-1].get_xdata()) == [7, 7]
    assert figures["probe_bands"].axes[0].images[0].get_array().tolist() == [[0.25, 0.75], [0.5, 1.0]]


def test_a_layer_without_the_first_control_names_the_one_that_it_has(tmp_path, capsys):
    controls = Series("seed", "Unrelated"), Series("null", "Chance")
    save_measures(tmp_path, [Measure("sim", "Sim", kind="similarity", by_layer=True, controls=controls)])
    MetricsFile(tmp_path).append(
        1, {"sim/A": 0.5, "seed/A": 0.25, "null/A": 0.1, "sim/B": 0.75, "null/B": 0.1}
    )
    terminal.print_results(*read_results([tmp_path]))
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[-2:]]
    assert rows == [["Sim", "A", "0.500", "Unrelated", "0.250"], ["B", "0.750", "Chance", "0.100"]]


def test_a_mean_and_its_controls_mean_cover_the_same_layers(log_measure):
    directory = log_measure("sim", {"A": (0.5, 0.5, 0.1)})
    MetricsFile(directory).append(10, {"sim/B": 0.9})
    (run,) = read_results([directory])
    means = get_lines(charts.plot_by_step([run], run.measures[0]))
    assert [points[10].value for points in means.values()] == [0.5, 0.5]
