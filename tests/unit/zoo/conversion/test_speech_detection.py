"""Telling speech from tones and noise, and one speaker's files from another's."""

from pathlib import Path

import numpy as np
import pytest

from voxlens.datamodules.audio.files import read_audio
from voxlens.datamodules.corpora import CORPORA
from voxlens.datamodules.summary import Features, Voice
from voxlens.zoo.conversion.frames import analyze_speech
from voxlens.zoo.conversion.speaker_groups import group_by_speaker
from voxlens.zoo.conversion.speech_detection import contains_speech

RATE = 16000
TIME = np.arange(2 * RATE) / RATE
NOISE = np.random.default_rng(0).normal(size=len(TIME)) / 10


def make_buzz(f0, harmonic_count=19):
    phase = 2 * np.pi * np.cumsum(f0 * np.ones(len(TIME))) / RATE
    return sum(np.sin(k * phase) / k for k in range(1, harmonic_count + 1)) / 5


def detect_speech(waveform, rate=RATE):
    features = Features(sample_rate=rate)
    return contains_speech(np.vstack(analyze_speech(waveform.astype(np.float32), features)), features)


NON_SPEECH = {
    "tone": make_buzz(220, 1),
    "buzz in noise": make_buzz(120) + NOISE / 5,
    "vibrato": make_buzz(150 + 40 * np.sin(9 * TIME)),
    "tremolo": make_buzz(120) * (0.55 + 0.45 * np.sin(25 * TIME)),
    "beeps": make_buzz(140) * (TIME % 0.3 < 0.18),
    "sweep": make_buzz(100 + 250 * TIME, 1),
    "melody": make_buzz(np.repeat(np.random.default_rng(0).uniform(110, 350, 10), RATE // 5)),
    "buzz and noise in turn": np.where(TIME % 0.4 < 0.25, make_buzz(120), NOISE),
    "noise": NOISE,
}


@pytest.mark.parametrize("name", NON_SPEECH)
def test_tones_and_noise_are_not_speech(name):
    assert not detect_speech(NON_SPEECH[name])


@pytest.mark.parametrize(("voice", "rate"), [("john", 8000), ("cori", 16000), ("norman", 22050)])
def test_synthetic_speech_is_detected_at_any_sample_rate(voice, rate):
    assert detect_speech(read_audio(CORPORA["demo"].root / voice / "s01.ogg", rate), rate)


@pytest.mark.parametrize("voice", ["SF1", "SM1", "TF2", "TM3"])
def test_real_speech_in_noise_is_detected(voice, corpora):
    waveform = read_audio(min((corpora / "vcc2016/evaluation_all" / voice).iterdir()), RATE)
    assert detect_speech(waveform + np.random.default_rng(0).normal(size=len(waveform)) * waveform.std() / 10)


@pytest.mark.parametrize("seed", range(3))
def test_planted_speakers_are_grouped_within_each_directory(seed):
    rng = np.random.default_rng(seed)
    means = {speaker: rng.normal(0, 0.5, 36) for speaker in "abc"}
    groups = [
        ["x/a0", "x/a1", "x/a2"],
        ["x/b0", "x/b1", "x/b2"],
        ["x/c0"],
        ["x/c1"],
        ["y/a0", "y/a1", "y/a2"],
    ]
    voices = {
        Path(name): Voice(list(rng.normal(means[name[2]], 0.15)), [1.0] * 36, 5.0, 0.2)
        for name in rng.permutation([name for group in groups for name in group])
    }
    assert sorted(group_by_speaker(voices, np.ones(36))) == [list(map(Path, group)) for group in groups]
