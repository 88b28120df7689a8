"""Splits that stay consistent with what an earlier run trained on."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace

from voxlens.core.errors import VoxlensError
from voxlens.datamodules.corpora.names import strip_audio_suffixes
from voxlens.datamodules.formatting import format_truncated_list
from voxlens.datamodules.splits.assignment import hold_out, limit_validation
from voxlens.datamodules.splits.fingerprints import FingerprintIndex, compute_fingerprints, drop_duplicates
from voxlens.datamodules.summary import Summary
from voxlens.datamodules.utterance import SPLITS, Utterance

log = logging.getLogger("voxlens")


def restore_utterances(
    listed: Sequence[Utterance], stored: Summary, has_spreadsheet: bool
) -> list[Utterance]:
    """Return a run's utterances, with the ids, speakers, sentences and splits that it stored.

    With `has_spreadsheet`, any different speakers that it names become the analysis's `speaker` label.
    """
    expected = [(name, split) for split in SPLITS for name in stored.splits[split]]
    by_id = {u.id: u for u in listed}
    matches = {name: by_id[name] for name, _ in expected if name in by_id}
    if stored.recordings:
        fingerprint_by_id = compute_fingerprints(list(matches.values()))[0]
        matches = {
            name: u
            for name, u in matches.items()
            if fingerprint_by_id.get(name) == stored.recordings[name].fingerprint
        }
        if len(matches) < len(expected):  # Only then need the rest of the corpus be read.
            missing = {
                name: stored.recordings[name].fingerprint for name, _ in expected if name not in matches
            }
            matches |= _find_moved_recordings(missing, [u for u in listed if u.id not in matches], stored)
    if missing_ids := [name for name, _ in expected if name not in matches]:
        raise VoxlensError(
            "The corpus lacks recordings that the run used, or their audio has changed. Give the directory "
            "that has them with --data.root, or start a new run with --init_from. "
            f"Missing:{format_truncated_list(missing_ids)}"
        )
    restored = []
    for name, split in expected:
        current = matches[name]
        if stored.recordings:
            _, speaker, sentence = stored.recordings[name]
        else:  # An id of format 1 starts with its speaker, unless all the files were in one directory.
            speaker = name.partition("/")[0] if "/" in name else stored.speakers[0]
            sentence = current.sentence
        label = (
            {"speaker": current.speaker} if has_spreadsheet and current.speaker not in ("", speaker) else {}
        )
        attributes = {**current.attributes, **label}
        restored.append(
            replace(current, id=name, speaker=speaker, sentence=sentence, split=split, attributes=attributes)
        )
    return restored


def drop_held_out_duplicates(
    utterances: list[Utterance], fingerprint_by_id: dict[str, str]
) -> list[Utterance]:
    """Drop the held-out duplicates that format 1 allowed. Training keeps its own, so a resume is exact."""
    original_ids = {u.id for u in drop_duplicates(utterances, fingerprint_by_id)}
    emptied = {u.split for u in utterances} - {u.split for u in utterances if u.id in original_ids}
    if "test" in emptied:
        log.warning("Every test recording of this run is a copy of another, so it has no test split.")
    if "val" in emptied:  # Training can't go on without any.
        log.warning(
            "Every validation recording of this run is a copy of a training one, so its validation scores "
            "and its analysis aren't held out. Start a new run for ones that are."
        )
    return [
        u for u in utterances if u.id in original_ids or u.split == "train" or u.split in emptied & {"val"}
    ]


def _find_format_1_id(utterance: Utterance, names: Collection[str], speakers: Sequence[str]) -> str | None:
    """Return the utterance's id among a format-1 run's `names`: paths from a root that may differ."""
    segment = "".join(utterance.id.rpartition("#")[1:]) if utterance.stop else ""
    parts = [*utterance.audio.parent.parts, strip_audio_suffixes(utterance.audio.name) + segment]
    ends = ["/".join(parts[start:]) for start in range(len(parts) - 1)]
    alone = [parts[-1]] if parts[-2] in speakers else []  # The root was the one speaker's directory.
    return next((name for name in (utterance.id, *ends, *alone) if name in names), None)


def _find_moved_recordings(
    missing: dict[str, str], others: Sequence[Utterance], stored: Summary
) -> dict[str, Utterance]:
    """Return the utterance among `others` that matches each fingerprint in `missing`."""
    fingerprint_by_id = compute_fingerprints(others)[0]
    readable = {fingerprint_by_id[u.id]: u for u in others if u.id in fingerprint_by_id}
    index = FingerprintIndex(readable.items())
    matches = {
        name: moved for name, fingerprint in missing.items() if (moved := index.find_exact(fingerprint))
    }
    # A file stands for one recording only, or a lost test recording could be replaced by a training one.
    used_fingerprints = {fingerprint_by_id[u.id] for u in matches.values()} | {
        recording.fingerprint for recording in stored.recordings.values()
    }
    changed = []
    for name in (name for name in missing if name not in matches):
        similar = index.find_similar(missing[name])
        if moved := next((u for u in similar if fingerprint_by_id[u.id] not in used_fingerprints), None):
            matches[name] = moved
            used_fingerprints.add(fingerprint_by_id[moved.id])
            changed.append(f"{moved.audio} stands for {name}")
    if changed:
        log.warning(
            f"{len(changed)} of the run's recordings have been re-encoded or edited, so its numbers may "
            f"differ a little:{format_truncated_list(changed)}"
        )
    return matches


def find_trained_ids(utterances: Sequence[Utterance], model: Summary) -> set[str]:
    """Return the ids of the utterances that `model` trained on: by content, or by name for format 1."""
    if not model.recordings:
        if model.splits:
            log.warning(
                "The earlier run is of format 1, and knows its training recordings only by name. If they "
                "have been renamed since, some may now count as held out."
            )
        names = set(model.splits.get("train", ()))
        return {u.id for u in utterances if _find_format_1_id(u, names, model.speakers)}
    fingerprint_by_id = compute_fingerprints(utterances)[0]
    trained_fingerprints = model.get_trained_fingerprints()
    trained = FingerprintIndex((fingerprint, True) for fingerprint in trained_fingerprints)
    # One that the model held out isn't mistaken for a trained one that is merely like it.
    held_out = {recording.fingerprint for recording in model.recordings.values()} - set(trained_fingerprints)
    return {
        name
        for name, fingerprint in fingerprint_by_id.items()
        if fingerprint not in held_out and trained.find(fingerprint)
    }


def resplit_for_source(
    utterances: list[Utterance], fingerprint_by_id: dict[str, str], source: Summary
) -> list[Utterance]:
    """Reassign the splits so that no utterance that `source` trained on is held out."""
    trained = find_trained_ids(utterances, source)
    texts = {u.sentence for u in utterances if u.id in trained}
    if not any(u.split != "train" and u.sentence in texts for u in utterances):
        return utterances
    source_splits = {name: split for split in SPLITS for name in source.splits[split]}
    names = FingerprintIndex((recording.fingerprint, name) for name, recording in source.recordings.items())

    def restore_split(utterance: Utterance) -> Utterance:
        if source.recordings:
            name = names.find(fingerprint_by_id[utterance.id])
        else:
            name = _find_format_1_id(utterance, source_splits, source.speakers)
        if name is None:  # The source didn't use it, but one of its own sources may have.
            return replace(utterance, split="train") if utterance.id in trained else utterance
        # The present file name may say nothing of the text, if the files were renumbered.
        renamed = source.recordings and not utterance.text
        sentence = source.recordings[name].sentence if renamed else utterance.sentence
        return replace(
            utterance, sentence=sentence, split="train" if utterance.id in trained else source_splits[name]
        )

    before = [restore_split(utterance) for utterance in utterances]
    texts = {u.sentence for u in before if u.id in trained}
    reassigned = [replace(u, split="train") if u.sentence in texts else u for u in before]
    result = limit_validation(hold_out(reassigned, trained=texts))
    if all(u.split == "train" for u in (*result, *before)):
        raise VoxlensError(
            "The run to start from has trained on these recordings, so none is left to hold out. Add "
            "recordings that it hasn't trained on, such as its own validation and test files."
        )
    if {u.split for u in result} < {u.split for u in before}:
        result = before
        log.warning(
            "The run to start from trained on nearly every text here. Its held-out recordings stay held "
            "out, but their texts are also read in training."
        )
    log.warning(
        "The splits follow those of the run to start from, so that nothing it trained on is held out."
    )
    return result
