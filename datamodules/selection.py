"""The order in which an analysis takes utterances: labelled ones first, across classes and speakers."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import zip_longest

from voxlens.datamodules.annotations.spreadsheet import to_target_name
from voxlens.datamodules.splits.assignment import hash_name
from voxlens.datamodules.utterance import Utterance

UTTERANCES_PER_SPEAKER = 5
MIN_SPEAKERS = 8
"""The number that a probe needs to be scored on unseen speakers. They may then give two utterances each."""
MIN_UTTERANCES_PER_CLASS = 4
"""Every class gets this many, one for each fold, before any gets more."""

_TIER_TARGETS = {
    "labels": {"phone", "phone_token", "cca_phone", "abx_within", "abx_across"},
    "words": {"word", "cca_word"},
}
"""The targets that need the file in each field of `Utterance`."""


def interleave_speakers(utterances: Iterable[Utterance]) -> list[Utterance]:
    """Shuffle deterministically, with every speaker once before any twice, and labelled utterances first."""
    by_speaker = defaultdict(list)
    for utterance in sorted(utterances, key=lambda u: (not u.attributes, hash_name(u.id))):
        by_speaker[utterance.speaker].append(utterance)
    return [u for turn in zip_longest(*by_speaker.values()) for u in turn if u is not None]


def order_by_speaker(
    utterances: Sequence[Utterance],
    count: int | None,
    preferred: Collection[str] = (),
    all_speakers: bool = False,
) -> list[Utterance]:
    """Interleave the speakers, with the first `count` utterances from few enough that each gives several.

    Args:
        utterances: Those to order.
        count: How many will be read, or None for all.
        preferred: The speakers to take first.
        all_speakers: Take every speaker, however few utterances each then gives.
    """
    ordered = interleave_speakers(utterances)
    if count is None or all_speakers:
        return ordered
    sizes = Counter(u.speaker for u in ordered)
    selected: set[str] = set()
    min_speakers = max(2, min(MIN_SPEAKERS, count // 2))
    for speaker in sorted(sizes, key=lambda speaker: speaker not in preferred):
        if count > 0 or len(selected) < min_speakers:
            selected.add(speaker)
            count -= min(sizes[speaker], UTTERANCES_PER_SPEAKER)
    return sorted(ordered, key=lambda u: u.speaker not in selected)


def order_for_targets(
    utterances: Sequence[Utterance],
    targets: Sequence[str],
    count: int | None,
    min_labelled: int = 0,
    all_speakers: bool = False,
) -> list[Utterance]:
    """Order the held-out utterances so that the first `count` serve all of `targets`.

    Each class of each label has a queue, and one more holds every utterance. The queues are merged so that
    each label gets an equal part, which its classes share equally.

    Args:
        utterances: Of all splits. In a queue, test comes before validation.
        targets: Names of probe targets. Empty stands for all.
        count: How many will be read, or None for all.
        min_labelled: Training utterances are included as far as a label needs them to have this many.
        all_speakers: As for `order_by_speaker`.
    """
    budget = count or len(utterances)

    def build_queue(
        members: Sequence[Utterance], size: int, min_size: int, preferred: set[str]
    ) -> list[Utterance]:
        queue: list[Utterance] = []
        for split in ("test", "val", "train"):
            candidates = [u for u in members if u.split == split]
            limit = max(0, min_size - len(queue)) if split == "train" else None
            remaining = None if count is None else size - len(queue)
            speakers = preferred | {u.speaker for u in queue}
            queue += order_by_speaker(candidates, remaining, speakers, all_speakers)[:limit]
        return queue

    general = build_queue(utterances, budget, 0, set())
    general_speakers = {u.speaker for u in general[:budget]}
    # A target that no column labels, such as F0, can use any utterance.
    columns = {name for u in utterances for name in u.attributes}
    names = {*targets, *map(to_target_name, targets)}
    needs_general = not targets or any(to_target_name(name) not in columns for name in targets)
    queues = [(general, budget)] if needs_general else []
    for classes in _list_labelled_classes(utterances, names):
        classes = sorted(classes, key=len, reverse=True)[: max(2, budget // MIN_UTTERANCES_PER_CLASS)]
        size, min_size = (math.ceil(total / len(classes)) for total in (budget, min_labelled))
        queues += [(build_queue(members, size, min_size, general_speakers), size) for members in classes]
    entries = [
        ((min(index, MIN_UTTERANCES_PER_CLASS), index / size), utterance)
        for queue, size in queues
        for index, utterance in enumerate(queue)
    ]
    merged = [utterance for _, utterance in sorted(entries, key=lambda entry: entry[0])]
    return list({u.id: u for u in (*merged, *general)}.values())


def _list_labelled_classes(
    utterances: Sequence[Utterance], names: set[str]
) -> Iterator[list[list[Utterance]]]:
    """Yield the utterances of each class, for each label in `names` or for all. A quantity is one class."""
    columns: dict[str, dict[str | None, list[Utterance]]] = defaultdict(lambda: defaultdict(list))
    for utterance in utterances:
        for name, value in utterance.attributes.items():
            if not names or name in names:
                columns[name][value if isinstance(value, str) else None].append(utterance)
    yield from (list(columns[name].values()) for name in sorted(columns))
    for field, tier_targets in _TIER_TARGETS.items():
        aligned = [u for u in utterances if getattr(u, field)]
        if (not names or names & tier_targets) and 0 < len(aligned) < len(utterances):
            yield [aligned]
