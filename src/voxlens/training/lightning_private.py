"""The private Lightning names that the training loop uses. A test fails if one is removed."""

from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor


def disable_signal_handling(trainer: Trainer) -> None:
    """Disable Lightning's SIGTERM handler, which can hang by running a collective inside the handler.

    It also broadcasts a flag before every batch, which synchronizes the GPU.
    """
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]


def redirect_logs(trainer: Trainer, receive: Callable[[dict[str, Any]], None]) -> None:
    """Send the values of `self.log` to `receive` in place of the loggers."""
    connector = trainer._logger_connector
    connector.log_metrics = lambda metrics, step=None: receive(metrics)  # type: ignore[method-assign]


def call_before_each_batch(trainer: Trainer, action: Callable[[Any], None]) -> None:
    """Call `action` with the epoch's batch iterator, before each batch is read. No hook comes that early."""
    loop = trainer.fit_loop.epoch_loop
    advance = loop.advance

    def act_and_advance(batches: Any) -> None:
        action(batches)
        advance(batches)

    loop.advance = act_and_advance  # type: ignore[method-assign, assignment]


def set_step(trainer: Trainer, step: int) -> None:
    """Set `trainer.global_step`, for both automatic and manual optimization."""
    loop = trainer.fit_loop.epoch_loop
    loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
    loop.manual_optimization.optim_step_progress.total.completed = step


def set_progress(trainer: Trainer, epoch: int, batches: int) -> None:
    """Set the number of epochs and batches that preceded a new loop."""
    trainer.fit_loop.epoch_progress.increment_by(epoch)
    trainer.fit_loop.epoch_loop.batch_progress.total.increment_by(batches)
    trainer.fit_loop.epoch_loop._batches_that_stepped = trainer.global_step


def skip_in_epoch(trainer: Trainer, batches: Any, count: int) -> None:
    """Mark `count` batches of this epoch as done. `batches` comes from `call_before_each_batch`."""
    trainer.fit_loop.epoch_loop.batch_progress.current.increment_by(count)
    batches.fetched += count


def _iter_logged_results(trainer: Trainer) -> Iterator[tuple[str, Any]]:
    return ((key, entry) for key, entry in trainer.fit_loop.epoch_loop._results.items() if entry.is_tensor)


def clear_step_values(trainer: Trainer) -> None:
    """Clear the cached step values, which Lightning would log again at every later step of the epoch."""
    for _, entry in _iter_logged_results(trainer):
        entry._forward_cache = None


def get_epoch_totals(trainer: Trainer) -> dict[str, tuple[Tensor, Tensor | int]]:
    """Return the running total and weight of each key of `self.log(on_epoch=True)`."""
    return {
        key: (entry.value, getattr(entry, "cumulated_batch_size", 0))
        for key, entry in _iter_logged_results(trainer)
        if entry.meta.on_epoch
    }


def add_epoch_totals(trainer: Trainer, totals: dict[str, tuple[Tensor, Tensor | int]]) -> None:
    """Add each of `totals` whose key has been logged to the epoch's total, and remove it from `totals`."""
    for key, entry in _iter_logged_results(trainer):
        if key in totals:
            total, weight = totals.pop(key)
            extreme = entry.meta.is_max_reduction or entry.meta.is_min_reduction
            entry.value = entry.meta.reduce_fx(entry.value, total) if extreme else entry.value + total
            if entry.meta.is_mean_reduction:
                entry.cumulated_batch_size = entry.cumulated_batch_size + weight
