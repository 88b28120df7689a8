"""The measurement schedule of a live callback."""

import math

from lightning.pytorch import Trainer

DEFAULT_MEASUREMENT_COUNT = 20


def is_instance_by_name(instance: object, *class_names: str) -> bool:
    """Check `isinstance` by name, since `lightning.pytorch` and `pytorch_lightning` have separate classes."""
    return any(cls.__name__ in class_names for cls in type(instance).__mro__)


def is_due(step: int, every: int | None, total: float, may_stop_early: bool) -> bool:
    """Return whether `step` is scheduled, in a run of at most `total` updates."""
    if every is not None:
        return every > 0 and step % every == 0
    fixed_interval = max(1, int(total // DEFAULT_MEASUREMENT_COUNT)) if math.isfinite(total) else math.inf
    # Where the end is unknown, gaps widen as the run goes on: 8, 16, 24, 32, 48, 64, 96 and so on.
    growing_interval = max(8, 2 ** (step.bit_length() - 2))
    is_end_unknown = may_stop_early or fixed_interval == math.inf
    return step % (min(fixed_interval, growing_interval) if is_end_unknown else fixed_interval) == 0


def is_due_in_run(trainer: Trainer, step: int, every: int | None, stride: int) -> bool:
    """Return `is_due` for the trainer's run, in which an update increases `global_step` by `stride`."""
    total = math.inf
    if (trainer.max_epochs or 0) > 0 and math.isfinite(trainer.num_training_batches):
        total = (trainer.max_epochs or 0) * math.ceil(
            trainer.num_training_batches / trainer.accumulate_grad_batches
        )
    if trainer.max_steps > 0:
        total = min(total, trainer.max_steps / stride)
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    may_stop_early = any(is_instance_by_name(callback, "EarlyStopping", "Timer") for callback in callbacks)
    return is_due(step, every, total, may_stop_early)


def is_last_update(trainer: Trainer, global_step: int) -> bool:
    """Return whether the update that reaches `global_step` is the last of the run."""
    last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
    return 0 < trainer.max_steps <= global_step or (last_epoch and trainer.is_last_batch)


def get_planned_step_count(trainer: Trainer) -> int | None:
    """Return `max_steps` or else Lightning's estimate of the run's length, or None if that is unknown."""
    count = trainer.max_steps if trainer.max_steps > 0 else trainer.estimated_stepping_batches
    return int(count) if 0 < count < math.inf else None
