"""The page and the findings of `voxlens compare`."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from voxlens.core.comparison import LayerComparison
from voxlens.core.measures import Measure
from voxlens.report import charts, findings, plots
from voxlens.report.figure_spec import FigureSpec, make_file_stem
from voxlens.report.page import Page, Section
from voxlens.report.profiles import Profile, build_profile, drop_details
from voxlens.report.run_metadata import get_versions
from voxlens.report.run_page import format_methods
from voxlens.report.tables import Table, build_layer_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_STAGES = 6


def build_comparison_profiles(comparison: LayerComparison, label: str = "") -> list[Profile]:
    """Build each measure's profile over the matched pairs, by the first model's layer."""
    values = comparison.group_by_layer()
    subject = "Same layer" if _is_matched_by_name(comparison) else "Most similar layer"
    profiles = (
        build_profile(replace(measure, by_layer=True), label, values) for measure in comparison.measures
    )
    return [replace(profile, subject=subject) for profile in profiles if profile.values]


def _is_matched_by_name(comparison: LayerComparison) -> bool:
    return all(first == second for first, second in comparison.matched.items())


def _plot_matrix(comparison: LayerComparison, measure: Measure) -> FigureSpec:
    """Plot every layer of the first model against every layer of the second."""
    cells = {pair: values[measure.key] for pair, values in comparison.values.items() if measure.key in values}
    first, second = list(comparison.first.units), list(comparison.second.units)

    def draw(figure: "Figure") -> None:
        axes = figure.subplots()
        grid = [[cells.get((column, row), math.nan) for column in first] for row in second]
        limits = charts.get_axis_limits(measure) or (min(cells.values()), max(cells.values()))
        figure.colorbar(plots.draw_heatmap(axes, grid, limits), ax=axes, label=measure.label, pad=0.02)
        plots.set_layer_axis(axes, first, plots.truncate(comparison.first.label, 40), max_ticks=16)
        axes.set_yticks(*plots.get_layer_ticks(second, max_ticks=16))
        axes.set_ylabel(plots.truncate(comparison.second.label, 40))

    caption = "Each layer of one model against each layer of the other."
    if len(cells) < len(first) * len(second):
        caption += " Blank pairs could not be scored."
    rows = [[*pair, value, comparison.samples.get(pair)] for pair, value in cells.items()]
    columns, title = ["first", "second", measure.key, "samples"], f"{measure.label}, layer against layer"
    name = f"{make_file_stem(measure.key)}_matrix"
    return FigureSpec(name, title, caption, draw, columns, rows, (4.2, 3.5), measure.detail)


def assess_comparison(comparison: LayerComparison) -> list[findings.Finding]:
    """Return the findings, with the most similar pair if the layers were matched by similarity."""
    profiles = [
        profile for profile in drop_details(build_comparison_profiles(comparison)) if not profile.confound
    ]
    if _is_matched_by_name(comparison):
        return list(
            findings.assess_initial_similarity(profiles)
            if comparison.history
            else findings.assess_model_similarity(profiles)
        )
    results = list(findings.assess_model_similarity(profiles, candidate_count=len(comparison.second.units)))
    for profile in profiles[:1]:
        layer, measure = profile.rank_layers()[0], profile.measure
        text = (
            f"{measure.label} is {'highest' if profile.sign > 0 else 'lowest'} between {layer} of "
            f"{comparison.first.label} and {comparison.matched[layer]} of {comparison.second.label}. "
            "Each layer's partner was selected on the speech that it is scored on."
        )
        results.append(findings.Finding("Most similar pair", text, f"{make_file_stem(measure.key)}_matrix"))
    return results


def build_comparison_page(comparison: LayerComparison) -> Page:
    """Build the page of a comparison."""
    first, second, profiles = comparison.first, comparison.second, build_comparison_profiles(comparison)
    unmatched = [
        values for pair, values in comparison.values.items() if pair not in comparison.matched.items()
    ]
    measures = [
        measure for measure in comparison.measures if any(measure.key in values for values in unmatched)
    ]
    figures = [_plot_matrix(comparison, measure) for measure in measures]
    figures += charts.plot_profiles(profiles, {}, gaps=True)
    steps = plots.subsample(sorted(comparison.history), MAX_STAGES)
    for profile in drop_details(profiles) if len(steps) > 1 else ():
        stages = [build_profile(profile.measure, "", comparison.history[step], step) for step in steps]
        figures.append(
            charts.plot_by_stage([*stages[:-1], replace(stages[-1], references=profile.references)])
        )
    rows = [
        [layer, first.units[layer], partner, second.units[partner], comparison.samples.get((layer, partner))]
        for layer, partner in comparison.matched.items()
    ]
    columns = ["Layer", "Units", "Partner", "Partner's units", "Samples"]
    tables = [replace(build_layer_table([profile]), detail=profile.measure.detail) for profile in profiles]
    tables.append(Table("pairs", "Matched layers", columns, rows, _is_matched_by_name(comparison)))
    lists = {"Speech": [comparison.speech] if comparison.speech else [], "Notices": comparison.notices}
    return Page(
        f"{first.label} against {second.label}",
        assess_comparison(comparison),
        [Section("Data", lists=lists), Section("Layer against layer", figures, tables)],
        "Two models on the same speech",
        format_methods([comparison.speech], profiles, [get_versions()]),
    )
