import sys

import numpy as np
import pytest
import torch

from voxlens.core.errors import VoxlensError
from voxlens.datamodules.batch import Needs
from voxlens.datamodules.mel import log_mel
from voxlens.datamodules.streams import STREAMS


@pytest.fixture(autouse=True)
def isolate_stream_registry(monkeypatch):
    monkeypatch.setattr(STREAMS, "loaded", {})
    yield
    vars(STREAMS).pop("_installed", None)


@pytest.mark.parametrize("rate", [8000, 16000, 22050])
def test_log_mel_finds_a_tone_in_its_band_and_a_click_at_its_time(rate):
    click = np.zeros(10 * rate)
    click[9 * rate] = 1
    assert log_mel(click, rate).shape == (1001, 80)
    assert log_mel(click, rate).sum(1).argmax() == 900
    band = log_mel(np.sin(2 * np.pi * 1000 * np.arange(rate) / rate), rate)[50].argmax()
    mel = 2595 * np.log10(1 + np.array([1000, rate / 2]) / 700)
    assert band + 1 == pytest.approx(81 * mel[0] / mel[1], abs=0.6)


def test_log_mel_equals_the_filter_bank_of_transformers():
    peer = pytest.importorskip("transformers.audio_utils")
    waveform = np.random.default_rng(0).normal(size=8000)
    window, filters = peer.window_function(400), peer.mel_filter_bank(257, 80, 0, 8000, 16000)
    power = peer.spectrogram(waveform, window / window.sum(), 400, 160, 512, 2.0, pad_mode="constant")
    np.testing.assert_allclose(log_mel(waveform, 16000), np.log(power.T @ filters), atol=1e-3)


def compute_time_stream(waveform, rate):
    """Each frame holds its own time, and the sample there."""
    samples = np.arange(rate // 80, len(waveform), rate // 50)
    return torch.tensor(np.column_stack([samples / rate, waveform[samples]])), 1 / 50, 1 / 80


@pytest.mark.parametrize(("clock", "length"), [("samples", 8000), ("frames", 100)])
def test_a_plug_in_stream_is_aligned_on_either_clock(prepare_data, tiny_corpus, clock, length):
    STREAMS.register("times")(compute_time_stream)
    batcher = prepare_data(tiny_corpus, Needs(("times", "mel"), length, clock)).get_batcher("train")
    offsets = np.array([length, batcher.lengths[1] - length // 2])
    batch = batcher.cut(np.arange(2), offsets, length).apply(torch.clone)
    times = (offsets[:, None] + np.arange(length)) * batch.hop
    assert np.abs(batch["times"][0, :, 0].numpy() - times[0]).max() <= 0.01 + 1e-6
    assert batch["mel"].shape == (2, length, 80)
    assert batch[0] is batch["times"]
    assert batch["times"][1, : length // 2, 0].all()
    assert not batch["times"][1, length // 2 :].any()


def test_frames_are_counted_alike_with_and_without_world(prepare_data, tiny_corpus):
    lengths = [
        prepare_data(tiny_corpus, Needs((name,), 9, "frames")).get_batcher("val").lengths
        for name in ("mel", "f0")
    ]
    np.testing.assert_array_equal(*lengths)


def test_a_stream_is_cached_until_its_definition_changes(prepare_data, tiny_corpus):
    calls = []

    def scale():
        return factor

    @STREAMS.register("level")
    def constant(waveform, rate):
        calls.append(1)
        return np.full(len(waveform) // 160, scale()), 160 / rate

    observed = []
    for factor in (2.0, 2.0, 3.0):  # noqa: B007 (the stream reads it)
        observed.append(
            (prepare_data(tiny_corpus, Needs(("level",))).get_batcher("val")[0]["level"][0, 0], len(calls))
        )
    # Each time, it is also tried on the first recording of each of the three splits.
    assert observed == [(2, 24 + 3), (2, 24 + 6), (3, 48 + 9)]


def test_a_change_in_the_weights_of_a_stream_invalidates_the_cache(prepare_data, tiny_corpus):
    network = torch.nn.Linear(160, 1, bias=False).requires_grad_(False)

    @STREAMS.register("learned")
    def learned(waveform, rate):
        return network(torch.from_numpy(waveform).unfold(0, 160, 160)), 160 / rate

    before = prepare_data(tiny_corpus, Needs(("learned",))).get_batcher("val")[1]["learned"]
    network.weight *= 2
    assert torch.equal(
        prepare_data(tiny_corpus, Needs(("learned",))).get_batcher("val")[1]["learned"], 2 * before
    )


def test_an_installed_stream_is_served_and_an_edit_of_its_file_invalidates_the_cache(
    prepare_data, tiny_corpus, tmp_path, monkeypatch
):
    (info := tmp_path / "steady-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: steady\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[voxlens.streams]\nsteady = steady:steady\n")
    monkeypatch.syspath_prepend(tmp_path)
    for value in (7, 1234):
        (tmp_path / "steady.py").write_text(
            f"class Settings:\n    value = {value}\n"
            "def steady(waveform, rate):\n    return [Settings.value] * (len(waveform) // 160), 160 / rate\n"
        )
        monkeypatch.delitem(sys.modules, "steady", raising=False)
        vars(STREAMS).pop("_installed", None)
        STREAMS.loaded.clear()
        batch = (
            prepare_data(tiny_corpus, Needs(("steady",), 50, "frames"))
            .get_batcher("train")
            .get_training_batch(0, 0, 2)
        )
        assert batch["steady"].tolist() == [[value] * 50] * 2


@pytest.mark.parametrize(
    ("compute", "message"),
    [
        (lambda x, rate: x[::160], "must return"),
        (lambda x, rate: (log_mel(x, rate).T, 0.01), "first axis"),
        (lambda x, rate: (x[::160], 160), "in seconds"),
        (lambda x, rate: (x[::160] * np.nan, 0.01), "NaN"),
        (lambda x, rate: (x[:100], len(x) / rate / 100), "same hop"),
    ],
)
def test_a_faulty_stream_is_refused_before_training(prepare_data, tiny_corpus, compute, message):
    STREAMS.register("faulty")(compute)
    with pytest.raises(VoxlensError, match=message):
        prepare_data(tiny_corpus, Needs(("faulty",)))


def test_a_misspelt_stream_gets_the_nearest_name(prepare_data, tiny_corpus):
    with pytest.raises(VoxlensError, match="Did you mean 'mel'"):
        prepare_data(tiny_corpus, Needs(("mels",)))
