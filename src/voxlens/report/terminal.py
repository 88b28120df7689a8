"""The findings and one table of scores, as text that fits 80 columns."""

import textwrap
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from rich.console import Console
from rich.text import Text

from voxlens.core.comparison import LayerComparison
from voxlens.report import run_page
from voxlens.report.comparisons import assess_comparison, build_comparison_profiles
from voxlens.report.findings import Finding, describe_confounds
from voxlens.report.plots import shorten_layer_names, subsample, truncate
from voxlens.report.probe_files import ProbeRecord
from voxlens.report.profiles import Profile, build_logged_profile, drop_details
from voxlens.report.results import Results, read_results, wrap_probe_record
from voxlens.report.tables import format_cell

WIDTH = 80
MAX_LAYERS = 20
"""Rows for one measure. The page has every layer."""

TableEntry = tuple[Profile, Sequence[str]]
"""A profile, and the layers to print."""


def create_console() -> Console:
    """Create a console that prints user-supplied names verbatim."""
    return Console(markup=False, highlight=False, emoji=False, width=min(Console().width, WIDTH))


def _print_findings(findings: Sequence[Finding], confounds: Sequence[str]) -> None:
    console, is_overlay = create_console(), len({finding.run for finding in findings}) > 1
    items = [(f"{item.topic} ({item.run})" if is_overlay else item.topic, item.text) for item in findings]
    for topic, text in [*items, *(("No finding", sentence) for sentence in confounds)]:
        for index, line in enumerate(
            Text.assemble((f"{topic}. ", "bold"), text).wrap(console, console.width - 2)
        ):
            line.rstrip()
            console.print(Text("  " if index else "- ") + line)


def _format_rows(profile: Profile, layers: Sequence[str], partners: Mapping[str, str]) -> list[list[str]]:
    """Return a row for each layer with its first control. A score without a layer gets every reference."""
    names = dict(zip(profile.values, shorten_layer_names(list(profile.values)), strict=True))
    names |= {
        first: truncate(f"{first}, {second}", 18) for first, second in partners.items() if first != second
    }
    rows: list[list[str]] = []
    previous_label = ""
    for layer in layers:
        score = profile.values[layer]
        interval = f"{format_cell(score.low)} to {format_cell(score.high)}" if score.has_interval else ""
        cells = ["" if rows else profile.measure.label, names[layer], format_cell(score.value), interval]
        references = [
            (label, format_cell(estimate.value)) for label, estimate in profile.get_references(layer).items()
        ]
        for label, value in references[: 1 if layer else None] or [("", "")]:
            rows.append([*cells, "" if label == previous_label else truncate(label, 24), value])
            cells, previous_label = [""] * len(cells), label
    return rows


def _print_table(entries: Sequence[TableEntry], partners: Mapping[str, str] | None = None) -> None:
    header = ["Measure", "Layer", "Score", "95% interval", "Against", ""]
    body = [row for profile, layers in entries for row in _format_rows(profile, layers, partners or {})]
    widths = [max(map(len, column)) if any(column[1:]) else 0 for column in zip(header, *body, strict=True)]
    widths[0] = max(min(widths[0], WIDTH - sum(width + 1 for width in widths[1:] if width)), 0)
    lines = [""]
    for label, *cells in [header, ["-" * width for width in widths], *body] if body else ():
        if len(label) > widths[0]:  # A long label is printed above its row.
            lines, label = [*lines, *textwrap.wrap(label, WIDTH)], ""
        columns = zip([label, *cells], "<<><<>", widths, strict=True)
        lines.append(" ".join(f"{text:{align}{width}}" for text, align, width in columns if width).rstrip())
    if any(1 < len(layers) < len(profile.values) for profile, layers in entries):
        lines.append(f"These are {MAX_LAYERS} evenly spaced layers. The report has them all.")
    print(*lines, sep="\n")


def _select_layers(profiles: Iterable[Profile]) -> list[TableEntry]:
    """Select a probe's best layer, and evenly spaced layers of any other measure."""
    return [
        (p, p.rank_layers()[:1] if p.measure.kind == "probe" else subsample(list(p.values), MAX_LAYERS))
        for p in drop_details(profiles)
        if not p.confound
    ]


def _name_sources(profiles: Sequence[Profile]) -> Sequence[Profile]:
    """Add each profile's model to its measure's label, if there are several models."""
    if len({profile.run for profile in profiles}) <= 1:
        return profiles
    return [replace(p, measure=replace(p.measure, label=f"{p.measure.label} ({p.run})")) for p in profiles]


def print_results(run: Results) -> None:
    """Print the findings and scores of `run`. An erasure is listed at the layer where it costs most."""
    _print_findings(run_page.assess_runs(run), run_page.get_confounds(run))
    # A loss whose label is its key belongs to a model that describes no scores.
    losses = run_page.get_latest_profiles([run], "loss", by_layer=False)
    losses = [loss for loss in losses if loss.measure.label == loss.measure.key]
    scores = {profile.measure.key: profile for profile in [*run_page.get_score_profiles(run), *losses]}
    layered = run_page.get_latest_profiles([run], "similarity", "quality", "loss")
    entries = _select_layers([*scores.values(), *layered, *_name_sources(run_page.get_probe_profiles(run))])
    erasures = _name_sources(run_page.get_offline_profiles([run], "erased"))
    entries += [(p, p.rank_layers()[-1:]) for p in erasures if not p.confound]
    for profiles in run_page.get_analysis_profiles([run]).values():
        entries += _select_layers(_name_sources(profiles))
    _print_table(entries)


def print_directory(directory: Path, analysis: str | None = None) -> None:
    """Print all the results in `directory`, or only those of `voxlens analyze` with this `analysis` name."""
    (run,) = read_results([directory])
    if analysis is not None:
        run = Results(directory, run.label, {}, {}, tables={analysis: run.tables.get(analysis, [])})
    print_results(run)


def print_probe_record(probed: ProbeRecord) -> None:
    """Print the findings and scores of a `probe` record."""
    print_results(wrap_probe_record(probed))


def print_scores(directory: Path, keys: Collection[str], step: int) -> None:
    """Print the values of `keys` at `step`, each with its baselines."""
    (run,) = read_results([directory])
    measures = [measure for measure in run.measures if measure.key in keys and not measure.detail]
    # Details and undescribed keys are printed only if the model has no main score.
    measures = measures or [measure for measure in [*run.measures, *run.undescribed] if measure.key in keys]
    profiles = [build_logged_profile(run, measure, step) for measure in measures]
    _print_table([(profile, list(profile.values)) for profile in profiles])


def print_comparison(comparison: LayerComparison) -> None:
    """Print the findings of a comparison, and the scores of its matched layers."""
    profiles = build_comparison_profiles(comparison)
    _print_findings(assess_comparison(comparison), describe_confounds(profiles))
    _print_table(_select_layers(profiles), comparison.matched)
