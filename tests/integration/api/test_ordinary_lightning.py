"""A LightningModule, written as Lightning's own manual writes one, trains under `fit` as it does anywhere."""

import csv
import json
import logging
import os
import signal
import warnings

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from jsonargparse import ArgumentParser
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanMetric

import voxlens
from voxlens import VoxlensError
from voxlens.core.measures import read_measures
from voxlens.core.metrics import read_metrics
from voxlens.datamodules.speech import SpeechData
from voxlens.report.results import read_results
from voxlens.report.run_page import build_run_page
from voxlens.training.terminal import print_outcome
from voxlens.zoo import Needs
from voxlens.zoo.checkpoint import read_checkpoint

pytestmark = [
    pytest.mark.usefixtures("disable_report", "limit_analyses"),
    pytest.mark.filterwarnings("ignore:.*many workers"),
]
UNWATCHED = {"svcca": {"every": 0}, "probes": {"every": 0}}
BARE = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
SCHEDULERS = {
    "by epoch": lambda optimiser: {"scheduler": lr_scheduler.StepLR(optimiser, 1, 0.5)},
    "by step": lambda optimiser: {
        "scheduler": lr_scheduler.OneCycleLR(optimiser, 0.1, 12),
        "interval": "step",
    },
    **{
        key: lambda optimiser, key=key: {
            "scheduler": lr_scheduler.ReduceLROnPlateau(optimiser, factor=0.5, patience=0, threshold=0.9),
            "monitor": key,
        }
        for key in ("val_loss", "train_loss_epoch")
    },
}


class Ordinary(pl.LightningModule):
    def __init__(self, schedule: str = "by epoch", dropout: float = 0.0):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Conv1d(1, 4, 3), nn.Dropout(dropout), nn.Tanh(), nn.Conv1d(4, 1, 1))
        self.register_buffer("hooks", torch.zeros(2))
        self.mean = MeanMetric()

    def forward(self, x):
        return self.net(x)

    def pair(self, batch):
        x, y = batch
        return x, y

    def loss(self, batch):
        x, y = self.pair(batch)
        return (self(x) - y).square().mean()

    def on_train_epoch_start(self):
        self.hooks[0] += 1
        self.weight = 1 + self.current_epoch  # No checkpoint holds this.

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train_loss", loss, on_step=True, on_epoch=True, batch_size=4)
        self.mean.update(loss.detach())
        self.log("train_mean", self.mean, on_step=False, on_epoch=True)
        return loss * self.weight + self.hooks.sum() * self.net[0].bias.sum() / 100

    def on_train_epoch_end(self):
        self.hooks[1] += 1

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), batch_size=4)

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch), batch_size=4)

    def configure_optimizers(self):
        optimiser = torch.optim.SGD(self.parameters(), 0.05, momentum=0.9)
        return {"optimizer": optimiser, "lr_scheduler": SCHEDULERS[self.hparams.schedule](optimiser)}


class OnSpeech(Ordinary):
    needs = Needs(("audio",), crop=200)

    def pair(self, batch):
        x = 10 * batch["audio"][:, None, :200]
        return x, x[..., 2:]


def loader(rows, shuffle=False):
    x = torch.randn(rows, 1, 40, generator=torch.Generator().manual_seed(rows))
    return DataLoader(TensorDataset(x, x[..., 2:].tanh()), 4, shuffle)


def made(cls, *settings):
    pl.seed_everything(3, verbose=False)
    return cls(*settings)


def assert_same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.fixture
def speech(tiny_corpus):
    return {"corpus": "folder", "root": tiny_corpus, "batch_size": 4, "f0_tracker": "dio"}


@pytest.mark.parametrize("schedule", SCHEDULERS)
def test_fit_and_a_bare_trainer_reach_the_same_weights_on_own_loaders(schedule, tmp_path):
    """With shuffling, dropout, accumulation that doesn't divide the epoch, and the analysis running."""
    options = {"max_epochs": 4, "accumulate_grad_batches": 2}
    bare = made(Ordinary, schedule, 0.2)
    (trainer := pl.Trainer(**options, **BARE)).fit(bare, loader(20, True), loader(24))
    module = made(Ordinary, schedule, 0.2)
    run = voxlens.fit(module, data=(loader(20, True), loader(24)), trainer=options, out=tmp_path)
    assert run.module is module and module.hooks.tolist() == [4, 4]
    assert trainer.optimizers[0].param_groups[0]["lr"] < 0.02
    assert_same(module, bare)
    assert_same(voxlens.Run(tmp_path, Ordinary).module, bare)
    metrics = read_metrics(tmp_path)
    assert list(metrics["val_loss"]) == list(metrics["train_loss_epoch"]) == [3, 6, 9, 12]
    assert metrics["val_loss"][12] == pytest.approx(float(trainer.callback_metrics["val_loss"]))
    assert 12 in metrics["svcca/net.0"] and metrics["svcca_seed/net.3"][0] < 0.999


def test_fit_and_a_bare_trainer_reach_the_same_weights_on_a_corpus(speech, tmp_path):
    options = {"max_epochs": 3, "limit_train_batches": 3}
    module, bare = made(OnSpeech, "val_loss"), made(OnSpeech, "val_loss")
    voxlens.fit(module, data=speech, trainer=options, **UNWATCHED, out=tmp_path)
    (data := SpeechData(**speech)).prepare(OnSpeech.needs, seed=0)
    pl.Trainer(**options, **BARE).fit(bare, datamodule=data)
    assert_same(module, bare)


class Interrupter(pl.Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *arguments):
        if trainer.global_step == self.step:
            signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize(
    ("schedule", "interval", "step", "interrupted"),
    [
        ("by epoch", 1.0, 4, False),
        ("by epoch", 1.0, 6, True),
        ("by step", 1.0, 5, True),
        ("train_loss_epoch", 1.0, 5, False),
        ("train_loss_epoch", 1.0, 6, False),
        ("val_loss", 2, 8, True),  # The epoch's end at step 9 reads a validation from before the break.
    ],
)
def test_resume_is_exact_at_any_step_of_an_epoch(schedule, interval, step, interrupted, speech, tmp_path):
    def start(name, **more):
        trainer = {"max_steps": 11, "limit_train_batches": 3, "val_check_interval": interval} | more
        options = {"model": {"schedule": schedule, "dropout": 0.2}, "data": speech, **UNWATCHED}
        return voxlens.fit(
            OnSpeech, trainer=trainer | {"log_every_n_steps": 1}, **options, out=tmp_path / name
        )

    uninterrupted = start("whole")
    if interrupted:
        with pytest.raises(KeyboardInterrupt):
            start("broken", callbacks=[Interrupter(step)])
        with pytest.raises(VoxlensError, match=r"Pass trainer\.callbacks again"):
            voxlens.fit(OnSpeech, resume=tmp_path / "broken")
    else:
        start("broken", max_steps=step)
    assert read_checkpoint(tmp_path / "broken", "latest").step == step
    broken = voxlens.fit(OnSpeech, resume=tmp_path / "broken", trainer={"max_steps": 11, "callbacks": []})
    assert_same(uninterrupted.module, broken.module)
    ours, theirs = read_metrics(uninterrupted.folder), read_metrics(broken.folder)
    assert ours == {key: {at: theirs[key][at] for at in curve} for key, curve in ours.items()}


def test_plain_keys_give_the_best_checkpoint_and_reach_the_terminal_and_the_report(tmp_path, capsys):
    class Worsening(Ordinary):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", float(abs(self.current_epoch - 1)), batch_size=4)

    data = loader(8), loader(12), loader(16)
    run = voxlens.fit(Worsening(), data=data, trainer={"max_epochs": 4}, **UNWATCHED, out=tmp_path)
    assert read_checkpoint(run, "best").step == 4 and run.best.hooks.tolist() == [2, 2]
    assert read_measures(tmp_path)["val_loss"].better == "lower"
    print_outcome(tmp_path)
    shown, exhibits = capsys.readouterr().out, build_run_page(read_results([tmp_path])).figures
    for key in ("val_loss", "train_loss"):
        assert key in shown and any(
            key in repr(exhibit.rows) + exhibit.title for exhibit in exhibits.values()
        )
    expected = np.mean([run.best.loss(batch).item() for batch in data[2]])
    assert run.test() == {"test_loss": pytest.approx(expected)}
    assert run.metrics().query("key == 'test_loss'")["step"].tolist() == [4]
    assert "val_loss" in run._repr_html_()


def test_own_checkpoints_loggers_and_early_stopping_on_svcca(tmp_path):
    class Equipped(Ordinary):
        def configure_callbacks(self):
            return [
                callbacks.ModelCheckpoint(monitor="val_loss", mode="max", filename="best", save_last=True),
                callbacks.EarlyStopping("svcca/net.3", min_delta=1, patience=2),
            ]

        def on_train_end(self):
            self.logger.experiment.log_metrics({"mine": 7})

    trainer = {"max_epochs": 9, "logger": CSVLogger(tmp_path, "theirs")}
    trainer["callbacks"] = [callbacks.LearningRateMonitor()]
    run = voxlens.fit(Equipped(), data=(loader(8), loader(24)), trainer=trainer, out=tmp_path / "run")
    assert read_checkpoint(run, "latest").step == 6 and "lr-SGD" in read_metrics(run.folder)
    losses = read_metrics(run.folder)["val_loss"]
    theirs = run.folder / "checkpoints/own-best.ckpt"
    assert read_checkpoint(theirs, "latest").step == max(losses, key=losses.get)
    assert read_checkpoint(run, "best").step == min(losses, key=losses.get)
    assert Ordinary.load_from_checkpoint(theirs).hparams.schedule == "by epoch"
    with (tmp_path / "theirs/version_0/metrics.csv").open() as file:
        assert {"mine", "val_loss", "epoch", "svcca/net.0"} <= set(next(csv.reader(file)))


def test_a_default_model_checkpoint_saves_in_the_run_and_averaged_weights_are_the_ones_kept(tmp_path):
    def make_callbacks():
        return [callbacks.EMAWeightAveraging(decay=0.9), callbacks.ModelCheckpoint(tmp_path / "bare")]

    bare, module = made(Ordinary), made(Ordinary)
    pl.Trainer(max_epochs=2, callbacks=make_callbacks(), **BARE | {"enable_checkpointing": True}).fit(
        bare, loader(8)
    )
    trainer = {"max_epochs": 2, "callbacks": [make_callbacks()[0], callbacks.ModelCheckpoint()]}
    voxlens.fit(module, data=loader(8), trainer=trainer, **UNWATCHED, out=tmp_path / "run")
    assert_same(voxlens.Run(tmp_path / "run", Ordinary).module, bare)
    assert (tmp_path / "run/checkpoints/epoch=1-step=4.ckpt").exists()


OWN_DATA = """
import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch.utils.data import DataLoader, TensorDataset

def loader(rows):
    return DataLoader(TensorDataset(torch.randn(rows, 6), torch.randn(rows, 1)), 4)

class Data(LightningDataModule):
    def __init__(self, rows: int = 4):
        super().__init__()
        self.rows = rows
    def train_dataloader(self):
        return loader(self.rows)
    def test_dataloader(self):
        return loader(self.rows)

class Net(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(6, 3), torch.nn.Linear(3, 1))
    def forward(self, x):
        return self.net(x)
    def training_step(self, batch):
        self.logger.experiment.log({"anything": 1})
        return (self(batch[0]) - batch[1]).square().mean()
    def test_step(self, batch):
        self.log("rows", 4.0, reduce_fx="sum")
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
    def train_dataloader(self):
        return loader(100)
"""


def test_own_data_from_a_file_or_the_models_methods_trains_resumes_and_tests(run_cli, tmp_path, caplog):
    (file := tmp_path / "own.py").write_text(OWN_DATA)
    model, data, run = f"--model={file}:Net", f"--data={file}:Data", tmp_path / "run"
    run_cli("fit", model, "--trainer.max_epochs=1", "--out", tmp_path / "methods")
    assert max(read_metrics(tmp_path / "methods")["svcca/net.0"]) == 25
    run_cli("fit", model, data, "--data.rows=12", "--trainer.max_steps=4", "--svcca.every=0", "--out", run)
    with pytest.raises(VoxlensError, match="never imports code"):
        run_cli("fit", model, "--resume", run, "--trainer.max_epochs=3")
    run_cli("fit", model, data, "--resume", run, "--trainer.max_epochs=3")
    assert read_checkpoint(run, "latest").step == 9
    assert any("As in Lightning" in line for line in json.loads((run / "analysis/notices.json").read_text()))
    with pytest.raises(VoxlensError, match="already reached epoch 3"):
        run_cli("fit", model, data, "--resume", run)
    with pytest.raises(VoxlensError, match="your own data"):
        run_cli("test", run, model)
    run_cli("test", run, model, data)
    assert read_metrics(run)["rows"] == {9: 12}


def test_a_loader_with_state_goes_on_from_the_batch_where_it_stopped(tmp_path):
    class Stateful:
        def __init__(self):
            self.batches, self.done = list(loader(20)), 0

        def __len__(self):
            return 5

        def __iter__(self):
            self.done %= 5
            while self.done < 5:
                self.done += 1
                yield self.batches[self.done - 1]

        def state_dict(self):
            return {"done": self.done}

        def load_state_dict(self, state):
            self.done = state["done"]

    uninterrupted = voxlens.fit(
        Ordinary, data=Stateful(), trainer={"max_steps": 8}, **UNWATCHED, out=tmp_path / "a"
    )
    half = voxlens.fit(Ordinary, data=Stateful(), trainer={"max_steps": 2}, **UNWATCHED, out=tmp_path / "b")
    assert_same(
        uninterrupted.module, voxlens.fit(resume=half, data=Stateful(), trainer={"max_steps": 8}).module
    )


@pytest.mark.parametrize(("precision", "dtype"), [(None, torch.float32), ("bf16-mixed", torch.bfloat16)])
def test_an_ordinary_module_trains_in_float32_unless_it_asks(precision, dtype, tmp_path):
    (module := Ordinary()).net.register_forward_hook(lambda *arguments: seen.add(arguments[2].dtype))
    seen, trainer = set(), {"max_steps": 1, "precision": precision}
    voxlens.fit(module, data=loader(8), trainer=trainer, **UNWATCHED, out=tmp_path)
    assert seen == {dtype}


class Unsafe(Ordinary):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["mine"] = np.zeros(3)


class Lazy(Ordinary):
    def __init__(self):
        super().__init__()
        self.head = nn.LazyLinear(2)


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (Ordinary, {"trainer": {"fast_dev_run": True}}, "max_steps"),
        (Ordinary, {"trainer": {"max_stepz": 3}}, r"Did you mean 'trainer\.max_steps'"),
        (Ordinary, {"trainer": {"calbacks": [pl.Callback()]}}, r"Did you mean 'trainer\.callbacks'"),
        (Ordinary, {"trainer": {"callbacks": [callbacks.LearningRateFinder()]}}, "Trainer of its own"),
        (Ordinary, {"data": TensorDataset(torch.zeros(3))}, "DataLoaders"),
        (Ordinary, {"data": "speech"}, "isn't a tuple"),
        (OnSpeech, {"data": "speech", "trainer": {"overfit_batches": 1}}, "differ at every step"),
        (Ordinary(), {"model": {"dropout": 0.1}}, "made already"),
        (Unsafe, {}, "numpy"),
        (Lazy, {}, "Run one batch"),
        ("mlp", {}, "takes its sizes and batches from a corpus"),
        (nn.Linear(1, 1), {}, "LightningModule"),
        (pl.LightningModule, {}, "training_step"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_training(module, options, message, speech, tmp_path):
    options = {"data": loader(8)} | options
    with pytest.raises(VoxlensError, match=message):
        voxlens.fit(
            module,
            **options | ({"data": speech} if options["data"] == "speech" else {}),
            **UNWATCHED,
            out=tmp_path,
        )
    assert [path.name for path in tmp_path.iterdir()] in ([], [".lock"])


def test_fit_leaves_the_process_as_it_was(tmp_path):
    def state():
        loggers = [logging.getLogger(name) for name in ("voxlens", "lightning.pytorch", "lightning.fabric")]
        parser = ArgumentParser(exit_on_error=False)
        parser.add_argument("--layer", type=nn.Module)
        return (
            [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
            [(logger.level, list(logger.handlers)) for logger in loggers],
            list(warnings.filters),
            {
                name: value
                for name, value in os.environ.items()
                if name.startswith(("PL_", "WANDB", "CUBLAS"))
            },
            torch.are_deterministic_algorithms_enabled(),
            torch.get_rng_state().tolist(),
            parser.parse_args(["--layer=torch.nn.Tanh"]).layer.class_path,
        )

    options = {"data": loader(8), **UNWATCHED}
    voxlens.fit(Ordinary, trainer={"max_steps": 1}, **options, out=tmp_path / "imports")
    before = state()
    run = voxlens.fit(
        Ordinary, trainer={"max_steps": 1, "deterministic": True}, **options, out=tmp_path / "run"
    )
    voxlens.fit(resume=run, trainer={"max_steps": 2})
    assert state() == before


def test_compile_serves_the_training_steps_and_leaves_the_analysis_right(tmp_path):
    steps = []

    def backend(graph, inputs):
        return lambda *arguments: steps.append(1) or graph(*arguments)

    options = {"data": (loader(8), loader(24)), "trainer": {"max_epochs": 2}, "probes": {"every": 0}}
    eager = voxlens.fit(made(Ordinary), **options, out=tmp_path / "plain")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            torch, "compile", lambda function, original=torch.compile: original(function, backend=backend)
        )
        compiled = voxlens.fit(made(Ordinary), **options, compile=True, out=tmp_path / "compiled")
    assert len(steps) == 4 and "forward" not in vars(compiled.module.net)
    assert read_metrics(compiled.folder) == read_metrics(eager.folder)
