"""8-bit mu-law companding."""

__lazy_modules__ = ["torchaudio.functional"]

import math

import torch
from torch import Tensor
from torchaudio.functional import mu_law_encoding

LEVELS = 256
MU = LEVELS - 1
SILENCE = LEVELS // 2
"""The code of a zero sample."""


def encode(audio: Tensor) -> Tensor:
    """Return codes 0 to 255, uniform in sign(x) ln(1 + mu |x|) / ln(1 + mu). x is clipped to [-1, 1]."""
    return mu_law_encoding(audio.float().clamp(-1, 1), LEVELS)


def decode(codes: Tensor) -> Tensor:
    """Return the amplitude of each code. torchaudio's inverse rounds differently, since it has no expm1."""
    companded = codes.float() * 2 / MU - 1
    return companded.sign() * torch.expm1(companded.abs() * math.log1p(MU)) / MU
