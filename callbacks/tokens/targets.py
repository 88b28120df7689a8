"""ABX and held-out CCA as probe targets."""

import math
import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor

from voxlens.callbacks.probes import acoustics
from voxlens.callbacks.probes.scores import ProbeSkippedError, Problem, Score, compute_half_width
from voxlens.callbacks.probes.targets import Target, apply_to_waveform
from voxlens.callbacks.tokens.abx import ABX
from voxlens.callbacks.tokens.cca import compute_held_out_pwcca
from voxlens.core.jackknife import Jackknife

MIN_CLASS_TOKENS = 10
"""The minimum token count of a phone or word for CCA."""
MAX_CLASSES = 500
MIN_BLOCKS = 3


def _build_score(
    jackknife: Jackknife, chance: float, lower_bound: float, margin: float, metadata: dict[str, Any]
) -> Score:
    """Build a Score, with an interval unless there are too few blocks or a replicate is not finite."""
    if len(jackknife.sizes) < MIN_BLOCKS or not jackknife.replicates.isfinite().all():
        return Score(jackknife.value, chance=chance, facts=metadata)
    low, high = max(jackknife.value - margin, lower_bound), min(jackknife.value + margin, 1.0)
    metadata = metadata | {"blocks": len(jackknife.sizes)}
    return Score(
        jackknife.value, low, high, chance, replicates=tuple(jackknife.replicates.tolist()), facts=metadata
    )


def score_abx(x: Tensor, problem: Problem, across: bool) -> Score:
    """Return the ABX error. One pass computes both errors, which are cached for the lifetime of `x`."""
    cache = problem.cache
    if "abx" not in cache:
        cache["abx"] = ABX(problem.y, problem.speakers, problem.utterances)
    abx = cache["abx"]
    if "abx_of" not in cache or cache["abx_of"]() is not x:
        cache["abx_of"], cache["abx_errors"] = weakref.ref(x), abx(x)
    if math.isnan((jackknife := cache["abx_errors"][across]).value):
        raise ProbeSkippedError(
            "it takes two speakers who say the same phones" if across else "no speaker says a phone twice"
        )
    split = "across speakers" if across else "within speakers"
    metadata = {"split": split, "folds": len(jackknife.sizes)}
    return _build_score(jackknife, 0.5, 0.0, jackknife.half_width, metadata)


def score_cca(x: Tensor, problem: Problem) -> Score:
    """Return held-out PWCCA. Classes are one-hot encoded, and rare ones are dropped."""
    y, folds, blocks = problem.y, problem.folds, problem.blocks
    metadata: dict[str, Any] = {}
    if not y.is_floating_point():
        counts = y.bincount()
        frequent_classes = counts.argsort(descending=True, stable=True)[:MAX_CLASSES]
        frequent_classes = frequent_classes[counts[frequent_classes] >= MIN_CLASS_TOKENS]
        mask = torch.isin(y, frequent_classes)
        x, y, folds, blocks = x[mask], (y[mask, None] == frequent_classes).float(), folds[mask], blocks[mask]
        if len(frequent_classes) < 2 or len(folds.unique()) < 2:
            raise ProbeSkippedError(f"it takes two or more classes that each occur {MIN_CLASS_TOKENS} times")
        metadata = {"rows": len(y), "classes": len(frequent_classes)}
        metadata |= (
            {"classes_left_out": len(counts) - len(frequent_classes)}
            if len(frequent_classes) < len(counts)
            else {}
        )
    jackknife = compute_held_out_pwcca(x, y, folds, blocks)
    return _build_score(
        jackknife, 0.0, -1.0, compute_half_width(jackknife.value, jackknife.replicates, 0.0), metadata
    )


ABX_DESCRIPTION = (
    "How often X, a token of A's phone, is nearer by angle to a token B of another phone than to A."
)
CCA_DESCRIPTION = (
    "PWCCA between the layer and {}. Each fold is scored along the directions that the others give."
)

abx_within = Target(
    "abx_within",
    measure="abx_error",
    label="ABX within speakers",
    about=f"{ABX_DESCRIPTION} All three are from one speaker.",
    tier="phone",
    scorer=partial(score_abx, across=False),
)
abx_across = Target(
    "abx_across",
    measure="abx_error",
    label="ABX across speakers",
    about=f"{ABX_DESCRIPTION} A and B are from one speaker, and X is from another.",
    tier="phone",
    scorer=partial(score_abx, across=True),
)
cca_phone = Target(
    "cca_phone",
    measure="pwcca",
    label="CCA to phones",
    about=CCA_DESCRIPTION.format("one-hot phones"),
    tier="phone",
    unseen_speakers=True,
    scorer=score_cca,
)
cca_word = Target(
    "cca_word",
    measure="pwcca",
    label="CCA to words",
    about=CCA_DESCRIPTION.format("one-hot words"),
    tier="word",
    scorer=score_cca,
)
cca_mel = Target(
    "cca_mel",
    apply_to_waveform(acoustics.log_mel),
    "pwcca",
    label="CCA to log-mel",
    about=CCA_DESCRIPTION.format("40 log mel energies"),
    scorer=score_cca,
)
