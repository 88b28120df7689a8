"""Computing a `Summary` from the training split: speakers, statistics and phones."""

import logging
import math
import unicodedata
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from voxlens.core.errors import VoxlensError
from voxlens.datamodules.annotations.segments import UNLABELED, PhoneFolding, fold_phones
from voxlens.datamodules.batch import Needs
from voxlens.datamodules.formatting import format_truncated_list
from voxlens.datamodules.streams import (
    compute_mean_and_std,
    compute_voices,
    list_phone_names,
    load_audio_pack,
)
from voxlens.datamodules.summary import Features, Summary
from voxlens.datamodules.utterance import Utterance

log = logging.getLogger("voxlens")


def summarize(utterances: Sequence[Utterance], needs: Needs, features: Features) -> Summary:
    """Return the speakers of all splits, and the training statistics of the streams that the model reads."""
    train, speakers = [u for u in utterances if u.split == "train"], sorted({u.speaker for u in utterances})
    if len(speakers) < needs.min_speakers:
        raise VoxlensError(
            f"This model needs {needs.min_speakers} or more speakers, but the data has only "
            f"{', '.join(speakers)}. Add a subdirectory for each speaker, or widen --data.speakers."
        )
    summary = Summary(features, speakers, [UNLABELED])
    if "audio" in needs.streams:
        mean, std = compute_mean_and_std(list(load_audio_pack(train, features).statistics.values()))
        summary = replace(summary, audio_mean=mean.item(), audio_std=std.item())
    if "mcep" in needs.streams:
        summary = replace(summary, voices=compute_voices(train, features))
    return summary


def list_characters(utterances: Sequence[Utterance]) -> str:
    """Return the distinct characters of the transcripts, in lower case and NFKC form."""
    return "".join(sorted(set(unicodedata.normalize("NFKC", " ".join(u.text for u in utterances)).lower())))


def count_labels(utterances: Sequence[Utterance], folding: PhoneFolding | None) -> dict[str, int]:
    """Return the number of utterances with `phones`, and with `text`."""
    return {
        "phones": sum(map(bool, list_phone_names(utterances, folding))),
        "text": sum(bool(u.text.strip()) for u in utterances),
    }


def check_statistics(train: Sequence[Utterance], needs: Needs, stored: Summary) -> None:
    """Check by its statistics that a format-1 run's ids, which have no fingerprints, hold the same audio."""
    current = summarize(train, replace(needs, min_speakers=1), stored.features)
    same_voices = current.voices.keys() == stored.voices.keys() and all(
        np.allclose(current.voices[name].mcep_mean, voice.mcep_mean, rtol=0, atol=1e-3)
        for name, voice in stored.voices.items()
    )
    if not (same_voices and math.isclose(current.audio_std, stored.audio_std, rel_tol=1e-4)):
        raise VoxlensError(
            "The run is of format 1, and knows its recordings only by name. Those names now hold other "
            "audio than it trained on. Give a --data.root with the files as they were."
        )


def build_phone_inventory(
    train: Sequence[Utterance], fixed: Sequence[str] | None, folding: PhoneFolding | None, required: bool
) -> list[str]:
    """Return the unlabelled class, and then the corpus's `fixed` phones or else those of `train`."""
    training_phones = sorted(
        {name for names in list_phone_names(train, folding) for name in names} - {UNLABELED}
    )
    if required and not training_phones:
        raise VoxlensError(
            "This model needs phone labels, but the training recordings have none. Put a .lab, .PHN or "
            ".TextGrid file beside each recording, or turn the model's phone input off."
        )
    return [UNLABELED, *(fold_phones(fixed or (), folding) or training_phones)]


def report_unseen_phones(
    held_out: Sequence[Utterance], inventory: Sequence[str], folding: PhoneFolding | None
) -> None:
    """Warn of the phones in `held_out` that are not in `inventory`."""
    unseen = [
        f"{utterance.labels}: {', '.join(extra)}"
        for utterance, names in zip(held_out, list_phone_names(held_out, folding), strict=True)
        if (extra := [name for name in names if name not in inventory])
    ]
    if unseen:
        log.warning(
            f"The model reads phones that training never sees as unlabelled:{format_truncated_list(unseen)}"
        )
