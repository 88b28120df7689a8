"""Inference of the axes and frame timing of any network's layers, by feeding it lengths and impulses.

The time axis is the one that grows with the input. The hop is the distance between two input lengths at
which it grows, divided by the frames gained. The first frame's center follows from the same lengths if the
padding is symmetric, and impulses correct it if not, as in a causal network.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from voxlens.core.tensors import unpack_output

NOISE_AMPLITUDE = 0.01
IMPULSE_AMPLITUDE = 0.5
IMPULSE_COUNT = 11
"""A prime, so that impulses spread evenly over the longest hop are also spread evenly over its divisors."""
MIN_RESPONSE_FRACTION = 0.1
"""A frame responds to an impulse if its squared change is at least this fraction of the largest."""


@dataclass(frozen=True)
class Layout:
    """The axes of a layer's output for one waveform, and its timing in samples.

    Attributes:
        unit_axis: The axis of the units.
        time_axis: None for a layer that is pooled over time, whose other fields keep their defaults.
        hop: The distance between frames. It is fractional only if the network resamples.
        center: The center of frame 0. Frame `i` is centered on `center + i * hop`.
        span: The input length at which frame 0 appears: `L` samples give `(L - span) // hop + 1` frames.
    """

    unit_axis: int
    time_axis: int | None = None
    hop: float = 0.0
    center: float = 0.0
    span: float = 0.0


class _InferenceError(Exception):
    """A layer's layout cannot be inferred. The message gives the reason."""


class _TrialRunner:
    """Feeds waveforms to a network, and records its modules' output shapes by input length."""

    def __init__(self, feed: Callable[[Tensor], object], modules: Mapping[str, nn.Module]) -> None:
        self.feed, self.modules = feed, modules
        self.shapes: dict[int, dict[str, list[torch.Size]]] = {}

    def read(self, length: int, impulse_index: int | None = None) -> dict[str, list[Tensor]]:
        """Return each module's outputs, one for each call, for seeded noise with an optional impulse."""
        waveform = NOISE_AMPLITUDE * torch.randn(1, length, generator=torch.Generator().manual_seed(0))
        if impulse_index is not None:
            waveform[0, impulse_index] += IMPULSE_AMPLITUDE
        outputs = defaultdict(list)
        with ExitStack() as hooks, torch.no_grad():
            for name, module in self.modules.items():

                def store_output(module: nn.Module, inputs: Any, output: Any, name: str = name) -> None:
                    if (values := unpack_output(output)[0]) is not None:
                        outputs[name].append(values.to("cpu", torch.float32, copy=True))

                hooks.enter_context(module.register_forward_hook(store_output))
            self.feed(waveform)
        self.shapes[length] = {name: [values.shape for values in calls] for name, calls in outputs.items()}
        return outputs

    def get_shape(self, name: str, length: int) -> torch.Size:
        """Return the module's output shape for `length` samples."""
        if length not in self.shapes:
            self.read(length)
        if len({len(shapes.get(name, ())) for shapes in self.shapes.values()}) > 1:
            raise _InferenceError("the number of its calls depends on the input's length")
        if len(shapes := set(self.shapes[length][name])) > 1:
            raise _InferenceError("it is called several times, with different shapes")
        return shapes.pop()

    def find_growth(self, name: str, axis: int, start: int, stop: int) -> tuple[int, int]:
        """Bisect for a length in (start, stop] at which `axis` grows, and return it with the new size."""
        while True:
            sizes = {n: self.get_shape(name, n)[axis] for n in sorted(self.shapes) if start <= n <= stop}
            intervals = [(low, high) for low, high in pairwise(sizes) if sizes[low] < sizes[high]]
            if not intervals:
                raise _InferenceError("its frame count does not grow with each second of input")
            low, high = min(intervals, key=lambda interval: interval[1] - interval[0])
            if high == low + 1:
                return high, sizes[high]
            self.read((low + high) // 2)


def infer_layouts(
    feed: Callable[[Tensor], object], modules: Mapping[str, nn.Module], sample_rate: int
) -> tuple[dict[str, Layout], dict[str, str]]:
    """Infer the layout of each module's output, in about 45 forward passes over 1 to 3 s of input.

    Args:
        feed: Runs the network, deterministically, on a (1, samples) float32 CPU waveform.
        modules: The layers by name. A module's output is its first floating-point tensor.
        sample_rate: Samples per second.

    Returns:
        The layouts in execution order, and by name the reason why any other called module has none.
    """
    runner, lengths = _TrialRunner(feed, modules), [seconds * sample_rate for seconds in (1, 2, 3)]
    for length in lengths:
        runner.read(length)
    shapes, layouts, problems = runner.shapes[lengths[-1]], {}, {}
    # Last layer first: a length at which a coarse layer grows is also one at which the finer ones do.
    for name in reversed(shapes):
        try:
            layouts[name] = _infer_layout(runner, name, lengths)
        except _InferenceError as reason:
            problems[name] = str(reason)
    return _correct_centers(runner, dict(reversed(layouts.items())), lengths[1]), problems


def _infer_layout(runner: _TrialRunner, name: str, lengths: list[int]) -> Layout:
    short, long = (runner.get_shape(name, length) for length in (lengths[0], lengths[-1]))
    if len(long) < 2 or len(short) != len(long):
        raise _InferenceError(f"its output {tuple(long)} has no separate axes for rows and units")
    time_axes = [axis for axis in range(len(long)) if short[axis] != long[axis]]
    other_axes = [axis for axis in range(len(long)) if axis not in time_axes]
    unit_axes = [axis for axis in other_axes if long[axis] > 1] or other_axes[-1:]
    if len(time_axes) > 1:
        raise _InferenceError(f"several axes of its output {tuple(long)} grow with the input")
    if not time_axes:
        if len(unit_axes) > 1:
            raise _InferenceError(f"its output has the shape {tuple(long)} for any length of input")
        return Layout(unit_axes[0])
    time_axis = time_axes[0]
    (first_length, first_count), (last_length, last_count) = (
        runner.find_growth(name, time_axis, *interval) for interval in pairwise(lengths)
    )
    hop = (last_length - first_length) / (last_count - first_count)
    span = first_length - (first_count - 1) * hop
    # Units precede frequency in (rows, units, frequency, time), and follow it if time comes first.
    return Layout(unit_axes[-1 if time_axis < unit_axes[0] else 0], time_axis, hop, span / 2, span)


def _correct_centers(runner: _TrialRunner, layouts: dict[str, Layout], length: int) -> dict[str, Layout]:
    """Replace each center that is further from the impulse responses' mean than their standard deviation."""
    timed = {name: layout for name, layout in layouts.items() if layout.time_axis is not None}
    if not timed:
        return layouts
    baseline, max_hop = runner.read(length), max(layout.hop for layout in timed.values())
    centers, weights = defaultdict(list), defaultdict(list)
    for number in range(IMPULSE_COUNT):
        index = length // 2 + round(number * max_hop / IMPULSE_COUNT)
        outputs = runner.read(length, index)
        for name, layout in timed.items():
            change = (outputs[name][0] - baseline[name][0]).double()
            energy = change.square().movedim(layout.time_axis or 0, 0).flatten(1).sum(1)
            energy *= energy >= MIN_RESPONSE_FRACTION * energy.max()
            centers[name].append(index + 0.5 - torch.arange(len(energy), dtype=torch.float64) * layout.hop)
            weights[name].append(energy / energy.sum())
    previous_centers: dict[tuple[float, float], float] = {}
    for name, layout in timed.items():
        center, weight = torch.cat(centers[name]), torch.cat(weights[name]) / IMPULSE_COUNT
        mean = float(center @ weight)  # NaN without a response, which keeps the expected center.
        tolerance = max(float((center - mean).square() @ weight) ** 0.5, 1)
        key, expected = (layout.hop, layout.span), layout.center
        if key in previous_centers:  # It has the frames of an earlier layer, unless it shifts them.
            expected, tolerance = previous_centers[key], max(tolerance, layout.hop)
        previous_centers[key] = round(mean) if abs(mean - expected) > tolerance else expected
        layouts[name] = replace(layout, center=previous_centers[key])
    return layouts
