"""The Descript Audio Codec."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from voxlens.adapters.codec import CodecAdapter, list_strided_layers, make_latent_layer
from voxlens.adapters.layers import LayerSpec, ModuleInput


class DacAdapter(CodecAdapter):
    """A convolutional codec whose codebooks each quantize a low-dimensional projection of the residual."""

    feature_extractor_class = "DacFeatureExtractor"

    def list_encoder_layers(self, codec: Any) -> list[LayerSpec]:
        blocks = list_strided_layers(codec.encoder.block, self.config.downsampling_ratios)
        return [*blocks, make_latent_layer(codec.encoder.conv2, blocks[-1].timing)]

    def compute_latents(self, codec: Any, audio: Tensor) -> Tensor:
        padding = -audio.shape[2] % math.prod(self.config.downsampling_ratios)
        return codec.encoder(F.pad(audio, (0, padding)))

    def list_quantizers(self, codec: Any) -> list[tuple[nn.Module, Sequence[Any]]]:
        return []  # Its stages are ordinary modules, which transformers initializes randomly.

    def list_codebook_outputs(self, codec: Any) -> list[tuple[nn.Module, nn.Module]]:
        return [(stage, ModuleInput(stage.out_proj)) for stage in codec.quantizer.quantizers]

    def quantize(self, codec: Any, latents: Tensor) -> None:
        codec.quantizer(latents)
