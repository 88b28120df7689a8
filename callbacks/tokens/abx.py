"""ABX error: how often X, a token of A's phone, is nearer by angle to B than to A. Ties count half.

A cell is a phone for A and X, another for B, a speaker for A and B, and a speaker for X. The error is
averaged over a cell's triples, then over speakers, and then over ordered pairs of phones. Time and memory
grow as the square of the tokens, so a large corpus is sampled when it is pooled.
"""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from voxlens.callbacks.statistics.folds import assign_folds
from voxlens.core.jackknife import Jackknife

MIN_SPEAKERS = 5
"""The minimum for an interval over speakers. With fewer, it is over utterances."""
SPEAKER_FOLDS = 20
"""Folds of utterances are fewer, since each of them splits every cell."""


def compute_similarities(x: Tensor) -> np.ndarray:
    """Map (tokens, units) to (tokens, tokens) float32, whose columns rank the rows by cosine similarity."""
    unit = torch.nn.functional.normalize(x.double(), eps=1e-300)
    origin = unit.mean(0)
    if origin.norm() < 0.9:
        directions = unit.float().numpy()
        return directions @ directions.T
    # Cosines that are all near 1 would round to ties. With u = origin + d, the part of u_i . u_j that
    # depends on i is d_i . d_j + d_i . origin.
    unit -= origin
    offsets = unit.float().numpy()
    products = offsets @ offsets.T
    products += (unit @ origin).float().numpy()[:, None]
    return products


@numba.njit(nogil=True, cache=True)
def _add_errors(
    similarities: Any, starts: Any, phone: Any, speaker: Any, weight: Any, pair_weight: Any, errors: Any
) -> None:
    """Add each cell's mean error to `errors`: (within or across, A's phone, B's phone, replicates).

    It is compiled because the triples are many, in cells too small for array operations. The other
    arguments are by run, as `ABX` describes them.
    """
    for a in range(len(phone)):
        first, last = np.searchsorted(phone, phone[a]), np.searchsorted(phone, phone[a], side="right")
        begin, end = starts[first], starts[last]
        half_errors = np.empty(end - begin, np.int32)  # For each X, two for an error and one for a tie.
        for b in np.flatnonzero((speaker == speaker[a]) & (phone != phone[a])):
            half_errors[:] = 0
            for j in range(starts[b], starts[b + 1]):
                to_b = similarities[j, begin:end]
                for i in range(starts[a], starts[a + 1]):
                    to_a = similarities[i, begin:end]
                    for k in range(len(half_errors)):
                        half_errors[k] += np.int32(to_b[k] > to_a[k]) + np.int32(to_b[k] >= to_a[k])
            for x in range(first, last):
                half_error_count = 0
                for k in range(starts[x] - begin, starts[x + 1] - begin):
                    half_error_count += half_errors[k]
                across = int(speaker[x] != speaker[a])
                x_weight = weight[x] if across else pair_weight[x]
                total = errors[across, phone[a], phone[b]]
                for r in range(len(total)):
                    total[r] += 0.5 * half_error_count * weight[a, r] * weight[b, r] * x_weight[r]


class ABX:
    """The cells of a set of tokens. Calling it scores one layer.

    Tokens are sorted into runs with one phone, speaker and fold. Replicate 0 holds all of them, and each
    other replicate leaves out one fold, so that one count of the triples serves the whole jackknife.

    Args:
        phones, speakers, utterances: (tokens,) codes.

    Attributes:
        by_speaker: Whether folds are of speakers, and not of utterances.
    """

    def __init__(self, phones: Tensor, speakers: Tensor, utterances: Tensor) -> None:
        phones, speakers = (codes.unique(return_inverse=True)[1] for codes in (phones, speakers))
        self.by_speaker = int(speakers.max()) + 1 >= MIN_SPEAKERS
        folds = assign_folds(speakers, SPEAKER_FOLDS) if self.by_speaker else assign_folds(utterances)
        runs, run_indices, sizes = torch.stack([phones, speakers, folds], 1).unique(
            dim=0, return_inverse=True, return_counts=True
        )
        self._order, self._fold_sizes = run_indices.argsort(stable=True), folds.bincount()
        phone, speaker, fold = runs.T.contiguous()
        is_included = fold[:, None] != torch.arange(-1, len(self._fold_sizes))
        counts = torch.zeros(int(phone.max()) + 1, int(speaker.max()) + 1, is_included.shape[1]).double()
        counts.index_put_((phone, speaker), (is_included * sizes[:, None]).double(), accumulate=True)
        # A token's weight in its cell, and its weight as an X that can't also be the A.
        cell_counts = counts[phone, speaker]
        weight, pair_weight = (
            torch.where(is_included & (n > 0), 1 / n, 0) for n in (cell_counts, cell_counts - 1)
        )
        starts = torch.nn.functional.pad(sizes.cumsum(0), (1, 0))
        self._runs = [part.numpy() for part in (starts, phone, speaker, weight, pair_weight)]
        present = (counts > 0).double()
        # For each phone and speaker of A: how many speakers can provide an X, within and across.
        x_speaker_counts = torch.stack([(counts > 1).double(), present * (present.sum(1, keepdim=True) - 1)])
        self._cells = torch.einsum("kasr,bsr->kabr", x_speaker_counts, present).contiguous()
        self._cells.diagonal(dim1=1, dim2=2).zero_()

    def __call__(self, x: Tensor) -> tuple[Jackknife, Jackknife]:
        """Return the errors within and across speakers for (tokens, units), or NaN without triples."""
        similarities = compute_similarities(x[self._order])
        np.fill_diagonal(similarities, np.inf)  # A token is never its own X, so that pair adds no error.
        errors = torch.zeros_like(self._cells)
        _add_errors(similarities, *self._runs, errors.numpy())  # type: ignore[call-arg]
        within, across = (errors / self._cells).nanmean((1, 2))
        return (
            Jackknife(float(within[0]), within[1:], self._fold_sizes),
            Jackknife(float(across[0]), across[1:], self._fold_sizes),
        )
