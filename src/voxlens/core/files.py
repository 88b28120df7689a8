"""Atomic writes, archive directories and the cache location."""

import itertools
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from voxlens.core.run_directory import ARCHIVE_PREFIX

TEMPORARY_PREFIX = ".draft-"


def get_cache_directory() -> Path:
    """Return `VOXLENS_CACHE`, or else `voxlens` in the user's cache directory."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "voxlens"
    return Path(os.environ.get("VOXLENS_CACHE") or default).expanduser()


def find_unused_archive(directory: Path) -> Path:
    """Return the first `earlier-N` path in `directory` that does not exist."""
    candidates = (directory / f"{ARCHIVE_PREFIX}{number}" for number in itertools.count(1))
    return next(path for path in candidates if not os.path.lexists(path))


def move_to_archive(directory: Path, names: Iterable[str]) -> Path:
    """Move the existing entries `names` into a new `earlier-N` subdirectory, and return its path."""
    archive = find_unused_archive(directory)
    archive.mkdir()
    for name in names:
        if (directory / name).exists():
            (directory / name).rename(archive / name)
    return archive


@contextmanager
def write_atomically(path: Path, sync: bool = False) -> Iterator[Path]:
    """Yield a temporary path with the suffix of `path`, and rename it to `path` if the block succeeds.

    Args:
        path: The destination: a file, or a directory that does not exist yet. Its parents are created.
        sync: Flush the file to disk before the rename, so that a power failure leaves a complete file.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{TEMPORARY_PREFIX}{uuid.uuid4().hex}{path.suffix}")
    try:
        yield temporary_path
        if sync:
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        remove_path(temporary_path)


def remove_path(path: Path) -> None:
    """Delete a file or a directory tree, if it exists."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
