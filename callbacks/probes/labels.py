"""Validation of a batch's labels and waveform, and interpolation of a track at given times."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from voxlens.callbacks.activations import HeldOutBatch
from voxlens.core.contract import Contents, Track
from voxlens.core.errors import VoxlensError

Values = Track | Tensor


def validate_values(values: Any, rows: int, name: str) -> Values:
    """Return `values` as CPU tensors, or raise `VoxlensError` unless they have `rows` rows."""
    is_track = isinstance(values, Track)
    try:
        tensor = torch.as_tensor(values.values if is_track else values).detach().cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise VoxlensError(f"{name} must be a Track or a tensor of numbers: {error}") from error
    if (
        not 0 < tensor.ndim - is_track < 3
        or len(tensor) != rows
        or not tensor.numel()
        or (is_track and values.hop <= 0)
    ):
        raise VoxlensError(
            f"{name} has the shape {tuple(tensor.shape)} for a batch of {rows}. Give a Track of "
            "(batch, time[, dimensions]) with a hop in seconds, or a tensor of (batch[, dimensions])."
        )
    return replace(values, values=tensor) if is_track else tensor


def count_samples(contents: Contents, waveform: Track) -> list[int]:
    """Return each row's number of samples before its padding."""
    rows, size = waveform.values.shape
    if contents.lengths is None:
        return [size] * rows
    return (
        ((contents.lengths.double() - waveform.offset) / waveform.hop).round().clamp(0, size).long().tolist()
    )


def normalize_contents(item: HeldOutBatch) -> Contents:
    """Return the batch's contents, with float64 lengths and a float32 waveform that is zero in padding."""
    contents, rows = item.contents, len(item.utterances)
    labels = {
        name: validate_values(values, rows, f"The label {name!r}") for name, values in contents.labels.items()
    }
    lengths = None if contents.lengths is None else torch.as_tensor(contents.lengths).double()
    if (waveform := contents.waveform) is None:
        return replace(contents, lengths=lengths, labels=labels)
    if not isinstance(waveform, Track):
        raise VoxlensError("Give the waveform as Track(samples, hop=1 / sample_rate).")
    samples = torch.as_tensor(waveform.values).detach().float()
    if (
        len(samples) != rows
        or samples.ndim < 2
        or samples[0].numel() not in samples.shape[1:]
        or waveform.hop >= 1
    ):
        raise VoxlensError(
            f"The waveform has the shape {tuple(samples.shape)} and a hop of {waveform.hop} s. "
            f"Give one channel as Track(({rows}, samples), hop=1 / sample_rate)."
        )
    samples = samples.reshape(rows, -1)
    if lengths is None:
        lengths = waveform.offset + item.unpadded_fractions * samples.shape[1] * waveform.hop
    contents = replace(contents, lengths=lengths, labels=labels)
    counts = count_samples(contents, replace(waveform, values=samples))
    if min(counts) < samples.shape[1]:
        samples = torch.where(torch.arange(samples.shape[1]) < torch.tensor(counts)[:, None], samples, 0)
    return replace(contents, waveform=replace(waveform, values=samples))


def interpolate_track(
    track: Track, row: Tensor, times: Tensor, lengths: Tensor | None, discrete: bool
) -> Tensor:
    """Return the (rows, dimensions) values of a track's batch rows at `times`, NaN where it has none.

    Classes come from the nearest position. Other values are interpolated where both neighbours have one.
    """
    values = track.values.reshape(*track.values.shape[:2], -1)
    position = ((times - track.offset) / track.hop).round(decimals=4)
    size = torch.full_like(position, values.shape[1])
    if lengths is not None:
        size = size.minimum(((lengths[row] - track.offset) / track.hop - 0.05).ceil())

    def read(index: Tensor) -> Tensor:
        inside = (index >= 0) & (index < size)
        return torch.where(inside[:, None], values[row, (index * inside).long()].double(), torch.nan)

    nearest = read((position + 0.5).floor())
    if discrete:
        return nearest
    between = read(position.floor()).lerp(read(position.ceil()), position.frac().abs()[:, None])
    return torch.where(between.isfinite(), between, nearest)
