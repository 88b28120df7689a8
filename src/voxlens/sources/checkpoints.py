"""The training steps of a series of checkpoints, read without building their models."""

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from voxlens.core.errors import VoxlensError
from voxlens.core.run_directory import RunDirectory
from voxlens.sources.model import Model
from voxlens.sources.weights import WEIGHTS_SUFFIXES, is_foreign_file, read_weights_file

log = logging.getLogger("voxlens")

STEP_PATTERNS = (r"step[-_=]?(\d+)", r"(?:checkpoint|ckpt|iter|epoch)[-_=]?(\d+)", r"(?:^|[-_=])(\d+)$")
"""Where a name states its step, in order of precedence."""


def _read_step(source: Any) -> int | None:
    """Return the step that a checkpoint stores, or else the one in its name."""
    if not isinstance(source, str | os.PathLike):
        return source.step if isinstance(source, Model) else None
    path = Path(source).expanduser()
    contents = read_weights_file(path) if path.is_file() and path.suffix != ".safetensors" else {}
    if isinstance(contents.get("global_step"), int):
        return contents["global_step"]
    name = path.stem if path.is_file() else path.name
    return next((int(match[1]) for pattern in STEP_PATTERNS if (match := re.search(pattern, name))), None)


def _list_directory(directory: Path) -> list[Path]:
    run = RunDirectory(directory)
    if periodic := list(run.list_periodic_checkpoints().values()):
        return [*periodic, *filter(Path.exists, [run.last_checkpoint])]
    entries = sorted((run.checkpoints if run.checkpoints.is_dir() else directory).glob("[!.]*"))
    models = [path for path in entries if any(path.glob("*config.json"))]
    return models or [path for path in entries if path.suffix in WEIGHTS_SUFFIXES]


def holds_checkpoints(source: Any) -> bool:
    """Return whether `source` is a list of sources, or a directory of checkpoints other than a run."""
    if not isinstance(source, str | os.PathLike):
        return isinstance(source, list | tuple)
    directory = Path(source).expanduser()
    run = RunDirectory(directory)
    if (directory / "config.json").exists() or run.config.exists() or not directory.is_dir():
        return False
    if run.last_checkpoint.exists() and not is_foreign_file(run.last_checkpoint):
        return False
    return any(_read_step(path) is not None for path in _list_directory(directory))


def index_by_step(source: Any) -> dict[int, Any]:
    """Return the checkpoints in a directory or a sequence, by step in ascending order.

    A sequence in which a step is unknown is numbered from 0 in its given order.

    Raises:
        VoxlensError: If there is no checkpoint with a step, or two have the same step.
    """
    if isinstance(source, Sequence) and not isinstance(source, str) and len(source) != 1:
        steps = [(_read_step(checkpoint), checkpoint) for checkpoint in source]
        if any(step is None for step, _ in steps):
            log.warning("Not every checkpoint states its step, so they are numbered from 0 in their order.")
            return dict(enumerate(source))
    else:
        source = source[0] if isinstance(source, list | tuple) else source
        directory = source.folder if isinstance(source, Model) else source
        paths = (
            _list_directory(Path(directory).expanduser()) if isinstance(directory, str | os.PathLike) else []
        )
        steps = [(_read_step(path), path) for path in paths]
        numbered = {step for step, path in steps if path.stem not in ("last", "best")}
        copies = {step: path for step, path in steps if path.stem in ("last", "best") and step is not None}
        steps = [entry for entry in steps if entry[0] is None or entry[1].stem not in ("last", "best")]
        steps += [entry for entry in copies.items() if entry[0] not in numbered]
    checkpoints: dict[int, Any] = {}
    for step, checkpoint in steps:
        if step is None:
            log.warning(f"{checkpoint} is omitted, since neither its contents nor its name state a step.")
        elif checkpoints.setdefault(step, checkpoint) is not checkpoint:
            raise VoxlensError(
                f"{checkpoints[step]} and {checkpoint} are both of step {step}. List only one."
            )
    if not checkpoints:
        raise VoxlensError(
            f"{source} holds no checkpoints with steps. Give a run directory, a directory of checkpoint-N "
            "directories or of weights files such as step-500.pt, or a list of checkpoints."
        )
    return dict(sorted(checkpoints.items()))
