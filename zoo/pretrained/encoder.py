"""A pretrained speech encoder that accepts padded batches of waveforms of any length."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import batched, groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from voxlens.adapters import ArchitectureAdapter, FrameTiming, LayerSpec
from voxlens.core.contract import Tap
from voxlens.core.errors import VoxlensError
from voxlens.datamodules.batch import Batch
from voxlens.zoo.pretrained.outlets import TRACE_BATCH_SIZE, ForwardPass, TappedNetwork
from voxlens.zoo.pretrained.windows import FrameRange, Window, join_frames, split_into_windows

MAX_WINDOWS_PER_PASS = 4
"""One forward pass holds at most as much audio as this many full windows."""


class SpeechEncoder(TappedNetwork):
    """Computes for each row the values that it would have alone, independent of padding and other rows.

    Args:
        network: The transformers encoder, without a head.
        adapter: The adapter for its architecture.
        extractor: Its feature extractor.
        fill_window: Pad the audio with silence to a full window, if the model was trained that way.

    Attributes:
        window_size: The maximum number of samples in one window.
        output_timing: The frame timing of the network's output.
        coarsest: The timing with the longest hop, among the layers and the output.
    """

    def __init__(
        self, network: Any, adapter: ArchitectureAdapter, extractor: Any, fill_window: bool = True
    ) -> None:
        adapter.prepare_encoder(network)
        super().__init__(network, adapter.list_layers(network))
        self.adapter, self.extractor = adapter, extractor
        self.fill_window = fill_window and adapter.pads_to_window
        self.sample_rate: int = extractor.sampling_rate
        self.window_size = adapter.window_size
        self.output_timing = adapter.get_output_timing(network)
        self._timings = [
            *(layer.timing for layer in reversed(self.layers) if layer.timing),
            self.output_timing,
        ]
        self.coarsest_timing = max(self._timings, key=lambda timing: timing.hop)

    def forward(self, audio: Tensor, lengths: Sequence[int]) -> Tensor:
        """Return the (rows, frames, units) output for (rows, samples) `audio` with these `lengths`."""
        parts = []
        for window, states in self.encode_windows(audio, lengths):
            frame_range = window.get_frame_range(self.output_timing)
            parts.append((frame_range, states[frame_range.window_slice]))
        return join_frames(parts, len(audio))

    def encode_windows(self, audio: Tensor, lengths: Sequence[int]) -> list[tuple[Window, Tensor]]:
        """Return each window, in order, with the network's complete (frames, units) output for it."""
        waveforms = audio.detach().float().cpu().numpy()
        windows = [
            window
            for row, length in enumerate(lengths)
            for window in split_into_windows(row, length, self.window_size, self._timings)
        ]
        groups: list[tuple[Window, ...]] = []
        for length, members in groupby(sorted(windows, key=self._get_input_length), self._get_input_length):
            groups += batched(members, max(1, MAX_WINDOWS_PER_PASS * self.window_size // length))
        passes = [
            ForwardPass(partial(self._run_windows, waveforms, group), partial(self._get_frame_ranges, group))
            for group in groups
        ]
        outputs: dict[Window, Tensor] = {}
        for group, states in zip(groups, self.run_passes(passes, len(audio)), strict=True):
            outputs.update(zip(group, states, strict=True))
        return [(window, outputs[window]) for window in windows]

    def _get_input_length(self, window: Window) -> int:
        return (
            self.window_size
            if self.fill_window
            else max(window.stop - window.start, self.coarsest_timing.span)
        )

    def _run_windows(self, waveforms: np.ndarray, windows: Sequence[Window]) -> Tensor:
        """Run the network on `windows`, which all have the same input length."""
        length = self._get_input_length(windows[0])
        clips = [waveforms[window.row, window.start : window.stop] for window in windows]
        clips = [np.pad(clip, (0, length - len(clip))) for clip in clips]
        with torch.autocast("cpu", enabled=False):
            features = self.adapter.extract_features(self.extractor, clips)
        weight = next(self.network.parameters())
        features = features.to(device=weight.device, dtype=weight.dtype, non_blocking=True)
        return self.adapter.run_encoder(self.network, features, length)

    def run_trace(self) -> None:
        length = min(self.sample_rate, self.window_size)
        noise = np.random.default_rng(0).normal(0, 0.1, (TRACE_BATCH_SIZE, length)).astype(np.float32)
        self._run_windows(noise, [Window(row, 0, length, 0, None) for row in range(TRACE_BATCH_SIZE)])

    def check_sample_rate(self, sample_rate: int) -> None:
        """Raise a `VoxlensError` if `sample_rate` is not the model's."""
        if sample_rate != self.sample_rate:
            raise VoxlensError(
                f"This model reads audio at {self.sample_rate} Hz, not {sample_rate}. "
                f"Set --data.sample_rate to {self.sample_rate}."
            )

    def get_lengths(self, batch: Batch) -> list[int]:
        """Return the number of samples in each row of `batch`."""
        self.check_sample_rate(batch.sample_rate)
        return batch.mask.sum(1).tolist()

    def make_tap(self, layer: LayerSpec) -> Tap:
        return replace(
            layer.to_tap(self.sample_rate),
            module=self.outlets[layer.name],
            unit_axis=2,
            time_axis=1,
            lengths=partial(self._count_frames, layer.timing),
        )

    def _count_frames(self, timing: FrameTiming | None, batch: Batch) -> Tensor:
        """Return each row's frame count. A row that is too short for one layer has no frames in any."""
        lengths = self.get_lengths(batch)
        if timing is None:
            rows = [split_into_windows(0, length, self.window_size, self._timings) for length in lengths]
            return torch.tensor([self._get_pooled_range(windows[-1]).row_slice.stop for windows in rows])
        return torch.tensor(
            [timing.count_frames(length) if length >= self.coarsest_timing.span else 0 for length in lengths]
        )

    def _get_frame_ranges(self, windows: Sequence[Window], layer: LayerSpec) -> list[FrameRange]:
        if layer.timing is None:
            return [self._get_pooled_range(window) for window in windows]
        return [window.get_frame_range(layer.timing) for window in windows]

    def _get_pooled_range(self, window: Window) -> FrameRange:
        """Return the position of `window` in a layer that pools its frames, which takes at least two."""
        frame_count = self.coarsest_timing.count_frames(window.stop - window.start)
        return FrameRange(window.row, 0, int(frame_count > 1), round(window.output_start / self.window_size))
