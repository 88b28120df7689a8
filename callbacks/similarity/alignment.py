"""Sampling layers with different frame rates at the same times."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from voxlens.callbacks.activations import Activation, ActivationExtractor, Layer
from voxlens.callbacks.activations.samples import SampleSelector
from voxlens.callbacks.statistics.positions import PositionSampler


@dataclass(frozen=True, order=True)
class Clock:
    """The times `offset + i * hop`, in seconds."""

    hop: float
    offset: float

    @classmethod
    def from_layer(cls, layer: Layer) -> "Clock":
        assert layer.tap.hop is not None
        return cls(round(layer.tap.hop, 12), round(layer.tap.offset, 12))

    def count_frames(self, durations: Tensor) -> Tensor:
        """Return the number of complete frames in each duration."""
        return ((durations - self.offset) / self.hop + 1e-6).floor().long().clamp(min=0)


def _interpolate(
    clock: Clock, sampler: PositionSampler, ticks: list[Tensor], activation: Activation
) -> tuple[Tensor, Tensor, Tensor]:
    index, layer_clock = activation.batch.index, Clock.from_layer(activation.layer)
    row, tick = sampler.choose(index, ticks[index])
    position = ((clock.offset + tick.double() * clock.hop - layer_clock.offset) / layer_clock.hop).round(
        decimals=4
    )
    position = position.clamp(torch.tensor(0), (activation.lengths[row] - 1).clamp(min=0))
    before, after = (
        activation.values[row, ends.long()].flatten(1) for ends in (position.floor(), position.ceil())
    )
    return before.lerp(after, position.frac().to(before)[:, None]), row, tick


def make_time_selector(extractor: ActivationExtractor, clock: Clock, positions: float) -> SampleSelector:
    """Return a selector of about `positions` of the clock's times, for any layer with a time axis.

    Between two of a layer's positions, its output is interpolated linearly.
    """
    durations = [batch.durations for batch in extractor.batches]
    ticks = [clock.count_frames(rows) for rows in durations]
    selects_all = positions >= sum(int(rows.sum()) for rows in ticks)
    return partial(
        _interpolate, clock, PositionSampler(durations, None if selects_all else round(positions)), ticks
    )
