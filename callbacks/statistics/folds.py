"""Assigning utterances, sentences or speakers to folds."""

import random

import torch
from torch import Tensor

FOLDS = 10


def shuffle_into_folds(groups: int, folds: int = FOLDS) -> Tensor:
    """Return each of `groups` groups' fold, shuffled so that no fold follows a pattern in their order."""
    return torch.tensor(random.Random(0).sample(range(groups), groups), dtype=torch.long) % folds


def assign_folds(groups: Tensor, folds: int = FOLDS, strata: Tensor | None = None) -> Tensor:
    """Map (rows,) group codes to (rows,) folds. Rows of one group share a fold.

    With (rows,) `strata`, the groups of each stratum are spread evenly over the folds. A group's stratum is
    that of its first row.
    """
    codes, indices = groups.unique(return_inverse=True)
    ranks = shuffle_into_folds(len(codes), max(len(codes), 1))
    if strata is not None:
        rows = torch.arange(len(indices))
        first = torch.zeros_like(ranks).scatter_reduce(0, indices, rows, "amin", include_self=False)
        ranks = (strata[first].unique(return_inverse=True)[1] * len(codes) + ranks).argsort().argsort()
    return ranks[indices] % folds
