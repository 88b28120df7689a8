"""The Voice Conversion Challenges of 2016 and 2018. A file's number identifies its sentence."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from voxlens.core.errors import VoxlensError
from voxlens.datamodules.audio.files import find_audio
from voxlens.datamodules.corpora.corpus import Corpus
from voxlens.datamodules.corpora.download import Archive
from voxlens.datamodules.splits.assignment import Speakers, hold_out, select_speakers
from voxlens.datamodules.utterance import Split, Utterance

_SPEAKER = re.compile(r"(VCC2)?[ST][FM]\d")
_EVALUATION = re.compile(r"2\d{5}|3\d{4}")  # 2016, 2018
_HANDLES = {2016: "10283/2211", 2018: "10283/3061"}


def read_utterances(root: Path) -> Iterator[Utterance]:
    """Yield the recordings under `root`, with the evaluation sentences in the test split."""
    for path in find_audio(root):
        speaker, sentence = path.parent.name.upper(), path.stem
        if _SPEAKER.fullmatch(speaker) and sentence.isdigit():
            split: Split = "test" if _EVALUATION.fullmatch(sentence) else "train"
            yield Utterance(f"{speaker}/{sentence}", path, speaker, sentence, split)


def _assign_splits(all_utterances: list[Utterance], speakers: Speakers) -> list[Utterance]:
    utterances = []
    for year in (2016, 2018):
        part = [u for u in all_utterances if _get_year(u.speaker) == year]
        if all(u.split == "test" for u in part):
            part = [replace(u, split="train") for u in part]
        utterances += hold_out(part, val=6)
    utterances = select_speakers(utterances, speakers)
    if len({_get_year(u.speaker) for u in utterances}) > 1:
        raise VoxlensError(
            "--data.root holds both VCC2016 and VCC2018, whose sentence numbers can't be matched. "
            "Choose one with --data.root or --data.speakers."
        )
    if test_only_speakers := {u.speaker for u in utterances} - {
        u.speaker for u in utterances if u.split == "train"
    }:
        raise VoxlensError(
            f"--data.root has only test sentences for {', '.join(sorted(test_only_speakers))}. "
            "Add their training part, or choose the others with --data.speakers."
        )
    return utterances


def list_archives(root: Path, speakers: Speakers) -> list[Archive]:
    """Return VCC2018's archives, or VCC2016's if `speakers` or the existing directories are from it."""
    if _get_year(speakers[0]) == 2016 if speakers else (root / "vcc2016_training").exists():
        return [_make_archive(2016, part, part) for part in ("vcc2016_training", "evaluation_all")]
    parts = ("training", "evaluation", "reference")
    return [_make_archive(2018, f"vcc2018_database_{part}", f"vcc2018_{part}") for part in parts]


def _make_archive(year: int, name: str, directory: str) -> Archive:
    site, handle = "https://datashare.ed.ac.uk", _HANDLES[year]
    return Archive(f"{site}/bitstream/handle/{handle}/{name}.zip", directory, home=f"{site}/handle/{handle}")


def _get_year(speaker: str) -> int:
    return 2018 if speaker.upper().startswith("VCC2") else 2016


CORPUS = Corpus(
    "Voice Conversion Challenge 2016 or 2018, with parallel test sentences",
    "vcc2016_training/SF1/100001.wav or vcc2018_training/VCC2SF1/10001.wav",
    read_utterances,
    list_archives,
    split=_assign_splits,
    may_be_long=False,
    curated=True,
)
