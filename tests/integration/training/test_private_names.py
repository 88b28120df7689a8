"""Each private name that the run loop uses. Assigning to one that is gone would otherwise raise nothing."""

from operator import attrgetter

import pytest
import torch
from jsonargparse import ArgumentParser
from lightning.pytorch import LightningModule, Trainer

from voxlens.training import jsonargparse_private, lightning_private
from voxlens.training.trainer import QUIET_TRAINER_OPTIONS

LOOP = "fit_loop.epoch_loop"


@pytest.mark.parametrize(
    "name",
    [
        "_signal_connector.register_signal_handlers",
        "_logger_connector.log_metrics",
        "fit_loop.epoch_progress.increment_by",
        f"{LOOP}._broadcast_sigterm_tensor",
        f"{LOOP}._batches_that_stepped",
        f"{LOOP}.advance",
        f"{LOOP}.batch_progress.total.increment_by",
        f"{LOOP}.batch_progress.current.increment_by",
        f"{LOOP}.automatic_optimization.optim_progress.optimizer.step.total.completed",
        f"{LOOP}.manual_optimization.optim_step_progress.total.completed",
    ],
)
def test_lightning_still_has(name):
    assert attrgetter(name)(Trainer(**QUIET_TRAINER_OPTIONS)) is not None


def test_lightning_still_keeps_logged_values_where_they_are_read():
    step_logs = {}

    class Logging(LightningModule):
        def training_step(self, batch):
            for name in ("mean", "max", "sum"):
                self.log(name, batch, on_step=True, on_epoch=True, reduce_fx=name, batch_size=2)
            if batch == 3:
                lightning_private.add_epoch_totals(
                    self.trainer, lightning_private.get_epoch_totals(self.trainer)
                )
                before = dict(self.trainer.fit_loop.epoch_loop._results.metrics(on_step=True)["log"])
                lightning_private.clear_step_values(self.trainer)
                step_logs.update(
                    before=before, after=self.trainer.fit_loop.epoch_loop._results.metrics(True)["log"]
                )

        def configure_optimizers(self):
            return torch.optim.SGD([torch.zeros(1, requires_grad=True)])

    with pytest.warns(match="returned `None`"):
        (trainer := Trainer(max_epochs=1, **QUIET_TRAINER_OPTIONS)).fit(
            Logging(), iter(torch.tensor([5.0, 3.0, 1.0]))
        )
    # The first two batches count twice.
    epoch_values = [float(trainer.callback_metrics[f"{name}_epoch"]) for name in ("mean", "max", "sum")]
    assert epoch_values == pytest.approx([17 / 5, 5, 17])
    assert len(step_logs["before"]) == 3
    assert not step_logs["after"]


def test_jsonargparse_exposes_types_and_its_import_rules_can_be_restored():
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--layer", type=torch.nn.Module)
    assert jsonargparse_private.get_setting_types(parser)["layer"] is torch.nn.Module
    with jsonargparse_private.restrict_imports([]), pytest.raises(Exception, match="not allowed"):
        parser.parse_args(["--layer=torch.nn.Tanh"])
    assert parser.parse_args(["--layer=torch.nn.Tanh"]).layer.class_path.endswith("Tanh")
