"""A transformers model in memory, and a safetensors file, as sources."""

import torch
from safetensors.torch import save_file
from transformers import Wav2Vec2Config, Wav2Vec2Model

import voxlens

FACTORY = """
from torch import nn
def build():
    return nn.Sequential(nn.Unflatten(1, (1, -1)), nn.Conv1d(1, 8, 400, 320))
"""


def test_a_transformers_model_in_memory_is_probed_and_left_unchanged(tiny_corpus, disable_report, tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    convolutions = {"conv_dim": [8], "conv_kernel": [400], "conv_stride": [320], "num_conv_pos_embeddings": 8}
    network = Wav2Vec2Model(Wav2Vec2Config(**sizes, **convolutions)).train()
    weights = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    results = voxlens.probe(network, data={"root": tiny_corpus}, targets="phone", utterances=6, out=tmp_path)
    assert set(results.table.layer) == {"C1", "T0", "T1", "log_mel"}
    assert all(module.training for module in network.modules())
    torch.testing.assert_close(network.state_dict(), weights, rtol=0, atol=0)


def test_a_safetensors_file_gives_its_weights_to_the_factory(tmp_path):
    (tmp_path / "network.py").write_text(FACTORY)
    weights = {"1.weight": torch.zeros(8, 1, 400), "1.bias": torch.arange(8.0)}
    save_file(weights, tmp_path / "weights.safetensors")
    model = voxlens.open(tmp_path / "weights.safetensors", model=f"{tmp_path}/network.py:build")
    track = model.activations((torch.randn(16000), 16000), "1")["1"]
    assert track.hop == 0.02
    assert torch.equal(track.values[0, 0], weights["1.bias"])
