"""The example plug-in adds an architecture in one file."""

from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import transformers
from torch.testing import assert_close

import voxlens
from voxlens.adapters import ADAPTERS
from voxlens.callbacks import SVCCA
from voxlens.core.errors import VoxlensError
from voxlens.core.metrics import read_metrics

pytestmark = pytest.mark.usefixtures("limit_analyses", "disable_rendering")

PLUGIN = Path(__file__).parents[3] / "examples/plugin_package/voxlens_speech2text.py"
SAMPLE_RATE = 16000


@pytest.fixture(autouse=True)
def register_adapter(monkeypatch):
    monkeypatch.setattr(ADAPTERS, "loaded", dict(ADAPTERS.loaded))
    ADAPTERS.register("speech_to_text")(ADAPTERS.find(f"{PLUGIN}:Speech2TextAdapter"))


def build_model(seed=0):
    sizes = {
        f"{stack}_{size}": 2
        for stack in ("encoder", "decoder")
        for size in ("layers", "attention_heads", "ffn_dim")
    }
    torch.manual_seed(seed)
    config = transformers.Speech2TextConfig(**sizes, d_model=8, conv_channels=8, vocab_size=8)
    return transformers.Speech2TextForConditionalGeneration(config).eval()


def save_model(directory, seed=0):
    build_model(seed).save_pretrained(directory)
    transformers.Speech2TextFeatureExtractor().save_pretrained(directory)
    return directory


def test_the_plugin_is_under_80_lines():
    assert len(PLUGIN.read_text().splitlines()) < 80


def test_an_entry_must_be_an_adapter_class():
    with pytest.raises(VoxlensError, match="must be a subclass"):
        ADAPTERS.register("other")(build_model)


def test_the_layers_equal_the_hidden_states(tmp_path):
    waveform = torch.randn(9001) / 10
    tracks = voxlens.open(save_model(tmp_path)).activations((waveform, SAMPLE_RATE))
    features = transformers.Speech2TextFeatureExtractor()(
        waveform, sampling_rate=SAMPLE_RATE, return_tensors="pt"
    )
    expected = build_model().model.encoder(**features, output_hidden_states=True).hidden_states
    assert list(tracks) == ["C1", "C2", "T0", "T1", "T2"]
    assert_close([tracks[f"T{number}"].values for number in range(3)], list(expected))


def test_a_click_in_a_later_window_is_at_its_time(tmp_path):
    model, waveform = voxlens.open(save_model(tmp_path)), torch.randn(3 * SAMPLE_RATE) / 100
    model.module.encoder.window_size = SAMPLE_RATE
    model.module.encoder.extractor.do_ceptral_normalize = False
    before = model.activations((waveform, SAMPLE_RATE), "C*")
    waveform[40000:40040] += 0.9
    for name, track in model.activations((waveform, SAMPLE_RATE), "C*").items():
        change = (track.values - before[name].values)[0].norm(dim=1)
        times = track.offset + track.hop * change.nonzero()
        assert float(times.mean()) == pytest.approx(2.5, abs=track.hop)


def test_probe_and_compare_work(tiny_corpus, tmp_path):
    first, second = (save_model(tmp_path / str(seed), seed) for seed in (0, 1))
    options = {"data": {"root": tiny_corpus}, "layers": ["T2"]}
    assert "T2" in set(voxlens.probe(first, targets=["speaker"], **options).table["layer"])
    assert len(voxlens.compare(first, second, **options).table) > 0


class UserModule(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = build_model().model.encoder.train()

    def forward(self, features):
        return self.encoder(features).last_hidden_state

    def training_step(self, batch):
        return self(batch[0])[..., 0].mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)


def test_the_svcca_callback_finds_the_layers_and_a_control(tmp_path):
    module = UserModule()
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.randn(24, 100, 80)), 8)
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    callback = SVCCA(data=loader, every=3, out=tmp_path)
    pl.Trainer(max_steps=3, devices=1, callbacks=[callback], **options).fit(module, loader)
    metrics = read_metrics(tmp_path)
    assert metrics["svcca/T2"][0] == pytest.approx(1, abs=1e-3)
    assert metrics["svcca_seed/C1"][0] < 0.9
