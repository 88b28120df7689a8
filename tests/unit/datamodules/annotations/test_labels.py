from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from voxlens.core.contract import Segment
from voxlens.core.errors import VoxlensError
from voxlens.datamodules.annotations.formats import parse_ctm_segments, read_ctm, read_segments
from voxlens.datamodules.annotations.segments import (
    UNLABELED,
    fold_phones,
    make_phone_track,
    read_utterance_segments,
)
from voxlens.datamodules.annotations.text_files import MAX_BYTES
from voxlens.datamodules.audio.files import write_wav
from voxlens.datamodules.corpora import CORPORA
from voxlens.datamodules.utterance import Utterance

PHONES = [Segment(0, 0.25, "pau"), Segment(0.25, 0.5, "ʃ"), Segment(0.5, 1, "ʃ")]
HEADER = 'File type = "ooTextFile"\nObject class = "TextGrid"\n\n'
INTERVALS = "".join(
    f'  intervals [{i}]:\n   xmin = {p.start}\n   xmax = {p.stop}\n   text = "{p.label}"\n'
    for i, p in enumerate(PHONES, 1)
)
LABEL_FILES = {
    "timit.PHN": "0 4000 pau\n4000 8000 ʃ\n8000 16000 ʃ\n",
    "festival.lab": "separator ;\nnfields 1\n#\n0.25 125 pau\n0.5 26 ʃ\n1.0 125 ʃ\n",
    "buckeye.phones": "signal a\ntype 0\ncomment created using xlabel\nseparator ;\nnfields 1\n#\n"
    "    0.250000  122 pau\n    0.500000 122   ʃ; *\n    1.000000  121 ʃ+1\n",
    "kaldi.ctm": ";; comment\nu1 1 0.00 0.25 pau\nu1 1 0.5 0.5 ʃ 0.93\nu2 A 0 1 x\nu1 1 0.25 0.25 ʃ\n",
    "mono.lab": "0 2500000 pau\n2500000 5000000 ʃ -31.5 word\n5000000 10000000 ʃ\n",
    "full.lab": "0 2500000 x^x-pau+ʃ=ʃ@x/B:1-1+2\n2500000 5000000 x^pau-ʃ+ʃ=x@1\n5000000 10000000 ʃ-ʃ+x\n",
    "states.lab": "0 1000000 x^x-pau+ʃ=ʃ[2]\n1000000 2500000 x^x-pau+ʃ=ʃ[3]\n2500000 3000000 ʃ[2]\n"
    "3000000 5000000 ʃ[3]\n5000000 6000000 ʃ[2]\n6000000 10000000 ʃ[3]\n",
    "long.TextGrid": HEADER + "xmin = 0\nxmax = 1\ntiers? <exists>\nsize = 1\nitem []:\n item [1]:\n"
    '  class = "IntervalTier"\n  name = "phones"\n  xmin = 0\n  xmax = 1\n  intervals: size = 3\n'
    + INTERVALS,
    "short.TextGrid": HEADER + '0\n1\n<exists>\n2\n"IntervalTier"\n"word"\n0\n1\n1\n0\n1\n"shh"\n'
    '"IntervalTier"\n"phone"\n0\n1\n3\n0\n0.25\n"pau"\n0.25\n0.5\n"ʃ"\n0.5\n1\n"ʃ"\n',
}
ENCODERS = {
    "clean": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 as Praat writes it": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "tabs": lambda text: text.replace(" ", "\t").encode(),
    "more spaces": lambda text: text.replace(" ", "  ").encode(),
    "trailing spaces and blank lines": lambda text: ("\n" + text.replace("\n", "  \n\n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}


def read_labels(path, tier="phone"):
    if path.suffix == ".ctm":
        return parse_ctm_segments(path, read_ctm(path).get("u1", []), tier)
    return read_segments(path, tier)


def write_labels(directory, name, text):
    (directory / name).write_text(text, encoding="utf-8")
    return directory / name


@pytest.mark.parametrize("variant", ENCODERS)
def test_every_format_gives_the_same_phones_in_any_encoding_and_spacing(tmp_path, variant):
    for name, text in LABEL_FILES.items():
        (tmp_path / name).write_bytes(ENCODERS[variant](text))
        assert read_labels(tmp_path / name) == PHONES, name


def test_a_textgrid_may_have_exponents_and_empty_intervals(tmp_path):
    text = LABEL_FILES["long.TextGrid"].replace("0.25", "5e-05").replace('"pau"', '""')
    assert read_labels(write_labels(tmp_path, "a.TextGrid", text)) == [Segment(5e-5, 0.5, "ʃ"), PHONES[2]]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.phn", "0 10 a\n\n10 x b\n", "line 3: expected"),
        ("a.phn", "0 100 a\n100 200\n", "line 2: expected"),
        ("a.phn", "0 1000 a\n500 2000 b\n", "line 2: .*overlap"),
        ("a.lab", "0.0 0.25 a\n", "line 1: .*100 ns"),
        ("a.lab", "0 4000 a\n4000 16000 b\n", r"line 2: .*name the file \.phn"),
        ("a.lab", "#\n0.5 125 a\n0.4 125 b\n", "line 3: .*in order"),
        ("a.lab", "#\nnan 125 a\n", "line 2"),
        ("a.lab", "#\n0,5 125 a\n", "line 2: expected"),
        ("a.lab", "#\n0 2500000 a\n2500000 5000000 b\n", "line 2: expected"),
        ("a.lab", "", "no phones"),
        ("a.phones", "0.5 122 a\n", "lacks the line '#'"),
        ("a.ctm", "u1 1 0 0.1 a\nu1 1 0,1 0,1 b\n", "line 2: expected"),
        ("a.ctm", "u1 1 0 0.3 a\nu1 1 0.1 0.3 b\n", "line 2: .*overlap"),
        ("a.TextGrid", LABEL_FILES["short.TextGrid"].replace('"phone"', '"seg"'), "'word', 'seg'"),
        ("a.TextGrid", LABEL_FILES["short.TextGrid"].replace("0.5", "0,5"), "whole TextGrid"),
        ("a.TextGrid", LABEL_FILES["short.TextGrid"][:-6], "whole TextGrid"),
        ("a.TextGrid", LABEL_FILES["long.TextGrid"].split("intervals [3]")[0], "whole TextGrid"),
        ("a.TextGrid", "hello", "whole TextGrid"),
    ],
)
def test_parse_error_names_its_file_and_location(tmp_path, name, text, message):
    with pytest.raises(VoxlensError, match=f"{name}.*{message}"):
        read_labels(write_labels(tmp_path, name, text))


def test_a_file_over_the_size_limit_is_rejected(tmp_path):
    with (tmp_path / "a.lab").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(VoxlensError, match="limit of 64 MB"):
        read_labels(tmp_path / "a.lab")


def test_phn_counts_samples_at_the_audio_rate_and_must_fit_the_audio(tmp_path, caplog):
    audio, phn = tmp_path / "a.wav", write_labels(tmp_path, "a.phn", "0 24000 a\n24000 48000 b\n")
    write_wav(audio, np.zeros(48000), 48000)
    utterance = Utterance("a", audio, "s", labels=phn)
    assert read_utterance_segments(utterance, "phone") == [(0, 0.5, "a"), (0.5, 1, "b")]
    middle = replace(utterance, start=0.25, stop=0.625)
    assert read_utterance_segments(middle, "phone") == [(0, 0.25, "a"), (0.25, 0.375, "b")]
    assert read_utterance_segments(replace(utterance, start=0.5), "phone") == [(0, 0.5, "b")]
    write_wav(audio, np.zeros(16000), 16000)
    assert read_utterance_segments(utterance, "phone") == read_utterance_segments(middle, "phone") == []
    assert caplog.text.count("a.phn runs to 3.00 s, far longer") == 1


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.WRD", "4000 8000 Gas\n7000 12000 ship\n"),  # TIMIT gives a shared phone to both words.
        ("a.ctm", "u1 1 0 0.25 <eps>\nu1 1 0.25 0.25 GAS\nu1 1 0.5 0.25 SHIP\nu1 1 0.75 0.2 [noise]\n"),
        (
            "a.words",
            "nfields 3\n#\n 0.1 121 {B_TRANS}; B; B; null\n 0.25 122 <SIL>; S; S; null\n"
            " 0.5  122 gas; g ae s; g ae sh; NN\n 0.75 122 ship; sh ih p; sh ih p; NN\n 0.9 122\n",
        ),
        (
            "a.TextGrid",
            HEADER + '0\n1\n<exists>\n1\n"IntervalTier"\n"anna - words"\n0\n1\n4\n'
            '0\n0.25\n""\n0.25\n0.5\n"gas"\n0.5\n0.75\n"ship"\n0.75\n1\n"sp"\n',
        ),
    ],
)
def test_every_format_gives_the_same_words_without_pauses_or_noises(tmp_path, name, text):
    assert read_labels(write_labels(tmp_path, name, text), "word") == [
        (0.25, 0.5, "gas"),
        (0.5, 0.75, "ship"),
    ]


def test_a_buckeye_line_with_no_label_is_a_gap(tmp_path):
    path = write_labels(tmp_path, "a.phones", "#\n 0.1 121 {B_TRANS}\n 0.2  122 k\n 0.3 122\n0.4   122 ae\n")
    assert read_labels(path) == [(0.1, 0.2, "k"), (0.3, 0.4, "ae")]


def test_timits_phones_fold_to_the_39_of_lee_and_hon():
    expected = """aa ae ah aw ay b ch d dh dx eh er ey f g hh ih iy jh k l m n ng ow oy p r s sh sil t th
        uh uw v w y z"""
    assert fold_phones(CORPORA["timit"].phones, "timit39") == expected.split()
    pairs = "ao:aa ax:ah ax-h:ah axr:er hv:hh ix:ih el:l em:m en:n nx:n eng:ng zh:sh ux:uw h#:sil AO1_I:aa"
    for phone, folded in (pair.split(":") for pair in pairs.split()):
        assert fold_phones([phone], "timit39") == [folded]


def test_stress_and_position_marks_are_stripped_and_nothing_else():
    marked = ["AH0_B", "AH1", "AH", "T_E", "SIL_S", "\u02c8i", "12", "r_0", "h#"]
    assert fold_phones(marked, "stress") == ["12", "AH", "SIL", "T", "h#", "i", "r_0"]
    assert fold_phones(marked, None) == sorted(marked)
    with pytest.raises(VoxlensError, match="Did you mean 'timit39'"):
        fold_phones(marked, "timit")


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.integers(0, 300), unique=True, max_size=12).map(sorted),
    st.lists(st.sampled_from(["a", "b", "unseen", None]), min_size=12),
    st.integers(0, 100),
    st.integers(1, 7),
)
def test_the_track_equals_a_lookup_by_sample_index(edges, names, start, hop):
    inventory, offset = [UNLABELED, "a", "b"], 16000 * 3000
    spans = [(a, b, name) for (a, b), name in zip(pairwise(edges), names, strict=False) if name]
    phones = [Segment((offset + a) / 16000, (offset + b) / 16000, name) for a, b, name in spans]
    expected = [
        next(({"a": 1, "b": 2}.get(name, 0) for a, b, name in spans if a <= start + i * hop < b), 0)
        for i in range(60)
    ]
    track = make_phone_track(phones, inventory, 60, hop / 16000, (offset + start) / 16000)
    assert (track.dtype, track.tolist()) == (np.int16, expected)


FRAGMENTS = st.binary(max_size=12) | st.text('0123456789.e-+ \n"#[]{}=', max_size=8).map(str.encode)


@settings(derandomize=True, deadline=None, database=None, max_examples=600)
@given(
    name=st.sampled_from(list(LABEL_FILES)),
    edits=st.lists(st.tuples(st.floats(0, 1), st.sampled_from([0, 1, 4, 20, 999]), FRAGMENTS), max_size=3),
)
def test_any_bytes_give_ordered_phones_or_an_error_naming_the_file(tmp_path_factory, name, edits):
    data = LABEL_FILES[name].encode()
    for position, removed, inserted in edits:
        offset = int(position * len(data))
        data = data[:offset] + inserted + data[offset + removed :]
    path = tmp_path_factory.getbasetemp() / name
    path.write_bytes(data)
    try:
        phones = read_labels(path)
    except VoxlensError as error:
        assert name in str(error)
    else:
        times = [time for phone in phones for time in (phone.start, phone.stop)]
        assert phones
        assert times == sorted(times)
        assert np.isfinite(times).all()


def test_real_label_files(corpora):
    directory = corpora / "label_formats"
    hts = read_labels(directory / "hts_arctic/arctic_a0009_phone.lab")
    assert hts[:2] == [Segment(0, 0.13, "sil"), Segment(0.13, 0.205, "hh")]
    assert read_labels(directory / "hts_arctic/arctic_a0009_state.lab") == hts
    assert read_labels(directory / "festival/arctic_a0001.lab")[1] == Segment(0.04, 0.2, "ao")
    assert [p.label for p in read_labels(directory / "textgrid/mfa_test.TextGrid")[:3]] == ["AE", "S", "P"]
    grid = directory / "textgrid/acoustic_corpus.TextGrid"
    assert (
        len(read_utterance_segments(Utterance("a", grid.with_suffix(".wav"), "s", labels=grid), "phone"))
        > 150
    )


@pytest.mark.parametrize("phones", ["s ax-h t th", "ax-h t ax-h ax-h", "sil t-s a t-s sil", "sil ax h i"])
@pytest.mark.parametrize("template", ["{a}^{b}-{c}+{d}=x@1_2/A:0-1+2", "{b}-{c}+{d}", "{b}-{c}", "{c}+{d}"])
def test_context_labels_give_their_center_phone(tmp_path, phones, template):
    padded = ["x", "x", *phones.split(), "x"]
    names = [
        template.format(a=a, b=b, c=c, d=d)
        for a, b, c, d in zip(*(padded[i:] for i in range(4)), strict=False)
    ]
    text = "".join(f"{i}000000 {i + 1}000000 {name}\n" for i, name in enumerate(names))
    assert [segment.label for segment in read_labels(write_labels(tmp_path, "a.lab", text))] == phones.split()


def test_monophone_labels_keep_their_hyphens_and_plus_signs(tmp_path):
    names = ["ax", "ax-h", "t-s", "+NOISE+", "a_+"]
    text = "".join(f"{i}000000 {i + 1}000000 {name}\n" for i, name in enumerate(names))
    assert [segment.label for segment in read_labels(write_labels(tmp_path, "a.lab", text))] == names


@pytest.mark.parametrize("name", ["long.TextGrid", "short.TextGrid"])
def test_textgrid_keeps_a_negative_start_time(tmp_path, name):
    path = write_labels(
        tmp_path, name, LABEL_FILES[name].replace("xmin = 0\n", "xmin = -0.2\n").replace("\n0\n", "\n-0.2\n")
    )
    assert read_labels(path) == [(-0.2, 0.25, "pau"), *PHONES[1:]]
    write_wav(tmp_path / "a.wav", np.zeros(8000), 8000)
    assert read_utterance_segments(Utterance("a", tmp_path / "a.wav", "s", labels=path), "phone") == PHONES


@pytest.mark.parametrize("audio_rate", [8000, 16000, 22050, 48000])
def test_timit_labels_keep_their_times_beside_resampled_audio(tmp_path, audio_rate):
    write_wav(tmp_path / "a.wav", np.zeros(audio_rate), audio_rate)
    phones, words = (
        write_labels(tmp_path, "a.phn", LABEL_FILES["timit.PHN"]),
        write_labels(tmp_path, "a.wrd", "4000 8000 she"),
    )
    utterance = Utterance("a", tmp_path / "a.wav", "s", labels=phones, words=words)
    assert read_utterance_segments(utterance, "phone") == PHONES
    assert read_utterance_segments(utterance, "word") == [(0.25, 0.5, "she")]


@pytest.mark.parametrize(
    ("last_sample", "audio_rate", "label_rate"), [(14000, 22050, 16000), (44100, 48000, 44100)]
)
def test_labels_at_an_uncertain_sample_rate_are_reported(
    tmp_path, caplog, last_sample, audio_rate, label_rate
):
    write_wav(tmp_path / "a.wav", np.zeros(audio_rate), audio_rate)
    path = write_labels(tmp_path, "a.phn", f"0 {last_sample} a")
    assert read_utterance_segments(Utterance("a", tmp_path / "a.wav", "s", labels=path), "phone") == []
    assert f"{audio_rate} Hz, so it may count samples at {label_rate} Hz" in caplog.text


@pytest.mark.parametrize("phone", ["a", "ɤ̆", "a\u02d0", "ə̃", "अं", "@"])
def test_tone_marks_are_stripped_after_any_phone(phone):
    tones = ["6", "214", "˥˩", "˦\u02c0˥", "⁵¹", "6_B", "˧_E"]
    assert fold_phones([phone + tone for tone in tones], "stress") == [phone]
