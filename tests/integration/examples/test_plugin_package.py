"""The example package, installed from a copy outside the checkout."""

import csv
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from voxlens.core.metrics import read_metrics

PACKAGE = Path(__file__).parents[3] / "examples" / "plugin_package"
FIT_ARGUMENTS = (
    "fit --model energy_gru --data takes --data.root takes --trainer.max_steps 20 --trainer.devices 2 "
    "--svcca.every 20 --probes.every 20 --probes.targets [loudness] --analyses [sparsity] --out run"
)
OFFLINE_COMMANDS = [
    "probe run --targets loudness",
    "compare run --layers gru --out compared",
    "analyze sparsity run --out analyzed",
    "list",
]
SCRIPT = f"""
import runpy, sys
from voxlens.commands.main import main
from voxlens.report.figure_spec import FigureSpec

runpy.run_path({str(Path(__file__).parents[2] / "analysis_limits.py")!r})["limit_analyses"]()
FigureSpec.render = lambda self, formats: dict.fromkeys(formats, b"")
for command in sys.argv[1:]:
    print("<next command>", flush=True)
    sys.argv[1:] = command.split()
    assert main() == 0
"""


@pytest.fixture
def project_directory(tiny_corpus, tmp_path):
    """A directory with the installed package in site/ and a corpus in takes/."""
    directory = tmp_path
    source = shutil.copytree(PACKAGE, directory / "source")
    flags = ["--no-index", "--no-deps", "--no-build-isolation", "--target", directory / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *flags, source], check=True)
    (directory / "takes").mkdir()
    for file in tiny_corpus.glob("*/*.ogg"):
        shutil.copy(file, directory / "takes" / f"{file.parent.name}_{file.name}")
    return directory


def read_rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def assert_sparsity_is_displayed(terminal_output, report_path, trained_value, initial_value):
    """Check the GRU's value and control in the terminal's table, and both and the gain in the report."""
    _, label, table = terminal_output.partition("\nSparsity ")  # Only the first layer's row has the label.
    assert label, terminal_output
    row = next(cells for cells in map(str.split, table.splitlines()) if cells[:1] == ["gru"])
    assert float(row[1]) == pytest.approx(trained_value, abs=1e-3)
    assert float(row[-1]) == pytest.approx(initial_value, abs=1e-3)
    page = report_path.read_text(encoding="utf-8")
    for text in ("Sparsity", "Initial weights", "Sparsity: the gap to initial weights", row[1]):
        assert text in page


@pytest.mark.parametrize("module", ["voxlens_loudness", "voxlens_sparsity", "voxlens_speech2text"])
def test_each_module_has_under_80_lines(module):
    assert len((PACKAGE / f"{module}.py").read_text().splitlines()) < 80


def test_each_kind_of_plug_in_works_in_every_command(project_directory, run_script):
    run_directory, script = project_directory / "run", project_directory / "commands.py"
    script.write_text(SCRIPT)
    variables = {"PYTHONPATH": str(project_directory / "site"), "WANDB_MODE": "offline"}
    fit_output = run_script(script, FIT_ARGUMENTS, rank_count=2, **variables)
    assert "2 x cpu" in fit_output

    metrics = read_metrics(run_directory)
    final = {key: curve[20] for key, curve in metrics.items() if 20 in curve}
    assert final["rv_null_high/gru"] < final["rv_low/gru"] <= final["rv/gru"] <= final["rv_high/gru"]
    assert final["rv_seed/gru"]
    assert final["probe_low/loudness/gru.l0"] > 0.7

    sparsity, initial_sparsity = final["sparsity/gru"], metrics["sparsity_initial/gru"][0]
    gain = final["sparsity_gain/gru"]
    assert 0 < sparsity < 1
    assert initial_sparsity == metrics["sparsity/gru"][0]
    assert gain == pytest.approx(sparsity - initial_sparsity, abs=1e-5)
    assert final["sparsity_gain_low/gru"] < gain < final["sparsity_gain_high/gru"]
    assert_sparsity_is_displayed(fit_output, run_directory / "report.html", sparsity, initial_sparsity)
    (wandb_file,) = run_directory.glob("wandb/offline-run-*/*.wandb")
    for key in (b"sparsity/gru", b"sparsity_initial/gru", b"sparsity_gain/gru"):
        assert key in wandb_file.read_bytes()

    output = run_script(script, *OFFLINE_COMMANDS, **variables)
    *_, analyze_output, list_output = output.split("<next command>")
    assert {row["target"] for row in read_rows(run_directory / "analysis/probes.csv")} == {"loudness"}
    for page in ("run/report.html", "compared/compare.html"):
        assert "RV coefficient" in (project_directory / page).read_text(encoding="utf-8")

    rows = read_rows(project_directory / "analyzed/analysis/sparsity.csv")
    values = {row["condition"]: float(row["value"]) for row in rows if row["layer"] == "gru"}
    assert values["gain"] == pytest.approx(values["trained"] - values["initial"], abs=1e-5)
    report_path = project_directory / "analyzed/report.html"
    assert_sparsity_is_displayed(analyze_output, report_path, values["trained"], values["initial"])

    for name in ("RV coefficient", "energy_gru", "takes", "loudness", "sparsity", "speech_to_text"):
        assert name in list_output
