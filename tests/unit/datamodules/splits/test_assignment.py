from collections import Counter
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from voxlens.datamodules.splits.assignment import hold_out, limit_validation
from voxlens.datamodules.utterance import SPLITS, Utterance


def make_corpus(readings):
    return [
        Utterance(f"{s}/{n}", Path(), str(s), str(n))
        for s, sentences in enumerate(readings)
        for n in sentences
    ]


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.sets(st.integers(0, 60), min_size=1), min_size=1, max_size=8))
def test_any_overlap_of_sentences_splits_without_a_leak(readings):
    utterances = hold_out(make_corpus(readings))
    assert len({(u.sentence, u.split) for u in utterances}) == len(set().union(*readings))
    assert len({u.speaker for u in utterances if u.split == "train"}) == len(readings)
    assert hold_out(make_corpus(readings)[::-1]) == utterances[::-1]


def test_speakers_with_shared_or_their_own_sentences_all_get_three_splits():
    utterances = hold_out(
        make_corpus([range(200), range(100, 300), range(3), range(500, 503), range(600, 650)])
    )
    counts = Counter((u.speaker, u.split) for u in utterances)
    assert len(counts) == 5 * 3
    assert [counts["4", split] for split in SPLITS] == [34, 8, 8]


def test_validation_stays_small_with_many_speakers_and_training_is_untouched():
    before = hold_out(make_corpus([range(100 * s, 100 * s + 60) for s in range(20)]))
    after = limit_validation(before)
    assert Counter(u.speaker for u in after if u.split == "val") == {str(s): 2 for s in range(20)}
    assert [u for u in after if u.split == "train"] == [u for u in before if u.split == "train"]


def test_sentences_that_a_model_trained_on_are_never_held_out():
    trained = {str(n) for n in range(40)}
    utterances = hold_out(make_corpus([range(60)]), trained=trained)
    assert {u.split for u in utterances if u.sentence in trained} == {"train"}
    assert Counter(u.split for u in utterances) == {"train": 44, "val": 8, "test": 8}
