"""The language of multilingual models, and the transcripts that a decoder cannot read."""

import json
import shutil

import pytest
import safetensors.torch
import soundfile
import torch
import transformers
from torch.testing import assert_close

import voxlens
from voxlens.core.errors import VoxlensError
from voxlens.datamodules.batch import Batch
from voxlens.sources import Model
from voxlens.zoo.pretrained import load_pretrained

SAMPLE_RATE = 16000
WAVEFORM = torch.randn(8000, generator=torch.Generator().manual_seed(0)) / 10
FRENCH_TOKEN_ID = 50265


@pytest.fixture(scope="module")
def whisper_directory(tmp_path_factory):
    """A small random Whisper with the real multilingual tokenizer."""
    directory = tmp_path_factory.mktemp("whisper")
    sizes = {
        f"{stack}_{size}": 2
        for stack in ("encoder", "decoder")
        for size in ("layers", "attention_heads", "ffn_dim")
    }
    config = transformers.WhisperConfig(
        **sizes, d_model=8, max_source_positions=50, decoder_start_token_id=50258, init_std=0.5
    )
    torch.manual_seed(0)
    transformers.WhisperModel(config).save_pretrained(directory)
    transformers.WhisperFeatureExtractor(chunk_length=1).save_pretrained(directory)
    transformers.AutoTokenizer.from_pretrained("openai/whisper-tiny").save_pretrained(directory)
    return directory


@pytest.mark.parametrize(
    "generation_config, suffix",
    [
        ({"language": "french"}, ""),
        ({"forced_decoder_ids": [[1, FRENCH_TOKEN_ID], [2, 50359]]}, ""),
        ({"language": "<|de|>"}, ":fr"),
    ],
)
def test_whisper_uses_the_saved_or_selected_language(generation_config, suffix, whisper_directory, tmp_path):
    directory = shutil.copytree(whisper_directory, tmp_path / "model")
    (directory / "generation_config.json").write_text(json.dumps(generation_config))
    module = load_pretrained(f"{directory}{suffix}")
    assert module.language == "fr"
    tokenizer = module.decoder.files.tokenizer
    tokenizer.set_prefix_tokens("french", "transcribe")
    features = module.encoder.extractor(WAVEFORM.numpy(), sampling_rate=SAMPLE_RATE, return_tensors="pt")
    tokens = torch.tensor([tokenizer(" Bonjour à tous").input_ids[:-1]])
    expected = transformers.WhisperModel.from_pretrained(whisper_directory)(
        **features, decoder_input_ids=tokens
    )
    path = "decoder.network.layers.0.fc2"
    tracks = Model(module, "model").activations((WAVEFORM, SAMPLE_RATE), ["D2", path], text="Bonjour à tous")
    assert_close(tracks["D2"].values, expected.last_hidden_state[:, 4:], rtol=0, atol=1e-4)
    assert tracks[path].values.shape == tracks["D2"].values.shape


def test_an_unsupported_language_is_refused(whisper_directory, get_saved_model):
    with pytest.raises(VoxlensError, match="no token for the language 'transcribe'"):
        load_pretrained(f"{whisper_directory}:transcribe")
    with pytest.raises(VoxlensError, match="has no language setting"):
        load_pretrained(f"{get_saved_model('hubert')[0]}:fr")


def make_batch(text, sample_count=8000):
    indices, mask = torch.arange(1), torch.ones(1, sample_count, dtype=torch.bool)
    return Batch(("a",), indices, indices, mask, indices, 1, 1 / SAMPLE_RATE, SAMPLE_RATE, texts=(text,))


def test_utterances_that_the_decoder_skips_are_counted(whisper_directory, caplog):
    module = voxlens.open(whisper_directory).module
    taps = module.analysis_taps()
    skipped = [make_batch("word " * 445)] * 2 + [make_batch(""), make_batch("word", 16001)]
    assert module.select_readable_layers(taps, [make_batch("word " * 444)] * 8 + skipped, False) is None
    assert "read 8 of 12 utterances" in caplog.text
    assert "2 with a transcript of over 444 tokens, 1 with no transcript, 1 with over 1 s" in caplog.text
    assert module.select_readable_layers(taps, skipped, False) == ["C1", "C2", "T0", "T1", "T2"]
    assert "omitted, since they can read only 0 of 4" in caplog.text
    with pytest.raises(VoxlensError, match="over 444 tokens"):
        module.select_readable_layers(taps, skipped, True)


@pytest.mark.usefixtures("limit_analyses", "disable_rendering")
def test_probe_counts_the_transcripts_over_the_token_limit(whisper_directory, tmp_path):
    generator = torch.Generator().manual_seed(0)
    for index in range(12):
        path = tmp_path / "voices" / f"speaker{index % 2}" / f"{index}.wav"
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, torch.randn(8000, generator=generator).numpy() / 10, SAMPLE_RATE)
        path.with_suffix(".txt").write_text(f"{index} " + "word " * (5 if index < 8 else 500))
    data, out = {"root": tmp_path / "voices"}, tmp_path / "out"
    voxlens.probe(whisper_directory, data=data, targets="speaker", layers=["T1", "D1"], out=out)
    page = (out / "report.html").read_text(encoding="utf-8")
    assert "read 8 of 12 utterances. Skipped: 4 with a transcript of over 444 tokens" in page
    assert page.count("The decoder layers read") == 1


def test_the_language_of_mms_is_stated_and_can_be_selected(get_saved_model, tmp_path, caplog):
    _, network, extractor = get_saved_model("xls-r")
    vocabularies = {"eng": {"<pad>": 0, "e": 1, "|": 2}, "fra": {"<pad>": 0, "é": 1, "à": 2, "ç": 3}}
    models = {}
    for language, vocabulary in vocabularies.items():
        settings = network.config.to_dict() | {"adapter_attn_dim": 4, "vocab_size": len(vocabulary)}
        models[language] = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**settings)).eval()
        weights = models[language].state_dict()
        adapter = {name: weights[name] for name in weights if "adapter_layer" in name or "lm_head" in name}
        safetensors.torch.save_file(adapter, tmp_path / f"adapter.{language}.safetensors")
    shared = {name: weight for name, weight in models["eng"].state_dict().items() if name not in adapter}
    models["fra"].load_state_dict(shared, strict=False)
    models["eng"].save_pretrained(tmp_path)
    extractor.save_pretrained(tmp_path)
    (tmp_path / "vocab.json").write_text(json.dumps(vocabularies))
    transformers.Wav2Vec2CTCTokenizer(tmp_path / "vocab.json", target_lang="eng").save_pretrained(tmp_path)

    assert load_pretrained(tmp_path).language == "eng"
    assert "saved with: eng" in caplog.text
    french = load_pretrained(f"{tmp_path}:fra")
    features = extractor(WAVEFORM.numpy(), sampling_rate=SAMPLE_RATE, return_tensors="pt")
    assert_close(french.head(french(WAVEFORM[None])), models["fra"](**features).logits)
    assert set(french.transcribe(WAVEFORM)) & set("éàç")
    assert "language: fra" in french.analysis_taps()[-1].about
    assert french.analysis_unrelated().head.out_features == 4
    with pytest.raises(VoxlensError, match=r"no adapter\.deu\.safetensors"):
        load_pretrained(f"{tmp_path}:deu")
