"""Descriptions of the scores that a voice converter logs."""

import math
from collections.abc import Sequence
from functools import partial

from voxlens.core.measures import Measure
from voxlens.zoo.gaps import add_gap, describe_split

BASELINES = {"statistics": "Statistics only", "source": "Source, unchanged"}
METHODS = {
    "mcd": "Mel-cepstral distortion from the target's reading of the same sentence, after DTW, without c0 or "
    "silence. A pair of readings counts only if their audio agrees.",
    "mcd_nearest": "Mel-cepstral distortion from each frame to the nearest of up to 2,000 of the target's. "
    "It needs no parallel sentences, and is lower than MCD.",
    "f0_error": "The RMS error against the target's reading of the same sentence, where both have an F0.",
    "modulation_distance": "The RMS difference between the mean modulation spectra of output and target.",
    "variance_ratio": "The mel-cepstra's variance within an utterance, divided by the target's. 1 is best.",
    "identified": "The fraction of outputs whose nearest training speaker, by Resemblyzer, is the target.",
    "cosine": "Between Resemblyzer's embeddings of the output and of the target's training speech.",
    "character_error": "wav2vec2-base-960h's transcript of the output, against its transcript of the source.",
    "paired": "The fraction of conversions whose sentence the target reads too, by name and by the audio.",
    "distance": "MCD plus the modulation distance, and 20 more if the output is flat or ignores the input.",
    "distance_nearest": "The distance, with MCD to the nearest frame in place of MCD.",
    "input_correlation": "Between the first three coefficients of input and output. Under 0.3 is collapse.",
    "target_effect": "The mean absolute change in the normalized output when the target is the next speaker.",
}
UNSEEN_METHODS = METHODS | {
    "identified": "The fraction of outputs whose nearest unseen speaker, by Resemblyzer, is the target.",
    "cosine": "Between Resemblyzer's embeddings of the output and of the target's other recordings.",
}

_make_error = partial(Measure, better="lower", limits=(0, math.inf))
MCD = _make_error("mcd", "MCD", unit="dB", method=METHODS["mcd"])
MCD_NEAREST = _make_error("mcd_nearest", "MCD to the nearest frame", unit="dB", method=METHODS["mcd_nearest"])
FRAME_MEASURES = [
    MCD,
    MCD_NEAREST,
    _make_error("f0_error", "F0 error", unit="cents", detail=True),
    _make_error("modulation_distance", "Modulation distance", unit="dB"),
    Measure("variance_ratio", "Variance ratio", limits=(0, math.inf)),
]
AUDIO_MEASURES = [
    Measure("identified", "Identified as the target", better="higher", limits=(0.0, 1.0)),
    Measure("cosine", "Similarity to the target", unit="cosine", better="higher", limits=(-1.0, 1.0)),
    _make_error("character_error", "Character error"),
]
PAIRED = Measure("paired", "Conversions with a parallel reading", limits=(0.0, 1.0), detail=True)
VALIDATION_MEASURES = [
    _make_error("distance", "Distance", unit="dB", detail=True),
    _make_error("distance_nearest", "Distance, without parallel sentences", unit="dB", detail=True),
    Measure("input_correlation", "Correlation with the input", detail=True, limits=(-1.0, 1.0)),
    Measure("target_effect", "Effect of the target", detail=True, limits=(0, math.inf)),
]


def describe_unseen_scores(speakers: Sequence[str]) -> list[Measure]:
    """Describe the keys of `test --unseen`."""
    measures = [
        describe_split(m, "unseen", f"{m.label}, unseen speakers", BASELINES, UNSEEN_METHODS[m.key])
        for m in AUDIO_MEASURES
    ]
    return [
        *measures,
        Measure("unseen/speakers", "Unseen speakers", method=f"They are {', '.join(speakers)}."),
    ]


def describe_scores() -> list[Measure]:
    """Describe `val/`, which is scored from frames, and `test/` and `val_full/`, scored from audio."""
    measures = []
    for split, title in (("val", "validation"), ("test", "test"), ("val_full", "validation audio")):
        with_baselines = FRAME_MEASURES if split == "val" else FRAME_MEASURES + AUDIO_MEASURES
        for measure in [*with_baselines, PAIRED, *(VALIDATION_MEASURES if split == "val" else [])]:
            baselines = BASELINES if measure in with_baselines else {}
            score = describe_split(
                measure, split, f"{measure.label}, {title}", baselines, METHODS[measure.key]
            )
            measures.append(add_gap(score) if measure in (MCD, MCD_NEAREST) else score)
    return measures
