"""Measure how well audio agreement separates parallel from non-parallel pairs of utterances.

python benchmarks/parallel_pairs.py CORPUS [ROOT]

The corpus's sentence ids are the ground truth. It prints the minimum, median and maximum agreement.
"""

import sys
from collections import Counter
from itertools import combinations
from pathlib import Path

import numpy as np

from voxlens.datamodules.audio.files import read_audio
from voxlens.datamodules.corpora import list_utterances
from voxlens.datamodules.streams import load_frame_table
from voxlens.datamodules.summary import Features
from voxlens.zoo.conversion.measures import find_audible_frames
from voxlens.zoo.conversion.pairs import MIN_AGREEMENT, MIN_STRICT_AGREEMENT, compute_agreement

FEATURES = Features(f0_tracker="dio")
MAX_SENTENCES = 20


def main(corpus: str, root: str | None = None) -> None:
    utterances = list_utterances(corpus, Path(root) if root else None)
    reading_counts = Counter(utterance.sentence for utterance in utterances)
    parallel_sentences = {
        sentence for sentence, count in reading_counts.most_common(MAX_SENTENCES) if count > 1
    }
    readings = []
    for utterance in utterances:
        if utterance.sentence not in parallel_sentences:
            continue
        table = load_frame_table(read_audio(utterance.audio, FEATURES.sample_rate), FEATURES)
        readings.append((utterance, table[find_audible_frames(table[:, 1:], FEATURES), 1:]))
    agreements: dict[bool, list[float]] = {True: [], False: []}
    for (first, first_mcep), (second, second_mcep) in combinations(readings, 2):
        if first.speaker != second.speaker:
            agreements[first.sentence == second.sentence].append(compute_agreement(first_mcep, second_mcep))
    for is_parallel, values in agreements.items():
        low, median, high = np.quantile(values, [0, 0.5, 1])
        likely, certain = (
            sum(value > threshold for value in values) for threshold in (MIN_AGREEMENT, MIN_STRICT_AGREEMENT)
        )
        print(
            f"{len(values)} {'true' if is_parallel else 'false'} pairs: {low:.2f}, {median:.2f}, {high:.2f}; "
            f"{likely} above {MIN_AGREEMENT} and {certain} above {MIN_STRICT_AGREEMENT}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
