"""The findings: sentences that fixed rules derive from profiles.

A difference is claimed only where its interval excludes zero after Bonferroni correction. Anything else,
including any value without an interval, is quoted without a claim. A confounded measure has no finding.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from voxlens.core.fitted_probes import Difference
from voxlens.core.measures import Measure
from voxlens.core.results import Estimate
from voxlens.report.figure_spec import make_file_stem
from voxlens.report.profiles import CHANCE, INTACT, LOG_MEL, Profile
from voxlens.report.results import NO_LAYER, Results
from voxlens.report.tables import format_cell

DEFAULT_BLOCK_COUNT = 10
"""Jackknife blocks assumed for a measure that states neither `blocks` nor `folds`."""
ROUNDING_TOLERANCE = 1e-6
"""A smaller difference may come from the order of summation alone."""
IDENTITY_TOLERANCE = 0.001
"""A similarity within this of its perfect score counts as unchanged."""
MIN_RELATIVE_CHANGE = 0.01
"""The smallest difference that is claimed for a layer's score, as a fraction of the reference's."""
NO_CLAIM = "There is no paired interval, so no difference is claimed."
SIGNIFICANCE_RULE = (
    "A difference is claimed only where its paired 95% interval excludes zero after Bonferroni correction "
    "for the number of layers and targets that were compared."
)


@dataclass(frozen=True)
class Finding:
    """A few sentences on one measure, and what they claim.

    Attributes:
        figure: The name of the figure that shows it.
        run: The label of the model.
        positive: Whether it claims that something was learned, retained or used. False if log-mel does
            as well.
        above_chance: Whether it claims that a score is better than chance.
        differs_from_control: Whether it claims a difference from the control, in either direction.
        differs: Whether it claims a difference between layers, models, groups or corpora.
    """

    topic: str
    text: str
    figure: str = ""
    run: str = ""
    positive: bool = False
    above_chance: bool = False
    differs_from_control: bool = False
    differs: bool = False


def get_significant_sign(estimate: Estimate, comparison_count: int, measure: Measure) -> int:
    """Return 1 if the corrected interval is above zero, -1 if it is below, and otherwise 0.

    The interval is widened from Student's t at 0.975 to t at 1 - 0.025 / `comparison_count`.
    """
    from scipy.special import stdtrit

    value, low, high = estimate.value, estimate.low, estimate.high
    if not estimate.has_interval or not low - ROUNDING_TOLERANCE <= value <= high + ROUNDING_TOLERANCE:
        return 0
    degrees = max(
        int(measure.facts.get("blocks") or measure.facts.get("folds") or DEFAULT_BLOCK_COUNT) - 1, 1
    )
    factor = stdtrit(degrees, 1 - 0.025 / max(comparison_count, 1)) / stdtrit(degrees, 0.975)
    low, high = value + factor * (low - value), value + factor * (high - value)
    return int(low > ROUNDING_TOLERANCE) - int(high < -ROUNDING_TOLERANCE)


def get_difference_sign(difference: Difference, test_count: int) -> int:
    """Return `get_significant_sign` for `test_count` such differences, each selected from its candidates."""
    estimate = Estimate(difference.value, difference.low, difference.high)
    measure = Measure("", "", facts={"blocks": difference.blocks})
    return get_significant_sign(estimate, test_count * difference.candidates, measure)


def _select_testable(profiles: Iterable[Profile]) -> tuple[list[Profile], int]:
    """Return the profiles without a confound, and their total number of scores."""
    testable = [profile for profile in profiles if not profile.confound]
    return testable, sum(len(profile.values) for profile in testable)


def _is_paired(profile: Profile) -> bool:
    return any(gap.has_interval for gap in profile.gap.values())


def _find_significant(profile: Profile, side: int, comparison_count: int) -> list[str]:
    """Return the layers that are significantly better (`side=1`) or worse (`side=-1`) than the control.

    Seeds share their speech, so the interval over seeds is not sufficient: each seed must agree.
    """
    by_seed = [_find_significant(seed, side, comparison_count) for seed in profile.seeds]
    return [
        layer
        for layer in profile.values
        if layer in profile.gap
        and all(layer in layers for layers in by_seed)
        and profile.sign
        * get_significant_sign(profile.gap[layer], 1 if by_seed else comparison_count, profile.measure)
        == side
    ]


def _is_better(profile: Profile, layer: str, label: str, comparison_count: int, subject: str = "") -> bool:
    """Return whether the score, or the reference `subject`, is significantly better than reference `label`.

    There is no paired interval, so the two half-widths are added in quadrature. Each seed must agree.
    """
    if profile.seeds:
        return all(_is_better(seed, layer, label, comparison_count, subject) for seed in profile.seeds)
    references = profile.get_references(layer)
    score, other = references.get(subject) if subject else profile.values.get(layer), references.get(label)
    if score is None or other is None:
        return False
    other = other if other.has_interval else Estimate(other.value, other.value, other.value)
    difference = score.value - other.value
    low = difference - math.hypot(score.value - score.low, other.high - other.value)
    high = difference + math.hypot(score.high - score.value, other.value - other.low)
    return (
        profile.sign
        * get_significant_sign(Estimate(difference, low, high), comparison_count, profile.measure)
        > 0
    )


def _is_at_chance(profile: Profile, layer: str, comparison_count: int = 0, subject: str = "") -> bool:
    """Return whether chance is known, and the score or the reference `subject` fails to beat it.

    The point values are compared if `comparison_count` is 0 or the score has no interval.
    """
    references = profile.get_references(layer)
    score = references.get(subject) if subject else profile.values.get(layer)
    if score is None or CHANCE not in references or subject == CHANCE:
        return False
    if comparison_count and score.has_interval:
        return not _is_better(profile, layer, CHANCE, comparison_count, subject)
    return profile.sign * (score.value - references[CHANCE].value) <= 0


def _is_substantial(difference: float, value: float) -> bool:
    """Return whether `difference` exceeds `MIN_RELATIVE_CHANGE` of the reference, `value - difference`."""
    return abs(difference) > MIN_RELATIVE_CHANGE * abs(value - difference)


def format_layers(selected: Sequence[str], layers: Iterable[str]) -> str:
    """Return the `selected` layers with consecutive ones as ranges, such as "D1 and R2 to R5"."""
    layers = list(layers)
    if len(selected) == len(layers) > 1:
        return "every layer"
    ranges = [list(names) for is_selected, names in groupby(layers, selected.__contains__) if is_selected]
    parts = [part for names in ranges for part in ([f"{names[0]} to {names[-1]}"] if names[2:] else names)]
    if len(parts) > 6:
        return f"{len(selected)} of the {len(layers)} layers between {ranges[0][0]} and {ranges[-1][-1]}"
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def _decapitalize(label: str) -> str:
    """Lower the first letter, except in acronyms and proper names."""
    if label[1:2].isupper() or label[1:2].isdigit() or label.startswith(("Spearman", "Pearson", "Itakura")):
        return label
    return label[:1].lower() + label[1:]


def _format_score(profile: Profile, layer: str) -> str:
    """Return a score with its references, such as "0.710 (initial weights 0.350; chance 0.080)"."""
    unit = f" {profile.measure.unit}" if profile.measure.unit and profile.measure.kind != "probe" else ""
    parts = [
        f"{_decapitalize(label)} {format_cell(other.value)}"
        for label, other in profile.get_references(layer).items()
    ]
    return format_cell(profile.values[layer].value) + unit + (f" ({'; '.join(parts)})" if parts else "")


def _format_range(profile: Profile, subject: str = "") -> str:
    layers = sorted(profile.values, key=lambda layer: profile.values[layer].value)
    low, high = (f"{_format_score(profile, layer)} at {layer}" for layer in (layers[0], layers[-1]))
    return f"{subject or profile.measure.label} " + (
        f"ranges from {low} to {high}." if layers[1:] else f"is {low}."
    )


def _make_finding(
    profile: Profile, topic: str, sentences: Sequence[str], figure_suffix: str = "by_layer", **claims: bool
) -> Finding:
    figure = f"{make_file_stem(profile.measure.key)}_{figure_suffix}"
    return Finding(topic, " ".join(filter(None, sentences)), figure, profile.run, **claims)


def _compare_with_log_mel(profile: Profile, layers: Sequence[str]) -> str:
    """Return a sentence if log-mel was measured and none of `layers` beats it, and otherwise ""."""
    layers = [
        layer
        for layer in profile.rank_layers()
        if layer in layers and LOG_MEL in profile.get_references(layer)
    ]
    if not layers or any(_is_better(profile, layer, LOG_MEL, len(profile.values)) for layer in layers):
        return ""
    score, log_mel = profile.values[layers[0]].value, profile.get_references(layers[0])[LOG_MEL].value
    verdict = "does as well" if profile.sign * (score - log_mel) <= 0 else "may do as well"
    scores = f"{format_cell(log_mel)} against {format_cell(score)}" + (
        f" at {layers[0]}" if layers[0] else ""
    )
    return f"Log-mel {verdict} ({scores}), so this is not shown to need the network."


def assess_divergence(run: Results) -> Iterator[Finding]:
    """Name the scores and losses whose last value is not finite. The tables have no row for them."""
    labels = [
        measure.label
        for measure in run.measures
        if not (measure.by_layer or measure.detail)
        and not math.isfinite(next(reversed(run.metrics[measure.key].values())))
    ]
    if labels:
        yield Finding(
            "Not a number", f"The last value is NaN or infinite for {'; '.join(labels)}.", run=run.label
        )


def assess_score(profile: Profile, comparison_count: int, first: Profile | None = None) -> Finding:
    """Compare a score that belongs to no layer with its control. `first` is its first logged value."""
    measure, control = profile.measure, _decapitalize(profile.control)
    step = "" if profile.step is None else f" at step {profile.step:,}"
    sentences = [f"{measure.label}: {_format_score(profile, NO_LAYER)}{step}."]
    if first and first.values and first.step != profile.step:
        sentences.append(f"It was {format_cell(first.values[NO_LAYER].value)} at step {first.step:,}.")
    better, worse = (bool(_find_significant(profile, side, comparison_count)) for side in (1, -1))
    if _is_paired(profile):
        up, down = ("better than", "worse than") if measure.better else ("higher than", "lower than")
        verdict = up if better else down if worse else "not shown to differ from"
        sentences.append(f"That is {verdict} {control}: the gap is {format_cell(profile.gap[NO_LAYER])}.")
    else:
        sentences += [f"{measure.better.capitalize()} is better." if measure.better else "", NO_CLAIM]
    improved = bool(measure.better) and better and not _is_at_chance(profile, NO_LAYER)
    log_mel = _compare_with_log_mel(profile, [NO_LAYER]) if improved else ""
    return _make_finding(
        profile,
        "Quality" if first else measure.label,
        [*sentences, log_mel],
        "by_step" if first else "by_model",
        positive=improved and not log_mel,
        above_chance=improved and profile.control == CHANCE,
        differs_from_control=better or worse,
    )


def _split_similar_layers(profile: Profile, comparison_count: int) -> tuple[list[str], list[str]]:
    """Return the layers with a perfect score, and the others that are more similar than the control."""
    perfect = (profile.measure.limits or (0, 1))[profile.sign > 0]
    identical = [
        name for name, score in profile.values.items() if abs(score.value - perfect) <= IDENTITY_TOLERANCE
    ]
    significant = _find_significant(profile, 1, comparison_count)
    return identical, [
        name for name in significant if name not in identical and not _is_at_chance(profile, name)
    ]


def assess_initial_similarity(profiles: Sequence[Profile]) -> Iterator[Finding]:
    """Report which layers changed in training and remain similar to their initial weights."""
    profiles, comparison_count = _select_testable(profiles)
    for profile in profiles:
        layers, label = profile.values, _decapitalize(profile.measure.label)
        identical, similar = _split_similar_layers(profile, comparison_count)
        # A measure may be invariant to a change, as SVCCA is to any in a linear layer of full rank.
        sentences = (
            [f"By {label}, training has not changed {format_layers(identical, layers)}."] if identical else []
        )
        if len(identical) == len(layers):
            sentences = [f"By {label}, no layer has changed from its initial weights."]
        elif similar:
            largest = max(similar, key=lambda layer: profile.sign * profile.gap[layer].value)
            sentences += [
                f"Similarity to initial weights exceeds the control's in {format_layers(similar, layers)}.",
                f"The gap is largest at {largest}, with {label} {_format_score(profile, largest)}.",
            ]
        else:
            negative = (
                "No changed layer is shown to be more similar to its initial weights than to the control."
            )
            sentences += [_format_range(profile), negative if _is_paired(profile) else NO_CLAIM]
        claims = dict.fromkeys(["positive", "differs_from_control"], bool(similar))
        yield _make_finding(profile, "Similarity to initialization", sentences, "by_layer", **claims)


def assess_model_similarity(profiles: Sequence[Profile], candidate_count: int = 1) -> Iterator[Finding]:
    """Report which layers of two models are similar. Each partner was the best of `candidate_count`."""
    profiles, comparison_count = _select_testable(profiles)
    for profile in profiles:
        layers, sentences = profile.values, [_format_range(profile)]
        identical, similar = _split_similar_layers(profile, candidate_count * comparison_count)
        if identical:
            sentences.append(f"It does not distinguish the two models in {format_layers(identical, layers)}.")
        if similar:
            sentences.append(f"They are more similar than the control in {format_layers(similar, layers)}.")
        elif len(identical) < len(layers):
            negative = "No layer that differs is shown to be more similar than the control."
            sentences.append(negative if _is_paired(profile) else NO_CLAIM)
        claims = dict.fromkeys(["positive", "differs_from_control"], bool(similar))
        yield _make_finding(profile, "Similarity", sentences, "by_layer", **claims)


def _find_worse_layers(profile: Profile, target_count: int) -> list[str]:
    """Return the layers that the best one beats: by paired tests, or else with disjoint intervals."""
    scores, best = profile.values, profile.rank_layers()[0]
    tests = [row for row in profile.differences if (row.question, row.first) == ("layer", best)]
    if tests:
        return [row.second for row in tests if profile.sign * get_difference_sign(row, target_count) > 0]
    return [
        layer
        for layer, score in scores.items()
        if score.value != scores[best].value
        and not (score.low <= scores[best].high and scores[best].low <= score.high)
    ]


def _describe_best_layer(profile: Profile, worse: Sequence[str], comparison_count: int) -> list[str]:
    """Quote a probe's best score, and name with it the layers that are not shown to be `worse`."""
    scores, best = profile.values, profile.rank_layers()[0]
    quote = f"{_decapitalize(profile.measure.unit) or 'score'} {_format_score(profile, best)}"
    if all(_is_at_chance(profile, layer, comparison_count) for layer in scores):
        return [f"No layer is shown to beat chance. At best, {quote}."]
    ties = [layer for layer in scores if layer != best and layer not in worse]
    sentences = [f"Best at {best}, with {quote}."]
    if ties:
        sentences.append(f"It is not distinguished from {format_layers(ties, scores)}.")
    if not scores[best].has_interval:
        sentences.append("That score has no interval.")
    elif worse and not ties:
        sentences.append("It beats every other layer.")
    return sentences


def _is_directed(measure: Measure) -> bool:
    """Return whether one direction is better. A probe's score is better if higher, by default."""
    return measure.kind == "probe" or measure.better is not None


def _find_differences(profile: Profile, side: int, comparison_count: int) -> list[str]:
    """Return the layers that are significantly and substantially better (1) or worse (-1) than the control.

    The better of the two must beat chance: any difference at or below chance is noise.
    """
    subject = "" if side > 0 else profile.control
    return [
        layer
        for layer in _find_significant(profile, side, comparison_count)
        if _is_substantial(profile.gap[layer].value, profile.values[layer].value)
        and not (_is_directed(profile.measure) and _is_at_chance(profile, layer, comparison_count, subject))
    ]


def _explain_no_difference(profile: Profile, comparison_count: int) -> str:
    control = _decapitalize(profile.control)
    if not _is_paired(profile):
        return "" if profile.control == CHANCE else NO_CLAIM
    if _find_differences(profile, 1, 1):
        return (
            f"No gain over {control} is significant after Bonferroni correction ({comparison_count} tests)."
        )
    return f"No difference from {control} of {MIN_RELATIVE_CHANGE:.0%} or more is shown."


def assess_layers(profiles: Sequence[Profile]) -> Iterator[Finding]:
    """Compare any measure by layer, such as a probe's score, with chance, its control and log-mel."""
    profiles, count = _select_testable(profiles)
    for profile in profiles:
        layers, is_directed = profile.values, _is_directed(profile.measure)
        above_chance = [
            layer for layer in layers if is_directed and _is_better(profile, layer, CHANCE, count)
        ]
        better, worse = (_find_differences(profile, side, count) for side in (1, -1))
        is_probe = profile.measure.kind == "probe"
        below_best = _find_worse_layers(profile, len(profiles)) if is_probe else []
        sentences = (
            _describe_best_layer(profile, below_best, count)
            if is_probe
            else [_format_range(profile, "The value")]
        )
        if above_chance and not (is_probe and len(above_chance) == len(layers)):
            sentences.append(f"It beats chance in {format_layers(above_chance, layers)}.")
        words = ("better", "worse") if is_directed else ("higher", "lower")
        sentences += [
            f"It is {word} than with {_decapitalize(profile.control)} in {format_layers(selected, layers)}."
            for word, selected in zip(words, (better, worse), strict=True)
            if selected
        ]
        if not better and not worse:
            sentences.append(_explain_no_difference(profile, count))
        log_mel = _compare_with_log_mel(profile, better or above_chance) if is_directed else ""
        yield _make_finding(
            profile,
            profile.measure.label,
            [*sentences, log_mel],
            positive=is_directed and bool(better) and not log_mel,
            above_chance=bool(above_chance),
            differs_from_control=bool(better or worse),
            differs=bool(below_best and above_chance),
        )


def _is_erasure_costly(profile: Profile, layer: str) -> bool:
    """Return whether the target is readable at `layer`, and erasing it costs a part of the intact score."""
    score, intact = profile.values[layer].value, profile.get_references(layer).get(INTACT)
    if intact is None or any(
        seed.probe and _is_at_chance(seed.probe, layer, 1) for seed in profile.seeds or [profile]
    ):
        return False
    return profile.sign * (score - intact.value) < 0 and _is_substantial(score - intact.value, score)


def assess_erasures(profiles: Sequence[Profile]) -> Iterator[Finding]:
    """Report where the model uses a target: erasing it costs more than erasing shuffled labels."""
    profiles, comparison_count = _select_testable(profiles)
    for profile in profiles:
        # A gap can also come from a control that happens to improve the model's score.
        worse = _find_significant(profile, -1, comparison_count)
        used = [layer for layer in worse if _is_erasure_costly(profile, layer)]
        worst = min(used or profile.values, key=lambda layer: profile.sign * profile.values[layer].value)
        if used:
            verdict = f"The model uses it in {format_layers(used, profile.values)}."
        elif _is_paired(profile):
            verdict = (
                "No layer is shown to use it. A probe must read it above chance, and erasing it must cost "
                f"{MIN_RELATIVE_CHANGE:.0%} of the score and more than erasing shuffled labels."
            )
        else:
            verdict = NO_CLAIM
        unit = _decapitalize(profile.measure.unit)
        sentences = [verdict, f"With it erased at {worst}, the {unit} is {_format_score(profile, worst)}."]
        if incomplete := [layer for layer in profile.incomplete if layer in profile.values]:
            layers = format_layers(incomplete, profile.values)
            sentences.append(
                f"The erasure is incomplete in {layers}: a refitted probe still reads much of it."
            )
        claims = dict.fromkeys(["positive", "differs_from_control"], bool(used))
        yield _make_finding(profile, profile.measure.label, sentences, "by_layer", **claims)


def assess_profiles(profiles: Sequence[Profile]) -> Iterator[Finding]:
    """Apply to each profile of a `ResultTable` the rule for its kind."""
    scores, count = _select_testable(profile for profile in profiles if NO_LAYER in profile.values)
    layered = [profile for profile in profiles if NO_LAYER not in profile.values]
    yield from (assess_score(profile, count) for profile in scores)
    yield from assess_initial_similarity(
        [profile for profile in layered if profile.measure.kind == "similarity"]
    )
    yield from assess_layers([profile for profile in layered if profile.measure.kind != "similarity"])


def assess_quality(profiles: Sequence[Profile], first_profiles: Sequence[Profile]) -> Iterator[Finding]:
    """Assess a run's first score, and any other that has a paired interval."""
    for index, (profile, first) in enumerate(zip(profiles, first_profiles, strict=True)):
        if not profile.confound and (index == 0 or _is_paired(profile)):
            yield assess_score(profile, len(profiles), first)


def describe_confounds(profiles: Iterable[Profile]) -> list[str]:
    """Return the distinct sentences that say why a measure has no finding."""
    return list(dict.fromkeys(profile.confound for profile in profiles if profile.confound))
