"""SpeechT5's speech encoder."""

from typing import Any

from torch import nn

from voxlens.adapters.files import import_transformers
from voxlens.adapters.layers import LayerSpec, list_convolution_layers, list_transformer_layers
from voxlens.adapters.wav2vec2 import Wav2Vec2Adapter
from voxlens.core.errors import VoxlensError


class SpeechT5Adapter(Wav2Vec2Adapter):
    """wav2vec 2.0's convolutions and a transformer, in a speech-to-text or speech-to-speech SpeechT5."""

    encoder_children = ("prenet.feature_encoder", "wrapped_encoder")
    feature_extractor_class = "SpeechT5FeatureExtractor"

    def list_layers(self, encoder: Any) -> list[LayerSpec]:
        return [
            *list_convolution_layers(encoder.prenet.feature_encoder.conv_layers, self.list_timings()),
            *list_transformer_layers(encoder.wrapped_encoder.layers, self.get_transformer_timing()),
        ]

    def get_model_class(self, with_head: bool) -> Any:
        if "SpeechT5ForTextToSpeech" in (self.config.architectures or []):
            raise VoxlensError(
                "config.json has architectures=['SpeechT5ForTextToSpeech'], whose encoder reads text. "
                "Use a speech-to-text or speech-to-speech SpeechT5."
            )
        return import_transformers().SpeechT5ForSpeechToText  # AutoModel has no speech prenet.

    def build_encoder(self) -> nn.Module:
        return self.find_encoder(self.get_model_class(with_head=False)(self.config))

    def freeze_front_end(self, encoder: Any) -> None:
        encoder.prenet.freeze_feature_encoder()
