"""Worker processes, which call a pickled function. They never import the caller's `__main__` module.

A script therefore needs no `__main__` guard, and a notebook can start workers too. This module imports
no large library, so that a worker handles signals from its start.
"""

import json
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cloudpickle

from voxlens.core import user_files
from voxlens.core.errors import VoxlensError
from voxlens.core.memory import keep_freed_memory
from voxlens.core.registry import Registry
from voxlens.training import signals


class Worker(subprocess.Popen[bytes]):
    """The process that runs `job_path`, and writes its outcome beside that file."""

    def __init__(self, job_path: Path, index: int) -> None:
        self.outcome_path = job_path.with_name(f"outcome-{index}.json")
        super().__init__(
            [sys.executable, "-P", "-m", __name__, str(job_path), str(index)],
            env=os.environ | {signals.PARENT_PID_VARIABLE: str(os.getpid())},
        )

    def raise_reported_error(self) -> None:
        """Raise the `VoxlensError` with which the function failed, if there was one."""
        if "error" in (outcome := self._read_outcome()):
            raise VoxlensError(outcome["error"])

    def get_result(self) -> Any:
        """Wait for the process, and return the function's result.

        Raises:
            VoxlensError: If the function failed, or the process was killed.
            KeyboardInterrupt: If SIGINT stopped the process.
            SystemExit: If SIGTERM stopped the process.
        """
        status = self.wait()
        self.raise_reported_error()
        for signal_number in signals.STOP_SIGNALS:
            if status in (128 + signal_number, -signal_number):
                signals.raise_stop(signal_number, reported=True)
        if status:
            raise VoxlensError(f"A worker process exited with status {status}. Any traceback is above.")
        return self._read_outcome()["result"]

    def _read_outcome(self) -> dict[str, Any]:
        return json.loads(self.outcome_path.read_bytes()) if self.outcome_path.exists() else {}


@contextmanager
def start_workers(function: Callable[[int], Any], count: int) -> Iterator[list[Worker]]:
    """Call `function(index)` in each of `count` new processes, and kill any that outlive the context.

    The function is copied with cloudpickle, and must return a value that JSON can encode.
    """
    with ExitStack() as cleanup:
        job_path = Path(cleanup.enter_context(TemporaryDirectory(prefix="voxlens-")), "job.pickle")
        try:
            with job_path.open("wb") as file:
                pickle.dump(sys.path, file)
                cloudpickle.dump((_get_registered_entries(), function), file)
        except (pickle.PicklingError, TypeError, RuntimeError) as error:
            raise _make_pickling_error(error) from error
        workers = []
        for index in range(count):
            workers.append(cleanup.enter_context(Worker(job_path, index)))
            cleanup.callback(workers[-1].kill)
        yield workers


def _get_registered_entries() -> dict[tuple[str, str], dict[str, Any]]:
    """Return the entries that this process registered, by the registry's module and attribute name."""
    modules = {name: module for name, module in sys.modules.items() if name.startswith("voxlens.")}
    return {
        (module_name, attribute): {
            name: registry.loaded[name]
            for name in registry.list_plugin_names()
            # A worker imports a FILE.py itself, which registers its entries.
            if name in registry.loaded and not registry.loaded[name][0].startswith(user_files.PREFIX)
        }
        for module_name, module in modules.items()
        for attribute, registry in vars(module).items()
        if isinstance(registry, Registry)
    }


def _make_pickling_error(error: Exception) -> VoxlensError:
    return VoxlensError(
        f"With devices > 1 the model, data and callbacks are pickled for other processes, which failed: "
        f"{error}. Name the model and data as FILE.py:Class, or use one device."
    )


def _load_job(job_path: Path) -> Callable[[int], Any]:
    with job_path.open("rb") as file:
        sys.path[:] = pickle.load(file)
        try:
            registered_entries, function = pickle.load(file)
        except (ImportError, AttributeError) as error:
            raise _make_pickling_error(error) from error
    for (module_name, attribute), entries in registered_entries.items():
        getattr(import_module(module_name), attribute).loaded.update(entries)
    return function


def main(job_path: Path, index: int) -> int:
    """Run the job, write its outcome, and return the exit status."""

    def write_outcome(**outcome: Any) -> None:
        temporary_path = job_path.with_name(f"{os.getpid()}.json")
        temporary_path.write_text(json.dumps(outcome))
        temporary_path.replace(job_path.with_name(f"outcome-{index}.json"))

    signals.exit_with_parent()
    keep_freed_memory()
    try:
        with signals.handle_command_signals():
            write_outcome(result=_load_job(job_path)(index))
    except (VoxlensError, OSError) as error:
        write_outcome(error=str(error))
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), int(sys.argv[2])))
