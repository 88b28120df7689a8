"""Removal of the part of a layer's activations that depends on the position and not on the input."""

import torch
from torch import Tensor

MIN_POSITION_VARIANCE = 0.1
"""The fraction of a layer's variance that the position must explain for the means to be removed."""


def remove_position_means(values: Tensor, positions: Tensor) -> Tensor:
    """Subtract from each sample the mean of all samples at its position, if the position matters.

    A positional encoding adds the same function of position at any weights, and the residual stream carries
    it to later layers. Similarity measures would find it in any two such networks. The explained fraction
    is the adjusted R^2 of a one-way ANOVA on the position, which is about 0 without such a term.

    Args:
        values: (n, units) samples.
        positions: (n,) the index in time of each sample.

    Returns:
        The (n, units) residuals. `values` itself is returned if the position explains less than
        `MIN_POSITION_VARIANCE`, or if positions have under two samples on average.
    """
    _, groups, counts = positions.unique(return_inverse=True, return_counts=True)
    if not 2 <= len(counts) <= len(values) / 2:
        return values
    residuals = values - values.mean(0)
    total = torch.linalg.vector_norm(residuals, dim=1).double().square().sum()
    means = (
        residuals.new_zeros(len(counts), values.shape[1]).index_add_(0, groups, residuals) / counts[:, None]
    )
    between = (means.double().square().sum(1) * counts).sum()
    within_variance = (total - between) / (len(values) - len(counts))
    if not within_variance < (1 - MIN_POSITION_VARIANCE) * total / (len(values) - 1):
        return values
    return residuals.sub_(means[groups])
