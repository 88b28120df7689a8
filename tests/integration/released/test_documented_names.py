"""Every name in the 0.3.0 manual (README, docs/ and examples/) still resolves.

Users' programs depend on these lists, so a refactoring must never edit them. A deliberate removal needs an
upgrade step in the changelog. `compare --excerpts` and `report --model` were removed that way.
"""

import inspect
import pkgutil
import re
from importlib import import_module
from pathlib import Path

import pytest
import torch
import transformers
import yaml

import voxlens

FORMAT_2_RUNS = Path(__file__).parents[2] / "data" / "format-2"

# By module or class. Dataclass fields and annotated attributes count as members.
MEMBERS = {
    "voxlens": "fit open probe compare study Run Model ProbeResults Comparison VoxlensError",
    "voxlens:Run": "metrics figures module best convert voice test",
    "voxlens:Model": "activations",
    "voxlens:ProbeResults": "table figures",
    "voxlens:Comparison": "table figures",
    "voxlens.callbacks": "SVCCA Probes Tap Track Contents",
    "voxlens.callbacks:Track": "values hop offset",
    "voxlens.callbacks.probes": "TARGETS Target",
    "voxlens.callbacks.probes:TARGETS": "register",
    "voxlens.callbacks.probes.acoustics": "import_torchaudio",
    "voxlens.callbacks.similarity": "MEASURES Streamed cka svcca svcca_interval svcca_null",
    "voxlens.callbacks.similarity:MEASURES": "register",
    "voxlens.callbacks.similarity:Streamed": "update svcca pwcca procrustes interval",
    "voxlens.core.contract": "Tap Track Contents",
    "voxlens.core.measures": "Measure Series",
    "voxlens.datamodules.batch": "Batch Needs",
    "voxlens.datamodules.batch:Batch": "mean draw count mask is_mine __getitem__",
    "voxlens.datamodules.corpora": "CORPORA Corpus Utterance list_utterances",
    "voxlens.datamodules.corpora:CORPORA": "register",
    "voxlens.datamodules.speech": "SpeechData",
    "voxlens.datamodules.streams:STREAMS": "register",
    "voxlens.datamodules.summary:Summary": "features speakers phones",
    "voxlens.zoo": "Needs SpeechModel Tap load register",
    "voxlens.zoo.base:SpeechModel": "needs build summary monitor measures samples excerpt_seconds "
    "speaker_tables phone_tables log_losses log_mean",
    "voxlens.zoo.mlp.module": "MLP",
}

# The optional methods that voxlens looks up on a user's model, by the module that declares their Protocols.
CONTRACT_MEMBERS = {
    "voxlens.core.contract": "analysis_taps analysis_data analysis_feed analysis_contents analysis_unrelated "
    "analysis_unit_taps analysis_references",
    "voxlens.core.scoring": "analysis_scorer",
    "voxlens.zoo.contract": "needs build recall monitor measures departures speaker_tables phone_tables "
    "unused_parameters samples evaluate generate convert",
}

# The leading parameters in order, then after `*` those that are passed only by keyword.
PARAMETERS = {
    "voxlens:fit": "* model data preset trainer svcca probes checkpoints wandb config resume init_from "
    "seed_everything compile out",
    "voxlens:open": "source * model",
    "voxlens:probe": "source * data targets erase layers utterances out model positions",
    "voxlens:compare": "first second * data layers out model utterances measures",
    "voxlens:study": "name * preset seeds out plan_only",
    "voxlens:Run": "folder * model",
    "voxlens:Run.convert": "self waveform rate target * source pitch",
    "voxlens:Run.voice": "self recordings",
    "voxlens:Run.test": "self * unseen",
    "voxlens:Model.activations": "self audio layers * speaker text",
    "voxlens.callbacks:Tap": "name module unit_axis time_axis hop offset group * lengths",
    "voxlens.callbacks:Track": "values hop offset",
    "voxlens.callbacks:Contents": "* lengths ids waveform labels segments",
    "voxlens.callbacks.probes:Target": "name function measure * label unit about tier unseen_speakers costly",
    "voxlens.callbacks.similarity:Streamed.update": "self x y * fold",
    "voxlens.callbacks.similarity:svcca_interval": "x y utterances",
    "voxlens.callbacks.similarity:svcca_null": "x y utterances",
    "voxlens.core.measures:Measure": "key label * low high by_layer unit better limits kind controls "
    "baselines gap method facts detail",
    "voxlens.core.measures:Series": "key label * low high",
    "voxlens.datamodules.batch:Needs": "streams * crop clock phone_span",
    "voxlens.datamodules.corpora:Utterance": "id audio speaker sentence * split text labels words start stop "
    "attributes",
    "voxlens.datamodules.corpora:list_utterances": "corpus root",
    "voxlens.datamodules.speech:SpeechData": "* corpus root speakers download batch_size sample_rate "
    "f0_tracker labels phone_folding",
    "voxlens.zoo.base:SpeechModel.log_mean": "self key value * weight",
}

REGISTERED_NAMES = {
    "voxlens.datamodules.corpora:CORPORA": "demo folder vcc vctk arctic timit librispeech",
    "voxlens.datamodules.streams:STREAMS": "mel mcep f0",
    "voxlens.callbacks.similarity:MEASURES": "cka pwcca procrustes",
    "voxlens.callbacks.probes:TARGETS": "f0 band_energy phone phone_token word speaker waveform next_sample "
    "wideband narrowband mel mfcc abx_within abx_across cca_phone cca_word cca_mel",
}

DATA_FLAGS = "--data --data.root --data.speakers --data.labels --data.phone_folding --data.download"
FLAGS = {
    "fit": "--model --data --preset --config --resume --init_from --seed_everything --compile --out",
    "prepare": "--model --data",
    "test": "--model --data --data.root --data.labels --split --unseen",
    "convert": "--model --target --source --keep --pitch --out --overwrite",
    "generate {runs}/wavenet": "--model --out --overwrite --seconds --seed --temperature --prompt",
    "generate {runs}/mlp": "--phones --noise --no-band_pass",
    "probe": f"--model --targets --erase --layers --layer --utterances --out {DATA_FLAGS}",
    "compare": f"--model --measures --layers --utterances --out {DATA_FLAGS}",
    "report": "--out --separate",
    "study": "--preset --seeds --out --print",
}

# The settings of `fit`, as in `--svcca.every`.
SECTION_SETTINGS = {
    "data": "root speakers labels phone_folding download batch_size sample_rate f0_tracker",
    "trainer": "accelerator accumulate_grad_batches devices max_epochs max_steps num_nodes precision "
    "val_check_interval",
    "svcca": "every layers measures memory samples",
    "probes": "every targets positions max_units ridge",
    "checkpoints": "every keep patience",
    "wandb": "mode project audio",
}
MODEL_SETTINGS = {
    "stargan": "width first_width channels blocks crop critic_steps matching modulation flat residual skip "
    "start lr beta1 decay",
    "wavenet": "units condition smooth_start crop lr beta2 warmup decay",
    "mlp": "phones two_branch lr decay",
    "finetune": "pretrained head lr head_lr warmup decay train_front_end frozen_layers fill_window",
}


def list_members(owner):
    """Return the attribute names of `owner`, with those that a class only annotates."""
    classes = getattr(owner, "__mro__", ())
    return {*dir(owner), *(name for cls in classes for name in inspect.get_annotations(cls))}


@pytest.mark.parametrize("path", MEMBERS)
def test_members_exist(path):
    owner = pkgutil.resolve_name(path)
    members = list_members(owner)
    assert [name for name in MEMBERS[path].split() if not (name in members or hasattr(owner, name))] == []


@pytest.mark.parametrize("path", CONTRACT_MEMBERS)
def test_contract_members_are_declared(path):
    protocols = [
        value for value in vars(import_module(path)).values() if hasattr(value, "__protocol_attrs__")
    ]
    declared = {name for protocol in protocols for name in protocol.__protocol_attrs__}
    assert set(CONTRACT_MEMBERS[path].split()) <= declared


@pytest.mark.parametrize("path", PARAMETERS)
def test_parameters_keep_their_names_and_order(path):
    positional, _, keywords = (part.split() for part in PARAMETERS[path].partition("*"))
    parameters = list(inspect.signature(pkgutil.resolve_name(path)).parameters)
    assert parameters[: len(positional)] == positional
    assert set(keywords) <= set(parameters)


def test_callbacks_accept_their_keyword_arguments(tmp_path):
    from voxlens.callbacks import SVCCA, Probes

    shared = dict.fromkeys(["layers", "data", "feed", "contents", "unit_axis", "hop"])
    shared |= {"every": 3, "out": tmp_path, "name": "noisy"}
    svcca = SVCCA(**shared, unrelated=None, measures=["cka"], samples=4096, memory=1.0)
    probes = Probes(**shared, targets=["f0"], positions=1000, max_units=64, ridge=0.1)
    assert svcca.state_key != probes.state_key


@pytest.mark.parametrize("path", REGISTERED_NAMES)
def test_registries_hold_the_built_in_names(path):
    assert set(REGISTERED_NAMES[path].split()) <= set(pkgutil.resolve_name(path))


@pytest.mark.parametrize("command", FLAGS)
def test_help_lists_the_flags(command, run_cli, capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        run_cli(*(word.format(runs=FORMAT_2_RUNS) for word in command.split()), "--help")
    assert set(FLAGS[command].split()) <= set(re.findall(r"--[\w.-]*\w", capsys.readouterr().out))


@pytest.mark.parametrize("model", MODEL_SETTINGS)
def test_fit_has_the_settings(model, run_cli, capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        run_cli("fit", "--model", model, "--preset", "small", "--print_config")
    config = yaml.safe_load(capsys.readouterr().out)
    for section, settings in (SECTION_SETTINGS | {"model": MODEL_SETTINGS[model]}).items():
        assert set(settings.split()) <= set(config[section]), section


def test_list_shows_the_models_presets_and_studies(run_cli, capsys):
    run_cli("list")
    studies = ["init-similarity", "transfer", "frozen-layers", "depth", "wavenet-probes", "phone-context"]
    expected = {*MODEL_SETTINGS, "demo", "small", "paper", *studies}
    assert expected <= set(re.findall(r"[\w-]+", capsys.readouterr().out))


def test_run_has_its_folder_metric_columns_and_figure():
    run = voxlens.Run(FORMAT_2_RUNS / "mlp")
    assert run.folder == FORMAT_2_RUNS / "mlp"
    assert {"step", "key", "value", "family", "name", "layer"} <= set(run.metrics())
    assert "svcca_by_layer" in run.figures
    assert run.best.summary.features.sample_rate == 16000


def test_pretrained_module_exposes_its_network_and_outlets(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.Wav2Vec2Config(**sizes, conv_dim=[4] * 7, num_conv_pos_embeddings=4)
    transformers.Wav2Vec2Model(config).save_pretrained(tmp_path)
    encoder = voxlens.open(tmp_path).module.encoder
    assert isinstance(encoder.network, transformers.Wav2Vec2Model)
    assert isinstance(encoder.outlets["T2"], torch.nn.Module)
