"""Choosing a bounded number of positions, spread evenly over the held-out speech."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def sample_stratified(length: int, count: int, key: Sequence[int]) -> np.ndarray:
    """Draw one position from each of `count` equal strata. A fixed stride could alias with a period."""
    if count >= length:
        return np.arange(length)
    edges = np.arange(count + 1) * length // count
    return np.random.default_rng(key).integers(edges[:-1], edges[1:])


class PositionSampler:
    """Chooses about `positions` positions in all, the same for any weights and any number of ranks.

    Args:
        durations: For each batch, its rows' (rows,) durations in any one unit.
        positions: How many to choose, or None for every position.
        seed: Samplers with different seeds choose independently.
    """

    def __init__(self, durations: Sequence[Tensor], positions: int | None, seed: int = 0) -> None:
        self.seed = seed
        self.counts: list[list[int]] | None = None
        """For each batch, the maximum position count of each row."""
        if positions is not None:
            density = positions / sum(float(rows.sum()) for rows in durations)
            self.counts = [(rows * density).round().clamp_min(1).long().tolist() for rows in durations]
        self._cache: dict[tuple[int, ...], tuple[Tensor, Tensor]] = {}

    def choose(self, batch: int, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (n,) rows and (n,) positions for the batch with index `batch` and row `lengths`."""
        sizes = lengths.tolist()
        if (key := (batch, *sizes)) not in self._cache:
            counts = sizes if self.counts is None else self.counts[batch]
            row_positions = [
                sample_stratified(sizes[row], count, (self.seed, batch, row))
                for row, count in enumerate(counts)
            ]
            rows = np.repeat(np.arange(len(row_positions)), [len(positions) for positions in row_positions])
            self._cache[key] = torch.from_numpy(rows), torch.from_numpy(np.concatenate(row_positions))
        return self._cache[key]
