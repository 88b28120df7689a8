"""The forward hook that replaces a layer's output."""

from collections.abc import Callable
from itertools import count
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from voxlens.callbacks.activations.layers import Layer
from voxlens.core.tensors import iterate_tensors

Transform = Callable[[Tensor], Tensor]
"""Maps a layer's (rows * time, bands * units) float64 output to a tensor of the same shape."""


def _transform_output(values: Tensor, layer: Layer, transform: Transform) -> Tensor:
    """Apply `transform` to a module's output, and return the result in the output's shape and type."""
    position_axes = [axis for axis in (layer.batch_axis, layer.time_axis) if axis is not None]
    band_axes = [axis for axis in range(values.ndim) if axis not in (*position_axes, layer.unit_axis)]
    order = [*position_axes, *band_axes, layer.unit_axis]
    permuted = values.permute(order)
    transformed = transform(permuted.reshape(-1, layer.bands * layer.units).double())
    result = torch.empty_like(values)
    result.permute(order).copy_(transformed.reshape(permuted.shape))
    return result


def make_intervention_hook(layer: Layer, transform: Transform, calls_per_pass: int) -> Callable[..., Any]:
    """Return a forward hook for `layer.module`, which runs `calls_per_pass` times in each forward pass."""
    call_counter = count()

    def replace_output(module: nn.Module, inputs: Any, output: Any) -> Any:
        if next(call_counter) % calls_per_pass != layer.call:
            return output
        values = next(tensor for tensor in iterate_tensors(output) if tensor.is_floating_point())
        if isinstance(output[0] if type(output) is tuple else output, PackedSequence):
            replacement = transform(values.double()).to(values)
        else:
            replacement = _transform_output(values, layer, transform)
        return apply_to_collection(
            output, Tensor, lambda tensor: replacement if tensor is values else tensor, allow_frozen=True
        )

    return replace_output
