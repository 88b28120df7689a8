"""Faster CPU implementations of `linear` and `tanh`.

Matrix products go through oneDNN on x86, where torch's default (MKL) halves AMD's float32 speed.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from voxlens.core.torch_private import ONEDNN, apply_onednn_linear, has_onednn_bfloat16

ONEDNN_DTYPES = {torch.float32: ONEDNN, torch.bfloat16: has_onednn_bfloat16()}


def get_compute_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype of a matrix product with `x`: autocast's, if it is enabled."""
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: Literal["none", "tanh", "sigmoid"] = "none",
) -> Tensor:
    """Return activation(x weight' + bias), for x (..., in) and weight (out, in)."""
    # The oneDNN operator has no gradient, and ignores autocast.
    is_supported = not torch.is_grad_enabled() and get_compute_dtype(x) == x.dtype == weight.dtype
    if is_supported and x.is_cpu and ONEDNN_DTYPES.get(x.dtype):
        return apply_onednn_linear(x, weight, bias, activation)
    y = F.linear(x, weight, bias)
    return y if activation == "none" else getattr(y, activation + "_")()


def tanh(x: Tensor) -> Tensor:
    """Return the hyperbolic tangent. In float32 on a CPU it uses the sigmoid, which is five times faster."""
    return (2 * x).sigmoid_().sub(0.5).mul_(2) if x.is_cpu and x.dtype == torch.float32 else x.tanh()


class Linear(nn.Linear):
    """An `nn.Linear` that multiplies with `linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


@contextmanager
def use_onednn_linear(network: nn.Module) -> Iterator[None]:
    """Temporarily make each `nn.Linear` of `network` a `Linear`. Only the rounding changes."""
    layers = [layer for layer in network.modules() if type(layer) is nn.Linear]
    for layer in layers:
        layer.__class__ = Linear
    try:
        yield
    finally:
        for layer in layers:
            layer.__class__ = nn.Linear
