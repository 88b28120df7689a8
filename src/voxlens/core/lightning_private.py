"""The private Lightning name that the callbacks use. A test fails if it is removed."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer


def get_validation_loader_factory(trainer: Trainer) -> Callable[[], Any] | None:
    """Return a function that gives the user's validation loaders, without distributed samplers."""
    loop = trainer.fit_loop.epoch_loop.val_loop if trainer.state.fn == "fit" else trainer.validate_loop
    return loop._data_source.dataloader if loop._data_source.is_defined() else None
