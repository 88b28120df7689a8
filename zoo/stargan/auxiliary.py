"""Two losses that the paper doesn't have. Both come from the target speaker's training speech alone."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from voxlens.datamodules.speech import SpeechData
from voxlens.zoo.conversion.measures import MODULATION_WINDOW, compute_modulation_power
from voxlens.zoo.stargan.matching import Matcher
from voxlens.zoo.stargan.speakers import Speakers

MAX_SPEAKER_FRAMES = 120_000  # for each speaker: ten minutes
MAX_TOTAL_FRAMES = 2_000_000
BANDS = (0, 1, 2, 4, 8, 12, 16, 24, MODULATION_WINDOW // 2)  # edges, in bins of the modulation spectrum


def compute_band_powers(mcep: Tensor) -> Tensor:
    """Map (..., T, M) to (..., M, 1 + bands): each coefficient's variance, then its modulation by band."""
    power = compute_modulation_power(mcep).mean(-3)
    bands = [power[..., low:high].mean(-1) for low, high in pairwise(BANDS)]
    return torch.stack([mcep.var(-2), *bands], -1)


class AuxiliaryLosses:
    """The matching and modulation losses, with the training frames that they search."""

    def __init__(self, data: SpeechData, speakers: Speakers, neighbours: int, device: torch.device) -> None:
        self.table_index, self.std = speakers.table_index, speakers.std
        max_frames = min(MAX_SPEAKER_FRAMES, MAX_TOTAL_FRAMES // len(speakers.trained))
        batcher, speech = data.get_batcher("train"), []
        for speaker in speakers.trained.tolist():
            rows = np.flatnonzero(batcher.speakers == speaker)
            rows = rows[: 1 + np.searchsorted(batcher.lengths[rows].cumsum(), max_frames)]
            frames = torch.cat([batcher[row]["mcep"][0] for row in rows])[:max_frames]
            speech.append((frames - speakers.mean[speaker].cpu()) / speakers.std[speaker].cpu())
        self.matcher = Matcher(speech, speakers.std.mean(0).cpu(), neighbours).to(device)
        crops = self.matcher.frames.unfold(1, 4 * MODULATION_WINDOW, 4 * MODULATION_WINDOW).mT
        self.mean_power = torch.stack([compute_band_powers(speaker_crops).mean(0) for speaker_crops in crops])

    def compute_matching_loss(self, fake: Tensor, real: Tensor, source: Tensor, target: Tensor) -> Tensor:
        """Return (B, T): the distance of `fake` from the target's segments nearest to `real`."""
        matched = self.matcher(real, self.table_index[source], self.table_index[target])
        weight = (self.std[target, None] / self.std[target, None, 1:].mean(2, keepdim=True)).clamp(max=2)
        return ((fake - matched).abs() * weight).mean(2)

    def compute_modulation_loss(self, fake: Tensor, real: Tensor, source: Tensor, target: Tensor) -> Tensor:
        """Return the mean squared log ratio of the speaker-normalized band powers of `fake` and `real`.

        Powers are pooled over the whole batch's examples of each target, on all ranks.
        """
        source, target = self.table_index[source], self.table_index[target]
        powers = (
            compute_band_powers(fake) / self.mean_power[target],
            compute_band_powers(real) / self.mean_power[source],
        )
        local = torch.stack([*powers, torch.ones_like(powers[0])], 1)
        local = local.new_zeros(len(self.mean_power), *local.shape[1:]).index_add(0, target, local)
        pooled = local.detach().clone()
        if torch.distributed.is_initialized():
            torch.distributed.all_reduce(pooled)
            local = local * torch.distributed.get_world_size()  # DDP averages the ranks' gradients.
        fake_power, real_power, count = (pooled + local - local.detach()).unbind(1)
        return (count * ((fake_power + 1e-3) / (real_power + 1e-3)).log().square()).sum() / count.sum()
