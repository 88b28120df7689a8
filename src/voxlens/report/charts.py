"""The figures of any described measure: by layer, as a gap to its control, and against the step."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from voxlens.core.measures import Measure, Series
from voxlens.core.results import Estimate
from voxlens.report.figure_spec import FigureSpec, make_file_stem
from voxlens.report.plots import MAX_LEGEND_LAYERS, Line, plot_lines, shorten_layer_names, subsample
from voxlens.report.profiles import (
    Limits,
    Profile,
    Scores,
    clip_interval,
    get_axis_label,
    get_model_layers,
    get_subject,
    group_by_measure,
)
from voxlens.report.results import NO_LAYER, Results
from voxlens.report.seeds import average_points

MAX_POINTS = 120
"""Points in one curve. This bounds the time that a long run takes to draw."""
SAMPLE_SIZE_FORMATS = {
    "split": "scored {}",
    "classes": "{} classes",
    "utterances": "{} utterances",
    "trained_on": "{} of them from the training split",
    "speakers": "{} speakers",
    "seconds": "{} s of speech",
}


def describe_sample_size(measure: Measure) -> str:
    """Return a sentence with the split and the counts in `measure.facts`."""
    parts = []
    for name, template in SAMPLE_SIZE_FORMATS.items():
        if value := measure.facts.get(name):
            text = f"{value:,.0f}" if isinstance(value, int | float) else str(value)
            # ABX fits nothing, and is scored "within speakers" or "across speakers".
            parts.append(template.format(f"on {text}" if text.startswith("unseen ") else text))
    sentence = ", ".join(parts)
    return sentence and f"{sentence[0].upper()}{sentence[1:]}."


def describe_method(measures: Mapping[str, Measure]) -> str:
    """Return one measure's method, counts and confound: the sentences all runs share, then each run's."""
    methods, by_run = {measure.method for measure in measures.values()}, {}
    sizes = {run: describe_sample_size(measure) for run, measure in measures.items()}
    for run, measure in measures.items():
        has_counts = f"{measure.facts.get('utterances')} " in measure.method.replace(",", "")
        size = "" if has_counts and len(set(sizes.values())) <= len(methods) else sizes[run]
        sentences = [*re.split(r"(?<=\.) (?=[A-Z])", measure.method), size, measure.facts.get("confound")]
        by_run[run] = list(filter(None, sentences))
    return join_sentences(by_run)


def join_sentences(by_run: Mapping[str, Sequence[str]]) -> str:
    """Join the sentences that every run has, followed by each run's label and its other sentences."""
    first = next(iter(by_run.values()), [])
    common = [sentence for sentence in first if all(sentence in sentences for sentences in by_run.values())]
    others = {run: " ".join(text for text in texts if text not in common) for run, texts in by_run.items()}
    return " ".join([*common, *(f"{run}: {text}" for run, text in others.items() if text)])


def _make_caption(profiles: Sequence[Profile], note: str = "") -> str:
    method = describe_method({profile.run: profile.measure for profile in profiles})
    steps = {
        profile.run: [] if profile.step is None else [f"At step {profile.step:,}."] for profile in profiles
    }
    return " ".join(filter(None, [method, note, join_sentences(steps)]))


def _describe_direction(measure: Measure) -> str:
    return f"{measure.better.capitalize()} is better." if measure.better and measure.kind != "loss" else ""


def get_axis_limits(measure: Measure) -> Limits:
    """Return a fixed range from zero for a similarity, so that its figures are comparable."""
    if measure.limits and measure.kind == "similarity":
        return max(measure.limits[0], 0), measure.limits[1]
    return None


def _plot_measure(
    measure: Measure, suffix: str, title: str, caption: str, lines: Sequence[Line], **options: Any
) -> FigureSpec:
    is_bounded = measure.limits is not None and math.isfinite(measure.limits[1] - measure.limits[0])
    defaults: dict[str, Any] = {
        "label": get_axis_label(measure),
        "limits": get_axis_limits(measure),
        "linear": is_bounded or measure.kind == "probe",
        "detail": measure.detail,
    }
    return plot_lines(f"{make_file_stem(measure.key)}_{suffix}", title, caption, lines, **defaults | options)


def get_run_layers(runs: Iterable[Results]) -> dict[str, Sequence[str]]:
    """Return each run's layers, by its label."""
    return {run.label: get_model_layers(run) for run in runs}


def plot_profiles(
    profiles: Sequence[Profile], run_layers: Mapping[str, Sequence[str]], gaps: bool = False
) -> list[FigureSpec]:
    """Plot each measure by layer and, with `gaps`, its gap to the control.

    If the models in `run_layers` differ in their layers, every figure uses relative depth, including a
    figure that only one of the models has.
    """
    relative = len({tuple(layers) for layers in run_layers.values() if layers}) > 1
    figures = []
    for group in group_by_measure(profiles):
        figures.append(plot_by_layer(group, list(run_layers), relative))
        if gaps and not group[0].measure.detail and any(profile.gap for profile in group):
            figures.append(plot_gap(group, list(run_layers), relative))
    return figures


def _make_line(profile: Profile, runs: Sequence[str], label: str, points: Scores) -> Line:
    """Return the line of `points`. Among several runs it has its run's label, color and depth axis."""
    if len(runs) <= 1:
        return Line(label, points, list(profile.values | points), profile.run)
    layers = list(profile.values | points)
    axis = profile.model_layers if set(layers) <= set(profile.model_layers) else layers
    return Line(profile.run, points, axis, profile.run, runs.index(profile.run))


def _restrict_to_layers(scores: Scores, layers: Iterable[str]) -> Scores:
    return {layer: scores[layer] for layer in (*layers, NO_LAYER) if layer in scores}


def plot_by_layer(
    profiles: Sequence[Profile], runs: Sequence[str] = (), relative: bool = False
) -> FigureSpec:
    """Plot one measure against the layer. A run's index in `runs` is its color in every figure."""
    measure, is_overlay, lines = profiles[0].measure, len(runs) > 1, []
    for profile in profiles:
        line = _make_line(profile, runs, profile.subject, profile.values)
        lines.append(line)
        for offset, (label, scores) in enumerate(profile.variants.items(), 1):
            label = f"{profile.run}, {label.lower()}" if is_overlay else label
            color = (line.color or 0) + offset * max(len(runs), 5)
            lines.append(
                replace(line, label=label, points=_restrict_to_layers(scores, line.points), color=color)
            )
        reference = replace(line, color=line.color if is_overlay else None, reference=True)
        for label, scores in profile.references.items():
            lines.append(replace(reference, label=label, points=_restrict_to_layers(scores, line.points)))
    caption = _make_caption(profiles, "Lower is better." if measure.better == "lower" else "")
    marks = profiles[0].marks if all(profile.marks == profiles[0].marks for profile in profiles) else {}
    title = f"{measure.label} by layer"
    return _plot_measure(measure, "by_layer", title, caption, lines, marks=marks, relative=relative)


def plot_gap(profiles: Sequence[Profile], runs: Sequence[str] = (), relative: bool = False) -> FigureSpec:
    """Plot the measure minus its first control."""
    measure = profiles[0].measure
    controls = " or ".join(dict.fromkeys(profile.control.lower() for profile in profiles if profile.gap))
    return _plot_measure(
        measure,
        "gap",
        f"{measure.label}: the gap to {controls}",
        _make_caption(profiles, "The difference is taken on the same speech, so its interval is paired."),
        [_make_line(profile, runs, "Gap", profile.gap) for profile in profiles],
        label=f"Gap in {get_axis_label(measure)}",
        limits=None,
        zero=True,
        relative=relative,
    )


def plot_by_model(profiles: Sequence[Profile]) -> FigureSpec:
    """Plot a measure that belongs to no layer, with a point for each model."""
    measure, runs = profiles[0].measure, [profile.run for profile in profiles]
    lines = [
        Line("Model", {profile.run: profile.values[NO_LAYER] for profile in profiles}, runs, joined=False)
    ]
    for label in dict.fromkeys(label for profile in profiles for label in profile.references):
        points = {
            p.run: p.get_references(NO_LAYER)[label] for p in profiles if label in p.get_references(NO_LAYER)
        }
        lines.append(Line(label, points, runs, color=None, reference=True))
    caption = _make_caption(profiles, _describe_direction(measure))
    return _plot_measure(measure, "by_model", measure.label, caption, lines, across="Model")


def _read_curve(
    run: Results, series: Series, layer: str = NO_LAYER, limits: Limits = None, average: bool = False
) -> dict[int, Estimate]:
    """Return at most `MAX_POINTS` points: evenly spaced, or with `average` the means of equal bins."""
    curves = [run.families.get(key or "", {}).get(layer, {}) for key in (series.key, series.low, series.high)]
    steps = sorted(curves[0])
    if average and len(steps) > MAX_POINTS:
        bins = np.array_split(np.array([(step, curves[0][step]) for step in steps]), MAX_POINTS)
        return {int(rows[-1, 0]): Estimate(float(rows[:, 1].mean())) for rows in bins}
    return {
        step: clip_interval(Estimate(*(curve.get(step, math.nan) for curve in curves)), limits)
        for step in subsample(steps, MAX_POINTS)
    }


def _average_layers(
    run: Results, series: Series, layers: Sequence[str], limits: Limits
) -> dict[int, Estimate]:
    """Return the mean over `layers` at each step. It has an interval only over seeds."""
    if run.seeds:
        return average_points([_average_layers(seed, series, layers, limits) for seed in run.seeds], limits)
    family = run.families.get(series.key, {})
    curves = [family[layer] for layer in (*layers, NO_LAYER) if layer in family]
    steps = subsample(sorted(set.intersection(*map(set, curves))), MAX_POINTS) if curves else []
    return {step: Estimate(fmean(curve[step] for curve in curves)) for step in steps}


def plot_by_step(
    runs: Sequence[Results], measure: Measure, layers: Sequence[str] | None = None
) -> FigureSpec:
    """Plot a measure against the step. One that is by layer is averaged over `layers`, or over all."""
    is_overlay, is_loss, lines = len(runs) > 1, measure.kind == "loss", []
    measures = {
        run.label: run.descriptions.get(measure.key, measure) for run in runs if measure.key in run.families
    }
    for color, run in enumerate(runs):
        run_measure = measures.get(run.label, measure)
        names = list(run.families.get(measure.key, {}) if layers is None else layers)
        # The means of a measure and of its controls must cover the same layers.
        for family in (run.families.get(control.key, {}) for control in run_measure.controls):
            if family and NO_LAYER not in family:
                names = [name for name in names if name in family]
        for series in (run_measure, *run_measure.controls, *run_measure.baselines):
            if measure.by_layer:
                points = _average_layers(run, series, names, measure.limits)
            else:
                points = _read_curve(run, series, limits=measure.limits, average=is_loss)
            if series is run_measure:
                lines.append(
                    Line(run.label if is_overlay else get_subject(measure), points, (), run.label, color)
                )
            else:
                lines.append(Line(series.label, points, (), run.label, color if is_overlay else None, True))
    notes = [
        "The mean over the layers that have every control." if measure.by_layer else describe_method(measures)
    ]
    notes.append(_describe_direction(measure))
    if is_loss and any(len(run.metrics.get(measure.key, ())) > MAX_POINTS for run in runs):
        notes.append("Each point is the mean of consecutive steps.")
    title = f"{measure.label} during training" if measure.by_layer else measure.label
    return _plot_measure(measure, "by_step", title, " ".join(filter(None, notes)), lines)


def plot_layers_by_step(run: Results, measure: Measure) -> FigureSpec:
    """Plot a line for each layer against the step, colored by depth."""
    layers = list(run.families[measure.key])
    legend_layers, names = subsample(layers, MAX_LEGEND_LAYERS), shorten_layer_names(layers, 30)
    lines = [
        Line(
            names[depth] if names.count(names[depth]) == 1 else layer,
            _read_curve(run, Series(measure.key, measure.label), layer),
            run=run.label,
            shade=depth / max(len(layers) - 1, 1),
            in_legend=layer in legend_layers,
        )
        for depth, layer in enumerate(layers)
    ]
    caption = f"A line for each layer, from dark ({layers[0]}) to light ({layers[-1]})."
    return _plot_measure(measure, "by_step", f"{measure.label} during training", caption, lines)


def plot_by_stage(stages: Sequence[Profile]) -> FigureSpec:
    """Plot a line over the layers for each of a few steps, with the last step's controls."""
    last = stages[-1]
    layers = list(dict.fromkeys(layer for stage in reversed(stages) for layer in stage.values))
    lines = [
        Line(
            f"Step {stage.step:,}",
            {layer: Estimate(estimate.value) for layer, estimate in stage.values.items()},
            layers,
            stage.run,
            shade=1 - number / len(stages),
        )
        for number, stage in enumerate(stages, 1)
    ]
    for label, scores in last.references.items():
        lines.append(Line(label, _restrict_to_layers(scores, last.values), layers, last.run, None, True))
    caption = last.measure.method + (
        " The controls are the last step's." if any(last.references.values()) else ""
    )
    return _plot_measure(
        last.measure, "by_stage", f"{last.measure.label} at stages of training", caption, lines
    )
