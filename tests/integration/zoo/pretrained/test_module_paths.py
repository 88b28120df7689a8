"""A module that is named by its path has the lengths and timing of the named layers, or is refused."""

import pytest
import torch
from torch.testing import assert_close

import voxlens
from voxlens.callbacks.activations.taps import choose_taps
from voxlens.core.errors import VoxlensError

SAMPLE_RATE = 16000


def make_audio(seconds):
    return torch.randn(
        round(seconds * SAMPLE_RATE), generator=torch.Generator().manual_seed(0)
    ) / 10, SAMPLE_RATE


@pytest.mark.parametrize("seconds", [0.6, 4.7])
@pytest.mark.parametrize(
    "family, name, path",
    [
        ("whisper", "T1", "encoder.network.layers.0"),
        ("whisper", "C1", "encoder.network.conv1"),
        ("whisper", "T2", "encoder.outlets.T2"),
        ("wavlm", "T2", "encoder.network.encoder.layers.1"),
        ("wav2vec2", "T2", "encoder.network.encoder.layers.1.final_layer_norm"),
        ("wav2vec2", "C3", "encoder.network.feature_extractor.conv_layers.2.activation"),
    ],
)
def test_a_layer_is_the_same_under_both_names(family, name, path, seconds, get_saved_model):
    model = voxlens.open(get_saved_model(family)[0])
    model.module.encoder.window_size = 2 * SAMPLE_RATE
    tracks = model.activations(make_audio(seconds), [name, path])
    assert (tracks[path].hop, tracks[path].offset) == (tracks[name].hop, tracks[name].offset)
    assert torch.equal(tracks[path].values, tracks[name].values)


@pytest.mark.parametrize("family", ["wavlm", "w2v-bert", "conformer", "sew", "adapter", "whisper"])
def test_every_module_is_timed_like_a_named_layer_or_refused(family, get_saved_model):
    model, readable_paths = voxlens.open(get_saved_model(family)[0]), []
    for path, _ in model.module.encoder.network.named_modules(prefix="encoder.network"):
        if ".layers.1" in path or "conv_layers.1" in path:  # These repeat the structure of their siblings.
            continue
        try:
            choose_taps(model.module, [path])
            readable_paths.append(path)
        except VoxlensError as error:
            assert f"Can't read layer {path}" in str(error)
    assert len(readable_paths) > 10
    model.module.encoder.window_size = 2 * SAMPLE_RATE
    for audio in map(make_audio, (0.613, 2.345)):
        timings = {
            (track.hop, track.offset, track.values.shape[1]) for track in model.activations(audio).values()
        }
        for path, track in model.activations(audio, readable_paths).items():
            assert (track.hop, track.offset, track.values.shape[1]) in timings, path


def test_an_inner_module_equals_a_plain_hook_without_the_padding(get_saved_model):
    directory, network, extractor = get_saved_model("whisper")
    audio, outputs, path = make_audio(0.6), [], "encoder.network.layers.1.final_layer_norm"
    with network.layers[1].final_layer_norm.register_forward_hook(lambda *call: outputs.append(call[2])):
        network(**extractor(audio[0].numpy(), sampling_rate=SAMPLE_RATE, return_tensors="pt"))
    assert_close(voxlens.open(directory).activations(audio, [path])[path].values, outputs[0][:, :30])


@pytest.mark.parametrize("path", ["encoder", "encoder.network", "encoder.network.embed_positions"])
def test_a_module_without_frames_is_refused(path, get_saved_model):
    with pytest.raises(VoxlensError, match=r"Can't read layer .* one of C1\.\.T2"):
        voxlens.open(get_saved_model("whisper")[0]).activations(make_audio(0.6), [path])
