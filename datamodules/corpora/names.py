"""Resolution of the recording names in spreadsheets, CTM files and label file paths."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

from voxlens.datamodules.audio.files import SUFFIXES
from voxlens.datamodules.utterance import Utterance

# Directories named after their file type: wav/anna/1.wav belongs with lab/anna/1.lab.
_FILE_TYPE_DIRECTORY = re.compile(
    r"wavs?|wav48\w*|flac|audio|labs?|labels?|phn|wrd|phones|words|ctm|textgrids?|aligned|alignments?"
    r"|txt|transcripts?"
)

PathKey = tuple[str, ...]


def strip_audio_suffixes(name: str) -> str:
    """Strip all audio suffixes: SA1.WAV and its converted copy SA1.WAV.wav both give SA1."""
    while name.lower().endswith(SUFFIXES):
        name = name.rpartition(".")[0]
    return unicodedata.normalize("NFC", name)  # macOS stores file names in NFD form.


def make_path_key(parts: Sequence[str]) -> PathKey:
    """Return the key that a recording shares with its label files. The last of `parts` has no suffix."""
    *directories, name = (unicodedata.normalize("NFC", part).casefold() for part in parts)
    return (
        *(part for part in directories if not _FILE_TYPE_DIRECTORY.fullmatch(part)),
        re.sub(r"_mic\d$|\.normalized$", "", name),
    )


def normalize_name(name: str) -> str:
    """Normalize a name as a spreadsheet may alter it: 007, 7 and 7.0 are equal, as are Anna and anna."""
    number = re.fullmatch(r"(\d+)(\.0)?", name)
    return (number[1].lstrip("0") or "0") if number else name.casefold()


def get_relative_parts(root: Path, path: Path) -> tuple[str, ...]:
    """Return the parts of `path` relative to `root`, or all its parts if it is outside `root`."""
    depth = len(root.parts)
    return path.parts[depth:] if path.parts[:depth] == root.parts else path.parts


class RecordingIndex:
    """An index of utterances by path, trailing path components or bare name, with or without the suffix."""

    def __init__(self, utterances: Sequence[Utterance], root: Path) -> None:
        self._utterances, self._root = utterances, root

    def find(self, name: str) -> list[Utterance]:
        """Return all utterances that `name` may denote. A longer path must end in a full path or id."""
        parts = [part.strip() for part in re.split(r"[/\\]", name) if part.strip(". ")]
        if not parts:
            return []
        key = _make_lookup_key(parts)
        by_full_name, by_path_suffix = self._index
        trailing_matches = (
            by_full_name[key[start:]] for start in range(len(key)) if key[start:] in by_full_name
        )
        matches = list(
            (by_full_name.get(key) or by_path_suffix.get(key) or next(trailing_matches, {})).values()
        )
        # Among several, such as 01.wav and 1.wav or two microphones, the exact name decides.
        for start in range(len(parts) if len(matches) > 1 else 0):
            path_suffix = "/" + strip_audio_suffixes("/".join(parts[start:]))
            if exact := [
                u for u in matches if strip_audio_suffixes(u.audio.as_posix()).endswith(path_suffix)
            ]:
                return exact
        return matches

    @cached_property
    def _index(self) -> tuple[dict[PathKey, dict[str, Utterance]], dict[PathKey, dict[str, Utterance]]]:
        """The utterances by their full paths and ids, and by their trailing path components."""
        by_full_name: dict[PathKey, dict[str, Utterance]] = defaultdict(dict)
        by_path_suffix: dict[PathKey, dict[str, Utterance]] = defaultdict(dict)
        for u in self._utterances:
            path = _make_lookup_key(get_relative_parts(self._root, u.audio))
            for key in (path, _make_lookup_key(u.id.split("/"))):
                by_full_name[key][u.id] = u
            stem = strip_audio_suffixes(u.audio.name)
            # Kaldi's ids start with the speaker.
            kaldi_keys = [_make_lookup_key([f"{u.speaker}{separator}{stem}"]) for separator in "-_"]
            for key in (*(path[start:] for start in range(1, len(path))), *kaldi_keys):
                by_path_suffix[key][u.id] = u
        return by_full_name, by_path_suffix


def list_audio_paths(utterances: Iterable[Utterance]) -> list[Path]:
    """Return the sorted, distinct audio paths of `utterances`."""
    return sorted({utterance.audio for utterance in utterances})


def _make_lookup_key(parts: Sequence[str]) -> PathKey:
    return tuple(map(normalize_name, make_path_key([*parts[:-1], strip_audio_suffixes(parts[-1])])))
