"""The `Corpus` definition, and validation of the corpora that plug-ins register."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from voxlens.core.errors import VoxlensError
from voxlens.datamodules.annotations.spreadsheet import BUILT_IN_TARGET, to_target_name
from voxlens.datamodules.corpora.download import Archive
from voxlens.datamodules.splits.assignment import Speakers, complete_splits
from voxlens.datamodules.utterance import SPLITS, Utterance


@dataclass(frozen=True)
class Corpus:
    """How to read, download and split one corpus."""

    description: str
    layout: str
    """An example audio path, for the error message when no recording is found."""
    read: Callable[[Path], Iterable[Utterance]]
    """Yields the utterances under a root. Of those that share an id, one is kept."""
    archives: Callable[[Path, Speakers], list[Archive]] | None = None
    """Returns the archives to download into a root."""
    phones: tuple[str, ...] | None = None
    """A fixed inventory. None takes it from the training labels."""
    root: Path | None = None
    """The default root directory."""
    split: Callable[[list[Utterance], Speakers], list[Utterance]] = complete_splits
    """Returns the selected speakers' utterances, with their splits assigned."""
    may_be_long: bool = True
    """Whether to look for long recordings, and cut them into segments."""
    curated: bool = False
    """Whether it is known to have no duplicates, so that its audio needn't be compared before splitting."""
    unanalysed: tuple[str, ...] = ()
    """Sentences to exclude when the entire corpus is held out."""


def to_corpus(name: str, definition: Any) -> Corpus:
    """Convert a registered `Corpus`, or a function from a root to its utterances, to a `Corpus`."""
    if isinstance(definition, Corpus):
        return definition
    if not callable(definition):
        raise VoxlensError(
            f"The corpus {name!r} must be a Corpus, or a function from a directory to Utterances."
        )
    return Corpus((inspect.getdoc(definition) or "").partition("\n")[0], f"the {name} corpus", definition)


def read_corpus(name: str, corpus: Corpus, root: Path) -> list[Utterance]:
    """Read and validate the corpus's utterances, with absolute paths and string identifiers."""
    utterances = []
    speakers: dict[str, str] = {}
    for u in corpus.read(root) if root.is_dir() else ():
        if not isinstance(u, Utterance) or u.split not in SPLITS:
            raise VoxlensError(
                f"The corpus {name!r} must give Utterances whose split is train, val or test, but gave {u!r}."
            )
        if speakers.setdefault(u.id, u.speaker) != u.speaker:
            raise VoxlensError(
                f"The corpus {name!r} gives the id {u.id!r} to both {speakers[u.id]} and {u.speaker}. "
                "Make the ids unique, as in <speaker>/<name>."
            )
        invalid_names = [
            key for key in u.attributes if BUILT_IN_TARGET.fullmatch(key) or key != to_target_name(key)
        ]
        if invalid_names:
            raise VoxlensError(
                f"The corpus {name!r} gives the attribute {invalid_names[0]!r}. Name it in lower case, "
                "with no spaces or punctuation, and unlike any built-in probe target."
            )
        paths = {key: getattr(u, key) for key in ("audio", "labels", "words")}
        changes: dict[str, Any] = {
            key: root / path
            for key, path in paths.items()
            if path and not (isinstance(path, Path) and path.is_absolute())
        }
        changes |= {
            key: str(value)
            for key in ("id", "speaker", "sentence")
            if not isinstance(value := getattr(u, key), str)
        }
        utterances.append(replace(u, **changes) if changes else u)
    return utterances
