"""The analyses of a model's layers, and the callbacks that run them during training."""

# The array functions in `similarity` don't need Lightning, so these modules are imported on first use.
__lazy_modules__ = [
    "voxlens.callbacks.live.analyses",
    "voxlens.callbacks.analysis",
    "voxlens.callbacks.probes.callback",
    "voxlens.callbacks.similarity.callback",
    "voxlens.callbacks.statistics.means",
]

from voxlens.callbacks.analysis import ANALYSES, Analysis
from voxlens.callbacks.live.analyses import Analyses
from voxlens.callbacks.probes.callback import Probes
from voxlens.callbacks.similarity.callback import SVCCA
from voxlens.callbacks.statistics.means import StreamingMeans
from voxlens.core.contract import Contents, Tap, Track

__all__ = [
    "ANALYSES",
    "SVCCA",
    "Analyses",
    "Analysis",
    "Contents",
    "Probes",
    "StreamingMeans",
    "Tap",
    "Track",
]
