"""Tokens. A token is the mean of the frames whose centres lie in one phone or word."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from voxlens.callbacks.activations import Activation, HeldOutBatch
from voxlens.callbacks.activations.heldout import get_row_offsets


class Tokens:
    """The segments of one tier that are pooled. They are the same for any layer, weights and rank.

    Args:
        batches: The whole held-out set.
        tier: A key of `Contents.segments`, such as `phone`.
        max_count: With more segments than this, a seeded sample is used.

    Attributes:
        names: The labels that occur, sorted.
        labels: (tokens,) indices into `names`. Tokens are in the order of the held-out set.
        examples: (tokens,) each one's batch row, counted through all batches.
    """

    def __init__(self, batches: Sequence[HeldOutBatch], tier: str, max_count: int) -> None:
        entries = [
            (batch, row, segment)
            for batch, held_out in enumerate(batches)
            for row, segments in enumerate(held_out.contents.segments.get(tier, ()))
            for segment in segments
        ]
        if len(entries) > max_count:
            entries = [entries[n] for n in sorted(random.Random(0).sample(range(len(entries)), max_count))]
        self.names = sorted({segment.label for *_, segment in entries})
        index_by_label = {name: index for index, name in enumerate(self.names)}
        indices = [(batch, row, index_by_label[segment.label]) for batch, row, segment in entries]
        batch_indices, self._rows, self.labels = (
            torch.tensor(indices, dtype=torch.long).reshape(-1, 3).T.contiguous()
        )
        self._times = torch.tensor([segment[:2] for *_, segment in entries], dtype=torch.float64).reshape(
            -1, 2
        )
        self._starts = torch.searchsorted(batch_indices, torch.arange(len(batches) + 1)).tolist()
        self.examples = get_row_offsets(batches)[batch_indices] + self._rows

    def __len__(self) -> int:
        return len(self.labels)

    def pool(self, activation: Activation) -> tuple[Tensor, Tensor]:
        """Return one batch's (n,) token indices and (n, bands * units) float32 means, on the layer's device.

        The layer must state its hop. A segment that holds no frame's centre gives no token.
        """
        tap, values, batch = activation.layer.tap, activation.values, activation.batch.index
        assert tap.hop is not None
        token_indices = torch.arange(self._starts[batch], self._starts[batch + 1])
        rows = self._rows[token_indices]
        # Rounding first keeps a centre that lies exactly on a boundary with the later segment.
        edges = ((self._times[token_indices] - tap.offset) / tap.hop).round(decimals=4).ceil().long()
        edges = edges.clamp(min=0).minimum(activation.lengths[rows, None])
        covered = edges[:, 0] < edges[:, 1]
        means = [
            values[row, first:last].mean(0, dtype=torch.float32).flatten()
            for row, (first, last) in zip(rows[covered].tolist(), edges[covered].tolist(), strict=True)
        ]
        if not means:
            return token_indices[covered], values.new_empty(
                0, values.shape[2] * values.shape[3], dtype=torch.float32
            )
        return token_indices[covered], torch.stack(means)
