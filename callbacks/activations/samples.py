"""A consumer that keeps a bounded sample of each layer's positions, and gathers it from all ranks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from voxlens.callbacks.activations.heldout import HeldOutBatch, get_row_offsets
from voxlens.callbacks.activations.layers import Activation, Layer

if TYPE_CHECKING:
    from voxlens.callbacks.activations.extractor import ActivationExtractor

SampleSelector = Callable[[Activation], tuple[Tensor, Tensor, Tensor]]
"""Returns a copy of the selected (n, width) values, their (n,) batch rows and their (n,) positions."""


@dataclass
class LayerSample:
    """A layer's sample, on the CPU and in the order of the held-out set."""

    layer: Layer
    values: Tensor
    """(n, width) float32."""
    example: Tensor
    """(n,) each sample's row index across all batches."""
    position: Tensor


class SampleCollector:
    """Collects what `selectors` select from each named layer, independently of the number of ranks."""

    def __init__(self, extractor: "ActivationExtractor", selectors: Mapping[str, SampleSelector]) -> None:
        self.extractor, self.selectors = extractor, selectors
        self._buffers: dict[str, Tensor] = {}
        self._indices: dict[str, list[Tensor]] = {name: [] for name in selectors}
        self._counts = dict.fromkeys(selectors, 0)
        self._row_offsets = get_row_offsets(extractor.batches)

    def update(self, activation: Activation) -> None:
        if (name := activation.layer.name) not in self.selectors:
            return
        values, row, position = self.selectors[name](activation)
        start, stop = self._counts[name], self._counts[name] + len(values)
        # One buffer per layer: many small allocations among the forward pass's large ones fragment the heap.
        if name not in self._buffers or stop > len(self._buffers[name]):
            expected = stop * len(self.extractor.local_batches) / (len(self._indices[name]) + 1)
            buffer = torch.empty(round(1.1 * expected) + 1, values.shape[1], dtype=torch.float32)
            buffer[:start] = self._buffers.get(name, buffer)[:start]
            self._buffers[name] = buffer
        self._buffers[name][start:stop], self._counts[name] = values, stop
        self._indices[name].append(torch.stack([row + self._row_offsets[activation.batch.index], position]))

    def finish_batch(self, batch: HeldOutBatch) -> None:
        pass

    def gather(self, layer: Layer) -> LayerSample:
        """Return the layer's sample from all ranks and free it. All ranks must call this."""
        ranks, name = self.extractor.ranks, layer.name
        values = self._buffers.pop(name, torch.empty(0, 0))[: self._counts[name]]
        indices = torch.cat([torch.empty(2, 0, dtype=torch.long), *self._indices.pop(name)], 1)
        if ranks.size == 1:
            return LayerSample(layer, values, *indices)
        shapes = ranks.gather(tuple(values.shape))
        start, count = sum(shape[0] for shape in shapes[: ranks.rank]), sum(shape[0] for shape in shapes)
        # Each rank fills its own rows, so the sum over ranks is exactly what one process would hold.
        all_values = torch.zeros(count, max(shape[1] for shape in shapes), dtype=torch.float32)
        all_indices = torch.zeros(2, count, dtype=torch.long)
        all_values[start : start + len(values), : values.shape[1]] = values
        all_indices[:, start : start + len(values)] = indices
        order = ranks.sum(all_indices)[0].argsort(stable=True)
        return LayerSample(layer, ranks.sum(all_values)[order], *all_indices[:, order])
