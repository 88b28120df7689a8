"""The user's recordings: a subdirectory for each speaker, or any layout with a spreadsheet of speakers."""

import logging
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from voxlens.core.errors import VoxlensError
from voxlens.datamodules.audio.files import SUFFIXES, find_audio, find_files
from voxlens.datamodules.corpora import librispeech, timit
from voxlens.datamodules.corpora.corpus import Corpus
from voxlens.datamodules.corpora.names import get_relative_parts, normalize_name, strip_audio_suffixes
from voxlens.datamodules.corpora.sidecar_files import SIDECAR_SUFFIXES
from voxlens.datamodules.formatting import format_truncated_list
from voxlens.datamodules.splits.assignment import Speakers
from voxlens.datamodules.utterance import Utterance

log = logging.getLogger("voxlens")

LAYOUT = "<speaker>/<recording>.wav"
_GENERIC_DIRECTORY = re.compile(
    r"(audio|wave?|flac|mp3|clip|recording|file|sound|sample|speech|data)s?([-_ ]?(files|data|\d+k(hz)?))?",
    re.IGNORECASE,
)
_SPLIT_DIRECTORY = re.compile(
    r"(train(ing)?|test(ing)?|val(id(ation)?)?|dev|eval(uation)?)([-_ ]?(all|set|data|clean|other)(-\d+)?)?"
    r"|vcc201[68]_\w+",
    re.IGNORECASE,
)


def detect_corpus(root: Path, speakers: Speakers, has_speaker_labels: bool, stored_ids: set[str]) -> Corpus:
    """Return the corpus definition for a root directory that was given with no corpus name.

    LibriSpeech and TIMIT are detected, since their top-level directories aren't speakers.

    Args:
        root: The root directory.
        speakers: The selected speakers, which may show which directories are speakers.
        has_speaker_labels: Whether a spreadsheet or an earlier run gives each file's speaker.
        stored_ids: An earlier run's recording ids. Format 1 treated those top-level directories as
            speakers, so the definition that reproduces more of the ids is used.
    """
    generic = replace(
        CORPUS, read=partial(read_utterances, speakers=speakers, has_speaker_labels=has_speaker_labels)
    )

    def count_stored_ids(corpus: Corpus) -> int:
        return len(stored_ids & {u.id for u in corpus.read(root)}) if stored_ids else 0

    files = find_files(root, SUFFIXES)
    layout_matches = {
        "librispeech": {path for path in files if librispeech.matches_layout(path.parts)},
        "timit": {path for path in files if timit.matches_layout(get_relative_parts(root, path))},
    }
    for name, corpus in (("librispeech", librispeech.CORPUS), ("timit", timit.CORPUS)):
        matching_files = layout_matches[name]
        if 2 * len(matching_files) > len(files) and count_stored_ids(corpus) >= count_stored_ids(generic):
            # Beside LibriSpeech's readers, any other directory is one more speaker.
            readers = {
                parts[0] for path in matching_files if len(parts := get_relative_parts(root, path)) == 3
            }
            if corpus is librispeech.CORPUS and readers and readers < _list_top_directories(root, files):
                break
            log.info("Reading %s as --data %s, whose layout it has.", root, name)
            return corpus
    return generic


def read_utterances(
    root: Path, speakers: Speakers = None, has_speaker_labels: bool = False
) -> Iterator[Utterance]:
    """Yield the recordings under `root`. A file beside the speakers' directories has an empty speaker."""
    files = find_audio(root)
    speakers_root = _find_speakers_root(root, files, speakers, has_speaker_labels)
    is_flat = all(len(get_relative_parts(speakers_root, path)) == 1 for path in files)
    selected_names = set(map(normalize_name, speakers or ()))
    if files and not is_flat:
        _report_empty_directories(speakers_root, files)
    for path in files:
        directories = [
            unicodedata.normalize("NFC", part) for part in get_relative_parts(speakers_root, path)[:-1]
        ]
        speaker = directories[0] if directories else speakers_root.name if is_flat else ""
        # A flat directory, or one such as clips/, may hold several speakers unless it is selected as one.
        is_placeholder = is_flat or _GENERIC_DIRECTORY.fullmatch(speaker) is not None
        speaker_known = not is_placeholder or normalize_name(speaker) in selected_names
        utterance_id = "/".join([*directories, strip_audio_suffixes(path.name)])
        yield Utterance(utterance_id, path, speaker, speaker_known=speaker_known)


def _list_top_directories(root: Path, files: list[Path]) -> set[str]:
    return {parts[0] for path in files if len(parts := get_relative_parts(root, path)) > 1}


def _report_empty_directories(speakers_root: Path, files: list[Path]) -> None:
    """Warn about speaker directories that hold neither audio nor labels."""
    ignored_names = {"__MACOSX", *(get_relative_parts(speakers_root, path)[0] for path in files)}
    candidates = (
        path for path in speakers_root.glob("[!.]*") if path.is_dir() and path.name not in ignored_names
    )
    empty_names = sorted(path.name for path in candidates if not find_files(path, SIDECAR_SUFFIXES))
    if empty_names:
        log.warning(
            f"These directories in {speakers_root} hold no audio that can be "
            f"read:{format_truncated_list(empty_names)}"
        )


def _find_speakers_root(root: Path, files: list[Path], speakers: Speakers, has_speaker_labels: bool) -> Path:
    """Return `root`, or the directory below it whose subdirectories are the speakers."""
    speakers_root = root
    while True:
        paths = [get_relative_parts(speakers_root, path) for path in files]
        names = sorted(_list_top_directories(speakers_root, files))
        if speakers and set(speakers) & set(names):
            return speakers_root
        if len(names) > 1 and all(map(_SPLIT_DIRECTORY.fullmatch, names)) and not has_speaker_labels:
            raise VoxlensError(
                f"{speakers_root} holds {' and '.join(names)}, which look like parts of a corpus, "
                f"not speakers. Name the corpus with --data, give a --data.root that holds {LAYOUT}, "
                "or list each file's speaker with --data.labels."
            )
        # One directory that holds only several more directories is a corpus, not a speaker.
        if len(names) != 1 or any(len(parts) < 3 for parts in paths) or len({p[1:-1] for p in paths}) < 2:
            break
        speakers_root /= names[0]
    if speakers_root != root and not has_speaker_labels:
        log.warning(
            "Taking the directories in %s as the speakers. If it is one speaker, add --data.speakers '[%s]'.",
            speakers_root,
            speakers_root.name,
        )
    return speakers_root


CORPUS = Corpus("Your own recordings, in a subdirectory for each speaker", LAYOUT, read_utterances)
