"""The scores of log-mel frames, as the baseline that needs no network."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from voxlens.callbacks.activations import ActivationExtractor, Contract
from voxlens.callbacks.probes.prober import Prober, Reading
from voxlens.core.contract import Tap
from voxlens.core.fitted_probes import BASELINE
from voxlens.datamodules.mel import MEL_HOP, log_mel

TARGETS_WITHOUT_BASELINE = ("mel", "mfcc", "cca_mel", "wideband", "narrowband", "waveform", "next_sample")
"""These are spectra themselves, or need the phase, which a log-mel frame lacks."""


class LogMel(nn.Module):
    """Maps (rows, samples) audio to (rows, frames, 80) log-mel energies."""

    def __init__(self, sample_rate: int) -> None:
        super().__init__()
        self.sample_rate = sample_rate

    def forward(self, audio: Tensor) -> Tensor:
        return torch.stack([torch.from_numpy(log_mel(row.numpy(), self.sample_rate)) for row in audio])


def score_log_mel(prober: Prober, names: Sequence[str], positions: int, max_units: int) -> list[Reading]:
    """Score the prober's targets with these `names` on log-mel frames, with the same speech and splits.

    The result is empty unless every batch has its waveform.
    """
    batches = prober.extractor.batches
    waveforms = [batch.contents.waveform for batch in batches if batch.contents.waveform is not None]
    excluded = set(filter(prober.has_built_in, TARGETS_WITHOUT_BASELINE))
    targets = [prober.targets[name] for name in names if name not in excluded]
    if not targets or len(waveforms) < len(batches):
        return []
    module = LogMel(round(1 / waveforms[0].hop))
    tap = Tap(BASELINE, module, unit_axis=2, time_axis=1, hop=MEL_HOP, offset=waveforms[0].offset)
    data = [(waveform.values.flatten(1), index) for index, waveform in enumerate(waveforms)]
    extractor = ActivationExtractor(
        module, Contract([tap], data, contents=lambda batch: batches[batch[1]].contents)
    )
    extractor.is_quiet = True
    baseline_prober = Prober(extractor, targets, positions, max_units, prober.ridge)
    keeper = baseline_prober.create_consumer()
    extractor.capture([keeper])
    return baseline_prober.read(keeper.gather())
