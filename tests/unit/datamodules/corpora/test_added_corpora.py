import shutil
from collections import Counter
from dataclasses import replace

import pytest

from voxlens.core.errors import VoxlensError
from voxlens.datamodules.corpora import CORPORA, Corpus, Utterance, list_utterances
from voxlens.datamodules.summary import Features, Summary


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(CORPORA, "loaded", dict(CORPORA.loaded))
    for speaker in range(3):
        for take in range(10):
            (tmp_path / f"{speaker}_{take}.wav").touch()
    return tmp_path


def read_takes(root):
    """Takes by numbered speakers.

    More words.
    """
    for path in root.glob("*.wav"):
        yield Utterance(path.stem, path.name, int(path.stem[0]), attributes={"take": path.stem[-1]})


def test_a_function_is_a_corpus_with_splits_and_sidecar_files(root):
    CORPORA.register("takes")(read_takes)
    (root / "0_0.txt").write_text("Zero.")
    utterances = list_utterances("takes", root)
    assert CORPORA["takes"].description == "Takes by numbered speakers."
    assert Counter(u.split for u in utterances) == {"train": 21, "val": 3, "test": 6}
    assert len({(u.attributes["take"], u.split) for u in utterances}) == 10
    assert (utterances[0].audio, utterances[0].speaker, utterances[0].text) == (
        root / "0_0.wav",
        "0",
        "Zero.",
    )
    assert list_utterances("takes", root, [1]) == utterances[10:20]


def test_existing_splits_are_kept_and_only_the_missing_one_is_made(root):
    def read(root):
        return [replace(u, split="test") if u.speaker == 2 else u for u in read_takes(root)]

    CORPORA.register("takes")(Corpus("Takes", "0_0.wav", read, root=root))
    counts = Counter((u.speaker, u.split) for u in list_utterances("takes"))
    assert counts == {
        ("0", "train"): 9,
        ("0", "val"): 1,
        ("1", "train"): 9,
        ("1", "val"): 1,
        ("2", "test"): 10,
    }


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (lambda root: root.glob("*.wav"), "must give Utterances"),
        (lambda root: [replace(u, split="dev") for u in read_takes(root)], "train, val or test"),
        (lambda root: [replace(u, id=u.id[-1]) for u in read_takes(root)], "Make the ids unique"),
        (lambda root: [replace(u, attributes={"f0": 1.0}) for u in read_takes(root)], "attribute 'f0'"),
        (lambda root: [replace(u, attributes={"a/b": "x"}) for u in read_takes(root)], "attribute 'a/b'"),
        ("takes.wav", "must be a Corpus, or a function"),
    ],
)
def test_an_invalid_corpus_is_rejected_by_name(root, read, message):
    with pytest.raises(VoxlensError, match=f"'takes'.*{message}"):
        CORPORA.register("takes")(read)
        list_utterances("takes", root)


@pytest.mark.parametrize("corpus", ["folder", "takes"])
def test_duplicates_are_removed_before_the_splits_are_made(root, tiny_corpus, corpus):
    CORPORA.register("takes")(lambda root: (Utterance(p.stem, p, "john") for p in root.glob("*.ogg")))
    voice = shutil.copytree(tiny_corpus / "john", root / "john")
    before = list_utterances(corpus, voice)
    for path in list(voice.glob("*.ogg")):
        shutil.copy(path, path.with_stem(f"{path.stem} (1)"))
    assert list_utterances(corpus, voice) == before
    assert len(list_utterances(corpus, voice, run=Summary(Features(), [], []))) == 24
