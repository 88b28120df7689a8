"""The rule by which every command writes a result.

A file at a destination is replaced only if voxlens wrote it for the same result. The files of a different
result are archived in `earlier-N/` first, and any other file raises an error before anything is written.

A hidden manifest beside each result records its identity and the digests of its files. The manifest lists
new content before that content is moved into place, so a write can be repeated after any interruption.
"""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path

from voxlens.core.errors import VoxlensError
from voxlens.core.files import find_unused_archive, write_atomically
from voxlens.core.migrations import find_legacy_files

log = logging.getLogger("voxlens")
OUT_REMEDY = "Choose another --out"


class ResultFiles:
    """The files of one result, such as a page with its figures.

    Args:
        primary: The file whose presence marks the result as complete. The result's other files are in the
            same directory or below it.
    """

    def __init__(self, primary: Path) -> None:
        self.primary, self.directory = primary, primary.parent
        self.manifest = primary.with_name(f".{primary.name}.voxlens")

    def check(self, paths: Iterable[Path] = ()) -> None:
        """Check that `primary` and `paths` can be written. Call it before a long computation.

        Raises:
            VoxlensError: If a destination holds something that voxlens did not write.
        """
        recorded, legacy = self._find_existing_files()
        for path in (self.primary, *paths):
            check_parents(path)
            is_empty = path.is_file() and path.stat().st_size == 0
            if os.path.lexists(path) and not (is_empty or path in recorded or path in legacy):
                raise VoxlensError(
                    f"{path} would be replaced, but voxlens did not write it, or it has been edited. "
                    f"{OUT_REMEDY}, or move it."
                )

    def has_identity(self, identity: str) -> bool:
        """Return whether the last write was of the result `identity`."""
        return self._read_manifest()[0] == _compute_digest(identity)

    def write(self, contents: Mapping[Path, bytes], identity: str) -> None:
        """Write the result.

        Args:
            contents: The bytes of each file, including `primary`.
            identity: Text that is equal only for results that may replace each other, such as their values.
                Only its digest is stored.

        Raises:
            VoxlensError: If a destination holds something that voxlens did not write.
        """
        self.check(contents)
        recorded, legacy = self._find_existing_files()
        existing = recorded | legacy
        superseded = existing if legacy or not self.has_identity(identity) else {}
        digests = {path: _compute_digest(content) for path, content in contents.items()}
        primary_first = sorted({*superseded, *contents}, key=lambda path: path != self.primary)
        with ExitStack() as stack:  # On exit it renames the temporary files, `primary` last.
            for path in filter(contents.__contains__, primary_first):
                stack.enter_context(write_atomically(path)).write_bytes(contents[path])
            if superseded:
                self._archive(superseded)
            self._write_manifest(identity, [*existing.items(), *digests.items()])
            for path in filter(superseded.__contains__, primary_first):
                path.unlink()
        self._write_manifest(identity, (digests if superseded else existing | digests).items())

    def _find_existing_files(self) -> tuple[dict[Path, str], dict[Path, str]]:
        """Return the digests of the files that match the manifest, and of those recognized by content."""
        recorded = {
            path: digest
            for path, digest in self._read_manifest()[1]
            if path.is_file() and _compute_digest(path.read_bytes()) == digest
        }
        candidates = [] if self.primary in recorded else find_legacy_files(self.primary)
        legacy = {path: _compute_digest(path.read_bytes()) for path in candidates if path not in recorded}
        return recorded, legacy

    def _archive(self, paths: Iterable[Path]) -> None:
        """Copy `paths` into a new `earlier-N` directory, which appears complete or not at all."""
        archive = find_unused_archive(self.directory)
        with write_atomically(archive) as temporary_directory:
            for path in paths:
                destination = temporary_directory / path.relative_to(self.directory)
                destination.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(path, destination)
        log.warning(f"{self.primary} held a different result, which is now in {archive}.")

    def _read_manifest(self) -> tuple[str, list[tuple[Path, str]]]:
        """Return the identity's digest and each file's. A missing or corrupt manifest lists no files."""
        try:
            manifest = json.loads(self.manifest.read_bytes())
            files = [(self.directory / name, digest) for name, digest in manifest["files"]]
            return manifest["identity"], [entry for entry in files if self._contains(entry[0])]
        except (OSError, ValueError, KeyError, TypeError):
            return "", []

    def _contains(self, path: Path) -> bool:
        return path.is_relative_to(self.directory) and ".." not in path.relative_to(self.directory).parts

    def _write_manifest(self, identity: str, digests: Iterable[tuple[Path, str]]) -> None:
        files = [(path.relative_to(self.directory).as_posix(), digest) for path, digest in digests]
        with write_atomically(self.manifest) as temporary_path:
            temporary_path.write_text(json.dumps({"identity": _compute_digest(identity), "files": files}))


def check_parents(path: Path) -> None:
    """Raise VoxlensError if an ancestor of `path` is a file."""
    for parent in filter(Path.is_file, path.parents):
        raise VoxlensError(f"{parent} is a file, so {path} cannot be written. {OUT_REMEDY}.")


def _compute_digest(content: bytes | str) -> str:
    data = content.encode(errors="surrogatepass") if isinstance(content, str) else content
    return hashlib.sha256(data).hexdigest()
