"""analysis/about.json: the model, the data and the package versions of a run."""

import json
import platform
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path

from voxlens.core.files import write_atomically
from voxlens.core.run_directory import RunDirectory


@dataclass(frozen=True)
class RunMetadata:
    """The description of a run. The field names are stored in about.json."""

    model: str = ""
    data: Sequence[str] = ()
    """Sentences that describe the corpus and its splits."""
    departures: Sequence[str] = ()
    """Sentences on how the settings differ from the model's paper."""
    versions: dict[str, str] = field(default_factory=dict)
    objects: bool = False
    """Whether the run was given Python objects, which its config.yaml omits."""


def get_versions() -> dict[str, str]:
    """Return the package versions of this process, for the methods paragraph."""
    packages = {name: version(name) for name in ("voxlens", "torch", "lightning")}
    return packages | {"Python": platform.python_version()}


def write_run_metadata(
    directory: Path,
    model: str,
    data: Sequence[str] = (),
    departures: Sequence[str] = (),
    objects: bool = False,
) -> None:
    """Write about.json in `directory`. The other arguments are the fields of `RunMetadata`."""
    metadata = RunMetadata(model, list(data), list(departures), get_versions(), objects)
    with write_atomically(RunDirectory(directory).about) as temporary_path:
        temporary_path.write_text(json.dumps(asdict(metadata), indent=1))
