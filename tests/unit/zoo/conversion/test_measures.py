import functools
import math
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import uniform_filter1d

from voxlens.datamodules.corpora import CORPORA
from voxlens.datamodules.speech import SpeechData
from voxlens.datamodules.summary import Features, Voice
from voxlens.datamodules.world import Frames
from voxlens.zoo.conversion.dtw import find_warping_path
from voxlens.zoo.conversion.frames import convert_f0, convert_frames
from voxlens.zoo.conversion.measures import ModulationStatistics, Speech, compute_aligned_errors
from voxlens.zoo.conversion.validation import Validation
from voxlens.zoo.stargan.module import StarGAN


@settings(max_examples=30, deadline=None, derandomize=True)
@given(rows=st.integers(1, 8), columns=st.integers(1, 8), seed=st.integers(0, 99))
def test_warping_path_has_minimum_cost(rows, columns, seed):
    cost = np.random.default_rng(seed).random((rows, columns))

    @functools.cache
    def compute_min_cost(i, j):
        if min(i, j) < 0:
            return 0 if i == j else math.inf
        return cost[i, j] + min(
            compute_min_cost(i - 1, j), compute_min_cost(i, j - 1), compute_min_cost(i - 1, j - 1)
        )

    assert cost[*find_warping_path(cost).T].sum() == pytest.approx(compute_min_cost(rows - 1, columns - 1))


def test_mcd_and_f0_error_are_invariant_to_tempo_level_and_silence():
    mcep = np.random.default_rng(0).normal(size=(60, 36)) * 0.05
    other = np.repeat(mcep + np.eye(36)[0] + 0.1 * np.eye(36)[5], 2, 0)
    other = np.concatenate([other, -9 * np.eye(36)[[0] * 20]])
    a, b = Frames(np.full(60, 100.0), mcep), Frames(np.full(140, 200.0), other)
    errors = compute_aligned_errors(Speech.from_frames(a, Features()), Speech.from_frames(b, Features()))
    assert errors == pytest.approx((10 / math.log(10) * math.sqrt(2 * 0.1**2), 1200))


def test_rescaled_blur_passes_the_variance_ratio_and_fails_the_modulation_distance():
    def summarize(mcep):
        statistics = ModulationStatistics()
        statistics.add(Speech(np.zeros(len(mcep)), mcep))
        return statistics

    mcep = np.random.default_rng(0).normal(size=(4000, 35))
    blurred, real = uniform_filter1d(mcep, 5, 0), summarize(mcep)
    assert summarize(2 * mcep).compute_variance_ratio(real) == pytest.approx(4)
    assert summarize(2 * mcep).compute_distance(real) == pytest.approx(20 * math.log10(2))
    assert summarize(blurred / blurred.std(0)).compute_variance_ratio(real) == pytest.approx(1, abs=0.01)
    assert summarize(blurred / blurred.std(0)).compute_distance(real) > 5


def test_f0_keeps_its_standard_score_and_unvoiced_stays_unvoiced():
    source, target = Voice([], [], math.log(100), 0.1), Voice([], [], math.log(200), 0.2)
    converted = convert_f0(np.array([0, 100, 100 * math.exp(0.1)]), source, target)
    assert converted == pytest.approx([0, 200, 200 * math.exp(0.2)])


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (lambda x: 0.1 * x, "varies far less"),
        (lambda x: np.random.default_rng(0).normal(size=x.shape), "ignores the input"),
        (lambda x: x, "ignores the target"),
    ],
)
def test_collapse_is_logged_and_penalized(network, message, tiny_corpus, caplog):
    data = SpeechData("folder", tiny_corpus, f0_tracker="dio")
    scores = validate(data, network, step=500)
    assert "Collapse at step 500" in caplog.text
    assert message in caplog.text
    assert scores["distance"] >= validate(data, None, step=500)["distance"] - 1e-9


def validate(data, network, step=0):
    voices = data.prepare(StarGAN().needs).voices
    validation = Validation(
        data, lambda frames, voice, name: convert_frames(frames, voice, voices[name], network)
    )
    for row in range(len(data.get_batcher("val"))):
        validation.add(row)
    return validation.finish(step)


def test_a_key_keeps_its_definition_when_speakers_without_pairs_join(tiny_corpus, tmp_path):
    voices = shutil.copytree(tiny_corpus, tmp_path / "voices")
    for index, name in enumerate(("cori", "norman")):
        (voices / name).mkdir()
        shutil.copy(CORPORA["demo"].root / f"{name}/s4{index}.ogg", voices / name)
    before, after = (
        validate(SpeechData("folder", root, f0_tracker="dio"), None) for root in (tiny_corpus, voices)
    )
    assert before["paired"] == 1
    assert after["paired"] < 0.5
    assert after["mcd"] == pytest.approx(before["mcd"])
    for scores in (before, after):
        assert scores["distance"] == pytest.approx(scores["mcd"] + scores["modulation_distance"])
        assert scores["distance_nearest"] == pytest.approx(
            scores["mcd_nearest"] + scores["modulation_distance"]
        )
