"""The speech and labels that an analysis is given."""

import shutil
from collections import Counter

import numpy as np
import pytest
import soundfile
import torch

from voxlens.core.contract import DataRequirement, SpeechSupply
from voxlens.datamodules.audio.files import read_audio
from voxlens.datamodules.batch import Needs
from voxlens.datamodules.speech import SpeechData
from voxlens.datamodules.splits import fingerprints


def get_split_names(data, batches):
    split = {u.id: name for name, members in data.utterances.items() for u in members}
    return [split[name] for batch in batches for name in batch.ids]


@pytest.mark.parametrize("needs", [Needs(), Needs(("mcep",), 64, "frames")])
@pytest.mark.parametrize(
    ("amount", "splits"),
    [
        (DataRequirement(), {"val"}),
        (DataRequirement(6), {"val"}),
        (DataRequirement(1, 6), {"val", "test"}),
        (DataRequirement(30), {"val", "test", "train"}),
        (DataRequirement(1, 13), {"val", "test", "train"}),
    ],
)
def test_a_supply_gives_enough_and_held_out_speech_first(prepare_data, tiny_corpus, needs, amount, splits):
    data = prepare_data(tiny_corpus, needs)
    supply = data.build_excerpt_supply(0.5)
    assert isinstance(supply, SpeechSupply)
    batches = supply.take(amount)
    seconds = sum(batch.contents().lengths.sum().item() for batch in batches)
    assert amount.seconds <= seconds + 1e-9 < max(amount.seconds, amount.utterances / 2, 1) + 0.5
    assert len({name for batch in batches for name in batch.ids}) >= amount.utterances
    assert all(batch.mask.all() and 2 <= len(batch.ids) <= 8 for batch in batches)
    assert set(get_split_names(data, batches)) == splits
    assert set(batches[0].speaker.tolist()) == {0, 1}
    flags = [flag for batch in batches for flag in batch.contents().trained_on]
    assert flags == [split == "train" for split in get_split_names(data, batches)]
    assert all(torch.equal(a[0], b[0]) for a, b in zip(batches, supply.take(amount), strict=True))


@pytest.fixture(scope="module")
def ramps(tmp_path_factory):
    """Twelve speakers of eight files. Between a little noise, a sample's value is a tenth of its time."""
    root, random = tmp_path_factory.mktemp("ramps"), np.random.default_rng(0)
    for speaker in range(12):
        (directory := root / f"p{speaker:02}").mkdir()
        for number in range(8):
            waveform = np.arange(16000) / 160000
            waveform[1::2] = random.normal(0, 0.1, 8000)
            soundfile.write(directory / f"{number}.wav", waveform, 16000, "FLOAT")
            (directory / f"{number}.phn").write_text("0 5000 ah0\n5000 9000 ah1\n12000 16000 s\n")
            (directory / f"{number}.wrd").write_text("0 9000 aha\n")
    rows = [f"p{n:02},{'north' if n % 2 else 'south'},{20.5 + n}" for n in range(11)]
    (root / "labels.csv").write_text("\n".join(["speaker,accent,age", *rows, "p11,,"]))
    return root


def test_excerpts_carry_their_segments_and_labels_and_never_overlap(prepare_data, ramps):
    data = prepare_data(ramps, labels=ramps / "labels.csv", phone_folding="stress")
    seen = Counter()
    for batch in data.build_excerpt_supply(0.3).take(DataRequirement(1e6)):
        contents = batch.contents()
        labels, classes = contents.labels, contents.classes
        assert "f0" not in labels
        assert classes["phone"] == ["ah", "s"]
        for row, name in enumerate(batch.ids):
            start = round(contents.waveform.values[row, 0].item() * 160000)
            seen.update((name, part) for part in range(start // 100, start // 100 + 48))
            at = start + 80 * np.arange(60)
            assert (
                labels["phone"].values[row].tolist()
                == np.select([at < 9000, at >= 12000], [0, 1], -1).tolist()
            )
            words = [(0, pytest.approx(min(0.3, (9000 - start) / 16000)), "aha")] if start < 9000 else []
            assert contents.segments["word"][row] == words
            number, accent, age = int(name[1:3]), labels["accent"][row], labels["age"][row]
            assert classes["speaker"][labels["speaker"][row]] == name[:3]
            if number == 11:
                assert accent < 0
                assert age.isnan()
            else:
                assert (classes["accent"][accent], age) == (["south", "north"][number % 2], 20.5 + number)
    assert len(seen) == 96 * 3 * 48
    assert set(seen.values()) == {1}


def test_whole_utterances_come_from_test_then_validation_then_training_as_needed(prepare_data, tiny_corpus):
    data = prepare_data(tiny_corpus)
    assert get_split_names(data, data.select_analysis_utterances()) == ["test"] * 4 + ["val"] * 4
    assert get_split_names(data, data.select_analysis_utterances(5)) == ["test"] * 4 + ["val"]
    assert (
        get_split_names(data, data.select_analysis_utterances(min_amount=DataRequirement(utterances=11)))[8:]
        == ["train"] * 3
    )
    seconds = [
        batch.contents().lengths.item()
        for batch in data.select_analysis_utterances(min_amount=DataRequirement(40))
    ]
    assert sum(seconds[:-1]) < 40 <= sum(seconds)


def test_a_held_out_corpus_is_read_only_as_far_as_it_is_used(ramps, tmp_path, monkeypatch):
    monkeypatch.setenv("VOXLENS_CACHE", str(tmp_path))
    read, original = [], fingerprints.read_utterance
    monkeypatch.setattr(
        fingerprints, "read_utterance", lambda *arguments: read.append(1) or original(*arguments)
    )
    data = SpeechData("folder", ramps)
    data.prepare_held_out(Needs())
    selected = data.select_analysis_utterances(20)
    assert list(Counter(u.speaker for u in selected.utterances).values()) == [3] * 4 + [2] * 4
    assert len(read) == 20
    assert len(data.select_analysis_utterances()) == 96
    assert selected[0].contents().trained_on == [False]


def test_copies_and_unusable_files_of_a_held_out_corpus_are_replaced(voices, caplog):
    for number in range(1, 7):
        shutil.copy(voices / f"john/s{number:02}.ogg", voices / f"john/copy{number}.ogg")
        (voices / f"john/empty{number}.wav").touch()
    data = SpeechData("folder", voices)
    data.prepare_held_out(Needs())
    assert len({batch["audio"].numpy().tobytes() for batch in data.select_analysis_utterances(22)}) == 22
    assert "is empty" in caplog.text
    assert "copies" in caplog.text


def test_another_model_reads_the_same_utterances_in_its_own_streams(prepare_data, tiny_corpus):
    utterances = prepare_data(tiny_corpus).select_analysis_utterances(2).utterances
    other = SpeechData(speakers=["cori"], sample_rate=8000)
    other.prepare_held_out(Needs(("mel",), clock="frames"))
    for utterance, batch in zip(utterances, other.build_batcher(utterances), strict=True):
        expected = read_audio(utterance.audio, 8000)
        np.testing.assert_array_equal(batch["audio"][0, : len(expected)], expected)
        contents = batch.contents()
        assert contents.classes["speaker"][contents.labels["speaker"]] == utterance.speaker
        assert batch[0].shape == (1, len(expected) // 40 + 1, 80)
