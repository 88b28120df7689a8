"""A probe's folds and held-out predictions, and their conversion to a `FittedProbe`."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from voxlens.callbacks.activations import Layer
from voxlens.callbacks.probes.problems import Task
from voxlens.callbacks.probes.regression import Linear
from voxlens.callbacks.probes.rows import unproject
from voxlens.core.fitted_probes import FittedProbe


@dataclass(frozen=True)
class CrossValidation:
    """The probes of one target on one layer, and their predictions.

    Attributes:
        task: The rows, their labels and their folds.
        probes: For each fold, the map from the layer's projected units that was fitted on the other folds.
        prediction: As the score's function takes it, or None if it was not kept.
        classes: The name of each class, or None for a quantity.
        times: (rows,) seconds, or NaN.
    """

    task: Task
    probes: list[Linear]
    prediction: Tensor | None
    classes: np.ndarray | None
    times: np.ndarray

    def predict(self, x: Tensor, folds: Tensor) -> Tensor:
        """Predict new (rows, units) as `prediction` is, each row by the probe that excludes its fold."""
        outputs = torch.empty(len(x), len(self.probes[0].bias), dtype=torch.float64)
        for fold, probe in enumerate(self.probes):
            outputs[folds == fold] = probe(x[folds == fold].double())
        return outputs if self.classes is None else outputs.argmax(1)

    def export(self, layer: Layer) -> FittedProbe:
        """Return the predictions, with the mean of the folds' probes as a map from raw activations."""
        problem, first = self.task.problem, self.probes[0]
        biases = torch.stack([probe.bias for probe in self.probes])
        is_fitted = biases.isfinite()  # A class may be absent from a fold's training rows.
        weight = torch.stack([probe.weight for probe in self.probes]).sum(0) / is_fitted.sum(0)
        bias = biases.where(is_fitted, 0).sum(0) / is_fitted.sum(0) - first.center @ weight
        if "arrays" not in problem.cache:  # Layers with the same rows share these, and store them once.
            problem.cache["arrays"] = problem.utterances.numpy(), problem.folds.numpy(), problem.y.numpy()
        utterances, folds, labels = problem.cache["arrays"]
        prediction = None
        if self.prediction is not None:
            is_logarithmic = self.task.metadata["measure"] == "itakura_saito"
            values = self.prediction.exp() if is_logarithmic else self.prediction
            prediction = values.numpy() if self.classes is None else values.int().numpy()
        return FittedProbe(
            unproject(weight, layer.units * layer.bands).T.float().contiguous().numpy(),
            bias.float().numpy(),
            self.classes,
            utterances,
            self.times,
            folds,
            None if prediction is None else labels,
            prediction,
        )
