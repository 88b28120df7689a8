"""Detection of averaged weights (EMA or SWA) held by the model or a callback."""

import re
from collections.abc import Collection, Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from voxlens.callbacks.activations.state import Weights, collect_weights
from voxlens.core.tensors import view_bytes

EMA_PATTERN = re.compile(r"(?<![a-z])ema(?![a-z])", re.IGNORECASE)
"""A name such as `ema` or `net_ema` distinguishes an average from a teacher or a frozen reference."""


def _find_averages(members: Iterable[tuple[str, object]]) -> Iterator[nn.Module]:
    """Yield the averaged networks in `members`, recursively, once averaging has begun."""
    for name, member in members:
        if isinstance(member, AveragedModel):
            yield from [member.module] if member.n_averaged else []
        elif isinstance(member, nn.Module):
            nested = list(_find_averages(member.named_children()))
            if nested or not EMA_PATTERN.search(name):
                yield from nested
            else:  # A wrapper keeps its copy as `module`.
                yield dict(member.named_children()).get("module", member)


def _get_shapes(module: nn.Module) -> list[tuple[str, torch.Size]]:
    return [(name, parameter.shape) for name, parameter in module.named_parameters()]


def _compute_distance(first: nn.Module, second: nn.Module) -> float:
    pairs = zip(first.parameters(), second.parameters(), strict=True)
    return sum(float(torch.dist(a.detach(), b.detach().to(a))) for a, b in pairs)


def find_averaged_weights(
    model: nn.Module, callbacks: Iterable[object], tapped: Collection[nn.Module]
) -> Weights | None:
    """Return the model's weights with each averaged submodule replaced by its average, or None.

    An average that contains a tapped module is skipped, since it is measured under its own name.
    """
    members = [*model.named_children(), *(pair for callback in callbacks for pair in vars(callback).items())]
    copies = list(_find_averages(members))
    copied = {module for copy in copies for module in copy.modules()}
    averaged: dict[str, Tensor] = {}
    for copy in copies:
        if not (shapes := _get_shapes(copy)) or not set(copy.modules()).isdisjoint(tapped):
            continue
        candidates = {
            path: m for path, m in model.named_modules() if m not in copied and _get_shapes(m) == shapes
        }
        if candidates:
            path = min(
                candidates,
                key=lambda path: _compute_distance(candidates[path], copy) if len(candidates) > 1 else 0,
            )
            averaged |= {f"{path}.{name}".lstrip("."): value for name, value in collect_weights(copy).items()}
    return collect_weights(model) | averaged if averaged else None


def compute_checksum(model: nn.Module, weights: Weights | None = None) -> list[int]:
    """Return a device-independent checksum of each parameter."""
    values = ((weights or {}).get(name, parameter) for name, parameter in model.named_parameters())
    return [int(view_bytes(value).sum(dtype=torch.long)) for value in values]
