"""The page of one run or result directory, or of several overlaid."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, islice

from voxlens.core.measures import Measure
from voxlens.core.run_directory import RunDirectory
from voxlens.report import charts, findings
from voxlens.report.figure_spec import FigureSpec, make_file_stem
from voxlens.report.page import Page, Section
from voxlens.report.probe_confusions import plot_confusions
from voxlens.report.probe_differences import (
    assess_differences,
    build_difference_table,
    plot_conditions,
    plot_history,
    plot_targets,
)
from voxlens.report.probe_files import ProbeRecord
from voxlens.report.probe_maps import plot_probe_series, plot_recovery
from voxlens.report.probe_profiles import build_probe_profiles
from voxlens.report.profiles import (
    Profile,
    build_logged_profile,
    build_table_profiles,
    drop_details,
    group_by_measure,
)
from voxlens.report.results import NO_LAYER, Results
from voxlens.report.samples import build_sample_section
from voxlens.report.tables import Table, build_layer_table, build_score_table

MAX_UNDESCRIBED_CURVES = 24
"""Figures of keys that have no `Measure`. A table has the last value of every such key."""


def build_run_page(runs: Sequence[Results]) -> Page:
    """Build the page that overlays `runs`."""
    analyses = get_analysis_profiles(runs)
    analysis_profiles = [profile for profiles in analyses.values() for profile in profiles]
    sections = [
        _build_data_section(runs),
        _build_quality_section(runs),
        build_sample_section(runs),
        _build_similarity_section(runs),
        _build_probe_section(runs),
        _build_erasure_section(runs),
        *(_build_analysis_section(name, profiles) for name, profiles in analyses.items()),
        _build_details_section(runs),
    ]
    names = [
        run.metadata.model or ", ".join(record.settings.source for record in run.probe_records)
        for run in runs
    ]
    names += [
        table.source for run in runs if not run.metrics for tables in run.tables.values() for table in tables
    ]
    title, subtitle = ", ".join(run.label for run in runs), "; ".join(dict.fromkeys(filter(None, names)))
    if len(runs) == 1 and not runs[0].metrics and subtitle:
        title, subtitle = subtitle, "Analysis by layer"
    profiles = [profile for run in runs for profile in _get_all_profiles(run)]
    methods = format_methods(
        [charts.join_sentences({run.label: _get_method_sentences(run) for run in runs})],
        drop_details([*profiles, *analysis_profiles]),
        [run.metadata.versions for run in runs]
        + [run.probe_record.settings.versions for run in runs if run.probe_record],
    )
    return Page(title, assess_runs(*runs), sections, "" if subtitle == title else subtitle, methods)


def _list_sources(runs: Sequence[Results]) -> list[Results]:
    """Return `runs`, with one whose `probe` read several sources split into those."""
    return [
        replace(source, label=f"{run.label}, {source.label}") if source is not run and runs[1:] else source
        for run in runs
        for source in run.probed_sources
    ]


def get_offline_profiles(runs: Sequence[Results], metric: str) -> list[Profile]:
    """Return the result of `build_probe_profiles` for every source of `runs`."""
    return [profile for source in _list_sources(runs) for profile in build_probe_profiles(source, metric)]


def get_latest_profiles(runs: Sequence[Results], *kinds: str, by_layer: bool = True) -> list[Profile]:
    """Return the last logged values of the measures of these `kinds`."""
    profiles = (
        build_logged_profile(run, measure)
        for run in runs
        for measure in run.measures
        if measure.kind in kinds and measure.by_layer == by_layer
    )
    return [profile for profile in profiles if profile.values]


def _get_undescribed_profiles(run: Results, max_count: int | None = None) -> list[Profile]:
    profiles = (build_logged_profile(run, measure) for measure in run.undescribed[:max_count])
    return [profile for profile in profiles if profile.values]


def get_score_profiles(run: Results) -> list[Profile]:
    """Return the run's quality scores, or else its losses, or else its undescribed keys."""
    return (
        drop_details(get_latest_profiles([run], "quality", by_layer=False))
        or drop_details(get_latest_profiles([run], "loss", by_layer=False))
        or _get_undescribed_profiles(run, MAX_UNDESCRIBED_CURVES)
    )


def get_similarity_profiles(run: Results) -> list[Profile]:
    """Return the main measures of similarity to initialization."""
    return drop_details(get_latest_profiles([run], "similarity"))


def get_probe_profiles(run: Results) -> list[Profile]:
    """Return each target's profile: that of `probe`, unless the live one is from a later step."""
    offline, live = get_offline_profiles([run], "probed"), get_latest_profiles([run], "probe")
    live_steps = {profile.measure.label: profile.step or 0 for profile in live}
    offline = [
        profile for profile in offline if live_steps.get(profile.measure.label, 0) <= (profile.step or 0)
    ]
    offline_labels = {profile.measure.label for profile in offline}
    return [*offline, *(profile for profile in live if profile.measure.label not in offline_labels)]


def _get_all_profiles(run: Results) -> list[Profile]:
    """Return the profiles of metrics.csv and of `probe`."""
    kinds = "quality", "loss", "similarity", "health"
    logged = [*get_latest_profiles([run], *kinds, by_layer=False), *get_latest_profiles([run], *kinds)]
    return [*logged, *get_probe_profiles(run), *get_offline_profiles([run], "erased")]


def get_analysis_profiles(runs: Sequence[Results]) -> dict[str, list[Profile]]:
    """Return the profiles of the `analyze` results, by analysis. Seeds are overlaid, and not averaged.

    Each measure's key is prefixed with the analysis's name, since two analyses may share a metric.
    """
    directories = [seed for run in runs for seed in run.seeds or [run]]
    analyses: dict[str, list[Profile]] = defaultdict(list)
    for run in directories:
        for name, tables in run.tables.items():
            for table in tables:
                parts = [run.label if len(directories) > 1 or len(tables) == 1 else ""]
                if len(tables) > 1:
                    parts += [table.source, "" if table.step is None else f"step {table.step:,}"]
                analyses[name] += [
                    replace(profile, measure=replace(profile.measure, key=f"{name}/{profile.measure.key}"))
                    for profile in build_table_profiles(table, ", ".join(dict.fromkeys(filter(None, parts))))
                ]
    return analyses


def _assess_run(run: Results) -> Iterator[findings.Finding]:
    scores = get_score_profiles(run)
    first_scores = [
        build_logged_profile(run, score.measure, min(run.metrics[score.measure.key])) for score in scores
    ]
    yield from findings.assess_divergence(run)
    yield from findings.assess_quality(scores, first_scores)
    yield from findings.assess_layers(drop_details(get_latest_profiles([run], "quality", "loss")))
    yield from findings.assess_initial_similarity(get_similarity_profiles(run))
    probes = drop_details(get_probe_profiles(run))
    yield from findings.assess_layers(probes)
    yield from assess_differences(probes)
    yield from findings.assess_erasures(get_offline_profiles([run], "erased"))


def assess_runs(*runs: Results) -> list[findings.Finding]:
    """Return the findings of `runs`, and then those of their `analyze` results."""
    groups = [_assess_run(run) for run in runs]
    groups += [
        findings.assess_profiles(drop_details(profiles)) for profiles in get_analysis_profiles(runs).values()
    ]
    return [finding for group in groups for finding in group]


def get_confounds(run: Results) -> list[str]:
    """Return the sentences that say why some of the run's measures have no finding."""
    analyzed = [profile for profiles in get_analysis_profiles([run]).values() for profile in profiles]
    return findings.describe_confounds([*_get_all_profiles(run), *analyzed])


def _plot_curves(runs: Sequence[Results], measures: Iterable[Measure]) -> Iterator[FigureSpec]:
    """Yield a figure against the step for each measure that has at least two points."""
    for key, measure in {measure.key: measure for measure in measures}.items():
        if any(len(curve) > 1 for run in runs for curve in run.families.get(key, {}).values()):
            if measure.by_layer and len(runs) == 1:
                yield charts.plot_layers_by_step(runs[0], measure)
            else:
                yield charts.plot_by_step(runs, measure)


def _plot_layers(
    runs: Sequence[Results], profiles: Sequence[Profile], gaps: bool = False
) -> list[FigureSpec]:
    return charts.plot_profiles(profiles, charts.get_run_layers(runs), gaps)


def _plot_records(
    runs: Sequence[Results], plot: Callable[[ProbeRecord], Iterable[FigureSpec]]
) -> Iterator[FigureSpec]:
    """Yield the figures that `plot` makes of each run's `probe` record, under distinct names."""
    for number, run in enumerate(runs, 1):
        for figure in plot(run.probe_record) if run.probe_record else ():
            renamed = replace(figure, name=f"{figure.name}_{number}", title=f"{figure.title}: {run.label}")
            yield renamed if len(runs) > 1 else figure


def _mark_as_details(figures: Iterable[FigureSpec]) -> list[FigureSpec]:
    return [replace(figure, detail=True) for figure in figures]


def _get_scalar_measures(runs: Sequence[Results], *kinds: str) -> list[Measure]:
    return [m for kind in kinds for run in runs for m in run.measures if m.kind == kind and not m.by_layer]


def _build_layer_tables(profiles: Sequence[Profile]) -> list[Table]:
    return [build_layer_table(group) for group in group_by_measure(profiles)]


def _build_quality_section(runs: Sequence[Results]) -> Section:
    scores = get_latest_profiles(runs, "quality", by_layer=False)
    layered = get_latest_profiles(runs, "quality", "loss")
    undescribed = _plot_curves(runs, (measure for run in runs for measure in run.undescribed))
    figures = [
        *_plot_curves(runs, _get_scalar_measures(runs, "quality", "loss")),
        *islice(undescribed, MAX_UNDESCRIBED_CURVES),
        *_plot_layers(runs, layered, gaps=True),
        *_plot_curves(runs, (profile.measure for profile in layered)),
    ]
    others = [profile for profile in scores if profile.measure.detail]
    others += [profile for run in runs for profile in _get_undescribed_profiles(run)]
    tables = [
        build_score_table(
            "scores", "Latest scores", [(profile, NO_LAYER) for profile in drop_details(scores)]
        ),
        build_score_table(
            "other_scores", "Other scores", [(profile, NO_LAYER) for profile in others], detail=True
        ),
    ]
    return Section("Quality", figures, [*tables, *_build_layer_tables(layered)])


def _build_similarity_section(runs: Sequence[Results]) -> Section:
    profiles = get_latest_profiles(runs, "similarity")
    # In runs of 0.3.0, `svcca_corrected` duplicates `svcca` at the last step.
    main_values = [profile.values for profile in drop_details(profiles)]
    profiles = [
        profile for profile in profiles if not (profile.measure.detail and profile.values in main_values)
    ]
    figures = _plot_layers(runs, profiles, gaps=True)
    figures += _plot_curves(runs, (profile.measure for profile in drop_details(profiles)))
    intro = (
        "Each layer is compared with the same layer at its initial weights. Unrelated networks are similar "
        "too, so only the margin over the control is evidence of similarity to initialization."
    )
    return Section("Similarity", figures, _build_layer_tables(profiles), intro=intro)


def _build_probe_section(runs: Sequence[Results]) -> Section:
    sources = _list_sources(runs)
    profiles = [profile for source in sources for profile in get_probe_profiles(source)]
    figures = [
        *_plot_records(sources if len(runs) == 1 else [], plot_targets),
        *_plot_layers(sources, profiles),
        *_plot_records(sources, plot_history),
        *_plot_records(sources, plot_conditions),
        *_plot_records(sources, plot_confusions),
        *_mark_as_details(_plot_curves(runs, (live.measure for live in get_latest_profiles(runs, "probe")))),
        *_plot_layers(sources, get_offline_profiles(runs, "unit")),
        *_plot_records(sources, plot_probe_series),
    ]
    best_layers = [(profile, profile.rank_layers()[0]) for profile in profiles if not profile.confound]
    table = build_score_table("best_layers", "The best layer for each target", best_layers)
    intro = (
        "How well each target is decoded from each layer. An untrained network preserves much of its input, "
        "so only the gain over that control is evidence of learning."
    )
    tables = [table, build_difference_table(profiles), *_build_layer_tables(profiles)]
    return Section("Probes", figures, tables, intro=intro)


def _build_erasure_section(runs: Sequence[Results]) -> Section:
    sources, profiles = _list_sources(runs), get_offline_profiles(runs, "erased")
    figures = [*_plot_layers(sources, profiles), *_plot_records(sources, plot_recovery)]
    intro = (
        "Whether the model uses a target: the model's score with that target erased from one layer's output."
    )
    return Section("Erasure", figures, _build_layer_tables(profiles), intro=intro)


def _build_analysis_section(name: str, profiles: Sequence[Profile]) -> Section:
    run_layers = {profile.run: profile.model_layers for profile in profiles}
    scores = [profile for profile in profiles if NO_LAYER in profile.values]
    layered = [profile for profile in profiles if NO_LAYER not in profile.values]
    figures = [
        *charts.plot_profiles(layered, run_layers, gaps=True),
        *map(charts.plot_by_model, group_by_measure(scores)),
    ]
    table = build_score_table(
        f"{make_file_stem(name)}_scores", "Scores", [(profile, NO_LAYER) for profile in scores]
    )
    return Section(f"Analysis: {name}", figures, [table, *_build_layer_tables(layered)])


def _build_details_section(runs: Sequence[Results]) -> Section:
    figures = _plot_layers(runs, get_latest_profiles(runs, "health"))
    figures += _plot_curves(runs, _get_scalar_measures(runs, "health", "similarity", "probe"))
    fields = ("group", "units", "samples", "utterances", "receptive_field", "about")
    rows = [[run.label, name, *map(layer.get, fields)] for run in runs for name, layer in run.layers.items()]
    columns = [
        "Run",
        "Layer",
        "Group",
        "Units",
        "Samples",
        "Utterances",
        "Receptive field (s)",
        "Description",
    ]
    configs = {f"Settings of {run.label}": RunDirectory(run.directory).config for run in runs}
    texts = {
        name: path.read_text("utf-8", "backslashreplace") for name, path in configs.items() if path.exists()
    }
    return Section(
        "Details", _mark_as_details(figures), [Table("layers", "Layers", columns, rows, True)], texts=texts
    )


def _describe_layers(run: Results) -> list[str]:
    """Return one sentence in which consecutive layers with the same description form a range."""
    descriptions = {
        name: layer.get("about") or layer.get("group") or "" for name, layer in run.layers.items()
    }
    descriptions |= run.probe_record.settings.about if run.probe_record else {}
    parts = []
    # Descriptions that differ only in a trailing number, such as "block 1" and "block 2", are merged.
    for prefix, group in groupby(descriptions, lambda name: re.sub(r" \d+$", "", descriptions[name])):
        names = list(group)
        text = prefix if len({descriptions[name] for name in names}) > 1 else descriptions[names[0]]
        if text:
            parts.append(f"{' to '.join(dict.fromkeys([names[0], names[-1]]))}: {text.rstrip('.')}")
    return [f"{'; '.join(parts)}."] if parts else []


def _describe_speech(run: Results) -> list[str]:
    # The description in a `probe` record of the run's corpus starts with the run's.
    probed = [r.settings.data.removeprefix(" ".join(run.metadata.data)).strip() for r in run.probe_records]
    analyzed = [line for tables in run.tables.values() for table in tables for line in table.data_description]
    return list(dict.fromkeys(filter(None, [*run.metadata.data, *probed, *analyzed])))


def _get_method_sentences(run: Results) -> list[str]:
    model = [f"The model is {run.metadata.model}."] if run.metadata.model else []
    return [*model, *_describe_speech(run), *run.metadata.departures]


def _merge_sentences(by_run: Mapping[str, Sequence[str]]) -> list[str]:
    """Return each distinct sentence once, prefixed with its runs' labels unless every run has it."""
    merged = []
    for sentence in dict.fromkeys(sentence for sentences in by_run.values() for sentence in sentences):
        runs = [run for run, sentences in by_run.items() if sentence in sentences]
        merged.append(sentence if len(runs) == len(by_run) else f"{', '.join(runs)}: {sentence}")
    return merged


def _build_data_section(runs: Sequence[Results]) -> Section:
    def list_notices(run: Results) -> list[str]:
        analyzed = [line for tables in run.tables.values() for table in tables for line in table.notices]
        return [*run.notices, *analyzed]

    getters: dict[str, Callable[[Results], Sequence[str]]] = {
        "Confounded measures, which have no finding": get_confounds,
        "Speech": _describe_speech,
        "Departures from the paper": lambda run: run.metadata.departures,
        "Notices": list_notices,
    }
    lists = {
        heading: _merge_sentences({run.label: get_sentences(run) for run in runs})
        for heading, get_sentences in getters.items()
    }
    sources = _list_sources(runs)
    lists["Layers"] = _merge_sentences({source.label: _describe_layers(source) for source in sources})
    notices = {s.label: s.probe_record.settings.notices if s.probe_record else [] for s in sources}
    lists["Notices"] = list(dict.fromkeys([*lists["Notices"], *_merge_sentences(notices)]))
    return Section("Data and model", lists=lists)


def format_methods(
    sentences: Iterable[str], profiles: Iterable[Profile], versions: Iterable[dict[str, str]]
) -> str:
    """Return the methods paragraph, in which measures with the same method are listed together."""
    labels: dict[str, dict[str, None]] = defaultdict(dict)
    for group in group_by_measure(profile for profile in profiles if profile.measure.method):
        labels[charts.describe_method({p.run: p.measure for p in group})][group[0].measure.label] = None
    methods = [f"{', '.join(names)}: {method}" for method, names in labels.items()]
    packages = ", ".join(
        dict.fromkeys(f"{name} {number}" for entry in versions for name, number in entry.items())
    )
    parts = [
        *sentences,
        *methods,
        findings.SIGNIFICANCE_RULE,
        packages and f"The numbers come from {packages}.",
    ]
    return " ".join(dict.fromkeys(filter(None, parts)))
