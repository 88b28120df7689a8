"""CMU ARCTIC. All speakers read one list, from arctic_a0001 to arctic_b0539."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

from voxlens.core.errors import make_unknown_name_error
from voxlens.datamodules.annotations.text_files import read_text
from voxlens.datamodules.audio.files import find_audio
from voxlens.datamodules.corpora.corpus import Corpus
from voxlens.datamodules.corpora.download import Archive
from voxlens.datamodules.splits.assignment import Speakers, hold_out, select_speakers
from voxlens.datamodules.utterance import Split, Utterance

FIRST_VAL_SENTENCE, FIRST_TEST_SENTENCE = "arctic_b0452", "arctic_b0460"  # 8 sentences, then the last 80
_SPEAKER_DIRECTORY = re.compile(r"cmu_us_([a-z]+)_arctic")
_HOME_URL = "http://festvox.org/cmu_arctic/"
_DEFAULT_SPEAKERS = ("bdl", "clb", "rms", "slt")
# As torchaudio publishes them.
_SHA256 = {
    "aew": "645cb33c0f0b2ce41384fdd8d3db2c3f5fc15c1e688baeb74d2e08cab18ab406",
    "ahw": "024664adeb892809d646a3efd043625b46b5bfa3e6189b3500b2d0d59dfab06c",
    "aup": "2c55bc3050caa996758869126ad10cf42e1441212111db034b3a45189c18b6fc",
    "awb": "d74a950c9739a65f7bfc4dfa6187f2730fa03de5b8eb3f2da97a51b74df64d3c",
    "axb": "dd65c3d2907d1ee52f86e44f578319159e60f4bf722a9142be01161d84e330ff",
    "bdl": "26b91aaf48b2799b2956792b4632c2f926cd0542f402b5452d5adecb60942904",
    "clb": "3f16dc3f3b97955ea22623efb33b444341013fc660677b2e170efdcc959fa7c6",
    "eey": "8a0ee4e5acbd4b2f61a4fb947c1730ab3adcc9dc50b195981d99391d29928e8a",
    "fem": "3fcff629412b57233589cdb058f730594a62c4f3a75c20de14afe06621ef45e2",
    "gka": "dc82e7967cbd5eddbed33074b0699128dbd4482b41711916d58103707e38c67f",
    "jmk": "3a37c0e1dfc91e734fdbc88b562d9e2ebca621772402cdc693bbc9b09b211d73",
    "ksp": "8029cafce8296f9bed3022c44ef1e7953332b6bf6943c14b929f468122532717",
    "ljm": "b23993765cbf2b9e7bbc3c85b6c56eaf292ac81ee4bb887b638a24d104f921a0",
    "lnh": "4faf34d71aa7112813252fb20c5433e2fdd9a9de55a00701ffcbf05f24a5991a",
    "rms": "c6dc11235629c58441c071a7ba8a2d067903dfefbaabc4056d87da35b72ecda4",
    "rxr": "1fa4271c393e5998d200e56c102ff46fcfea169aaa2148ad9e9469616fbfdd9b",
    "slp": "54345ed55e45c23d419e9a823eef427f1cc93c83a710735ec667d068c916abf1",
    "slt": "7c173297916acf3cc7fcab2713be4c60b27312316765a90934651d367226b4ea",
}


def read_utterances(root: Path) -> Iterator[Utterance]:
    """Yield the recordings under `root`, with their prompts and standard splits."""
    read_prompts = cache(_read_prompts)
    for path in find_audio(root):
        speaker_directory, audio_directory, _ = ("", "", *path.parts)[-3:]
        if audio_directory == "wav" and (match := _SPEAKER_DIRECTORY.fullmatch(speaker_directory)):
            name = path.stem
            split: Split = (
                "test" if name >= FIRST_TEST_SENTENCE else "val" if name >= FIRST_VAL_SENTENCE else "train"
            )
            text = read_prompts(path.parent.parent).get(name, "")
            yield Utterance(f"{match[1]}/{name}", path, match[1], name, split, text=text)


def _read_prompts(speaker_directory: Path) -> dict[str, str]:
    """Parse lines such as `( arctic_a0001 "The text." )` into texts by recording name."""
    path = speaker_directory / "etc/txt.done.data"
    text = read_text(path) if path.exists() else ""
    return dict(re.findall(r'\(\s*(\S+)\s+"(.*)"\s*\)', text.replace('\\"', '"')))


def _assign_splits(all_utterances: list[Utterance], speakers: Speakers) -> list[Utterance]:
    # Only a speaker who stops before the end of the list needs more held out.
    utterances = select_speakers(hold_out(all_utterances, test=8), speakers)
    if {u.speaker for u in utterances} == {
        u.speaker for u in utterances if u.sentence >= FIRST_TEST_SENTENCE
    }:
        # No such speaker was chosen. Their test sentences stay out of training, and out of the standard 80.
        return [
            replace(u, split="val") if u.split == "test" and u.sentence < FIRST_TEST_SENTENCE else u
            for u in utterances
        ]
    return utterances


def list_archives(root: Path, speakers: Speakers) -> list[Archive]:
    """Return the archive of each of `speakers`, or of the default speakers."""
    archives = []
    for speaker in map(str.lower, speakers or _DEFAULT_SPEAKERS):
        if speaker not in _SHA256:
            raise make_unknown_name_error("speaker", speaker, _SHA256)
        directory = f"cmu_us_{speaker}_arctic"
        archives.append(
            Archive(f"{_HOME_URL}packed/{directory}.tar.bz2", directory, _SHA256[speaker], _HOME_URL)
        )
    return archives


CORPUS = Corpus(
    "CMU ARCTIC: up to 1,132 parallel sentences a speaker",
    "cmu_us_slt_arctic/wav/arctic_a0001.wav",
    read_utterances,
    list_archives,
    split=_assign_splits,
    may_be_long=False,
    curated=True,
)
