"""An analysis as a plug-in. After `pip install examples/plugin_package`:

voxlens analyze sparsity openai/whisper-tiny
voxlens fit --model wavenet --analyses '[sparsity]'
"""

import torch

from voxlens.callbacks import Analysis, StreamingMeans
from voxlens.core.measures import Measure
from voxlens.core.results import ResultTable

SPARSITY = Measure(
    "sparsity",
    "Sparsity",
    unit="Hoyer index",
    limits=(0, 1),
    method="0 where all of a frame's units have the same magnitude, and 1 where only one is active.",
)


class Sparsity(Analysis):
    """The mean Hoyer sparsity of each layer's frames."""

    def reset(self):
        self.means = StreamingMeans(self.extractor)

    def update(self, activation):
        frames = activation.values.flatten(2).double()  # (rows, time, units)
        root = frames.shape[2] ** 0.5
        sparsity = (root - frames.norm(1, dim=2) / frames.norm(2, dim=2)) / (root - 1)
        is_valid = (torch.arange(frames.shape[1]) < activation.lengths[:, None]) & sparsity.isfinite().cpu()
        totals = sparsity.cpu().where(is_valid, 0).sum(1)
        self.means.add(activation.layer.name, activation.batch, totals, is_valid.sum(1))

    def compute(self):
        table = ResultTable([SPARSITY])
        for layer, estimate in self.means.compute(SPARSITY.limits).items():
            table.add(SPARSITY.key, estimate, layer=layer)
        return table
