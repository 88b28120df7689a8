"""Context managers that save and restore module attributes, RNG state and precision settings."""

import random
import sys
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from voxlens.core.errors import VoxlensError

Weights = Mapping[str, Tensor]
"""Parameters and buffers by name."""

# An unusual seed, so that an unrelated network never equals the run's initial weights.
SEED = 2_718_281_829


def collect_weights(model: nn.Module) -> dict[str, Tensor]:
    """Return the model's parameters and buffers by name. Tied weights appear once."""
    named_tensors = dict(chain(model.named_parameters(), model.named_buffers()))
    if lazy_names := [name for name, tensor in named_tensors.items() if nn.parameter.is_lazy(tensor)]:
        raise VoxlensError(
            f"{lazy_names[0]} has no value yet. Run one batch through the model before training."
        )
    return named_tensors


def get_device(model: nn.Module) -> torch.device:
    """Return the device of the model's parameters, or the CPU if it has none."""
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))


def snapshot_weights(model: nn.Module) -> dict[str, Tensor]:
    """Return a CPU copy of every parameter and buffer."""
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in collect_weights(model).items()}


def copy_weights(
    model: nn.Module, weights: Weights | None, share_parameters: bool = False
) -> dict[str, Tensor]:
    """Return writable copies of `weights`, or of the model's current weights, on the model's device.

    With `share_parameters`, parameters that have the right device and dtype are not copied.
    """
    parameters = dict(model.named_parameters())
    copies = {}
    for name, current in collect_weights(model).items():
        source = current if weights is None else weights.get(name)
        if source is None or source.shape != current.shape:
            if name in parameters:
                raise VoxlensError(
                    f"The weights to compare with have no {name} of shape {tuple(current.shape)}. "
                    f"They must come from the same {type(model).__name__}, with adapters and pruning "
                    "already applied."
                )
            source = current  # A cache, such as a position table, that has grown since.
        if (
            share_parameters
            and name in parameters
            and (source.device, source.dtype) == (current.device, current.dtype)
        ):
            copies[name] = source.detach()
        else:
            copies[name] = torch.empty_like(current, requires_grad=False).copy_(source.detach())
    return copies


@contextmanager
def override_attributes(owner: object, **values: Any) -> Iterator[None]:
    """Set instance attributes of `owner`, and afterwards restore or delete them."""
    attributes = vars(owner)
    previous = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            del attributes[name]
        attributes.update(previous)


@contextmanager
def isolate_rng(device: torch.device, seed_offset: int = 0) -> Iterator[None]:
    """Seed the torch, NumPy and Python generators, and restore their states on exit."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    cuda_devices = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=cuda_devices):
        try:
            random.seed(SEED + seed_offset)
            np.random.seed(SEED + seed_offset)
            torch.default_generator.manual_seed(SEED + seed_offset)
            if cuda_devices:
                with torch.cuda.device(device):
                    torch.cuda.manual_seed(SEED + seed_offset)
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


@contextmanager
def use_full_precision(device: torch.device) -> Iterator[None]:
    """Disable autocast, and TF32 and bfloat16 in float32 products."""
    backends: Any = torch.backends
    settings = [backends.mkldnn.matmul, backends.mkldnn.conv, backends.cuda.matmul]
    if device.type == "cuda":
        settings += [backends.cudnn.conv, backends.cudnn.rnn]
    lowered = [(s, s.fp32_precision) for s in settings if s.fp32_precision in ("tf32", "bf16")]
    with ExitStack() as stack:
        for setting, previous in lowered:
            stack.callback(setattr, setting, "fp32_precision", previous)
        # torch has legacy flags too, and refuses to read them while they disagree with the newer ones.
        with suppress(RuntimeError):
            if (matmul := torch.get_float32_matmul_precision()) != "highest":
                stack.callback(torch.set_float32_matmul_precision, matmul)
                torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            if device.type == "cuda" and backends.cudnn.allow_tf32:
                stack.callback(setattr, backends.cudnn, "allow_tf32", True)
                backends.cudnn.allow_tf32 = False
        for setting, _ in lowered:
            setting.fp32_precision = "ieee"
        if torch.amp.is_autocast_available(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        yield


@contextmanager
def isolate_model_state(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Evaluate deterministically in full precision, then restore module attributes and RNG states."""
    attributes = [(vars(module), dict(vars(module))) for module in model.modules()]
    # A module's hooks too: transformers installs some on first use, and records that in an attribute.
    hooks = [value for current, _ in attributes for value in current.values() if type(value) is OrderedDict]
    attributes += [(current, dict(current)) for current in hooks]
    with ExitStack() as stack:
        stack.enter_context(isolate_rng(device))
        stack.enter_context(use_full_precision(device))
        stack.enter_context(torch.no_grad())
        if "torch._dynamo" in sys.modules:  # Compiled code would skip the hooks.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        # The fused transformer path hands nested tensors to the hooks.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            for module in model.modules():
                module.training = False  # Not eval(), in which some LoRA layers rewrite their weights.
            yield
        finally:
            for current, previous in attributes:
                current.clear()
                current.update(previous)
