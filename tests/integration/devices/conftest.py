import pytest
import torch
import transformers


@pytest.fixture(scope="session")
def pretrained_directory(tmp_path_factory):
    """Holds whisper/ and wav2vec2/, each a tiny model with random weights."""
    directory = tmp_path_factory.mktemp("pretrained")
    torch.manual_seed(0)
    sizes = {f"{a}_{b}": 2 for a in ("encoder", "decoder") for b in ("attention_heads", "ffn_dim")}
    sizes |= {"encoder_layers": 1, "decoder_layers": 1, "d_model": 8, "vocab_size": 9, "pad_token_id": 0}
    config = transformers.WhisperConfig(**sizes, init_std=0.1)
    transformers.WhisperModel(config).save_pretrained(directory / "whisper")
    transformers.WhisperFeatureExtractor().save_pretrained(directory / "whisper")

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    sizes |= {"conv_dim": [4] * 2, "conv_kernel": [40, 16], "conv_stride": [40, 8], "vocab_size": 5}
    config = transformers.Wav2Vec2Config(**sizes, num_conv_pos_embeddings=4, num_conv_pos_embedding_groups=2)
    transformers.Wav2Vec2ForCTC(config).save_pretrained(directory / "wav2vec2")
    vocabulary_path = directory / "vocab.json"
    vocabulary_path.write_text('{"<pad>": 0, "<unk>": 1, "|": 2, "A": 3, "E": 4}')
    transformers.Wav2Vec2CTCTokenizer(vocabulary_path).save_pretrained(directory / "wav2vec2")
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(directory / "wav2vec2")
    return directory
