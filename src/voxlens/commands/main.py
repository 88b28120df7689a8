"""The entry point. It imports only the chosen subcommand, and prints a VoxlensError without a traceback."""

import atexit
import gc
import importlib
import logging
import signal
import sys
import warnings
from types import ModuleType

from voxlens.core.errors import VoxlensError, make_unknown_name_error
from voxlens.core.memory import keep_freed_memory
from voxlens.training import signals

COMMANDS = {
    "fit": "train a model and watch its layers",
    "test": "score a run on the test split, beside its baselines",
    "prepare": "fill the feature cache",
    "convert": "convert recordings to another voice",
    "generate": "sample speech from a model",
    "compare": "compare two models or checkpoints, layer against layer",
    "probe": "show what each layer of a run or a pretrained model holds",
    "analyze": "run a registered analysis on one or more models",
    "extract": "save a model's activations on a corpus, with aligned labels",
    "report": "write one HTML report for one or more runs",
    "study": "run one of the sources' experiments",
    "list": "show the models, analyses, corpora and other names that commands take",
}
USAGE = "\n".join(
    ["usage: voxlens COMMAND [options]", ""]
    + [f"  {name:<10}{purpose}" for name, purpose in COMMANDS.items()]
    + ["", "`voxlens COMMAND --help` shows its options. Start with: voxlens fit --model stargan"]
)


def _import_command(name: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{name}")


def _import_without_gc(name: str) -> None:
    """Import a command with garbage collection off, which would take a quarter of the import time."""
    gc.disable()
    try:
        _import_command(name)
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # Otherwise Triton reports its frozen objects as leaks.


def dispatch(argv: list[str]) -> None:
    """Run the subcommand that `argv` names, or print the usage."""
    if not argv or argv[0] in ("-h", "--help"):
        print(USAGE)
    elif argv[0] in COMMANDS:
        try:
            _import_command(argv[0]).main(argv[1:])
        except VoxlensError as error:
            error.use_flags(argv[0])
            raise
    else:
        raise make_unknown_name_error("command", argv[0], COMMANDS)


def main() -> int:
    """Run the command line, and return its exit status."""
    logger = logging.getLogger("voxlens")
    logger.setLevel(logging.INFO)
    logger.addHandler(_StderrHandler())
    logger.propagate = False
    # A user of the command can't act on the libraries' deprecation warnings.
    if not sys.warnoptions:
        for category in (FutureWarning, DeprecationWarning):
            warnings.simplefilter("ignore", category)
    keep_freed_memory()
    try:
        with signals.handle_command_signals():
            if sys.argv[1:] and sys.argv[1] in COMMANDS:
                _import_without_gc(sys.argv[1])
            dispatch(sys.argv[1:])
    except (VoxlensError, OSError) as error:
        print(f"voxlens: {error}", file=sys.stderr)
        return 1
    except (KeyboardInterrupt, SystemExit) as stop:
        status = stop.code if isinstance(stop, SystemExit) else 128 + signal.SIGINT
        if status not in [128 + number for number in signals.STOP_SIGNALS]:
            raise
        if not isinstance(stop.__cause__, signals.StopSignalError):  # The run has reported its step.
            print("voxlens: stopped. The same command starts it again.", file=sys.stderr)
        return int(status)
    return 0


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, since a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main())
