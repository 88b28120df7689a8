import pytest
from lightning.pytorch import LightningModule

from voxlens.core.errors import VoxlensError
from voxlens.core.metrics import read_metrics
from voxlens.core.registry import Registry
from voxlens.zoo import list_models, load, register, registry

MODEL_SOURCE = """
import torch
from lightning.pytorch import LightningModule

class Echo(LightningModule):
    def __init__(self, units: int = 4):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Conv1d(1, units, 9, padding=4), torch.nn.Conv1d(units, 1, 1))
    def forward(self, audio):
        return self.net(audio[:, None])[:, 0]
    def training_step(self, batch):
        return (self(batch["audio"]) - batch["audio"]).square().mean()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)
"""

pytestmark = pytest.mark.usefixtures("isolate_registries", "limit_analyses")


def test_duplicate_name_is_rejected():
    first, second = type("First", (LightningModule,), {}), type("Second", (LightningModule,), {})
    assert register("mine")(first) is registry.find_model("mine") is first
    assert "mine" in list_models()
    for name in ("mine", "wavenet"):
        with pytest.raises(VoxlensError, match="is taken"):
            register(name)(second)


def test_an_installed_entry_point_is_found(tmp_path, monkeypatch):
    (tmp_path / "echo_plugin.py").write_text(MODEL_SOURCE)
    info = tmp_path / "echo-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: echo\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[voxlens.models]\necho = echo_plugin:Echo\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(
        registry, "MODELS", Registry("model", registry.MODELS.group, {}, lambda name, cls: cls)
    )
    assert "echo" in list_models()
    assert registry.find_model("echo").__name__ == "Echo"


def test_a_plain_module_trains_from_its_file_and_loads_only_when_named_again(
    run_cli, tiny_corpus, disable_report, tmp_path
):
    (tmp_path / "echo.py").write_text(MODEL_SOURCE)
    spec, run = f"{tmp_path / 'echo.py'}:Echo", tmp_path / "run"
    flags = ["--model.units=6", "--trainer.max_steps=3", "--data.f0_tracker=dio"]
    run_cli("fit", "--model", spec, "--data.root", tiny_corpus, *flags, "--out", run)
    assert list(read_metrics(run)["svcca/net.0"]) == [0, 1, 2, 3]
    assert load(run, spec).net[0].out_channels == 6
    for open_run in (lambda: load(run), lambda: run_cli("fit", "--config", run / "config.yaml")):
        with pytest.raises(VoxlensError, match="never imports code"):
            open_run()
