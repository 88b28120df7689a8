"""Means over the held-out speech, with intervals over utterances, on any number of devices."""

from collections import defaultdict
from collections.abc import Hashable

import torch
from torch import Tensor

from voxlens.callbacks.activations import ActivationExtractor, HeldOutBatch
from voxlens.callbacks.statistics.folds import FOLDS
from voxlens.core.jackknife import Jackknife, Limits
from voxlens.core.results import Estimate


class StreamingMeans[Key: Hashable]:
    """Accumulates a total and a count for each key, such as a layer's name, in each fold of utterances."""

    def __init__(self, extractor: ActivationExtractor) -> None:
        self._ranks = extractor.ranks
        self._sums: dict[Key, Tensor] = {}

    def add(self, key: Key, batch: HeldOutBatch, totals: Tensor, counts: Tensor) -> None:
        """Add each batch row's total and the number of values in it. Both are (rows,)."""
        sums = self._sums.setdefault(key, torch.zeros(2, FOLDS, dtype=torch.float64))
        sums.index_add_(1, batch.folds, torch.stack([totals.cpu().double(), counts.cpu().double()]))

    def compute(self, limits: Limits = None) -> dict[Key, Estimate]:
        """Return each key's mean over all ranks, with its 95% interval. Every rank must call it."""
        sums: dict[Key, Tensor] = defaultdict(lambda: torch.zeros(2, FOLDS, dtype=torch.float64))
        for rank_sums in self._ranks.gather(self._sums):
            for key, values in rank_sums.items():
                sums[key] += values
        return {key: Jackknife.from_ratio(*values).to_estimate(limits) for key, values in sums.items()}
