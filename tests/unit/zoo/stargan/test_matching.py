import pytest
import torch
from torch.nn import functional as F

from voxlens.zoo.stargan import matching
from voxlens.zoo.stargan.auxiliary import compute_band_powers
from voxlens.zoo.stargan.matching import BLOCK_SIZE, Matcher, find_nearest


def test_the_nearest_keys_are_the_best_of_the_best_blocks():
    similarity = torch.randn(5, 9 * BLOCK_SIZE, generator=torch.Generator().manual_seed(0))
    expected = similarity.view(5, 9, BLOCK_SIZE).amax(2).topk(3).values
    assert torch.equal(similarity.gather(1, find_nearest(similarity, 3)), expected)


def test_without_parallel_speech_a_planted_difference_between_voices_is_recovered():
    torch.manual_seed(0)
    phones = torch.randn(12, 36)
    voices = [phones, phones @ torch.linalg.matrix_exp(0.08 * torch.randn(36, 36))]

    def synthesize(voice, text):
        frames = voices[voice][text.repeat_interleave(16)]
        return F.avg_pool1d(frames.T, 5, 1, 2).T + 0.1 * torch.randn_like(frames)

    matcher = Matcher([synthesize(voice, torch.randint(12, (400,))) for voice in (0, 1)], torch.ones(36), 4)
    text = torch.randint(12, (20,))
    inputs, expected = synthesize(0, text), synthesize(1, text)
    actual = matcher(inputs[None], torch.tensor([0]), torch.tensor([1]))[0]
    assert (actual - expected).norm() < 0.5 * (inputs - expected).norm()


def test_sinusoidal_modulation_has_power_in_one_band():
    sinusoid = torch.sin(2 * torch.pi * 10 / 64 * torch.arange(256.0))[:, None]
    variance, *bands = compute_band_powers(sinusoid)[0].tolist()
    assert variance == pytest.approx(0.5, abs=0.01)
    assert bands[4] > 0.99 * sum(bands)


def test_speakers_beyond_the_joint_fit_are_matched_at_a_fixed_cost_each(monkeypatch):
    torch.manual_seed(0)
    phones, searches, search = torch.randn(12, 36), [], matching._search
    voices = [phones @ torch.linalg.matrix_exp(0.05 * torch.randn(36, 36)) for _ in range(9)]
    monkeypatch.setattr(matching, "MAX_ANCHORS", 3)
    monkeypatch.setattr(matching, "_search", lambda *inputs: searches.append(1) or search(*inputs))

    def synthesize(voice, text):
        frames = voices[voice][text.repeat_interleave(16)]
        return F.avg_pool1d(frames.T, 5, 1, 2).T + 0.1 * torch.randn_like(frames)

    matcher = Matcher([synthesize(voice, torch.randint(12, (128,))) for voice in range(9)], torch.ones(36), 4)
    assert len(searches) == 3 * 2 * matching.ROUNDS + 6 * 2 * matching.JOINING_ROUNDS
    text = torch.randint(12, (20,))
    for source, target in ((1, 2), (0, 7), (6, 8)):  # The anchors are 0, 4 and 8.
        inputs, expected = synthesize(source, text), synthesize(target, text)
        actual = matcher(inputs[None], torch.tensor([source]), torch.tensor([target]))[0]
        assert (actual - expected).norm() < 0.6 * (inputs - expected).norm()
