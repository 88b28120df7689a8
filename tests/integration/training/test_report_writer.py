from types import SimpleNamespace

import pytest

from voxlens import report
from voxlens.core.measures import Measure, Series, save_measures
from voxlens.core.metrics import MetricsFile
from voxlens.training import report_writer, terminal


@pytest.mark.parametrize(("steps", "expected_steps"), [(400, []), (3000, [31, 1032])])
def test_report_is_rewritten_within_its_time_fraction(monkeypatch, tmp_path, steps, expected_steps):
    """Each step takes a second, and each report four."""
    trainer, report_steps = SimpleNamespace(global_step=0, max_steps=steps, is_global_zero=True), []
    monkeypatch.setattr(
        report_writer, "time", SimpleNamespace(monotonic=lambda: trainer.global_step + 4 * len(report_steps))
    )
    monkeypatch.setattr(report, "write_report", lambda *arguments: report_steps.append(trainer.global_step))
    writer = report_writer.ReportWriter(tmp_path)
    writer.on_train_start(trainer, None)
    while trainer.global_step < steps:
        MetricsFile(tmp_path).append(trainer.global_step, {"loss": 1})
        writer.on_train_batch_start(trainer)
        trainer.global_step += 1
    assert report_steps == expected_steps


@pytest.mark.parametrize("kind", ["similarity", "quality"])
@pytest.mark.parametrize("is_terminal", [False, True])
def test_measures_by_layer_are_printed_during_training(monkeypatch, tmp_path, capsys, is_terminal, kind):
    """Each step takes a minute."""
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(terminal, "time", SimpleNamespace(monotonic=lambda: 60 * trainer.global_step))
    controls = (Series("other", "Unrelated"),)
    save_measures(
        tmp_path,
        [
            Measure("mine", "Mine", kind=kind, by_layer=True, controls=controls),
            Measure("mine/phone", "Phone", by_layer=True),
        ],
    )
    trainer = SimpleNamespace(global_step=0, max_steps=4, is_global_zero=True, default_root_dir=tmp_path)
    progress = terminal.TerminalProgress(SimpleNamespace(preset=None), "32")
    progress.on_train_start(trainer, None)
    for step, value in enumerate((0.91, 0.62), 1):
        trainer.global_step = step
        values = {"mine": value, "other": 0.25, "mine/phone": 1234 * value}
        trainer.callback_metrics = {f"{key}/L{n}": score for key, score in values.items() for n in range(12)}
        progress.on_train_batch_end(trainer)
    progress.on_train_end()
    printed = capsys.readouterr().out
    assert printed.count("0.91 (0.25)") == 12
    assert printed.count("0.62 (0.25)") >= 12
    assert "step 2 of 4, 0:02:00 left" in printed
    assert printed.count("1.12e+03") == 12
    if not is_terminal:
        assert "\x1b" not in printed
        assert max(map(len, printed.splitlines())) <= 80
