import sys

import numpy as np
import pytest
import torch
from scipy import fft, signal
from torch import nn

from voxlens.callbacks import Contents, Tap, Track
from voxlens.callbacks.activations import ActivationExtractor, Contract
from voxlens.callbacks.probes import TARGETS, acoustics
from voxlens.callbacks.probes.prober import Prober
from voxlens.core.errors import VoxlensError
from voxlens.datamodules import world
from voxlens.datamodules.linear_prediction import fit_linear_predictor


def make_tone(hertz, rate) -> Track:
    return Track(torch.sin(2 * torch.pi * hertz * torch.arange(rate // 2) / rate)[None], 1 / rate)


@pytest.mark.parametrize(("rate", "band"), [(16000, 0), (16000, 19), (22050, 7), (8000, 12)])
def test_a_tone_has_its_power_in_the_matching_band(rate, band):
    hertz = acoustics.compute_band_edges(rate)[band : band + 2].mean()
    energy = acoustics.band_energy(make_tone(hertz, rate)).values[0, 100]
    assert energy.argmax() == band
    assert energy[band] == pytest.approx(10 * np.log10(0.5), abs=0.3)


@pytest.mark.parametrize(("name", "bins"), [("wideband", 33), ("narrowband", 257)])
def test_spectra_are_blackman_windowed_transforms(name, bins):
    samples = torch.randn(1, 4000, generator=torch.Generator().manual_seed(0))
    track = TARGETS[name].function(Contents(waveform=Track(samples, 1 / 16000)))
    center, window = round(20 * track.hop * 16000), signal.get_window("blackman", 2 * bins - 2)
    direct = abs(fft.rfft(samples[0, center - bins + 1 : center + bins - 1].numpy() * window)) / window.sum()
    np.testing.assert_allclose(track.values[0, 20], direct, atol=1e-5)


@pytest.mark.parametrize("name", ["band_energy", "wideband", "narrowband", "mel", "mfcc"])
def test_a_click_peaks_at_its_timestamp(name):
    samples = torch.zeros(1, 22050)
    samples[0, 11025] = 1
    track = TARGETS[name].function(Contents(waveform=Track(samples, 1 / 22050, offset=1.0)))
    loudest = int(track.values[0, :, 0].argmax())
    assert track.offset + loudest * track.hop == pytest.approx(1.5, abs=max(track.hop, 0.002))


def test_f0_is_tracked_and_cached_if_there_is_no_label(monkeypatch):
    sawtooth = torch.from_numpy(signal.sawtooth(2 * np.pi * 160 * np.arange(8000) / 16000))[None]
    track = TARGETS["f0"].function(Contents(waveform=Track(sawtooth, 1 / 16000)))
    assert track.values.nanmedian().exp() == pytest.approx(160, rel=0.02)
    monkeypatch.delattr(world, "track_f0")
    cached = TARGETS["f0"].function(Contents(waveform=Track(sawtooth, 1 / 16000)))
    torch.testing.assert_close(cached.values, track.values, equal_nan=True)


def test_f0_is_trusted_only_where_both_trackers_agree(monkeypatch):
    tracks = {"harvest": [200.0, 200, 200, 200, 0], "dio": [209.0, 211, 100, 0, 200]}
    monkeypatch.setattr(world, "track_f0", lambda samples, features: np.array(tracks[features.f0_tracker]))
    assert acoustics.track_reliable_f0(make_tone(123, 8000), [160]).values.tolist() == [[200, 0, 0, 0, 0]]


def test_tracking_is_bounded_on_a_large_corpus_and_yields_enough_frames(monkeypatch):
    seconds = []

    def track(samples, features):
        seconds.append(len(samples) / 1000 * (features.f0_tracker == "harvest"))
        return np.linspace(100, 200, 201)

    monkeypatch.setattr(world, "track_f0", track)
    torch.manual_seed(0)
    ramp = torch.arange(100.0).expand(2, 100)[..., None]
    data = [(ramp, Contents(waveform=Track(torch.randn(2, 1000), 0.001))) for _ in range(200)]
    contract = Contract([Tap("seen", "0", 2, 1, 0.01)], data, contents=lambda batch: batch[1])
    prober = Prober(ActivationExtractor(nn.Sequential(nn.Identity()), contract), ["f0"], positions=4000)
    keeper = prober.create_consumer()
    prober.extractor.capture([keeper])
    (reading,) = prober.read(keeper.gather())
    assert sum(seconds) == pytest.approx(20, abs=2)
    assert reading.score.value > 0.99
    assert reading.score.facts["rows"] > 900


def test_linear_prediction_recovers_an_autoregressive_process():
    noise = np.random.default_rng(0).normal(size=(2, 20000))
    samples = torch.from_numpy(signal.lfilter([1], [1, -1.2, 0.5], noise))
    coefficients = fit_linear_predictor(list(samples), 8)
    np.testing.assert_allclose(coefficients, [1.2, -0.5, 0, 0, 0, 0, 0, 0], atol=0.03)
    error = samples[:, 1:] - acoustics.predict_next(samples, coefficients)[:, :-1]
    assert (error - torch.from_numpy(noise[:, 1:])).std() < 0.05


def test_a_torchaudio_import_failure_is_reported(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchaudio", None)
    with pytest.raises(VoxlensError, match="mismatch"):
        acoustics.import_torchaudio()
