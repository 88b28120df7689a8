"""SIGINT and SIGTERM handling. It imports no large library, so a process can use it from its start."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NoReturn

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
PARENT_PID_VARIABLE = "VOXLENS_PARENT_PID"
PARENT_POLL_SECONDS = 0.5
_deferred_signals: list[int] = []


class StopSignalError(Exception):
    """A signal stopped the run, and its checkpoint is saved."""

    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


@contextmanager
def handle_signals(handler: Callable[[int], object] | None) -> Iterator[None]:
    """Call `handler` with the number of each stop signal. With None, the signal kills the process.

    Outside the main thread, which alone can set handlers, this does nothing.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    action = signal.SIG_DFL if handler is None else lambda number, frame: handler(number)
    previous_actions = {number: signal.signal(number, action) for number in STOP_SIGNALS if is_main_thread}
    try:
        yield
    finally:
        for number, previous_action in previous_actions.items():
            signal.signal(number, signal.SIG_DFL if previous_action is None else previous_action)


@contextmanager
def defer_signals() -> Iterator[None]:
    """Record stop signals for `get_deferred_signal`, which the caller polls where it is safe to stop."""
    try:
        with handle_signals(_deferred_signals.append):
            yield
    finally:
        _deferred_signals.clear()


def get_deferred_signal() -> int:
    """Return the number of the first deferred signal, or 0."""
    return _deferred_signals[0] if _deferred_signals else 0


def raise_stop(signal_number: int, reported: bool = False) -> NoReturn:
    """Raise KeyboardInterrupt for SIGINT, and SystemExit otherwise.

    Args:
        signal_number: The signal that was received.
        reported: Whether the user has been told of the stop, so that the command prints no other message.
    """
    stop = KeyboardInterrupt() if signal_number == signal.SIGINT else SystemExit(128 + signal_number)
    raise stop from (StopSignalError(signal_number) if reported else None)


def is_child_rank() -> bool:
    """Return whether local rank 0 started this process. torchrun also sets RANK, and SLURM sets neither."""
    return os.environ.get("LOCAL_RANK", "0") != "0" and "RANK" not in os.environ


def exit_with_parent() -> None:
    """Exit when the voxlens process that started this one dies, even from inside a blocking collective."""

    def poll_parent(parent_pid: int) -> None:
        while os.getppid() == parent_pid:
            time.sleep(PARENT_POLL_SECONDS)
        os._exit(1)

    if parent_pid := os.environ.pop(PARENT_PID_VARIABLE, None):
        threading.Thread(target=poll_parent, args=(int(parent_pid),), daemon=True).start()


def handle_command_signals() -> AbstractContextManager[None]:
    """Make stop signals unwind the stack, which removes temporary files and releases locks.

    A child rank defers them instead, because its parent is waiting for it at the rendezvous.
    """
    if not is_child_rank():
        return handle_signals(raise_stop)
    exit_with_parent()
    return defer_signals()
