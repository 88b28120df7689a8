"""Importing a Python file that the user named, as in FILE.py:Class."""

import importlib.util
import sys
import zlib
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType

from voxlens.core.errors import VoxlensError

PREFIX = "voxlens_plugin_"


def run_as_module(name: str, path: str) -> None:
    """Execute the file at `path` as the module `name`."""
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(sys.modules[name])
    except BaseException:
        del sys.modules[name]
        raise


@cache
def _get_forwarder_directory() -> TemporaryDirectory[str]:
    """Return a temporary directory that lasts as long as this process."""
    return TemporaryDirectory(prefix="voxlens-")


def import_file(path: Path) -> ModuleType:
    """Import a Python file once, under a unique module name."""
    if not (path := path.expanduser().resolve()).is_file():
        raise VoxlensError(f"There is no file {path}.")
    name = f"{PREFIX}{zlib.crc32(bytes(path)):08x}"
    if name not in sys.modules:
        sys.path.append(str(path.parent))  # It may import its sibling modules, as a script can.
        # A DataLoader's workers are new processes, which import a dataset's module by its name.
        forwarder = f"from {__name__} import run_as_module\nrun_as_module(__name__, {str(path)!a})\n"
        Path(_get_forwarder_directory().name, f"{name}.py").write_text(forwarder, encoding="ascii")
        sys.path.append(_get_forwarder_directory().name)
        run_as_module(name, str(path))
    return sys.modules[name]
