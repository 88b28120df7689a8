import base64
import re

import pytest

from voxlens.report.findings import Finding
from voxlens.report.local_paths import remove_local_paths
from voxlens.report.page import Page, Section
from voxlens.report.tables import Table


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Skipped /srv/jane/a.wav (empty), /srv/jane/b.wav.", "Skipped .../a.wav (empty), .../b.wav."),
        ("fit --data.root=/srv/jane/voices --out ~/jane/run", "fit --data.root=.../voices --out .../run"),
        ("OSError('/srv/jane/a.wav')", "OSError('.../a.wav')"),
        ("/srv/jane/model.py:Net and ../../jane/b", ".../model.py:Net and .../b"),
        ("See file:///srv/jane/a.html", "See .../a.html"),
        ("data:\n  root: /srv/Jane Doe/voices\n  a: 1/2", "data:\n  root: .../voices\n  a: 1/2"),
    ],
)
def test_path_is_reduced_to_its_name(text, expected):
    assert remove_local_paths(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "probe/f0/R1 of openai/whisper-tiny, in bits / sample",
        "https://example.org/a/b",
        "/p/ and /aa/, /p/-/b/, /a/i/u/",
        "कि/01/a.wav",
    ],
)
def test_other_text_is_unchanged(text):
    assert remove_local_paths(text) == text


def test_page_and_its_downloads_hold_no_local_paths(tmp_path):
    directory = tmp_path / "Jane Doe (lab)" / "my voices"
    directory.mkdir(parents=True)
    text = f"Read {directory / 'a.wav'} <twice>"
    table = Table("files", text, ["File"], [[text]])
    section = Section("Data", [], [table], text, {"Notices": [text]}, texts={"Settings": text})
    Page(text, [Finding(text, text)], [section], text, text).write(tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    downloads = [base64.b64decode(data).decode() for data in re.findall(r'base64,([^"]+)"', html)]
    assert len(downloads) == 3
    assert "Read .../a.wav &lt;twice&gt;" in html
    for content in (html, *downloads):
        assert "a.wav" in content
        assert not re.search(f"Jane|voices|{tmp_path.parent.name}", content)


def test_report_of_a_run_shows_its_corpus_by_name_only(get_trained_run, tiny_corpus):
    html = (get_trained_run("mlp") / "report.html").read_text(encoding="utf-8")
    assert f"root: .../{tiny_corpus.name}" in html
    assert str(tiny_corpus.parent) not in html
