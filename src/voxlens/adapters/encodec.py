"""EnCodec."""

from typing import Any

from torch import Tensor, nn

from voxlens.adapters.codec import CodecAdapter, list_seanet_layers, make_latent_layer
from voxlens.adapters.layers import LayerSpec


class EncodecAdapter(CodecAdapter):
    """A codec with convolutions and an LSTM, read at its highest bandwidth."""

    @property
    def window_size(self) -> int:
        return self.config.chunk_length or super().window_size

    def list_encoder_layers(self, codec: Any) -> list[LayerSpec]:
        convolutions = list_seanet_layers(codec.encoder, self.config.upsampling_ratios)
        timing = convolutions[-1].timing
        lstm, _, projection = codec.encoder.layers[-3:]
        return [
            *convolutions,
            LayerSpec("LSTM", lstm, timing, "recurrent", "LSTM, with its skip connection", unit_axis=1),
            make_latent_layer(projection, timing),
        ]

    def complete_initialization(self, model: Any) -> None:
        # Random biases dominate the latents so much that rounding errors would select the codewords.
        for name, parameter in model.encoder.named_parameters():
            if "bias" in name:
                nn.init.zeros_(parameter)
        super().complete_initialization(model)

    def compute_latents(self, codec: Any, audio: Tensor) -> Tensor:
        if self.config.normalize:
            audio = audio / (audio.square().mean(2, keepdim=True).sqrt() + 1e-8)
        return codec.encoder(audio.expand(-1, self.config.audio_channels, -1))
