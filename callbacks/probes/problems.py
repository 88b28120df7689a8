"""Matching a target to a layer's rows: which rows have a label, and how they are split."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from voxlens.callbacks.probes.scores import ProbeSkippedError, Problem
from voxlens.callbacks.probes.split import FOLDS, MIN_FOLDS, group_rows
from voxlens.callbacks.probes.targets import Target
from voxlens.callbacks.statistics.folds import assign_folds
from voxlens.callbacks.statistics.origins import MAX_BLOCKS, Origins

MIN_ROWS = 8
MIN_TOKENS_PER_CLASS = 5
"""Of a phone or word that a probe tries to name."""
MAX_TOKEN_CLASSES = 200
MAX_SPECTRA = 8192
"""Rows for an Itakura-Saito regression, which takes many passes over hundreds of bins."""


class ConstantTargetError(ProbeSkippedError):
    """The target has one value throughout, as the speaker has in a single-speaker corpus."""


@dataclass(frozen=True)
class Task:
    """A problem, and the mapping from a layer's sample to its rows."""

    problem: Problem
    rows: Tensor
    """The sample's rows that are used."""
    metadata: dict[str, Any]
    merged: tuple[Tensor, Tensor] | None = None
    """Where excerpts of one utterance are averaged: each used row's index in the problem, and its weight."""
    codes: Tensor | None = None
    """(classes,) the target's own code of each of the problem's classes."""

    def select_rows(self, values: Tensor) -> Tensor:
        """Select and average the sample's (rows, units) values into the problem's rows."""
        x = values if len(self.rows) == len(values) else values[self.rows]
        if self.merged is None:
            return x
        indices, weights = self.merged
        return x.new_zeros(len(self.problem.y), x.shape[1]).index_add_(0, indices, x * weights[:, None])


def find_labelled_rows(y: Tensor, measure: str, is_categorical: bool) -> Tensor:
    """Return (rows,) true where (rows, dimensions) `y` has a value that `measure` can score."""
    is_labelled = y.isfinite().all(1)
    if is_categorical or measure == "itakura_saito":
        is_labelled &= (y >= 0 if is_categorical else y > 0).all(1)
    return is_labelled


def build_task(
    target: Target,
    measure: str,
    level: str,
    y: Tensor,
    origins: Origins,
    sizes: Tensor,
    is_requested: bool,
    is_label: bool = False,
) -> Task:
    """Choose the rows and split them, or raise `ProbeSkippedError`.

    Args:
        target: What is read.
        measure: How it is scored.
        level: What a row is: `frames`, `utterances` or a tier.
        y: (rows, dimensions), NaN or a negative class where unlabelled.
        origins: Of the same rows.
        sizes: (rows,) how many positions each row is the mean of. Only utterances use it.
        is_requested: Whether the user named the target.
        is_label: Whether the batches give the values, as opposed to a function that computes them.
    """
    is_categorical = measure == "accuracy" or target.tier is not None
    rows = find_labelled_rows(y, measure, is_categorical).nonzero()[:, 0]
    if measure == "itakura_saito" and len(rows) > MAX_SPECTRA:
        rows = rows[torch.arange(MAX_SPECTRA) * len(rows) // MAX_SPECTRA]
    if not len(rows):
        raise ProbeSkippedError("none of the rows that were read has a value for it")
    if (y[rows] == y[rows[:1]]).all():
        raise ConstantTargetError("the target doesn't vary over the held-out speech")
    grouping = group_rows(
        target.name,
        y[rows],
        origins[rows],
        is_categorical,
        prefer_speakers=target.unseen_speakers,
        is_measured=bool(target.tier) or target.unseen_speakers or not is_label,
    )
    if grouping.is_leaking and not is_requested:
        raise ProbeSkippedError(f"t{grouping.confound[1:]} Name it in `targets` to score it regardless")
    rows, groups, split_unit = (
        rows[grouping.groups >= 0],
        grouping.groups[grouping.groups >= 0],
        grouping.unit,
    )
    # Each class of a whole utterance or speaker is spread over the folds, and otherwise each speaker is.
    stratify_by_class = is_categorical and (
        level == "utterances" or grouping.is_speaker_identity or "speakers" in grouping.causes
    )
    strata = y[rows, 0] if stratify_by_class else None if split_unit == "speakers" else origins.speakers[rows]
    blocks, dropped_class_count = assign_folds(groups, MAX_BLOCKS, strata), 0
    if measure == "accuracy" and (stratify_by_class or target.tier):
        is_learnable, dropped_class_count = _find_learnable_rows(
            y[rows, 0], blocks % FOLDS, tokens=target.tier is not None
        )
        if len(y[rows[is_learnable]].unique()) < 2:
            raise ProbeSkippedError(
                f"fewer than two of its classes recur across {split_unit}. Give more {split_unit}"
            )
        rows, blocks = rows[is_learnable], blocks[is_learnable]
    first, merged = torch.arange(len(rows)), None
    if level == "utterances":
        first, merged = _merge_excerpts(y[rows], origins[rows], sizes[rows])
    y, origins, blocks = y[rows[first]], origins[rows[first]], blocks[first]
    folds, blocks = _renumber(blocks % FOLDS), _renumber(blocks)
    if folds.max() + 1 < MIN_FOLDS or len(y) < MIN_ROWS:
        raise ProbeSkippedError(
            f"it takes {MIN_ROWS} labelled rows from {MIN_FOLDS} or more {split_unit}, some to fit and "
            f"others to score. Give more held-out {split_unit}"
        )
    codes, y = y[:, 0].unique(return_inverse=True) if is_categorical else (None, y)
    metadata = {
        "measure": measure,
        "level": f"{level}s" if target.tier else level,
        "split": f"unseen {split_unit}",
        "folds": int(folds.max()) + 1,
        "blocks": int(blocks.max()) + 1,
        "rows": len(y),
        "utterances": len(origins.utterances.unique()),
        "speakers": origins.speaker_count or None,
        "classes": int(y.max()) + 1 if is_categorical else None,
        "classes_left_out": dropped_class_count or None,
        "trained_on": len(origins.utterances[origins.trained_on].unique()) or None,
        "confound": grouping.confound or None,
    }
    problem = Problem(y, folds, blocks, _renumber(origins.speakers), origins.utterances)
    metadata = {name: value for name, value in metadata.items() if value is not None}
    return Task(problem, rows, metadata, merged, codes)


def _renumber(codes: Tensor) -> Tensor:
    return codes.unique(return_inverse=True)[1]


def _find_learnable_rows(classes: Tensor, folds: Tensor, tokens: bool) -> tuple[Tensor, int]:
    """Return (rows,) true where the class also occurs in another fold, and the number of other classes.

    A classifier can't predict a class that is absent from its training folds.
    """
    _, indices, counts = classes.unique(return_inverse=True, return_counts=True)
    is_learnable = ((indices * FOLDS + folds).unique() // FOLDS).bincount() > 1
    if tokens:
        frequency_ranks = (counts * is_learnable).argsort(descending=True, stable=True).argsort()
        is_learnable &= (counts >= MIN_TOKENS_PER_CLASS) & (frequency_ranks < MAX_TOKEN_CLASSES)
    return is_learnable[indices], int((~is_learnable).sum())


def _merge_excerpts(y: Tensor, origins: Origins, sizes: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Merge the excerpts of one utterance that share a label. Return a row of each, and `Task.merged`."""
    keys = torch.column_stack([origins.utterances.double(), origins.speakers, y])
    joined, indices = keys.unique(dim=0, return_inverse=True)
    representatives = indices.new_zeros(len(joined)).index_copy_(0, indices, torch.arange(len(indices)))
    return representatives, (indices, (sizes / indices.bincount(sizes)[indices]).float())
