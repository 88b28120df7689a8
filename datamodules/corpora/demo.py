"""The embedded corpus, which scripts/make_demo_corpus.py made."""

from collections.abc import Iterator
from pathlib import Path

from voxlens.datamodules.audio import find_audio
from voxlens.datamodules.corpora.corpus import Corpus
from voxlens.datamodules.corpora.splits import choose
from voxlens.datamodules.text import read_lines
from voxlens.datamodules.utterance import Split, Utterance

ROOT = Path(__file__).with_name("demo_speech")


def read(root: Path) -> Iterator[Utterance]:
    texts = dict(line.split(" ", 1) for line in read_lines(ROOT / "sentences.txt"))
    for path in find_audio(root):
        speaker, sentence = path.parent.name, path.stem
        split: Split = "train" if sentence <= "s34" else "val" if sentence <= "s42" else "test"
        yield Utterance(f"{speaker}/{sentence}", path, speaker, sentence, split, text=texts.get(sentence, ""))


CORPUS = Corpus(
    "Four synthetic voices reading 50 sentences, with phones; built in",
    "<voice>/s01.ogg",
    read,
    root=ROOT,
    split=choose,
    may_be_long=False,
    curated=True,
)
