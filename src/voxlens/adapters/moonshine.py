"""Moonshine."""

from typing import Any

from torch import nn

from voxlens.adapters.encoder_decoder import EncoderDecoderAdapter
from voxlens.adapters.layers import FrameTiming, LayerSpec, list_convolution_layers, list_transformer_layers


class MoonshineAdapter(EncoderDecoderAdapter):
    """Three unpadded convolutions on the waveform, a transformer and a text decoder."""

    encoder_children = ("conv3", "layers")

    @property
    def max_text_length(self) -> int:
        return self.config.max_position_embeddings - self.max_prompt_length

    def list_layers(self, encoder: Any) -> list[LayerSpec]:
        convolutions = [encoder.conv1, encoder.conv2, encoder.conv3]
        timings = [FrameTiming()]
        for convolution in convolutions:
            timings.append(timings[-1].convolve(convolution.kernel_size[0], convolution.stride[0]))
        return [
            *list_convolution_layers(convolutions, timings[1:]),
            *list_transformer_layers(encoder.layers, timings[-1], encoder.layer_norm),
        ]

    def find_decoder(self, model: nn.Module) -> nn.Module | None:
        # `compute_logits` reads the input embedding.
        return super().find_decoder(model) if self.config.tie_word_embeddings else None

    def list_decoder_layers(self, decoder: Any) -> list[LayerSpec]:
        return list_transformer_layers(decoder.layers, None, decoder.norm)

    def tokenize_transcript(self, tokenizer: Any, text: str) -> list[int]:
        return super().tokenize_transcript(tokenizer, text.capitalize() if text.isupper() else text)

    def get_default_preprocessing(self) -> dict[str, Any]:
        return {"do_normalize": False}
