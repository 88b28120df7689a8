import functools

import pytest
import torch
import transformers

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
WAVEFORM = SIZES | {"conv_dim": [8] * 7, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
STABLE = WAVEFORM | {"do_stable_layer_norm": True, "feat_extract_norm": "layer"}
WHISPER = {
    "d_model": 16,
    "max_source_positions": 100,
    "vocab_size": 8,
    "pad_token_id": 0,
    "num_mel_bins": 40,
} | {
    f"{side}_{size}": 2
    for side in ("encoder", "decoder")
    for size in ("layers", "attention_heads", "ffn_dim")
}
FAMILIES = {
    "wav2vec2": ("wav2vec2", WAVEFORM),
    "xls-r": ("wav2vec2", STABLE),
    "xls-r with its last norm": ("wav2vec2", STABLE | {"tie_last_hidden_states": True}),
    "other strides": (
        "wav2vec2",
        WAVEFORM | {"conv_dim": [8] * 2, "conv_kernel": [20, 9], "conv_stride": [16, 5]},
    ),
    "adapter": ("wav2vec2", WAVEFORM | {"add_adapter": True, "num_adapter_layers": 1}),
    "hubert": ("hubert", WAVEFORM),
    "wavlm": ("wavlm", WAVEFORM),
    "wavlm-large": ("wavlm", STABLE),
    "data2vec": ("data2vec-audio", WAVEFORM),
    "w2v-bert": ("wav2vec2-bert", SIZES),
    "conformer": ("wav2vec2-conformer", WAVEFORM),
    "unispeech": ("unispeech", WAVEFORM),
    "unispeech-sat": ("unispeech-sat", WAVEFORM),
    "sew": ("sew", WAVEFORM | {"conv_dim": [8] * 13, "feat_extract_norm": "layer"}),
    "whisper": ("whisper", WHISPER),
}


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="session")
def get_saved_model(tmp_path_factory):
    """Return a function from a family to a small random model's directory, encoder and feature extractor.

    The results are cached, so tests must not modify them.
    """

    @functools.cache
    def save_model(family):
        model_type, sizes = FAMILIES[family]
        torch.manual_seed(0)
        network = transformers.AutoModel.from_config(
            transformers.AutoConfig.for_model(model_type, **sizes)
        ).eval()
        extractor = {
            "whisper": transformers.WhisperFeatureExtractor(feature_size=40, chunk_length=2),
            "wav2vec2-bert": transformers.SeamlessM4TFeatureExtractor(),
        }.get(model_type, transformers.Wav2Vec2FeatureExtractor(do_normalize=model_type != "wavlm"))
        directory = tmp_path_factory.mktemp("model")
        network.save_pretrained(directory)
        extractor.save_pretrained(directory)
        return directory, network.encoder if model_type == "whisper" else network, extractor

    return save_model
