"""A learning-rate schedule that depends on the step alone, so a resumed or lengthened run follows it."""

import inspect
import math

from lightning.pytorch import LightningModule
from torch.optim import Optimizer

from voxlens.core.errors import VoxlensError

Decay = tuple[int, int] | None
"""The steps between which the rate falls."""
MIN_RATE_FACTOR = 0.02


def check_schedule(lr: float, warmup: int, decay: Decay) -> None:
    """Raise VoxlensError if the learning rate, warm-up or decay is out of range."""
    if not (0 <= lr < math.inf and warmup >= 0 and (decay is None or 0 <= decay[0] < decay[1])):
        raise VoxlensError(
            f"model.lr={lr}, model.warmup={warmup} or model.decay={decay} is invalid. The first two can't be "
            "negative, and decay takes two rising steps, such as [400, 1000]."
        )


def get_decay(module: LightningModule) -> Decay:
    """Return the module's `decay` hyperparameter if it follows this schedule, and otherwise None."""
    classes = [cls for cls in type(module).__mro__ if issubclass(cls, LightningModule)]
    parameters = [inspect.signature(cls.__init__).parameters.get("decay") for cls in classes]
    uses_schedule = any(parameter and parameter.annotation == Decay for parameter in parameters)
    return module.hparams.get("decay") if uses_schedule else None


def scale_decay(decay: tuple[int, int], step_count: int) -> tuple[int, int]:
    """Scale `decay` so that it ends at `step_count`."""
    return decay[0] * step_count // decay[1], step_count


def get_rate_factor(step: int, warmup: int, decay: Decay) -> float:
    """Return the rate's multiplier: a linear warm-up, then 1, then a linear decay to `MIN_RATE_FACTOR`."""
    warmup_factor = (step + 1) / (warmup + 1)
    decay_factor = (decay[1] - step) / (decay[1] - decay[0]) if decay else 1.0
    return min(1.0, warmup_factor, max(decay_factor, MIN_RATE_FACTOR))


def set_learning_rate(optimizer: Optimizer, step: int, warmup: int, decay: Decay) -> None:
    """Set every parameter group's learning rate for `step`."""
    for group in optimizer.param_groups:
        group["lr"] = optimizer.defaults["lr"] * get_rate_factor(step, warmup, decay)
