"""Each adapter against transformers' own model, on small random configs."""

import functools
import json
import shutil
from contextlib import ExitStack

import pytest
import tokenizers
import torch
import transformers as hf
from torch.testing import assert_close

import voxlens
from voxlens.adapters import ADAPTERS
from voxlens.core.errors import VoxlensError
from voxlens.zoo.pretrained import load_pretrained, wrap_pretrained

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
WAVEFORM = {"conv_dim": [8] * 7, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
WAVEFORM |= {"feat_extract_norm": "layer"}
SEANET = {"hidden_size": 16, "num_filters": 2, "codebook_size": 64}
TOWER = SIZES | {"num_mel_bins": 20, "max_source_positions": 100}
TEXT = SIZES | {"vocab_size": 8, "num_key_value_heads": 2, "head_dim": 8}
PARAKEET = SIZES | {"subsampling_conv_channels": 4, "conv_kernel_size": 3}
STACKS = ("encoder", "decoder")
SEQ2SEQ = {f"{stack}_{size}": 2 for stack in STACKS for size in ("layers", "attention_heads", "ffn_dim")}
MOONSHINE = {f"{stack}_num_{size}": 2 for stack in STACKS for size in ("hidden_layers", "attention_heads")}


def number_paths(prefix, path, indices):
    return {f"{prefix}{number}": path.format(index) for number, index in enumerate(indices, 1)}


def list_blocks(stack, last_path=None):
    """Return the paths of T0..T2. A leading `<` selects the module's input."""
    return {"T0": f"<{stack}.0", "T1": f"{stack}.0", "T2": last_path or f"{stack}.1"}


def list_tower_layers(last_path=None):
    convolutions = number_paths("C", "model.audio_tower.conv{}", (1, 2))
    return convolutions | list_blocks("model.audio_tower.layers", last_path)


make_whisper_extractor = functools.partial(hf.WhisperFeatureExtractor, feature_size=20, chunk_length=2)
ENCODEC_LAYERS = number_paths("C", "encoder.layers.{}", (3, 6, 9, 12))
ENCODEC_LAYERS |= {"LSTM": "encoder.layers.13", "Z": "encoder.layers.15"}
# For each case: the model's class, its config's arguments, its feature extractor and its layers' paths.
CASES = {
    "mimi": (
        "MimiModel",
        SIZES
        | SEANET
        | {"num_key_value_heads": 2, "upsample_groups": 16, "num_quantizers": 3}
        | {"codebook_dim": 8, "vector_quantization_hidden_dimension": 8},
        hf.EncodecFeatureExtractor,
        number_paths("C", "encoder.encoder_seanet.layers.{}", (3, 6, 9, 12))
        | list_blocks("encoder.encoder_transformer.layers")
        | {"Z": "encoder.downsample"},
    ),
    "encodec": (
        "EncodecModel",
        SEANET | {"target_bandwidths": [1.5]},
        hf.EncodecFeatureExtractor,
        ENCODEC_LAYERS,
    ),
    "encodec, normalized and not causal": (
        "EncodecModel",
        SEANET | {"target_bandwidths": [1.5], "normalize": True, "use_causal_conv": False},
        hf.EncodecFeatureExtractor,
        ENCODEC_LAYERS,
    ),
    "dac": (
        "DacModel",
        {"encoder_hidden_size": 2, "decoder_hidden_size": 16, "n_codebooks": 3, "sampling_rate": 44100},
        functools.partial(hf.DacFeatureExtractor, sampling_rate=44100),
        number_paths("C", "encoder.block.{}", range(4)) | {"Z": "encoder.conv2"},
    ),
    "moonshine": (
        "MoonshineForConditionalGeneration",
        MOONSHINE | {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 8},
        functools.partial(hf.Wav2Vec2FeatureExtractor, do_normalize=False),
        number_paths("C", "model.encoder.conv{}", (1, 2, 3))
        | list_blocks("model.encoder.layers", "model.encoder.layer_norm"),
    ),
    "parakeet": (
        "ParakeetForCTC",
        {"encoder_config": PARAKEET, "vocab_size": 8, "pad_token_id": 7},
        hf.ParakeetFeatureExtractor,
        list_blocks("encoder.layers"),
    ),
    "ast": (
        "ASTForAudioClassification",
        SIZES | {"num_mel_bins": 36, "max_length": 200},
        functools.partial(hf.ASTFeatureExtractor, num_mel_bins=36, max_length=200),
        list_blocks("audio_spectrogram_transformer.layers"),
    ),
    "speecht5": (
        "SpeechT5ForSpeechToText",
        SEQ2SEQ | WAVEFORM | {"hidden_size": 16},
        hf.SpeechT5FeatureExtractor,
        number_paths("C", "speecht5.encoder.prenet.feature_encoder.conv_layers.{}", range(7))
        | list_blocks("speecht5.encoder.wrapped_encoder.layers"),
    ),
    "xvector": (
        "WavLMForXVector",
        SIZES | WAVEFORM | {"tdnn_dim": [8] * 5, "xvector_output_dim": 8, "use_weighted_layer_sum": True},
        hf.Wav2Vec2FeatureExtractor,
        number_paths("C", "wavlm.feature_extractor.conv_layers.{}", range(7))
        | list_blocks("wavlm.encoder.layers")
        | number_paths("X", "tdnn.{}", range(5))
        | {"xvector": "feature_extractor"},
    ),
    "qwen2-audio": (
        "Qwen2AudioForConditionalGeneration",
        {"audio_config": TOWER, "text_config": TEXT, "audio_token_index": 7},
        make_whisper_extractor,
        list_tower_layers() | {"Z": "model.audio_tower.layer_norm"},
    ),
    "voxtral": (
        "VoxtralForConditionalGeneration",
        {"audio_config": TOWER, "text_config": TEXT},
        make_whisper_extractor,
        list_tower_layers("model.audio_tower.layer_norm"),
    ),
    "generic": (
        "SEWDForCTC",
        SIZES | WAVEFORM | {"conv_dim": [8] * 2, "conv_kernel": [20, 30], "conv_stride": [16, 20]},
        hf.Wav2Vec2FeatureExtractor,
        number_paths("L", "sew_d.feature_extractor.conv_layers.{}", range(2))
        | {"L3": "sew_d.encoder.encoder.layer.0", "L4": "sew_d.encoder.encoder.layer.1"},
    ),
}
CODECS = ["mimi", "encodec", "dac"]


def build_network(case, seed=0):
    class_name, settings, *_ = CASES[case]
    model_class = getattr(hf, class_name)
    torch.manual_seed(seed)
    network = model_class(model_class.config_class(**json.loads(json.dumps(settings)))).eval()
    if "quantizer" in dict(network.named_children()):  # Its codebooks are zero.
        ADAPTERS[network.config.model_type](network.config).complete_initialization(network)
    return network


@pytest.fixture(scope="module")
def get_directory(tmp_path_factory):
    @functools.cache
    def save_model(case):
        directory = tmp_path_factory.mktemp("model")
        build_network(case).save_pretrained(directory)
        CASES[case][2]().save_pretrained(directory)
        return directory

    return save_model


def list_selected_codewords(network, features):
    """Return each codebook's (1, frames, units) vectors for the codes that transformers returns."""
    codes = network.encode(features["input_values"]).audio_codes.flatten(0, -2)
    tables = [
        module.weight if isinstance(module, torch.nn.Embedding) else module.embed
        for name, module in network.named_modules()
        if name.endswith(".codebook")
    ]
    return {
        f"Q{index + 1}": table[row][None]
        for index, (table, row) in enumerate(zip(tables, codes, strict=True))
    }


@torch.no_grad()
def read_with_plain_hooks(case, waveform):
    """Return the layers of transformers' model on one waveform, as (1, frames, units)."""
    network, extractor, outputs = build_network(case), CASES[case][2](), {}
    options = {"return_attention_mask": True} if case == "qwen2-audio" else {}
    features = extractor(
        waveform.numpy(), sampling_rate=extractor.sampling_rate, return_tensors="pt", **options
    )

    def store_output(name, is_input, module, inputs, output):
        values = inputs if is_input else output
        outputs[name] = (values[0] if isinstance(values, tuple) else values).clone()

    for name, path in CASES[case][3].items():
        hook = functools.partial(store_output, name, path.startswith("<"))
        network.get_submodule(path.lstrip("<")).register_forward_hook(hook)
    codewords = {}
    if "quantizer" in dict(network.named_children()):
        codewords = list_selected_codewords(network, features)
    elif case == "qwen2-audio":
        token_count = ((int(features["attention_mask"].sum()) - 1) // 2 + 1) // 2
        tokens = torch.full((1, token_count), 7)
        network(tokens, features["input_features"], torch.ones_like(tokens), features["attention_mask"])
    elif case == "voxtral":
        network.model.audio_tower(**features)
    else:
        (network.get_encoder() if network.config.is_encoder_decoder else network)(**features)
    for name, values in outputs.items():
        if case == "ast":
            outputs[name] = values[:, 2:].reshape(1, 3, -1, 16).mean(1)
        elif name == "xvector":
            outputs[name] = values[:, None]
        elif name[0] == "C" or name in ("L1", "L2") or (codewords and name[0] != "T"):
            outputs[name] = values.mT
    return outputs | codewords


@torch.no_grad()
def read_outlets(module, waveforms):
    outputs = {}
    with ExitStack() as hooks:
        for name, outlet in module.encoder.outlets.items():
            hooks.enter_context(
                outlet.register_forward_hook(lambda _, __, x, name=name: outputs.update({name: x}))
            )
        module.encoder(torch.nn.utils.rnn.pad_sequence(waveforms, True), list(map(len, waveforms)))
    return outputs


def make_noise(sample_count, seed=0):
    return 0.1 * torch.randn(sample_count, generator=torch.Generator().manual_seed(seed))


def make_click(seconds, sample_rate):
    waveform = make_noise(round(3.6 * sample_rate)) / 30
    waveform[round(seconds * sample_rate) :][:2] += 0.9
    return waveform


@pytest.mark.parametrize("case", CASES)
def test_layers_equal_plain_hooks_in_any_batch_and_locate_a_click(case, get_directory):
    model = voxlens.open(get_directory(case))
    sample_rate = model.module.encoder.sample_rate
    waveform = make_noise(sample_rate + 777)
    tracks, expected = model.activations((waveform, sample_rate)), read_with_plain_hooks(case, waveform)
    other_rows = [make_noise(len(waveform) + 3000, 1), make_noise(len(waveform), 2), make_noise(7000, 3)]
    batched = read_outlets(model.module, [waveform, *other_rows])
    assert list(tracks) == list(expected)
    for name, track in tracks.items():
        frame_count = track.values.shape[1]
        assert_close(track.values, expected[name][:, :frame_count], atol=2e-5, rtol=1e-3, msg=name)
        assert_close(batched[name][:1, :frame_count], track.values, atol=2e-5, rtol=1e-3, msg=name)
        if name == "xvector":
            assert frame_count == 1
        elif case in (
            "ast",
            "qwen2-audio",
            "voxtral",
            "dac",
            "parakeet",
        ):  # transformers returns padding too.
            end_time = track.offset + track.hop * frame_count
            assert end_time == pytest.approx(len(waveform) / sample_rate, abs=1.5 * track.hop)
        else:
            assert frame_count == expected[name].shape[1]

    # The click is in the second window. The baseline has it later, so that both are normalized alike.
    model.module.encoder.window_size = min(model.module.encoder.window_size, 2 * sample_rate)
    click_time = 2.413
    tracks, baseline = (
        model.activations((make_click(seconds, sample_rate), sample_rate))
        for seconds in (click_time, click_time + 0.8)
    )
    for name, track in tracks.items():
        if name == "xvector":
            continue
        energy = (track.values - baseline[name].values)[0].square().sum(1)
        delays = track.offset + track.hop * torch.arange(len(energy), dtype=torch.float64) - click_time
        energy[delays > 0.4] = 0
        if case in ("mimi", "encodec"):  # A causal layer first responds in the frame that holds the click.
            delay, tolerance = delays[energy > 1e-8 * energy.max()][0], track.hop / 2
        else:
            response = delays[energy > 0.02 * energy.max()]
            delay, tolerance = (response[0] + response[-1]) / 2, max(track.hop, 0.001)
        if name[0] == "Q":  # A code changes only if the latent crosses a boundary.
            delay, tolerance = delays[energy > 1e-3 * energy.max()].abs().min(), 1.5 * track.hop
        assert abs(delay) <= tolerance + 1e-6, name


@pytest.mark.parametrize("case", CASES)
def test_an_in_memory_model_equals_its_directory_and_is_not_modified(case, get_directory):
    network = build_network(case).train()
    network.name_or_path = str(get_directory(case))
    module_names, waveforms = [name for name, _ in network.named_modules()], [make_noise(9000)]
    wrapped = wrap_pretrained(network)
    assert_close(
        read_outlets(wrapped, waveforms), read_outlets(load_pretrained(get_directory(case)), waveforms)
    )
    assert all(module.training for module in network.modules())
    assert [name for name, _ in network.named_modules()] == module_names
    assert wrapped.analysis_unrelated().state_dict().keys() == wrapped.state_dict().keys()


def test_an_in_memory_model_without_files_gets_the_default_preprocessing():
    wrapped = wrap_pretrained(build_network("dac").to(torch.bfloat16))
    assert wrapped.encoder.sample_rate == 44100
    assert wrapped(make_noise(1024)[None]).dtype == torch.float32


@pytest.mark.parametrize("case", CODECS)
def test_the_control_of_a_codec_uses_many_codewords_of_its_own(case, get_directory):
    model, waveform = voxlens.open(get_directory(case)), make_noise(48000) / 5
    expected = read_outlets(model.module.analysis_unrelated(), [waveform])
    read_outlets(model.module, [waveform])  # Mimi now caches its trained codewords.
    model.module.load_state_dict(model.initial, strict=False)
    assert_close(read_outlets(model.module, [waveform]), expected)
    for name in ("Q1", "Q2", "Q3"):
        assert len(expected[name][0].round(decimals=5).unique(dim=0)) >= 8


def test_editing_a_layer_of_ast_changes_the_later_layers(get_directory):
    module, waveforms = load_pretrained(get_directory("ast")), [make_noise(16000)]
    before = read_outlets(module, waveforms)
    module.encoder.outlets["T1"].register_forward_hook(lambda _, __, values: values + 1)
    assert_close(
        read_outlets(module, waveforms)["T2"], before["T2"] + 1, atol=1e-4, rtol=0
    )  # Blocks normalize.


def test_the_decoder_of_moonshine_equals_its_hidden_states(tmp_path):
    network, waveform = build_network("moonshine"), make_noise(8000)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 3, "b": 4}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    network.save_pretrained(tmp_path)
    tracks = voxlens.open(tmp_path).activations((waveform, 16000), "D*", text="a b a")
    output = network(
        waveform[None], decoder_input_ids=torch.tensor([[1, 3, 4, 3]]), output_hidden_states=True
    )
    assert_close(
        [track.values for track in tracks.values()],
        [states[:, 1:] for states in output.decoder_hidden_states],
    )


def test_only_the_shards_of_a_tower_are_needed(get_directory, tmp_path):
    build_network("voxtral").save_pretrained(tmp_path, max_shard_size="4KB")
    shards = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    other_shards = set(shards.values()) - {shard for name, shard in shards.items() if "audio_tower" in name}
    for shard in other_shards:
        (tmp_path / shard).unlink()
    assert other_shards
    assert_close(
        load_pretrained(tmp_path).state_dict(), load_pretrained(get_directory("voxtral")).state_dict()
    )


def test_codecs_with_different_sample_rates_are_compared(get_directory, tiny_corpus):
    options = {"data": {"root": tiny_corpus}, "layers": ["Z"], "utterances": 12}
    assert len(voxlens.compare(get_directory("mimi"), get_directory("dac"), **options).table) > 0


def test_a_speaker_embedding_is_probed(get_directory, tiny_corpus):
    options = {"data": {"root": tiny_corpus}, "layers": ["xvector"], "utterances": 12}
    assert "xvector" in set(
        voxlens.probe(get_directory("xvector"), targets=["speaker"], **options).table["layer"]
    )


def add_lora(case, directory, **settings):
    peft = pytest.importorskip("peft")
    network = build_network(case)
    network.name_or_path = str(directory)
    return peft.get_peft_model(network, peft.LoraConfig(r=2, init_lora_weights=False, **settings))


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("moonshine", {"target_modules": ["q_proj", "fc1"]}),
        ("generic", {"target_modules": ["dense"], "modules_to_save": ["lm_head", "feature_projection"]}),
        ("parakeet", {"target_modules": ["v_proj"], "use_dora": True}),
        ("xvector", {"target_modules": ["output_dense"], "modules_to_save": ["projector"]}),
        (
            "voxtral",
            {"target_modules": ["v_proj"], "alpha_pattern": {"audio_tower.layers.1.self_attn.v_proj": 3}},
        ),
    ],
)
def test_a_lora_checkpoint_equals_the_model_that_peft_merges(case, settings, get_directory, tmp_path):
    network = add_lora(case, get_directory(case), **settings)
    for parameter in network.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1
    network.save_pretrained(tmp_path)
    in_memory, loaded = wrap_pretrained(network), load_pretrained(tmp_path)
    expected = wrap_pretrained(network.merge_and_unload()).state_dict()
    base = load_pretrained(get_directory(case)).state_dict()
    assert_close(loaded.state_dict(), expected)
    assert_close(in_memory.state_dict(), expected)
    assert not all(base[name].equal(expected[name]) for name in base)


def test_a_lora_checkpoint_that_does_not_fit_its_base_is_refused(get_directory, tmp_path):
    base = shutil.copytree(get_directory("parakeet"), tmp_path / "base")
    add_lora("moonshine", base, target_modules=["q_proj"]).save_pretrained(tmp_path / "lora")
    with pytest.raises(VoxlensError, match="LoRA weights"):
        load_pretrained(tmp_path / "lora")
    shutil.rmtree(base)
    with pytest.raises(VoxlensError, match="base_model_name_or_path"):
        load_pretrained(tmp_path / "lora")
