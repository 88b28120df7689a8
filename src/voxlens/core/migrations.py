"""Upgrades of stored results, applied on load so that other code sees only the current format.

Format 1 is that of voxlens 0.2.0, which stored no descriptions of its measures. Neither 0.2.0 nor 0.3.0 wrote
the manifests of `core/result_files.py`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from voxlens.core.measures import Measure, Series
from voxlens.core.run_directory import RunDirectory, get_figure_directory

_RENAMED_FAMILIES = {f"svcca{suffix}": f"svcca_plain{suffix}" for suffix in ("", "_seed", "_null", "_group")}
_PROBE_UNITS = {
    "spearman": "Spearman correlation",
    "snr": "SNR (dB)",
    "accuracy": "Accuracy",
    "itakura_saito": "Itakura-Saito divergence",
}
_PROBE_LIMITS = {"Accuracy": (0, 1), "Spearman correlation": (-1, 1)}
_make_similarity_measure = partial(Measure, kind="similarity", by_layer=True, limits=(0, 1), detail=True)
_make_health_measure = partial(Measure, kind="health", by_layer=True, detail=True)
_LAYER_MEASURES = [
    _make_similarity_measure(
        "svcca_plain",
        "Plain SVCCA",
        controls=(
            Series("svcca_plain_seed", "Unrelated initialisation"),
            Series("svcca_plain_null", "Chance"),
        ),
        method="SVCCA between each layer and the same layer at its initial weights, with no correction for "
        "its upward bias.",
        detail=False,
    ),
    _make_similarity_measure("svcca_corrected", "Corrected SVCCA", "svcca_low", "svcca_high"),
    _make_similarity_measure(
        "svcca_heldout",
        "Held-out SVCCA",
        method="The directions are fitted on other utterances than they are scored on.",
    ),
    _make_similarity_measure(
        "svcca_group", "Group means of SVCCA", method="Each point is a group of layers."
    ),
    _make_similarity_measure(
        "svcca_plain_group", "Group means of plain SVCCA", method="Each point is a group of layers."
    ),
    _make_similarity_measure("cka", "CKA"),
    _make_similarity_measure("pwcca", "PWCCA"),
    _make_similarity_measure("procrustes", "Procrustes"),
    _make_health_measure("weight_change", "Weight change"),
    _make_health_measure("grad_norm", "Gradient norm"),
    _make_health_measure("effective_rank", "Effective rank"),
]
_LOSS_NAMES = [
    "nll",
    "mse",
    "generator",
    "discriminator",
    "adversarial",
    "cycle",
    "identity",
    "matching",
    "modulation",
]
_CONVERSION_BASELINES = {"source": "Source", "statistics": "Statistics only"}
_SCORE_MEASURES = [
    (Measure("nll", "NLL", unit="nats a sample", better="lower"), {}),
    (Measure("mse", "MSE", better="lower"), {"last_sample": "Last sample", "linear": "Linear prediction"}),
    (Measure("mcd", "MCD", unit="dB", better="lower"), _CONVERSION_BASELINES),
    (Measure("modulation_distance", "Modulation distance", unit="dB", better="lower"), _CONVERSION_BASELINES),
    (Measure("variance_ratio", "Variance ratio"), _CONVERSION_BASELINES),
    (Measure("f0_error", "F0 error", better="lower", detail=True), _CONVERSION_BASELINES),
    (Measure("cosine", "Likeness to the target", better="higher"), _CONVERSION_BASELINES),
    (
        Measure("identified", "Identified as the target", better="higher", limits=(0, 1)),
        _CONVERSION_BASELINES,
    ),
    (Measure("character_error", "Character error", better="lower"), _CONVERSION_BASELINES),
]
"""Each measure, with the labels of its baselines by key suffix."""
_PROBE_LABELS = {
    "f0": ("Log F0", "Spearman correlation"),
    "band_energy": ("Band energy", "Spearman correlation"),
    "waveform": ("Current sample", "SNR (dB)"),
    "next_sample": ("Next sample", "SNR (dB)"),
    "wideband": ("Wideband spectrum", "Itakura-Saito divergence"),
    "narrowband": ("Narrowband spectrum", "Itakura-Saito divergence"),
    "phone": ("Phone", "Accuracy"),
    "speaker": ("Speaker", "Accuracy"),
}


def migrate_metric_rows(rows: list[tuple[int, str, float]]) -> list[tuple[int, str, float]]:
    """Rename format 1's `svcca` keys to `svcca_plain`, at each step that has no `svcca_plain` rows."""
    current_steps = {step for step, key, _ in rows if key.startswith("svcca_plain/")}

    def rename_key(key: str) -> str:
        family, separator, layer = key.partition("/")
        return f"{_RENAMED_FAMILIES.get(family, family)}/{layer}" if separator else key

    return [(step, key if step in current_steps else rename_key(key), value) for step, key, value in rows]


def migrate_measures(
    metrics: dict[str, dict[int, float]], measures: Mapping[str, Measure]
) -> dict[str, Measure]:
    """Return `measures` with descriptions of format 1's keys added.

    The control of a format-1 probe is its value at step 0, which is added to `metrics` as `probe_initial`.
    """
    described_keys = {key for measure in measures.values() for key in measure.keys()}  # noqa: SIM118
    losses = [Measure(f"train/{name}", f"train/{name}", kind="loss") for name in _LOSS_NAMES]
    defaults = [
        *_describe_scores(),
        *losses,
        *_LAYER_MEASURES,
        *_migrate_live_probes(metrics, described_keys),
    ]
    return {**measures, **{measure.key: measure for measure in defaults if measure.key not in described_keys}}


def migrate_model_settings(settings: dict[str, Any]) -> None:
    """Remove, in place, the stored constructor arguments that the model no longer takes."""
    if "identity_steps" in settings:  # StarGAN or a subclass.
        settings.pop("analysis_excerpts", None)


def migrate_probe_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the contents of probes.json with `targets` added, where format 1 has only each score's name."""
    if "targets" in settings:
        return settings
    targets = {
        target: Measure(
            target,
            _PROBE_LABELS.get(target, (target,))[0],
            kind="probe",
            by_layer=True,
            unit=_PROBE_UNITS[score],
            limits=_PROBE_LIMITS.get(_PROBE_UNITS[score]),
            better="lower" if score == "itakura_saito" else "higher",
            method="A linear probe, fitted on three quarters of the test utterances and scored on the rest.",
        )
        for target, score in settings["measures"].items()
    }
    return settings | {"targets": {name: asdict(measure) for name, measure in targets.items()}}


def find_legacy_files(primary: Path) -> list[Path]:
    """Return the files of a result without a manifest, if their content shows that voxlens wrote them."""
    run = RunDirectory(primary.parent.parent)
    if primary == run.probe_settings:
        signatures = {primary: b'"receptive_fields"', run.probe_scores: b"step,weights,kind,target,"}
        others = [run.probe_series, run.probe_spectrograms, run.probe_fits]
        others += [run.probe_differences, run.probe_classes, run.probe_confusions]
    else:
        signatures = {primary: " · voxlens</title>".encode()}
        others = [
            path
            for path in get_figure_directory(primary).glob("*")
            if path.name == "methods.txt" or path.with_suffix(".csv").exists()
        ]
    if any(path.is_file() and signature in path.read_bytes() for path, signature in signatures.items()):
        return list(filter(Path.is_file, [*signatures, *others]))
    return []


def _describe_scores() -> Iterator[Measure]:
    for split, name in (("val", "validation"), ("test", "test"), ("val_full", "validation audio")):
        for measure, baseline_labels in _SCORE_MEASURES:
            key = f"{split}/{measure.key}"
            baselines = tuple(Series(f"{key}_{suffix}", label) for suffix, label in baseline_labels.items())
            yield replace(measure, key=key, label=f"{measure.label}, {name}", baselines=baselines)


def _migrate_live_probes(metrics: dict[str, dict[int, float]], described_keys: set[str]) -> Iterator[Measure]:
    prefixes = tuple(f"{key}/" for key in described_keys)
    legacy_keys = [key for key in metrics if key.startswith("probe/") and not key.startswith(prefixes)]
    pairs = [key.split("/", 2)[1:] for key in legacy_keys if key.count("/") > 1]
    for target, layer in pairs:
        for suffix in ("", "_low", "_high"):
            curve = metrics.get(f"probe{suffix}/{target}/{layer}", {})
            if 0 in curve:
                metrics[f"probe_initial{suffix}/{target}/{layer}"] = {0: curve[0]}
    for target in dict.fromkeys(target for target, _ in pairs):
        label, unit = _PROBE_LABELS.get(target, (target, ""))
        bounds = [f"probe_initial_{bound}/{target}" for bound in ("low", "high")]
        yield Measure(
            f"probe/{target}",
            label,
            f"probe_low/{target}",
            f"probe_high/{target}",
            kind="probe",
            by_layer=True,
            unit=unit,
            limits=_PROBE_LIMITS.get(unit),
            better="lower" if unit == "Itakura-Saito divergence" else "higher",
            controls=(Series(f"probe_initial/{target}", "Initial weights", *bounds),),
            baselines=(Series(f"probe_chance/{target}", "Chance"),),
            method="A linear probe, fitted on some held-out utterances and scored on others.",
        )
