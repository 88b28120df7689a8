from dataclasses import replace

import lightning.pytorch as pl
import pytest
import torch
import transformers
from torch import nn

from voxlens.adapters import draw_random_weights, find_taps
from voxlens.callbacks import SVCCA
from voxlens.callbacks.activations import ActivationExtractor, Contract
from voxlens.callbacks.activations.control_weights import ControlWeights
from voxlens.callbacks.activations.taps import choose_taps
from voxlens.core.metrics import read_metrics


def build_wav2vec2():
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.Wav2Vec2Config(**sizes, conv_dim=[8] * 7, num_conv_pos_embeddings=4, layerdrop=0.5)
    return transformers.Wav2Vec2ForCTC(config)


def build_whisper():
    sizes = {f"{a}_{b}": 2 for a in ("encoder", "decoder") for b in ("layers", "attention_heads", "ffn_dim")}
    config = transformers.WhisperConfig(
        **sizes, d_model=8, max_source_positions=20, vocab_size=9, pad_token_id=0
    )
    return transformers.WhisperForConditionalGeneration(config)


def test_whispers_taps_are_its_hidden_states_with_their_timing():
    model, actual = nn.Sequential(nn.ModuleDict({"deep": build_whisper()})).eval(), {}
    taps = {tap.name: tap for tap in find_taps(model)}
    for name, tap in taps.items():
        tap.module.register_forward_hook(lambda _, inputs, output, name=name: actual.update({name: output}))
    tokens = torch.tensor([[1, 2, 3], [4, 0, 0]])
    output = model[0]["deep"](torch.randn(2, 80, 40), decoder_input_ids=tokens, output_hidden_states=True)
    assert list(taps) == ["C1", "C2", "T0", "T1", "T2", "D0", "D1", "D2"]
    assert [(tap.hop, tap.offset) for tap in taps.values()] == [(0.01, 0), *[(0.02, 0)] * 4, *[(None, 0)] * 3]
    for number in range(3):
        assert torch.equal(actual[f"T{number}"], output.encoder_hidden_states[number])
        assert torch.equal(actual[f"D{number}"], output.decoder_hidden_states[number])
    for batch in ({"decoder_input_ids": tokens}, {"labels": torch.tensor([[5, 0, 1], [0, -100, -100]])}):
        assert taps["D1"].lengths(batch).tolist() == [3, 1]


def test_two_models_get_prefixed_names_and_other_modules_have_no_taps():
    names = [
        tap.name
        for tap in find_taps(nn.ModuleDict({"a": build_whisper().model.encoder, "b": build_wav2vec2()}))
    ]
    assert {"a.T2", "b.wav2vec2.C7", "b.wav2vec2.T2"} < set(names)
    assert len(set(names)) == 15
    assert find_taps(nn.Linear(2, 2)) == []
    assert draw_random_weights(nn.Linear(2, 2)) is None


def test_only_the_speech_model_is_reinitialized():
    model = build_wav2vec2()
    weights, parameters = draw_random_weights(model), dict(model.named_parameters())
    assert "lm_head.weight" not in weights
    assert not any(
        torch.equal(weights[n], parameters[n])
        for n in parameters
        if "wav2vec2" in n and parameters[n].ndim > 1
    )
    model.wav2vec2.encoder.layers[0].adapter = nn.Linear(2, 2)
    assert draw_random_weights(model) is None


def read_lengths(model, batch, **contract):
    watched, actual = ActivationExtractor(nn.Sequential(model), Contract(data=[batch], **contract)), {}
    with watched.use_weights() as network:
        network.stream(watched.batches[0], lambda a: actual.update({a.layer.name: a.lengths.tolist()}))
    return actual


def test_a_processors_padded_batches_give_each_layer_its_own_lengths():
    clips = [torch.randn(size).numpy() + 0.1 for size in (6400, 3200, 1600)]
    labels = torch.tensor([[5, 3, 1, 2, 4], [3, 2, 1, -100, -100], [4, 1, -100, -100, -100]])
    extractor_options = {"sampling_rate": 16000, "return_tensors": "pt"}
    audio = transformers.Wav2Vec2FeatureExtractor()(clips, padding=True, **extractor_options)
    actual = read_lengths(
        build_wav2vec2(), {"labels": labels, **audio}, feed=lambda m, b: m(b["input_values"])
    )
    assert actual["T2"] == pytest.approx([19, 9, 4], abs=1)
    model = build_whisper()
    model.config.decoder_start_token_id = 8
    mel = transformers.WhisperFeatureExtractor()(clips, max_length=6400, **extractor_options)
    for batch, feed in (
        (transformers.BatchFeature({"labels": labels, **mel}), lambda m, b: m[0](**b)),
        ((mel["input_features"], labels), lambda m, b: m[0](b[0], labels=b[1])),
    ):
        actual = read_lengths(model, batch, feed=feed)
        assert actual["T2"] == pytest.approx([20, 10, 5], abs=1)
        assert actual["D2"] == pytest.approx([5, 3, 2], abs=1)


def test_outside_the_speech_model_the_control_has_the_initial_weights():
    model = build_wav2vec2()
    initial = {name: torch.zeros_like(value) for name, value in model.state_dict().items()}
    assert not ControlWeights(model, initial).unrelated["lm_head.weight"].any()


class UserModule(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleList([build_wav2vec2()])

    def forward(self, audio):
        return self.parts[0](audio).logits

    def training_step(self, batch):
        return self(batch[0]).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)


def test_in_a_users_trainer_the_layers_and_the_control_are_found(tmp_path):
    torch.manual_seed(0)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.randn(24, 8000)), 8)
    trainer_options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    pl.Trainer(
        max_steps=3, devices=1, callbacks=[SVCCA(data=loader, every=3, out=tmp_path)], **trainer_options
    ).fit(UserModule(), loader)
    metrics = read_metrics(tmp_path)
    for layer in ("C1", "C7", "T0", "T2"):
        assert metrics[f"svcca/{layer}"][0] == pytest.approx(1, abs=1e-3)
    assert metrics["svcca_seed/T2"][0] < 0.9
    assert metrics["weight_change/C7"][3] > 0


def test_a_block_has_the_same_timing_under_its_path():
    by_name, by_path = choose_taps(nn.Sequential(build_wav2vec2()), ["T2", "0.wav2vec2.encoder.layers.1"])
    assert (by_path.hop, by_path.offset) == (320 / 16000, 200 / 16000)
    assert replace(by_path, name="T2") == by_name
