"""Splitting a padded batch into unpadded windows, and joining their outputs into one batch again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from voxlens.adapters import FrameTiming

MIN_WINDOW_DIVISOR = 6
"""The last window of a row is extended backward to at least the window size divided by this."""


class FrameRange(NamedTuple):
    """Positions [start, stop) of a window's output, which begin at `row_offset` in `row` of the batch."""

    row: int
    start: int
    stop: int
    row_offset: int

    @property
    def window_slice(self) -> slice:
        return slice(self.start, self.stop)

    @property
    def row_slice(self) -> slice:
        return slice(self.row_offset, self.row_offset + self.stop - self.start)


@dataclass(frozen=True)
class Window:
    """Samples [start, stop) of a row, which the network reads in one forward pass.

    Attributes:
        output_start: The first sample whose frames are used. Earlier samples are only context.
        output_stop: The `output_start` of the next window, or None in the last window of a row.
    """

    row: int
    start: int
    stop: int
    output_start: int
    output_stop: int | None

    def get_frame_range(self, timing: FrameTiming) -> FrameRange:
        """Return the frames that this window contributes to a layer with `timing`."""
        if self.output_stop is None:
            stop = timing.count_frames(self.stop - self.start)
        else:
            stop = (self.output_stop - self.start) // timing.hop
        start = (self.output_start - self.start) // timing.hop
        return FrameRange(self.row, start, stop, self.output_start // timing.hop)


def split_into_windows(
    row: int, sample_count: int, window_size: int, timings: Sequence[FrameTiming]
) -> list[Window]:
    """Split a row into windows of about `window_size` samples, with contiguous frames in all `timings`."""
    coarsest = max(timings, key=lambda timing: timing.hop)
    hop = coarsest.hop
    stride = window_size // hop * hop
    overlap = max(0, *(timing.span - timing.hop for timing in timings))
    starts = range(0, (max(coarsest.count_frames(sample_count), 1) - 1) * hop + 1, stride)
    windows = [Window(row, start, start + stride + overlap, start, start + stride) for start in starts[:-1]]
    last_start = max(0, min(starts[-1], (sample_count - stride // MIN_WINDOW_DIVISOR) // hop * hop))
    return [*windows, Window(row, last_start, sample_count, starts[-1], None)]


def join_frames(parts: Sequence[tuple[FrameRange, Tensor]], row_count: int) -> Tensor:
    """Join each range's (time, units) values into a zero-padded (row_count, time, units) tensor."""
    frame_count = max(frame_range.row_slice.stop for frame_range, _ in parts)
    first_values = parts[0][1]
    joined = first_values.new_zeros(row_count, max(frame_count, 1), first_values.shape[1])
    for frame_range, values in parts:
        joined[frame_range.row, frame_range.row_slice] = values
    return joined
