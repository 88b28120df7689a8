import csv
import io
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from voxlens.core.errors import VoxlensError
from voxlens.datamodules.annotations.annotator import Annotator
from voxlens.datamodules.annotations.spreadsheet import read_spreadsheet
from voxlens.datamodules.corpora import list_utterances

TABLE = [
    ["file", "speaker", "Accent", "rate", "level"],
    ["001.wav", "Zoë", "north, coast", "4.25", "1"],
    ["002.wav", "Zoë", "north, coast", "", "2"],
    ["003.wav", "07", "south", "-0.5", "1"],
]
EXPECTED = {
    "001": ("Zoë", {"accent": "north, coast", "rate": 4.25, "level": "1"}),
    "002": ("Zoë", {"accent": "north, coast", "level": "2"}),
    "003": ("07", {"accent": "south", "rate": -0.5, "level": "1"}),
}


def format_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def map_column(index, transform):
    return [TABLE[0], *([*row[:index], transform(row[index]), *row[index + 1 :]] for row in TABLE[1:])]


def list_with_sheet(root, sheet, files=("001.wav", "002.wav", "003.wav")):
    for name in files:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    (root / "labels.csv").write_bytes(sheet if isinstance(sheet, bytes) else sheet.encode())
    return list_utterances("folder", root, labels=root / "labels.csv")


def get_labels_by_id(*arguments):
    return {u.id: (u.speaker, u.attributes) for u in list_with_sheet(*arguments)}


def parse_column(directory, cells, delimiter=","):
    rows = [["file", "x"], *enumerate(cells)]
    (directory / "x.csv").write_text(format_csv(rows, delimiter=delimiter), encoding="utf-8")
    return [row.attributes.get("x") for row in read_spreadsheet(directory / "x.csv").rows]


DECIMAL_COMMA_TABLE = map_column(3, lambda cell: cell.replace(".", ","))
SHEET_VARIANTS = {
    "clean": format_csv(TABLE),
    "semicolons and decimal commas": format_csv(DECIMAL_COMMA_TABLE, delimiter=";"),
    "quoted decimal commas": format_csv(DECIMAL_COMMA_TABLE, quoting=csv.QUOTE_ALL),
    "Excel's Unicode text": format_csv(TABLE, delimiter="\t").encode("utf-16"),
    "byte-order mark": format_csv(TABLE).encode("utf-8-sig"),
    "old Mac line ends": format_csv(TABLE, lineterminator="\r"),
    "delimiter line": "sep=;\n" + format_csv(TABLE, delimiter=";"),
    "titles and blank rows": format_csv(
        [["Speaker", ""], ["Study 2; May"], [], TABLE[0], [""] * 5, *TABLE[1:], []]
    ),
    "repeated header": format_csv([*TABLE[:2], TABLE[0], *TABLE[2:]]),
    "other headings": format_csv([[" File Name", "SPEAKER_ID", "ACCENT ", "Rate", "level"], *TABLE[1:]]),
    "empty columns": format_csv([["", *row, "", ""] for row in TABLE]),
    "spaces": format_csv([[f" {cell} " for cell in row] for row in TABLE]),
    "bare names": format_csv(map_column(0, lambda cell: cell[:3])),
    "lost zeros": format_csv(map_column(0, lambda cell: cell[2])),
    "other endings": format_csv(map_column(0, lambda cell: cell[:3] + ".FLAC")),
    "Windows paths": format_csv(map_column(0, lambda cell: "C:\\Users\\Me\\clips\\" + cell)),
    "relative paths": format_csv(map_column(0, lambda cell: "./" + cell)),
    "marked empty cells": format_csv(map_column(3, lambda cell: cell or "#N/A")),
    "whole numbers as floats": format_csv(map_column(4, lambda cell: cell + ".0")),
    "accents apart": format_csv(TABLE).replace("ë", "e\u0308"),
    "mixed case": format_csv(TABLE).replace('002.wav,Zoë,"north', '002.wav,ZOË,"North'),
}


@pytest.mark.parametrize("form", SHEET_VARIANTS)
def test_flat_directory_gets_speakers_and_targets_from_every_sheet_variant(tmp_path, caplog, form):
    assert get_labels_by_id(tmp_path, SHEET_VARIANTS[form]) == EXPECTED
    assert not [record for record in caplog.records if "labels.csv" in record.message and record.levelno > 20]


def test_the_sheets_speakers_decide_the_sentences_and_splits(tmp_path):
    files = {f"{speaker}_{n}.wav": speaker for speaker in ("ann", "bo") for n in range(10)}
    utterances = list_with_sheet(tmp_path, format_csv([("file", "speaker"), *files.items()]), files)
    assert len({(u.id.split("_")[1], u.split) for u in utterances}) == 10
    assert len({(u.speaker, u.split) for u in utterances}) == 6
    assert list_utterances("folder", tmp_path, ["bo"], labels=tmp_path / "labels.csv") == utterances[10:]


def test_rows_of_speakers_and_of_files_combine(tmp_path):
    sheet = "speaker,file,sex,mood\n7,,f,\nBEN,,m,\nben,1,,calm\n"
    assert get_labels_by_id(tmp_path, sheet, ["007/1.wav", "ben/1.wav", "ben/2.wav", "cleo/1.wav"]) == {
        "007/1": ("007", {"sex": "f"}),
        "ben/1": ("ben", {"sex": "m", "mood": "calm"}),
        "ben/2": ("ben", {"sex": "m"}),
        "cleo/1": ("cleo", {}),
    }


def test_sheet_overrides_directories_and_unmatched_files_are_reported(tmp_path, caplog):
    sheet = "file,speaker\ntrain\\1.wav,ann\ntest/1.wav,bo\nold/2.wav,bo\n"
    labels_by_id = get_labels_by_id(tmp_path, sheet, ["train/1.wav", "train/2.wav", "test/1.wav"])
    assert labels_by_id == {"test/1": ("bo", {}), "train/1": ("ann", {})}
    assert re.search(r"1 row\(s\) match no recording.*'old/2.wav' \(line 4\)", caplog.text)
    assert re.search(r"1 file\(s\) whose speaker is unknown.*2\.wav", caplog.text)


def test_names_that_differ_only_in_zeros_are_distinct(tmp_path):
    labels_by_id = get_labels_by_id(tmp_path, "file,x\n1,a\n01,b\n", ["1.wav", "01.wav"])
    assert {name: cells["x"] for name, (_, cells) in labels_by_id.items()} == {"1": "a", "01": "b"}


@pytest.mark.parametrize("heading", ["text", "Transcript", "sentence"])
def test_a_column_of_transcripts_matches_sentences_and_is_no_target(tmp_path, heading):
    sheet = f'path\t{heading}\n001\tSo it goes.\n002\tso it goes\n003\t"No," he said\n'
    first, second, third = list_with_sheet(tmp_path, sheet)
    assert first.text == "So it goes."
    assert first.sentence == second.sentence != third.sentence
    assert not first.attributes


def test_headings_become_names_that_no_built_in_target_has(tmp_path):
    from voxlens.callbacks.probes import TARGETS

    headings = [
        *(name for name in TARGETS if name != "speaker"),
        "sentence",
        "f0_label",
        "L1/L2",
        "Größe (cm)",
    ]
    (utterance,) = list_with_sheet(tmp_path, format_csv([["file", *headings], ["1", *headings]]), ["1.wav"])
    assert sorted(utterance.attributes.values()) == sorted(headings)
    assert {"phone_label", "sentence_label", "l1_l2", "größe_cm"} < set(utterance.attributes)
    assert not set(utterance.attributes) & set(TARGETS)


@pytest.mark.parametrize(
    ("cells", "delimiter", "expected"),
    [
        (["0", "1", "01", "NA"], ",", ["0", "1", "1", None]),
        (list("0123456789"), ",", list("0123456789")),
        (["23", "35", "41", "58", "62", "70"], ",", [23, 35, 41, 58, 62, 70]),
        (["1,234.5", "2,000", "1e-3", "\u22122"], ",", [1234.5, 2000, 0.001, -2]),
        (["1.234,5", "2.000", "1 000,25"], ";", [1234.5, 2000, 1000.25]),
        (["1,234", "2,500"], ";", [1.234, 2.5]),
        (["1.234", "2.500"], ";", [1.234, 2.5]),
        (["12.5%", "3 %"], ",", [12.5, 3]),
        (["1.5 s", "2 ms"], ",", ["1.5 s", "2 ms"]),
        (["18-25", "26-35", "1.2.2024"], ",", ["18-25", "26-35", "1.2.2024"]),
        (
            ["north", "North.", "\uff4eorth", "t", "t\u02b0", "th"],
            ",",
            [*["north"] * 3, "t", "t\u02b0", "th"],
        ),
        (["\uff14\uff0e\uff15", "2"], ",", [4.5, 2]),
        (["UK", "NA", "None"], ",", ["UK", "NA", "None"]),
        (["mild", "NA", "None", "?"], ",", ["mild", None, "None", None]),
    ],
)
def test_text_and_few_distinct_integers_are_classes_and_other_numbers_a_quantity(
    tmp_path, cells, delimiter, expected
):
    assert parse_column(tmp_path, cells, delimiter) == expected


@pytest.mark.parametrize(
    ("sheet", "message"),
    [
        ("name,accent\n1,x\n", "a column named 'file' or 'speaker'.*'name,accent'"),
        ("file,x\n", "No row .* no rows"),
        ("file,x\n9.wav,a\n", r"No row .*'9.wav' \(line 2\)"),
        ("file,x\n1.wav,a\n", "line 2: '1.wav' may be .*ann.* or .*bo"),
        ("file,x\nann/1,a\nann/1.wav,b\n", "line 3: the x of ann/1 is 'b' here, but 'a'"),
        ("file,speaker\nann/1,a\nann/1,b\n", "line 3: the speaker of ann/1"),
        ("speaker,x,X\nann,1,2\n", "more than one column named 'x'"),
        ("speaker,x\nann,1,5\n", "line 2: 3 cells, but the header has 2"),
        ('speaker,x\nann,"1,500"\nbo,7\n', "line 2: '1,500' .* decimal or thousands"),
        ("speaker;x\nann;1.500\nbo;750\n", "line 2: '1.500' .* decimal or thousands"),
        ("speaker;x\nann;1,5\nbo;2.5\nbo;1.250\n", "line 4: '1.250' .* decimal or thousands"),
        ("speaker;x\nann;1,5\nbo;1,250.5\n", "line 3: .*'1,250.5' isn't one"),
        ("speaker,x\nann,1.5\nbo,about 2\n", "line 3: .*'about 2' isn't one"),
        ("speaker,x\nann,e\nbo,E\n", "line 3: .*both 'E' and 'e'"),
        ('speaker,x\nann,"a\nbo,b\n', "line 2: a quote opens"),
        ('speaker,x,y\nann,"a,1\nbo,b",2\n', "line 2: a quote opens"),
        ("speaker,age\na,34\nb,57\nc,21\nd,about 40\n", "line 5: .*'age:class'"),
        ("speaker,x\nann,café\n".encode("cp1252"), "line 2: this isn't UTF-8"),
    ],
)
def test_ambiguous_or_malformed_sheet_is_rejected_with_its_line_number(tmp_path, sheet, message):
    with pytest.raises(VoxlensError, match=message):
        list_with_sheet(tmp_path, sheet, ["ann/1.wav", "bo/1.wav"])


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.lists(st.floats(-1e7, 1e7).map(lambda x: round(x, 2)), max_size=6), st.booleans(), st.booleans())
def test_numbers_round_trip_with_either_decimal_mark(tmp_path_factory, numbers, european, grouped):
    numbers = [*numbers, 0.25]
    cells = [format(number, ",.2f" if grouped else "") for number in numbers]
    cells = [cell.translate(str.maketrans(".,", ",.")) for cell in cells] if european else cells
    assert parse_column(tmp_path_factory.getbasetemp(), cells, ";" if european else ",") == numbers


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.text('01.,;e-" \n\ra\0', max_size=30))
def test_any_rows_are_parsed_or_rejected_with_the_file_name(tmp_path_factory, rows):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text("file,x\n" + rows)
    try:
        cells = [row.attributes["x"] for row in read_spreadsheet(path).rows if row.attributes]
    except VoxlensError as error:
        assert "any.csv" in str(error)
    else:
        assert len({type(cell) for cell in cells}) <= 1


def read_rows(directory, text):
    (directory / "sheet.tsv").write_text(text, encoding="utf-8")
    return read_spreadsheet(directory / "sheet.tsv").rows


@pytest.mark.parametrize("delimiter", ["\t", "|"])
@pytest.mark.parametrize(
    "texts",
    [
        ['"Sit down, he said.', 'And wait here."', "雨が降っています。"],
        ['"Never closed', "Plain words here.", '"Yes," she said.'],
        ["雨が降っています", "今天很冷", "ฝนตกหนัก"],
        ["yes", "no", "seven"],
    ],
)
def test_unquoted_common_voice_rows_keep_their_own_cells(tmp_path, texts, delimiter):
    table = [["client_id", "path", "sentence", "age"]]
    table += [[f"spk{index}", f"{index}.mp3", text, f"group{index}"] for index, text in enumerate(texts)]
    rows = read_rows(tmp_path, "\n".join(map(delimiter.join, table)))
    assert [[row.speaker, row.file, row.text, *row.attributes.values()] for row in rows] == table[1:]


def test_quoted_tsv_cells_are_unquoted(tmp_path):
    rows = read_rows(tmp_path, 'file\ttext\na\t"He said ""no"", twice"\nb\t"two\nlines"\n')
    assert [row.text for row in rows] == ['He said "no", twice', "two lines"]


@pytest.mark.parametrize(
    ("cells", "is_transcript"),
    [(["今天很冷", "雨です。"], True), (["s01", "s02"], False), (["文1", "文2"], False)],
)
def test_sentence_column_is_a_transcript_unless_it_holds_ids(tmp_path, cells, is_transcript):
    rows = read_rows(tmp_path, "file,sentence\na,{}\nb,{}\n".format(*cells))
    assert [row.text if is_transcript else row.attributes["sentence_label"] for row in rows] == cells


@pytest.mark.parametrize(
    ("heading", "cells", "expected"),
    [
        ("x", ["+", "0", "-", "-", ""], ["+", "0", "-", "-", None]),
        ("x", ["+", "0", "0", "0", "-"], ["+", "0", "0", "0", "-"]),
        ("x", [".", "?", "!"], [".", "?", "!"]),
        ("x", ["high", "-", "low"], ["high", None, "low"]),
        ("x", ["12.5dB", "-3dB", "7.25 dB", "-"], [12.5, -3, 7.25, None]),
        ("x", ["1.5m/s", "2m/s"], [1.5, 2]),
        ("x", ["36.5°C", "38°C"], [36.5, 38]),
        ("x", ["1.5秒", "2秒"], [1.5, 2]),
        ("x", ["1", "2", "3", "3b"], ["1", "2", "3", "3b"]),
        ("x", range(18, 26), list(range(18, 26))),
        ("age", [19, 20, 21], [19, 20, 21]),
        ("room_id", range(101, 108), list(map(str, range(101, 108)))),
        ("x:class", [*range(18, 26), "other"], [*map(str, range(18, 26)), "other"]),
        ("X: Quantity", [1, 2, 3], [1, 2, 3]),
        ("subject:class", ["art", "law"], ["art", "law"]),
    ],
)
def test_column_type_is_inferred_or_stated(tmp_path, heading, cells, expected):
    rows = read_rows(tmp_path, format_csv([["file", heading], *enumerate(cells)]))
    assert [row.attributes.get(heading.partition(":")[0].lower()) for row in rows] == expected


@pytest.mark.parametrize(
    ("cell", "message"), [("tall", "line 3: .*'tall' isn't one"), ("2 ms", "mixes the units")]
)
def test_stated_quantity_rejects_other_values(tmp_path, cell, message):
    with pytest.raises(VoxlensError, match=message):
        read_rows(tmp_path, f"file,x:quantity\na,1 s\nb,{cell}\n")


@pytest.mark.parametrize(
    "heading",
    ["participant", "Subject ID", "talker", "client_id", "SpeakerID", "patient_no", "話者", "who:speaker"],
)
def test_speaker_column_is_recognized_by_its_heading(tmp_path, heading):
    sheet = f",file,{heading},diagnosis\n0,001,p1,participant\n1,002,p1,participant\n2,003,p2,control\n"
    utterances = list_with_sheet(tmp_path, sheet)
    assert [(u.speaker, u.speaker_known) for u in utterances] == [("p1", True), ("p1", True), ("p2", True)]
    assert list(utterances[0].attributes) == ["diagnosis"]


def test_most_specific_speaker_heading_wins(tmp_path):
    (row,) = read_rows(tmp_path, "file,subject,speaker_id,patient\na,art,p1,yes\n")
    assert (row.speaker, row.attributes) == ("p1", {"subject": "art", "patient": "yes"})


def test_speakers_of_a_flat_directory_are_unknown_unless_it_is_named_as_one(tmp_path):
    utterances = list_with_sheet(tmp_path, "file,diagnosis\n001,a\n002,b\n003,a\n")
    assert {u.speaker_known for u in utterances} == {False}
    contents = Annotator(utterances, utterances, [], None)(np.arange(3), np.zeros(3), 1.0)
    assert contents.labels["speaker"].tolist() == [-1, -1, -1]
    assert {u.speaker_known for u in list_utterances("folder", tmp_path, [tmp_path.name])} == {True}


@pytest.mark.parametrize(("directory", "expected"), [("clips", False), ("Audio_Files", False), ("ann", True)])
def test_generic_directory_name_is_not_a_known_speaker(tmp_path, directory, expected):
    (utterance,) = list_with_sheet(tmp_path, "file,diagnosis\n1,a\n", [f"{directory}/1.wav"])
    assert utterance.speaker_known == expected
