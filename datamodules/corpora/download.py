"""Resumable, verified downloads with atomic unpacking."""

import hashlib
import logging
import re
import shutil
import tarfile
import zipfile
import zlib
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from filelock import FileLock
from rich.console import Console
from rich.progress import Progress

from voxlens.core.errors import VoxlensError

log = logging.getLogger("voxlens")


@dataclass(frozen=True)
class Archive:
    """A downloadable ZIP or tar file."""

    url: str
    folder: str
    """The directory under the corpus's root to unpack it as."""
    sha256: str | None = None
    """If None, only the archive's own CRCs are checked."""
    home: str | None = None
    """The URL of the page for a manual download."""


class _MovedError(Exception):
    """The archive's URL returns an error or other content."""


def fetch(archive: Archive, root: Path) -> None:
    """Download and unpack `archive` into `root`, unless its directory exists."""
    target = root / archive.folder
    if target.exists() or (root.name == archive.folder and any(root.glob("[!.]*"))):
        return
    work_directory, name = root / ".downloads", archive.folder
    manual_instructions = (
        f"download it from {archive.home or archive.url} yourself, and unpack it as {target}."
    )

    try:
        work_directory.mkdir(parents=True, exist_ok=True)
        with FileLock(work_directory / f"{name}.lock"):
            if target.exists():
                return
            file = _resume_download(archive.url, work_directory / f"{name}.part")
            try:
                _verify_checksum(file, archive)
                _unpack(file, work_directory / f"{name}.unpacking", target)
            except (ValueError, tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError) as error:
                file.unlink()
                raise VoxlensError(
                    f"{archive.url} is damaged or unsafe, and was discarded: {error} "
                    f"Try again, or {manual_instructions}"
                ) from error
            file.unlink()
    except _MovedError as error:
        raise VoxlensError(
            f"{archive.url} gives {error}, so it may have moved. Please {manual_instructions}"
        ) from error
    except OSError as error:
        raise VoxlensError(
            f"Can't download {archive.url}: {error}. Run the same command again to resume from where it "
            f"stopped, or {manual_instructions}"
        ) from error


def _verify_checksum(path: Path, archive: Archive) -> None:
    if archive.sha256 is None:
        log.info("No checksum is known for %s, so only its own CRCs are checked.", archive.folder)
        return
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if digest != archive.sha256.lower().removeprefix("sha256:"):
        raise ValueError(f"its SHA256 is {digest}, not {archive.sha256}.")


def _resume_download(url: str, partial_path: Path) -> Path:
    """Append the missing bytes to `partial_path`."""
    import requests

    downloaded_bytes = partial_path.stat().st_size if partial_path.exists() else 0
    headers = {"Range": f"bytes={downloaded_bytes}-", "Accept-Encoding": "identity"}
    with requests.get(url, headers=headers, stream=True, timeout=60) as response:
        if response.status_code == requests.codes.range_not_satisfiable:  # The file is already complete.
            return partial_path
        if response.status_code in (requests.codes.not_found, requests.codes.gone):
            raise _MovedError(f"the error {response.status_code}")
        response.raise_for_status()
        chunks = response.iter_content(1 << 16)
        first_chunk = next(chunks, b"")
        # Check before writing, so that a maintenance page can't corrupt the partial download.
        if re.match(
            rb"(\xef\xbb\xbf)?\s*<(!doctype|!--|html|head|body|\?xml)", first_chunk, re.IGNORECASE
        ) or ("html" in response.headers.get("Content-Type", "") and b"\0" not in first_chunk):
            raise _MovedError("a web page instead of the archive")
        if response.status_code != requests.codes.partial_content:
            downloaded_bytes = 0
        length = response.headers.get("Content-Length")
        total_bytes = downloaded_bytes + int(length) if length else None
        with (
            partial_path.open("ab" if downloaded_bytes else "wb") as file,
            Progress(console=Console(stderr=True)) as progress,
        ):
            task = progress.add_task(partial_path.stem, total=total_bytes, completed=downloaded_bytes)
            for chunk in chain([first_chunk], chunks):
                progress.advance(task, file.write(chunk))
    return partial_path


def _unpack(file: Path, temporary_directory: Path, target: Path) -> None:
    shutil.rmtree(temporary_directory, ignore_errors=True)
    try:
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as zip_file:
                zip_file.extractall(temporary_directory)  # drops ".." and leading slashes, and makes no links
        else:
            with tarfile.open(file) as tar:
                tar.extractall(temporary_directory, filter="data")
        nested_directory = temporary_directory / target.name
        (nested_directory if nested_directory.is_dir() else temporary_directory).rename(target)
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)
