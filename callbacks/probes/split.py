"""The rule that decides which rows a probe's folds keep apart: folds never share a cause of the label.

A cause is a factor, such as the speaker, that the label depends on. A probe that is fitted and scored on the
same speaker could read such a label from the voice, without the layer holding anything about the label.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from voxlens.callbacks.probes.scores import compute_centered_ranks
from voxlens.callbacks.statistics.origins import DEFAULT_FACTORS, MIN_SPLIT_GROUPS, Factor, Origins, can_split

FOLDS = 4
MIN_FOLDS = 3
"""The minimum number of non-empty folds."""
MIN_INDEPENDENT_GROUPS = 8
"""With fewer groups, a label that is random by group is too often predicted perfectly by accident."""
MIN_DOMINANT_FRACTION = 0.5
"""A cause that explains this fraction of a label's variance leaves about one observation for each group."""
MIN_TRACK_FRACTION = 0.05
"""Of the variance of a label that changes within utterances, for a factor to count as its cause."""
PERMUTATION_COUNT = 299
SIGNIFICANCE_LEVEL = 0.01
MAX_ONE_HOT_CLASSES = 32
"""Further classes share columns in the permutation test, which bounds its cost."""
SPEAKER_LABELS = ("speaker", "source_speaker", "target_speaker")
"""The labels that are meant to name a speaker. No column of a spreadsheet keeps one of these names."""

_FACTOR_NOUNS: dict[Factor, str] = {
    "speakers": "speaker",
    "sessions": "session",
    "speaker_sessions": "session",
    "sentences": "sentence",
    "recordings": "recording",
}


@dataclass(frozen=True)
class Grouping:
    """The groups of rows that must not be on both sides of a fit, for one label."""

    groups: Tensor
    """(rows,) codes from 0. A row is -1 if it can't be used, since its speaker is unknown."""
    unit: str
    """What the groups are, in the plural: `speakers`, or `sentences and recordings`."""
    causes: tuple[Factor, ...] = ()
    """The factors that the label depends on."""
    is_speaker_identity: bool = False
    """Whether each speaker has a class of their own."""
    confound: str = ""
    """A sentence that says why a score on these groups supports no finding, or empty if it does."""
    is_leaking: bool = False
    """Whether the groups share a cause that explains most of the label."""


def group_rows(
    name: str,
    y: Tensor,
    origins: Origins,
    is_categorical: bool,
    *,
    prefer_speakers: bool = False,
    is_measured: bool = False,
) -> Grouping:
    """Group the rows by every cause of a label, and by sentence and recording where there are enough.

    Args:
        name: The target's name, for messages. It doesn't affect the groups, unless it is `session`.
        y: (rows, dimensions) values of the label, none of them missing. Rows are frames or utterances.
        origins: Of the same rows.
        is_categorical: Whether the values are class codes.
        prefer_speakers: Keep speakers apart wherever there are `MIN_INDEPENDENT_GROUPS` or more.
        is_measured: Whether the values are measured from the signal or aligned to it, as F0 and phones are.
            If they also change within utterances, they have no cause to test for.
    """
    optional = list(DEFAULT_FACTORS)
    if prefer_speakers and origins.speaker_count >= MIN_INDEPENDENT_GROUPS:
        optional = [("speakers", "recordings"), ("speakers",), *optional]
    is_track = not is_constant_within(origins.utterances, y)
    if is_track and is_measured:
        return _build_grouping(origins, _choose_factors(origins, (), optional, None))

    has_speaker = origins.speakers >= 0
    speakers_known = bool(has_speaker.double().mean() >= 0.5)
    usable = has_speaker | (not speakers_known)
    y, used = y[usable], origins[usable]
    classes = y[:, 0] if is_categorical else None
    is_identity = (
        is_categorical
        and speakers_known
        and is_constant_within(used.speakers, y)
        and len(y.unique()) == used.speaker_count
    )
    causes = {} if is_identity else find_causes(y, used, is_categorical, ignore_sessions=name == "session")
    required = tuple(causes)
    while required and not _can_learn(used.group_by(required), classes, MIN_SPLIT_GROUPS, min_classes=2):
        required = required[:-1]
    if is_identity or "speakers" in required:
        optional = list(DEFAULT_FACTORS) if is_identity else [("recordings",)]
    factors = _choose_factors(used, required, optional, classes)
    grouping = _build_grouping(used, factors)

    shared = [cause for cause in causes if not is_constant_within(used.get_codes(cause), grouping.groups)]
    dominant = [cause for cause, fraction in causes.items() if fraction >= MIN_DOMINANT_FRACTION]
    group_count = len(grouping.groups[_is_in_recurring_class(grouping.groups, classes)].unique())
    if name in SPEAKER_LABELS:
        confound = ""
    elif is_identity:
        confound = f"Target {name!r} is confounded with speaker identity: each speaker has their own class."
    elif shared:
        confound = _describe_shared_cause(name, used, shared[0], required)
    elif dominant and group_count < MIN_INDEPENDENT_GROUPS:
        confound = (
            f"Target {name!r} is confounded with the {_FACTOR_NOUNS[dominant[0]]}: there are {group_count} "
            f"independent {grouping.unit}, and {MIN_INDEPENDENT_GROUPS} are required."
        )
    elif not speakers_known:
        confound = (
            f"Target {name!r} may be confounded with speaker identity: the speakers are unknown, so they "
            "can't be held out. Name them in a `speaker` column or label."
        )
    else:
        confound = ""
    # Among few speakers, an attribute such as sex may have a class for each by accident.
    is_leaking = is_identity and used.speaker_count < MIN_INDEPENDENT_GROUPS
    # A directory may hold a class rather than a session, so it withholds the finding but not the score.
    is_leaking |= any(cause in dominant for cause in shared if cause != "speaker_sessions")
    groups = torch.full_like(origins.utterances, -1).masked_scatter(usable, grouping.groups)
    return Grouping(
        groups, grouping.unit, tuple(causes), is_identity, confound, bool(confound and is_leaking)
    )


def find_causes(
    y: Tensor, origins: Origins, is_categorical: bool, ignore_sessions: bool = False
) -> dict[Factor, float]:
    """Return each factor that the label depends on, with the fraction of its variance that it explains.

    A label depends on a factor if it is constant within the factor's groups, or by a permutation test on the
    utterances' means. The test is repeated within sentences or speakers, so that one can't mask the other.
    """
    if is_categorical:
        values = torch.nn.functional.one_hot(y[:, 0].unique(return_inverse=True)[1] % MAX_ONE_HOT_CLASSES)
    else:
        values = compute_centered_ranks(y)
    values = values.double() - values.double().mean(0)
    _, utterances, sizes = origins.utterances.unique(return_inverse=True, return_counts=True)
    means = values.new_zeros(len(sizes), values.shape[1]).index_add_(0, utterances, values) / sizes[:, None]
    representatives = origins[
        sizes.scatter_reduce(0, utterances, torch.arange(len(y)), "amin", include_self=False)
    ]
    min_fraction = 0.0 if is_constant_within(utterances, y) else MIN_TRACK_FRACTION
    causes: dict[Factor, float] = {}
    for factor in _FACTOR_NOUNS:
        codes, groups = origins.get_codes(factor), representatives.get_codes(factor)
        group_count = len(groups.unique())
        if not origins.is_known(factor) or group_count < 2 or (factor == "sessions" and ignore_sessions):
            continue
        if factor == "speaker_sessions" and group_count == origins.speaker_count:
            continue
        indices = codes.unique(return_inverse=True)[1]
        fraction = float(_compute_between_squares(values, indices) / values.square().sum())
        # A few repeated sentences can agree by chance, so constancy counts only where most groups repeat.
        is_repeated = factor == "speakers" or 2 * group_count <= len(groups)
        other = representatives.get_codes("speakers" if factor == "sentences" else "sentences")
        if (is_repeated and is_constant_within(codes, y)) or (
            fraction > min_fraction
            and group_count < len(groups)
            and any(is_dependent(means, groups, strata) for strata in (torch.zeros_like(groups), other))
        ):
            causes[factor] = fraction
    return causes


def is_dependent(values: Tensor, groups: Tensor, strata: Tensor) -> bool:
    """Test whether (rows, dimensions) `values` differ between `groups`, permuting within `strata`."""
    order = strata.argsort(stable=True)
    values, groups = values[order], groups[order].unique(return_inverse=True)[1]
    strata = strata[order].unique(return_inverse=True)[1]
    threshold = _compute_between_squares(values, groups) * (1 - 1e-9)
    generator, rank = torch.Generator().manual_seed(0), 1
    for _ in range(PERMUTATION_COUNT):
        permutation = (strata + torch.rand(len(strata), generator=generator, dtype=torch.float64)).argsort()
        rank += bool(_compute_between_squares(values[permutation], groups) >= threshold)
        if rank > SIGNIFICANCE_LEVEL * (PERMUTATION_COUNT + 1):
            return False
    return True


def is_constant_within(groups: Tensor, values: Tensor) -> bool:
    """Return whether all rows of each group have the same values."""
    indices = groups.unique(return_inverse=True)[1]
    return torch.equal(torch.empty_like(values).index_copy_(0, indices, values)[indices], values)


def _compute_between_squares(values: Tensor, groups: Tensor) -> Tensor:
    """Return the sum over `groups`, numbered from 0, of |the group's sum of `values`|^2 / its size."""
    sizes = groups.bincount()
    sums = values.new_zeros(len(sizes), values.shape[1]).index_add_(0, groups, values)
    return (sums.square().sum(1) / sizes).sum()


def _is_in_recurring_class(groups: Tensor, classes: Tensor | None) -> Tensor:
    """Return (rows,) true where the row's class occurs in several groups, or everywhere for a quantity."""
    if classes is None:
        return torch.ones_like(groups, dtype=torch.bool)
    indices = classes.unique(return_inverse=True)[1]
    lowest, highest = (
        groups.scatter_reduce(0, indices, groups, end, include_self=False) for end in ("amin", "amax")
    )
    return (lowest != highest)[indices]


def _count_recurring_classes(groups: Tensor, classes: Tensor) -> int:
    return len(classes[_is_in_recurring_class(groups, classes)].unique())


def _can_learn(groups: Tensor, classes: Tensor | None, min_groups: int, min_classes: float) -> bool:
    """Return whether there are `min_groups` groups, and `min_classes` classes that each occur in several."""
    has_classes = classes is None or _count_recurring_classes(groups, classes) >= min_classes
    return has_classes and can_split(groups, min_groups)


def _choose_factors(
    origins: Origins,
    required: tuple[Factor, ...],
    optional: Sequence[tuple[Factor, ...]],
    classes: Tensor | None,
) -> tuple[Factor, ...]:
    """Return `required` with the first of `optional` that leaves enough groups and half of the classes."""
    fallback: tuple[Factor, ...] = required or ("utterances",)
    min_groups = MIN_INDEPENDENT_GROUPS if required else MIN_SPLIT_GROUPS
    class_count = 0 if classes is None else _count_recurring_classes(origins.group_by(fallback), classes)
    for extra in optional:
        factors = tuple(factor for factor in dict.fromkeys(required + extra) if origins.is_known(factor))
        if factors and _can_learn(origins.group_by(factors), classes, min_groups, max(2, class_count / 2)):
            return factors
    return fallback


def _build_grouping(origins: Origins, factors: Sequence[Factor]) -> Grouping:
    """Group by `factors`. The groups are named after the first factor that suffices, or else all."""
    groups = origins.group_by(factors).unique(return_inverse=True)[1]
    sufficient = [factor for factor in factors if is_constant_within(groups, origins.get_codes(factor))]
    nouns = dict.fromkeys(
        f"{_FACTOR_NOUNS.get(factor, 'utterance')}s" for factor in sufficient[:1] or factors
    )
    if "speakers" in factors:
        groups = groups.masked_fill(origins.speakers < 0, -1)
    return Grouping(groups, " and ".join(nouns))


def _describe_shared_cause(name: str, origins: Origins, cause: Factor, held_out: Sequence[Factor]) -> str:
    noun, count = _FACTOR_NOUNS[cause], len(origins.get_codes(cause).unique())
    if held_out and count >= MIN_SPLIT_GROUPS:
        reason = f"it also depends on the {_FACTOR_NOUNS[held_out[0]]}, and the folds can't keep both apart"
    elif count < MIN_INDEPENDENT_GROUPS:
        reason = f"there are {count} {noun}s, and {MIN_INDEPENDENT_GROUPS} are required"
    else:
        reason = f"too few of its values occur in more than one {noun}"
    return f"Target {name!r} is confounded with the {noun}: {reason}."
