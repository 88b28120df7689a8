"""LibriSpeech, and LibriTTS, which has its layout. A file's name starts with its speaker and chapter."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from voxlens.datamodules.annotations.text_files import read_text
from voxlens.datamodules.audio.files import find_audio
from voxlens.datamodules.corpora.corpus import Corpus
from voxlens.datamodules.corpora.download import Archive
from voxlens.datamodules.corpora.names import strip_audio_suffixes
from voxlens.datamodules.splits.assignment import Speakers, complete_splits, remove_sentence_overlap
from voxlens.datamodules.utterance import Split, Utterance

log = logging.getLogger("voxlens")

_AUDIO_PATH = re.compile(r"(\d+)/(\d+)/\1[-_]\2[-_][\d_]+")
_SPLITS_BY_PART: dict[str, Split] = {"dev": "val", "test": "test"}
_ARCHIVE = Archive(
    "https://www.openslr.org/resources/12/dev-clean.tar.gz",
    "LibriSpeech",
    "76f87d090650617fca0cac8f88b9416e0ebf80350acb97b343a85fa903728ab3",  # as torchaudio publishes it
    home="https://www.openslr.org/12",
)


def read_utterances(root: Path) -> Iterator[Utterance]:
    """Yield the recordings under `root`, with their transcripts and their parts' splits."""
    read_transcripts = cache(_read_transcripts)
    for path in find_audio(root):
        if matches_layout(path.parts):
            part, speaker, chapter, _ = path.parts[-4:]
            name = strip_audio_suffixes(path.name)
            split = _SPLITS_BY_PART.get(part.partition("-")[0].lower(), "train")
            text = read_transcripts(path.with_name(f"{speaker}-{chapter}.trans.txt")).get(name, "")
            yield Utterance(f"{speaker}/{chapter}/{name}", path, speaker, split=split, text=text)


def matches_layout(parts: Sequence[str]) -> bool:
    """Return whether the path's last three `parts` match LibriSpeech's layout."""
    return _AUDIO_PATH.fullmatch(strip_audio_suffixes("/".join(parts[-3:]))) is not None


def _read_transcripts(path: Path) -> dict[str, str]:
    """Parse a chapter's lines of `name TEXT` into texts by recording name."""
    lines = read_text(path).splitlines() if path.exists() else []
    return {name: " ".join(words) for name, *words in filter(None, map(str.split, lines))}


def _assign_splits(all_utterances: list[Utterance], speakers: Speakers) -> list[Utterance]:
    utterances = complete_splits(all_utterances, speakers)
    split_counts = Counter(sentence for sentence, _ in {(u.sentence, u.split) for u in utterances})
    # File names only number each reader's utterances, so equal names are no evidence of equal texts.
    unverified = {u.id for u in utterances if not u.text and split_counts[u.sentence] > 1}
    if unverified:
        log.warning(
            f"{len(unverified)} recording(s), such as {min(unverified)}, have no transcript, and file names "
            "that match another part's apart from the speaker. They stay in their parts, but their texts may "
            "also be in training. Add their .trans.txt files to check that."
        )
    utterances = remove_sentence_overlap(
        [replace(u, sentence=u.id) if u.id in unverified else u for u in utterances]
    )
    return complete_splits(utterances, None)  # Replace a part whose texts were all in training.


CORPUS = Corpus(
    "LibriSpeech or LibriTTS: read English audiobooks, with transcripts",
    "dev-clean/84/121123/84-121123-0000.flac",
    read_utterances,
    lambda root, speakers: [] if any(root.glob("*-*/*/*/*.trans.txt")) else [_ARCHIVE],
    split=_assign_splits,
    curated=True,
)
