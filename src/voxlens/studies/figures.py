"""The page of a study: its question, its findings, and the figures that its file lists."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np

from voxlens.core.comparison import LayerComparison
from voxlens.core.errors import VoxlensError, make_unknown_name_error
from voxlens.core.measures import Measure
from voxlens.core.results import Estimate
from voxlens.report import charts, findings, plots
from voxlens.report.comparisons import build_comparison_profiles
from voxlens.report.figure_spec import FigureSpec
from voxlens.report.findings import Finding
from voxlens.report.page import Page, Section
from voxlens.report.profiles import Profile, build_logged_profile, get_axis_label
from voxlens.report.results import NO_LAYER, Results, read_results
from voxlens.report.run_page import build_run_page, get_similarity_profiles
from voxlens.report.samples import Clip
from voxlens.report.seeds import average_points, average_profiles, average_results, average_values
from voxlens.report.tables import Table, build_score_table, format_cell
from voxlens.studies.plan import Job, Study
from voxlens.training.runs import open_run
from voxlens.zoo.synthesis import get_validation_phones

CompareRuns = Callable[[Path, Path], LayerComparison]
_STAGE_FRACTIONS = (0.05, 0.1, 0.25, 0.5, 1)
_LEVEL_FRAME_LENGTH = 320


@dataclass(frozen=True)
class RunSelection:
    """The runs that a figure names.

    Attributes:
        jobs: A job for each run and seed.
        runs: The mean over the seeds of each run.
    """

    jobs: Sequence[Job]
    runs: Sequence[Results]
    compare_runs: CompareRuns

    def pair_jobs_with_results(self) -> list[tuple[Job, Results]]:
        """Return each job with the results of its single seed."""
        by_directory = {seed.directory: seed for run in self.runs for seed in run.seeds or [run]}
        return [(job, by_directory[job.directory.resolve()]) for job in self.jobs]

    def get_similarity_profiles(self) -> list[Profile]:
        """Return each run's main measure of similarity to its initial weights."""
        return [profile for run in self.runs for profile in get_similarity_profiles(run)[:1]]


@dataclass(frozen=True)
class FigureGroup:
    """The output of one entry of a study's `figures`. Figure names must be unique only within it."""

    figures: Sequence[FigureSpec] = ()
    findings: Sequence[Finding] = ()
    tables: Sequence[Table] = ()
    clips: dict[str, bytes] = field(default_factory=dict)


def plot_groups(selection: RunSelection) -> FigureGroup:
    """Plot each layer group's similarity to initialization against the step."""
    figures = []
    for profile in selection.get_similarity_profiles()[:1]:
        groups = {name: layer.get("group") for run in selection.runs for name, layer in run.layers.items()}
        for group in dict.fromkeys(groups.values()):
            layers = [name for name in groups if groups[name] == group]
            figure = charts.plot_by_step(selection.runs, profile.measure, layers)
            figures.append(replace(figure, name=str(group), title=group or "All layers"))
    return FigureGroup(figures)


def plot_controls(selection: RunSelection) -> FigureGroup:
    """Plot the similarity to initialization by layer, with its controls."""
    profiles = selection.get_similarity_profiles()
    return FigureGroup(_plot_by_layer(profiles), list(findings.assess_initial_similarity(profiles)))


def plot_stages(selection: RunSelection) -> FigureGroup:
    """Plot the similarity to initialization by layer, at several steps of the first run."""
    profiles = selection.get_similarity_profiles()[:1]
    if not profiles:
        return FigureGroup()
    run, measure = next(run for run in selection.runs if run.label == profiles[0].run), profiles[0].measure
    steps = sorted({step for curve in run.families[measure.key].values() for step in curve if step}) or [0]
    stages = sorted({steps[round(fraction * (len(steps) - 1))] for fraction in _STAGE_FRACTIONS})
    figure = charts.plot_by_stage([build_logged_profile(run, measure, step) for step in stages])
    return FigureGroup([figure], list(findings.assess_initial_similarity(profiles)))


def plot_against_reference(selection: RunSelection, reference: str) -> FigureGroup:
    """Plot the similarity of each run's last weights to those of the run `reference` with the same seed.

    With several seeds, the control is the similarity between the reference runs of consecutive seeds.
    """

    def compare_jobs(first: Job, second: Job, label: str) -> list[Profile]:
        return build_comparison_profiles(selection.compare_runs(first.directory, second.directory), label)[:1]

    references = [job for job in selection.jobs if job.name == reference]
    by_label: dict[str, list[Profile]] = {}
    for base in references:
        for job in (job for job in selection.jobs if job.seed == base.seed and job is not base):
            label = job.directory.name if len(references) == 1 else f"{job.name} ({len(references)} seeds)"
            by_label.setdefault(label, []).extend(compare_jobs(base, job, label))
    profiles = [average_profiles(seeds, label) for label, seeds in by_label.items() if seeds]
    # Consecutive pairs share a run, so they are not averaged: the interval would be too narrow.
    for base, job in pairwise(references):
        profiles += compare_jobs(base, job, f"{job.directory.name} against seed {base.seed}")
    return FigureGroup(_plot_by_layer(profiles), list(findings.assess_model_similarity(profiles)))


def plot_gradients(selection: RunSelection) -> FigureGroup:
    """Plot each layer's median gradient norm over the measured steps."""
    method = "The median over the measured steps."
    measure = Measure("grad_norm", "Gradient norm", kind="health", by_layer=True, method=method)
    profiles = [
        Profile(measure, run.label, {name: Estimate(median(curve.values())) for name, curve in norms.items()})
        for run in selection.runs
        if (norms := run.families.get(measure.key))
    ]
    return FigureGroup(_plot_by_layer(profiles))


def plot_scores(selection: RunSelection, measures: Sequence[str]) -> FigureGroup:
    """Plot the test scores `measures` by run, with a point for each seed and with their baselines."""
    names = list(dict.fromkeys(job.name for job in selection.jobs))
    figures, score_findings, rows = [], [], []
    for key in measures:
        profiles = {
            (job.name, job.seed): profile
            for job, run in selection.pair_jobs_with_results()
            for measure in [*run.measures, *run.undescribed]
            if measure.key == f"test/{key}" and (profile := build_logged_profile(run, measure)).values
        }
        if not profiles:
            score_findings.append(Finding(key, "The runs have no such test score."))
            continue
        by_seed: dict[int, dict[str, Estimate]] = {}
        baselines: dict[str, dict[str, Estimate]] = {}
        for (name, seed), profile in profiles.items():
            by_seed.setdefault(seed, {})[name] = profile.values[NO_LAYER]
            for label, baseline in profile.get_references(NO_LAYER).items():
                baselines.setdefault(label, {})[name] = baseline
        measure, caption = profile.measure, "Each run's best checkpoint, on the test split."
        lines = [
            plots.Line(f"Seed {seed}", scores, names, color=index, joined=False)
            for index, (seed, scores) in enumerate(by_seed.items())
        ]
        if len(by_seed) > 1:
            means = average_points(list(by_seed.values()), measure.limits)
            lines.append(plots.Line("Mean", means, names, color=len(by_seed), joined=False))
        lines += [
            plots.Line(label, scores, names, color=None, reference=True)
            for label, scores in baselines.items()
        ]
        figures.append(
            plots.plot_lines(key, measure.label, caption, lines, get_axis_label(measure), across="Run")
        )
        score_findings.append(replace(_compare_across_seeds(measure, by_seed, len(measures)), figure=key))
        rows += [(profile, NO_LAYER) for profile in profiles.values()]
    return FigureGroup(figures, score_findings, [build_score_table("", "Test scores", rows)])


def plot_noise_sweep(selection: RunSelection) -> FigureGroup:
    """Plot the level of the audio generated for one held-out sentence, at each noise multiplier."""
    statistics: dict[str, Callable[..., Any]] = {
        "Median level": np.median,
        "Standard deviation of the level": np.std,
    }
    lines: dict[str, list[plots.Line]] = {label: [] for label in statistics}
    clips = {}
    for index, job in enumerate(selection.jobs):
        run = open_run(job.directory, which="best")
        model: Any = run.module
        data, levels = run.load_data(), {}
        phones = get_validation_phones(data) if "phones" in model.needs.streams else None
        for name, audio in model.generate(seconds=2.0, phones=phones).items():
            frames = audio[: len(audio) - len(audio) % _LEVEL_FRAME_LENGTH].reshape(-1, _LEVEL_FRAME_LENGTH)
            levels[name.removeprefix("noise-")] = 20 * np.log10(frames.std(1) / data.summary.audio_std + 1e-6)
            if job.seed == selection.jobs[0].seed:
                clips[f"{job.name}, {name}"] = Clip(name, audio, data.summary.features.sample_rate).to_wav()
        for label, statistic in statistics.items():
            points = {multiplier: Estimate(float(statistic(values))) for multiplier, values in levels.items()}
            lines[label].append(
                plots.Line(job.directory.name, points, list(points), job.directory.name, index)
            )
    caption = (
        f"Levels of {_LEVEL_FRAME_LENGTH}-sample frames after the band-pass, relative to the training speech."
    )
    figures = [
        plots.plot_lines(label, label, caption, lines[label], f"{label} (dB)", across="Noise multiplier")
        for label in statistics
    ]
    return FigureGroup(figures, clips=clips)


FIGURES: dict[str, Callable[..., FigureGroup]] = {
    "groups": plot_groups,
    "controls": plot_controls,
    "stages": plot_stages,
    "against": plot_against_reference,
    "gradients": plot_gradients,
    "scores": plot_scores,
    "noise_sweep": plot_noise_sweep,
}
"""By the value of `draw` in a study file."""


def check_figures(study: Study) -> None:
    """Raise VoxlensError for an invalid entry in `study.figures`. Call it before training."""
    for entry in study.figures:
        if entry.get("draw") not in FIGURES:
            raise make_unknown_name_error("figure", str(entry.get("draw")), FIGURES)
        for name in {*entry.get("runs", ()), entry.get("reference")} - {None, *study.runs}:
            raise make_unknown_name_error("run in the study's figures:", str(name), study.runs)
        try:
            inspect.signature(FIGURES[entry["draw"]]).bind([], **_get_plot_options(entry))
        except TypeError as error:
            raise VoxlensError(f"The study's figure {entry['draw']!r}: {error}.") from None


def build_study_page(study: Study, jobs: Sequence[Job], title: str, compare_runs: CompareRuns) -> Page:
    """Return a page with the study's figures, followed by the other figures of its runs."""
    seeds: dict[str, list[Results]] = {}
    for job, run in zip(jobs, read_results([job.directory for job in jobs]), strict=True):
        seeds.setdefault(job.name, []).append(run)
    means = {name: average_results(runs, name) for name, runs in seeds.items()}
    figures: list[FigureSpec] = []
    tables: list[Table] = []
    study_findings: dict[tuple[str, str], Finding] = {}
    clips: dict[str, bytes] = {}
    for number, entry in enumerate(study.figures, 1):
        selected_jobs = [job for job in jobs if job.name in entry.get("runs", [job.name])]
        runs = [means[name] for name in dict.fromkeys(job.name for job in selected_jobs)]
        selection = RunSelection(selected_jobs, runs, compare_runs)
        group = FIGURES[entry["draw"]](selection, **_get_plot_options(entry))
        prefix = f"study_{number}_{entry['draw']}"
        names = {
            figure.name: f"{prefix}_{index + 1}" if index else prefix
            for index, figure in enumerate(group.figures)
        }
        for figure in group.figures:
            parts = [entry.get("title"), figure.title if len(names) > 1 or "title" not in entry else None]
            figure_title = ": ".join(filter(None, parts))
            figures.append(replace(figure, name=names[figure.name], title=figure_title, detail=False))
        for finding in group.findings:
            topic, figure_name = finding.run or finding.topic, names.get(finding.figure, prefix)
            relabeled = replace(finding, topic=topic, figure=figure_name, run="")
            study_findings.setdefault((finding.run, finding.text), relabeled)
        tables += [replace(table, name=f"{prefix}_table") for table in group.tables]
        clips |= group.clips
    runs_page = build_run_page(list(means.values()))
    plotted_data = {figure.to_csv() for figure in figures}
    sections = [Section("Study", figures, tables, clips=clips)] + [
        replace(
            section, figures=[figure for figure in section.figures if figure.to_csv() not in plotted_data]
        )
        for section in runs_page.sections
    ]
    all_findings = [*study_findings.values()] + [
        finding for finding in runs_page.findings if (finding.run, finding.text) not in study_findings
    ]
    return Page(study.about, all_findings, sections, f"The study {title}", runs_page.methods)


def _plot_by_layer(profiles: Sequence[Profile]) -> list[FigureSpec]:
    return [charts.plot_by_layer(profiles, [profile.run for profile in profiles])] if profiles else []


def _get_plot_options(entry: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entry.items() if key not in ("draw", "runs", "title")}


def _compare_across_seeds(
    measure: Measure, by_seed: dict[int, dict[str, Estimate]], measure_count: int
) -> Finding:
    """Compare each run with the first, paired by seed, since runs with one seed share initial weights."""
    first, *others = names = list(dict.fromkeys(name for scores in by_seed.values() for name in scores))
    means = {
        name: fmean(scores[name].value for scores in by_seed.values() if name in scores) for name in names
    }
    text = "; ".join(f"{name} {format_cell(mean)}" for name, mean in means.items()) + "."
    text += f" {measure.better.capitalize()} is better." if measure.better else ""
    complete_seeds = [scores for scores in by_seed.values() if len(scores) == len(names)]
    if not others:
        return Finding(measure.label, text)
    if len(complete_seeds) < 2:
        return Finding(measure.label, f"{text} With one seed, no difference is claimed.")
    paired_measure, claims = replace(measure, facts={"blocks": len(complete_seeds)}), []
    for name in others:
        gap = average_values([scores[name].value - scores[first].value for scores in complete_seeds])
        if sign := findings.get_significant_sign(gap, measure_count * len(others), paired_measure):
            direction = "higher" if sign > 0 else "lower"
            claims.append(f"{name} is {direction} than {first}, with a gap of {format_cell(gap)}")
    verdict = "; ".join(claims) or f"no run is shown to differ from {first}"
    text += f" Over {len(complete_seeds)} seeds, {verdict}."
    return Finding(measure.label, text, positive=bool(claims), differs_from_control=bool(claims))
