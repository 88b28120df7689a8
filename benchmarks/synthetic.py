"""Batches of synthetic vowels with all their labels, made without audio files or WORLD."""

import math
from dataclasses import dataclass

import torch

from voxlens.core.contract import Contents, DataRequirement, Segment, Track
from voxlens.datamodules.batch import Batch, Needs
from voxlens.datamodules.summary import Features, Summary, Voice

SAMPLE_RATE, FRAME_SAMPLES, HARMONICS, COEFFICIENTS = 16000, 80, 12, 36
PHONE_FRAMES = 16
SPEAKERS, PHONES = list("abcd"), ["unlabelled", *"aeiouy"]
VOICE = Voice([0.0] * COEFFICIENTS, [1.0] * COEFFICIENTS, 5.0, 0.2)
SUMMARY = Summary(
    Features(SAMPLE_RATE), SPEAKERS, PHONES, audio_std=0.1, voices=dict.fromkeys(SPEAKERS, VOICE)
)


def make_batch(needs: Needs, batch_size: int, seconds: float, batch_index: int = 0) -> Batch:
    """Make a batch seeded by `batch_index`. The speaker sets the F0, and the phone the harmonics."""
    table_generator = torch.Generator().manual_seed(0)
    generator = torch.Generator().manual_seed(1 + batch_index)
    frames = round(seconds * SAMPLE_RATE / FRAME_SAMPLES)
    utterance = batch_index * batch_size + torch.arange(batch_size)
    speaker = utterance % len(SPEAKERS)
    phone_sequences = torch.randint(
        1, len(PHONES), (batch_size, math.ceil(frames / PHONE_FRAMES)), generator=generator
    )
    phones = phone_sequences.repeat_interleave(PHONE_FRAMES, 1)[:, :frames]
    f0_contour = torch.randn(batch_size, frames, generator=generator).cumsum(1).div(10).sin()
    f0 = (100 + 35 * speaker[:, None]) * (1 + 0.15 * f0_contour)
    phase = (2 * math.pi / SAMPLE_RATE * f0).repeat_interleave(FRAME_SAMPLES, 1).cumsum(1)
    amplitudes = torch.rand(len(PHONES), HARMONICS, generator=table_generator)[phones].repeat_interleave(
        FRAME_SAMPLES, 1
    )
    audio = (amplitudes * (phase[..., None] * torch.arange(1, HARMONICS + 1)).sin()).mean(2)
    audio += 0.01 * torch.randn(audio.shape, generator=generator)
    envelopes = torch.randn(len(PHONES), COEFFICIENTS, generator=table_generator)[phones]
    mcep = envelopes + 0.2 * speaker[:, None, None] + 0.5 * torch.randn(envelopes.shape, generator=generator)

    phone_seconds = PHONE_FRAMES * FRAME_SAMPLES / SAMPLE_RATE
    samples_per_position = FRAME_SAMPLES if needs.clock == "frames" else 1
    segments = [
        [
            Segment(index * phone_seconds, min((index + 1) * phone_seconds, seconds), PHONES[code])
            for index, code in enumerate(row)
        ]
        for row in phone_sequences.tolist()
    ]
    labels = {
        "f0": Track(f0, FRAME_SAMPLES / SAMPLE_RATE),
        "phone": Track(phones - 1, FRAME_SAMPLES / SAMPLE_RATE),
    }
    mask = torch.ones(batch_size, frames * FRAME_SAMPLES // samples_per_position, dtype=torch.bool)
    return Batch(
        ids=tuple(map(str, utterance.tolist())),
        speaker=speaker,
        sentence=utterance,
        mask=mask,
        draw=utterance,
        count=mask.numel(),
        hop=samples_per_position / SAMPLE_RATE,
        sample_rate=SAMPLE_RATE,
        audio=audio,
        mcep=mcep if "mcep" in needs.streams else None,
        phones=phones.repeat_interleave(FRAME_SAMPLES // samples_per_position, 1)[:, :: needs.phone_span],
        phone_span=needs.phone_span,
        texts=("",) * batch_size,
        annotations=lambda: Contents(labels=labels, segments={"phone": segments}),
    )


@dataclass
class SyntheticSupply:
    """Generates the amount of speech that an analysis requests, in batches of four excerpts."""

    needs: Needs
    seconds: float
    max_batches: int

    def take(self, amount: DataRequirement) -> list[Batch]:
        count = math.ceil(max(amount.seconds / self.seconds, amount.utterances) / 4)
        return [
            make_batch(self.needs, 4, self.seconds, 1 + index)
            for index in range(min(count, self.max_batches))
        ]
