"""`voxlens.probe` on corpora whose labels follow the text, the recording or the speaker."""

from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

import voxlens
from voxlens.datamodules import corpora
from voxlens.datamodules.audio.files import read_audio
from voxlens.report.probe_files import ProbeFiles

pytestmark = pytest.mark.usefixtures("limit_analyses", "disable_rendering")

RATE = 16000
DEMO_DIRECTORY = Path(corpora.__file__).parent / "demo_speech"


@pytest.fixture(scope="module")
def probe_corpus(tmp_path_factory):
    """Return a function that probes one label with an untrained model, and gives its score and metadata."""
    from transformers import Wav2Vec2Config, Wav2Vec2FeatureExtractor, Wav2Vec2Model

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    front = {
        "conv_dim": [16, 16],
        "conv_kernel": [80, 9],
        "conv_stride": [80, 8],
        "num_conv_pos_embeddings": 8,
    }
    model_directory = tmp_path_factory.mktemp("model")
    Wav2Vec2Model(Wav2Vec2Config(**sizes, **front)).save_pretrained(model_directory)
    Wav2Vec2FeatureExtractor().save_pretrained(model_directory)

    def probe(root, labels, **options):
        lines = ["file,condition", *(f"{name},{label}" for name, label in labels.items())]
        (root / "labels.csv").write_text("\n".join(lines))
        data, out = {"root": root, "labels": root / "labels.csv"}, tmp_path_factory.mktemp("out")
        voxlens.probe(model_directory, data=data, targets="condition", layers="T1", out=out, **options)
        results = ProbeFiles(out).read()
        (baseline,) = results.scores["trained", "baseline", "condition"].values()
        return baseline, results.settings.targets["condition"].facts

    return probe


def write_audio(path, waveform):
    path.parent.mkdir(exist_ok=True)
    soundfile.write(path, waveform, RATE)


def make_colored_noise(random, seconds, taps):
    return 0.02 * np.convolve(random.normal(size=int(seconds * RATE)), taps, "same")


def test_random_label_of_untranscribed_texts_scores_chance(probe_corpus, tmp_path):
    random, labels = np.random.default_rng(0), {}
    classes = random.permutation(["a", "b"] * 12)
    for voice in sorted(path for path in DEMO_DIRECTORY.iterdir() if path.is_dir()):
        for file, label in zip(sorted(voice.glob("*.ogg")), classes, strict=False):
            name = f"{voice.name}/{random.integers(10**9)}.wav"
            write_audio(tmp_path / name, read_audio(file, RATE))
            labels[name] = label
    score, metadata = probe_corpus(tmp_path, labels)
    assert metadata["blocks"] <= 26
    assert score.low <= score.chance


def test_random_label_of_long_recordings_scores_chance(probe_corpus, tmp_path):
    random = np.random.default_rng(0)
    labels = {f"s{speaker}/{speaker}{take}.wav": "ab"[take] for speaker in range(4) for take in range(2)}
    for name in labels:
        write_audio(tmp_path / name, make_colored_noise(random, 31, random.normal(size=8)))
    score, metadata = probe_corpus(tmp_path, labels)
    assert (metadata["split"], metadata["blocks"], metadata["rows"]) == ("unseen recordings", 8, 32)
    assert score.low <= score.chance


def test_label_of_unknown_speakers_is_confounded(probe_corpus, tmp_path):
    random = np.random.default_rng(0)
    voices = random.normal(size=(6, 8))
    labels = {f"{n}.wav": "ab"[n % 2] for n in range(24)}
    for index, name in enumerate(labels):
        write_audio(tmp_path / name, make_colored_noise(random, 0.3, voices[index % 6]))
    assert "the speakers are unknown" in probe_corpus(tmp_path, labels)[1]["confound"]


def test_hum_in_few_labelled_files_is_found(probe_corpus, tmp_path):
    random, labels = np.random.default_rng(0), {}
    hum = 0.1 * np.sin(2 * np.pi * 100 * np.arange(RATE // 5) / RATE)
    for index in range(200):
        name, has_hum = f"s{index % 2}/{index}.wav", index < 12
        write_audio(tmp_path / name, make_colored_noise(random, 0.2, [1.0]) + has_hum * hum)
        if index < 24:
            labels[name] = "hum" if has_hum else "clean"
    score, metadata = probe_corpus(tmp_path, labels, utterances=48)
    assert metadata["utterances"] == 24
    assert "confound" not in metadata
    assert score.value > 0.9
