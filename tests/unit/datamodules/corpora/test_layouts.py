import re
import shutil
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import soundfile

from voxlens.core.errors import VoxlensError
from voxlens.datamodules.annotations.segments import read_utterance_segments
from voxlens.datamodules.corpora import CORPORA, list_utterances
from voxlens.datamodules.summary import Features, Summary
from voxlens.datamodules.utterance import SPLITS
from voxlens.outputs import write_output


def write_files(root, names, text=""):
    """Write `text` to each file. Empty audio files suffice, since listing keeps unreadable ones."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def list_checked(*args, **options):
    """List utterances, and assert that ids are sorted and unique and that each sentence is in one split."""
    utterances = list_utterances(*args, **options)
    assert [u.id for u in utterances] == sorted({u.id for u in utterances})
    assert len({(u.sentence, u.split) for u in utterances}) == len({u.sentence for u in utterances})
    return utterances


def count_by_split(utterances, speaker):
    return [sum(u.speaker == speaker and u.split == split for u in utterances) for split in SPLITS]


def collect_phones(utterances):
    return {phone.label for u in utterances for phone in read_utterance_segments(u, "phone")}


def test_the_embedded_corpus_is_small_parallel_and_trains_on_every_phone():
    utterances = list_checked("demo")
    assert [count_by_split(utterances, s) for s in ("cori", "john", "ljspeech", "norman")] == [[34, 8, 8]] * 4
    assert collect_phones(utterances) == collect_phones(u for u in utterances if u.split == "train")
    assert utterances[0].text == "The baker left a tray of warm rolls by the window."
    assert sum(path.stat().st_size for path in CORPORA["demo"].root.rglob("*.*")) < 6e6


def test_odd_names_and_repeated_stems_are_all_kept(tmp_path):
    write_files(
        tmp_path, ["225/a.b.WAV", "225/x/1.wav", "225/y/1.wav", "Zoe\u0308 B/1.flac", "Zoe\u0308 B/._1.wav"]
    )
    assert [u.id for u in list_checked("folder", tmp_path)] == ["225/a.b", "225/x/1", "225/y/1", "Zoë B/1"]
    assert {u.speaker for u in list_checked("folder", tmp_path, [225, "zoë b"])} == {"225", "Zoë B"}


def test_a_copy_in_another_format_is_the_same_recording(tmp_path, caplog):
    write_files(tmp_path, ["a/1.mp3", "a/1.flac", "a/2.WAV", "a/2.WAV.wav"])
    assert [u.audio.name for u in list_checked("folder", tmp_path)] == ["1.flac", "2.WAV"]
    assert "Left out 2 file(s)" in caplog.text


def test_splits_depend_on_neither_the_root_nor_the_selected_speakers(tmp_path):
    write_files(
        tmp_path / "one", [f"ann/ann_{n}.wav" for n in range(40)] + [f"bo/{n}.wav" for n in range(20, 50)]
    )
    shutil.copytree(tmp_path / "one", tmp_path / "two")
    both = list_checked("folder", tmp_path / "one")
    assert len({u.sentence for u in both}) == 50
    alone = list_checked("folder", tmp_path / "two", ["bo"])
    assert [(u.id, u.split) for u in alone] == [(u.id, u.split) for u in both if u.speaker == "bo"]


def test_a_root_one_directory_above_is_found(tmp_path):
    write_files(tmp_path, ["mine/ann/1.wav", "mine/bo/1.wav"])
    assert list_checked("folder", tmp_path) == list_checked("folder", tmp_path / "mine")
    assert [u.id for u in list_checked("folder", tmp_path, ["mine"])] == ["mine/ann/1", "mine/bo/1"]
    assert [u.speaker for u in list_checked("folder", tmp_path / "mine/ann")] == ["ann"]


def test_recordings_that_all_have_one_name_are_distinguished_by_directory(tmp_path):
    write_files(tmp_path, [f"{speaker}/take{n}/audio.wav" for speaker in "ab" for n in range(3)])
    assert count_by_split(list_checked("folder", tmp_path), "a") == [1, 1, 1]


def test_one_long_recording_is_cut_into_three_splits(tmp_path):
    soundfile.write(tmp_path / "talk.wav", np.zeros(3600 * 100 - 7, np.int16), 100)
    utterances = list_checked("folder", tmp_path)
    assert count_by_split(utterances, tmp_path.name) == [316, 8, 36]
    assert (utterances[0].start, utterances[-1].stop) == (0, 3599.93)
    assert all(a.stop == b.start and 9 < a.stop - a.start <= 10.001 for a, b in pairwise(utterances))


def test_segments_of_a_long_sentence_stay_with_its_other_readings(tmp_path):
    write_files(tmp_path, [f"{speaker}/{n}.wav" for speaker in "ab" for n in range(3)])
    soundfile.write(tmp_path / "a/0.wav", np.zeros(3500), 100)
    assert Counter(u.sentence for u in list_checked("folder", tmp_path)) == {"0": 5, "1": 2, "2": 2}


def test_labels_and_transcripts_are_found_beside_the_audio_or_in_a_parallel_directory(tmp_path):
    write_files(tmp_path, ["a/1.wav", "a/2.wav", "a/wav/3.wav", "b/1.wav", "b/9.wav"])
    write_files(tmp_path, ["a/1.PHN", "textgrids/a/2.TextGrid", "a/lab/3.lab"], "#\n1 125 a\n")
    write_files(tmp_path, ["b/9.lab"], "Hello, there")
    (tmp_path / "a/2.txt").write_bytes("hello there …\r\n".encode())
    utterances = list_checked("folder", tmp_path)
    names = [u.labels and u.labels.name for u in utterances]
    assert names == ["1.PHN", "2.TextGrid", "3.lab", None, None]
    assert utterances[1].sentence == utterances[4].sentence


@pytest.mark.parametrize(
    ("corpus", "root", "speakers", "message"),
    [
        ("artic", "", None, "Did you mean 'arctic'"),
        ("folder", "train", ["anne"], "Did you mean 'ann'"),
        ("folder", "", None, "parts of a corpus"),
        ("folder", "absent", None, "no directory"),
        ("vctk", "", None, "wav48/p225/p225_001.wav.*data.download"),
        ("timit", None, None, r"needs \W+data.root"),
    ],
)
def test_invalid_arguments_give_an_error_with_a_remedy(tmp_path, corpus, root, speakers, message):
    write_files(tmp_path, ["train/ann/1.wav", "test/ann/2.wav"])
    with pytest.raises(VoxlensError, match=message):
        list_utterances(corpus, None if root is None else tmp_path / root, speakers)


def test_vctk_takes_one_microphone_and_matches_sentences_by_text(tmp_path):
    for speaker, shift in [("p225", 0), ("p226", 7), ("p315", None)]:
        for n in range(30):
            stem = f"{speaker}/{speaker}_{n:03}"
            write_files(tmp_path, [f"VCTK/wav48_silence_trimmed/{stem}_mic{mic}.flac" for mic in (1, 2)])
            if shift is not None:
                write_files(tmp_path, [f"VCTK/txt/{stem}.txt"], f"Text {(n + shift) % 30}." + " " * shift)
    utterances = list_checked("vctk", tmp_path)
    assert len(utterances) == 90
    assert all(u.audio.stem.endswith("mic1") for u in utterances)
    assert len({u.sentence for u in utterances}) == 30
    assert utterances[7].sentence == utterances[30].sentence
    assert all(count_by_split(utterances, "p315"))
    assert [utterances[i].text for i in (7, 30, 60)] == ["Text 7.", "Text 7.", ""]


def write_librispeech(root, parts):
    for part, speakers in parts.items():
        for speaker in speakers:
            chapter = f"LibriSpeech/{part}/{speaker}/12{speaker}"
            names = [f"{speaker}-12{speaker}-{n:04}" for n in range(12)]
            write_files(root, [f"{chapter}/{name}.flac" for name in names])
            lines = "".join(f"{name} IT'S {n} BY {speaker}\r\n" for n, name in enumerate(names))
            write_files(root, [f"{chapter}/{speaker}-12{speaker}.trans.txt"], lines)


@pytest.mark.parametrize("corpus", ["librispeech", "folder"])
def test_librispeech_has_its_readers_as_speakers_from_any_root(tmp_path, corpus):
    write_librispeech(tmp_path, {"dev-clean": [84], "test-clean": [61]})
    utterances = list_checked(corpus, tmp_path)
    assert {s: count_by_split(utterances, s) for s in {u.speaker for u in utterances}} == {
        "61": [8, 2, 2],
        "84": [8, 2, 2],
    }
    assert (utterances[13].id, utterances[13].text) == ("84/1284/84-1284-0001", "IT'S 1 BY 84")
    assert list_checked(corpus, tmp_path / "LibriSpeech") == utterances
    for root in ("dev-clean", "dev-clean/84", "dev-clean/84/1284"):
        assert list_checked(corpus, tmp_path / "LibriSpeech" / root) == utterances[12:]


def test_a_user_speaker_is_kept_beside_readers_from_librispeech(tmp_path):
    write_librispeech(tmp_path, {"voices": [84, 61]})
    write_files(tmp_path, [f"LibriSpeech/voices/anna/{n}.wav" for n in range(3)])
    assert {u.speaker for u in list_checked("folder", tmp_path / "LibriSpeech/voices")} == {
        "84",
        "61",
        "anna",
    }


def test_librispeech_keeps_its_own_parts_where_it_has_a_training_one(tmp_path):
    write_librispeech(tmp_path, {"train-clean-100": [19, 26], "dev-other": [84], "test-clean": [61]})
    speaker_splits = {(u.speaker, u.split) for u in list_checked("librispeech", tmp_path)}
    assert speaker_splits == {("19", "train"), ("26", "train"), ("84", "val"), ("61", "test")}
    assert count_by_split(list_checked("librispeech", tmp_path, [19]), "19") == [8, 2, 2]
    assert count_by_split(list_checked("librispeech", tmp_path, [61]), "61") == [8, 2, 2]


def test_libritts_is_read_with_its_transcripts(tmp_path):
    write_files(tmp_path, ["dev-clean/84/12/84_12_000007_000001.wav"])
    write_files(tmp_path, ["dev-clean/84/12/84_12_000007_000001.normalized.txt"], "Maximilian.")
    assert [(u.speaker, u.text) for u in list_checked("folder", tmp_path)] == [("84", "Maximilian.")]


def test_audio_that_is_not_used_is_counted_by_directory(tmp_path, caplog):
    write_files(tmp_path, ["a/1.wav", "b/1.wav", "loose.wav", "c/1.pcm", "c/2.pcm"])
    assert [u.id for u in list_checked("folder", tmp_path)] == ["a/1", "b/1"]
    assert re.search(r"1 file.* whose speaker is unknown.*loose\.wav", caplog.text)
    assert re.search(r"(?s) 2 .*1\.pcm", caplog.text)
    assert "hold no audio that can be read:\n  c\n" in caplog.text
    write_files(tmp_path, ["SF1/100001.wav"])
    assert len(list_checked("vcc", tmp_path)) == 1
    assert re.search(r"3 file.* outside the layout.*1 in a, 1 in b", caplog.text)


def test_converted_speech_is_excluded_unless_it_is_selected(tmp_path, caplog):
    write_files(tmp_path, ["a/1.wav", "b/1.wav"])
    for seed, name in enumerate(["converted/1.wav", "b/from_a.wav"]):
        write_output(tmp_path / name, np.random.default_rng(seed).uniform(-1, 1, 800), 8000, "convert", False)
    assert [u.id for u in list_checked("folder", tmp_path)] == ["a/1", "b/1"]
    assert "2 file(s) that voxlens itself made (1 in b, 1 in converted)" in caplog.text
    assert [u.id for u in list_checked("folder", tmp_path, ["b", "converted"])] == ["b/1", "converted/1"]
    assert len(list_checked("folder", tmp_path / "converted")) == 1
    assert len(list_checked("folder", tmp_path, held_out=True)) == 4


def test_vcc_tests_on_the_evaluation_part_and_rejects_two_years_at_once(tmp_path):
    write_files(tmp_path, [f"vcc2018_training/VCC2TF1/{10001 + n}.wav" for n in range(81)])
    write_files(tmp_path, [f"vcc2018_reference/VCC2TF1/{30001 + n}.wav" for n in range(35)])
    assert count_by_split(list_checked("vcc", tmp_path), "VCC2TF1") == [75, 6, 35]
    write_files(tmp_path, ["vcc2018_evaluation/VCC2SF1/30001.wav"])
    with pytest.raises(VoxlensError, match="only test sentences for VCC2SF1"):
        list_utterances("vcc", tmp_path)
    write_files(tmp_path, ["vcc2016_training/SF1/100001.wav"])
    with pytest.raises(VoxlensError, match="both VCC2016 and VCC2018"):
        list_utterances("vcc", tmp_path)


def test_arctic_tests_on_the_last_80_and_never_trains_on_a_short_speakers_test(tmp_path):
    write_files(tmp_path, [f"cmu_us_slt_arctic/wav/arctic_b{n:04}.wav" for n in range(300, 540)])
    write_files(tmp_path, [f"cmu_us_bdl_arctic/wav/arctic_b{n:04}.wav" for n in range(300, 360)])
    slt, bdl = (list_checked("arctic", tmp_path, [speaker]) for speaker in ("slt", "bdl"))
    assert [u for u in slt if u.split == "test"] == slt[-80:]
    assert count_by_split(bdl, "bdl") == [44, 8, 8]
    assert not {u.sentence for u in slt if u.split == "train"} & {
        u.sentence for u in bdl if u.split != "train"
    }


@pytest.mark.parametrize("case", [str.upper, str.lower])
def test_timit_is_split_by_speaker_with_shared_sentences_in_training_only(tmp_path, case):
    for n in range(12):
        directory = f"timit/{'test' if n < 2 else 'train'}/dr1/{'fm'[n % 2]}ab{chr(97 + n)}0"
        names = [case(f"{directory}/{name}.wav") for name in ("sa1", "sa2", f"si{n}", f"sx{n // 2}")]
        write_files(tmp_path, names + [f"{name}.wav" for name in names])
    utterances = list_checked("timit", tmp_path)
    assert Counter(split for _, split in {(u.speaker, u.split) for u in utterances}) == {
        "train": 9,
        "val": 1,
        "test": 2,
    }
    assert {u.speaker for u in utterances if u.split == "test"} == {"FABA0", "MABB0"}
    assert Counter(u.split for u in utterances if u.sentence == "SA1") == {"train": 9}
    assert list_checked("folder", tmp_path) == utterances
    held_out = list_checked("timit", tmp_path, held_out=True)
    assert Counter((u.sentence[:2], u.split) for u in held_out) == {("SI", "test"): 12, ("SX", "test"): 12}
    assert len(list_checked("timit", tmp_path, run=Summary(Features(), [], []))) == 48


@pytest.mark.parametrize(
    ("corpus", "root", "speakers", "expected"),
    [
        ("arctic", "cmu_arctic", ["slt"], {"slt": [1028, 24, 80]}),
        ("arctic", "cmu_arctic/cmu_us_slt_arctic", None, {"slt": [1044, 8, 80]}),
        ("arctic", "cmu_arctic", None, {"bdl": [144, 8, 8], "clb": [19, 5, 6]}),
        ("vcc", "vcc2016", None, {speaker: [75, 6, 34] for speaker in ("SF1", "SM1", "TF2", "TM3")}),
        ("vcc", "vcc2018", None, {"VCC2SF1": [23, 5, 7]}),
        ("vctk", "vctk", None, {"p225": [2, 1, 1], "p258": [1, 1, 0]}),
        ("timit", "timit_sample/nltk", None, {"FVMH0": [8, 1, 1]}),
    ],
)
def test_real_corpora(corpora, corpus, root, speakers, expected):
    utterances = list_checked(corpus, corpora / root, speakers)
    assert {speaker: count_by_split(utterances, speaker) for speaker in expected} == expected


def test_the_timit_sample_held_out_is_the_128_sentences_of_the_known_answers(corpora):
    utterances = list_checked("timit", corpora / "timit_sample", held_out=True)
    assert Counter(Counter(u.speaker for u in utterances).values()) == {8: 16}
    assert not {"SA1", "SA2"} & {u.sentence for u in utterances}
    for u in utterances:
        words = [word.label for word in read_utterance_segments(u, "word")]
        assert words == u.words.read_text().split()[2::3]
        assert u.text == u.audio.with_suffix(".TXT").read_text().split(" ", 2)[2].strip()


def test_arctic_has_its_prompts(corpora):
    utterances = list_checked("arctic", corpora / "cmu_arctic")
    assert all(u.text for u in utterances)
    assert utterances[0].text == "Author of the danger trail, Philip Steels, etc."


def test_real_labels_fit_their_audio_and_give_the_known_inventories(corpora):
    timit = list_checked("timit", corpora / "timit_sample")
    assert len({(u.speaker, u.split) for u in timit}) == 16
    assert collect_phones(timit) == set(CORPORA["timit"].phones)
    assert len(CORPORA["timit"].phones) == 61
    assert len(collect_phones(list_checked("arctic", corpora / "cmu_arctic", ["slt"]))) == 41


@pytest.mark.parametrize("has_dev_transcripts", [False, True])
def test_dev_part_with_training_file_names_leaves_no_split_empty(tmp_path, caplog, has_dev_transcripts):
    for part, speaker in [("train-clean-100", 19), ("dev-clean", 84)]:
        names = [f"{speaker}-7-{index:04}" for index in range(8)]
        write_files(tmp_path / part, [f"{speaker}/7/{name}.flac" for name in names])
        if speaker == 19 or has_dev_transcripts:
            lines = "".join(f"{name} TEXT {index}\n" for index, name in enumerate(names))
            write_files(tmp_path / part, [f"{speaker}/7/{speaker}-7.trans.txt"], lines)
    utterances = list_checked("librispeech", tmp_path)
    assert {u.split for u in utterances} == set(SPLITS)
    assert count_by_split(utterances, "84") == [0, 0 if has_dev_transcripts else 8, 0]
    assert ("text is also in another split" if has_dev_transcripts else "have no transcript") in caplog.text
