"""Spectrograms that a layer's probe reconstructs, for an utterance that it wasn't fitted on."""

import math

import numpy as np
import torch
from torch import Tensor

from voxlens.callbacks.activations import LayerSample, ModelAtWeights
from voxlens.callbacks.probes.analysis import ProbeAnalysis
from voxlens.callbacks.probes.labels import interpolate_track
from voxlens.callbacks.probes.prober import Reading
from voxlens.callbacks.probes.rows import project
from voxlens.callbacks.waveform.base import ProbeExtension
from voxlens.core.contract import Track
from voxlens.core.results import ResultTable

SPECTRA = ("wideband", "narrowband")
EXCERPT_SECONDS = 1.0


class SpectrogramReconstruction(ProbeExtension):
    """Applies the spectrum probes of one layer. It must be computed after `probes`.

    Args:
        probes: The analysis that fits the probes.
        layer: The layer's name. The default is the one with the lowest divergence at the trained weights.

    Attributes:
        arrays: On rank 0, `layer` and, for each spectrum, `<spectrum>_seconds`, `<spectrum>_target` and
            `<spectrum>_<condition>`. Magnitudes are (frames, bins), in dB.
    """

    def __init__(self, probes: ProbeAnalysis, layer: str | None = None) -> None:
        super().__init__(probes)
        self.layer = layer
        self.arrays: dict[str, np.ndarray] = {}

    def compute(self) -> ResultTable:
        readings = [
            reading for reading in self.probes.readings if reading.target in SPECTRA and reading.probe
        ]
        if self.layer is None and readings:
            self.layer = min(readings, key=lambda r: (r.target != "narrowband", r.score.value)).layer
        readings = [reading for reading in readings if reading.layer == self.layer]
        if self.extractor.ranks.broadcast(bool(readings)):
            with self.extractor.use_weights() as network:
                for reading in readings:
                    parts = self._reconstruct(network, reading, self.probes.frame_positions[reading.layer])
                    self.arrays["layer"] = np.array(self.layer)
                    for name, values in zip(
                        ("seconds", "target", self.context.condition), parts, strict=True
                    ):
                        self.arrays[f"{reading.target}_{name}"] = values.float().numpy()
        return ResultTable()

    def _reconstruct(
        self, network: ModelAtWeights, reading: Reading, sample: LayerSample
    ) -> tuple[Tensor, ...]:
        """Return the times, true magnitudes and reconstructed ones of an utterance's loudest excerpt."""
        prober, layer, first_rows = self.prober, sample.layer, self.prober.plan.first_example
        task = prober.get_task(reading.target, sample)
        example = sample.example[task.rows[task.problem.folds == 0]].mode().values
        batch = self.extractor.batches[int(torch.searchsorted(first_rows, example, right=True)) - 1]
        row, track = int(example - first_rows[batch.index]), prober.compute_values(reading.target, batch)
        assert isinstance(track, Track) and layer.tap.hop is not None and reading.probe is not None
        stride, outputs = max(1, round(2 * track.hop / layer.tap.hop)), []
        network.stream(
            batch, lambda a: outputs.append(a.values[row, : a.lengths[row] : stride].cpu().clone()), [layer]
        )
        x = project(outputs[0].flatten(1).float(), prober.plan.widths[layer.name])
        times = layer.tap.offset + torch.arange(len(x)).double() * stride * layer.tap.hop
        expected = interpolate_track(track, torch.full((len(x),), row), times, None, False)
        frame_count = min(len(x), round(EXCERPT_SECONDS / (stride * layer.tap.hop)))
        start = int(expected.nan_to_num().sum(1).unfold(0, frame_count, 1).sum(1).argmax())
        excerpt = slice(start, start + frame_count)
        return times[excerpt], 20 * expected[excerpt].log10(), 20 / math.log(10) * reading.probe(x[excerpt])
