"""w2v-BERT 2.0."""

from typing import Any, ClassVar

from voxlens.adapters.layers import FrameTiming, LayerSpec, list_transformer_layers
from voxlens.adapters.wav2vec2 import Wav2Vec2Adapter


class Wav2Vec2BertAdapter(Wav2Vec2Adapter):
    """Conformer blocks on pairs of log-mel frames, with no convolutional front end."""

    encoder_children = ("feature_projection", "encoder")
    feature_extractor_class = "SeamlessM4TFeatureExtractor"
    required_preprocessing: ClassVar[dict[str, Any]] = {"hop_length": 160, "stride": 2}

    def list_timings(self) -> list[FrameTiming]:
        return [FrameTiming().convolve(400, 160).convolve(2, 2)]

    def list_layers(self, encoder: Any) -> list[LayerSpec]:
        return list_transformer_layers(encoder.encoder.layers, self.get_transformer_timing())

    def get_default_preprocessing(self) -> dict[str, Any]:
        return dict.fromkeys(("feature_size", "num_mel_bins"), self.config.feature_projection_input_dim // 2)

    def freeze_front_end(self, encoder: Any) -> None:
        pass
