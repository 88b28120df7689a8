"""Activation extraction on a fixed held-out set, with or without a Trainer and without side effects.

    extractor = ActivationExtractor(model, Contract(data=batches))
    extractor.capture([consumer, another])    # one pass; add `weights=` for other weights

A live callback subclasses `AnalysisCallback`, which schedules measurements and shares the forward pass.
"""

from voxlens.callbacks.activations.extractor import ActivationExtractor, Consumer, Contract
from voxlens.callbacks.activations.heldout import HeldOutBatch
from voxlens.callbacks.activations.layers import Activation, Layer
from voxlens.callbacks.activations.ranks import Ranks
from voxlens.callbacks.activations.running import ModelAtWeights
from voxlens.callbacks.activations.samples import LayerSample, SampleCollector
from voxlens.callbacks.activations.state import Weights, snapshot_weights
from voxlens.callbacks.statistics.folds import FOLDS

__all__ = [
    "FOLDS",
    "Activation",
    "ActivationExtractor",
    "Consumer",
    "Contract",
    "HeldOutBatch",
    "Layer",
    "LayerSample",
    "ModelAtWeights",
    "Ranks",
    "SampleCollector",
    "Weights",
    "snapshot_weights",
]
