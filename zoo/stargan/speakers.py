"""Per-speaker normalization, and the choice of a target speaker."""

import torch
from torch import Tensor, nn

from voxlens.core.errors import VoxlensError
from voxlens.datamodules.batch import Batch
from voxlens.datamodules.summary import Summary


class Speakers(nn.Module):
    """The summary's statistics as tensors. They aren't saved, so `--init_from` takes the new corpus's."""

    mean: Tensor
    std: Tensor
    trained: Tensor
    table_index: Tensor

    def __init__(self, summary: Summary) -> None:
        super().__init__()
        if len(summary.voices) < 2:
            raise VoxlensError("StarGAN needs training recordings of two or more speakers.")
        is_trained = torch.tensor([name in summary.voices for name in summary.speakers])
        tables = {"trained": is_trained.nonzero()[:, 0], "table_index": is_trained.cumsum(0) - 1}
        for name in ("mean", "std"):
            rows = torch.tensor([getattr(voice, f"mcep_{name}") for voice in summary.voices.values()])
            # A speaker who is held out whole, as in TIMIT, has no statistics, and gets the others' mean.
            tables[name] = torch.where(is_trained[:, None], rows[tables["table_index"]], rows.mean(0))
        for name, table in tables.items():
            self.register_buffer(name, table, persistent=False)

    def forward(self, batch: Batch) -> Tensor:
        """Return the normalized mel-cepstra (B, T, coefficients), with zeros in the padding."""
        mean, std = self.mean[batch.speaker, None], self.std[batch.speaker, None]
        return (batch["mcep"] - mean) / std * batch.mask[..., None]

    def choose_target(self, speaker: Tensor, draw: Tensor) -> Tensor:
        """Return, for each example, the other training speaker that the random integer `draw` selects."""
        count = len(self.trained)
        return self.trained[(self.table_index[speaker] + 1 + draw % (count - 1)) % count]
