import hashlib
import io
import tarfile
import threading
import zipfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

from voxlens.core.errors import VoxlensError
from voxlens.datamodules.corpora import CORPORA, list_utterances
from voxlens.datamodules.corpora.download import Archive, fetch

CONTENT = np.random.default_rng(0).bytes(400_000)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        start = int(self.headers["Range"][6:-1]) if server.supports_ranges else 0
        server.starts.append(start)
        self.send_response(server.status or (206 if start else 200))
        self.send_header("Content-Type", server.content_type)
        self.send_header("Content-Length", str(len(server.body) - start))
        self.end_headers()
        self.wfile.write(server.body[start : server.max_bytes])

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.starts, server.max_bytes, server.supports_ranges = [], None, True
        server.status, server.content_type = None, "application/octet-stream"
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def make_zip(name):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(name, CONTENT)
    return buffer.getvalue()


def make_tar(name, **fields):
    member, buffer = tarfile.TarInfo(name), io.BytesIO()
    for field, value in fields.items():
        setattr(member, field, value)
    with tarfile.open(fileobj=buffer, mode="w:bz2") as archive:
        archive.addfile(member)
    return buffer.getvalue()


def test_a_corpus_is_downloaded_into_the_cache_once_and_only_on_request(server, tmp_path, monkeypatch):
    server.body = make_tar("cmu_us_slt_arctic/wav/arctic_a0001.wav")
    archive = Archive(f"{server.url}/a.tar.bz2", "cmu_us_slt_arctic", hashlib.sha256(server.body).hexdigest())
    local = replace(CORPORA["arctic"], archives=lambda *_: [archive])
    monkeypatch.setitem(CORPORA.loaded, "arctic", ("local", local))
    monkeypatch.setenv("VOXLENS_CACHE", str(tmp_path))
    with pytest.raises(VoxlensError, match=r"data\.download"):
        list_utterances("arctic")
    for _ in range(2):
        assert [u.id for u in list_utterances("arctic", download=True)] == ["slt/arctic_a0001"]
    assert server.starts == [0]


@pytest.mark.parametrize("ranges", [True, False])
def test_an_interrupted_download_resumes_if_the_server_supports_ranges(server, tmp_path, ranges):
    server.body, server.max_bytes, server.supports_ranges = make_zip("a.wav"), 300_000, ranges
    archive = Archive(f"{server.url}/a.zip", "corpus", hashlib.sha256(server.body).hexdigest())
    with pytest.raises(VoxlensError, match="resume from where"):
        fetch(archive, tmp_path)
    assert not (tmp_path / "corpus").exists()
    server.max_bytes = None
    fetch(archive, tmp_path)
    assert (tmp_path / "corpus/a.wav").read_bytes() == CONTENT
    assert (server.starts[1] > 200_000) == ranges


@pytest.mark.parametrize("checksum", [True, False])
def test_a_damaged_download_is_discarded(server, tmp_path, checksum):
    valid_body = make_zip("corpus/a.wav")
    server.body = valid_body[:1000] + bytes(10) + valid_body[1010:]
    archive = Archive(
        f"{server.url}/a.zip", "corpus", hashlib.sha256(valid_body).hexdigest() if checksum else None
    )
    with pytest.raises(VoxlensError, match="SHA256" if checksum else "CRC"):
        fetch(archive, tmp_path)
    server.body = valid_body
    fetch(archive, tmp_path)
    assert (tmp_path / "corpus/a.wav").read_bytes() == CONTENT


@pytest.mark.parametrize(
    ("status", "content_type", "page", "message"),
    [
        (200, "text/html; charset=utf-8", b"We have moved", "a web page"),
        (200, "application/zip", b"\n<!DOCTYPE html><html></html>", "a web page"),
        (404, "text/html", b"<html>Not found</html>", "the error 404"),
    ],
)
def test_a_web_page_response_gives_manual_instructions_and_keeps_the_partial_file(
    server, tmp_path, status, content_type, page, message
):
    valid_body = server.body = make_zip("a.wav")
    # As at Edinburgh, the address doesn't say that it is a ZIP file.
    archive = Archive(
        f"{server.url}/content", "corpus", hashlib.sha256(valid_body).hexdigest(), f"{server.url}/home"
    )
    server.max_bytes = 300_000
    with pytest.raises(VoxlensError, match="resume from where"):
        fetch(archive, tmp_path)
    server.status, server.content_type, server.body, server.supports_ranges = (
        status,
        content_type,
        page,
        False,
    )
    with pytest.raises(VoxlensError, match=message) as raised:
        fetch(archive, tmp_path)
    assert archive.home in str(raised.value)
    assert str(tmp_path / "corpus") in str(raised.value)
    server.status, server.body, server.supports_ranges, server.max_bytes = None, valid_body, True, None
    server.content_type = "application/zip"
    fetch(archive, tmp_path)
    assert (tmp_path / "corpus/a.wav").read_bytes() == CONTENT
    assert server.starts[-1] > 200_000


def test_an_archive_cannot_write_outside_its_directory(server, tmp_path):
    root = tmp_path / "root"
    for server.body in (
        make_tar("../../../out"),
        make_tar("out", type=tarfile.SYMTYPE, linkname=str(tmp_path)),
    ):
        with pytest.raises(VoxlensError, match="unsafe"):
            fetch(Archive(f"{server.url}/a.tar.bz2", "corpus"), root)
    server.body = make_zip("../../../out")
    fetch(Archive(f"{server.url}/a.zip", "corpus"), root)
    assert list(tmp_path.rglob("out")) == [root / "corpus/out"]


def test_archives_follow_the_selected_speakers(tmp_path):
    def list_directories(corpus, speakers):
        return [archive.folder for archive in CORPORA[corpus].archives(tmp_path, speakers)]

    assert list_directories("arctic", ["awb"]) == ["cmu_us_awb_arctic"]
    assert list_directories("vcc", ["SF1"]) == ["vcc2016_training", "evaluation_all"]
    assert list_directories("vcc", [])[0] == "vcc2018_training"
    assert list_directories("librispeech", []) == ["LibriSpeech"]
    assert CORPORA["timit"].archives is None
