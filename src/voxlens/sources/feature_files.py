"""The files of a feature directory: DIR/<layer>/<utterance id>.npy, with their timing and labels."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from voxlens.core.errors import VoxlensError
from voxlens.core.result_files import ResultFiles

INDEX_FILE, LABELS_FILE = "features.json", "labels.jsonl"
FORMAT = 1


@dataclass(frozen=True)
class StoredLayer:
    """A layer's timing and shape. `hop`, `offset`, `group` and `about` are as in `Tap`.

    Attributes:
        bands: A frame holds all units of one frequency band after another.
        is_pooled: Whether the layer has no time axis, so that a file has one row.
        is_complete: False while `extract` has files left to write.
    """

    hop: float | None
    offset: float
    bands: int = 1
    group: str | None = None
    about: str = ""
    is_pooled: bool = False
    is_complete: bool = True


@dataclass
class FeatureIndex:
    """The contents of features.json and labels.jsonl.

    Attributes:
        source: The name of the model.
        step: Its training step, if it has one.
        identity: The digest of its weights.
        sample_rate: The rate at which it read the audio.
        data: The arguments of `SpeechData`.
        layers: By name, in execution order.
        utterances: The lines of labels.jsonl, by utterance id.
        text_overlap_unknown: As in the `Summary` of the model's run.
    """

    source: str
    step: int | None
    identity: str
    sample_rate: int
    data: dict[str, Any]
    layers: dict[str, StoredLayer]
    utterances: dict[str, dict[str, Any]]
    text_overlap_unknown: bool

    @classmethod
    def read(cls, directory: Path) -> Self | None:
        """Return the index in `directory`, or None if `extract` has written none there."""
        try:
            fields = json.loads((directory / INDEX_FILE).read_bytes())
            version = fields.pop("voxlens_format")
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return None
        if version != FORMAT:
            raise VoxlensError(f"{directory} has format {version}, and not {FORMAT}. Upgrade voxlens.")
        try:
            lines = map(json.loads, (directory / LABELS_FILE).read_bytes().splitlines())
            fields["layers"] = {name: StoredLayer(**layer) for name, layer in fields["layers"].items()}
            return cls(**fields, utterances={line["utterance"]: line for line in lines})
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise VoxlensError(f"{directory} has a damaged {INDEX_FILE} or {LABELS_FILE}: {error}") from error

    def write(self, directory: Path) -> None:
        """Write both files."""
        fields: dict[str, Any] = {"voxlens_format": FORMAT} | vars(self)
        fields["layers"] = {name: asdict(layer) for name, layer in self.layers.items()}
        lines = "".join(f"{json.dumps(line)}\n" for line in fields.pop("utterances").values())
        contents = {INDEX_FILE: json.dumps(fields, indent=1), LABELS_FILE: lines}
        ResultFiles(directory / INDEX_FILE).write(
            {directory / name: text.encode() for name, text in contents.items()}, self.identity
        )


def get_feature_path(directory: Path, layer: str, utterance_id: str) -> Path:
    """Return the path of one utterance's features. An id with a slash gives a subdirectory."""
    return directory / layer / f"{utterance_id}.npy"


def check_file_names(layers: Iterable[str], utterance_ids: Iterable[str]) -> None:
    """Raise VoxlensError unless each layer is one directory, and each id a path inside it."""
    for name in layers:
        if Path(name).name != name or name in ("", ".."):
            raise VoxlensError(f"The layer name {name!r} can't name a directory. Rename it with a Tap.")
    for name in utterance_ids:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise VoxlensError(f"The utterance id {name!r} can't name a file. Rename it in the corpus.")


def map_features(path: Path) -> np.ndarray:
    """Return the (time, units) array in `path`, memory-mapped."""
    try:
        values = np.load(path, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise VoxlensError(f"{path} is damaged, or isn't an array of numbers: {error}") from error
    if values.ndim != 2 or values.dtype.kind not in "fiub":
        raise VoxlensError(f"{path} holds {values.dtype} of shape {values.shape}. Save it as (time, units).")
    return values
