"""`--compile`: torch.compile for the training steps, and for nothing else."""

from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn


def iter_networks(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost submodules that have parameters and a `forward`."""
    for child in module.children():
        if type(child).forward is nn.Module.forward:  # A list, or another container.
            yield from iter_networks(child)
        elif next(child.parameters(), None) is not None:
            yield child


class CompileCallback(Callback):
    """Compiles training steps. Validation and analyses run eagerly, so hooks fire and nothing recompiles."""

    def __init__(self) -> None:
        self._in_step = False
        self._wrapped_networks: list[nn.Module] = []

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._wrapped_networks = [
            network for network in iter_networks(pl_module) if "forward" not in vars(network)
        ]
        for network in self._wrapped_networks:
            network.forward = self._wrap_forward(network.forward)

    def _wrap_forward(self, eager: Callable[..., Any]) -> Callable[..., Any]:
        compiled = torch.compile(eager)

        @wraps(eager)
        def forward(*args: Any, **kwargs: Any) -> Any:
            return (compiled if self._in_step and torch.is_grad_enabled() else eager)(*args, **kwargs)

        return forward

    def on_train_batch_start(self, *args: Any, **kwargs: Any) -> None:
        self._in_step = True

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._in_step = False

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        while self._wrapped_networks:
            del self._wrapped_networks.pop().forward

    on_exception = on_train_end
