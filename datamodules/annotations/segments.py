"""An utterance's phones and words, as segments or as a track, and phone folding."""

import logging
import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Literal, get_args

import numpy as np

from voxlens.core.contract import Segment
from voxlens.core.errors import VoxlensError, make_unknown_name_error
from voxlens.datamodules.annotations.formats import (
    CtmLines,
    Tier,
    infer_sample_rate,
    parse_ctm_segments,
    read_ctm,
    read_segments,
)
from voxlens.datamodules.audio.files import read_audio_info
from voxlens.datamodules.cache import get_file_stamp
from voxlens.datamodules.utterance import Utterance

log = logging.getLogger("voxlens")

UNLABELED = "unlabelled"
MAX_OVERHANG_SECONDS = 0.5
"""The limit on how far labels may extend past the end of their audio."""
PhoneFolding = Literal["timit39", "stress"]

# Lee and Hon (1989). The glottal stop, q, is dropped.
_TIMIT_39 = {
    **{"ao": "aa", "ax": "ah", "ax-h": "ah", "axr": "er", "hv": "hh", "ix": "ih", "ux": "uw", "zh": "sh"},
    **{"el": "l", "em": "m", "en": "n", "nx": "n", "eng": "ng", "q": ""},
    **dict.fromkeys(("bcl", "dcl", "gcl", "pcl", "tcl", "kcl", "h#", "pau", "epi"), "sil"),
}
_WORD_POSITION = re.compile(r"(?<=.)_[BIES]$")  # Kaldi's suffixes
_STRESS_OR_TONE = re.compile(
    r"[\u02c8\u02cc\ua71b\ua71c]"  # stress marks, upstep and downstep
    r"|(?<=.)(\u02c0?[\u02e5-\u02e9\ua700-\ua716]\u02c0?)+"  # tone letters, which may be glottalized
    r"|(?<=[^\d_])[\d\u00b9\u00b2\u00b3\u2070\u2074-\u2079\u207b]+$"  # digits, plain or superscript
)


def read_utterance_segments(
    utterance: Utterance, tier: Tier, folding: PhoneFolding | None = None, errors: list[str] | None = None
) -> list[Segment]:
    """Read an utterance's phones or words, with times relative to its start.

    Args:
        utterance: The utterance, whose `labels` or `words` file is read.
        tier: The tier to read.
        folding: The folding to apply to phones.
        errors: A list to append a malformed file's error message to. By default it is logged once.

    Returns:
        The segments, or an empty list if the label file is missing or malformed.
    """
    path = utterance.labels if tier == "phone" else utterance.words
    if path is None:
        return []
    stamp = get_file_stamp(path)  # The stamps key the caches below, so that an edited file is read again.
    audio, ctm_id = utterance.audio, utterance.ctm_ids.get(tier, "")
    # Words end before the audio does, so the phones give the rate of a .wrd file's sample indices.
    rate_path = utterance.labels if utterance.labels and utterance.labels.suffix.lower() == ".phn" else path
    stamps = stamp, get_file_stamp(audio), get_file_stamp(rate_path)
    segments = _read_recording_segments(audio, path, rate_path, tier, ctm_id, stamps)
    if isinstance(segments, str):
        if errors is None:
            _warn_once(segments, stamp)
        else:
            errors.append(segments)
        return []
    start, stop = utterance.start, math.inf if utterance.stop is None else utterance.stop
    first = bisect_right(segments, start, key=lambda segment: segment.stop)
    last = bisect_left(segments, stop, key=lambda segment: segment.start)
    return [
        Segment(max(segment.start, start) - start, min(segment.stop, stop) - start, label)
        for segment in segments[first:last]
        if (label := _fold_phone(segment.label, folding if tier == "phone" else None))
    ]


def fold_phones(names: Iterable[str], folding: PhoneFolding | None) -> list[str]:
    """Return the sorted, distinct phones that `folding` maps `names` to."""
    return sorted({_fold_phone(name, folding) for name in names} - {""})


def make_phone_track(
    phones: Sequence[Segment], inventory: Sequence[str], position_count: int, hop: float, start: float = 0.0
) -> np.ndarray:
    """Return (position_count,) int16 indices in `inventory` of the phones at the times `start + i * hop`.

    A phone covers [start, stop). Uncovered times and phones outside `inventory` have the index 0.
    """
    indices = {name: i for i, name in enumerate(inventory)}
    edges = np.array([(phone.start, phone.stop) for phone in phones]).reshape(-1, 2)
    # The margin keeps a boundary that falls on a position from being rounded past it.
    bounds = np.ceil((edges - start) / hop - 1e-6).clip(0, position_count).astype(np.int64)
    codes = np.zeros(2 * len(phones) + 1, dtype=np.int16)  # gap, phone, gap, ..., gap
    codes[1::2] = [indices.get(label, 0) for _, _, label in phones]
    return np.repeat(codes, np.diff(np.maximum.accumulate(bounds.ravel()), prepend=0, append=position_count))


def _fold_phone(phone: str, folding: PhoneFolding | None) -> str:
    """Return the folded phone, or "" if `folding` drops it."""
    if folding is None:
        return phone
    if folding not in get_args(PhoneFolding):
        raise make_unknown_name_error("phone folding", folding, get_args(PhoneFolding))
    stripped = _STRESS_OR_TONE.sub("", _WORD_POSITION.sub("", phone))
    return stripped if folding == "stress" else _TIMIT_39.get(stripped.lower(), stripped.lower())


@lru_cache(maxsize=256)  # Every segment of a long recording reads the same file.
def _read_recording_segments(
    audio: Path, path: Path, rate_path: Path, tier: Tier, ctm_id: str, stamps: tuple[object, ...]
) -> list[Segment] | str:
    """Return all of a recording's segments, or the error message for its label file."""
    try:
        info = read_audio_info(audio)
        if path.suffix.lower() == ".ctm":
            name, _, channel = ctm_id.partition(" ")
            segments = parse_ctm_segments(
                path, _read_cached_ctm(path, stamps[0]).get(name or audio.stem, []), tier, channel
            )
        elif path.suffix.lower() in (".phn", ".wrd"):
            segments = read_segments(path, tier, infer_sample_rate(rate_path, info))
        else:
            segments = read_segments(path, tier)
    except VoxlensError as error:
        return str(error)
    if segments and segments[-1].stop > info.duration + MAX_OVERHANG_SECONDS:
        return (
            f"{path} runs to {segments[-1].stop:.2f} s, far longer than {audio} ({info.duration:.2f} s). "
            "Was the audio trimmed or resampled after it was labelled?"
        )
    return segments


@lru_cache(maxsize=256)  # Kaldi writes a file for each job, and the recordings may come in any order.
def _read_cached_ctm(path: Path, stamp: object) -> dict[str, CtmLines]:
    return read_ctm(path)


@cache
def _warn_once(error_message: str, stamp: object) -> None:
    log.warning("%s Its recording counts as unlabelled.", error_message)
