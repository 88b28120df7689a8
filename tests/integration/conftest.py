"""Running scripts in real processes, without paying for Python's start each time."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

TIMEOUT_SECONDS = 240


@dataclass
class Job:
    """A command in a process group of its own."""

    group_id: int
    output_path: Path

    @property
    def output(self):
        return self.output_path.read_text() if self.output_path.exists() else ""

    def is_running(self):
        rows = subprocess.check_output(["ps", "-A", "-o", "pgid=,stat="], text=True).splitlines()
        return any(int(group) == self.group_id and state[0] != "Z" for group, state in map(str.split, rows))

    def wait_until(self, condition):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            assert time.monotonic() < deadline, f"timed out:\n{self.output}"
            time.sleep(0.1)

    def wait(self):
        """Wait for every process of the group, and return the first one's exit status."""
        status_path = self.output_path.with_suffix(".status")
        self.wait_until(lambda: status_path.exists() and not self.is_running())
        return int(status_path.read_text())

    def kill(self):
        if self.is_running():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.group_id, signal.SIGKILL)


@pytest.fixture(scope="session")
def fork_server():
    command = [sys.executable, Path(__file__).with_name("fork_server.py")]
    threads = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS"], "1")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | threads, **pipes) as server:
        yield server


@pytest.fixture
def start_script(fork_server, tmp_path, tmp_path_factory):
    """Return a function that starts a script in `tmp_path`. Its keywords are environment variables."""

    def start(script, *arguments, **variables):
        output_path = tmp_path_factory.mktemp("job") / "output"
        request = {"script": script, "arguments": list(map(str, arguments)), "variables": variables}
        request |= {"directory": tmp_path, "output": output_path}
        print(json.dumps(request, default=str), file=fork_server.stdin, flush=True)
        job = Job(int(fork_server.stdout.readline()), output_path)
        cleanup.callback(job.kill)
        return job

    with contextlib.ExitStack() as cleanup:
        yield start


@pytest.fixture(scope="session")
def make_rendezvous_variables():
    def make_variables():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(listener.getsockname()[1])}

    return make_variables


@pytest.fixture
def run_script(start_script, make_rendezvous_variables):
    """Return a function that runs a script to success and returns rank 0's output.

    With `rank_count` above 1, the ranks get the variables that torchrun sets.
    """

    def run(script, *arguments, rank_count=1, **variables):
        rank_variables = [{}]
        if rank_count > 1:
            variables |= {"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": str(rank_count), "GROUP_RANK": "0"}
            variables |= make_rendezvous_variables()
            rank_variables = [{"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(rank_count)]
        jobs = [start_script(script, *arguments, **variables, **rank) for rank in rank_variables]
        statuses = [job.wait() for job in jobs]
        assert not any(statuses), "".join(job.output for job in jobs)
        return jobs[0].output

    return run
