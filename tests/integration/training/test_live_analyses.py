"""`fit --analyses`."""

import pytest
import torch
from lightning.pytorch import LightningModule
from torch.utils.data import DataLoader

import voxlens
from voxlens.callbacks.analysis import ANALYSES, Analysis
from voxlens.core.errors import VoxlensError
from voxlens.core.measures import Measure
from voxlens.core.metrics import read_metrics
from voxlens.core.results import ResultTable

pytestmark = pytest.mark.usefixtures("disable_report")


class Counter(LightningModule):
    """Each step adds 1 to the bias of `layer`."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 1)
        torch.nn.init.zeros_(self.layer.bias)

    def forward(self, features):
        return self.layer(features)

    def training_step(self, batch):
        return -self.layer.bias.sum()

    def validation_step(self, batch):
        self.log("val_loss", -self.layer.bias.sum())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)

    def train_dataloader(self):
        return DataLoader(torch.rand(16, 20, 3), batch_size=4)

    val_dataloader = train_dataloader


class Bias(Analysis):
    controls = ()

    def compute(self):
        table = ResultTable([Measure("bias", "Bias", by_layer=True)])
        for layer in self.extractor.layers:
            table.add("bias", layer.module.bias.item(), layer=layer.name)
        return table


def fit_counter(analyses, out):
    probes = {"every": 2, "layers": ["layer"], "unit_axis": -1}
    options = {"trainer": {"max_steps": 4}, "svcca": {"every": 0}, "probes": probes}
    return voxlens.fit(Counter, analyses=analyses, **options, out=out)


def test_analyses_follow_the_probes_interval_and_are_restored_on_resume(monkeypatch, tmp_path):
    monkeypatch.setitem(ANALYSES.loaded, "bias", ("test.Bias", Bias))
    run = fit_counter("bias", tmp_path)
    voxlens.fit(resume=run, trainer={"max_steps": 6})
    assert read_metrics(tmp_path)["bias/layer"] == {0: 0, 2: 2, 4: 4, 6: 6}


@pytest.mark.parametrize("analysis", [Bias(), f"{__file__}:Bias"], ids=["instance", "file"])
def test_an_analysis_given_as_code_must_be_passed_again_on_resume(analysis, tmp_path):
    run = fit_counter([analysis], tmp_path)
    with pytest.raises(VoxlensError, match=r"analyses=?`? again"):
        voxlens.fit(resume=run, trainer={"max_steps": 6})
    voxlens.fit(resume=run, trainer={"max_steps": 6}, analyses=[analysis])
    assert read_metrics(tmp_path)["bias/layer"][6] == 6


def test_an_unknown_analysis_is_named(run_cli, tmp_path):
    with pytest.raises(VoxlensError, match="Unknown analysis 'lense'"):
        run_cli("fit", f"--model={__file__}:Counter", "--analyses=[lense]", "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()
