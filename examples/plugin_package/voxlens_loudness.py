"""One plug-in of each kind. After `pip install examples/plugin_package`:

voxlens fit --model energy_gru --data takes --data.root DIR
"""

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import nn

from voxlens.callbacks import Tap, Track
from voxlens.datamodules.corpora import Utterance
from voxlens.zoo import Needs


def takes(root):
    """One directory of files named <speaker>_<sentence>."""
    for path in sorted([*root.glob("*.wav"), *root.glob("*.ogg")]):
        speaker, sentence = path.stem.split("_")
        yield Utterance(path.stem, path, speaker, sentence)


def energy(waveform, rate):
    """The log power of every 10 ms: the values, their hop and their offset in seconds."""
    window_size = rate // 100
    frames = waveform[: len(waveform) // window_size * window_size].reshape(-1, window_size)
    return np.log10(np.square(frames).mean(1) + 1e-8), window_size / rate, (window_size - 1) / 2 / rate


class EnergyGRU(LightningModule):
    """Predicts the energy 50 ms ahead."""

    needs = Needs(("energy",), crop=100, clock="frames")

    def __init__(self, units: int = 16):
        super().__init__()
        self.gru, self.head = nn.GRU(1, units, num_layers=2, batch_first=True), nn.Linear(units, 1)

    def forward(self, energy):
        return self.head(self.gru(energy[..., None])[0])[..., 0]

    def compute_loss(self, batch):
        return (self(batch["energy"][:, :-10]) - batch["energy"][:, 10:])[batch.mask[:, 10:]].square().mean()

    def training_step(self, batch):
        return self.compute_loss(batch)

    def validation_step(self, batch):
        self.log("val_loss", self.compute_loss(batch), batch_size=round(batch.count))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2)

    def analysis_taps(self):
        return [Tap("gru", self.gru, hop=0.005)]


def rv(x, y):
    """RV coefficient.

    The cosine between the two layers' matrices of inner products.
    """
    x, y = x - x.mean(0), y - y.mean(0)
    return np.square(x.T @ y).sum() / np.linalg.norm(x.T @ x) / np.linalg.norm(y.T @ y)


def loudness(contents):
    """The log power of every 20 ms."""
    if (audio := contents.waveform) is None:
        return None
    window_size = round(0.02 / audio.hop)
    power = audio.values.unfold(1, window_size, window_size).square().mean(2)
    return Track(
        (power + 1e-10).log(), window_size * audio.hop, audio.offset + (window_size - 1) / 2 * audio.hop
    )
