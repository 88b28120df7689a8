"""The Audio Spectrogram Transformer (AST)."""

from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from voxlens.adapters.base import ArchitectureAdapter
from voxlens.adapters.layers import FrameTiming, LayerSpec, ModuleView, list_transformer_layers

MEL_TIMING = FrameTiming().convolve(400, 160)
CLASS_TOKEN_COUNT = 2


class ASTAdapter(ArchitectureAdapter):
    """A transformer on spectrogram patches. A frame is the mean of the patches at one time."""

    encoder_children = ("embeddings.patch_embeddings", "layers")
    feature_extractor_class = "ASTFeatureExtractor"

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.timing = MEL_TIMING.convolve(config.patch_size, config.time_stride)
        self.band_count = (config.num_mel_bins - config.patch_size) // config.frequency_stride + 1
        self.frame_count = (config.max_length - config.patch_size) // config.time_stride + 1

    @property
    def window_size(self) -> int:
        return self.frame_count * self.timing.hop

    def list_layers(self, encoder: Any) -> list[LayerSpec]:
        return [
            replace(
                layer,
                module=ModuleView(layer.module, self._average_bands, self._repeat_bands),
                block=layer.module,
                description=f"{layer.description}, averaged over frequency",
            )
            for layer in list_transformer_layers(encoder.layers, self.timing)
        ]

    def _average_bands(self, tokens: Tensor) -> Tensor:
        return tokens[:, CLASS_TOKEN_COUNT:].unflatten(1, (self.band_count, -1)).mean(1)

    def _repeat_bands(self, frames: Tensor) -> Tensor:
        return F.pad(frames.repeat(1, self.band_count, 1), (0, 0, CLASS_TOKEN_COUNT, 0))

    def get_default_preprocessing(self) -> dict[str, Any]:
        return {"num_mel_bins": self.config.num_mel_bins, "max_length": self.config.max_length}

    def run_encoder(self, encoder: Any, features: Any, sample_count: int) -> Tensor:
        return self._average_bands(super().run_encoder(encoder, features, sample_count))

    def freeze_front_end(self, encoder: Any) -> None:
        encoder.embeddings.patch_embeddings.requires_grad_(False)
