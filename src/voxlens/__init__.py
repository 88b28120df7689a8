"""Train speech models, and see what each layer of any speech model has learned.

Importing this package is quick: each name loads its module, and with it torch, on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from voxlens.core.errors import VoxlensError

if TYPE_CHECKING:
    from voxlens.analyzing import AnalysisResults, analyze
    from voxlens.comparing import compare
    from voxlens.comparison_results import Comparison
    from voxlens.extracting import extract
    from voxlens.fitting import fit
    from voxlens.probe_results import ProbeResults
    from voxlens.probing import probe
    from voxlens.runs import Run
    from voxlens.sources import Model, open
    from voxlens.studies.runner import study

__version__ = "0.4.0"
__all__ = [
    "AnalysisResults",
    "Comparison",
    "Model",
    "ProbeResults",
    "Run",
    "VoxlensError",
    "analyze",
    "compare",
    "extract",
    "fit",
    "open",
    "probe",
    "study",
]

_MODULES = {
    "AnalysisResults": "analyzing",
    "analyze": "analyzing",
    "Comparison": "comparison_results",
    "compare": "comparing",
    "extract": "extracting",
    "fit": "fitting",
    "ProbeResults": "probe_results",
    "probe": "probing",
    "Run": "runs",
    "Model": "sources",
    "open": "sources",
    "study": "studies.runner",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
