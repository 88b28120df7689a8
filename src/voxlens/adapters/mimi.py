"""Mimi."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from voxlens.adapters.codec import CodecAdapter, get_block_timing, list_seanet_layers, make_latent_layer
from voxlens.adapters.layers import LayerSpec, list_transformer_layers


class MimiAdapter(CodecAdapter):
    """A causal codec with a transformer, whose semantic and acoustic quantizers read the same latents."""

    def list_encoder_layers(self, codec: Any) -> list[LayerSpec]:
        encoder = codec.encoder
        convolutions = list_seanet_layers(encoder.encoder_seanet, self.config.upsampling_ratios)
        timing = convolutions[-1].timing
        assert timing is not None
        return [
            *convolutions,
            *list_transformer_layers(encoder.encoder_transformer.layers, timing),
            make_latent_layer(encoder.downsample, get_block_timing(timing.hop * self.config.latent_stride)),
        ]

    def compute_latents(self, codec: Any, audio: Tensor) -> Tensor:
        audio = audio.expand(-1, self.config.audio_channels, -1)
        return codec.encoder(audio, use_streaming=False, return_dict=True).latents

    def list_quantizers(self, codec: Any) -> list[tuple[nn.Module, Sequence[Any]]]:
        semantic = codec.quantizer.semantic_residual_vector_quantizer
        acoustic = codec.quantizer.acoustic_residual_vector_quantizer
        return [
            (quantizer.input_proj or nn.Identity(), quantizer.layers) for quantizer in (semantic, acoustic)
        ]

    def get_codewords(self, stage: Any) -> Tensor:
        return stage.codebook.embed_sum

    def quantize(self, codec: Any, latents: Tensor) -> None:
        # transformers caches the codewords outside the buffers, where a control would read the trained ones.
        for stage, _ in self.list_codebook_outputs(codec):
            stage.get_submodule("codebook")._embed = None  # type: ignore[assignment]
        super().quantize(codec, latents)
