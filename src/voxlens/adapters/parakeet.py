"""Parakeet, with a CTC, RNN-T or TDT head."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from torch import nn

from voxlens.adapters.base import ArchitectureAdapter
from voxlens.adapters.layers import FrameTiming, LayerSpec, list_transformer_layers

MEL_TIMING = FrameTiming(hop=160, span=160)
"""The STFT is centered, and the feature extractor masks the frame of the last partial hop."""


class ParakeetAdapter(ArchitectureAdapter):
    """A FastConformer: conformer blocks on a subsampled log-mel spectrogram."""

    encoder_children = ("subsampling", "layers")
    feature_extractor_class = "ParakeetFeatureExtractor"
    required_preprocessing: ClassVar[dict[str, Any]] = {"hop_length": MEL_TIMING.hop}

    @property
    def encoder_config(self) -> Any:
        """The encoder's config, whether or not the model has a head."""
        return getattr(self.config, "encoder_config", self.config)

    @property
    def output_size(self) -> int:
        return self.encoder_config.hidden_size

    def list_layers(self, encoder: Any) -> list[LayerSpec]:
        timing = MEL_TIMING.subsample(encoder.subsampling.stride**encoder.subsampling.num_layers)
        return list_transformer_layers(encoder.layers, timing)

    def find_ctc_head(self, model: nn.Module) -> nn.Module | None:
        return getattr(model, "ctc_head", None)

    def get_default_preprocessing(self) -> dict[str, Any]:
        return {"feature_size": self.encoder_config.num_mel_bins}

    def extract_features(self, extractor: Any, waveforms: Sequence[np.ndarray]) -> Any:
        padding = max(0, 2 * MEL_TIMING.hop - len(waveforms[0]))  # Normalization takes two frames.
        return super().extract_features(extractor, [np.pad(waveform, (0, padding)) for waveform in waveforms])

    def freeze_front_end(self, encoder: Any) -> None:
        encoder.subsampling.requires_grad_(False)
