"""The on-disk cache: arrays cached by a key, and packs of many utterances that are memory-mapped.

A corrupt entry is rebuilt.
"""

import hashlib
import io
import json
import logging
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from voxlens.core.errors import VoxlensError
from voxlens.core.files import get_cache_directory, write_atomically
from voxlens.core.threads import map_in_threads
from voxlens.datamodules.utterance import Utterance

log = logging.getLogger("voxlens")

VERSION = 3  # Raise it when the same audio and settings start to give other features.
MAX_CHECKSUM_BYTES = 1 << 30
"""A larger pack is checked in evenly spaced blocks that add up to this size."""
_BLOCK_BYTES = 1 << 20


def compute_digest(*parts: object) -> str:
    """Return a cache key for `parts` and `VERSION`. Arrays are hashed by their bytes."""
    hasher = hashlib.sha256()
    for part in (VERSION, *parts):
        hasher.update(part.tobytes() if isinstance(part, np.ndarray) else ascii(part).encode())
    return hasher.hexdigest()[:32]


def get_file_stamp(path: Path | None) -> tuple[object, ...]:
    """Return a key that changes with any edit. `ctime` catches edits that keep the size and `mtime`."""
    if path is None or not path.exists():
        return (str(path),)
    status = path.stat()
    return str(path.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _write_checked(path: Path, content: bytes) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(hashlib.sha1(content, usedforsecurity=False).digest() + content)


def _read_checked(path: Path) -> bytes | None:
    """Return what `_write_checked` wrote, or None if it is missing or fails its checksum."""
    with suppress(FileNotFoundError):
        stored = path.read_bytes()
        if hashlib.sha1(content := stored[20:], usedforsecurity=False).digest() == stored[:20]:
            return content
    return None


def load_or_compute(key: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """Return the array stored under `key`, computing and storing it if it is missing or corrupt."""
    path = get_cache_directory() / "arrays" / key[:2] / key
    if (content := _read_checked(path)) is None:
        np.save(buffer := io.BytesIO(), compute())
        _write_checked(path, content := buffer.getvalue())
    return np.load(io.BytesIO(content))


@dataclass(frozen=True)
class Pack:
    """One stream of many utterances, end to end."""

    values: np.ndarray
    """(positions, ...), memory-mapped."""
    spans: dict[str, tuple[int, int]]
    """Start and length by utterance id."""
    statistics: dict[str, list[float]]
    """A few numbers about each utterance, such as the sums from which statistics come."""
    errors: list[str]
    """The error message of each utterance that could not be extracted."""


_checksums: dict[tuple[object, ...], int] = {}


def _compute_checksum(path: Path) -> int:
    """Return a CRC of the file's size and content, computed once per process for each file stamp."""
    if (stamp := get_file_stamp(path)) not in _checksums:
        checksum = size = path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, size, _BLOCK_BYTES * (1 + size // MAX_CHECKSUM_BYTES)):
                file.seek(start)
                checksum = zlib.crc32(file.read(_BLOCK_BYTES), checksum)
        _checksums[stamp] = checksum
    return _checksums[stamp]


def load_or_build_pack(
    name: str,
    utterances: Sequence[Utterance],
    settings: object,
    extract: Callable[[Utterance], tuple[np.ndarray, Sequence[float] | np.ndarray]],
) -> Pack:
    """Return the values and statistics that `extract` gives, cached by the files and `settings`.

    An utterance for which it raises `VoxlensError` is left out.
    """
    sources = [(u.id, u.start, u.stop, u.channel, get_file_stamp(u.audio)) for u in utterances]
    index_file = get_cache_directory() / "packs" / f"{compute_digest(name, settings, sources)}.index"
    values_file = index_file.with_suffix(".bin")

    def try_extract(utterance: Utterance) -> tuple[np.ndarray, Sequence[float] | np.ndarray] | str:
        try:
            return extract(utterance)
        except VoxlensError as error:
            return str(error)

    def read_index() -> dict[str, Any] | None:
        with suppress(FileNotFoundError):
            if content := _read_checked(index_file):
                index = json.loads(content)
                return index if index["checksum"] == _compute_checksum(values_file) else None
        return None

    def write() -> dict[str, Any]:
        spans, statistics, errors, end = {}, {}, [], 0
        values = np.zeros(0)
        index_file.unlink(missing_ok=True)  # The index is written last, and holds the checksum of the values.
        values_file.unlink(missing_ok=True)  # A running process that has the old file mapped keeps it.
        with values_file.open("wb") as file:
            results = map_in_threads(try_extract, utterances, name)
            for utterance, result in zip(utterances, results, strict=True):
                if isinstance(result, str):
                    errors.append(result)
                    continue
                values, statistics[utterance.id] = result[0], [float(figure) for figure in result[1]]
                file.write(values.tobytes())
                spans[utterance.id], end = (end, len(values)), end + len(values)
        index = {
            "spans": spans,
            "figures": statistics,
            "left_out": errors,
            "checksum": _compute_checksum(values_file),
            "dtype": values.dtype.str,
            "shape": [end, *values.shape[1:]],
        }
        _write_checked(index_file, json.dumps(index).encode())
        return index

    if (index := read_index()) is None:
        index_file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(index_file.with_suffix(".lock")):
            if (index := read_index()) is None:  # Another process may have written it meanwhile.
                if index_file.exists():
                    log.warning(f"The cache file {values_file} ({name}) is corrupt and will be rebuilt.")
                index = write()
    shape = tuple(index["shape"])
    values = np.asarray(np.memmap(values_file, index["dtype"], "r", shape=shape)) if shape[0] else np.zeros(0)
    spans = {name: (start, length) for name, (start, length) in index["spans"].items()}
    return Pack(values, spans, index["figures"], index["left_out"])
