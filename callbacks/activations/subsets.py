"""Choosing a subset of the held-out batches on which every kind of probe can still be fitted."""

import random
from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor

from voxlens.callbacks.activations.heldout import HeldOutBatch

BATCHES_PER_TURN = 4
"""How many batches one speaker contributes before the next does."""


def order_by_speaker(batches: Sequence[HeldOutBatch]) -> list[int]:
    """Return the batch indices in a seeded order, so that any prefix has several batches of each speaker."""
    by_speaker = defaultdict(list)
    for batch in random.Random(0).sample(batches, len(batches)):
        speakers = batch.contents.labels.get("speaker")
        by_speaker[float(speakers.flatten()[0]) if isinstance(speakers, Tensor) else None].append(batch.index)
    turns = [
        (position // BATCHES_PER_TURN, speaker, index)
        for speaker, indices in enumerate(by_speaker.values())
        for position, index in enumerate(indices)
    ]
    return [index for *_, index in sorted(turns)]
