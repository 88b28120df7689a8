import os
import shutil
import signal
from pathlib import Path

import pytest

from voxlens.core.metrics import read_metrics
from voxlens.zoo.checkpoint import read_checkpoint

FAULT_SCRIPT = Path(__file__).with_name("fault_injection.py")
NO_ANALYSES = ["--svcca.every=0", "--probes.every=0"]


@pytest.fixture
def start_fit(start_script):
    def start(*flags, script=FAULT_SCRIPT, **variables):
        return start_script(script, "fit", "--trainer.accelerator=cpu", *flags, **variables)

    return start


def make_slurm_variables(task_count, task_index=0):
    variables = {"SLURM_JOB_NAME": "job", "SLURM_JOB_ID": "1", "SLURM_NODEID": "0"}
    variables |= dict.fromkeys(["SLURM_NTASKS", "SLURM_NTASKS_PER_NODE"], str(task_count))
    return variables | dict.fromkeys(["SLURM_PROCID", "SLURM_LOCALID"], str(task_index))


def wait_for_all(jobs):
    """Return each job's exit status, and their joined output."""
    return [job.wait() for job in jobs], "".join(job.output for job in jobs)


@pytest.fixture
def start_with_torchrun(start_fit, make_rendezvous_variables):
    """Starts two ranks, with the variables that torchrun sets inside a SLURM job of one task."""

    def start(*flags, **variables):
        variables |= {"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": "2", "GROUP_RANK": "0"}
        variables |= make_slurm_variables(1) | make_rendezvous_variables()
        return [start_fit(*flags, "--trainer.devices=2", RANK=n, LOCAL_RANK=n, **variables) for n in "01"]

    return start


def assert_close_metrics(expected_run, actual_run):
    expected, actual = read_metrics(expected_run), read_metrics(actual_run)
    assert actual.keys() == expected.keys()
    for key in expected:
        if key.startswith(("train/", "val/", "svcca/", "cka/", "probe/f0/")):
            assert actual[key] == pytest.approx(expected[key], rel=2e-3, abs=2e-3), key


def assert_stopped_cleanly(output, run):
    assert output.count("Stopped and saved") == 1, output
    assert "Traceback" not in output
    assert (run / "report.html").exists()


def test_a_run_that_is_stopped_and_killed_ends_like_an_uninterrupted_run(
    start_fit, make_fit_arguments, get_trained_run, assert_same_weights, tmp_path
):
    flags, run = [*make_fit_arguments("mlp"), "--out", tmp_path], tmp_path
    job = start_fit(*flags, FAULT="all SIGTERM prepare")
    assert job.wait() == 143
    assert "stopped" in job.output
    assert "Traceback" not in job.output

    job = start_fit(*flags, FAULT="all SIGINT analysis")
    assert job.wait() == 130
    assert "--resume" in job.output
    assert read_checkpoint(run, "latest").step == 0
    assert_stopped_cleanly(job.output, run)

    assert start_fit("--resume", run, FAULT="all SIGKILL write-2").wait() == -signal.SIGKILL
    (run / "report.html").unlink()
    job = start_fit("--resume", run, FAULT="all SIGTERM report")
    assert job.wait() == 143
    assert read_checkpoint(run, "latest").finished
    assert_stopped_cleanly(job.output, run)
    assert "site-packages" not in job.output
    assert "Warning" not in job.output

    assert_same_weights(get_trained_run("mlp"), run)
    assert read_metrics(get_trained_run("mlp")) == read_metrics(run)
    assert not list(run.rglob(".draft-*"))


@pytest.mark.usefixtures("disable_samples")
def test_two_ranks_under_torchrun_in_slurm_resume_exactly_after_a_signal_and_a_kill(
    start_with_torchrun, make_fit_arguments, assert_same_weights, run_cli, disable_report, tmp_path
):
    start, flags = start_with_torchrun, [*make_fit_arguments("stargan", steps=6, every=3), *NO_ANALYSES]
    reference, resumed = tmp_path / "reference", tmp_path / "resumed"
    statuses, output = wait_for_all(start(*flags, "--out", reference))
    assert statuses == [0, 0], output
    assert output.count("2 x cpu") == 1

    statuses, output = wait_for_all(start(*flags, "--out", resumed, FAULT="last SIGTERM 2"))
    assert statuses == [143, 143]
    assert read_checkpoint(resumed, "latest").step == 2
    assert_stopped_cleanly(output, resumed)
    assert 0 not in wait_for_all(start("--resume", resumed, FAULT="last SIGKILL 5"))[0]
    assert wait_for_all(start("--resume", resumed))[0] == [0, 0]
    assert_same_weights(reference, resumed)
    assert (reference / "metrics.csv").read_text() == (resumed / "metrics.csv").read_text()

    checkpoint = reference / "checkpoints/step-0000003.ckpt"
    run_cli("fit", "--resume", checkpoint, "--trainer.devices=1", "--out", tmp_path / "one_device")
    assert_close_metrics(reference, tmp_path / "one_device")


NCCL_EXIT_SCRIPT = """
import atexit, runpy, time
import torch

def hang(*arguments):
    time.sleep(1000)

# As under NCCL, destroying the group waits for every rank, and Lightning destroys it at exit.
torch.distributed.destroy_process_group = hang
atexit.register(hang)
runpy.run_path({path!r}, run_name="__main__")
"""


def test_an_error_on_one_rank_ends_every_process_with_its_message(
    start_with_torchrun, make_fit_arguments, tmp_path
):
    script = tmp_path / "nccl.py"
    script.write_text(NCCL_EXIT_SCRIPT.format(path=str(FAULT_SCRIPT)))
    flags = [*make_fit_arguments("mlp"), *NO_ANALYSES, "--out", tmp_path / "run"]
    statuses, output = wait_for_all(start_with_torchrun(*flags, script=script, FAULT="last error 3"))
    assert statuses == [1, 1]
    assert "a fault in one rank" in output


def test_a_hung_collective_times_out(start_with_torchrun, make_fit_arguments, tmp_path):
    first_rank, _ = start_with_torchrun(
        *make_fit_arguments("mlp"), *NO_ANALYSES, "--out", tmp_path, FAULT="last hang 1"
    )
    assert first_rank.wait() == 1
    assert "3000ms" in first_rank.output


def test_one_slurm_task_starts_two_ranks_and_sigint_stops_both(start_fit, make_fit_arguments, tmp_path):
    flags = [*make_fit_arguments("mlp"), "--probes.every=0", "--trainer.devices=2", "--out", tmp_path]
    job = start_fit(*flags, **make_slurm_variables(1), FAULT="all SIGINT analysis")
    assert job.wait() == 130, job.output
    assert "2 x cpu" in job.output
    assert read_checkpoint(tmp_path, "latest").step == 0
    assert_stopped_cleanly(job.output, tmp_path)


def test_a_child_rank_exits_when_rank_0_is_killed_during_startup(start_fit, make_fit_arguments, tmp_path):
    flags = [*make_fit_arguments("mlp"), *NO_ANALYSES, "--trainer.devices=2", "--out", tmp_path]
    assert start_fit(*flags, FAULT="last SIGKILL rendezvous").wait() == -signal.SIGKILL


def test_sigterm_ends_an_srun_task_whose_peer_never_arrives(
    start_fit, make_rendezvous_variables, make_fit_arguments, tmp_path
):
    flags = [*make_fit_arguments("mlp"), *NO_ANALYSES, "--trainer.devices=2", "--out", tmp_path]
    job = start_fit(*flags, **make_slurm_variables(2), **make_rendezvous_variables())
    job.wait_until(lambda: "rank 0 is at the rendezvous" in job.output)
    os.killpg(job.group_id, signal.SIGTERM)
    assert job.wait() == -signal.SIGTERM


def test_two_nodes_with_separate_caches_match_one_process(
    start_fit, make_fit_arguments, make_rendezvous_variables, get_trained_run, tmp_path
):
    expected_run = get_trained_run("stargan")
    for node in "01":  # Each node builds its own packs, from the features that are already computed.
        shutil.copytree(
            Path(os.environ["VOXLENS_CACHE"], "arrays"),
            tmp_path / node / "arrays",
            ignore=shutil.ignore_patterns(".*"),
            copy_function=os.link,
        )
    flags = [*make_fit_arguments("stargan"), "--trainer.num_nodes=2", "--out", tmp_path / "run"]
    variables = make_rendezvous_variables()
    statuses, output = wait_for_all(
        [start_fit(*flags, **variables, NODE_RANK=n, VOXLENS_CACHE=str(tmp_path / n)) for n in "01"]
    )
    assert statuses == [0, 0], output
    assert all(list((tmp_path / node).glob("packs/*.bin")) for node in "01")
    assert_close_metrics(expected_run, tmp_path / "run")


MODEL_WITH_WORKERS = """
import os, signal
import lightning.pytorch as pl, torch
from torch.utils.data import DataLoader

class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
    def training_step(self, batch):
        return (self.weight - batch).square().mean()
    def validation_step(self, batch, index):
        if index == 0:
            os.kill(0, signal.Signals[os.environ["STOP_SIGNAL"]])
        self.log("val_loss", batch.mean())
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
    def train_dataloader(self):
        context = os.environ["START_METHOD"] or None
        return DataLoader(torch.arange(20.0), num_workers=2, multiprocessing_context=context)
    val_dataloader = train_dataloader
"""


@pytest.mark.parametrize(("name", "start_method", "status"), [("SIGTERM", "", 143), ("SIGINT", "fork", 130)])
def test_a_group_signal_during_validation_with_workers_saves_the_run(
    name, start_method, status, start_fit, tmp_path
):
    (tmp_path / "model.py").write_text(MODEL_WITH_WORKERS)
    run = tmp_path / "run"
    flags = [f"--model={tmp_path}/model.py:Model", "--trainer.max_steps=9", "--trainer.val_check_interval=2"]
    job = start_fit(*flags, *NO_ANALYSES, "--out", run, STOP_SIGNAL=name, START_METHOD=start_method)
    assert job.wait() == status, job.output
    assert_stopped_cleanly(job.output, run)
    assert read_checkpoint(run, "latest").step == 2
    assert read_metrics(run)["val_loss"] == {2: 9.5}


UNGUARDED_SCRIPT = """
import sys
import lightning.pytorch as pl, torch, voxlens
from torch.utils.data import DataLoader

class Line(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
    def training_step(self, batch):
        return (self.weight - batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)

print("the script starts")
off, trainer = {"every": 0}, {"devices": 2, "max_steps": 1, "accelerator": "cpu"}
rows = DataLoader([1.0, 2.0, 4.0, 9.0], batch_size=2)
run = voxlens.fit(line := Line(), data=rows, trainer=trainer, svcca=off, probes=off, out=sys.argv[-1])
print("weight", line.weight.item(), torch.distributed.is_initialized())
"""


def test_a_script_trains_on_two_devices_and_runs_once(start_fit, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(UNGUARDED_SCRIPT)
    job = start_fit(tmp_path / "run", script=script)
    assert job.wait() == 0, job.output
    assert "weight 4.0 False" in job.output  # One step at this rate reaches the mean of both ranks' rows.
    assert job.output.count("the script starts") == 1
