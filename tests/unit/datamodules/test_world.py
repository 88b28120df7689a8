import numpy as np
import pytest

from voxlens.datamodules import world
from voxlens.datamodules.audio.files import read_audio
from voxlens.datamodules.summary import Features


def test_all_pass_constants_are_the_usual_ones():
    assert [world.find_all_pass_constant(rate) for rate in (16000, 22050, 48000)] == [0.41, 0.455, 0.554]


@pytest.mark.parametrize("rate", [16000, 22050])
def test_the_mel_cepstrum_of_a_one_pole_filter_equals_its_series(rate):
    """With z^-1 = (w + a) / (1 + a w), -log(1 - p z^-1) is a power series in the warped delay w."""
    features, pole, a = Features(rate), 0.7, world.find_all_pass_constant(rate)
    envelope = np.abs(1 - pole * np.exp(-1j * np.linspace(0, np.pi, 513)))[None] ** -2
    m, warped = np.arange(1, 36), (pole - a) / (1 - pole * a)
    mcep = world.encode_envelope(envelope, features)
    assert mcep[0] == pytest.approx([-np.log(1 - pole * a), *((warped**m - (-a) ** m) / m)], abs=1e-9)
    assert world.decode_envelope(mcep, features) == pytest.approx(envelope, rel=1e-6)


@pytest.mark.parametrize("tracker", ["filled", "harvest", "dio"])
def test_a_planted_pitch_is_found_and_survives_synthesis(tracker):
    features, time = Features(f0_tracker=tracker), np.arange(8001) / 16000
    waveform = 0.1 * sum(np.sin(2 * np.pi * 150 * k * time) / k for k in range(1, 30))
    frames = world.analyze(waveform, features)
    resynthesized = world.synthesize(
        frames, world.compute_aperiodicity(waveform, frames.f0, features), 8001, features
    )
    assert len(resynthesized) == 8001
    assert resynthesized.std() == pytest.approx(waveform.std(), rel=0.2)
    assert np.median([frames.f0, world.track_f0(resynthesized, features)], 1) == pytest.approx(150, abs=1)


@pytest.mark.parametrize("rate", [8000, 11025, 12000, 15000])
def test_speech_stays_voiced_at_low_sample_rates(tiny_corpus, rate):
    features, waveform = Features(rate, f0_tracker="dio"), read_audio(tiny_corpus / "ljspeech/s01.ogg", rate)
    frames = world.analyze(waveform, features)
    noise = world.compute_aperiodicity(waveform, frames.f0, features)
    resynthesized = world.track_f0(world.synthesize(frames, noise, len(waveform), features), features)
    voiced = frames.f0 > 0
    assert np.mean(np.abs(resynthesized[voiced] / frames.f0[voiced] - 1) < 0.05) > 0.75
    assert np.median(noise[voiced, : noise.shape[1] // 8]) < 0.05
