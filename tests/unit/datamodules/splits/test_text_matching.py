import shutil
from itertools import combinations

import numpy as np
import soundfile

from voxlens.datamodules.audio.files import find_audio
from voxlens.datamodules.splits.text_matching import MIN_ANALYSIS_FRAMES, match_texts
from voxlens.datamodules.utterance import Utterance


def find_equal_pairs(names):
    return {(a, b) for a, b in combinations(range(len(names)), 2) if names[a] == names[b]}


def test_texts_read_under_other_names_stay_in_one_split(prepare_data, tiny_corpus, tmp_path):
    texts = {}
    for file in find_audio(tiny_corpus):
        number = (int(file.stem[1:]) + 5 * (file.parent.name == "john")) % 12
        (tmp_path / file.parent.name).mkdir(exist_ok=True)
        texts[shutil.copy(file, tmp_path.resolve() / file.parent.name / f"{number}.ogg")] = file.stem
    splits = [{texts[u.audio] for u in members} for members in prepare_data(tmp_path).utterances.values()]
    assert all(splits)
    assert sum(map(len, splits)) == 12


def test_most_real_readings_are_found_and_true_names_are_kept(corpora):
    files = find_audio(corpora / "vcc2018")
    named = [Utterance(str(file), file, file.parent.name, file.stem) for file in files]
    assert match_texts(named) == named
    unnamed = match_texts([Utterance(u.id, u.audio, u.speaker, u.id) for u in named])
    expected_pairs, matched = (
        find_equal_pairs([u.sentence for u in named]),
        find_equal_pairs([u.sentence for u in unnamed]),
    )
    assert len(expected_pairs & matched) > 0.8 * len(expected_pairs)
    assert len(matched - expected_pairs) < 0.02 * len(expected_pairs)


def test_short_real_readings_are_matched_for_an_analysis(corpora):
    files = find_audio(corpora / "vcc2016/evaluation_all")
    unnamed = [Utterance(str(file), file, file.parent.name, str(file)) for file in files]
    matched = find_equal_pairs([u.sentence for u in match_texts(unnamed, MIN_ANALYSIS_FRAMES)])
    expected = find_equal_pairs([file.stem for file in files])
    assert len(expected & matched) > 0.97 * len(expected)


def test_transcripts_overrule_the_audio_and_name_a_reading_that_has_none(tiny_corpus):
    files = [tiny_corpus / f"{voice}/s{n:02}.ogg" for n in range(1, 7) for voice in ("john", "ljspeech")]
    texts = ["one", "another", *(text for n in range(5) for text in (f"text {n}", ""))]
    utterances = [
        Utterance(str(file), file, file.parent.name, text or str(file), text=text)
        for file, text in zip(files, texts, strict=True)
    ]
    expected = ["one", "another", *(f"text {n}" for n in range(5) for _ in range(2))]
    assert [u.sentence for u in match_texts(utterances)] == expected


def test_held_vowels_are_not_taken_for_one_text(tmp_path):
    time = np.arange(32000) / 16000
    for number in range(8):
        vowel = sum(np.sin(2 * np.pi * (110 + 9 * number) * k * time) / k for k in range(1, 25))
        soundfile.write(tmp_path / f"{number}.wav", 0.2 * vowel * np.sin(np.pi * time / 2), 16000)
    utterances = [
        Utterance(file.stem, file, str(int(file.stem) % 2), file.stem) for file in find_audio(tmp_path)
    ]
    assert match_texts(utterances) == utterances
