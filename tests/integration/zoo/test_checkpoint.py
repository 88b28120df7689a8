import os
import shutil
from pathlib import Path

import pytest
import torch

from voxlens.core.errors import VoxlensError
from voxlens.zoo import load
from voxlens.zoo.mlp.module import MLP


@pytest.fixture
def import_sentinel(tmp_path, monkeypatch):
    """Install a module that creates a file when imported, and assert afterwards that it never was."""
    (tmp_path / "trap.py").write_text(f"open({str(tmp_path / 'mark')!r}, 'w').close()\nclass Trap: ...")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    assert not (tmp_path / "mark").exists()


@pytest.fixture
def edit_checkpoint(get_trained_run, tmp_path):
    def edit(change):
        contents = torch.load(get_trained_run("mlp") / "checkpoints/last.ckpt")
        change(contents)
        torch.save(contents, tmp_path / "theirs.ckpt")
        return tmp_path / "theirs.ckpt"

    return edit


def test_pickled_code_is_refused(edit_checkpoint, import_sentinel, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "mark"),)

    with pytest.raises(VoxlensError, match="isn't safe"):
        load(edit_checkpoint(lambda contents: contents.update(extra=Payload())))


def test_lightnings_import_hooks_are_ignored(edit_checkpoint, import_sentinel):
    hooks = {"_instantiator": "trap.Trap", "_class_path": "trap.Trap"}
    assert isinstance(load(edit_checkpoint(lambda contents: contents.update(hyper_parameters=hooks))), MLP)


def test_a_model_file_that_the_checkpoint_names_is_not_imported(edit_checkpoint, import_sentinel, tmp_path):
    with pytest.raises(VoxlensError, match="never imports code"):
        load(edit_checkpoint(lambda contents: contents["voxlens"].update(model=f"{tmp_path}/trap.py:Trap")))


@pytest.mark.parametrize(
    "trainer",
    [
        {"callbacks": [{"class_path": "trap.Trap"}]},
        {"logger": "trap.Trap"},
        {"profiler": {"class_path": "trap.Trap"}},
    ],
)
def test_a_class_that_the_stored_config_names_is_not_imported(
    trainer, edit_checkpoint, import_sentinel, run_cli, tmp_path
):
    file = edit_checkpoint(lambda contents: contents["voxlens"]["config"]["trainer"].update(trainer))
    with pytest.raises(VoxlensError):
        run_cli("fit", "--resume", file, "--trainer.max_steps=9", "--out", tmp_path / "run")


def test_removed_stargan_argument_is_dropped_on_load():
    run = Path(__file__).parents[2] / "data" / "format-2" / "stargan"
    assert "analysis_excerpts" in torch.load(run / "checkpoints/last.ckpt")["voxlens"]["settings"]
    assert "analysis_excerpts" not in load(run).hparams


def test_damaged_foreign_and_newer_files_are_named(edit_checkpoint, tmp_path):
    with pytest.raises(VoxlensError, match="Upgrade voxlens"):
        load(file := edit_checkpoint(lambda contents: contents["voxlens"].update(format=99)))
    os.truncate(shutil.copy(file, tmp_path / "cut.ckpt"), 5000)
    with pytest.raises(VoxlensError, match="damaged"):
        load(tmp_path / "cut.ckpt")
    with pytest.raises(VoxlensError, match="wasn't written by"):
        load(edit_checkpoint(lambda contents: contents.pop("voxlens")))
