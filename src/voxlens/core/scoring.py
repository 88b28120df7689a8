"""A model's task score, which `probe --erase` measures as it removes a target from each layer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from voxlens.core.measures import Measure


@dataclass(frozen=True)
class Scorer:
    """An error that adds up over utterances, such as wrong characters out of all characters."""

    measure: Measure
    error: Callable[[Any], tuple[float, float]]
    """Runs the model on a batch of one whole utterance, and returns the summed error and its denominator.

    A count of 0 leaves the utterance out. The batch is on the model's device, and the model is in evaluation
    mode. Each batch is scored first by the intact model, and then again with hooks that change the output of
    a tapped module, so the call must run through the taps and be deterministic.
    """


@runtime_checkable
class HasScorer(Protocol):
    """A model that defines its task score."""

    def analysis_scorer(self, data: Any) -> Scorer:
        """Return the model's scorer for batches of this `SpeechData`. The default is its validation loss."""
