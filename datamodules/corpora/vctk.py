"""VCTK 0.80 and 0.92. A number is a different text for each speaker, so transcripts name the sentences."""

import re
from collections.abc import Iterator
from pathlib import Path

from voxlens.datamodules.audio.files import find_audio
from voxlens.datamodules.corpora.corpus import Corpus
from voxlens.datamodules.corpora.download import Archive
from voxlens.datamodules.utterance import Utterance

_NAME = re.compile(r"([ps]\d+)_(\d+)(_mic[12])?")
_ARCHIVE = Archive(
    "https://datashare.ed.ac.uk/server/api/core/bitstreams/535f4286-e54c-4038-838c-a02285e32cb2/content",
    "VCTK-Corpus-0.92",
    "f96258be9fdc2cbff6559541aae7ea4f59df3fcaf5cf963aae5ca647357e359c",
    home="https://datashare.ed.ac.uk/handle/10283/3443",
)


def read_utterances(root: Path) -> Iterator[Utterance]:
    """Yield the recordings under `root`."""
    for path in find_audio(root):
        if match := _NAME.fullmatch(path.stem.lower()):  # The two microphones share an id, and mic1 is kept.
            yield Utterance(f"{match[1]}/{match[1]}_{match[2]}", path, match[1])


CORPUS = Corpus(
    "CSTR VCTK 0.80 or 0.92: over 100 English speakers",
    "wav48/p225/p225_001.wav or wav48_silence_trimmed/p225/p225_001_mic1.flac",
    read_utterances,
    lambda root, speakers: [] if any(root.glob("wav48*")) else [_ARCHIVE],
    may_be_long=False,
    curated=True,
)
