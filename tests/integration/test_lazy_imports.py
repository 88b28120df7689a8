import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("module", "library"),
    [
        ("voxlens", "torch"),
        ("voxlens.commands.main", "torch"),
        ("voxlens.report, voxlens.callbacks.similarity", "lightning"),
    ],
)
def test_large_libraries_load_on_first_use(module, library):
    code = f"import sys, {module}; sys.exit({library!r} in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
