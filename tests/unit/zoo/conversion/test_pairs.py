from itertools import product

import numpy as np
import pytest

from voxlens.datamodules import world
from voxlens.datamodules.audio.files import read_audio
from voxlens.datamodules.corpora import CORPORA
from voxlens.datamodules.summary import Features
from voxlens.zoo.conversion.measures import find_audible_frames
from voxlens.zoo.conversion.pairs import compute_agreement, verify_pairs

FEATURES = Features(f0_tracker="dio")


def assert_paired_by_text(first, second):
    """Assert that only recordings at equal indices of the two speakers' lists are paired."""
    mceps = (
        [world.analyze(read_audio(file, 16000), FEATURES).mcep for file in recordings]
        for recordings in (first, second)
    )
    a, b = ([mcep[find_audible_frames(mcep, FEATURES)] for mcep in recordings] for recordings in mceps)
    agreements = np.array([compute_agreement(x, y) for x, y in product(a, b)]).reshape(len(a), len(b))
    is_parallel = np.eye(len(a), dtype=bool)
    assert all(verify_pairs(agreements[is_parallel]))
    assert not any(verify_pairs(agreements[~is_parallel]))
    assert compute_agreement(a[0], a[0]) == pytest.approx(1)
    assert compute_agreement(a[0][:3], a[0][:3]) == 0


def test_synthetic_voices_are_paired_by_text():
    assert_paired_by_text(
        *(sorted((CORPORA["demo"].root / voice).glob("*.ogg"))[:6] for voice in ("john", "ljspeech"))
    )


def test_real_voices_are_paired_by_text(corpora):
    assert_paired_by_text(
        *(sorted((corpora / "vcc2016/evaluation_all" / voice).iterdir())[:6] for voice in ("SF1", "TM3"))
    )
