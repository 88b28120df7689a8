"""A tapped layer, and its output for one batch with the axes in a standard order."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from voxlens.callbacks.activations.heldout import HeldOutBatch, infer_unpadded_fractions
from voxlens.core.contract import Tap
from voxlens.core.errors import VoxlensError
from voxlens.core.tensors import iterate_tensors, unpack_output


@dataclass(frozen=True)
class Layer:
    """One call of a tapped module. The second call of `relu` is the layer `relu#2`.

    A recurrent module `rnn` with three layers gives `rnn.l0`, `rnn.l1` and, for its own output, `rnn`.
    """

    name: str
    tap: Tap
    module: nn.Module
    call: int
    batch_axis: int | None
    time_axis: int | None
    unit_axis: int
    units: int
    bands: int
    """The size of the remaining axes, such as frequency; 1 where there are none."""
    positions: int
    """The size of the time axis in the surveyed batch."""
    row_size: float
    """The number of input values in one row of that batch."""
    depth: int | None = None
    """In a stacked recurrent module, the number of layers that compute this output; None for all."""
    length_source: nn.Embedding | int | None = None
    """The source of its lengths if that is not the main input, as in a decoder: the embedding of its tokens,
    or the index of its input sequence among the batch's tensors."""

    @property
    def is_timed(self) -> bool:
        """Whether its positions have known times."""
        return self.time_axis is not None and self.tap.hop is not None

    def make_activation(self, output: Any, item: HeldOutBatch, tokens: Tensor | None = None) -> "Activation":
        """Reorder the axes of the module's `output` for `item`, without a copy if possible.

        `tokens` is each row's number of tokens, for a layer that follows an embedding.
        """
        values, lengths = unpack_output(output)
        assert values is not None
        axes = (self.batch_axis, self.time_axis, self.unit_axis)
        band_axes = [axis for axis in range(values.ndim) if axis not in axes]
        rows, time, units = (1 if axis is None else values.shape[axis] for axis in axes)
        if (rows, units, values.numel()) != (len(item.folds), self.units, rows * time * self.bands * units):
            raise VoxlensError(
                f"Layer {self.name} had {self.units} units in the first batch, and now has the shape "
                f"{tuple(values.shape)} for {len(item.folds)} rows. State its axes in a Tap."
            )
        order = [axis for axis in (*axes[:2], *band_axes, axes[2]) if axis is not None]
        values = values.permute(order).reshape(rows, time, self.bands, units)
        if lengths is None:
            lengths = self._compute_lengths(item, time) if tokens is None else tokens.clamp(max=time)
        return Activation(self, item, values.cpu() if values.is_mps else values, lengths)

    def estimate_sample_count(self, item: HeldOutBatch) -> float:
        """Estimate the number of unpadded positions for `item`, counting each band."""
        if self.time_axis is None:
            return len(item.folds)
        tap_lengths = self.get_tap_lengths(item)
        if tap_lengths is not None:
            return float(tap_lengths.sum()) * self.bands
        if self.length_source is not None:
            return self.positions * len(item.folds) * self.bands
        if self.tap.hop is not None and item.contents.lengths is not None:
            return float(item.durations.sum()) / self.tap.hop * self.bands
        return (
            self.positions * item.row_size / self.row_size * float(item.unpadded_fractions.sum()) * self.bands
        )

    def get_tap_lengths(self, item: HeldOutBatch) -> Tensor | None:
        """Return the number of unpadded positions in each row, if the tap defines `lengths`."""
        lengths = self.tap.lengths and self.tap.lengths(item.data)
        return None if lengths is None else torch.as_tensor(lengths).long().cpu()

    def _compute_lengths(self, item: HeldOutBatch, time: int) -> Tensor:
        if self.time_axis is None:
            return torch.ones_like(item.folds)
        tap_lengths = self.get_tap_lengths(item)
        if tap_lengths is not None:
            return tap_lengths.clamp(0, time)
        if isinstance(self.length_source, int):
            return (
                (infer_unpadded_fractions(list(iterate_tensors(item.data))[self.length_source]) * time)
                .round()
                .long()
            )
        if self.tap.hop is None or item.contents.lengths is None:
            return (
                (item.unpadded_fractions * time).round().long().maximum(item.unpadded_fractions > 0)
            )  # A pooled layer has one.
        # The margin absorbs the rounding of lengths that were given in float32.
        return ((item.durations - self.tap.offset) / self.tap.hop - 0.05).ceil().long().clamp(0, time)


@dataclass
class Activation:
    """A layer's output for one held-out batch."""

    layer: Layer
    batch: HeldOutBatch
    values: Tensor
    """(rows, time, bands, units). A view of the model's output: copy it to store it, and never modify it."""
    lengths: Tensor
    """(rows,) on the CPU: the number of unpadded positions in each row."""


def run_lower_layers(rnn: nn.RNNBase, depth: int, inputs: Any, hx: Any = None) -> Any:
    """Compute the output of the first `depth` layers of `rnn`, which torch does not return."""
    rnn_class = next(rnn_class for rnn_class in (nn.LSTM, nn.GRU, nn.RNN) if isinstance(rnn, rnn_class))
    names = [
        "bias",
        "batch_first",
        "bidirectional",
        *{nn.LSTM: ["proj_size"], nn.RNN: ["nonlinearity"]}.get(rnn_class, []),
    ]
    options = {name: getattr(rnn, name) for name in names}
    truncated = rnn_class(rnn.input_size, rnn.hidden_size, depth, device="meta", **options)
    weights = {name: getattr(rnn, name) for name, _ in truncated.named_parameters()}
    state_count = depth * (1 + rnn.bidirectional)
    if hx is not None:
        hx = hx[:state_count] if isinstance(hx, Tensor) else tuple(part[:state_count] for part in hx)
    return functional_call(truncated.eval(), weights, (inputs, hx))
