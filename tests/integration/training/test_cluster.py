"""Launchers, simulated by their environment variables."""

import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.utilities import rank_zero_only

import voxlens
from voxlens.core.errors import VoxlensError
from voxlens.core.metrics import read_metrics
from voxlens.training import cluster
from voxlens.training.cli import VoxlensCLI
from voxlens.training.process import override_environment, restore_process_state
from voxlens.training.request import parse_options, resolve_request
from voxlens.training.trainer import make_layout_trainer

SLURM = {"SLURM_JOB_NAME": "job", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"}
BATCH_SCRIPT = SLURM | {"ENVIRONMENT": "BATCH"}
SRUN = BATCH_SCRIPT | {"SLURM_STEP_ID": "0"}
SECOND_TASK = SRUN | {"SLURM_PROCID": "1", "SLURM_LOCALID": "1"}
TWO_TASKS = {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2"}
TORCHRUN = {"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": "4", "RANK": "0", "LOCAL_RANK": "0"}


def describe_layout(variables, *flags):
    with override_environment(variables), restore_process_state():
        layout = make_layout_trainer(VoxlensCLI(resolve_request(parse_options(["--model=mlp", *flags]))))
        return layout.global_rank, layout.world_size, cluster.starts_child_ranks(layout)


@pytest.mark.parametrize(
    ("variables", "devices", "expected"),
    [
        (SECOND_TASK | TWO_TASKS, 1, (0, 1, False)),
        (SECOND_TASK | TWO_TASKS, 2, (1, 2, False)),
        (BATCH_SCRIPT | {"SLURM_NTASKS": "1"}, 2, (0, 2, True)),
        (SRUN | {"SLURM_NTASKS": "1", "SLURM_NTASKS_PER_NODE": "1"}, 2, (0, 2, True)),
        (BATCH_SCRIPT | TWO_TASKS, 2, (0, 2, True)),
    ],
)
def test_slurm_supplies_the_ranks_only_when_its_tasks_form_one_run(variables, devices, expected):
    assert describe_layout(variables, f"--trainer.devices={devices}") == expected


@pytest.mark.parametrize(
    ("variables", "flag", "message"),
    [
        (TORCHRUN, "--trainer.devices=1", "torchrun started 4"),
        (SRUN | {"SLURM_NTASKS": "4"}, "--trainer.devices=2", "ntasks-per-node"),
        (SRUN | TWO_TASKS | {"SLURM_NTASKS": "4"}, "--trainer.devices=2", "srun started 4"),
        (BATCH_SCRIPT | TWO_TASKS, "--trainer.num_nodes=2", "Start it with srun"),
    ],
)
def test_a_launcher_that_contradicts_the_settings_is_named(variables, flag, message):
    with pytest.raises(VoxlensError, match=message):
        describe_layout(variables, flag)


class ConstantLogger(BoringModel):
    def validation_step(self, batch, index):
        self.log("val_loss", torch.tensor(2.0))

    def test_step(self, batch, index):
        self.log("test_loss", torch.tensor(3.0))


def test_an_independent_slurm_task_trains_and_tests_a_complete_run(disable_report, monkeypatch, tmp_path):
    monkeypatch.setattr(rank_zero_only, "rank", 1)  # Lightning reads SLURM_PROCID on import.
    options = {"trainer": {"max_steps": 2}, "svcca": {"every": 0}, "probes": {"every": 0}}
    with override_environment(SECOND_TASK | {"SLURM_NTASKS": "4"}):
        run = voxlens.fit(ConstantLogger, **options, out=tmp_path)
    assert read_metrics(tmp_path)["val_loss"] == {2: 2}
    with override_environment(BATCH_SCRIPT | {"SLURM_NTASKS": "4"}):
        assert run.test() == {"test_loss": 3}
    assert rank_zero_only.rank == 1


@pytest.mark.parametrize(("status", "expected_output"), [(143, "requeue 7\n"), (0, ""), (1, "")])
def test_the_documented_slurm_script_requeues_only_a_stopped_run(status, expected_output, tmp_path):
    page = (Path(__file__).parents[3] / "docs/scaling.md").read_text()
    for name, body in (("srun", f"exit {status}"), ("scontrol", 'echo "$@"')):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    command = ["bash", "-c", re.search(r"```bash\n(.*?)```", page, re.DOTALL)[1]]
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    process = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert process.stdout == expected_output
    assert process.returncode == status
