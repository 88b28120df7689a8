"""Measure the fraction of a run's wall time that goes to the live analyses and the report.

python benchmarks/overhead.py FIT_OPTIONS...

It times them inside one `fit`. The difference between two runs would be lost in their noise.
"""

import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from voxlens.callbacks import SVCCA
from voxlens.callbacks.activations import ActivationExtractor
from voxlens.callbacks.live.shared_pass import SharedPass
from voxlens.commands import main
from voxlens.training.report_writer import ReportWriter

TIMED_METHODS = {
    "activation capture": [
        (ActivationExtractor, ActivationExtractor.__init__),
        (ActivationExtractor, ActivationExtractor.capture),
    ],
    "analyses": [
        (SharedPass, SharedPass.__init__),
        (SharedPass, SharedPass.measure),
        (SVCCA, SVCCA.on_before_optimizer_step),
    ],
    "report": [(ReportWriter, ReportWriter.write_report)],
}
seconds: Counter[str] = Counter()


def wrap_with_timer(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    """Add each call's time to `seconds[name]`, excluding the time of nested timed methods."""

    def run(*arguments: Any, **options: Any) -> Any:
        start, recorded_before = time.perf_counter(), seconds.total()
        result = method(*arguments, **options)
        exclusive_seconds = time.perf_counter() - start - (seconds.total() - recorded_before)
        seconds[name] += exclusive_seconds  # type: ignore[assignment]
        return result

    return run


if __name__ == "__main__":
    for name, methods in TIMED_METHODS.items():
        for owner, method in methods:
            setattr(owner, method.__name__, wrap_with_timer(name, method))
    sys.argv.insert(1, "fit")
    start = time.perf_counter()
    status = main.main()
    other_seconds = time.perf_counter() - start - seconds.total()
    parts = ", ".join(f"{name} {value:.1f} s" for name, value in seconds.items())
    print(f"{parts}, other {other_seconds:.1f} s: {seconds.total() / other_seconds:.1%} overhead")
    sys.exit(status)
