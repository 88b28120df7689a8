"""Tests of difference between probe scores: of layers, models, groups of speakers, and corpora."""

import math
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from voxlens.callbacks.probes import scores
from voxlens.callbacks.probes.scores import REFITTING_AT_CHANCE, Problem, Score
from voxlens.core.fitted_probes import Difference
from voxlens.core.jackknife import Jackknife, get_t_quantile
from voxlens.core.results import Estimate

MIN_GROUP_SPEAKERS = 5
"""A group with fewer speakers has a score, but no interval and no claim."""
OTHER_GROUPS = "the other groups"


class BlockedScore(NamedTuple):
    """A score, with the code of the block that each of its replicates leaves out."""

    score: Estimate
    blocks: list[int]


def score_rows(measure: str, prediction: Tensor, y: Tensor, blocks: Tensor, min_blocks: int) -> BlockedScore:
    """Score fixed predictions, with a jackknife over (rows,) `blocks` if there are at least `min_blocks`."""
    codes, indices = blocks.unique(return_inverse=True)
    if len(codes) < min_blocks:
        indices = torch.arange(len(y)) % 2  # Any two blocks give the same value.
    score = getattr(scores, measure)(prediction, Problem(y, indices, indices, indices, indices))
    return BlockedScore(
        score if len(codes) >= min_blocks else Score(score.value, chance=score.chance), codes.tolist()
    )


def subtract_scores(first: BlockedScore, second: BlockedScore) -> tuple[float, float, float, int]:
    """Return `first` minus `second`, the bounds of its 95% interval, and the smaller block count.

    The jackknife leaves out each block of either score in turn. So the test is paired in the blocks that
    both have, and unpaired in the others.
    """
    value = first.score.value - second.score.value
    block_count = min(len(first.score.replicates), len(second.score.replicates))
    if block_count < 2:
        return value, math.nan, math.nan, block_count
    blocks = dict.fromkeys(chain(first.blocks, second.blocks))

    def expand_replicates(side: BlockedScore) -> Tensor:
        replicates = dict(zip(side.blocks, side.score.replicates, strict=True))
        return torch.tensor(
            [replicates.get(block, side.score.value) for block in blocks], dtype=torch.float64
        )

    jackknife = Jackknife(
        value, expand_replicates(first) - expand_replicates(second), torch.ones(len(blocks))
    )
    half_width = REFITTING_AT_CHANCE * get_t_quantile(block_count - 1) * jackknife.standard_error
    return value, value - half_width, value + half_width, block_count


def _subtract_on_same_speech(first: Estimate, second: Estimate) -> tuple[float, float, float, int]:
    """Pair the scores' blocks in order. Scores with different numbers of blocks are taken as unpaired."""
    counts = len(first.replicates), len(second.replicates)
    offset = 0 if counts[0] == counts[1] else counts[0]
    return subtract_scores(
        BlockedScore(first, list(range(counts[0]))),
        BlockedScore(second, list(range(offset, offset + counts[1]))),
    )


def find_best_layer(layers: Mapping[str, Estimate], sign: int) -> str:
    """Return the first layer with the highest score, or the lowest if `sign` is -1. NaN ranks last."""
    return max(layers, key=lambda name: (not math.isnan(layers[name].value), sign * layers[name].value))


def compare_layers(target: str, layers: Mapping[str, Estimate], sign: int) -> Iterator[Difference]:
    """Yield the best layer's score minus each other's. Any pair of layers could have been among these."""
    best = find_best_layer(layers, sign)
    for name, score in layers.items():
        if name != best:
            difference = _subtract_on_same_speech(layers[best], score)
            yield Difference("layer", target, best, name, best, name, *difference, math.comb(len(layers), 2))


def compare_models(
    target: str, models: Mapping[str, Mapping[str, Estimate]], sign: int
) -> Iterator[Difference]:
    """Yield the difference of two models at their best layers, and then at each layer if those match.

    Args:
        target: The target's name.
        models: The scores of two models on the same utterances, by model and then by layer.
        sign: -1 if a lower score is better, and otherwise 1.
    """
    (first_name, first), (second_name, second) = models.items()
    pairs = [(find_best_layer(first, sign), find_best_layer(second, sign))]
    pairs += [(name, name) for name in first if list(first) == list(second) and (name, name) not in pairs]
    for layers in pairs:
        difference = _subtract_on_same_speech(first[layers[0]], second[layers[1]])
        names = ("model", target, first_name, second_name, *layers)
        yield Difference._make([*names, *difference, len(first) * len(second)])


def compare_groups(
    measure: str, prediction: Tensor, y: Tensor, speakers: Tensor, groups: Mapping[str, Tensor]
) -> tuple[dict[str, Estimate], dict[tuple[str, str], tuple[float, float, float, int]]]:
    """Score each group, and test it against the others with speakers as the resampling unit.

    Args:
        measure: The name of a function in `scores`.
        prediction: Held-out predictions, as that function takes them.
        y: The labels of the same rows.
        speakers: (rows,) codes. Unknown speakers all have one code.
        groups: A (rows,) mask for each group.

    Returns:
        The score of each group in which `y` varies, and the results of `subtract_scores` by pair of names.
    """

    def score_mask(mask: Tensor) -> BlockedScore:
        return score_rows(measure, prediction[mask], y[mask], speakers[mask], MIN_GROUP_SPEAKERS)

    groups = {name: mask for name, mask in groups.items() if (y[mask] != y[mask][:1]).any()}
    by_group = {name: score_mask(mask) for name, mask in groups.items()}
    differences = {}
    if len(groups) == 2:
        first, second = groups
        differences[first, second] = subtract_scores(by_group[first], by_group[second])
    elif len(groups) > 2:
        is_grouped = torch.stack(list(groups.values())).any(0)
        for name, mask in groups.items():
            differences[name, OTHER_GROUPS] = subtract_scores(by_group[name], score_mask(is_grouped & ~mask))
    return {name: blocked.score for name, blocked in by_group.items()}, differences
