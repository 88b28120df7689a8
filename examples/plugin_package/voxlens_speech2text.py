"""An architecture adapter for the encoder of Speech2Text. After `pip install examples/plugin_package`:

voxlens probe facebook/s2t-small-librispeech-asr
"""

from voxlens.adapters import (
    ArchitectureAdapter,
    FrameTiming,
    list_convolution_layers,
    list_transformer_layers,
)


class Speech2TextAdapter(ArchitectureAdapter):
    """Kaldi filter banks, padded convolutions of stride 2, and a transformer."""

    encoder_children = ("conv", "layers")
    feature_extractor_class = "Speech2TextFeatureExtractor"

    def list_layers(self, encoder):
        filter_bank = FrameTiming().convolve(kernel_size=400, stride=160)
        convolutions = encoder.conv.conv_layers
        timings = [filter_bank.subsample(2 ** (index + 1)) for index in range(len(convolutions))]
        return [
            *list_convolution_layers(convolutions, timings),
            *list_transformer_layers(encoder.layers, timings[-1], final_norm=encoder.layer_norm),
        ]

    def get_default_preprocessing(self):
        return dict.fromkeys(("feature_size", "num_mel_bins"), self.config.input_feat_per_channel)
