"""The record that a corpus yields for each recording or segment."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)


@dataclass(frozen=True)
class Utterance:
    """A recording, or a segment of a long one."""

    id: str
    """Unique in its corpus, and the same wherever the corpus is stored."""
    audio: Path
    speaker: str
    sentence: str = ""
    """Shared by all readings of one text. Left empty, it is taken from `text`, or else from the id."""
    split: Split = "train"
    labels: Path | None = None
    """The file of time-aligned phones."""
    start: float = 0.0
    """The offset into the audio file, in seconds."""
    stop: float | None = None
    """The end offset in seconds, or None for the end of the file."""
    text: str = ""
    """The transcript, or empty if there is none."""
    words: Path | None = None
    """The file of time-aligned words."""
    attributes: Mapping[str, str | float] = field(default_factory=dict, hash=False)
    """Probe targets by name, such as the columns of `--data.labels`. Text is a class, a float a quantity."""
    ctm_ids: Mapping[str, str] = field(default_factory=dict, hash=False)
    """By tier: the recording's name in a CTM file, optionally followed by a space and its channel."""
    speaker_known: bool = True
    """False if `speaker` is a placeholder that may cover several people, as in a flat directory."""
    channel: int | None = None
    """The index of the audio channel to read. None averages all channels."""
