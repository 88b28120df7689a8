"""Count the parallel pairs that audio matching recovers when a corpus's sentence ids are removed.

python benchmarks/readings.py vcc VCC2016
"""

import sys
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import replace

from voxlens.datamodules.corpora import list_utterances
from voxlens.datamodules.splits.text_matching import match_texts
from voxlens.datamodules.summary import Features, Summary


def count_pairs(names: Iterable[Hashable]) -> int:
    return sum(count * (count - 1) // 2 for count in Counter(names).values())


def main(corpus: str, root: str | None = None) -> None:
    utterances = list_utterances(corpus, root, run=Summary(Features(), [], []))
    expected = [utterance.sentence for utterance in utterances]
    unnamed = [replace(utterance, sentence=utterance.id, text="") for utterance in utterances]
    predicted = [utterance.sentence for utterance in match_texts(unnamed)]
    correct_count = count_pairs(zip(expected, predicted, strict=True))
    false_count = count_pairs(predicted) - correct_count
    print(
        f"{len(expected)} recordings: {correct_count} of {count_pairs(expected)} pairs, {false_count} false"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
