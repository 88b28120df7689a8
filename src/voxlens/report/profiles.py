"""`Profile`: one measure of one model at one step, with its controls. Every display is built from profiles.

`build_profile` is the only converter. It reads a `Measure` and the values of its keys, which come from
metrics.csv, a comparison or a `ResultTable`. The record of `probe` is first turned into a `ResultTable`.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from voxlens.core.fitted_probes import Difference
from voxlens.core.measures import Measure, Series
from voxlens.core.metrics import TEST_KEY_PREFIXES
from voxlens.core.results import CONDITIONS, TRAINED, Estimate, ResultTable
from voxlens.report.results import NO_LAYER, Results

CHANCE, INTACT, LOG_MEL = (CONDITIONS[name].label for name in ("chance", "intact", "log_mel"))

Limits = tuple[float, float] | None
Scores = dict[str, Estimate]
"""By layer. An estimate that applies to every layer is under `NO_LAYER`."""


@dataclass(frozen=True)
class Profile:
    """One measure of one model at one step.

    Attributes:
        run: The model's label in legends.
        references: By label: the controls, strongest first, and the baselines. An unmeasured one is empty.
        gap: `values` minus the first control, with paired intervals.
        subject: The legend label of `values` in a figure of one model.
        model_layers: All the model's layers, which define relative depth. Empty if unknown.
        variants: Further results that are drawn with `values`, by label.
        marks: Layers to highlight, by label.
        probe: For an erasure, the profile of the same target's probe in the intact model.
        incomplete: For an erasure, the layers in which the target remained largely readable.
        differences: For a probe, its tests between layers, models, groups and corpora.
        seeds: For a mean over seeds, each seed's profile.
    """

    measure: Measure
    run: str
    values: Scores
    references: dict[str, Scores] = field(default_factory=dict)
    gap: Scores = field(default_factory=dict)
    step: int | None = None
    subject: str = "Model"
    model_layers: Sequence[str] = ()
    variants: dict[str, Scores] = field(default_factory=dict)
    marks: dict[str, str] = field(default_factory=dict)
    probe: "Profile | None" = None
    incomplete: Sequence[str] = ()
    differences: Sequence[Difference] = ()
    seeds: Sequence["Profile"] = ()

    @property
    def control(self) -> str:
        """The label of the control that `gap` is relative to."""
        return self.measure.controls[0].label if self.measure.controls else "The control"

    @property
    def sign(self) -> int:
        """-1 if lower is better, and otherwise 1."""
        return -1 if self.measure.better == "lower" else 1

    @property
    def confound(self) -> str:
        """A sentence on why the scores support no finding, or ""."""
        return str(self.measure.facts.get("confound") or "")

    def rank_layers(self) -> list[str]:
        """Return the layers from the best score to the worst. Ties keep network order."""
        return sorted(self.values, key=lambda layer: -self.sign * self.values[layer].value)

    def get_references(self, layer: str) -> dict[str, Estimate]:
        """Return the references that were measured at `layer`, by label."""
        estimates = {
            label: scores.get(layer, scores.get(NO_LAYER)) for label, scores in self.references.items()
        }
        return {label: estimate for label, estimate in estimates.items() if estimate is not None}


def clip_interval(estimate: Estimate, limits: Limits) -> Estimate:
    """Clip the interval to `limits`. The value is unchanged, and stays inside the interval."""
    if limits is None or not estimate.has_interval:
        return estimate
    low = max(estimate.low, min(limits[0], estimate.value))
    high = min(estimate.high, max(limits[1], estimate.value))
    return Estimate(estimate.value, float(low), float(high))


def get_gap_limits(limits: Limits) -> Limits:
    """Return the range of a difference between two values within `limits`."""
    return limits and (limits[0] - limits[1], limits[1] - limits[0])


def get_subject(measure: Measure) -> str:
    """Return the legend label of a model's values, as opposed to its controls'."""
    return {"similarity": "Initial weights", "probe": "Trained"}.get(measure.kind, "Model")


def build_profile(
    measure: Measure, run: str, values: Mapping[str, Mapping[str, float]], step: int | None = None
) -> Profile:
    """Build a profile from `values`, by key and then by layer. Non-finite values are dropped."""

    def read_scores(series: Series, limits: Limits = measure.limits) -> Scores:
        bounds = [values.get(key or "", {}) for key in (series.low, series.high)]
        return {
            layer: clip_interval(Estimate(value, *(bound.get(layer, math.nan) for bound in bounds)), limits)
            for layer, value in values.get(series.key, {}).items()
            if math.isfinite(value)
        }

    scores, others = read_scores(measure), [*measure.controls, *measure.baselines]
    others[1:] = sorted(others[1:], key=lambda series: series.label == CHANCE)
    references = {series.label: read_scores(series) for series in others}
    if NO_LAYER in scores and len(scores) > 1:
        references["Whole model"] = {NO_LAYER: scores.pop(NO_LAYER)}
    gap = read_scores(measure.gap, get_gap_limits(measure.limits)) if measure.gap else {}
    return Profile(measure, run, scores, references, gap, step, get_subject(measure))


def build_logged_profile(run: Results, measure: Measure, step: int | None = None) -> Profile:
    """Build a profile from metrics.csv, at `step` or else at the last step written."""
    if step is None:
        step = max(next(reversed(curve)) for curve in run.families[measure.key].values())
    values: dict[str, dict[str, float]] = defaultdict(dict)
    references = (*measure.controls, *measure.baselines)
    for series in filter(None, [measure, measure.gap, *references]):
        for layer, curve in run.families.get(series.key, {}).items():
            # A constant reference may be logged only once. An interval is read at its value's step.
            may_be_earlier = series in references and step not in curve
            logged = max((past for past in curve if past <= step), default=step) if may_be_earlier else step
            for key in filter(None, [series.key, series.low, series.high]):
                values[key][layer] = run.families.get(key, {}).get(layer, {}).get(logged, math.nan)
    seed_step = (
        None if measure.key.startswith(TEST_KEY_PREFIXES) else step
    )  # Each seed is tested at its best step.
    seeds = [
        build_logged_profile(
            seed, seed.descriptions.get(measure.key, Measure(measure.key, measure.label)), seed_step
        )
        for seed in run.seeds
    ]
    profile = build_profile(measure, run.label, values, step)
    return replace(profile, model_layers=get_model_layers(run), seeds=seeds)


def get_model_layers(run: Results) -> list[str]:
    """Return the longest list of layers in network order that the directory records."""
    probed_layers = list(run.probe_record.settings.receptive_fields) if run.probe_record else []
    logged_layers = [list(run.families[measure.key]) for measure in run.measures if measure.by_layer]
    return max([list(run.layers), probed_layers, *logged_layers], key=len)


def move_measure(measure: Measure, key: str) -> Measure:
    """Return `measure` under `key`, without the keys that `ResultTable.describe` derives from the rows."""
    return replace(measure, key=key, low=None, high=None, controls=(), baselines=(), gap=None)


def build_table_profiles(table: ResultTable, run: str) -> list[Profile]:
    """Build a profile for each metric and target of `table`, including those that have no `Measure`."""
    measures = {measure.key: measure for measure in table.measures}
    values: dict[str, dict[str, float]] = defaultdict(dict)
    for row, estimate in table.rows.items():
        family = row._replace(layer="")
        for bound, value in (("", estimate.value), ("low", estimate.low), ("high", estimate.high)):
            values[family.format(bound)][row.layer] = value
        key = family._replace(condition=TRAINED).format()
        if key not in measures:
            general = measures.get(row.metric, Measure(row.metric, row.metric))
            label = ", ".join(filter(None, [general.label, row.target]))
            measures[key] = replace(move_measure(general, key), label=label)
    layers = list(dict.fromkeys(row.layer for row in table.rows if row.layer))
    profiles = [
        replace(build_profile(measure, run, values, table.step), model_layers=layers)
        for measure in replace(table, measures=list(measures.values())).describe()
    ]
    return [profile for profile in profiles if profile.values]


def get_axis_label(measure: Measure) -> str:
    """Return the y-axis label. A probe is labeled by its target, so its unit names the score."""
    if measure.kind == "probe":
        return measure.unit[:1].upper() + measure.unit[1:] or "Score"
    return f"{measure.label} ({measure.unit})" if measure.unit else measure.label


def group_by_measure(profiles: Iterable[Profile]) -> list[list[Profile]]:
    """Group `profiles` by their measure's key, in order of first appearance."""
    groups: dict[str, list[Profile]] = defaultdict(list)
    for profile in profiles:
        groups[profile.measure.key].append(profile)
    return list(groups.values())


def drop_details(profiles: Iterable[Profile]) -> list[Profile]:
    """Return the profiles whose measure is not marked `detail`."""
    return [profile for profile in profiles if not profile.measure.detail]
