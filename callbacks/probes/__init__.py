"""Linear probes: what can be read from each layer, live and after training."""

from voxlens.callbacks.probes.callback import Probes
from voxlens.callbacks.probes.targets import TARGETS, Target

__all__ = ["TARGETS", "Probes", "Target"]
