"""WaveNet's training, analysis and synthesis."""

import math
from contextlib import suppress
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
from voxlens.datamodules.speech import SpeechData
from voxlens.datamodules.summary import Summary
from voxlens.zoo.base import SpeechModel
from voxlens.zoo.gaps import Difference, describe_loss, log_gap
from voxlens.zoo.registry import register
from voxlens.zoo.schedule import Decay, check_schedule, set_learning_rate
from voxlens.zoo.settings import describe_departures, require_positive
from voxlens.zoo.synthesis import get_validation_phones, make_phone_track
from voxlens.zoo.wavenet import mulaw
from voxlens.zoo.wavenet.baseline import compute_bigram_nll, fit_bigram_table
from voxlens.zoo.wavenet.network import WaveNetNetwork

MAX_CHUNK_SAMPLES = 2**16
"""Longer held-out utterances are scored in chunks, each with its full context."""
NLL = Measure(
    "nll",
    "NLL",
    unit="nats",
    better="lower",
    limits=(0, math.inf),
    method="The negative log-likelihood of each 8-bit mu-law sample. A uniform guess scores 5.55 nats.",
)


@register("wavenet")
class WaveNet(SpeechModel):
    """WaveNet: predicts each 8-bit mu-law sample from those before it."""

    monitor = "val/nll"
    excerpt_seconds = 0.5
    speaker_tables = ("network.layers.*.tables.speaker",)
    phone_tables = ("network.layers.*.tables.phone",)

    def __init__(
        self,
        blocks: int = 5,
        layers_per_block: int = 10,
        units: int = 64,
        skip_units: int = 64,
        condition: Literal["none", "phones", "speaker", "both"] = "none",
        smooth_start: bool = False,
        crop: int = 16000,
        lr: float = 1e-3,
        beta2: float = 0.999,
        warmup: int = 0,
        decay: Decay = None,
    ) -> None:
        """Store the settings. The defaults are the paper's.

        Args:
            blocks: How many times the dilations repeat.
            layers_per_block: Their dilations are 1, 2, 4 and so on.
            units: The width of the residual stream, and of each filter and gate.
            skip_units: The width of the skip sum, and of the layer that follows it.
            condition: The conditioning inputs of the filters and gates.
            smooth_start: Begin with similar input and output weights for neighbouring mu-law codes.
            crop: Samples in a training example.
            lr: Adam's peak learning rate.
            beta2: The decay of Adam's mean squared gradient.
            warmup: Steps over which the rate rises from zero.
            decay: The two steps between which the rate falls to a fiftieth. It is constant by default.
        """
        super().__init__()
        self.save_hyperparameters()
        require_positive(
            blocks=blocks, layers_per_block=layers_per_block, units=units, skip_units=skip_units, crop=crop
        )
        check_schedule(lr, warmup, decay)
        if layers_per_block > 16:
            raise VoxlensError("--model.layers_per_block can be 16 at most. For depth, add --model.blocks.")
        streams: tuple[Stream, ...] = ("audio", "phones") if condition in ("phones", "both") else ("audio",)
        self.needs = Needs(streams, crop)

    def build(self, summary: Summary) -> None:
        h = self.hparams
        phones = len(summary.phones) if "phones" in self.needs.streams else 0
        speakers = len(summary.speakers) if h["condition"] in ("speaker", "both") else 0
        sizes = h["blocks"], h["layers_per_block"], h["units"], h["skip_units"]
        self.network = WaveNetNetwork(
            *sizes, phones=phones, speakers=speakers, smooth_start=h["smooth_start"]
        )
        self._differences: list[Difference] = []

    def forward(self, audio: Tensor, phones: Tensor | None = None, speaker: Tensor | None = None) -> Tensor:
        """Return (B, T, 256) logits of the code after each sample of `audio` (B, T), labeled by `phones`."""
        return self.network(mulaw.encode(audio), _shift_phones(phones), speaker)

    def compute_nll(self, batch: Batch, start: int = 0, stop: int | None = None) -> Tensor:
        """Return -ln p(x[t] | x[:t], c[t]) for t from `start` to `stop`. Silence precedes x."""
        codes = F.pad(mulaw.encode(batch["audio"][:, :stop]), (1, 0), value=mulaw.SILENCE)
        first = max(start + 1 - self.network.receptive_fields[-1], 0)
        phones = None if batch.phones is None else batch.phones[:, first:stop]
        logits = self.network(codes[:, first:-1], phones, batch.speaker)[:, start - first :]
        targets = codes[:, start + 1 :]
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none").view(targets.shape)

    def training_step(self, batch: Batch) -> Tensor:
        set_learning_rate(
            self.trainer.optimizers[0], self.global_step, self.hparams["warmup"], self.hparams["decay"]
        )
        nll = batch.mean(self.compute_nll(batch))
        self.log_losses({"nll": nll})
        return nll

    def configure_optimizers(self) -> torch.optim.Optimizer:
        clip_value = None  # Lightning can't clip for a fused optimiser.
        with suppress(RuntimeError):  # There may be no Trainer.
            clip_value = self.trainer.gradient_clip_val
        return torch.optim.Adam(
            self.parameters(), self.hparams["lr"], (0.9, self.hparams["beta2"]), fused=not clip_value
        )

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self._bigram_table = fit_bigram_table(self.data) if isinstance(self.data, SpeechData) else None

    def validation_step(self, batch: Batch) -> None:
        self._evaluate(batch, "val/nll")

    def test_step(self, batch: Batch) -> None:
        self._evaluate(batch, "test/nll")

    def _evaluate(self, batch: Batch, key: str) -> None:
        if not batch.is_mine:
            for metric_key in (key, f"{key}_pairs") if self._bigram_table is not None else (key,):
                self.log_mean(metric_key)
            return
        nll = self._compute_mean_nll(batch)
        self.log_mean(key, nll, round(batch.count))
        if self._bigram_table is not None:
            baseline = batch.mean(compute_bigram_nll(self._bigram_table, batch["audio"]))
            self.log_mean(f"{key}_pairs", baseline, round(batch.count))
            self._differences.append((int(batch.sentence), float(nll - baseline), batch.count))

    def on_validation_epoch_end(self) -> None:
        log_gap(self, "val/nll", self._differences)

    def on_test_epoch_end(self) -> None:
        log_gap(self, "test/nll", self._differences)

    def _compute_mean_nll(self, batch: Batch) -> Tensor:
        starts = range(0, batch.mask.shape[1], MAX_CHUNK_SAMPLES)
        return batch.mean(
            torch.cat([self.compute_nll(batch, start, start + MAX_CHUNK_SAMPLES) for start in starts], 1)
        )

    def measures(self) -> list[Measure]:
        return describe_loss(NLL, {"pairs": "Counts of sample pairs"})

    def departures(self) -> list[str]:
        return describe_departures(WaveNet, self.hparams)

    def analysis_taps(self) -> list[Tap]:
        return self._make_taps({"stream": ""})

    def analysis_unit_taps(self) -> list[Tap]:
        """Return each layer's filter and gate, before their nonlinearities."""
        return self._make_taps({"filter": ".filter", "gate": ".gate"})

    def _make_taps(self, suffixes: dict[str, str]) -> list[Tap]:
        network = self.network
        hop, block = 1 / self.summary.features.sample_rate, self.hparams["layers_per_block"]
        return [
            Tap(
                f"L{n + 1}{suffix}",
                getattr(layer, part),
                unit_axis=2,
                time_axis=1,
                hop=hop,
                group=f"block{n // block + 1}",
                receptive_field=field * hop,
                about=f"a gated layer's {'residual stream' if part == 'stream' else part}",
            )
            for n, (layer, field) in enumerate(zip(network.layers, network.receptive_fields, strict=True))
            for part, suffix in suffixes.items()
        ]

    def analysis_feed(self, batch: Batch) -> Tensor:
        return self(batch["audio"], batch.phones, batch.speaker)

    def analysis_scorer(self, data: SpeechData) -> Scorer:
        return Scorer(NLL, lambda batch: (float(self._compute_mean_nll(batch)) * batch.count, batch.count))

    def analysis_references(self, batch: Batch) -> dict[str, Tensor]:
        """Return (B, samples): the mu-law round trip of the input, and the expected next sample."""
        audio = batch["audio"]
        amplitudes = mulaw.decode(torch.arange(mulaw.LEVELS, device=audio.device))
        return {
            "quantisation": mulaw.decode(mulaw.encode(audio)),
            "model_output": self(audio, batch.phones, batch.speaker).softmax(-1) @ amplitudes,
        }

    def generate(
        self,
        *,
        seconds: float | None = None,
        phones: np.ndarray | None = None,
        seed: int = 0,
        temperature: float = 1.0,
        prompt: np.ndarray | None = None,
        speaker: str | None = None,
    ) -> np.ndarray:
        """Return `prompt` after mu-law quantization, followed by `seconds` of new samples.

        Args:
            seconds: How much to generate. By default, all of the phones, or else 3.
            phones: An index into `summary.phones` for each sample, from the start of the prompt.
            seed: The same seed gives the same audio.
            temperature: Divides the logits. At 0, each sample is the likeliest.
            prompt: A recording to continue.
            speaker: The voice, for a model that is conditioned on it.
        """
        from voxlens.zoo.wavenet.generation import sample  # numba is slow to import

        if not 0 <= temperature < math.inf:
            raise VoxlensError(f"--temperature must be 0 or more, not {temperature:g}.")
        network, rate = self.network, self.summary.features.sample_rate
        prompt_codes = mulaw.encode(torch.tensor([] if prompt is None else prompt)).numpy()
        if phones is not None and len(phones) <= len(prompt_codes):
            raise VoxlensError("--phones must label the prompt and what follows, but ends within the prompt.")
        new_phones = make_phone_track(
            None if phones is None else phones[len(prompt_codes) :], seconds, rate, network.phones > 0
        )
        track = new_phones if phones is None else phones[: len(prompt_codes) + len(new_phones)]
        context = np.concatenate([[mulaw.SILENCE], prompt_codes])[-network.receptive_fields[-1] :]
        track, index = track[-(len(context) - 1 + len(new_phones)) :], self._get_speaker_index(speaker)
        codes = sample(
            network, context, len(new_phones), seed=seed, temperature=temperature, phones=track, speaker=index
        )
        return mulaw.decode(torch.from_numpy(np.concatenate([prompt_codes, codes[len(context) :]]))).numpy()

    def _get_speaker_index(self, name: str | None) -> int:
        if name is not None and not self.network.speakers:
            raise VoxlensError("This model has no speaker conditioning, so it takes no --speaker.")
        if name is None and self.network.speakers > 1:
            raise VoxlensError(f"Choose a voice with --speaker: {', '.join(self.summary.speakers)}.")
        return 0 if name is None else self.summary.get_speaker_index(name)

    def samples(self, data: SpeechData) -> dict[str, np.ndarray]:
        from voxlens.zoo.wavenet.generation import can_use_kernel  # numba is slow to import

        phones = get_validation_phones(data) if self.network.phones else None
        speaker = self.summary.speakers[0] if self.network.speakers else None
        seconds = 1.0 if can_use_kernel(self.network) else 0.05  # The plain code samples far more slowly.
        return {"generated": self.generate(seconds=seconds, phones=phones, speaker=speaker)}


def _shift_phones(phones: Tensor | None) -> Tensor | None:
    """Shift `phones` left, so that each position has the phone of the sample that it predicts."""
    return None if phones is None else torch.cat([phones[:, 1:], phones[:, -1:]], 1)
