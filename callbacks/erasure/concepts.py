"""A target as the vectors that an eraser is fitted to, with shuffled copies for its control."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from voxlens.callbacks.activations import Activation, HeldOutBatch, Layer
from voxlens.callbacks.probes.labels import interpolate_track
from voxlens.callbacks.probes.prober import Prober
from voxlens.callbacks.probes.split import group_rows
from voxlens.callbacks.statistics.controls import MAX_DRAWS
from voxlens.callbacks.statistics.moments import CovarianceSums
from voxlens.callbacks.statistics.origins import Origins
from voxlens.callbacks.statistics.positions import PositionSampler
from voxlens.core.contract import Track
from voxlens.core.errors import VoxlensError

POSITIONS = 24576
"""The most frames of a layer that an eraser is fitted on."""
POOL_HOP = 0.01
"""Seconds between the labels in the pool from which shuffled labels are taken."""
MIN_SHUFFLED_GROUPS = 3
CANDIDATES_PER_SHUFFLE = 2
"""Among few groups a permutation may reproduce the labels, so only the less similar candidates are used."""


class Concept:
    """Accumulates one target's covariance with each layer, over the utterances that are not scored.

    A shuffle keeps the structure of the labels and breaks only their link to the speech. A label of frames is
    replaced by the labels from another time in the corpus. Any other label is permuted among the groups
    that it depends on, such as speakers.

    Args:
        prober: Its batches hold one utterance each.
        name: One of its targets.
        excluded_indices: The batches that the eraser is not fitted on.
        layers: The layers to accumulate.

    Attributes:
        dimensions: The length of the target's vectors.
        sums: By layer. The second side holds the target's vectors, followed by those of each shuffle.
    """

    shuffle_count = MAX_DRAWS

    def __init__(
        self, prober: Prober, name: str, excluded_indices: Collection[int], layers: Sequence[Layer]
    ) -> None:
        self.name, target, batches = name, prober.targets[name], prober.extractor.batches
        if target.tier or target.scorer:
            raise VoxlensError(
                f"{name} can't be erased, since it isn't a label of frames or of utterances. Give `erase` "
                "such a label: phone, speaker, f0, or a column of the `labels` sheet."
            )
        fitted = [batch for batch in batches if batch.index not in excluded_indices]
        self._values = {batch.index: values for batch, values in prober.iterate_values(name, fitted)}
        tensors = [
            values if isinstance(values, Tensor) else values.values for values in self._values.values()
        ]
        has_floats = any(map(torch.is_floating_point, tensors))
        self._has_classes = target.measure == "accuracy" or not (target.measure or has_floats)
        self._is_timed = any(isinstance(values, Track) for values in self._values.values())
        labels = {index: self._get_pool_labels(batches[index]) for index in self._values}
        labels = {index: rows for index, rows in labels.items() if len(rows)}
        if not labels:
            raise VoxlensError(f"{name} can't be erased, since this speech has no such labels.")
        self._pool = torch.cat(list(labels.values()))
        if (self._pool == self._pool[:1]).all():
            raise VoxlensError(
                f"{name} can't be erased, since it doesn't vary over the utterances that the eraser is "
                "fitted on. Give more speech, or remove it from `erase`."
            )
        self._codes = self._pool.unique() if self._has_classes else None
        self.dimensions = self._encode(self._pool[:1]).shape[1]
        self._pool_rows = {index: row for row, index in enumerate(labels)}
        self.shuffles = (
            None
            if self._is_timed
            else self._shuffle_groups(self._find_groups(prober.origins[torch.tensor(list(labels))]))
        )
        """For a label of utterances: (shuffles, fitted utterances, dimensions) permuted labels."""
        self._sampler = PositionSampler(
            [batch.durations * (batch.index in labels) for batch in batches], POSITIONS
        )
        self.sums = {layer.name: CovarianceSums() for layer in layers}

    def get_columns(self, shuffle_index: int = -1) -> slice:
        """Return the columns of the sums' second side that hold one shuffle, or by default the target."""
        return slice((shuffle_index + 1) * self.dimensions, (shuffle_index + 2) * self.dimensions)

    def update(self, activation: Activation) -> None:
        """Add a sample of one layer's positions, with their labels."""
        layer, batch = activation.layer, activation.batch
        if (
            layer.name not in self.sums
            or batch.index not in self._pool_rows
            or (self._is_timed and not layer.is_timed)
        ):
            return
        _, positions = self._sampler.choose(batch.index, activation.lengths)
        times = layer.tap.offset + positions.double() * (layer.tap.hop or 0)
        labels = self._get_labels(batch, times)
        is_labeled = self._is_labeled(labels)
        positions, times, labels = positions[is_labeled], times[is_labeled], labels[is_labeled]
        if self.shuffles is None:
            generator = torch.Generator().manual_seed(batch.index)
            starts = torch.randint(len(self._pool), (self.shuffle_count, 1), generator=generator)
            shuffled = self._pool[(starts + (times / POOL_HOP).round().long()) % len(self._pool)]
        else:
            shuffled = self.shuffles[:, self._pool_rows[batch.index], None].expand(-1, len(labels), -1)
        x = activation.values[0, positions].flatten(1)
        self.sums[layer.name].add(
            x, torch.cat([self._encode(y) for y in (labels, *shuffled)], 1).to(x.device)
        )

    def _get_labels(self, batch: HeldOutBatch, times: Tensor) -> Tensor:
        """Return the (times, dimensions) float64 labels."""
        values = self._values[batch.index]
        if isinstance(values, Track):
            return interpolate_track(
                values, torch.zeros_like(times).long(), times, batch.durations, self._has_classes
            )
        return values.reshape(1, -1).double().expand(len(times), -1)

    def _get_pool_labels(self, batch: HeldOutBatch) -> Tensor:
        times = (
            torch.arange(0, float(batch.durations[0]), POOL_HOP).double()
            if self._is_timed
            else torch.zeros(1)
        )
        labels = self._get_labels(batch, times)
        return labels[self._is_labeled(labels)]

    def _is_labeled(self, labels: Tensor) -> Tensor:
        return (labels >= 0 if self._has_classes else labels.isfinite()).all(1)

    def _encode(self, labels: Tensor) -> Tensor:
        """Return classes as one-hot vectors. A class that is too short to be in the pool gets zeros."""
        return labels if self._codes is None else (labels == self._codes).double()

    def _find_groups(self, origins: Origins) -> Tensor:
        """Return each fitted utterance's group, by the factors that the label depends on."""
        causes = group_rows(self.name, self._pool, origins, self._has_classes).causes
        groups = origins.group_by(causes or ("utterances",)).unique(return_inverse=True)[1]
        return groups if groups.max() + 1 >= MIN_SHUFFLED_GROUPS else torch.arange(len(groups))

    def _shuffle_groups(self, groups: Tensor) -> Tensor:
        """Return permutations in which each group's utterances take the labels of another group's in turn."""
        generator, vectors, sizes = (
            torch.Generator().manual_seed(0),
            self._encode(self._pool),
            groups.bincount(),
        )
        order, starts = groups.argsort(stable=True), sizes.cumsum(0) - sizes
        offsets = order.argsort() - starts[groups]
        count = CANDIDATES_PER_SHUFFLE * self.shuffle_count
        donors = torch.stack([torch.randperm(len(sizes), generator=generator)[groups] for _ in range(count)])
        candidates = self._pool[order[starts[donors] + offsets % sizes[donors]]]
        overlaps = torch.stack([((vectors - vectors.mean(0)).T @ self._encode(y)).norm() for y in candidates])
        return candidates[overlaps.argsort(stable=True)[: self.shuffle_count].sort().values]
