"""The models: register your own, or load a trained one."""

from voxlens.core.contract import Tap
from voxlens.datamodules.batch import Batch, Needs
from voxlens.datamodules.summary import Summary
from voxlens.zoo.base import SpeechModel
from voxlens.zoo.checkpoint import load
from voxlens.zoo.registry import list_models, register

__all__ = ["Batch", "Needs", "SpeechModel", "Summary", "Tap", "list_models", "load", "register"]
