"""Tracks the loop's position, so that a resumed run is identical to an uninterrupted one."""

import random
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader, move_data_to_device
from lightning_utilities import apply_to_collection
from torch import Tensor
from torchmetrics import Metric

from voxlens.training import lightning_private
from voxlens.zoo.distributed import gather_objects

State = dict[str, Any]


class ExactResume(Callback):
    """Makes `global_step` count updates, and keeps the loop's position in checkpoints.

    It must be the first callback. Lightning's own record of the position is not used, since it depends on
    the hook that saved it, and a resumed epoch then misses its scheduler steps.

    Args:
        seed: On voxlens's data, the global generators are seeded from this before each batch, so that
            dropout resumes exactly too. None on the user's own data, where they are not reseeded.
        on_batch_boundary: Called when the last batch's validation, schedulers and epoch hooks are done and
            the next batch has not been read. Its second argument is false while gradients are accumulating.
    """

    def __init__(self, seed: int | None, on_batch_boundary: Callable[[Trainer, bool], None]) -> None:
        self.seed, self.on_batch_boundary = seed, on_batch_boundary
        self.epoch = self.in_epoch = self.batches = 0
        """Completed epochs, batches in the current epoch, and total batches."""
        self._resumed_position: State | None = None
        self._totals: State = {}
        self._before_hooks: State | None = None
        self._end_state: State | None = None

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: State) -> None:
        end_state = self._end_state or {"gathered": self._collect_rank_state(trainer)}
        saved = checkpoint["state_dict"]
        checkpoint["position"] = {
            "epoch": self.epoch,
            "in_epoch": self.in_epoch,
            "batches": self.batches,
            "accumulated": trainer.accumulate_grad_batches,
            "ranks": gather_objects(trainer, end_state["gathered"]),
        }
        if snapshot := end_state.get("before_hooks"):
            weights = snapshot["weights"].items()
            changed = {
                name: weight
                for name, weight in weights
                if name in saved and not weight.equal(saved[name].cpu())
            }
            checkpoint["position"]["before_hooks"] = snapshot | {"weights": changed}

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: State) -> None:
        checkpoint["loops"] = None
        self._resumed_position = checkpoint.get("position", {})  # Format 1 has none.
        lightning_private.set_step(trainer, checkpoint["global_step"])

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        lightning_private.call_before_each_batch(trainer, partial(self._prepare_batch, trainer))
        if (position := self._resumed_position) is None:
            return
        accumulated, length = trainer.accumulate_grad_batches, trainer.num_training_batches
        self.batches = position["batches"] if self.seed is None else trainer.global_step * accumulated
        if position:
            self.epoch = position["epoch"]
            self.in_epoch = position["in_epoch"] // position["accumulated"] * accumulated
        else:
            self.epoch, self.in_epoch = map(int, divmod(self.batches, length))
        if self.in_epoch >= length:
            self.epoch, self.in_epoch = self.epoch + 1, 0
        lightning_private.set_progress(trainer, self.epoch, self.batches)
        if "before_hooks" in position:
            _restore_snapshot(trainer, position["before_hooks"])
        if position:
            trainer.callback_metrics.update(self._get_rank_state(trainer)["latest"])

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end_state = None
        if self._resumed_position is not None and self.in_epoch:
            # Epoch hooks rerun to set unsaved state. State that the checkpoint saved is then restored.
            self._before_hooks = _take_snapshot(trainer)
        else:
            self.epoch, self.in_epoch, self._totals = trainer.current_epoch, 0, {}
            self.on_batch_boundary(trainer, True)
        self._reseed(trainer, 2**40 + self.epoch)  # Above any batch index, so no seed repeats.

    def _prepare_batch(self, trainer: Trainer, batches: Any) -> None:
        if self._resumed_position and (rank_state := self._get_rank_state(trainer)):
            for name, metric in _get_metrics(trainer).items():
                for state_name, value in rank_state["metrics"].get(name, {}).items():
                    setattr(metric, state_name, move_data_to_device(value, metric.device))
            if self.in_epoch:
                self._totals = rank_state["totals"]
                for loader, state in zip(_get_stateful_loaders(trainer), rank_state["loaders"], strict=False):
                    loader.load_state_dict(state)
                    iter(batches)
        if self._before_hooks:
            _restore_snapshot(trainer, self._before_hooks)
            lightning_private.skip_in_epoch(trainer, batches, self.in_epoch)
        self._resumed_position = self._before_hooks = None
        starts_step = self.in_epoch % trainer.accumulate_grad_batches == 0
        if self.in_epoch:
            self.on_batch_boundary(trainer, starts_step)
        if starts_step:
            lightning_private.clear_step_values(trainer)

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        self._reseed(trainer, self.batches)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.batches, self.in_epoch = self.batches + 1, batch_idx + 1
        if trainer.is_last_batch or self.in_epoch == trainer.num_training_batches:
            self.epoch, self.in_epoch = self.epoch + 1, 0
        if not pl_module.automatic_optimization:  # Lightning counts each optimizer's step.
            lightning_private.set_step(trainer, self.batches)
        if self._totals:
            lightning_private.add_epoch_totals(trainer, self._totals)
        if trainer.global_step == trainer.max_steps or self.epoch == trainer.max_epochs:
            trainer.should_stop = True  # This logs and validates the last step, too.

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.in_epoch:  # Lightning closes an epoch that the run's end cuts short. A resume opens it again.
            self._record_end_state(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._end_state is None:
            self._record_end_state(trainer)

    def _record_end_state(self, trainer: Trainer) -> None:
        self._end_state = {
            "gathered": self._collect_rank_state(trainer),
            "before_hooks": _take_snapshot(trainer),
        }

    def _collect_rank_state(self, trainer: Trainer) -> State:
        """Return this rank's accumulated state, which Lightning omits from a checkpoint."""
        rank_state = {
            # A plateau scheduler reads the last validation's values at the epoch's end.
            "latest": dict(trainer.callback_metrics),
            "totals": lightning_private.get_epoch_totals(trainer) | self._totals,
            "metrics": {name: metric.metric_state for name, metric in _get_metrics(trainer).items()},
            "loaders": [loader.state_dict() for loader in _get_stateful_loaders(trainer)],
        }
        return _copy_to_cpu(rank_state)

    def _get_rank_state(self, trainer: Trainer) -> State:
        assert self._resumed_position
        ranks = self._resumed_position["ranks"]
        return ranks[trainer.global_rank % len(ranks)]

    def _reseed(self, trainer: Trainer, counter: int) -> None:
        if self.seed is None:
            return
        seed = hash((self.seed, counter, trainer.global_rank)) % 2**32
        torch.default_generator.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)
        if trainer.strategy.root_device.type == "cuda":
            torch.cuda.manual_seed(seed)


def _copy_to_cpu(values: Any) -> Any:
    """Return a copy of `values` with every tensor on the CPU."""
    return apply_to_collection(values, Tensor, lambda tensor: tensor.detach().to("cpu", copy=True))


def _get_metrics(trainer: Trainer) -> dict[str, Metric]:
    return {name: m for name, m in trainer.lightning_module.named_modules() if isinstance(m, Metric)}


def _get_stateful_loaders(trainer: Trainer) -> list[Any]:
    loaders = CombinedLoader(trainer.train_dataloader).flattened
    return [loader for loader in loaders if hasattr(loader, "load_state_dict")]


def _take_snapshot(trainer: Trainer) -> State:
    """Copy the state that epoch hooks may change: weights, buffers, learning rates and schedulers."""
    weights = trainer.lightning_module.state_dict()
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    return {
        "weights": _copy_to_cpu(
            {name: value for name, value in weights.items() if isinstance(value, Tensor)}
        ),
        "groups": deepcopy([{key: group[key] for key in group.keys() - {"params"}} for group in groups]),
        "schedulers": deepcopy([config.scheduler.state_dict() for config in trainer.lr_scheduler_configs]),
    }


def _restore_snapshot(trainer: Trainer, snapshot: State) -> None:
    trainer.lightning_module.load_state_dict(snapshot["weights"], strict=False)
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    for group, settings in zip(groups, snapshot["groups"], strict=False):
        group.update(settings)
    for config, state in zip(trainer.lr_scheduler_configs, snapshot["schedulers"], strict=False):
        config.scheduler.load_state_dict(state)
