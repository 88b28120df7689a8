import json
import shutil

import numpy as np
import pytest
import torch
import yaml

import voxlens
from voxlens import VoxlensError
from voxlens.core.metrics import read_metrics
from voxlens.datamodules.speech import SpeechData
from voxlens.zoo import load
from voxlens.zoo.checkpoint import read_checkpoint
from voxlens.zoo.mlp.module import MLP

pytestmark = pytest.mark.usefixtures("disable_report", "limit_analyses", "disable_samples")
NO_ANALYSES = {"svcca": {"every": 0}, "probes": {"every": 0}}


def test_metrics_are_a_table_with_the_parts_of_each_key(get_trained_run):
    table = voxlens.Run(get_trained_run("mlp")).metrics()
    curves = {key: dict(zip(rows["step"], rows["value"], strict=True)) for key, rows in table.groupby("key")}
    np.testing.assert_equal(curves, read_metrics(get_trained_run("mlp")))
    parts = table.drop_duplicates("key").set_index("key")[["family", "name", "layer"]]
    layer = parts.query("family == 'svcca'")["layer"].iloc[0]
    assert parts.loc[f"svcca/{layer}"].tolist() == ["svcca", "", layer]
    assert parts.loc[f"probe/band_energy/{layer}"].tolist() == ["probe", "band_energy", layer]
    assert parts.loc["val/mse"].tolist() == ["val", "mse", ""]
    assert layer in voxlens.Run(get_trained_run("mlp"))._repr_html_()


def test_a_name_a_class_and_an_instance_train_as_the_command_does(
    get_trained_run, assert_same_weights, tmp_path
):
    stored = yaml.safe_load((get_trained_run("mlp") / "config.yaml").read_text())
    settings = {key: value for key, value in stored["model"].items() if key != "name"}
    trainer = {"max_steps": np.int64(4), "val_check_interval": 2, "precision": 32}
    call_forms = {
        "name": ("mlp", {"model": settings, "data": stored["data"]}),
        "class": (MLP, {"model": settings, "data": SpeechData(**stored["data"])}),
        "instance": (MLP(**settings), {"data": stored["data"]}),
    }
    for name, (module, options) in call_forms.items():
        run = voxlens.fit(
            module, **options, preset="demo", trainer=trainer, **NO_ANALYSES, out=tmp_path / name
        )
        assert_same_weights(get_trained_run("mlp"), run.folder)
        assert voxlens.open(run).step == 4
        assert isinstance(load(run.folder), MLP)


def test_a_trained_instance_keeps_its_weights_as_the_start(get_trained_run, tmp_path):
    module = load(get_trained_run("mlp")).train()
    before = {name: weights.clone() for name, weights in module.named_parameters()}
    data = read_checkpoint(get_trained_run("mlp"), "best").metadata.config["data"]
    run = voxlens.fit(module, data=data, trainer={"max_steps": 1}, **NO_ANALYSES, out=tmp_path)
    assert all(torch.equal(voxlens.open(run).initial[name], weights) for name, weights in before.items())


PLUGIN_SOURCE = """
import numpy as np
from voxlens.callbacks import Track

def loud(contents):
    return Track(contents.waveform.values.abs(), contents.waveform.hop)

def overlap(x, y):
    return float(np.corrcoef(x.mean(1), y.mean(1))[0, 1])
"""


def test_user_code_is_imported_from_yaml_and_flags_but_not_from_a_stored_run(
    run_cli, make_fit_arguments, tmp_path
):
    file, run = tmp_path / "plugin.py", tmp_path / "run"
    file.write_text(PLUGIN_SOURCE)
    (tmp_path / "mine.yaml").write_text(json.dumps({"probes": {"targets": [f"{file}:loud"]}}))
    flags = ["--config", tmp_path / "mine.yaml", f"--svcca.measures=[{file}:overlap]"]
    run_cli("fit", *make_fit_arguments("mlp", 1), *flags, "--out", run)
    assert {"loud", "overlap"} <= {*(table := voxlens.Run(run).metrics())["name"], *table["family"]}
    with pytest.raises(VoxlensError, match=r"Pass \W+probes\.targets`? again"):
        run_cli("fit", "--resume", run, "--trainer.max_steps=2", flags[-1])
    run_cli("fit", "--resume", run, "--trainer.max_steps=2", *flags)


@pytest.mark.parametrize("damage", ["cut", "zeroed", "empty"])
def test_damaged_checkpoint_error_names_the_newest_intact_one(damage, get_trained_run, tmp_path):
    run = shutil.copytree(get_trained_run("mlp"), tmp_path / "run")
    for name in ("last", "best", "step-0000004"):
        original = (file := run / f"checkpoints/{name}.ckpt").read_bytes()
        half = len(original) // 2
        zeroed = original[:half] + bytes(2000) + original[half + 2000 :]
        file.write_bytes({"cut": original[:half], "zeroed": zeroed, "empty": b""}[damage])
    with pytest.raises(VoxlensError, match=r"last\.ckpt is damaged.*step-0000002\.ckpt, from step 2"):
        voxlens.fit(resume=run)


def test_an_opened_checkpoint_is_not_mapped(get_trained_run, tmp_path):
    file = shutil.copy(get_trained_run("mlp") / "checkpoints/last.ckpt", tmp_path / "copy.ckpt")
    opened = read_checkpoint(file, "latest")
    with file.open("r+b") as handle:  # A mapped tensor would turn to zeros.
        handle.write(bytes(file.stat().st_size))
    original = read_checkpoint(get_trained_run("mlp"), "latest").contents["state_dict"]
    torch.testing.assert_close(opened.contents["state_dict"], original, rtol=0, atol=0)


def test_inherited_training_recordings_are_never_held_out(get_trained_run, tiny_corpus, tmp_path):
    """The recordings are renumbered, so that the corpus's own split would hold out others."""

    def get_fingerprints(run):
        summary = read_checkpoint(run, "latest").metadata.summary
        return {
            split: {summary.recordings[name].fingerprint for name in summary.splits[split]}
            for split in summary.splits
        }

    for file in tiny_corpus.glob("*/s*"):
        directory = tmp_path / "voices" / file.parent.name
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, directory / f"take{int(file.stem[1:]) * 5 % 13}{file.suffix}")
    options = {"data": {"root": tmp_path / "voices"}, "trainer": {"max_steps": 1}, **NO_ANALYSES}
    second = voxlens.fit(init_from=get_trained_run("mlp"), **options, out=tmp_path / "second")
    third = voxlens.fit(init_from=second, **options, out=tmp_path / "third")
    for run in (second, third):
        held_out = get_fingerprints(run)["val"] | get_fingerprints(run)["test"]
        assert held_out
        assert not held_out & get_fingerprints(get_trained_run("mlp"))["train"]
