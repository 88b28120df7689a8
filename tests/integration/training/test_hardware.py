import pytest
import torch

from voxlens.core.errors import VoxlensError
from voxlens.training import hardware


@pytest.fixture
def one_gpu(monkeypatch):
    """What torch.cuda answers on a machine with one GPU that works."""
    answers = {
        "device_count": 1,
        "init": None,
        "get_device_capability": (9, 0),
        "get_arch_list": ["sm_75", "sm_90a", "compute_90"],
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *arguments, answer=answer: answer)
    for name in ("CUDA_VISIBLE_DEVICES", "SLURM_JOB_ID"):
        monkeypatch.delenv(name, raising=False)


def test_more_devices_than_gpus_are_refused_unless_the_gpus_are_hidden(one_gpu, monkeypatch):
    assert [hardware.choose_accelerator(devices) for devices in (1, "auto", -1, [0])] == ["cuda"] * 4
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    with pytest.raises(VoxlensError, match=r"sees 1 GPU.*--gpus-per-node"):
        hardware.choose_accelerator(4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert hardware.choose_accelerator(4) == "cpu"


def test_a_gpu_that_torch_cannot_use_is_reported_with_the_cause(one_gpu, monkeypatch, caplog):
    def raise_driver_error():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020).")

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 0))
    assert hardware.choose_accelerator(1) == "cpu"
    assert "it is sm_70" in caplog.text
    monkeypatch.setattr(torch.cuda, "init", raise_driver_error)
    assert hardware.choose_accelerator(1) == "cpu"
    assert "too old" in caplog.text
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.raises(VoxlensError, match="too old"):
        hardware.choose_accelerator(1)
