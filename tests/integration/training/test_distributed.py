import os
import subprocess
import sys
import threading

import pytest
import torch

from voxlens.core.errors import VoxlensError
from voxlens.training.distributed import run_on_devices


def list_child_processes():
    rows = subprocess.check_output(["ps", "-A", "-ww", "-o", "ppid=,args="], text=True).splitlines()
    return [row for row in rows if row.split()[0] == str(os.getpid()) and "training.worker" in row]


def test_one_device_calls_the_function_in_this_process():
    def describe_rank(strategy, lock):
        return os.getpid(), strategy.world_size, strategy.broadcast(lock), strategy.reduce(torch.ones(1))

    lock = threading.Lock()
    assert run_on_devices(describe_rank, 1, lock) == (os.getpid(), 1, lock, 1)


def test_two_ranks_reduce_and_broadcast_and_leave_no_state():
    def exchange(strategy, values):
        total = strategy.reduce(values[strategy.global_rank].T, reduce_op="sum")
        return total, [strategy.broadcast(os.getpid(), rank) for rank in range(strategy.world_size)]

    values, environment = torch.arange(12.0).double().reshape(2, 2, 3), dict(os.environ)
    total, pids = run_on_devices(exchange, 2, values)
    assert total.equal(values.sum(0).T)
    assert pids[0] == os.getpid()
    assert pids[1] != os.getpid()
    assert dict(os.environ) == environment
    assert not torch.distributed.is_initialized()
    assert not list_child_processes()


@pytest.mark.parametrize("failing_rank", [0, 1])
def test_an_error_on_either_rank_reaches_the_caller(failing_rank):
    def fail(strategy):
        if strategy.global_rank == failing_rank:
            raise VoxlensError(f"invalid input on rank {failing_rank}")
        strategy.reduce(torch.ones(1))

    with pytest.raises(VoxlensError, match=f"invalid input on rank {failing_rank}"):
        run_on_devices(fail, 2)
    assert not list_child_processes()


def test_a_worker_that_dies_before_the_rendezvous_is_reported(monkeypatch):
    monkeypatch.setattr(sys, "executable", "false")
    with pytest.raises(VoxlensError, match="exited with status 1"):
        run_on_devices(print, 2)


@pytest.mark.parametrize(
    ("devices", "argument", "message"), [(0, None, "devices=0"), (2, threading.Lock(), "pickled")]
)
def test_invalid_arguments_are_rejected(devices, argument, message):
    with pytest.raises(VoxlensError, match=message):
        run_on_devices(print, devices, argument)
