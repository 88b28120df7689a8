"""The default scorer for erasure: the loss of the model's validation step."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from voxlens.callbacks.activations.state import override_attributes
from voxlens.core.errors import VoxlensError
from voxlens.core.measures import Measure
from voxlens.core.scoring import Scorer

LOSS_KEYS = ("val/loss", "val_loss", "loss")
REMEDY = "Give it a method `analysis_scorer(data)` that returns a voxlens.core.scoring.Scorer."


def build_validation_scorer(model: nn.Module) -> Scorer:
    """Return a scorer of the loss that `validation_step` logs or returns, averaged over utterances."""
    name = type(model).__name__

    def compute_error(batch: Any) -> tuple[float, float]:
        logged: dict[str, Any] = {}
        overrides = {
            "log": lambda name, value, *_, **__: logged.update({name: value}),
            "log_dict": lambda dictionary, *_, **__: logged.update(dictionary),
        }
        try:
            step: Any = model.validation_step
            with override_attributes(model, **overrides):
                # Lightning allows a step to omit the batch index.
                returned = step(batch) if len(inspect.signature(step).parameters) == 1 else step(batch, 0)
        except (AttributeError, RuntimeError, TypeError) as error:
            raise VoxlensError(f"Erasure can't run {name}'s validation_step ({error}). {REMEDY}") from error
        outputs = {**(returned if isinstance(returned, Mapping) else {"loss": returned}), **logged}
        losses = [outputs[key] for key in LOSS_KEYS if isinstance(outputs.get(key), Tensor | float)]
        if not losses:
            raise VoxlensError(
                f"{name} logs no {' or '.join(LOSS_KEYS[:2])} for erasure to measure. {REMEDY}"
            )
        return float(torch.as_tensor(losses[0]).mean()), 1.0

    method = "The model's validation loss, averaged over utterances."
    return Scorer(
        Measure("val_loss", "Validation loss", kind="loss", better="lower", method=method), compute_error
    )
