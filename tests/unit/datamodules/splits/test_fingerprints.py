"""Splits follow the audio, whatever the files are called."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import soxr
import torch

from voxlens.core.contract import DataRequirement
from voxlens.core.errors import VoxlensError
from voxlens.datamodules.audio.files import find_audio, read_audio
from voxlens.datamodules.batch import Needs
from voxlens.datamodules.speech import SpeechData
from voxlens.datamodules.splits.fingerprints import compute_fingerprints, find_duplicates
from voxlens.datamodules.summary import Features, Summary
from voxlens.datamodules.utterance import Utterance


def read_waveforms(data, *splits):
    """The splits' recordings, told apart by their samples and not by the code under test."""
    return {read_audio(u.audio, 16000).tobytes() for split in splits for u in data.utterances[split]}


def renumber(root, steps=(5, 3)):
    """Each speaker's files get one another's names."""
    for directory, step in zip(sorted(root.iterdir()), steps, strict=True):
        files = {file: file.read_bytes() for file in directory.iterdir()}
        for file, content in files.items():
            file.with_stem(f"s{(int(file.stem[1:]) + step) % 12 + 1:02}").write_bytes(content)


def make_format_1_summary(summary):
    old = ("features", "speakers", "phones", "audio_mean", "audio_std", "voices", "splits")
    return Summary.from_dict({name: summary.to_dict()[name] for name in old})


COPY_WRITERS = {
    "john/{} (1).wav": lambda path, x, _: soundfile.write(path, x, 16000, "FLOAT"),
    "ljspeech/more/x{}.flac": lambda path, x, _: soundfile.write(path, -0.2 * x, 16000),
    "john/8k{}.wav": lambda path, x, _: soundfile.write(path, soxr.resample(x, 16000, 8000), 8000),
    "john/late{}.mp3": lambda path, x, _: soundfile.write(path, np.pad(x, (4321, 999)), 16000),
    "john/phone{}.m4a": lambda path, x, encode: encode(path, x, 16000),
}


@pytest.mark.parametrize("name", COPY_WRITERS)
def test_copies_are_one_recording_and_leave_the_splits_as_they_were(
    prepare_data, voices, encode, caplog, name
):
    clean = prepare_data(voices).summary
    (voices / name).parent.mkdir(exist_ok=True)
    for file in sorted(voices.glob("john/*.ogg")):
        COPY_WRITERS[name](voices / name.format(file.stem), read_audio(file, 16000), encode)
    assert prepare_data(voices).summary == clean
    assert "12 recording(s) that are copies" in caplog.text


def test_a_copy_across_a_corpus_own_splits_stays_in_training(tiny_corpus, tmp_path):
    for name, copied in {"s01": "s01", "s02": "s02", "s35": "s03", "s43": "s04", "s44": "s01"}.items():
        (tmp_path / "john").mkdir(exist_ok=True)
        shutil.copy(tiny_corpus / f"john/{copied}.ogg", tmp_path / f"john/{name}.ogg")
    splits = SpeechData("demo", tmp_path).prepare(Needs()).splits
    assert splits["test"] == ["john/s43"]
    assert "john/s01" in splits["train"]


def test_recordings_that_are_only_similar_are_all_kept(tmp_path):
    for number in range(12):
        soundfile.write(
            tmp_path / f"{number}.wav", np.sin(np.arange(16000) * (0.2 + number / 500)) / 2, 16000
        )
    utterances = [Utterance(path.name, path, "a", path.name) for path in find_audio(tmp_path)]
    assert not find_duplicates(utterances, compute_fingerprints(utterances)[0])


def test_real_readings_of_the_same_texts_are_not_copies(corpora):
    utterances = [Utterance(str(path), path, "a", "") for path in find_audio(corpora / "vcc2018")]
    assert len(utterances) == 140
    assert not find_duplicates(utterances, compute_fingerprints(utterances)[0])


def test_a_speaker_with_only_m4a_files_is_read(prepare_data, voices, encode):
    for file in voices.glob("john/*.ogg"):
        encode(file.with_suffix(".m4a"), read_audio(file, 16000), 16000)
        file.unlink()
    assert (
        sum(u.speaker == "john" for members in prepare_data(voices).utterances.values() for u in members)
        == 12
    )


@pytest.mark.parametrize("change", [renumber, lambda root: (root / "john").rename(root / "zed")])
def test_a_run_finds_its_recordings_under_other_names(prepare_data, voices, change):
    needs = Needs(("audio", "phones"))
    before = prepare_data(voices, needs)
    expected = before.get_batcher("train").get_training_batch(0, 7, 8), read_waveforms(before, "test")
    change(voices)
    after = prepare_data(voices, needs, stored=Summary.from_dict(before.summary.to_dict()))
    batch = after.get_batcher("train").get_training_batch(0, 7, 8)
    for name in ("audio", "phones", "speaker", "sentence"):
        assert torch.equal(getattr(batch, name), getattr(expected[0], name))
    assert read_waveforms(after, "test") == expected[1]
    assert after.summary == before.summary


def test_a_re_encoded_recording_is_reported_and_a_replaced_one_refused(prepare_data, voices, caplog):
    stored, file = prepare_data(voices).summary, voices / "john/s01.ogg"
    waveform = read_audio(file, 16000)
    soundfile.write(file, waveform / 2, 16000)
    assert prepare_data(voices, stored=stored).summary == stored
    assert "re-encoded" in caplog.text
    soundfile.write(file, waveform[::-1], 16000)
    with pytest.raises(VoxlensError, match=r"audio has changed(.|\n)*john/s01"):
        prepare_data(voices, stored=stored)


def transcribe(root):
    for file in root.glob("*/*.ogg"):
        file.with_suffix(".txt").write_text(f"these are the words of {file.stem}")


def transcribe_crosswise(root):
    """It turns out that the second speaker read the texts in another order."""
    for file in root.glob("*/*.ogg"):
        number = int(file.stem[1:]) + 5 * (file.parent.name == "john")
        file.with_suffix(".txt").write_text(f"text number {number % 12}")


@pytest.mark.parametrize("change", [renumber, transcribe, transcribe_crosswise])
def test_what_the_source_trained_on_is_never_held_out(prepare_data, voices, change):
    source = prepare_data(voices)
    trained = read_waveforms(source, "train")
    change(voices)
    assert trained & read_waveforms(prepare_data(voices), "val", "test")
    after = prepare_data(voices, source=source.summary)
    assert not trained & read_waveforms(after, "val", "test")
    assert after.utterances["val"]
    assert after.utterances["test"]
    assert len(read_waveforms(after, "train", "val", "test")) == 24


def test_what_a_source_of_the_source_trained_on_is_never_held_out(prepare_data, voices):
    first = prepare_data(voices, speakers=["john"])
    trained = read_waveforms(first, "train")
    second = prepare_data(voices, source=first.summary, speakers=["ljspeech"])
    renumber(voices)
    assert not trained & read_waveforms(prepare_data(voices, source=second.summary), "val", "test")


def test_on_another_corpus_what_a_run_trained_on_comes_last_and_is_marked(prepare_data, voices):
    run = prepare_data(voices, speakers=["john"])
    trained = read_waveforms(run, "train")
    renumber(voices)
    data = SpeechData("folder", voices)
    data.prepare_held_out(Needs(), run.summary)
    assert len(data.select_analysis_utterances()) == 24 - len(trained)
    for batch in [
        *data.select_analysis_utterances(min_amount=DataRequirement(utterances=24)),
        *run.build_batcher(data.utterances["test"]),
    ]:
        assert batch.contents().trained_on == [batch["audio"][0].numpy().tobytes() in trained]


@pytest.mark.parametrize("needs", [Needs(), Needs(("mcep",), 64, "frames")])
def test_a_format_1_summary_gains_fingerprints_unless_its_files_were_renumbered(prepare_data, voices, needs):
    summary = prepare_data(voices, needs).summary
    restored = prepare_data(voices, needs, stored=make_format_1_summary(summary)).summary
    assert restored == replace(summary, characters="", label_counts={})
    assert summary.has_same_data(make_format_1_summary(summary))
    assert not summary.has_same_data(replace(summary, splits={"train": []}))
    renumber(voices)
    with pytest.raises(VoxlensError, match="only by name"):
        prepare_data(voices, needs, stored=make_format_1_summary(summary))


def test_a_format_1_source_keeps_its_training_files_by_name(prepare_data, voices, caplog):
    source = prepare_data(voices)
    transcribe(voices)
    after = prepare_data(voices, source=make_format_1_summary(source.summary))
    assert not read_waveforms(source, "train") & read_waveforms(after, "val", "test")
    assert "only by name" in caplog.text


def test_without_transcripts_the_results_say_that_the_overlap_of_texts_is_unknown(
    prepare_data, voices, caplog
):
    data = prepare_data(voices)
    assert data.summary.text_overlap_unknown
    assert "unknown" in caplog.text
    assert "unknown" in data.describe()[-1]
    caplog.clear()
    transcribe(voices)
    assert not prepare_data(voices).summary.text_overlap_unknown
    assert "unknown" not in caplog.text


def test_a_chosen_speaker_is_kept_beside_a_backup_folder(prepare_data, voices):
    shutil.copytree(voices / "john", voices / "bak")
    assert len(prepare_data(voices, speakers=["john"]).summary.recordings) == 12


def test_a_corpus_that_the_source_trained_on_whole_is_refused(prepare_data, voices):
    source = prepare_data(voices)
    for utterance in (*source.utterances["val"], *source.utterances["test"]):
        utterance.audio.unlink()
    with pytest.raises(VoxlensError, match="none is left to hold out"):
        prepare_data(voices, source=source.summary)


def test_a_run_on_chosen_speakers_finds_them_in_a_renamed_folder(prepare_data, voices):
    before = prepare_data(voices, speakers=["john"])
    expected = read_waveforms(before, "test")
    (voices / "john").rename(voices / "zed")
    assert read_waveforms(prepare_data(voices, stored=before.summary, speakers=["john"]), "test") == expected


def test_what_an_earlier_source_trained_on_stays_out_where_nearly_every_text_is_trained(prepare_data, voices):
    first = prepare_data(voices, speakers=["john"])
    trained = read_waveforms(first, "train")
    second = prepare_data(voices, source=first.summary, speakers=["ljspeech"])
    for utterance in (*first.utterances["val"], *first.utterances["test"]):
        utterance.audio.unlink()
    for number, file in enumerate(sorted(voices.glob("*/*.ogg"))):
        file.with_suffix(".txt").write_text(f"text {number % 4}")
    assert not trained & read_waveforms(prepare_data(voices, source=second.summary), "val", "test")


def write_format_1_corpus(root, voices, make_id):
    """Lay the recordings out afresh, and summarise them with paths for ids and top folders for speakers."""
    splits = {"train": [], "val": [], "test": []}
    for speaker_index, directory in enumerate(sorted(voices.iterdir())):
        for number, file in enumerate(sorted(directory.glob("*.ogg"))[6 * speaker_index :][:6]):
            (path := root / f"{make_id(speaker_index, number)}.flac").parent.mkdir(
                parents=True, exist_ok=True
            )
            soundfile.write(path, read_audio(file, 16000), 16000)
            splits[{0: "val", 1: "test"}.get(number, "train")].append(make_id(speaker_index, number))
    train = np.concatenate([read_audio(root / f"{name}.flac", 16000) for name in splits["train"]])
    speakers = sorted({name.split("/")[0] for name in splits["train"]})
    return Summary(
        Features(f0_tracker="dio"), speakers, ["unlabelled"], 0, train.std(dtype=float), {}, splits
    )


@pytest.mark.parametrize(
    "make_id",
    [
        lambda speaker_index, n: (
            f"{('dev', 'test')[speaker_index]}-clean/8{speaker_index}/12/8{speaker_index}-12-000{n}"
        ),
        lambda speaker_index, n: f"DR{speaker_index + 1}/MABC{speaker_index}/SX{speaker_index}{n}",
        lambda speaker_index, n: f"{('train', 'test')[speaker_index]}_set/{speaker_index}{n}",
        lambda speaker_index, n: (
            f"anna/{n}" if speaker_index and n < 4 else f"84/12/84-12-00{speaker_index}{n}"
        ),
    ],
)
def test_a_format_1_run_keeps_a_layout_that_is_now_read_another_way(prepare_data, voices, tmp_path, make_id):
    stored = write_format_1_corpus(root := tmp_path / "corpus", voices, make_id)
    for _ in range(2):  # The second time is after a resume, which saves format 2.
        data = prepare_data(root, stored=stored, speakers=stored.speakers)
        assert data.summary.splits == stored.splits
        for u in (u for split in data.utterances.values() for u in split):
            assert u.audio == root / f"{u.id}.flac"
            assert u.speaker == u.id.split("/")[0]
        stored = data.summary


def test_what_a_format_1_source_trained_on_is_found_under_new_ids(prepare_data, voices, tmp_path):
    root = tmp_path / "corpus"
    source = write_format_1_corpus(
        root,
        voices,
        lambda speaker_index, n: f"dev-{speaker_index}/8{speaker_index}/12/8{speaker_index}-12-000{n}",
    )
    trained = {root / f"{name}.flac" for name in source.splits["train"]}
    assert trained != {u.audio for u in prepare_data(root).utterances["train"]}
    assert trained == {u.audio for u in prepare_data(root, source=source).utterances["train"]}


def test_a_format_1_run_whose_held_out_recordings_are_all_copies_resumes(prepare_data, voices, caplog):
    stored = make_format_1_summary(prepare_data(voices).summary)
    for name in (*stored.splits["val"], *stored.splits["test"]):
        shutil.copy(voices / f"{stored.splits['train'][0]}.ogg", voices / f"{name}.ogg")
    assert prepare_data(voices, stored=stored).summary.splits == stored.splits | {"test": []}
    assert "aren't held out" in caplog.text
    assert "no test split" in caplog.text


def test_speakers_that_a_spreadsheet_names_after_training_are_the_analysis_speakers(prepare_data, voices):
    stored = prepare_data(voices).summary
    speaker_by_id = {
        f"{f.parent.name}/{f.stem}": f"{f.parent.name}{int(f.stem[1:]) % 2}" for f in voices.glob("*/*.ogg")
    }
    del speaker_by_id[stored.splits["train"][0]]
    (sheet := voices / "who.csv").write_text(
        "file,speaker\n" + "\n".join(map(",".join, speaker_by_id.items()))
    )
    for batch in prepare_data(voices, stored=stored, labels=sheet).select_analysis_utterances():
        (name,), contents = batch.ids, batch.contents()
        assert contents.classes["speaker"][contents.labels["speaker"]] == speaker_by_id[name]
        assert stored.speakers[batch.speaker] == name.split("/")[0]


def test_one_datamodule_gives_each_model_its_own_streams_and_splits(prepare_data, voices):
    data, johns = SpeechData(root=voices, f0_tracker="dio"), prepare_data(voices, speakers=["john"]).summary
    framed = Needs(("mel",), 20, "frames")
    for model in ({"needs": framed}, {"needs": Needs()}, {"needs": Needs(), "summary": johns}):
        data.trainer = SimpleNamespace(lightning_module=SimpleNamespace(**model))
        data.setup("test")
        assert data.get_batcher("test")[0].first_stream == model["needs"].streams[0]
    assert data.summary.splits == johns.splits
