"""Which utterances an analysis reads, for given targets."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile

from voxlens.datamodules.batch import Needs
from voxlens.datamodules.selection import order_for_targets
from voxlens.datamodules.speech import SpeechData
from voxlens.datamodules.utterance import Utterance


def make_corpus(speaker_count, utterance_count, get_attributes=lambda speaker, index: {}):
    return [
        Utterance(f"{speaker}/{n}", Path(), str(speaker), split="test", attributes=get_attributes(speaker, n))
        for speaker in range(speaker_count)
        for n in range(utterance_count)
    ]


@pytest.mark.parametrize("targets", [[], ["hum"], ["Hum", "f0"]])
def test_labelled_utterances_come_first(targets):
    corpus = make_corpus(1, 1132, lambda speaker, n: {"hum": "ab"[n % 2]} if n < 60 else {})
    selected = order_for_targets(corpus, targets, 128)[:128]
    assert Counter(u.attributes.get("hum") for u in selected) == {"a": 30, "b": 30, None: 68}


@pytest.mark.parametrize("targets", [[], ["dialect"]])
def test_every_class_of_a_speaker_attribute_gets_several_speakers(targets):
    corpus = make_corpus(
        500, 6, lambda n, index: {"dialect": str(n % 20), "sex": "fm"[n % 7 % 2], "age": n / 9}
    )
    selected = order_for_targets(corpus, targets, 128)[:128]
    speaker_counts = Counter(
        dialect for dialect, _ in {(u.attributes["dialect"], u.speaker) for u in selected}
    )
    assert len(speaker_counts) == 20
    assert min(speaker_counts.values()) >= 3


def test_unrequested_label_does_not_displace_a_requested_one():
    corpus = make_corpus(4, 100, lambda speaker, n: {"first": 1.0} if n < 10 else {"second": 1.0})
    assert all("first" in u.attributes for u in order_for_targets(corpus, ["first"], 40)[:40])


def test_aligned_utterances_come_first_for_phones():
    corpus = [replace(u, labels=Path()) if u.speaker == "7" else u for u in make_corpus(40, 20)]
    assert sum(bool(u.labels) for u in order_for_targets(corpus, ["phone"], 40)[:40]) == 20


def test_labelled_training_utterances_make_up_a_shortfall():
    corpus = make_corpus(2, 100, lambda speaker, n: {"hum": "ab"[n % 2]} if n < 20 else {})
    corpus = [replace(u, split="train") if 2 <= int(u.id[2:]) < 20 else u for u in corpus]
    selected = order_for_targets(corpus, ["hum"], 64, min_labelled=16)[:64]
    assert Counter(u.split for u in selected if u.attributes) == {"test": 4, "train": 12}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    directory, random = tmp_path_factory.mktemp("speakers"), np.random.default_rng(0)
    for speaker in range(12):
        (directory / f"SF{speaker}").mkdir()
        for index in range(5):
            soundfile.write(directory / f"SF{speaker}/{index}.wav", random.normal(0, 0.1, 1600), 16000)
    return directory


@pytest.mark.parametrize(("chosen_count", "expected_count"), [(0, 8), (8, 8), (11, 11)])
def test_chosen_speakers_are_all_sampled_and_counted(root, chosen_count, expected_count):
    data = SpeechData(root=root, speakers=[f"SF{n}" for n in range(chosen_count)])
    data.prepare_held_out(Needs())
    utterances = data.select_analysis_utterances(24).utterances
    assert len({u.speaker for u in utterances}) == expected_count
    assert f"24 utterances were read, from {expected_count} speakers" in data.describe(utterances)[0]


def test_one_speaker_can_be_a_bare_string(root):
    assert SpeechData(root=root, speakers="SF1").prepare_held_out(Needs()).speakers == ["SF1"]
