"""What a probe leaves besides its score: its held-out predictions, its weights, and tested differences."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

BASELINE = "log_mel"
"""The layer name of the log-mel baseline, and the `layer` column of its rows in probes.csv."""


@dataclass(frozen=True)
class FittedProbe:
    """One target's probe on one layer. The field names are stored in probe_fits.npz.

    Attributes:
        weight: (outputs, units), on the layer's raw activations.
        bias: (outputs,).
        classes: (outputs,) the class names, or None for a quantity.
        utterance: (rows,) indices into `ProbeSettings.scored`.
        time: (rows,) seconds to the center of a frame or token, and NaN for the mean of an utterance.
        fold: (rows,) the fold whose probe didn't see the row.
        label: (rows,) indices into `classes`, or (rows, outputs) quantities. None if they were not kept.
        prediction: As `label`.
    """

    weight: np.ndarray
    bias: np.ndarray
    classes: np.ndarray | None
    utterance: np.ndarray
    time: np.ndarray
    fold: np.ndarray
    label: np.ndarray | None
    prediction: np.ndarray | None

    def count_confusions(self, utterances: Collection[int] | None = None) -> np.ndarray:
        """Return (classes, classes) row counts by label and then by prediction, in `utterances` or in all."""
        assert self.classes is not None and self.label is not None and self.prediction is not None
        size = len(self.classes)
        cells = self.label.astype(np.int64) * size + self.prediction
        cells = cells if utterances is None else cells[np.isin(self.utterance, list(utterances))]
        return np.bincount(cells, minlength=size**2).reshape(size, size)


class Difference(NamedTuple):
    """A row of probe_differences.csv: the score of `first` minus that of `second`, with its 95% interval.

    Attributes:
        question: What `first` and `second` name: `layer`, `model`, `group` or `corpus`.
        layer: The layer that is scored. For the question `layer` it is `first`.
        second_layer: The layer of `second`, which differs only between layers or models.
        blocks: One more than the interval's degrees of freedom.
        candidates: The number of pairs from which this one was selected, which a claim must allow for.
    """

    question: str
    target: str
    first: str
    second: str
    layer: str
    second_layer: str
    value: float
    low: float
    high: float
    blocks: int
    candidates: int
