"""The gated layers as one operation with a hand-written gradient, which is how the unmodified network trains.

It computes what `GatedLayer` does, with half the passes over memory that autograd makes.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from voxlens.zoo.onednn import linear


def _make_layer_input(x: Tensor, dilation: int, conditions: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Concatenate x[t - dilation], x[t] and c[t] to (B, T, 2C + conditions). Before the start, x is 0."""
    units = x.shape[2]
    extra = 0 if conditions is None else conditions.shape[2]
    inputs = x.new_empty(*x.shape[:2], 2 * units + extra, dtype=dtype)
    inputs[:, :dilation, :units] = 0
    inputs[:, dilation:, :units] = x[:, :-dilation]
    inputs[..., units : 2 * units] = x
    if conditions is not None:
        inputs[..., 2 * units :] = conditions
    return inputs


def _compute_weight_gradient(gradient: Tensor, inputs: Tensor, out: Tensor) -> None:
    """Write the sum over batch and time of gradient x inputs' to `out`."""
    torch.mm(gradient.flatten(0, 1).T, inputs.flatten(0, 1), out=out)


class GatedStack(torch.autograd.Function):
    """From the first layer's input (B, T, C) to the sum of all L layers' skip outputs (B, T, S).

    The weights have the type in which to multiply: `w_in` (L, 2C, 2C + conditions) gives filter and gate,
    and `w_out` (L, C + S, C) residual and skip. The residual stream and the sum keep the type of x.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        w_in: Tensor,
        b_in: Tensor,
        w_out: Tensor,
        b_out: Tensor,
        conditions: Tensor | None,
        dilations: Sequence[int],
    ) -> Tensor:
        units = x.shape[2]
        state = F.pad(x, (0, w_out.shape[1] - units))  # the stream, then the skip sum
        saved = []
        for n, dilation in enumerate(dilations):
            inputs = _make_layer_input(state[..., :units], dilation, conditions, w_in.dtype)
            f = linear(inputs, w_in[n, :units], b_in[n, :units], "tanh")
            g = linear(inputs, w_in[n, units:], b_in[n, units:], "sigmoid")
            state += linear(f * g, w_out[n], b_out[n])
            saved += [inputs, f, g]
        ctx.save_for_backward(w_in, w_out, *saved)
        ctx.dilations = dilations
        return state[..., units:]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_skips: Tensor) -> tuple[Tensor | None, ...]:
        w_in, w_out, *saved = ctx.saved_tensors
        units = w_out.shape[2]
        dw_in, dw_out = torch.empty_like(w_in), torch.empty_like(w_out)
        db_in, db_out = w_in.new_empty(w_in.shape[:2]), w_out.new_empty(w_out.shape[:2])
        back_in, back_out = w_in[..., : 2 * units].mT.contiguous(), w_out.mT.contiguous()
        d_state = F.pad(d_skips.to(w_in.dtype), (units, 0))
        dx = d_state[..., :units]
        da = dx.new_empty(*dx.shape[:2], 2 * units)  # filter and gate, before their non-linearities
        for n, dilation in reversed(list(enumerate(ctx.dilations))):
            inputs, f, g = saved[3 * n : 3 * n + 3]
            _compute_weight_gradient(d_state, f * g, dw_out[n])
            torch.sum(d_state, (0, 1), out=db_out[n])
            dz = linear(d_state, back_out[n])
            torch.ops.aten.tanh_backward(dz * g, f, grad_input=da[..., :units])
            torch.ops.aten.sigmoid_backward(dz.mul_(f), g, grad_input=da[..., units:])
            _compute_weight_gradient(da, inputs, dw_in[n])
            torch.sum(da, (0, 1), out=db_in[n])
            d_inputs = linear(da, back_in[n])
            dx += d_inputs[..., units:]
            dx[:, :-dilation] += d_inputs[:, dilation:, :units]
        return dx, dw_in, db_in, dw_out, db_out, None, None
