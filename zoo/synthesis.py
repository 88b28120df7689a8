"""Helpers for the models that generate speech."""

import numpy as np

from voxlens.core.errors import VoxlensError
from voxlens.datamodules.speech import SpeechData

DEFAULT_SECONDS = 3.0
MAX_SECONDS = 3600


def make_phone_track(
    phones: np.ndarray | None, seconds: float | None, rate: int, conditioned: bool
) -> np.ndarray:
    """Return each new sample's phone index: `phones` cut at `seconds`, or zeros if unconditioned."""
    if seconds is not None and not 1 / rate <= seconds <= MAX_SECONDS:
        raise VoxlensError(f"--seconds must be from one sample to {MAX_SECONDS}, not {seconds:g}.")
    if not conditioned:
        if phones is not None:
            raise VoxlensError("This model was trained without phones, so it can't follow --phones.")
        return np.zeros(round((seconds or DEFAULT_SECONDS) * rate), np.int16)
    if phones is None or not len(phones):
        raise VoxlensError("This model is conditioned on phones. Give it a label file with --phones FILE.")
    return np.asarray(phones)[: None if seconds is None else round(seconds * rate)]


def get_validation_phones(data: SpeechData) -> np.ndarray:
    """Return a phone index for each sample of the first validation utterance."""
    batch = data.get_batcher("val")[0]
    return np.repeat(batch["phones"][0].numpy(), batch.phone_span)
