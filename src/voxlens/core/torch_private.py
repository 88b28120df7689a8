"""The private torch names that voxlens uses. A test fails if one is removed."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
"""Whether `apply_onednn_linear` works. Unlike MKL, it uses AVX-512 on any processor that has it."""


def apply_onednn_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = "none"
) -> Tensor:
    """Compute activation(x weight' + bias) on a CPU, without a gradient or autocast."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, activation, [], "")


def has_onednn_bfloat16() -> bool:
    """Return whether `apply_onednn_linear` supports bfloat16."""
    return ONEDNN and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def has_native_bfloat16() -> bool:
    """Return whether the CPU multiplies bfloat16 natively."""
    return torch.cpu._is_avx512_bf16_supported()


def has_fused_unscaling(optimizer: Optimizer) -> bool:
    """Return whether the optimizer removes a float16 loss scale itself, as fused optimizers do."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def has_hooks(module: nn.Module) -> bool:
    """Return whether calling the module would run any hook, its own or a global one."""
    global_state: Any = nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or global_state._global_forward_hooks
        or global_state._global_forward_pre_hooks
        or global_state._global_backward_hooks
        or global_state._global_backward_pre_hooks
    )
