from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch
import transformers
from torch.testing import assert_close

import voxlens
from voxlens.callbacks.activations import ActivationExtractor
from voxlens.core.errors import VoxlensError
from voxlens.datamodules.audio.files import read_audio
from voxlens.datamodules.batch import Batch
from voxlens.zoo.pretrained.transcripts import compute_edit_distance, normalize_text

SAMPLE_RATE = 16000
TRANSCRIPT = "The baker left a tray of warm rolls by the window."


def make_noise(samples, seed=0):
    return np.random.default_rng(seed).normal(0.02, 0.1, samples).astype(np.float32)


def compute_hidden_states(network, extractor, waveform):
    with torch.no_grad():
        inputs = extractor(waveform, sampling_rate=SAMPLE_RATE, return_tensors="pt")
        return network(**inputs, output_hidden_states=True).hidden_states


def make_batch(waveforms):
    """Pad with a nonzero value, so that a test detects any use of the padding."""
    rows, lengths = len(waveforms), torch.tensor([len(waveform) for waveform in waveforms])
    audio = torch.nn.utils.rnn.pad_sequence(list(map(torch.from_numpy, waveforms)), True, 0.5)
    mask, numbers = torch.arange(audio.shape[1]) < lengths[:, None], torch.arange(rows)
    return Batch(
        tuple("abcd"[:rows]), numbers, numbers, mask, numbers, 1, 1 / SAMPLE_RATE, SAMPLE_RATE, audio=audio
    )


def read_layers(module, batch, names=None):
    """Return each layer's unpadded rows. Fail if a tap fires twice."""
    actual, hooks = {}, []
    for tap in module.analysis_taps():

        def store_rows(outlet, inputs, values, tap=tap):
            assert tap.name not in actual
            actual[tap.name] = [row[:length] for row, length in zip(values, tap.lengths(batch), strict=True)]

        hooks += [tap.module.register_forward_hook(store_rows)] if names is None or tap.name in names else []
    with torch.no_grad():
        module.analysis_feed(batch)
    for hook in hooks:
        hook.remove()
    return actual


def test_the_layers_are_the_hidden_states_independent_of_the_batch(family, get_saved_model):
    directory, network, extractor = get_saved_model(family)
    model, waveforms = voxlens.open(directory), [make_noise(9001), make_noise(14321, 1), make_noise(9001, 2)]
    batched = read_layers(model.module, make_batch(waveforms))
    convolutions = {"whisper": 2, "w2v-bert": 0}.get(family, len(getattr(network.config, "conv_dim", ())))
    for row, waveform in enumerate(waveforms):
        tracks = model.activations((waveform, SAMPLE_RATE))
        assert list(tracks) == [*(f"C{n + 1}" for n in range(convolutions)), "T0", "T1", "T2"]
        for number, expected in enumerate(compute_hidden_states(network, extractor, waveform)[:3]):
            frames = expected.shape[1]
            if family == "whisper":
                frames = -(-len(waveform) // 320)
            elif family == "w2v-bert":  # transformers fills up an odd last pair, and masks it.
                frames = int(extractor(waveform, sampling_rate=SAMPLE_RATE).attention_mask.sum())
            assert_close(tracks[f"T{number}"].values, expected[:, :frames], rtol=0, atol=1e-5)
        for name, track in tracks.items():
            assert_close(batched[name][row], track.values[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["xls-r", "w2v-bert", "sew", "whisper"])
@pytest.mark.parametrize("seconds", [2.01, 5.3])
def test_a_click_in_a_long_recording_is_found_at_its_time(family, seconds, get_saved_model):
    model = voxlens.open(get_saved_model(family)[0])
    model.module.encoder.window_size, samples, time = (
        2 * SAMPLE_RATE,
        round(seconds * SAMPLE_RATE),
        seconds - 0.8,
    )
    quiet = make_noise(samples)
    clicked = quiet.copy()
    clicked[round(time * SAMPLE_RATE) - 40 : round(time * SAMPLE_RATE) + 40] *= 30
    if hasattr(extractor := model.module.encoder.extractor, "do_normalize"):
        extractor.do_normalize = False
    before, after = (model.activations((waveform, SAMPLE_RATE)) for waveform in (quiet, clicked))
    for name, track in before.items():
        frames = track.values.shape[1]
        assert 0 <= seconds - (track.offset + (frames - 1) * track.hop) < track.hop + track.offset + 1e-9
        if name.startswith("C") or name == "T0":
            change = (after[name].values - track.values)[0].norm(dim=1)
            assert abs(track.offset + int(change.argmax()) * track.hop - time) < 0.005 + 2 * track.hop


@pytest.mark.parametrize("family, overlap", [("wav2vec2", 80), ("whisper", 0)])
def test_each_window_is_what_transformers_gives_for_it(family, overlap, get_saved_model):
    directory, network, extractor = get_saved_model(family)
    model, waveform = voxlens.open(directory), make_noise(5 * SAMPLE_RATE)
    model.module.encoder.window_size = 2 * SAMPLE_RATE
    windows = [
        waveform[start : start + 2 * SAMPLE_RATE + overlap]
        for start in range(0, 5 * SAMPLE_RATE, 2 * SAMPLE_RATE)
    ]
    expected = torch.cat([compute_hidden_states(network, extractor, window)[2] for window in windows], 1)
    actual = model.activations((waveform, SAMPLE_RATE), ["T2"])["T2"].values
    assert actual.shape[1] == 250 - bool(overlap)
    assert_close(actual, expected[:, : actual.shape[1]], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["wavlm", "whisper"])
@pytest.mark.parametrize("layer", ["C2", "T0", "T1"])
@pytest.mark.parametrize("lengths", [[32000], [64000, 32000, 9000]])
def test_a_replaced_layer_propagates_to_later_layers(family, layer, lengths, get_saved_model):
    directory, network, extractor = get_saved_model(family)
    module, waveforms = voxlens.open(directory).module, [make_noise(length, length) for length in lengths]
    module.encoder.window_size = 2 * SAMPLE_RATE
    (spec,) = (spec for spec in module.encoder.layers if spec.name == layer)
    with module.encoder.outlets[layer].register_forward_hook(lambda _, inputs, values: -values):
        actual = read_layers(module, make_batch(waveforms), ["T2"])["T2"][lengths.index(32000)]

    def negate(_, inputs, output):
        return (-output[0], *output[1:]) if isinstance(output, tuple) else -output

    with spec.module.register_forward_hook(negate):
        expected = compute_hidden_states(module.encoder.network, extractor, make_noise(32000, 32000))[2][0]
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert not torch.allclose(
        actual, compute_hidden_states(network, extractor, make_noise(32000, 32000))[2][0], atol=1e-3
    )


@pytest.mark.parametrize("lengths", [[4000], [4000, 5000]])
def test_a_layer_that_is_edited_in_place_propagates_to_later_layers_too(lengths, get_saved_model):
    module, batch, actual = (
        voxlens.open(get_saved_model("wav2vec2")[0]).module,
        make_batch(list(map(make_noise, lengths))),
        [],
    )
    for hook in (lambda _, inputs, values: -values, lambda _, inputs, values: values.neg_()):
        with module.encoder.outlets["T1"].register_forward_hook(hook):
            actual.append(read_layers(module, batch, ["T2"]))
    assert_close(*actual)


def test_a_row_that_is_too_short_has_no_frames(get_saved_model):
    model = voxlens.open(get_saved_model("wav2vec2")[0])
    actual = read_layers(model.module, make_batch([make_noise(399), make_noise(400)]))
    assert {len(rows[0]) for rows in actual.values()} == {0}
    assert len(actual["T2"][1]) == 1
    with pytest.raises(VoxlensError, match="too short"):
        model.activations((make_noise(399), SAMPLE_RATE))


def test_the_control_is_random_repeatable_and_restores_the_generator(family, get_saved_model):
    model, state = voxlens.open(get_saved_model(family)[0]), torch.get_rng_state()
    redrawn = dict(model.module.analysis_unrelated().named_parameters())
    other_draw = dict(model.module.analysis_unrelated(seed=1).named_parameters())
    assert torch.equal(state, torch.get_rng_state())
    for name, weight in model.module.named_parameters():
        assert torch.equal(model.initial[name], redrawn[name])
        if weight.ndim > 1 and weight.std() > 0 and "embed_positions" not in name:
            assert not torch.equal(model.initial[name], weight), name
            assert not torch.equal(model.initial[name], other_draw[name]), name


@pytest.fixture(scope="module")
def clip(tiny_corpus):
    return tiny_corpus / "john/s01.ogg"


@pytest.fixture(scope="module")
def whisper():
    return voxlens.open("openai/whisper-tiny")


def test_wav2vec2_base_equals_transformers_and_transcribes_the_clip(clip):
    name = "facebook/wav2vec2-base-960h"
    model, waveform = voxlens.open(name), read_audio(clip, SAMPLE_RATE)
    extractor, network = (
        transformers.AutoFeatureExtractor.from_pretrained(name),
        transformers.AutoModel.from_pretrained(name),
    )
    tracks = model.activations(clip, "T*")
    for track, expected in zip(
        tracks.values(), compute_hidden_states(network, extractor, waveform), strict=True
    ):
        assert (track.hop, track.offset) == (320 / SAMPLE_RATE, 200 / SAMPLE_RATE)
        assert_close(track.values, expected, rtol=0, atol=1e-5)
    with torch.no_grad():
        hypothesis = normalize_text(model.module.transcribe(torch.from_numpy(waveform)))
    assert compute_edit_distance(hypothesis, normalize_text(TRANSCRIPT)) < 8


def test_whisper_tiny_equals_transformers_with_its_decoder(whisper, clip):
    processor, waveform = (
        transformers.AutoProcessor.from_pretrained(whisper.name),
        read_audio(clip, SAMPLE_RATE),
    )
    processor.tokenizer.set_prefix_tokens("english", "transcribe")
    tokens = torch.tensor([processor.tokenizer(f" {TRANSCRIPT}").input_ids[:-1]])
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(whisper.name)(
            **processor(waveform, sampling_rate=SAMPLE_RATE, return_tensors="pt"),
            decoder_input_ids=tokens,
            output_hidden_states=True,
        )
    tracks = whisper.activations(clip, text=TRANSCRIPT)
    for number in range(5):
        track, frames = tracks[f"T{number}"], -(-len(waveform) // 320)
        assert (track.hop, track.offset) == (320 / SAMPLE_RATE, 0)
        assert_close(track.values, expected.encoder_hidden_states[number][:, :frames], rtol=0, atol=1e-4)
        assert_close(
            tracks[f"D{number}"].values, expected.decoder_hidden_states[number][:, 4:], rtol=0, atol=1e-3
        )


def test_the_decoder_is_analysed_only_where_there_are_transcripts(whisper):
    batch = make_batch([make_noise(4000), make_noise(5000)])
    assert whisper.make_contract([batch]).layers == ["C1", "C2", "T0", "T1", "T2", "T3", "T4"]
    with pytest.raises(VoxlensError, match="need transcripts"):
        whisper.make_contract([batch], ["D1"])
    extractor, lengths = (
        ActivationExtractor(
            whisper.module, whisper.make_contract([replace(batch, texts=("", "A CAT"))], "D1")
        ),
        [],
    )
    with extractor.use_weights() as network:
        network.stream(extractor.batches[0], lambda activation: lengths.extend(activation.lengths.tolist()))
    assert lengths == [0, 2]


def test_the_error_rate_is_relative_to_the_unmodified_transcription(
    whisper, clip, get_saved_model, monkeypatch
):
    scorer, batch = whisper.module.analysis_scorer(None), make_batch([read_audio(clip, SAMPLE_RATE)])
    with torch.no_grad():
        errors, count = scorer.error(batch)
        assert errors == 0
        assert abs(count - len(normalize_text(TRANSCRIPT))) < 4
        with whisper.module.encoder.outlets["T2"].register_forward_hook(lambda _, inputs, values: 0 * values):
            assert scorer.error(batch)[0] > count / 2
        decoder, prompts = whisper.module.decoder, []
        monkeypatch.setattr(decoder, "build_prompt", None)  # The language isn't detected redrawn.
        monkeypatch.setattr(decoder, "transcribe", lambda _, prompt, __: prompts.append(prompt) or "uh " * 99)
        assert scorer.error(batch) == (count, count)
        monkeypatch.undo()
    assert decoder.files.tokenizer.convert_ids_to_tokens(int(prompts[0][0, 1])) == "<|en|>"
    with pytest.raises(VoxlensError, match="no CTC head or decoder"):
        voxlens.open(get_saved_model("hubert")[0]).module.analysis_scorer(None)


def test_an_array_gives_what_its_file_does(get_saved_model, tmp_path):
    model, stereo = (
        voxlens.open(get_saved_model("wav2vec2")[0]),
        (make_noise((22050, 2)) * 32768).astype(np.int16),
    )
    soundfile.write(tmp_path / "a.wav", stereo, 44100)
    expected = model.activations(tmp_path / "a.wav", "T1")["T1"].values
    assert expected.shape == (1, 24, 16)
    for array in (stereo, stereo.T / 32768, stereo.astype(np.int32) << 16, torch.from_numpy(stereo)):
        assert_close(model.activations((array, 44100), "T1")["T1"].values, expected)
    for audio, message in [
        (stereo, "a pair"),
        ((stereo * np.nan, SAMPLE_RATE), "NaN"),
        ("b.wav", "no audio file"),
    ]:
        with pytest.raises(VoxlensError, match=message):
            model.activations(audio)
    with pytest.raises(VoxlensError, match="one recording"):
        model.activations((make_noise((16, 4000)), SAMPLE_RATE))
    with pytest.raises(VoxlensError, match="Unknown layer 'T3'"):
        model.activations(tmp_path / "a.wav", ["T3"])


@pytest.mark.parametrize(
    "hypothesis, reference, distance",
    [("kitten", "sitting", 3), ("", "abc", 3), ("abc", "", 3), ("ad", "abcd", 2), ([1, 2], [2, 1], 2)],
)
def test_edit_distance(hypothesis, reference, distance):
    assert compute_edit_distance(hypothesis, reference) == distance
