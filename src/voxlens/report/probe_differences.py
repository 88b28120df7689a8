"""The findings, table and figures that compare a probe's targets, models, groups, corpora and checkpoints."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from voxlens.core.fitted_probes import Difference
from voxlens.core.results import Estimate
from voxlens.report import charts
from voxlens.report.figure_spec import FigureSpec, make_file_stem
from voxlens.report.findings import Finding, format_layers, get_difference_sign
from voxlens.report.plots import Line, plot_lines
from voxlens.report.probe_files import ProbeRecord, ProbeScore
from voxlens.report.probe_profiles import get_control_condition
from voxlens.report.profiles import Profile, get_axis_label, move_measure
from voxlens.report.results import Results
from voxlens.report.tables import Table, format_cell

TOPICS = {"model": "between models", "group": "between groups", "corpus": "on the test data"}
"""By `Difference.question`. The finding on a probe itself covers the question `layer`."""
TEST_DATA, HELD_OUT_DATA = "the test data", "the held-out data"
"""The two sides of the question `corpus`."""


def _get_estimate(score: ProbeScore | Difference) -> Estimate:
    return Estimate(score.value, score.low, score.high)


def _describe_pair(profile: Profile, rows: Sequence[Difference], test_count: int) -> tuple[str, bool]:
    """Return the sentences on one pair of models, groups or corpora, and whether they claim a difference."""
    best, is_model = profile.rank_layers()[0], rows[0].question == "model"
    quoted = rows[0] if is_model else next((row for row in rows if row.layer == best), rows[0])
    first, second = quoted.first, quoted.second
    if is_model:
        subject = f"At their best layers, {first} ({quoted.layer}) minus {second} ({quoted.second_layer})"
    else:
        subject = f"At {quoted.layer}, {first} minus {second}"
    sentences = [f"{subject} is {format_cell(_get_estimate(quoted))}."]
    if not any(_get_estimate(row).has_interval for row in rows):
        unit = "speakers" if quoted.question == "group" else "independent groups of utterances"
        return f"{sentences[0]} There are too few {unit} for a test, so no difference is claimed.", False
    signs = {row: profile.sign * get_difference_sign(row, test_count) for row in rows}
    by_layer = [row for row in rows if row.layer == row.second_layer] if rows[1:] or not is_model else []
    for side, name in ((1, first), (-1, second)):
        if is_model and signs[quoted] == side:
            sentences.append(f"There {name} is better.")
        if layers := [row.layer for row in by_layer if signs[row] == side]:
            sentences.append(f"The score is better for {name} in {format_layers(layers, profile.values)}.")
    differs = any(signs.values())
    return " ".join(sentences if differs else [*sentences, "No difference is shown."]), differs


def assess_differences(profiles: Sequence[Profile]) -> Iterator[Finding]:
    """Yield a finding for each probe and question. The correction covers all pairs that a question has."""
    questions: dict[tuple[int, str], dict[tuple[str, str], list[Difference]]] = defaultdict(dict)
    for index, profile in enumerate(profiles):
        for row in profile.differences if not profile.confound else ():
            if row.question in TOPICS:
                questions[index, row.question].setdefault((row.first, row.second), []).append(row)
    test_counts = Counter(question for (_, question), pairs in questions.items() for _ in pairs)
    for (index, question), pairs in questions.items():
        profile = profiles[index]
        texts, claims = zip(
            *(_describe_pair(profile, rows, test_counts[question]) for rows in pairs.values()), strict=True
        )
        figure = f"{make_file_stem(profile.measure.key)}_by_{'layer' if question == 'model' else question}"
        topic = f"{profile.measure.label} {TOPICS[question]}"
        yield Finding(topic, " ".join(texts), figure, profile.run, differs=any(claims))


def build_difference_table(profiles: Sequence[Profile]) -> Table:
    """Build the table of every tested difference."""
    columns = ["Run", "Measure", "Between", "First", "Second", "Layer", "First minus second"]
    rows = [
        (p.run, p.measure.label, row.question, row.first, row.second, layers, _get_estimate(row))
        for p in profiles
        for row in p.differences
        for layers in [", ".join(dict.fromkeys([row.layer, row.second_layer]))]
    ]
    return Table("probe_differences", "Differences, before correction", columns, rows, detail=True)


def plot_targets(probed: ProbeRecord) -> Iterator[FigureSpec]:
    """Yield one figure of all accuracies and correlations by layer, if there are several of each."""
    settings, lines = probed.settings, list[Line]()
    for target, measure in settings.targets.items():
        scores = probed.scores.get(("trained", "layer", target), {})
        if settings.measures[target] in ("accuracy", "spearman") and not measure.facts.get("confound"):
            points = {
                layer: Estimate((score.value - score.chance) / (1 - score.chance))
                for layer, score in scores.items()
                if score.chance < 1 and layer in settings.receptive_fields
            }
            lines.append(Line(measure.label, points, list(settings.receptive_fields), color=len(lines)))
    if sum(len(line.points) > 1 for line in lines) > 1:
        caption = (
            "Each accuracy and correlation as (score - chance) / (1 - chance). Targets differ in difficulty, "
            "so compare where the lines peak and not their heights."
        )
        label = "Score, from chance (0) to perfect (1)"
        yield plot_lines("probe_targets", "All targets by layer", caption, lines, label, zero=True)


def plot_conditions(probed: ProbeRecord) -> Iterator[FigureSpec]:
    """Yield each target's scores by layer for each group, and on the test data."""
    settings = probed.settings
    for target, measure in settings.targets.items():
        groups = {group: scores for (name, group), scores in probed.groups.items() if name == target}
        corpora = {
            "Held-out data": probed.scores.get(("trained", "layer", target), {}),
            "Test data": probed.scores.get(("trained", "transfer", target), {}),
        }
        figures: list[tuple[str, str, Mapping[str, Mapping[str, ProbeScore]], str]] = [
            ("group", f"by {settings.group_by}", groups, "Each group's part of the held-out predictions."),
            ("corpus", TOPICS["corpus"], corpora, "The same probes, scored on both corpora."),
        ]
        for question, title, by_label, caption in figures:
            if by_label and all(by_label.values()):
                layers = list(settings.receptive_fields)
                lines = [
                    Line(label, {name: _get_estimate(s) for name, s in scores.items()}, layers, color=color)
                    for color, (label, scores) in enumerate(by_label.items())
                ]
                name = f"{make_file_stem(f'probed/{target}')}_by_{question}"
                yield plot_lines(
                    name, f"{measure.label} {title}", caption, lines, get_axis_label(measure), linear=True
                )


def plot_history(probed: ProbeRecord) -> Iterator[FigureSpec]:
    """Yield each target's curves over the checkpoints, as a run's live probes are drawn."""
    for target, measure in probed.settings.targets.items():
        steps = {step: scores for (name, step), scores in probed.history.items() if name == target}
        if not steps:
            continue
        steps[probed.settings.step or 0] = probed.scores["trained", "layer", target]
        if get_control_condition(probed) == "initial":
            steps.setdefault(0, probed.scores.get(("initial", "layer", target), {}))
        measure = replace(move_measure(measure, f"probed/{target}"), kind="probe")
        curves = {
            f"{measure.key}/{layer}": {
                step: rows[layer].value for step, rows in steps.items() if layer in rows
            }
            for layer in probed.scores["trained", "layer", target]
        }
        run = Results(Path(), probed.settings.source, curves, {measure.key: measure})
        yield charts.plot_layers_by_step(run, measure)
