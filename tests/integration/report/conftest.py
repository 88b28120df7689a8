"""Directories of synthetic results whose correct findings are known."""

import pytest

from voxlens.core.measures import Measure, Series, save_measures
from voxlens.core.metrics import MetricsFile
from voxlens.report.probe_files import ProbeFiles, ProbeRecord, ProbeScore, ProbeSettings


def make_series(key, label):
    return Series(key, label, f"{key}_low", f"{key}_high")


@pytest.fixture
def log_measure(tmp_path):
    """Return a function that logs a measure. `layers` maps to (value, control value, half-width)."""

    def log_measure(
        key, layers, step=10, kind="similarity", control="Unrelated initialization", run="run", **fields
    ):
        bound_keys = f"{key}_low", f"{key}_high"
        controls, gap = (make_series(f"{key}_control", control),), make_series(f"{key}_gap", "Gap")
        measure = Measure(
            key, key.upper(), *bound_keys, kind=kind, by_layer=True, controls=controls, gap=gap, **fields
        )
        save_measures(tmp_path / run, [measure])
        for layer, (score, control_score, half_width) in layers.items():
            for family, value in (
                (key, score),
                (f"{key}_control", control_score),
                (f"{key}_gap", score - control_score),
            ):
                numbers = {"": value, "_low": value - half_width, "_high": value + half_width}
                MetricsFile(tmp_path / run).append(
                    step, {f"{family}{end}/{layer}": v for end, v in numbers.items()}
                )
        return tmp_path / run

    return log_measure


@pytest.fixture
def probe_directory(tmp_path):
    """Return the `probe` results of a model that encodes and uses phones at T1, and encodes no accent."""
    metadata = {"split": "unseen speakers", "classes": 39, "utterances": 80}
    targets = {
        "phone": Measure("phone", "Phone", unit="accuracy", better="higher", limits=(0, 1), facts=metadata),
        "abx_within": Measure("abx_within", "ABX within", unit="error", better="lower"),
        "accent": Measure("accent", "=accent", unit="accuracy", better="higher"),
    }
    layers, score = ["T0", "T1", "T2"], Measure("cer", "Character error", better="lower")
    setting = ProbeSettings(
        None,
        16000,
        [],
        dict.fromkeys(layers),
        dict.fromkeys(targets, "score"),
        None,
        [],
        targets,
        "org/model",
        "80 synthetic utterances.",
        own_score=score,
    )
    probed = ProbeRecord(setting)

    def add_scores(weights, kind, target, values, chance=float("nan"), names=layers):
        points = [ProbeScore(value, value - 0.02, value + 0.02, chance) for value in values]
        probed.scores[weights, kind, target] = dict(zip(names, points, strict=True))

    for target, trained, initial, chance in (
        ("phone", [0.3, 0.8, 0.31], 0.3, 0.1),
        ("abx_within", [0.3, 0.3, 0.05], 0.3, 0.5),
        ("accent", [0.5, 0.51, 0.49], 0.4, 0.5),
    ):
        add_scores("trained", "layer", target, trained, chance)
        add_scores("initial", "layer", target, [initial] * 3, chance)
        add_scores("trained", "gain", target, [value - initial for value in trained])
        add_scores("trained", "baseline", target, [0.35], names=["log_mel"])
    add_scores("trained", "intact", "phone", [0.05], names=[""])
    add_scores("trained", "erased", "phone", [0.06, 0.85, 0.05])
    add_scores("trained", "erased_control", "phone", [0.05] * 3)
    add_scores("trained", "erased_gap", "phone", [0.01, 0.8, 0.0])
    add_scores("trained", "after_erasure", "phone", [0.11, 0.2, 0.3], 0.1)
    probed.series["trained", "recovery/phone"] = {"T1": [0.1, 0.25]}
    probed.series["trained", "intact/phone"] = {"": [0.2, 0.7, 0.3]}
    ProbeFiles(tmp_path / "probed").write(probed)
    return tmp_path / "probed"
