import re
import zlib

import numpy as np
import pytest
import soundfile

from voxlens.datamodules.annotations.segments import read_utterance_segments
from voxlens.datamodules.audio.files import read_utterance
from voxlens.datamodules.corpora import list_utterances
from voxlens.datamodules.streams import load_audio_pack
from voxlens.datamodules.summary import Features

PHONES = [(0.1, 0.2, "HH"), (0.2, 0.4, "AY1")]
WORDS = [(0.1, 0.4, "hi")]


def write_text(root, name, text):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    (root / name).write_text(text)


def write_noise(root, *names, seconds=0.5):
    for name in names:
        write_text(root, name, "")
        noise = np.random.default_rng(zlib.crc32(name.encode())).uniform(-0.5, 0.5, int(8000 * seconds))
        soundfile.write(root / name, noise, 8000)


def format_textgrid(**tiers):
    lines = ['File type = "ooTextFile"', 'Object class = "TextGrid"', "", 0, 99, "<exists>", len(tiers)]
    for name, intervals in tiers.items():
        lines += ['"IntervalTier"', f'"{name}"', 0, 99, len(intervals)]
        lines += [field for start, stop, label in intervals for field in (start, stop, f'"{label}"')]
    return "\n".join(map(str, lines)) + "\n"


def read_tier(root, name, fold=None):
    return {
        u.id: read_utterance_segments(u, name, fold) for u in list_utterances("folder", root, held_out=True)
    }


@pytest.mark.parametrize("output", ["textgrids/anna", "anna/aligned", "mfa_output/anna", "textgrids"])
@pytest.mark.parametrize("input_tier", ["anna", "words"])
def test_aligner_output_takes_precedence_over_its_input(tmp_path, caplog, output, input_tier):
    write_noise(tmp_path, "anna/1.wav")
    write_text(tmp_path, "anna/1.TextGrid", format_textgrid(**{input_tier: [(0, 0.5, "Hi there")]}))
    write_text(tmp_path, f"{output}/1.TextGrid", format_textgrid(words=WORDS, phones=PHONES))
    assert read_tier(tmp_path, "phone") == {"anna/1": PHONES}
    assert read_tier(tmp_path, "word") == {"anna/1": WORDS}
    assert list_utterances("folder", tmp_path)[0].text == "hi"
    assert not caplog.text


def test_a_textgrid_with_no_phone_tier_is_reported_with_its_tiers(tmp_path, caplog):
    write_noise(tmp_path, "anna/1.wav")
    write_text(tmp_path, "anna/1.TextGrid", format_textgrid(words=WORDS, segs=PHONES))
    assert (read_tier(tmp_path, "phone"), read_tier(tmp_path, "word")) == ({"anna/1": []}, {"anna/1": WORDS})
    assert "1.TextGrid, with the tiers ['words', 'segs']" in caplog.text


def test_one_malformed_textgrid_is_reported_and_the_others_are_read(tmp_path, caplog):
    complete = format_textgrid(words=WORDS, phones=PHONES)
    for n in range(30):
        write_noise(tmp_path, f"anna/{n}.wav")
        write_text(
            tmp_path, f"anna/{n}.TextGrid", complete.replace('0.1\n0.2\n"HH"\n', "") if n == 17 else complete
        )
    assert read_tier(tmp_path, "phone") == {f"anna/{n}": [] if n == 17 else PHONES for n in range(30)}
    assert len(caplog.records) == 1
    assert "17.TextGrid isn't a whole TextGrid" in caplog.text


def test_labels_never_go_to_another_recording_with_their_name(tmp_path, caplog):
    write_noise(tmp_path, "anna/1.wav", "anna/words/1.wav", "ben/1.wav", "ben/2.wav")
    for name in ("anna/words/1", "textgrids/1", "cleo/2"):
        write_text(tmp_path, f"{name}.TextGrid", format_textgrid(phones=PHONES))
    assert [name for name, phones in read_tier(tmp_path, "phone").items() if phones] == ["anna/words/1"]
    assert "2 label file(s) match no single recording" in caplog.text


@pytest.mark.parametrize(("phones", "words"), [("phones.ctm", "words.ctm"), ("exp/a.ctm", "exp/b.CTM")])
def test_ctm_files_give_phones_and_words_and_a_malformed_row_affects_one_recording(
    tmp_path, caplog, phones, words
):
    write_noise(tmp_path, "anna/u1.wav", "anna/2.wav", "ben/2.wav", "ben/u3.wav")
    rows = "u1 1 0.10 0.08 AH0_B\nben-2 1 0.2 0.2 M_S\nu1 1 0.18 0.12 P_E\nu3 1 x 0.1 P_S\nu9 1 0 0.1 P_S\n"
    write_text(tmp_path, phones, rows + "2 1 0 0.1 P_S\n")
    write_text(tmp_path, words, "u1 1 0.10 0.20 UPON\nanna_2 1 0.1 0.3 THERE\n")
    assert read_tier(tmp_path, "phone") == {
        "anna/u1": [(0.1, 0.18, "AH0_B"), (0.18, 0.3, "P_E")],
        "anna/2": [],
        "ben/2": [(0.2, 0.4, "M_S")],
        "ben/u3": [],
    }
    assert "line 4: expected" in caplog.text
    assert "2 of its 5 names match no single recording, such as 'u9' on line 5" in caplog.text
    assert [phone.label for phone in read_tier(tmp_path, "phone", "stress")["anna/u1"]] == ["AH", "P"]
    words_by_id = {name: words for name, words in read_tier(tmp_path, "word").items() if words}
    assert words_by_id == {"anna/u1": [(0.1, 0.3, "upon")], "anna/2": [(0.1, 0.4, "there")]}


def test_a_ctm_file_matches_recordings_by_its_directory_or_its_stem(tmp_path):
    write_noise(tmp_path, "anna/1.wav", "ben/1.wav", "cleo/1.wav")
    write_text(tmp_path, "anna/ali.ctm", "1 1 0 0.1 AA\n")
    write_text(tmp_path, "ctm/ben/ali.ctm", "1 1 0 0.1 B\n")
    write_text(tmp_path, "cleo/1.ctm", "utt A 0 0.1 K\n")
    assert [phones[0].label for phones in read_tier(tmp_path, "phone").values()] == ["AA", "B", "K"]


def test_each_segment_of_a_buckeye_recording_has_its_own_phones_and_words(tmp_path):
    write_noise(tmp_path, "s01/s0101a.wav", seconds=40)
    header = "signal s0101a\ntype 0\nseparator ;\nnfields 1\n#\n"
    write_text(tmp_path, "s01/s0101a.txt", "<SIL> okay then")
    write_text(
        tmp_path, "s01/s0101a.phones", header + "  9.5 122\n  10.25  122 k\n 21.0 122\n21.5 122   dh\n"
    )
    words = "  9.5 122 <SIL>; S; S; null\n 10.25 122 okay; k; k; UH\n 21 122\n 21.5 122 then; dh; dh; RB\n"
    write_text(tmp_path, "s01/s0101a.words", header + words)
    assert list(read_tier(tmp_path, "phone").values()) == [
        [(9.5, 10, "k")],
        [(0, 0.25, "k")],
        [(1, 1.5, "dh")],
        [],
    ]
    assert [u.text for u in list_utterances("folder", tmp_path, held_out=True)] == ["okay", "", "then", ""]


@pytest.mark.parametrize(
    ("name", "encoding", "text"),
    [("1.txt", "cp1252", "más café"), ("1.lab", "shift_jis", "雨です"), ("1.txt", "utf-16-le", "hello")],
)
def test_transcript_in_another_encoding_is_reported_and_not_used(tmp_path, caplog, name, encoding, text):
    write_noise(tmp_path, "anna/1.wav")
    (tmp_path / "anna" / name).write_bytes(text.encode(encoding))
    write_text(tmp_path, "aligned/anna/1.TextGrid", format_textgrid(phones=PHONES))
    (utterance,) = list_utterances("folder", tmp_path, held_out=True)
    assert utterance.text == ""
    assert re.search(f"{name}.* isn't UTF-8", caplog.text)
    assert read_utterance_segments(utterance, "phone") == PHONES


@pytest.mark.parametrize(
    "text",
    [
        "0.050000\t0.250000\tGood\n0.250000\t0.500000\tday\n",
        "0,25\t0,5\tday\r\n\\\t100,0\t900,0\r\n0,05\t0,25\tGood\r\n0,5\t0,5\t\r\n",
        "0.05 0.25 Good\n0.25 0.50 day",
        "0.05,0.25,Good\n0.25,0.50,day",
        'Session 2\nstart\tend\tlabel\n"5e-02"\t"0.25"\t"Good"\n"0.25"\t"0.5"\t"day"\n',
        "words\t\t00:00:00.050\t0.05\t00:00:00.250\t0.25\t0.2\tGood\nwords\t\t0.25\t0.5\tday\n",
    ],
)
def test_timed_text_export_gives_words_and_a_transcript(tmp_path, text):
    write_noise(tmp_path, "anna/1.wav")
    write_text(tmp_path, "anna/1.txt", text)
    (utterance,) = list_utterances("folder", tmp_path, held_out=True)
    assert utterance.text == "Good day"
    assert read_utterance_segments(utterance, "word") == [(0.05, 0.25, "good"), (0.25, 0.5, "day")]
    assert utterance.labels is None


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0.0\t0.5\tGood day\n", "Good day"),
        ("1\n00:00:00,000 --> 00:00:00,200\nGood\n\n2\n00:00:00,200 --> 00:00:00,500\nday\n", "Good day"),
        ("[00:00.000 --> 00:00.500]  Good day", "Good day"),
        ("10 20 30", "10 20 30"),
    ],
)
def test_timed_phrases_give_a_transcript_and_no_words(tmp_path, text, expected):
    write_noise(tmp_path, "anna/1.wav")
    write_text(tmp_path, "anna/1.txt", text)
    (utterance,) = list_utterances("folder", tmp_path, held_out=True)
    assert (utterance.text, utterance.words) == (expected, None)


@pytest.mark.parametrize(
    "words", [["कल", "काल", "किल", "कुल"], ["ปา", "ป่า", "ป้า", "ปี"], ["ma˥", "ma˩", "ma˧", "ma"]]
)
def test_words_that_differ_only_in_marks_are_different_sentences(tmp_path, words):
    for index, word in enumerate(words):
        write_noise(tmp_path, f"anna/{index}.wav")
        write_text(tmp_path, f"anna/{index}.txt", word + "!")
    utterances = list_utterances("folder", tmp_path)
    assert [u.sentence for u in utterances] == words
    assert {u.split for u in utterances} == {"train", "val", "test"}


@pytest.mark.parametrize("template", ["nfa/ctm/{}/word_1.ctm", "ctm/{}/anna/word_1.ctm", "exp/{}.ctm"])
def test_only_the_words_of_nemo_alignments_are_read(tmp_path, template):
    write_noise(tmp_path, "anna/word_1.wav")
    write_text(
        tmp_path, template.format("tokens"), "word_1 1 0 0.1 <b>\nword_1 1 0.1 0.1 h\nword_1 1 0.2 0.1 i\n"
    )
    write_text(tmp_path, template.format("segments"), "word_1 1 0.1 0.3 Hi.\n")
    write_text(tmp_path, template.format("words"), "word_1 1 0.1 0.3 Hi. NA lex NA\n")
    assert read_tier(tmp_path, "word") == {"anna/word_1": WORDS}
    assert read_tier(tmp_path, "phone") == {"anna/word_1": []}


def test_timed_text_with_a_malformed_line_is_reported_and_not_used(tmp_path, caplog):
    write_noise(tmp_path, "anna/1.wav")
    write_text(tmp_path, "anna/1.txt", "0.05\t0.25\tGood\nn/a\t0.5\tday\n")
    (utterance,) = list_utterances("folder", tmp_path, held_out=True)
    assert (utterance.text, utterance.words) == ("", None)
    assert "1.txt, line 2: expected" in caplog.text


CALL_CTM = "call A 0 0.2 hello\ncall B 0.1 0.2 yes\ncall A 0.2 0.3 there\n"
CALL_WORDS = [[(0, 0.2, "hello"), (0.2, 0.5, "there")], [(0.1, 0.3, "yes")]]


def test_each_channel_of_a_stereo_call_has_its_own_audio_and_words(tmp_path):
    write_text(tmp_path, "words.ctm", CALL_CTM)
    channels = np.random.default_rng(0).uniform(-0.5, 0.5, (2, 4000)).astype(np.float32)
    soundfile.write(tmp_path / "call.wav", channels.T, 8000, "FLOAT")
    utterances = list_utterances("folder", tmp_path)
    assert [(u.id, u.text) for u in utterances] == [("call-A", "hello there"), ("call-B", "yes")]
    assert [read_utterance_segments(u, "word") for u in utterances] == CALL_WORDS
    np.testing.assert_array_equal([read_utterance(u, 8000) for u in utterances], channels)
    np.testing.assert_array_equal(load_audio_pack(utterances, Features(8000)).values, channels.ravel())


@pytest.mark.parametrize("template", ["call-{}.wav", "call{}.wav", "{}/call.wav"])
def test_each_channel_in_its_own_file_has_its_own_words(tmp_path, template):
    write_text(tmp_path, "words.ctm", CALL_CTM)
    write_noise(tmp_path, *map(template.format, "AB"))
    assert list(read_tier(tmp_path, "word").values()) == CALL_WORDS


def test_two_channels_of_labels_for_mono_audio_are_reported(tmp_path, caplog):
    write_text(tmp_path, "words.ctm", CALL_CTM)
    write_noise(tmp_path, "call.wav")
    assert read_tier(tmp_path, "word") == {"call": []}
    assert "'call' has the channels A, B, which its audio lacks" in caplog.text
