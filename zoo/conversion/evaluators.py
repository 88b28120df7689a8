"""Two pretrained models that score synthesized audio. Neither affects training or checkpoint selection."""

import logging
import tempfile
import warnings
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from voxlens.core.errors import VoxlensError
from voxlens.datamodules.cache import compute_digest, load_or_compute
from voxlens.zoo.onednn import use_onednn_linear
from voxlens.zoo.waveforms import resample_waveform

RECOGNIZER = "facebook/wav2vec2-base-960h"
SAMPLE_RATE = 16000
log = logging.getLogger("voxlens")


class PretrainedEvaluators:
    """A speaker encoder and a speech recognizer, whose outputs are cached by waveform."""

    def __init__(self, sample_rate: int, device: torch.device | str = "cpu") -> None:
        self.sample_rate, self.device = sample_rate, torch.device(device)

    @classmethod
    def create_if_installed(cls, sample_rate: int, device: torch.device | str) -> Self | None:
        """Return the evaluators, or None without the `eval` extra."""
        if find_spec("resemblyzer") and find_spec("transformers"):
            return cls(sample_rate, device)
        log.info("Speaker similarity and character error are left out. They need voxlens's `eval` extra.")
        return None

    def embed_speaker(self, waveform: np.ndarray) -> np.ndarray:
        """Return Resemblyzer's unit-length speaker embedding."""

        def compute() -> np.ndarray:
            encoder, preprocess = self._encoder
            audio = resample_waveform(waveform, self.sample_rate, SAMPLE_RATE)
            return encoder.embed_utterance(preprocess(audio))

        return load_or_compute(compute_digest("resemblyzer", self.sample_rate, waveform), compute)

    def transcribe(self, waveform: np.ndarray) -> str:
        """Return the recognizer's greedy transcript."""

        def compute() -> np.ndarray:
            processor, model = self._recognizer
            audio = resample_waveform(waveform, self.sample_rate, SAMPLE_RATE)
            audio = np.pad(audio, (0, max(400 - len(audio), 0)))
            inputs = processor(audio, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_values
            with torch.no_grad(), use_onednn_linear(model):
                return np.array(processor.batch_decode(model(inputs.to(self.device)).logits.argmax(-1))[0])

        return str(load_or_compute(compute_digest(RECOGNIZER, self.sample_rate, waveform), compute))

    @cached_property
    def _encoder(self) -> tuple[Any, Any]:
        with warnings.catch_warnings(action="ignore"):  # It imports pkg_resources.
            import resemblyzer

        # The package's own weights are in a legacy format that its plain `torch.load` rejects.
        weights = torch.load(Path(resemblyzer.__file__).with_name("pretrained.pt"), "cpu", weights_only=False)
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "weights.pt")
            torch.save({"model_state": weights["model_state"]}, path)
            return resemblyzer.VoiceEncoder(self.device, False, path), resemblyzer.preprocess_wav

    @cached_property
    def _recognizer(self) -> tuple[Any, Any]:
        from transformers import Wav2Vec2ForCTC, Wav2Vec2Processor
        from transformers import logging as hf_logging

        verbosity, shows_progress = hf_logging.get_verbosity(), hf_logging.is_progress_bar_enabled()
        hf_logging.set_verbosity_error()
        hf_logging.disable_progress_bar()
        try:
            # On a GPU, transformers might otherwise swap in layers that it downloads.
            model = Wav2Vec2ForCTC.from_pretrained(RECOGNIZER, use_kernels=False)
            return Wav2Vec2Processor.from_pretrained(RECOGNIZER), model.to(self.device).eval()
        except OSError as error:
            raise VoxlensError(f"Character error needs {RECOGNIZER} from huggingface.co: {error}") from error
        finally:
            hf_logging.set_verbosity(verbosity)
            if shows_progress:
                hf_logging.enable_progress_bar()
