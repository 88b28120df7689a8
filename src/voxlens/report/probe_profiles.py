"""The profiles of a `probe` record, by way of a `ResultTable`."""

from collections.abc import Iterator
from dataclasses import replace

from voxlens.core.measures import Measure
from voxlens.core.results import TRAINED, Estimate, ResultTable
from voxlens.report.probe_files import ProbeRecord
from voxlens.report.profiles import (
    CHANCE,
    Profile,
    build_table_profiles,
    get_axis_label,
    get_model_layers,
    move_measure,
)
from voxlens.report.results import NO_LAYER, Results
from voxlens.report.seeds import average_profiles

METRICS_AND_CONDITIONS = {
    "layer": ("probed", TRAINED),
    "gain": ("probed", "gain"),
    "baseline": ("probed", "log_mel"),
    "reference": ("probed", TRAINED),
    "cumulative": ("cumulative", TRAINED),
    "best_unit": ("unit", TRAINED),
    "erased": ("erased", TRAINED),
    "erased_control": ("erased", "shuffled"),
    "erased_gap": ("erased", "gap"),
    "intact": ("erased", "intact"),
    "after_erasure": ("remaining", TRAINED),
}
"""By the `kind` column of probes.csv."""


def get_control_condition(probed: ProbeRecord) -> str:
    """Return `random` for a pretrained model, whose initial weights are unknown, and otherwise `initial`."""
    return probed.settings.control or ("random" if probed.settings.step is None else "initial")


def _describe_target(probed: ProbeRecord, target: str) -> Iterator[Measure]:
    probe, score = probed.settings.targets[target], probed.settings.own_score
    yield replace(move_measure(probe, f"probed/{target}"), kind="probe")
    if score:
        yield replace(
            move_measure(score, f"erased/{target}"),
            label=f"{probe.label} erased",
            kind="probe",
            unit=get_axis_label(score),
            better=score.better or "lower",
            method=f"The target is erased from one layer's output by LEACE. {score.method}".strip(),
            facts=score.facts | {"confound": probe.facts.get("confound")},
        )


def _convert_record(probed: ProbeRecord) -> ResultTable:
    measures = [measure for target in probed.settings.targets for measure in _describe_target(probed, target)]
    table = ResultTable(measures, step=probed.settings.step)
    for (weights, kind, target), points in probed.scores.items():
        if kind not in METRICS_AND_CONDITIONS or (weights != TRAINED and kind not in ("layer", "best_unit")):
            continue
        for layer, point in points.items():
            metric, condition = METRICS_AND_CONDITIONS[kind]
            if kind == "reference":  # Its layer column names a waveform, such as `linear_prediction`.
                layer, condition = NO_LAYER, layer
            elif kind == "baseline":
                layer = NO_LAYER
            elif kind == "best_unit":  # L1.gate and L2.gate are the layers L1 and L2 of the target `gate`.
                layer, target = layer.rsplit(".", 1) if "." in layer else (layer, "single")
            if weights != TRAINED:
                condition = get_control_condition(probed)
            elif kind in ("layer", "after_erasure"):
                table.add(metric, point.chance, layer=layer, target=target, condition="chance")
            estimate = Estimate(point.value, point.low, point.high)
            table.add(metric, estimate, layer=layer, target=target, condition=condition)
    unit = Measure(
        "unit",
        "F0 from the best unit",
        kind="probe",
        unit="Spearman correlation",
        limits=(-1, 1),
        method="The unit that correlates best with F0 is selected on some utterances and scored on the rest.",
        detail=True,
    )
    table.measures.append(unit)
    return table


def _find_incomplete_layers(probe: Profile, remaining: Profile) -> list[str]:
    """Return the layers where a probe after erasure keeps over half of the intact margin over chance."""
    before, after = probe.references[CHANCE], remaining.references[CHANCE]
    return [
        layer
        for layer, score in remaining.values.items()
        if layer in before.keys() & after.keys() & probe.values.keys()
        and score.low > after[layer].value
        and score.value - after[layer].value > (probe.values[layer].value - before[layer].value) / 2
    ]


def _mark_two_periods(probed: ProbeRecord, profile: Profile) -> dict[str, str]:
    fields, median_f0 = probed.settings.receptive_fields, probed.settings.median_f0
    layers = [layer for layer in profile.values if median_f0 and (fields.get(layer) or 0) >= 2 / median_f0]
    return {"Receptive field of two periods": layers[0]} if layers else {}


def build_probe_profiles(run: Results, metric: str) -> list[Profile]:
    """Build the profiles of the directory's `probe` record for `metric`: `probed`, `erased` or `unit`."""
    if run.probe_record is None:
        return []
    if run.seeds:
        seeds = [{p.measure.key: p for p in build_probe_profiles(seed, metric)} for seed in run.seeds]
        keys = [key for key in seeds[0] if all(key in seed for seed in seeds)]
        return [average_profiles([seed[key] for seed in seeds], run.label) for key in keys]
    by_key = {p.measure.key: p for p in build_table_profiles(_convert_record(run.probe_record), run.label)}
    profiles = []
    for key, profile in by_key.items():
        if not key.startswith(f"{metric}/"):
            continue
        target = key.removeprefix(f"{metric}/")
        if metric == "erased":
            probe, remaining = by_key.get(f"probed/{target}"), by_key.get(f"remaining/{target}")
            incomplete = _find_incomplete_layers(probe, remaining) if probe and remaining else []
            profile = replace(profile, subject="Erased", probe=probe, incomplete=incomplete)
        elif cumulative := by_key.get(f"cumulative/{target}"):
            profile = replace(profile, variants={"All layers up to it": cumulative.values})
        if metric == "probed":
            differences = [row for row in run.probe_record.differences if row.target == target]
            profile = replace(profile, differences=differences)
        if key == "probed/f0":
            profile = replace(profile, marks=_mark_two_periods(run.probe_record, profile))
        profiles.append(replace(profile, model_layers=get_model_layers(run)))
    return profiles
