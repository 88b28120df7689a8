"""Speaker selection, and deterministic assignment of sentences to the validation and test splits."""

import hashlib
import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from voxlens.core.errors import make_unknown_name_error
from voxlens.datamodules.corpora.names import normalize_name
from voxlens.datamodules.utterance import SPLITS, Split, Utterance

Speakers = Sequence[str] | None
"""The selected speaker names, or None for all."""

log = logging.getLogger("voxlens")

MAX_VAL_SENTENCES = 40
MAX_VAL_UTTERANCES = 160


def hash_name(name: str) -> bytes:
    """Return a sort key that shuffles names identically on every machine."""
    return hashlib.sha256(name.encode(errors="surrogateescape")).digest()


def select_speakers(utterances: list[Utterance], speakers: Speakers) -> list[Utterance]:
    """Return the utterances of `speakers`. Call it after splitting, so that it doesn't change the splits."""
    if not speakers:
        return utterances
    available = sorted({utterance.speaker for utterance in utterances})
    selected = set()
    for name in speakers:
        equivalent = [speaker for speaker in available if normalize_name(speaker) == normalize_name(name)]
        matches = [name] if name in available else equivalent
        if len(matches) != 1:
            raise make_unknown_name_error("speaker", name, available)
        selected.add(matches[0])
    return [utterance for utterance in utterances if utterance.speaker in selected]


def complete_splits(utterances: list[Utterance], speakers: Speakers) -> list[Utterance]:
    """Keep the splits that the corpus gives, and make the missing ones from its training sentences."""
    selected = select_speakers(_fill_missing_splits(utterances), speakers)
    # Where the splits are by speaker, the selected speakers may lack a split.
    return selected if all(u.split == "train" for u in utterances) else _fill_missing_splits(selected)


def _fill_missing_splits(utterances: list[Utterance]) -> list[Utterance]:
    if all(u.split != "train" for u in utterances):
        utterances = [replace(u, split="train") for u in utterances]
    missing = set(SPLITS) - {u.split for u in utterances}
    candidates = hold_out([u for u in utterances if u.split == "train"]) if missing else []
    moved = {u.id: u for u in candidates if u.split in missing}
    return [moved.get(u.id, u) for u in utterances]


def remove_sentence_overlap(utterances: list[Utterance]) -> list[Utterance]:
    """Drop held-out readings of a training sentence, and validation readings of a test sentence."""
    split_by_sentence = {
        u.sentence: split for split in ("val", "test", "train") for u in utterances if u.split == split
    }
    remaining = [u for u in utterances if u.split == split_by_sentence[u.sentence]]
    dropped_count = len(utterances) - len(remaining)
    if dropped_count:
        emptied_splits = {u.split for u in utterances} - {u.split for u in remaining}
        level = logging.WARNING if emptied_splits else logging.INFO
        log.log(
            level, "Left out %d held-out recording(s) whose text is also in another split.", dropped_count
        )
    return remaining


def hold_out(
    utterances: list[Utterance], val: int = 8, test: int = 80, trained: Collection[str] = ()
) -> list[Utterance]:
    """Move sentences out of training until every speaker has its quota of the other splits.

    A speaker with n sentences gets n/6 for validation, and the larger of n/10 and min(n/5, 8) for test.

    Args:
        utterances: The utterances. Sentences that are already held out stay so, and count toward the quotas.
        val: The maximum number of validation sentences for a speaker.
        test: The maximum number of test sentences for a speaker.
        trained: Sentences that must stay in training.
    """
    split: dict[str, Split] = {u.sentence: u.split for u in utterances if u.split != "train"}
    readers: dict[str, set[str]] = defaultdict(set)
    for utterance in utterances:
        readers[utterance.sentence].add(utterance.speaker)
    sentences: dict[str, list[str]] = defaultdict(list)
    counts: dict[str, Counter[Split]] = defaultdict(Counter)
    for sentence in sorted(readers, key=hash_name):
        for speaker in readers[sentence]:
            sentences[speaker].append(sentence)
            counts[speaker][split.get(sentence, "train")] += 1
    # Speakers with few sentences have the least choice, so they go first.
    speakers = sorted(sentences, key=lambda speaker: (len(sentences[speaker]), speaker))

    def move_sentences(speaker: str, destination: Split, quota: int, min_train_fraction: float) -> None:
        """Fill `quota`, but leave each reader one training sentence and `min_train_fraction` of theirs."""
        # From opposite ends, so that a change in one split's size doesn't affect the other.
        for sentence in sentences[speaker][:: 1 if destination == "test" else -1]:
            if counts[speaker][destination] >= quota:
                return
            if (
                sentence not in split
                and sentence not in trained
                and all(
                    counts[reader]["train"] - 1 >= max(1, min_train_fraction * len(sentences[reader]))
                    for reader in readers[sentence]
                )
            ):
                split[sentence] = destination
                for reader in readers[sentence]:
                    counts[reader]["train"] -= 1
                    counts[reader][destination] += 1

    for speaker in speakers:
        move_sentences(speaker, "val", 1, min_train_fraction=0)
        move_sentences(speaker, "test", 1, min_train_fraction=0)
    for speaker in speakers:
        sentence_count = len(sentences[speaker])
        move_sentences(speaker, "val", min(val, sentence_count // 6), min_train_fraction=0.5)
        test_quota = max(sentence_count // 10, min(8, sentence_count // 5))
        move_sentences(speaker, "test", min(test, test_quota), min_train_fraction=0.5)
    return [replace(u, split=split[u.sentence]) if u.sentence in split else u for u in utterances]


def limit_validation(utterances: list[Utterance]) -> list[Utterance]:
    """Move validation sentences beyond the limits to test, keeping at least one for each speaker."""
    readers: dict[str, list[str]] = defaultdict(list)
    for utterance in utterances:
        if utterance.split == "val":
            readers[utterance.sentence].append(utterance.speaker)
    val_sentences: set[str] = set()
    counts_by_speaker: Counter[str] = Counter()
    for round_index in range(MAX_VAL_SENTENCES):
        for sentence in sorted(readers.keys() - val_sentences, key=hash_name):
            speakers = readers[sentence]
            has_capacity = (
                len(val_sentences) < MAX_VAL_SENTENCES
                and counts_by_speaker.total() + len(speakers) <= MAX_VAL_UTTERANCES
            )
            if (has_capacity or not round_index) and any(
                counts_by_speaker[speaker] <= round_index for speaker in speakers
            ):
                val_sentences.add(sentence)
                counts_by_speaker.update(speakers)
    return [
        replace(u, split="test") if u.split == "val" and u.sentence not in val_sentences else u
        for u in utterances
    ]
