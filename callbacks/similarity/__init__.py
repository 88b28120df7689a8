"""Similarity between two sets of activations: on arrays, on streams, and live during training."""

from voxlens.callbacks.similarity.arrays import (
    Interval,
    Streamed,
    cka,
    effective_rank,
    heldout_svcca,
    procrustes,
    pwcca,
    svcca,
    svcca_interval,
    svcca_null,
)
from voxlens.callbacks.similarity.registry import MEASURES, Similarity

__all__ = [
    "MEASURES",
    "Interval",
    "Similarity",
    "Streamed",
    "cka",
    "effective_rank",
    "heldout_svcca",
    "procrustes",
    "pwcca",
    "svcca",
    "svcca_interval",
    "svcca_null",
]
