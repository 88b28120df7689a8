"""Matching the readings of one text by their audio, where there are no transcripts.

Each recording is reduced to an outline of its spectrum over time. The outlines most like it are aligned with
it by dynamic time warping, and the closest count as the same text. Some are missed, so a run without
transcripts still says that its held-out texts may be in training.
"""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from voxlens.core.errors import VoxlensError
from voxlens.core.threads import map_in_threads
from voxlens.datamodules.audio.files import read_utterance
from voxlens.datamodules.cache import compute_digest, get_file_stamp, load_or_compute
from voxlens.datamodules.mel import compute_mel_power
from voxlens.datamodules.splits.fingerprints import BAND, RATE
from voxlens.datamodules.utterance import SPLITS, Utterance

log = logging.getLogger("voxlens")

POINTS, COEFFICIENTS = 96, 6
CANDIDATES = 16
# Costs of an alignment. That of two unrelated sentences is about 0.55, and seldom under 0.4.
RETAKE_COST, SURE_COST, LIKELY_COST, MAX_COST = 0.22, 0.30, 0.40, 0.46
MIN_FRAMES = POINTS
"""Of speech. Anything shorter can match other words by chance."""
MIN_ANALYSIS_FRAMES = 40
"""For an analysis's folds, where a missed match leaks a label and a false one only joins two groups."""
MAX_RECORDINGS = 30_000
"""The search for candidates compares every pair, so it is left out for a larger corpus."""


def _resample_frames(frames: np.ndarray, points: int) -> np.ndarray:
    """Resample (..., T, M) to (..., points, M) with triangular windows."""
    positions = np.linspace(0, points - 1, frames.shape[-2])
    weights = np.maximum(1 - np.abs(positions - np.arange(points)[:, None]), 0)
    return np.einsum("pt,...tm->...pm", weights / weights.sum(1, keepdims=True), frames).astype(np.float32)


def _normalize(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-9)


def _compute_outline(min_frames: int, utterance: Utterance) -> np.ndarray:
    """Return (POINTS, COEFFICIENTS) normalized cepstra without pauses, or zeros under `min_frames`."""
    from scipy import fft

    def compute() -> np.ndarray:
        power = compute_mel_power(read_utterance(utterance, RATE), RATE, 20, *BAND)
        peak_power = np.quantile(power.sum(1), 0.9)
        speech = power[power.sum(1) > 1e-3 * peak_power]
        if len(speech) < min_frames or not peak_power:
            return empty_outline
        cepstra = fft.dct(np.log(speech + 1e-5 * peak_power), norm="ortho")[:, :COEFFICIENTS]
        if cepstra[:, 1:].std(0).mean() < 1:  # A steady sound, such as a held vowel, has no text.
            return empty_outline
        cepstra = cepstra.repeat(math.ceil(POINTS / len(cepstra)), axis=0)
        return _resample_frames((cepstra - cepstra.mean(0)) / cepstra.std(0) ** 0.7, POINTS)

    empty_outline = np.zeros((POINTS, COEFFICIENTS), np.float32)
    try:
        return load_or_compute(
            compute_digest("outline", min_frames, get_file_stamp(utterance.audio), utterance.channel), compute
        )
    except VoxlensError:
        return empty_outline


def _compute_warping_costs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (pairs,) mean cosine distance of outlines along the best path with slopes of 1/2 to 2."""
    a, b = (_normalize(np.concatenate([x, 2 * np.gradient(x, axis=1)], 2)) for x in (first, second))
    cost = (1 - a @ b.transpose(0, 2, 1)).transpose(1, 0, 2)
    total = np.full((POINTS + 2, len(a), POINTS + 2), np.inf, np.float32)
    total[1, :, 1:4] = total[2:4, :, 1] = 0  # A path may start and end two points from the corner.
    for i, row in enumerate(cost):
        left, above = np.column_stack([row[:, 0], row[:, :-1]]), cost[max(i - 1, 0)]
        slanted = np.minimum(
            total[i + 1, :, :-2] + 1.5 * (row + left), total[i, :, 1:-1] + 1.5 * (row + above)
        )
        total[i + 2, :, 2:] = np.minimum(total[i + 1, :, 1:-1] + 2 * row, slanted)
    return np.minimum(total[-1, :, -3:].min(1), total[-3:, :, -1].min(0)) / (2 * POINTS)


def _find_matches(utterances: Sequence[Utterance], min_frames: int) -> np.ndarray:
    """Return rows of (cost, first index, second index), the lowest cost first."""
    outlines = np.stack(list(map_in_threads(partial(_compute_outline, min_frames), utterances, "texts")))
    indices = np.flatnonzero(outlines.any((1, 2)))
    outlines, match_parts = outlines[indices], [np.zeros((0, 3))]
    if (count := min(CANDIDATES, len(indices) - 1)) > 0:
        coarse = _normalize(_resample_frames(outlines, 12).reshape(len(indices), -1))
        for rows in np.array_split(np.arange(len(indices)), len(indices) // 16 + 1):
            similarity = coarse[rows] @ coarse.T
            similarity[np.arange(len(rows)), rows] = -np.inf
            queries = rows.repeat(count)
            candidates = np.argpartition(-similarity, count - 1)[:, :count].ravel()
            costs = _compute_warping_costs(outlines[queries], outlines[candidates])
            match_parts.append(
                np.column_stack([costs, indices[queries], indices[candidates]])[costs < MAX_COST]
            )
    matches = np.concatenate(match_parts)
    return matches[matches[:, 0].argsort(kind="stable")]


def _group_matches(
    utterances: Sequence[Utterance], matches: np.ndarray, limit: float
) -> list[list[Utterance]]:
    """Return the readings of each text that has several names, from the matches that cost under `limit`."""
    group_of = {u.id: [u] for u in utterances}
    for cost, *pair in matches[matches[:, 0] < limit]:
        larger, smaller = sorted((group_of[utterances[int(n)].id] for n in pair), key=len, reverse=True)
        if larger is smaller or len({u.sentence for u in (*larger, *smaller) if u.text}) > 1:
            continue
        # A speaker seldom reads a text twice. This keeps a chance match from joining two texts.
        if cost < RETAKE_COST or not {u.speaker for u in larger} & {u.speaker for u in smaller}:
            larger += smaller
            group_of |= {u.id: larger for u in smaller}
    groups = (group for name, group in group_of.items() if group[0].id == name)
    return [group for group in groups if len({u.sentence for u in group}) > 1]


def match_texts(utterances: list[Utterance], min_frames: int = MIN_FRAMES) -> list[Utterance]:
    """Assign one `sentence` to the unsegmented recordings of each text, whatever their file names."""
    unsegmented = sorted((u for u in utterances if not u.start and u.stop is None), key=lambda u: u.id)
    if all(u.text for u in unsegmented) or len(unsegmented) > MAX_RECORDINGS:
        return utterances
    sources = [(get_file_stamp(u.audio), u.channel) for u in unsegmented]
    key = compute_digest("readings", MAX_COST, min_frames, sources)
    matches = load_or_compute(key, lambda: _find_matches(unsegmented, min_frames))
    # The more often the audio contradicts the names, the less it takes to overrule one.
    likely = _group_matches(unsegmented, matches, LIKELY_COST)
    matched_fraction = sum(map(len, likely)) / len(unsegmented) if len(likely) > 1 else 0
    cost_limit = MAX_COST if matched_fraction > 0.5 else LIKELY_COST if matched_fraction > 0.02 else SURE_COST
    groups = _group_matches(unsegmented, matches, cost_limit)
    matched_ids = {u.id for group in groups for u in group}
    readers: dict[str, set[str]] = defaultdict(set)
    for utterance in utterances:
        if utterance.id not in matched_ids:
            readers[utterance.sentence].add(utterance.speaker)
    sentences: dict[str, str] = {}
    for group in groups:
        speakers = {u.speaker for u in group}
        sentence_counts = Counter(u.sentence for u in group).most_common()
        names = [u.sentence for u in group if u.text] + [
            n for n, _ in sentence_counts if not readers[n] & speakers
        ]
        name = names[0] if names else f"text of {group[0].id}"
        readers[name] |= speakers
        sentences |= {u.id: name for u in group}
    matched = [replace(u, sentence=sentences[u.id]) if u.id in sentences else u for u in utterances]
    if len({u.sentence for u in matched}) < len(SPLITS):  # So few texts can't be kept apart.
        return utterances
    if groups:
        log.warning(
            f"Going by their audio, {len(groups)} text(s) are read under different names, such as "
            f"{groups[0][0].audio} and {groups[0][1].audio}. Each is kept in one split or fold."
        )
    return matched
