"""TIMIT, in the LDC's layout or NLTK's. It is split by speaker, and is never downloaded."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

from voxlens.datamodules.audio.files import find_audio
from voxlens.datamodules.corpora.corpus import Corpus
from voxlens.datamodules.corpora.names import strip_audio_suffixes
from voxlens.datamodules.splits.assignment import (
    Speakers,
    hash_name,
    hold_out,
    remove_sentence_overlap,
    select_speakers,
)
from voxlens.datamodules.utterance import SPLITS, Split, Utterance

_PHONES = """
    aa ae ah ao aw ax ax-h axr ay b bcl ch d dcl dh dx eh el em en eng epi er ey f g gcl h# hh hv ih ix iy jh
    k kcl l m n ng nx ow oy p pau pcl q r s sh t tcl th uh uw ux v w y z zh
"""
_NAME = re.compile(r"(?:DR\d-)?([FM][A-Z]{3}\d)/(S[AIX]\d+)")
_MAX_HELD_OUT_SPEAKERS = 8
_SHARED_SENTENCES = ("SA1", "SA2")


def read_utterances(root: Path) -> Iterator[Utterance]:
    """Yield the recordings under `root`, with those under TEST in the test split."""
    for path in find_audio(root):
        if match := _NAME.fullmatch(f"{path.parent.name}/{strip_audio_suffixes(path.name)}".upper()):
            split: Split = "test" if path.parent.parent.parent.name.upper() == "TEST" else "train"
            yield Utterance(f"{match[1]}/{match[2]}", path, match[1], match[2], split)


def matches_layout(parts: Sequence[str]) -> bool:
    """Return whether the path's `parts` match TIMIT's layout, including the dialect directory."""
    return re.search(rf"(^|/)DR\d/{_NAME.pattern}\.", "/".join(parts).upper()) is not None


def _assign_selected_splits(all_utterances: list[Utterance], speakers: Speakers) -> list[Utterance]:
    # Everyone reads SA1 and SA2, and seven speakers each SX sentence. A text stays in one split.
    utterances = remove_sentence_overlap(_assign_splits(all_utterances))
    if speakers and {u.split for u in select_speakers(utterances, speakers)} != set(SPLITS):
        # The selected speakers lack a split.
        return remove_sentence_overlap(_assign_splits(select_speakers(all_utterances, speakers)))
    return select_speakers(utterances, speakers)


def _assign_splits(utterances: list[Utterance]) -> list[Utterance]:
    if all(u.split == "test" for u in utterances):
        utterances = [replace(u, split="train") for u in utterances]
    train_speakers = sorted({u.speaker for u in utterances if u.split == "train"}, key=hash_name)
    missing_splits: list[Split] = ["val"] if any(u.split == "test" for u in utterances) else ["val", "test"]
    if len(train_speakers) <= len(missing_splits):
        # There are too few speakers to hold any out, so hold out sentences.
        candidates = hold_out(
            [u for u in utterances if u.split == "train" and u.sentence not in _SHARED_SENTENCES]
        )
        held_out = {u.id: u for u in candidates if u.split in missing_splits}
        utterances = [held_out.get(u.id, u) for u in utterances]
    else:
        by_sex = (
            [speaker for speaker in train_speakers if (speaker[0] == "F") == female]
            for female in (True, False)
        )
        alternating_speakers = (speaker for pair in zip_longest(*by_sex) for speaker in pair if speaker)
        speaker_count = min(_MAX_HELD_OUT_SPEAKERS, max(1, len(train_speakers) // 8))
        split_by_speaker = {
            next(alternating_speakers): split for split in missing_splits for _ in range(speaker_count)
        }
        utterances = [replace(u, split=split_by_speaker.get(u.speaker, u.split)) for u in utterances]
    return utterances


CORPUS = Corpus(
    "TIMIT, from your own licensed copy, with its 61 phones",
    "TRAIN/DR1/FCJF0/SA1.WAV or dr1-fvmh0/sa1.wav",
    read_utterances,
    phones=tuple(_PHONES.split()),
    split=_assign_selected_splits,
    may_be_long=False,
    curated=True,
    unanalysed=_SHARED_SENTENCES,
)
