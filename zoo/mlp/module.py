"""The phone-conditioned MLP's training, analysis and synthesis."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from voxlens.core.contract import Tap
from voxlens.core.errors import VoxlensError
from voxlens.core.measures import Measure
from voxlens.core.scoring import Scorer
from voxlens.datamodules.batch import Batch, Needs, Stream
from voxlens.datamodules.linear_prediction import fit_linear_predictor
from voxlens.datamodules.speech import SpeechData
from voxlens.datamodules.summary import Summary
from voxlens.datamodules.utterance import Split
from voxlens.zoo.base import SpeechModel
from voxlens.zoo.gaps import Difference, describe_loss, log_gap
from voxlens.zoo.mlp.generation import filter_telephone_band, get_frame_phones, synthesize
from voxlens.zoo.mlp.network import FRAME, Perceptron
from voxlens.zoo.registry import register
from voxlens.zoo.schedule import Decay, check_schedule, set_learning_rate
from voxlens.zoo.settings import describe_departures, require_positive
from voxlens.zoo.synthesis import get_validation_phones, make_phone_track

TARGET_INDEX = 2 * FRAME
"""A window is the previous, the input and the next frame. The target is the next frame's first sample."""
DEFAULT_NOISE = (0.01, 0.05, 0.1, 0.5, 1.0, 2.0, 5.0, 10.0)
ANALYSIS_HOP = 40
"""Samples."""
MAX_BASELINE_SAMPLES = 2**24
"""The approximate limit on the training samples that the linear predictor is fitted on."""
MAX_BATCH_WINDOWS = 2048
MSE = Measure(
    "mse",
    "MSE",
    better="lower",
    limits=(0, math.inf),
    method="The mean squared error of the next sample, divided by the training audio's variance.",
)


@register("mlp")
class MLP(SpeechModel):
    """A perceptron that predicts the next sample from a frame of 160 and its phones."""

    monitor = "val/mse"
    phone_tables = ("network.phone_table",)
    linear_taps: Tensor
    held_out_mse: Tensor
    """From the latest validation, and 0 before the first."""

    def __init__(
        self,
        phones: Literal["context", "current", "none"] = "context",
        first_units: int = 500,
        second_units: int = 100,
        two_branch: bool = False,
        stride: int = 160,
        val_stride: int = 160,
        optimiser: Literal["sgd", "adam"] = "sgd",
        lr: float = 0.01,
        warmup: int = 0,
        decay: Decay = None,
    ) -> None:
        """Store the settings. The defaults are the blog post's.

        Args:
            phones: Those of the previous, the input and the next frame; only the input frame's; or none.
            first_units: ReLU units in H1.
            second_units: ReLU units in H2.
            two_branch: Give half of H1 to the frame and half to the phones.
            stride: Samples between training windows, and between test windows. At 160, frames don't overlap.
            val_stride: Samples between validation windows.
            optimiser: Plain SGD, or Adam.
            lr: The peak learning rate.
            warmup: Steps over which the rate rises from zero.
            decay: The two steps between which the rate falls to a fiftieth. It is constant by default.
        """
        super().__init__()
        self.save_hyperparameters()
        require_positive(
            first_units=first_units, second_units=second_units, stride=stride, val_stride=val_stride
        )
        check_schedule(lr, warmup, decay)
        if two_branch and (phones == "none" or first_units < 2):
            raise VoxlensError("--model.two_branch needs phones, and 2 or more --model.first_units.")
        streams: tuple[Stream, ...] = ("audio",) if phones == "none" else ("audio", "phones")
        self.needs = Needs(streams, crop=3 * FRAME, stride=stride, phone_span=FRAME)

    def build(self, summary: Summary) -> None:
        h = self.hparams
        sizes = h["first_units"], h["second_units"]
        self.network = Perceptron(
            *sizes, phones=len(summary.phones), context=h["phones"], two_branch=h["two_branch"]
        )
        self.register_buffer("linear_taps", torch.zeros(FRAME))
        self.register_buffer("held_out_mse", torch.zeros(()))
        self._differences: list[Difference] = []

    def forward(self, frames: Tensor, phones: Tensor | None = None) -> Tensor:
        """Return the sample after each normalized frame (..., 160), given three frames' phones (..., 3)."""
        return self.network(frames, phones)

    def normalize(self, audio: Tensor) -> Tensor:
        return (audio - self.summary.audio_mean) / self.summary.audio_std

    def make_examples(self, windows: Batch) -> tuple[Tensor, Tensor]:
        """Return the normalized input frames (B, 160) and targets (B,)."""
        samples = self.normalize(windows["audio"][:, FRAME : TARGET_INDEX + 1])
        return samples[:, :-1], samples[:, -1]

    def training_step(self, batch: Batch) -> Tensor:
        set_learning_rate(
            self.trainer.optimizers[0], self.global_step, self.hparams["warmup"], self.hparams["decay"]
        )
        frames, targets = self.make_examples(batch)
        errors = (self(frames, batch.phones) - targets) * batch.mask[:, TARGET_INDEX]
        mse = errors.square().mean()
        self.log_losses({"mse": mse})
        return mse

    def configure_optimizers(self) -> torch.optim.Optimizer:
        optimizer_class = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[self.hparams["optimiser"]]
        return optimizer_class(self.parameters(), lr=self.hparams["lr"], foreach=True)

    def on_fit_start(self) -> None:
        train = self.data.get_batcher("train", ["audio"])
        rows = range(0, len(train), math.ceil(train.lengths.sum() / MAX_BASELINE_SAMPLES))
        self.linear_taps.copy_(
            fit_linear_predictor((self.normalize(train[r]["audio"][0]) for r in rows), FRAME).flip(0)
        )

    def validation_step(self, batch: Batch) -> None:
        self._evaluate(batch, "val", self.hparams["val_stride"])

    def test_step(self, batch: Batch) -> None:
        self._evaluate(batch, "test", self.hparams["stride"])

    def _evaluate(self, utterance: Batch, split: Split, stride: int) -> None:
        # Cut afresh, since a whole utterance has phones only for frames that start at multiples of 160.
        batcher = self.data.get_batcher(split)
        (row,) = np.flatnonzero(batcher.ids == utterance.ids[0])
        starts = np.arange(0, batcher.lengths[row] - 3 * FRAME + 1, stride)
        keys = [f"{split}/{name}" for name in ("mse", "mse_last_sample", "mse_linear")]
        if len(starts) and not utterance.is_mine:
            for key in keys:
                self.log_mean(key)
            return
        for first in range(0, len(starts), MAX_BATCH_WINDOWS):
            offsets = starts[first : first + MAX_BATCH_WINDOWS]
            windows = batcher.cut(np.full(len(offsets), row), offsets, 3 * FRAME)
            windows = self.transfer_batch_to_device(windows, self.device, 0)
            frames, targets = self.make_examples(windows)
            predictions = self(frames, windows.phones), frames[:, -1], frames @ self.linear_taps
            errors = [(predicted - targets).square().mean() for predicted in predictions]
            for key, error in zip(keys, errors, strict=True):
                self.log_mean(key, error, len(targets))
            self._differences.append((int(utterance.sentence), float(errors[0] - errors[2]), len(targets)))

    def on_test_epoch_end(self) -> None:
        log_gap(self, "test/mse", self._differences)

    def on_validation_epoch_end(self) -> None:
        log_gap(self, "val/mse", self._differences)
        if not self.trainer.sanity_checking and "val/mse" in self.trainer.callback_metrics:
            self.held_out_mse.copy_(self.trainer.callback_metrics["val/mse"])

    def measures(self) -> list[Measure]:
        return describe_loss(MSE, {"linear": "Linear prediction", "last_sample": "Last sample, repeated"})

    def departures(self) -> list[str]:
        return describe_departures(MLP, self.hparams)

    def analysis_taps(self) -> list[Tap]:
        period = 1 / self.summary.features.sample_rate
        hop, offset, field = ANALYSIS_HOP * period, (FRAME - 1) * period, FRAME * period
        tap = partial(Tap, unit_axis=2, time_axis=1, hop=hop, offset=offset, receptive_field=field)
        first_weights = "network.audio.*", "network.phone_*"
        return [
            tap("H1", self.network.h1, about="the first ReLU layer", weights=first_weights),
            tap("H2", self.network.h2, about="the second ReLU layer", weights=("network.hidden.*",)),
        ]

    def analysis_feed(self, batch: Batch) -> Tensor:
        """Run a frame every 40 samples, each with the phones of the nearest labeled frames."""
        audio = self.normalize(batch["audio"])
        frames = F.pad(audio, (0, max(FRAME - audio.shape[1], 0))).unfold(1, FRAME, ANALYSIS_HOP)
        if not self.network.slots:
            return self(frames)
        nearest = (torch.arange(frames.shape[1], device=audio.device) * ANALYSIS_HOP + FRAME // 2) // FRAME
        neighbors = nearest[:, None] + torch.arange(-1, 2, device=audio.device)
        return self(frames, batch["phones"][:, neighbors.clamp(0, batch["phones"].shape[1] - 1)])

    def analysis_scorer(self, data: SpeechData) -> Scorer:
        def compute_error(batch: Batch) -> tuple[float, float]:
            targets = self.normalize(batch["audio"][0, FRAME::ANALYSIS_HOP])
            errors = self.analysis_feed(batch)[0, : len(targets)] - targets
            return float(errors.square().sum()), len(targets)

        return Scorer(MSE, compute_error)

    def generate(
        self,
        *,
        seconds: float | None = None,
        phones: np.ndarray | None = None,
        seed: int = 0,
        noise: Sequence[float] = DEFAULT_NOISE,
        band_pass: bool = True,
    ) -> dict[str, np.ndarray]:
        """Return a waveform for each multiplier in `noise`, which scales the RMS validation error.

        Args:
            seconds: How much to generate. By default, all of the phones, or else 3.
            phones: An index into `summary.phones` for each sample.
            seed: The same seed gives the same audio.
            noise: Multiples of the held-out RMS error, each of which gives a waveform.
            band_pass: Keep 300 to 4000 Hz.
        """
        if not len(noise) or not all(0 <= multiplier <= 1e6 for multiplier in noise):
            raise VoxlensError("--noise takes one or more multipliers from 0 to 1e6.")
        if not self.held_out_mse and any(noise):
            raise VoxlensError("--noise scales the validation error, but this model was never validated.")
        rate, mean, std = self.summary.features.sample_rate, self.summary.audio_mean, self.summary.audio_std
        track = make_phone_track(phones, seconds, rate, conditioned=bool(self.network.slots))
        deviations = [multiplier * math.sqrt(self.held_out_mse) for multiplier in noise]
        full_scale = ((-1 - mean) / std, (1 - mean) / std)
        y = synthesize(self.network, get_frame_phones(track), deviations, full_scale, seed) * std + mean
        y = filter_telephone_band(y, rate) if band_pass else y
        return {
            f"noise-{multiplier:g}": row.astype(np.float32) for multiplier, row in zip(noise, y, strict=True)
        }

    def samples(self, data: SpeechData) -> dict[str, np.ndarray]:
        phones = get_validation_phones(data) if self.network.slots else None
        return self.generate(seconds=1.0, phones=phones, noise=(1.0, 5.0) if self.held_out_mse else (0.0,))
