"""The base class of adapters for neural audio codecs with residual vector quantization."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from voxlens.adapters.base import ArchitectureAdapter
from voxlens.adapters.files import import_transformers
from voxlens.adapters.layers import FrameTiming, LayerSpec, list_convolution_layers

CALIBRATION_RMS = 0.01
"""The level of the noise that sets the scale of random codebooks, which is that of quiet speech."""
CODEWORD_RADIUS = 0.25
"""The length of a random codeword, relative to the effect of that noise on the quantizer's input."""


def get_block_timing(hop: int) -> FrameTiming:
    """Return the timing of frames that each encode `hop` consecutive samples. The last may be partial."""
    return FrameTiming(hop, span=1, center=hop / 2)


class CodecAdapter(ArchitectureAdapter):
    """Strided convolutions `C1..Ck`, the latent `Z`, and each codebook's selected vectors `Q1..Qn`."""

    encoder_children = ("encoder", "quantizer")
    feature_extractor_class = "EncodecFeatureExtractor"
    is_discoverable = False

    @abstractmethod
    def list_encoder_layers(self, codec: Any) -> list[LayerSpec]:
        """Return the layers up to and including `Z`."""

    @abstractmethod
    def compute_latents(self, codec: Any, audio: Tensor) -> Tensor:
        """Return the (batch, units, frames) input of the quantizer, for (batch, 1, samples) `audio`."""

    def list_quantizers(self, codec: Any) -> list[tuple[nn.Module, Sequence[Any]]]:
        """Return the input projection and the stages of each residual quantizer that reads the latents."""
        return [(nn.Identity(), codec.quantizer.layers)]

    def get_codewords(self, stage: Any) -> Tensor:
        """Return the (codes, units) buffer that holds the codebook of a newly constructed `stage`."""
        return stage.codebook.embed

    def prepare_encoder(self, encoder: Any) -> None:
        encoder.decoder = None
        for _, stages in self.list_quantizers(encoder):
            for stage in stages:  # transformers never calls a stage as a module, so it can't be hooked.
                stage.output = nn.Identity()

    def list_codebook_outputs(self, codec: Any) -> list[tuple[nn.Module, nn.Module]]:
        """Return each stage, with the module whose (batch, units, frames) output is its selected vectors."""
        return [(stage, stage.output) for _, stages in self.list_quantizers(codec) for stage in stages]

    def list_layers(self, encoder: Any) -> list[LayerSpec]:
        layers = self.list_encoder_layers(encoder)
        timing = layers[-1].timing
        return layers + [
            LayerSpec(f"Q{number}", output, timing, "quantizer", f"codebook {number}", 1, stage)
            for number, (stage, output) in enumerate(self.list_codebook_outputs(encoder), 1)
        ]

    def quantize(self, codec: Any, latents: Tensor) -> None:
        """Run every codebook on `latents`."""
        for projection, stages in self.list_quantizers(codec):
            residual = projection(latents)
            for stage in stages:
                residual = residual - stage.output(stage.decode(stage.encode(residual)))

    @property
    def sample_rate(self) -> int:
        return self.config.sampling_rate

    def get_default_preprocessing(self) -> dict[str, Any]:
        return {"sampling_rate": self.sample_rate}

    def extract_features(self, extractor: Any, waveforms: Sequence[np.ndarray]) -> Any:
        return import_transformers().BatchFeature({"input_values": np.stack(waveforms)[:, None]}, "pt")

    def run_encoder(self, encoder: Any, features: Any, sample_count: int) -> Tensor:
        latents = self.compute_latents(encoder, features["input_values"])
        self.quantize(encoder, latents)
        return latents.mT

    @torch.no_grad()
    def complete_initialization(self, model: Any) -> None:
        """Draw codewords of equal length around the latent of silence, at the scale of the latents.

        The nearest codeword then depends only on a latent's direction. Gaussian codewords of an arbitrary
        scale would map almost every frame to the shortest one.
        """
        audio = torch.randn(2, 1, self.sample_rate // 2) * torch.tensor([0, CALIBRATION_RMS])[:, None, None]
        latents = self.compute_latents(model.eval(), audio)
        for projection, stages in self.list_quantizers(model):
            silence, noise = projection(latents)
            radius = CODEWORD_RADIUS * (noise - silence).norm(dim=0).mean()
            for stage in stages:
                codewords = self.get_codewords(stage)
                codewords.copy_(radius * F.normalize(torch.randn_like(codewords), dim=1))
            self.get_codewords(stages[0]).add_(silence.median(1).values)

    def freeze_constants(self, encoder: Any) -> None:
        encoder.quantizer.requires_grad_(False)  # The output precedes it.


def list_strided_layers(modules: Sequence[nn.Module], strides: Sequence[int]) -> list[LayerSpec]:
    """Describe a codec's downsampling `modules`, which have these `strides`, as the layers `C1..Ck`."""
    return list_convolution_layers(modules, [get_block_timing(hop) for hop in np.cumprod(strides).tolist()])


def list_seanet_layers(seanet: Any, upsampling_ratios: Sequence[int]) -> list[LayerSpec]:
    """Describe the downsampling convolutions of a SEANet encoder, which EnCodec and Mimi share."""
    convolutions = [layer for layer in seanet.layers if hasattr(layer, "conv")]
    return list_strided_layers(convolutions[1:-1], upsampling_ratios[::-1])


def make_latent_layer(module: nn.Module, timing: FrameTiming | None) -> LayerSpec:
    """Describe the (batch, units, frames) output of `module` as the layer `Z`."""
    return LayerSpec("Z", module, timing, "latent", "input of the quantizer", unit_axis=1)
