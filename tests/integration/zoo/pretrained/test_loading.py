import copy
import json
import os
import shutil
import sys

import huggingface_hub
import pytest
import torch
import transformers

import voxlens
from voxlens.core.errors import VoxlensError


@pytest.fixture
def copy_with_config(get_saved_model, tmp_path):
    """Return a function that copies a small wav2vec2 directory and applies changes to its config."""

    def copy_model(**changes):
        directory = shutil.copytree(get_saved_model("wav2vec2")[0], tmp_path / "model")
        (directory / "config.json").write_text(
            json.dumps(json.loads((directory / "config.json").read_text()) | changes)
        )
        return directory

    return copy_model


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"model_type": "bert"}, "model_type='bert', which has no adapter.*hubert"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "has no adapter"),
        ({"num_hidden_layers": 3}, "don't match its config.json.*layers.2"),
        ({"intermediate_size": 8}, "don't match its config.json"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "unquantized"),
    ],
)
def test_a_model_that_would_be_read_wrongly_is_refused(changes, message, copy_with_config):
    with pytest.raises(VoxlensError, match=message):
        voxlens.open(copy_with_config(**changes))


def test_code_that_comes_with_a_model_is_not_run(copy_with_config, tmp_path, caplog):
    names = dict.fromkeys(["AutoConfig", "AutoModel"], "mine.Model")
    directory = copy_with_config(auto_map=names, _attn_implementation="mine", attn_implementation="mine")
    (directory / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert type(voxlens.open(directory).module.encoder.network) is transformers.Wav2Vec2Model
    assert not (tmp_path / "ran").exists()
    assert "isn't run" in caplog.text


def test_pickled_weights_are_read_and_pickled_code_is_not(copy_with_config, get_saved_model, tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    directory, weights = copy_with_config(), get_saved_model("wav2vec2")[1].state_dict()
    (directory / "model.safetensors").unlink()
    torch.save({name: values.half() for name, values in weights.items()}, directory / "pytorch_model.bin")
    loaded = voxlens.open(directory).module.encoder.network.state_dict()
    torch.testing.assert_close(loaded, {name: values.half().float() for name, values in weights.items()})
    torch.save({**weights, "extra": Touch()}, directory / "pytorch_model.bin")
    with pytest.raises(VoxlensError, match="can't be read"):
        voxlens.open(directory)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "preprocessor_config.json"])
def test_a_damaged_file_gets_a_message(file, copy_with_config):
    path = copy_with_config() / file
    path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(VoxlensError, match="can't be read"):
        voxlens.open(path.parent)


@pytest.mark.parametrize("family", ["wav2vec2", "w2v-bert", "whisper"])
def test_missing_preprocessing_gets_the_default_and_a_warning(family, get_saved_model, tmp_path, caplog):
    directory = shutil.copytree(
        get_saved_model(family)[0], tmp_path / "m", ignore=shutil.ignore_patterns("preprocessor*")
    )
    audio = (torch.randn(8000) / 10, 16000)
    actual, expected = (
        voxlens.open(source).activations(audio)["T2"].values
        for source in (directory, get_saved_model(family)[0])
    )
    assert torch.equal(actual, expected)
    assert "no preprocessor_config.json" in caplog.text


def test_whisper_with_a_classifier_in_place_of_its_decoder(get_saved_model, tmp_path):
    _, network, extractor = get_saved_model("whisper")
    classifier = transformers.WhisperForAudioClassification(network.config)
    classifier.save_pretrained(tmp_path)
    extractor.save_pretrained(tmp_path)
    module = voxlens.open(tmp_path).module
    assert module.decoder is None
    torch.testing.assert_close(module.encoder.network.state_dict(), classifier.encoder.state_dict())


@pytest.mark.parametrize(
    "family, class_name",
    [
        ("whisper", None),  # the encoder alone
        ("whisper", "WhisperForConditionalGeneration"),
        ("wav2vec2", "Wav2Vec2ForPreTraining"),
        ("wavlm", "WavLMForSequenceClassification"),
        ("hubert", "HubertForCTC"),
    ],
)
def test_a_model_is_read_under_any_head_in_shards_and_beside_other_directories(
    family, class_name, get_saved_model, tmp_path
):
    _, network, extractor = get_saved_model(family)
    model = (getattr(transformers, class_name) if class_name else type(network))(
        copy.deepcopy(network.config)
    )
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    extractor.save_pretrained(tmp_path)
    (tmp_path / "checkpoints").mkdir()
    (expected,) = (module for module in model.modules() if type(module) is type(network))
    torch.testing.assert_close(
        voxlens.open(tmp_path).module.encoder.network.state_dict(), expected.state_dict()
    )


def test_a_peft_adapter_is_refused(copy_with_config):
    directory = copy_with_config()
    (directory / "adapter_config.json").write_text("{}")
    with pytest.raises(VoxlensError, match="merge_and_unload"):
        voxlens.open(directory)


@pytest.mark.parametrize("subdirectory", ["checkpoint-500", "snapshots/0a1b"])
def test_the_error_for_a_parent_directory_names_the_model(subdirectory, get_saved_model, tmp_path):
    shutil.copytree(get_saved_model("wav2vec2")[0], tmp_path / subdirectory)
    with pytest.raises(VoxlensError, match=f"such as .*{subdirectory}"):
        voxlens.open(tmp_path)


def test_a_missing_extra_is_named(get_saved_model, monkeypatch):
    directory = get_saved_model("wav2vec2")[0]
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(VoxlensError, match=r"pip install '\.\[pretrained\]'"):
        voxlens.open(directory)


def test_a_failed_download_is_distinguished_from_a_mistyped_path(monkeypatch, tmp_path):
    def raise_connection_error(*arguments, **options):
        raise OSError("No connection.\nAnd much advice.")

    monkeypatch.setattr(transformers.PreTrainedConfig, "get_config_dict", raise_connection_error)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models/whisper").mkdir(parents=True)
    with pytest.raises(VoxlensError, match=r"Hugging Face didn't give.*No connection\.$"):
        voxlens.open("someone/model")
    for path in (
        "runs/a",
        "./a/b",
        "a/b/c",
        "a/last.ckpt",
        "whisper-tiny",
        "~/no such directory",
        tmp_path / "a",
    ):
        with pytest.raises(VoxlensError, match=r"^There is no file or "):
            voxlens.open(path)
    with pytest.raises(VoxlensError, match="Did you mean 'whisper'"):
        voxlens.open("models/whispre")


@pytest.mark.parametrize(
    "family, class_name", [("whisper", "WhisperForConditionalGeneration"), ("wav2vec2", "Wav2Vec2ForCTC")]
)
def test_a_repository_without_tokenizer_or_preprocessor_loads_like_a_directory(
    family, class_name, get_saved_model, tmp_path, monkeypatch, caplog
):
    repository, commit = tmp_path / "models--owner--bare", "0" * 40
    config = copy.deepcopy(get_saved_model(family)[1].config)
    getattr(transformers, class_name)(config).save_pretrained(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    model, audio = voxlens.open("owner/bare"), (torch.randn(8000) / 10, 16000)
    assert "owner/bare has no preprocessor_config.json" in caplog.text
    actual = model.activations(audio, text="a word")
    expected = voxlens.open(repository / "snapshots" / commit).activations(audio, text="a word")
    assert list(actual) == list(expected)
    assert torch.equal(actual["T2"].values, expected["T2"].values)
    with pytest.raises(VoxlensError, match="no CTC head or decoder with a tokenizer"):
        model.module.analysis_scorer(None)


def test_loading_restores_process_wide_settings(get_saved_model, monkeypatch):
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    directory = get_saved_model("wav2vec2")[0]
    verbosity = transformers.utils.logging.get_verbosity()
    voxlens.open(directory)
    assert transformers.utils.logging.get_verbosity() == verbosity
    assert "DISABLE_SAFETENSORS_CONVERSION" not in os.environ
