"""The progress bar of a download."""

import io

import requests
from rich.progress import Progress

from voxlens.datamodules.corpora import download


def test_a_resumed_download_counts_to_the_size_of_the_archive(monkeypatch, tmp_path):
    response, progress = requests.Response(), Progress(disable=True)
    response.status_code, response.raw = requests.codes.partial_content, io.BytesIO(bytes(700))
    response.headers["Content-Length"] = "700"
    monkeypatch.setattr(requests, "get", lambda url, **options: response)
    monkeypatch.setattr(download, "Progress", lambda console: progress)
    (tmp_path / "corpus.part").write_bytes(bytes(300))
    download._resume_download("unused", tmp_path / "corpus.part")
    assert progress.tasks[0].total == 1000
    assert progress.tasks[0].completed == 1000
