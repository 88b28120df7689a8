"""Any `nn.Module`, weights file or series of checkpoints as a source."""

import argparse
import html

import pytest
import torch
from torch import nn

import voxlens
from voxlens import VoxlensError, sources

NETWORK = """
from torch import nn

def build(units=6):
    return nn.Sequential(nn.Unflatten(1, (1, -1)), nn.Conv1d(1, units, 400, 160), nn.ReLU(),
                         nn.Conv1d(units, units, 2, 2), nn.BatchNorm1d(units))
"""
NAMESPACE = {}
exec(NETWORK, NAMESPACE)
build = NAMESPACE["build"]
NOISE = torch.randn(8000, generator=torch.Generator().manual_seed(0)) / 10, 16000


@pytest.fixture
def factory_name(tmp_path):
    (tmp_path / "network.py").write_text(NETWORK)
    return f"{tmp_path / 'network.py'}:build"


@pytest.mark.usefixtures("disable_rendering", "limit_analyses")
def test_a_torchaudio_model_is_probed_and_left_as_it_was(tiny_corpus, tmp_path):
    from torchaudio.models import wav2vec2_model

    convolutions = [(8, 400, 160), (8, 2, 2)]
    network = wav2vec2_model(
        "group_norm", convolutions, False, 8, 0.1, 4, 2, 1, 2, 0.1, 8, 0.1, 0.1, False, 0.1, None
    )
    weights = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    layers = ["feature_extractor.conv_layers.0", "encoder.transformer.layers.0"]
    results = voxlens.probe(
        network, data={"root": tiny_corpus}, targets=["phone"], layers=layers, utterances=8, out=tmp_path
    )
    page = html.unescape((tmp_path / "report.html").read_text())
    assert list(results.table.query("kind == 'gain'").layer) == layers
    assert "conv_layers.0, every 10 ms from 12.5 ms" in page
    assert "layers.0, every 20 ms from 17.5 ms" in page
    assert "a copy with its parameters reset" in page
    assert all(module.training for module in network.modules())
    torch.testing.assert_close(network.state_dict(), weights, rtol=0, atol=0)


def test_activations_equal_the_forward_pass_at_the_stated_rate():
    network = build().double().eval()
    tracks = voxlens.open(network, sample_rate=8000).activations((NOISE[0], 8000))
    assert {name: track.hop for name, track in tracks.items()} == {"1": 0.02, "3": 0.04, "4": 0.04}
    torch.testing.assert_close(tracks["4"].values, network(NOISE[0][None].double()).mT)


def test_the_control_is_the_factorys_unless_that_returns_fixed_weights():
    def build_large():
        network = build()
        nn.init.normal_(network[1].weight, std=10)
        return network

    network = build_large()
    random_model, fixed_model = (voxlens.open(network, factory=f) for f in (build_large, lambda: network))
    assert random_model.initial["1.weight"].std() > 5
    assert "from its factory" in random_model.describe()[1]
    assert fixed_model.initial["1.weight"].std() < 1
    assert "fixed weights" in fixed_model.describe()[1]


def test_a_hop_that_cannot_be_inferred_is_asked_for():
    class Padded(nn.Sequential):
        def forward(self, x):
            return super().forward(nn.functional.pad(x, (0, 64000 - x.shape[1])))

    with pytest.raises(VoxlensError, match=r"layer 1 .* can't be inferred.*hop"):
        voxlens.open(Padded(*build()[:2])).activations(NOISE)
    assert voxlens.open(Padded(*build()[:2]), hop=0.01).activations(NOISE)["1"].values.shape == (1, 50, 6)


def test_hooks_that_a_forward_pass_installs_do_not_accumulate():
    class InstallsHook(nn.Sequential):
        is_installed = False

        def forward(self, x):
            if not self.is_installed:
                self.is_installed = self[1].register_forward_hook(lambda *_: calls.append(1)) is not None
            return super().forward(x)

    network, calls = InstallsHook(*build()[:2]), []
    voxlens.open(network).activations(NOISE)
    calls.clear()
    network(NOISE[0][None])
    assert calls == [1]


def test_a_module_that_takes_no_waveform_is_refused():
    with pytest.raises(VoxlensError, match=r"takes \(batch, samples\)"):
        voxlens.open(nn.Sequential(nn.Conv1d(80, 4, 3))).activations(NOISE)


def test_a_lightning_checkpoint_gives_weights_step_and_settings_but_runs_no_code(factory_name, tmp_path):
    class Hook:
        def __reduce__(self):
            return print, ("executed",)

    network, path = build(units=4), tmp_path / "last.ckpt"
    contents = {
        "state_dict": {f"model.{name}": tensor for name, tensor in network.state_dict().items()},
        "hyper_parameters": {"units": 4, "arguments": argparse.Namespace(lr=0.1), "directory": tmp_path},
        "global_step": 70,
    }
    torch.save(contents, path)
    model = voxlens.open(path, factory_name)
    assert model.step == 70
    torch.testing.assert_close(model.module.state_dict(), network.state_dict())
    torch.save(contents | {"hyper_parameters": {"units": Hook()}}, path)
    with pytest.raises(VoxlensError, match="never loaded"):
        voxlens.open(path, factory_name)


def test_weights_need_a_network_that_fits(factory_name, tmp_path):
    torch.save(build(units=4).state_dict(), tmp_path / "weights.pt")
    with pytest.raises(VoxlensError, match=r"FILE\.py:factory"):
        voxlens.open(tmp_path / "weights.pt")
    with pytest.raises(VoxlensError, match="doesn't fit Sequential"):
        voxlens.open(tmp_path / "weights.pt", factory_name)


def test_checkpoints_open_in_step_order(factory_name, tmp_path):
    weights = {step: build().state_dict() for step in (1000, 200, 30)}
    for step, state in weights.items():
        torch.save(state, tmp_path / f"net_{step}.pt")
    torch.save({"state_dict": weights[1000], "global_step": 1000}, tmp_path / "last.ckpt")
    assert sources.holds_checkpoints(tmp_path)
    models = list(sources.iter_checkpoints(tmp_path, factory_name))
    assert [(model.name, model.step) for model in models] == [(tmp_path.name, n) for n in (30, 200, 1000)]
    torch.testing.assert_close([m.module.state_dict() for m in models], [weights[m.step] for m in models])
    assert [model.step for model in sources.iter_checkpoints([build(), build()])] == [0, 1]


def test_sources_with_one_name_are_told_apart(factory_name, tmp_path):
    paths = [tmp_path / name / "final.pt" for name in ("exp1", "exp2")]
    for path in paths:
        path.parent.mkdir()
        torch.save(build().state_dict(), path)
    opened = voxlens.open(build())
    names = [model.name for model in sources.open_all([*paths, opened, opened], factory_name)]
    assert names == ["exp1/final", "exp2/final", "Sequential (1)", "Sequential (2)"]
    assert opened.name == "Sequential"
