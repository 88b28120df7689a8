import itertools
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_sequence
from torch.utils.data import DataLoader, TensorDataset

from voxlens.callbacks import Contents, Tap
from voxlens.callbacks.activations import ActivationExtractor, Contract
from voxlens.core.errors import VoxlensError


class FunctionModule(nn.Module):
    """A module with the submodules `parts`, whose forward pass is `run(module, x)`."""

    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, x):
        return self.run(self, x)


def make_noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def read_activations(model, batch, **contract):
    watched, activations = ActivationExtractor(model, Contract(data=[batch], **contract)), {}
    with watched.use_weights() as network:
        network.stream(
            watched.batches[0],
            lambda a: activations.update({a.layer.name: replace(a, values=a.values.clone())}),
        )
    return activations


@pytest.mark.parametrize(
    ("layer", "shape", "arrange"),
    [
        (nn.Conv1d(3, 6, 1), (2, 3, 6), lambda y: y.mT[:, :, None]),
        (nn.Linear(3, 6), (2, 6, 3), lambda y: y[:, :, None]),
        (nn.Linear(3, 6), (2, 3), lambda y: y[:, None, None]),
        (nn.Conv2d(3, 6, 1), (2, 3, 4, 5), lambda y: y.permute(0, 3, 2, 1)),
        (nn.GRU(3, 6, batch_first=True), (2, 5, 3), lambda y: y[0][:, :, None]),
        (nn.Sequential(nn.Conv1d(3, 12, 1), nn.GLU(1)), (2, 3, 12), lambda y: y.mT[:, :, None]),
        (
            FunctionModule(lambda m, x: m.conv(x).mT, conv=nn.Conv1d(3, 6, 1)),
            (2, 3, 5),
            lambda y: y[:, :, None],
        ),
        (
            FunctionModule(lambda m, x: {"h": m.fc(x)}, fc=nn.Linear(3, 6)),
            (2, 5, 3),
            lambda y: y["h"][:, :, None],
        ),
    ],
)
def test_units_and_samples_are_found_in_any_layout(layer, shape, arrange):
    x = make_noise(*shape)
    torch.testing.assert_close(read_activations(nn.Sequential(layer), x)["0"].values, arrange(layer(x)))


def test_a_time_major_layer_is_read_by_utterance():
    model, x = FunctionModule(lambda m, x: m.rnn(x.transpose(0, 1)), rnn=nn.LSTM(3, 6)), make_noise(4, 4, 3)
    assert torch.allclose(
        read_activations(model, x)["rnn"].values[:, :, 0], model(x)[0].transpose(0, 1), atol=1e-6
    )


def test_an_ambiguous_axis_gets_a_message_until_it_is_named():
    block = FunctionModule(lambda m, x: m.conv(x).mT, conv=nn.Conv1d(3, 6, 1))
    model, x = nn.Sequential(block), make_noise(2, 3, 6)
    with pytest.raises(VoxlensError, match=r"layer 0.*\(2, 6, 6\).*unit_axis"):
        read_activations(model, x)
    assert torch.equal(read_activations(model, x, unit_axis=-1)["0"].values[:, :, 0], block(x))


def test_a_module_called_twice_is_two_layers_and_a_cell_is_skipped(caplog):
    def run(m, x):
        for frame in m.shared(m.shared(x)).unbind(1):
            m.cell(frame)

    model, x = FunctionModule(run, shared=nn.Linear(3, 3), cell=nn.GRUCell(3, 3)), make_noise(2, 12, 3)
    activations = read_activations(model, x)
    assert list(activations) == ["shared", "shared#2"]
    assert torch.equal(activations["shared#2"].values[:, :, 0], model.shared(model.shared(x)))
    assert "cell is left out" in caplog.text


def test_layers_come_in_running_order_by_default_name_or_pattern():
    blocks = nn.ModuleList(nn.Sequential(nn.Linear(3, 3), nn.ReLU()) for _ in range(2))
    encoder = FunctionModule(lambda m, x: m.layers[1](m.layers[0](x)), layers=blocks)
    parts = {"head": nn.Linear(3, 3), "critic": nn.Linear(3, 1), "encoder": encoder}
    model, x = FunctionModule(lambda m, x: m.head(m.encoder(x)), **parts), make_noise(2, 5, 3)
    assert list(read_activations(model, x)) == ["encoder.layers.0", "encoder.layers.1", "head"]
    assert list(read_activations(model, x, layers="encoder.layers.*")) == [
        "encoder.layers.0",
        "encoder.layers.1",
    ]
    assert list(read_activations(model, x, layers=[Tap("out", "head"), "*.*.0.1"])) == [
        "encoder.layers.0.1",
        "out",
    ]
    with pytest.raises(VoxlensError, match="Did you mean 'head'"):
        read_activations(model, x, layers=["haed"])
    with pytest.raises(VoxlensError, match="critic: it doesn't run"):
        read_activations(model, x, layers=["critic"])


def test_padding_is_found_from_lengths_zeros_or_packing():
    x, frames = make_noise(3, 2, 40), torch.tensor([36, 20, 8])
    x *= torch.arange(40) < frames[:, None, None]
    model = nn.Sequential(nn.Conv1d(2, 4, 4, stride=4))
    explicit_lengths = {"contents": lambda batch: Contents(lengths=frames * 0.01)}
    for contract in ({}, explicit_lengths, {**explicit_lengths, "hop": 0.04}):
        assert read_activations(model, x, **contract)["0"].lengths.tolist() == [9, 5, 2]
    assert read_activations(model, x + 7, **explicit_lengths, hop=0.04)["0"].lengths.tolist() == [9, 5, 2]
    packing = FunctionModule(lambda m, x: m.rnn(pack_padded_sequence(x.mT, frames, True)), rnn=nn.GRU(2, 4))
    assert read_activations(packing, x + 7)["rnn"].lengths.tolist() == [36, 20, 8]


@pytest.mark.parametrize("value", [0.0, -11.5])
def test_spectrograms_padded_to_a_fixed_size_with_any_value(value):
    frames = torch.tensor([36, 20, 8])
    x = torch.where(torch.arange(60) < frames[:, None, None, None], make_noise(3, 1, 5, 60), value)
    model, layers = nn.Sequential(nn.Conv2d(1, 4, 1)), [Tap("0", "0", time_axis=3)]
    for contract in ({}, {"contents": lambda batch: Contents(lengths=frames * 0.01)}):
        assert read_activations(model, x, layers=layers, **contract)["0"].lengths.tolist() == [36, 20, 8]


def test_padding_is_found_after_normalising_and_beside_empty_bands():
    frames = torch.tensor([60, 56, 44])
    mask = torch.arange(60) < frames[:, None, None]
    x, model = make_noise(3, 12, 60) * mask, nn.Sequential(nn.Conv1d(12, 4, 1))
    narrowband = torch.where(mask & (torch.arange(12)[:, None] > 6), -11.5, x)
    tone = torch.where(mask & (torch.arange(12)[:, None] == 2), x, -1.0)
    for features in ((x - make_noise(12, 1)) / 2, narrowband, tone):
        assert read_activations(model, features)["0"].lengths.tolist() == [60, 56, 44]
    # As wav2vec2-base's processor leaves a waveform.
    assert read_activations(nn.Sequential(nn.Conv1d(1, 4, 1)), x[:, :1] - 0.01)["0"].lengths.tolist() == [
        60,
        56,
        44,
    ]


def test_the_input_is_found_among_a_batchs_labels_and_a_mask_gives_the_lengths():
    mask = torch.arange(40) < torch.tensor([[40], [20], [8]])
    model, x, ids = nn.Sequential(nn.Linear(5, 4)), make_noise(3, 40, 5), torch.arange(3)
    for batch, key in (
        (
            {"labels": torch.arange(21).reshape(3, 7), "voice": make_noise(3, 9), "x": x * mask[..., None]},
            "x",
        ),
        ({"attention_mask": mask.long(), "x": x}, "x"),
        ((ids, x * mask[..., None]), 1),
    ):
        activations = read_activations(model, batch, feed=lambda m, b, key=key: m(b[key]))
        assert activations["0"].lengths.tolist() == [40, 20, 8]


def test_a_pooled_layer_keeps_short_utterances():
    x = make_noise(3, 2, 40) * (torch.arange(40) < torch.tensor([40, 12, 5])[:, None, None])
    model = nn.Sequential(nn.AdaptiveAvgPool1d(1), nn.Conv1d(2, 4, 1))
    assert read_activations(model, x)["1"].lengths.tolist() == [1, 1, 1]


@pytest.mark.parametrize("form", ["time-major", "packed by the model", "packed"])
def test_rows_are_utterances_in_time_major_and_packed_batches(form):
    clips = [make_noise(frames, 3) for frames in (9, 12, 5, 7)]
    x, lengths = pad_sequence(clips), [9, 12, 5, 7]
    packed = pack_sequence(clips, enforce_sorted=False)
    model = FunctionModule(lambda m, x: m.rnn(x if form == "time-major" else packed), rnn=nn.LSTM(3, 6, 2))
    activations = read_activations(model, (packed if form == "packed" else x, torch.arange(4)))
    assert activations["rnn"].lengths.tolist() == activations["rnn.l0"].lengths.tolist() == lengths
    torch.testing.assert_close(activations["rnn"].values[2, :5, 0], model.rnn(clips[2])[0])


def test_one_hot_input_is_not_detected_as_padding():
    x = nn.functional.one_hot(torch.arange(20).reshape(2, 10) % 3, 8).float()
    assert read_activations(nn.Sequential(nn.Linear(8, 4)), x)["0"].lengths.tolist() == [10, 10]


def test_a_long_validation_loader_is_sampled_throughout_and_further_for_a_wide_layer():
    loader = DataLoader(TensorDataset(torch.arange(1.0, 1001)[:, None, None].expand(-1, 20, 1)), 4)
    narrow, wide = (
        ActivationExtractor(nn.Sequential(nn.Linear(1, n)), validation=lambda: loader) for n in (4, 100)
    )
    assert (narrow.utterance_count, wide.utterance_count) == (64, 500)
    assert max(item.data[0].max() for item in narrow.batches) > 800


def test_parameters_are_copied_for_a_pass_unless_they_may_be_shared():
    model = FunctionModule(lambda m, x: (m.fc(x), m.fc.weight.data_ptr()), fc=nn.Linear(3, 4))
    watched = ActivationExtractor(model, Contract(data=[make_noise(2, 5, 3)]))
    for watched.shares_parameters in (False, True):
        with watched.use_weights() as network:
            shared = network.run(watched.batches[0])[1]
        assert (shared == model.fc.weight.data_ptr()) == watched.shares_parameters


def test_rows_with_one_id_share_a_fold():
    batches = [(make_noise(1, 5, 3), [f"u{n // 2}"]) for n in range(40)]
    contract = Contract(data=batches, contents=lambda batch: Contents(ids=batch[1]))
    watched = ActivationExtractor(nn.Sequential(nn.Linear(3, 4)), contract)
    folds = torch.cat([item.folds for item in watched.batches])
    assert torch.equal(folds[::2], folds[1::2])
    assert folds.bincount().tolist() == [4] * 10
    assert len(watched.local_batches) == 40


def test_a_batch_that_cannot_be_fed_gets_an_error_that_names_feed():
    with pytest.raises(VoxlensError, match="feed="):
        read_activations(nn.ModuleDict({"fc": nn.Linear(3, 3)}), make_noise(2, 3))


@pytest.mark.parametrize("rnn_class", [nn.LSTM, nn.GRU])
def test_each_layer_of_a_stacked_rnn_is_read_activations(rnn_class):
    rnn, x = (
        rnn_class(3, 4, num_layers=3, batch_first=True, bidirectional=True, dropout=0.5),
        make_noise(2, 5, 3),
    )
    activations = read_activations(nn.Sequential(rnn), x)
    assert list(activations) == ["0.l0", "0.l1", "0"]
    for number, activation in enumerate(activations.values()):
        single = rnn_class(x.shape[2], 4, batch_first=True, bidirectional=True)
        single.load_state_dict(
            {n: getattr(rnn, n.replace("_l0", f"_l{number}")) for n in single.state_dict()}
        )
        x = single(x)[0]
        torch.testing.assert_close(activation.values[:, :, 0], x)


@pytest.mark.parametrize("has_timing", [False, True])
def test_a_decoder_has_the_length_of_its_tokens_and_a_quantiser_that_of_the_audio(has_timing):
    def run(m, batch):
        encoded = m.encoder(batch[0]).mT
        return m.decoder(m.words(batch[1])), m.after_codes(m.codes(encoded.argmax(2)))

    parts = {"encoder": nn.Conv1d(5, 8, 2, 2), "words": nn.Embedding(50, 6), "decoder": nn.Linear(6, 7)}
    model = FunctionModule(run, **parts, codes=nn.Embedding(8, 6), after_codes=nn.Linear(6, 7))
    audio = make_noise(2, 5, 600) * (torch.arange(600) < torch.tensor([40, 20])[:, None, None])
    tokens = torch.where(torch.arange(20) < torch.tensor([[20], [12]]), torch.arange(20) * 7 % 40, 49)
    timing = (
        {"contents": lambda batch: Contents(lengths=torch.tensor([0.4, 0.2])), "hop": 0.02}
        if has_timing
        else {}
    )
    activations = read_activations(model, (audio, tokens), feed=lambda m, batch: m(batch), **timing)
    assert activations["encoder"].lengths.tolist() == activations["after_codes"].lengths.tolist() == [20, 10]
    assert activations["decoder"].lengths.tolist() == [20, 12]
    assert not activations["decoder"].layer.is_timed


def test_a_synthesiser_has_the_length_of_the_frames_that_it_reads():
    model = FunctionModule(
        lambda m, b: (m.text(b[0]), m.frames(b[1])), text=nn.Embedding(9, 4), frames=nn.Linear(5, 6)
    )
    text = torch.tensor([[3, 1, 4, 1, 5, 2, 6, 5], [2, 7, 1, 0, 0, 0, 0, 0]])
    mel = make_noise(2, 30, 5) * (torch.arange(30)[:, None] < torch.tensor([18, 30])[:, None, None])
    activations = read_activations(model, (text, mel), feed=lambda m, batch: m(batch))
    assert (activations["text"].lengths.tolist(), activations["frames"].lengths.tolist()) == (
        [8, 3],
        [18, 30],
    )


def test_explicit_data_is_read_completely_regardless_of_padding(monkeypatch):
    clip = nn.functional.pad(make_noise(8, 1, 3200), (0, 480_000 - 3200))
    model, lengths = nn.Sequential(nn.Conv1d(1, 2, 320, 320)), lambda batch: Contents(torch.full((8,), 0.2))
    monkeypatch.setattr(
        "voxlens.callbacks.activations.heldout.infer_unpadded_fractions", lambda values: torch.ones(8) / 150
    )
    assert ActivationExtractor(model, Contract(data=[clip] * 50, contents=lengths)).utterance_count == 400
    monkeypatch.setattr("voxlens.callbacks.activations.loaders.MAX_BATCHES", 100)
    with pytest.raises(VoxlensError, match="Give a part"):
        ActivationExtractor(model, Contract(data=itertools.repeat(make_noise(1, 1, 320))))
