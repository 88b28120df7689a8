"""WaveNet's baseline: a bigram model of mu-law codes, counted on the training speech."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from voxlens.datamodules.speech import SpeechData
from voxlens.zoo.wavenet import mulaw

MAX_SAMPLES = 2**22
"""The approximate limit on the number of training samples that are counted."""


def _encode_bigrams(audio: Tensor) -> Tensor:
    """Map (B, T) audio to the index of each (previous code, code) pair. Silence precedes the first sample."""
    codes = F.pad(mulaw.encode(audio), (1, 0), value=mulaw.SILENCE)
    return codes[:, :-1] * mulaw.LEVELS + codes[:, 1:]


def fit_bigram_table(data: SpeechData) -> Tensor:
    """Return -ln p(code | previous code) for each bigram index."""
    train = data.get_batcher("train", ["audio"])
    counts = torch.full((mulaw.LEVELS**2,), 1 / mulaw.LEVELS)  # Additive smoothing.
    for row in range(0, len(train), math.ceil(train.lengths.sum() / MAX_SAMPLES)):
        counts += _encode_bigrams(train[row]["audio"])[0].bincount(minlength=len(counts))
    return -F.normalize(counts.view(mulaw.LEVELS, -1), 1).log().flatten()


def compute_bigram_nll(table: Tensor, audio: Tensor) -> Tensor:
    """Return the (B, T) negative log-likelihood of each sample under `table`."""
    return table.to(audio.device)[_encode_bigrams(audio)]
