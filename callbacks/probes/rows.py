"""The rows that probes read: a bounded sample of frames, and the means of tokens and of utterances."""

import random
from collections.abc import Collection, Mapping, Sequence
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from voxlens.callbacks.activations import (
    Activation,
    ActivationExtractor,
    HeldOutBatch,
    Layer,
    LayerSample,
    SampleCollector,
)
from voxlens.callbacks.activations.heldout import get_row_offsets
from voxlens.callbacks.activations.samples import SampleSelector
from voxlens.callbacks.statistics.positions import PositionSampler
from voxlens.callbacks.tokens.pooling import Tokens

POSITIONS = 24576
MAX_UNITS = 1024
MAX_FRAME_BYTES = 640 * 2**20
"""For the frames of all layers. A large network gets fewer frames, down to `MIN_FRAMES_PER_UNIT`."""
MIN_FRAMES_PER_UNIT = 16
MAX_TOKENS = {"phone": 6000, "word": 3000}
MAX_UTTERANCES = 8192
MIN_TRACKED_FRACTION = 0.35
"""The minimum fraction of the frames that comes from the batches whose F0 is tracked."""

Samples = dict[str, dict[str, LayerSample]]
"""By layer, and then by level: `frames`, `utterances`, or a tier such as `phone`.

A row's `position` is its frame, its number in `Tokens`, or how many positions an utterance's mean is over.
"""


def get_probe_width(layer: Layer, max_units: int) -> int:
    """Return the number of units that a probe reads. A 2-D layer's frequencies count as units."""
    return min(layer.units * layer.bands, max_units)


@cache
def _build_count_sketch(units: int, width: int) -> tuple[Tensor, Tensor]:
    generator, slots = np.random.default_rng(units), np.arange(-(-units // width) * width)
    order, signs = generator.permutation(units)[slots % units], generator.choice([-1.0, 1.0], len(slots))
    return torch.from_numpy(order), torch.from_numpy(signs * (slots < units))


def project(x: Tensor, width: int) -> Tensor:
    """Project (rows, units) to (rows, width) by a count sketch: each column sums units with random signs.

    It is the same for any weights, and a probe on it is still a linear probe on the layer.
    """
    if x.shape[1] <= width:
        return x
    order, signs = _build_count_sketch(x.shape[1], width)
    return (x.index_select(1, order.to(x.device)) * signs.to(x)).unflatten(1, (-1, width)).sum(1)


def unproject(weight: Tensor, units: int) -> Tensor:
    """Return the (units, outputs) weights that equal `project` followed by (width, outputs) `weight`."""
    if units <= len(weight):
        return weight
    order, signs = _build_count_sketch(units, len(weight))
    slots = weight.repeat(len(order) // len(weight), 1) * signs[:, None]
    return weight.new_zeros(units, weight.shape[1]).index_add_(0, order, slots)


def pick_frames(
    sampler: PositionSampler, width: int, activation: Activation
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the sampled frames' projected values, with their batch rows and positions."""
    row, position = sampler.choose(activation.batch.index, activation.lengths)
    return project(activation.values[row, position].flatten(1).float(), width), row, position


def get_frame_times(sample: LayerSample) -> Tensor:
    """Return the (rows,) times of the sampled frames, in seconds."""
    assert sample.layer.tap.hop is not None
    return sample.layer.tap.offset + sample.position.double() * sample.layer.tap.hop


class RowPlan:
    """Which rows are kept of each layer. They are the same for any weights and any number of ranks.

    Args:
        watched: The model and its held-out set.
        layers: Those to read.
        positions: The most frames of a layer.
        max_units: A wider layer is projected to this many units.
        levels: The kinds of row that are needed.
        tracked: The indices of the batches whose F0 is tracked. If few, they are sampled more densely.
    """

    def __init__(
        self,
        watched: ActivationExtractor,
        layers: Sequence[Layer],
        positions: int,
        max_units: int,
        levels: Collection[str],
        tracked: Collection[int] = (),
    ) -> None:
        self.extractor, self.layers, items = watched, layers, watched.batches
        self.widths = widths = {layer.name: get_probe_width(layer, max_units) for layer in layers}
        timed = [layer.name for layer in layers if layer.is_timed]
        max_positions = MAX_FRAME_BYTES // (4 * max(1, sum(widths[name] for name in timed)))
        positions = min(positions, max(max_positions, MIN_FRAMES_PER_UNIT * max(widths.values())))
        self.sampler = PositionSampler(
            _upweight_tracked([item.durations for item in items], tracked), positions
        )
        self.tokens = {
            tier: Tokens(items, tier, MAX_TOKENS.get(tier, MAX_TOKENS["phone"]))
            for tier in sorted(set(levels) - {"frames", "utterances"})
        }
        sampled_utterances = random.Random(0).sample(
            range(watched.utterance_count), min(watched.utterance_count, MAX_UTTERANCES)
        )
        self._is_sampled = torch.zeros(watched.utterance_count, dtype=torch.bool).index_fill_(
            0, torch.tensor(sampled_utterances), True
        )
        self.first_example = get_row_offsets(items)
        """For each batch and one more, how many rows the batches before it hold."""
        picks: dict[str, Mapping[str, SampleSelector]] = {
            "frames": {name: partial(pick_frames, self.sampler, widths[name]) for name in timed},
            "utterances": dict.fromkeys(widths, self._pick_means),
            **{tier: dict.fromkeys(timed, partial(self._pick_tokens, tier)) for tier in self.tokens},
        }
        self.picks = {level: picks[level] for level in picks if level in levels}
        if projected_layers := [layer for layer in layers if layer.units * layer.bands > max_units]:
            names = ", ".join(
                f"{layer.name} ({layer.units * layer.bands} units to {max_units})"
                for layer in projected_layers
            )
            watched.log_notice(f"Probes read these layers through a fixed random projection: {names}.")

    def _pick_means(self, activation: Activation) -> tuple[Tensor, Tensor, Tensor]:
        values, lengths = activation.values, activation.lengths
        rows = (self._is_sampled[activation.batch.utterances] & (lengths > 0)).nonzero()[:, 0]
        means = values.new_empty(len(rows), *values.shape[2:], dtype=torch.float32)
        for mean, row, length in zip(means, rows.tolist(), lengths[rows].tolist(), strict=True):
            mean.copy_(values[row, :length].mean(0, dtype=torch.float32))
        return project(means.flatten(1), self.widths[activation.layer.name]), rows, lengths[rows]

    def _pick_tokens(self, tier: str, activation: Activation) -> tuple[Tensor, Tensor, Tensor]:
        token_indices, means = self.tokens[tier].pool(activation)
        rows = self.tokens[tier].examples[token_indices] - self.first_example[activation.batch.index]
        return project(means, self.widths[activation.layer.name]), rows, token_indices


def _upweight_tracked(durations: list[Tensor], tracked: Collection[int]) -> list[Tensor]:
    """Return the durations, with the tracked batches scaled up to `MIN_TRACKED_FRACTION` of the total."""
    tracked_seconds, total = (
        sum(float(durations[n].sum()) for n in tracked),
        sum(float(d.sum()) for d in durations),
    )
    scale = (
        max(
            1.0,
            MIN_TRACKED_FRACTION / (1 - MIN_TRACKED_FRACTION) * (total - tracked_seconds) / tracked_seconds,
        )
        if tracked_seconds
        else 1.0
    )
    return [rows * scale if n in tracked else rows for n, rows in enumerate(durations)]


class RowKeeper:
    """The consumer that keeps a plan's rows during one pass."""

    def __init__(self, plan: RowPlan) -> None:
        self.layers = plan.layers
        self._keepers = {level: SampleCollector(plan.extractor, picks) for level, picks in plan.picks.items()}

    def update(self, activation: Activation) -> None:
        for keeper in self._keepers.values():
            keeper.update(activation)

    def finish_batch(self, item: HeldOutBatch) -> None:
        pass

    def gather(self) -> Samples:
        """Gather the rows of all ranks. Every rank must call it."""
        return {
            layer.name: {
                level: keeper.gather(layer)
                for level, keeper in self._keepers.items()
                if layer.name in keeper.selectors
            }
            for layer in self.layers
        }
