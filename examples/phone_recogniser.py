"""A plug-in: torchaudio's Conformer as a frame-wise phone recogniser, on any corpus with phone labels.

voxlens fit --model examples/phone_recogniser.py:PhoneRecogniser --trainer.max_steps 500
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from voxlens.callbacks import Tap
from voxlens.callbacks.probes.acoustics import import_torchaudio
from voxlens.core.measures import Measure
from voxlens.datamodules.batch import Batch, Needs
from voxlens.datamodules.summary import Summary
from voxlens.zoo import register
from voxlens.zoo.base import SpeechModel

HOP = 160
"""Samples per frame."""


@register("phone_recogniser")
class PhoneRecogniser(SpeechModel):
    """Classifies the phone of each frame from log mel energies."""

    phone_tables = ("head.*",)

    def __init__(self, layers: int = 4, units: int = 96, lr: float = 1e-3) -> None:
        super().__init__()
        self.save_hyperparameters()
        # One phone per frame: the most frequent label among its samples.
        self.needs = Needs(("audio", "phones"), crop=100 * HOP, phone_span=HOP)

    def build(self, summary: Summary) -> None:
        torchaudio, units = import_torchaudio(), self.hparams["units"]
        self.mel = torchaudio.transforms.MelSpectrogram(
            summary.features.sample_rate, 3 * HOP, hop_length=HOP, n_mels=40, center=False
        )
        self.embed = nn.Sequential(nn.Linear(40, units), nn.LayerNorm(units))
        self.encoder = torchaudio.models.Conformer(
            units, 4, 2 * units, self.hparams["layers"], 15, use_group_norm=True
        )
        self.head = nn.Linear(units, len(summary.phones))

    def forward(self, audio: Tensor, samples: Tensor) -> Tensor:
        """(B, samples) and (B,) lengths -> (B, frames, phones) logits."""
        # A frame of padding on either side centres each window on the samples that its label covers.
        with torch.autocast(audio.device.type, enabled=False):
            mel = (self.mel(F.pad(audio, (HOP, HOP + -audio.shape[1] % HOP))).mT + 1e-6).log()
        frames = (samples + HOP - 1) // HOP
        max_frames = int(frames.max())  # The Conformer rejects padding beyond the longest row.
        hidden, _ = self.encoder(self.embed(mel[:, :max_frames] / 5), frames)
        return F.pad(self.head(hidden), (0, 0, 0, mel.shape[1] - max_frames))

    def analysis_feed(self, batch: Batch) -> Tensor:
        return self(batch["audio"], batch.mask.sum(1))

    def analysis_taps(self) -> list[Tap]:
        rate = self.summary.features.sample_rate
        return [
            Tap(f"C{n}", layer, unit_axis=2, time_axis=0, hop=HOP / rate, offset=(HOP - 1) / 2 / rate)
            for n, layer in enumerate(self.encoder.conformer_layers, 1)
        ]

    def compute_losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return the loss and accuracy over labelled frames. Phone 0 marks unlabelled frames and padding."""
        logits, phones = self.analysis_feed(batch), batch["phones"]
        labelled_count = (phones > 0).sum().clamp_min(1)
        return {
            "loss": F.cross_entropy(logits.mT, phones, ignore_index=0, reduction="sum") / labelled_count,
            "accuracy": ((logits.argmax(2) == phones) & (phones > 0)).sum() / labelled_count,
        }

    def training_step(self, batch: Batch) -> Tensor:
        # Normalize by the global batch's frame count, so the loss is independent of the device count.
        weight = (batch["phones"] > 0).sum() / (batch.count / HOP)
        loss = self.compute_losses(batch)["loss"] * weight
        self.log_losses({"loss": loss})
        return loss

    def validation_step(self, batch: Batch) -> None:
        self.log_held_out("val", batch)

    def test_step(self, batch: Batch) -> None:
        self.log_held_out("test", batch)

    def log_held_out(self, split: str, batch: Batch) -> None:
        scores = {f"{split}/{name}": value for name, value in self.compute_losses(batch).items()}
        self.log_dict(scores, batch_size=int((batch["phones"] > 0).sum()))

    def measures(self) -> list[Measure]:
        return [
            Measure("val/accuracy", "Frame accuracy", better="higher", limits=(0, 1)),
            Measure("test/accuracy", "Frame accuracy, test", better="higher", limits=(0, 1)),
        ]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.hparams["lr"])
