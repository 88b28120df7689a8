"""User scripts, run as subprocesses in a directory outside the checkout."""

import json
import subprocess
import sys

import pytest

from voxlens.core.metrics import read_metrics

MODEL = """
import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        hidden = nn.Conv1d(6, 32, 3), nn.BatchNorm1d(32), nn.Dropout(), nn.ReLU()
        self.net = nn.Sequential(*hidden, nn.Conv1d(32, 6, 1))
    def forward(self, x):
        return self.net(x)
    def training_step(self, batch, index):
        return (self(batch[0]) - batch[0][..., 2:].abs()).square().mean()
    def validation_step(self, batch, index):
        pass
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)

def fit(callbacks, val=None, **options):
    torch.manual_seed(0)
    x = torch.randn(24, 6, 200) + torch.randn(24, 6, 1)
    model, data = Model(), DataLoader(TensorDataset(x), 2, shuffle=True)
    trainer = pl.Trainer(max_steps=8, accelerator="cpu", callbacks=callbacks, **options)
    trainer.fit(model, data, data if val is None else val)
    return model
"""

ONE_IMPORT = """
import torch
from callbacks import UserCallback
from model import fit
from voxlens.callbacks import SVCCA

baseline, analyzed = fit([UserCallback()]), fit([UserCallback(), SVCCA()])
torch.testing.assert_close(analyzed.state_dict(), baseline.state_dict(), rtol=0, atol=0)
"""

TWO_PROCESSES = """
import lightning.pytorch as pl
import torch
from model import Model, fit
from torch.utils.data import DataLoader, DistributedSampler, Sampler, TensorDataset
from voxlens.callbacks import SVCCA
from voxlens.callbacks.activations import ActivationExtractor, Contract
from voxlens.callbacks.runner import run_analyses
from voxlens.callbacks.similarity.analysis import SimilarityAnalysis
from voxlens.callbacks.weight_statistics import WeightStatistics
from voxlens.core.metrics import MetricsFile
from dataclasses import replace

class Checked(SVCCA):
    "Measures again on rank 0 alone, at the same weights."
    def record(self, trainer, tables):
        super().record(trainer, tables)
        if trainer.is_global_zero:
            shared, alone = self.context.extractor, [SimilarityAnalysis(), WeightStatistics()]
            contract = Contract(data=[batch.data for batch in shared.batches])
            extractor = ActivationExtractor(shared.model, contract)
            alone[0].load_state_dict(self.analyses[0].state_dict())
            for analysis in alone:
                analysis.setup(replace(self.context, extractor=extractor))
            for table in run_analyses(alone):
                MetricsFile(self.out / "alone").append(self.step, table.to_metrics())

class OneBatch(Checked):
    "Has one batch, so rank 1 is idle."

batch = torch.randn(6, 6, 300, generator=torch.Generator().manual_seed(1))
callbacks = [Checked(4, "shared", unrelated=Model), OneBatch(4, "idle", data=[batch], unrelated=Model)]
fit(callbacks, devices=2, strategy="ddp", logger=False)

class ShardSampler(Sampler):
    "A custom sampler that gives each rank a shard."
    def __iter__(self):
        return iter(range(torch.distributed.get_rank(), 64, 2))

held_out, callbacks = TensorDataset(torch.randn(64, 6, 40, generator=torch.Generator().manual_seed(1))), []
for name, sampler in {"default": DistributedSampler(held_out), "custom": ShardSampler()}.items():
    callbacks.append(SVCCA(8, name, "net.4", DataLoader(held_out, 4, sampler=sampler), name=name))
fit(callbacks, devices=2, strategy="ddp", logger=False)

class Stream(torch.utils.data.IterableDataset):
    "One shard, so that rank 1 validates nothing."
    def __iter__(self):
        return iter(held_out[n] for n in range(0 if torch.distributed.get_rank() else 64))

options = {"val_check_interval": 3, "num_sanity_val_steps": 0, "enable_checkpointing": False, "logger": False}
strategy = pl.strategies.DDPStrategy(broadcast_buffers=False)
callbacks = [SVCCA(2, "stream", "net.4", name="stream"), pl.Callback()]
callbacks[1].ema = None if torch.distributed.get_rank() else Model()  # An average that only rank 0 keeps.
fit(callbacks, DataLoader(Stream(), 4), devices=2, strategy=strategy, **options)
"""


def write_project(directory, script):
    (directory / "model.py").write_text(MODEL)
    (directory / "callbacks.py").write_text(
        "import lightning.pytorch as pl\nclass UserCallback(pl.Callback): pass\n"
    )
    (directory / "train.py").write_text(script)
    return directory / "train.py"


def test_one_import_and_one_argument_add_curves_without_changing_the_weights(tmp_path):
    # A new interpreter, since the user's callbacks.py must be on the path when voxlens is imported.
    subprocess.run(
        [sys.executable, write_project(tmp_path, ONE_IMPORT)], cwd=tmp_path, check=True, timeout=200
    )
    logged = b"".join(path.read_bytes() for path in (tmp_path / "lightning_logs/version_1").glob("*.*"))
    assert b"svcca/net.4" in logged


def test_two_processes_match_one_for_the_same_weights(run_script, tmp_path):
    run_script(write_project(tmp_path, TWO_PROCESSES), rank_count=2)
    for name in ("shared", "idle"):
        two, one = read_metrics(tmp_path / name), read_metrics(tmp_path / name / "alone")
        two = {key.replace("_2/", "/"): curve for key, curve in two.items()}
        assert two["svcca/net.4"][8] < 0.99
        assert {"svcca_null/net.1", "svcca_seed/net.1", "svcca_low/net.1"} < set(one)
        for key, curve in one.items():
            assert two[key] == pytest.approx(curve, abs=1e-6, rel=1e-6), key
    for name in ("default", "custom", "stream"):
        (layer,) = json.loads((tmp_path / name / f"analysis/layers_{name}.json").read_text())
        assert (layer["utterances"], layer["samples"]) == (64, 64 * 38)
