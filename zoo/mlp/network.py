"""The MLP network. Samples are in standard deviations from the training mean."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from voxlens.zoo.fast_paths import FastPathGuard
from voxlens.zoo.onednn import Linear

FRAME = 160
"""Samples."""
INIT_BOUND = 0.05
"""Weights start uniform between this and its negative."""
PHONE_SLOTS = {"context": slice(0, 3), "current": slice(1, 2), "none": slice(0, 0)}
"""Which of the previous, the input and the next frame's phones the network is given."""


class Dense(Linear):
    """A linear layer with uniform initial weights and a zero bias."""

    def reset_parameters(self) -> None:
        nn.init.uniform_(self.weight, -INIT_BOUND, INIT_BOUND)
        nn.init.zeros_(self.bias)


class Perceptron(nn.Module):
    """Two ReLU layers and a linear output, on a frame (..., 160) and three frames' phones (..., 3).

    With `two_branch`, half of the first layer's units see only the frame, and the rest only the phones.
    """

    def __init__(
        self, first: int, second: int, *, phones: int, context: str = "context", two_branch: bool = False
    ) -> None:
        super().__init__()
        self.phone_slice, self.two_branch = PHONE_SLOTS[context], two_branch
        self.slots = self.phone_slice.stop - self.phone_slice.start
        phone_units = first // 2 if two_branch else first
        self.audio = Dense(FRAME, first - phone_units if two_branch else first)
        self.phone_table = nn.Parameter(torch.zeros(phones, self.slots, phone_units)) if self.slots else None
        self.phone_bias = nn.Parameter(torch.zeros(phone_units)) if two_branch else None
        self.h1 = nn.ReLU()
        self.hidden = Dense(first, second)
        self.h2 = nn.ReLU()
        self.output = Dense(second, 1)
        self.original_submodules = list(self.modules())[1:]

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw all three slots, so that a slot's initial weights don't depend on which others are used."""
        if self.phone_table is not None:
            phones, _, units = self.phone_table.shape
            self.phone_table.copy_(
                torch.empty(phones, 3, units).uniform_(-INIT_BOUND, INIT_BOUND)[:, self.phone_slice]
            )

    def embed_phones(self, phones: Tensor) -> Tensor:
        """Return the linear map of the one-hot codes of (..., 3) phones."""
        assert self.phone_table is not None
        table = self.phone_table.flatten(0, 1)
        rows = phones[..., self.phone_slice] * self.slots + torch.arange(self.slots, device=phones.device)
        summed = F.embedding_bag(rows.reshape(-1, self.slots), table, mode="sum").view(*phones.shape[:-1], -1)
        return summed if self.phone_bias is None else summed + self.phone_bias

    def forward(self, frames: Tensor, phones: Tensor | None = None) -> Tensor:
        """Return the sample after each frame, with shape (...,)."""
        x = self.audio(frames)
        if self.slots:
            assert phones is not None, "this network takes phones"
            phone_input = self.embed_phones(phones).to(x.dtype)
            x = torch.cat([x, phone_input], -1) if self.two_branch else x + phone_input
        return self.output(self.h2(self.hidden(self.h1(x))))[..., 0]


GUARD = FastPathGuard([Perceptron, Dense, nn.ReLU])
