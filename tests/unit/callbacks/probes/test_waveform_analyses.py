"""A delay line that reads an autoregressive process, for which every answer is known."""

import numpy as np
import pytest
import torch
from scipy import signal
from torch import nn

from voxlens.callbacks import Contents, Tap, Track
from voxlens.callbacks.activations import ActivationExtractor, Contract
from voxlens.callbacks.activations.control_weights import ControlWeights
from voxlens.callbacks.analysis import AnalysisContext
from voxlens.callbacks.probes import acoustics
from voxlens.callbacks.probes.suite import ProbeSuite
from voxlens.callbacks.runner import run_pass
from voxlens.callbacks.waveform import crossover, cumulative
from voxlens.callbacks.waveform.spectrograms import SPECTRA
from voxlens.core.results import RowKey

RATE, SAMPLES = 4000, 3000


class Delays(nn.Module):
    """L1 holds x[t], L2 holds x[t-1], and L3 a 5 Hz and a 1 kHz tone. One gate unit falls as F0 rises."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))
        self.L1, self.L2, self.L3, self.gate = (nn.Identity() for _ in range(4))

    def analysis_feed(self, batch):
        x, f0, noise = batch
        phase = 2 * torch.pi * torch.arange(SAMPLES)[None] / RATE
        self.L1(torch.stack([x * self.gain, noise[0]], 2))
        self.L2(torch.stack([nn.functional.pad(x, (1, -1)), noise[1]], 2))
        self.L3(100 + torch.stack([3 * (4 * phase).sin(), 2 * (1000 * phase + 1).sin()], 2))
        self.gate(torch.stack([noise[2], -f0 * self.gain + noise[3]], 2))

    def analysis_taps(self):
        return [Tap(name, name, 2, 1, 1 / RATE) for name in ("L1", "L2", "L3")]

    def analysis_unit_taps(self):
        return [Tap("L1.gate", "gate", 2, 1, 1 / RATE)]

    def analysis_references(self, batch):
        x, _, noise = batch
        return {"quantisation": x + noise[0] / 10, "model_output": 1.2 * x * self.gain}


def contents(batch):
    return Contents(waveform=Track(batch[0], 1 / RATE), labels={"f0": Track(batch[1], 1 / RATE)})


@pytest.fixture(scope="module")
def batches():
    torch.manual_seed(0)
    signals = torch.from_numpy(signal.lfilter([1], [1, -1.2, 0.5], torch.randn(24, 1, SAMPLES))).float()
    return [(x, 100 + 100 * torch.rand(1, SAMPLES), torch.randn(4, 1, SAMPLES)) for x in signals]


def run_suite(model, contract, *arguments, **options):
    suite = ProbeSuite(model, *arguments, **options)
    initial = {name: torch.zeros_like(parameter) for name, parameter in model.named_parameters()}
    suite.setup(
        AnalysisContext(
            ActivationExtractor(model, suite.extend_contract(contract)), ControlWeights(model, initial)
        )
    )
    suite.probes.controls = ("initial",)
    return suite, suite.run()


@pytest.fixture(scope="module")
def results(batches):
    contract = Contract(data=batches, contents=contents)
    return run_suite(Delays(), contract, ["waveform", "next_sample", "f0"], positions=10**6)


@pytest.fixture(scope="module")
def table(results):
    return results[1]


def get_values(table, metric, target, condition="trained"):
    return {layer: row.value for layer, row in table.select(metric, target, condition).items()}


def decibels(ratio):
    return pytest.approx(10 * np.log10(ratio), abs=0.3)


# With unit innovations, the process has a variance of 1 / 0.27 and a lag-one correlation of 0.8.
def test_each_layer_adds_what_theory_says_to_the_next_sample(table):
    alone, together = (get_values(table, kind, "next_sample") for kind in ("probe", "cumulative"))
    assert alone == {"L1": decibels(1 / 0.36), "L2": decibels(1 / (1 - 0.46**2)), "L3": decibels(1)}
    assert together == {"L1": decibels(1 / 0.36), "L2": decibels(1 / 0.27), "L3": decibels(1 / 0.27)}


def test_the_cumulative_regression_equals_a_direct_one(results, batches, table):
    x = np.stack(
        [np.c_[x[0], n[0, 0], np.r_[0, x[0, :-1]], n[1, 0], np.ones(SAMPLES)] for x, _, n in batches]
    )
    folds = results[0].analyses[1].folds.numpy()
    truth, guess = x[:, 1:, 0], np.zeros((len(x), SAMPLES - 1))
    for fold in range(4):
        weights = np.linalg.lstsq(
            x[folds != fold, :-1].reshape(-1, 5), truth[folds != fold].ravel(), rcond=None
        )[0]
        guess[folds == fold] = x[folds == fold, :-1] @ weights
    direct = 10 * np.log10(truth.var() / np.mean((guess - truth) ** 2))
    assert get_values(table, "cumulative", "next_sample")["L2"] == pytest.approx(direct, abs=1e-5)


def test_references_are_compared_with_their_own_samples(table):
    assert get_values(table, "reference", "waveform") == {"quantisation": decibels(100 / 0.27)}
    assert get_values(table, "reference", "next_sample") == {
        "linear_prediction": decibels(1 / 0.27),
        "model_output": decibels(1 / (1 + 1.44 - 2.4 * 0.8)),
    }


def test_the_crossover_parts_a_slow_tone_from_a_fast_one(table):
    for band, amplitude in (("baseband", 3), ("wideband", 2)):
        largest, other = table.series[RowKey(f"{band}_singular_values", layer="L3")]
        assert largest == pytest.approx(amplitude / 2**0.5, rel=0.02) and other < 0.05


def test_the_crossover_equals_scipys_filters():
    x = torch.randn(500, 3, generator=torch.Generator().manual_seed(0))
    x[0] = 0
    for output, kind in zip(crossover.apply_crossover(x, 16000, 3), ("lowpass", "highpass"), strict=True):
        section = signal.butter(1, 80, kind, fs=16000, output="sos")
        np.testing.assert_allclose(output, signal.sosfilt(np.r_[section, section], x, axis=0)[::3], atol=1e-9)


def test_a_unit_that_follows_f0_is_found_whatever_its_sign(table):
    assert table.series[RowKey("unit_f0", layer="L1.gate")] == pytest.approx([0, -1], abs=0.06)
    assert get_values(table, "best_unit", "f0")["L1.gate"] > 0.99


def test_the_initial_weights_reach_every_analysis(table):
    assert get_values(table, "probe", "waveform", "initial")["L1"] == decibels(1)
    assert get_values(table, "cumulative", "next_sample", "initial")["L1"] == decibels(1)
    assert get_values(table, "reference", "next_sample", "initial")["model_output"] == decibels(1)
    assert abs(get_values(table, "best_unit", "f0", "initial")["L1.gate"]) < 0.06


def test_the_cumulative_regression_stops_where_positions_are_too_few(results, monkeypatch, caplog):
    monkeypatch.setattr(cumulative, "MIN_ROWS_PER_UNIT", 12_000)
    suite, _ = results
    table, _ = run_pass([suite.analyses[1], suite.probes])
    assert list(get_values(table, "cumulative", "waveform")) == ["L1", "L2"]
    assert "stop before L3" in caplog.text


def test_a_spectrum_is_rebuilt_for_an_utterance_that_its_probe_never_saw(batches):
    class Spectra(nn.Module):
        def __init__(self):
            super().__init__()
            self.seen = nn.Identity()

        def forward(self, x):
            return self.seen(acoustics.spectrogram(Track(x, 1 / RATE), 0.004).values.log())

    tap = Tap("seen", "seen", 2, 1, 2 / RATE)
    suite, _ = run_suite(Spectra(), Contract([tap], batches, contents=contents), ["wideband"], positions=2000)
    arrays = suite.spectrograms.arrays
    assert len(arrays["wideband_seconds"]) == SAMPLES // 4 + 1
    np.testing.assert_allclose(arrays["wideband_trained"], arrays["wideband_target"], atol=0.01)


def test_a_network_of_frames_pays_for_none_of_the_waveform_analyses(batches):
    """Its first layer is fast enough for the crossover, as in a convolutional front end."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Unflatten(1, (1, -1)), nn.Conv1d(1, 4, 2, 2), nn.Conv1d(4, 4, 20, 20))
    taps = [Tap("C1", "1", 1, 2, 2 / RATE), Tap("C2", "2", 1, 2, 40 / RATE)]
    _, table = run_suite(
        model, Contract(taps, batches, contents=contents), positions=500, excluded_targets=SPECTRA
    )
    assert {key.metric for key in [*table.rows, *table.series]} == {"probe"}
    assert {key.target for key in table.rows} == {"f0", "band_energy", "mel", "mfcc", "cca_mel"}
