"""Random initializations of a model, which the analyses use as controls."""

import inspect
from collections.abc import Callable
from functools import cached_property

import torch
from torch import nn

from voxlens.adapters import draw_random_weights
from voxlens.callbacks.activations.running import call_with_weights
from voxlens.callbacks.activations.state import (
    Weights,
    collect_weights,
    copy_weights,
    get_device,
    isolate_model_state,
    isolate_rng,
    snapshot_weights,
)
from voxlens.core.contract import HasUnrelated


class ControlWeights:
    """A model's initial weights, and reproducible draws of other random weights.

    Args:
        model: The analysed model. It is never modified.
        initial: Its weights at step 0, or random weights that stand for them. None if they are unknown.
        factory: Builds a newly initialized model. The default is the model's `analysis_unrelated`.
    """

    def __init__(
        self, model: nn.Module, initial: Weights | None = None, factory: Callable[[], nn.Module] | None = None
    ) -> None:
        self.model, self.initial, self.factory = model, initial, factory

    @cached_property
    def unrelated(self) -> Weights | None:
        """The first draw, or None if there is no factory and the model has no pretrained architecture."""
        return self._build_weights(0)

    def draw(self, index: int) -> Weights:
        """Return the draw with this `index`, which is 1 or more.

        If there is no factory, or it returns the same weights each time, the parameters are reset instead.
        """
        weights, first = self._build_weights(index), self.unrelated
        if weights and first and not all(torch.equal(weights[name], first[name]) for name in first):
            return weights
        return reset_weights(self.model, self.initial, index)

    def _build_weights(self, index: int) -> Weights | None:
        with isolate_rng(get_device(self.model), index):
            if self.factory is not None:
                return snapshot_weights(self.factory())
            if isinstance(self.model, HasUnrelated):
                build = self.model.analysis_unrelated
                arguments = {"seed": index} if "seed" in inspect.signature(build).parameters else {}
                return snapshot_weights(build(**arguments))
            weights = draw_random_weights(self.model)
        return weights and {**(self.initial or snapshot_weights(self.model)), **weights}


def reset_weights(model: nn.Module, reference: Weights | None, seed: int) -> Weights:
    """Return newly initialized weights for `model`, without modifying it.

    Each submodule's `reset_parameters` is applied to a copy of `reference`, or of the current weights. A
    parameter that no such method sets has its values shuffled.
    """

    def reset_modules() -> Weights:
        for module in model.modules():
            if callable(reset := getattr(module, "reset_parameters", None)):
                reset()
        return snapshot_weights(model)

    device = get_device(model)
    with isolate_model_state(model, device), isolate_rng(device, seed):
        weights = copy_weights(model, reference)
        for name, tensor in collect_weights(model).items():
            if isinstance(tensor, nn.Parameter):
                weights[name] = weights[name].flatten()[torch.randperm(tensor.numel())].reshape(tensor.shape)
        return call_with_weights(model, weights, reset_modules)
