"""Assignment of an output path to each input of `convert`."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from voxlens.core.errors import VoxlensError
from voxlens.core.result_files import OUT_REMEDY
from voxlens.datamodules.audio.files import find_audio
from voxlens.outputs import is_output


def plan_outputs(inputs: list[Path], out: Path, protected_files: Sequence[Path] = ()) -> dict[Path, Path]:
    """Return the input file of each output path. The tree of an input directory is mirrored in `out`.

    Args:
        inputs: Audio files and directories.
        out: The output directory.
        protected_files: Other files that the command reads.

    Raises:
        VoxlensError: If an output would replace an input or a protected file, or be beside its own input.
    """
    for path in inputs:
        if not path.exists():
            raise VoxlensError(f"The input {path} does not exist.")
        if out.exists() and out.samefile(path if path.is_dir() else path.parent):
            raise VoxlensError(f"{out} is the directory of the input {path}. {OUT_REMEDY}.")
    directories = [path for path in inputs if path.is_dir()]
    prefixes = _find_distinct_suffixes(directories)
    relative_paths: dict[Path, Path] = {}  # Keyed by absolute path, to remove duplicate inputs.
    for directory in directories:
        for file in _list_recordings(directory, out):
            relative_paths.setdefault(
                _resolve_parent(file), prefixes[directory] / file.relative_to(directory)
            )
    files_by_stem = defaultdict(list)
    for path in inputs:
        if not path.is_dir() and _resolve_parent(path) not in relative_paths:
            files_by_stem[path.stem.casefold()].append(path)
    for files in files_by_stem.values():
        prefixes = _find_distinct_suffixes([file.parent for file in files])
        relative_paths |= {_resolve_parent(file): prefixes[file.parent] / file.name for file in files}
    if not relative_paths:
        raise VoxlensError(f"Found no audio files in {', '.join(map(str, inputs))}.")

    jobs: dict[Path, Path] = {}
    # WAV inputs go first, so that a.wav maps to a.wav and a.flac to a.flac.wav.
    for file in sorted(relative_paths, key=lambda file: file.suffix != ".wav"):
        candidates = out / relative_paths[file].with_suffix(".wav"), out / f"{relative_paths[file]}.wav"
        unused = [path for path in candidates if path not in jobs]
        if not unused:
            raise VoxlensError(f"{file} and {jobs[candidates[0]]} would share an output file.")
        jobs[unused[0]] = file
    # Links and case-insensitive file systems give one file several paths, so inodes are compared.
    inputs_by_inode = {
        _get_inode(file): file for file in [*relative_paths, *protected_files] if file.exists()
    }
    for output, file in jobs.items():
        if output.exists() and (conflict := inputs_by_inode.get(_get_inode(output))):
            raise VoxlensError(f"An output would overwrite the input {conflict}. {OUT_REMEDY}.")
        if output.parent.exists() and output.parent.samefile(file.parent):
            raise VoxlensError(f"{output} would be in the directory of the input {file}. {OUT_REMEDY}.")
    return jobs


def _resolve_parent(path: Path) -> Path:
    """Return an absolute path in which a symlinked file keeps its name."""
    return path.parent.resolve() / path.name


def _get_inode(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _find_distinct_suffixes(directories: Sequence[Path]) -> dict[Path, Path]:
    """Return the shortest path suffixes that distinguish `directories`: empty if there is only one."""
    parts_by_directory = {directory: directory.resolve().parts[1:] for directory in directories}
    depth, distinct = 0, set(parts_by_directory.values())
    while len({parts[::-1][:depth] for parts in distinct}) < len(distinct):
        depth += 1
    return {
        directory: Path(*parts[-depth:]) if depth else Path()
        for directory, parts in parts_by_directory.items()
    }


def _list_recordings(directory: Path, out: Path) -> list[Path]:
    """Return the audio files in `directory`, without previous outputs if `out` is inside it."""
    files = find_audio(directory)
    if not out.resolve().is_relative_to(directory.resolve()):
        return files
    previous_outputs = {file for file in files if file.resolve().is_relative_to(out.resolve())}
    if not all(is_output(file, "convert") for file in previous_outputs):
        raise VoxlensError(f"{out} is inside {directory} and already holds recordings. {OUT_REMEDY}.")
    return [file for file in files if file not in previous_outputs]
