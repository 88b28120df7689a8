"""The model contract: what `fit`, `test`, `generate` and `convert` look for on a LightningModule.

A model needs none of it. `SpeechModel` supplies defaults for most.
What the analysis looks for is in core/contract.py, and what erasure does in core/scoring.py.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np

from voxlens.core.measures import Measure
from voxlens.datamodules.batch import Needs
from voxlens.datamodules.speech import SpeechData
from voxlens.datamodules.summary import Summary, Voice
from voxlens.datamodules.utterance import Split
from voxlens.datamodules.world import Frames


class TrainingContract(Protocol):
    """The members that `fit` and `test` look up by name. Each is optional."""

    needs: Needs
    """The streams and the crop that `SpeechData` serves. By default, one second of audio at 16 kHz."""
    monitor: str
    """The validation key whose lowest value marks the best checkpoint."""
    speaker_tables: tuple[str, ...]
    """Glob patterns for the weights with a row for each speaker, which `--init_from` matches by name."""
    phone_tables: tuple[str, ...]
    """The same for weights with a row for each phone."""
    unused_parameters: bool
    """Whether a backward pass may miss some weights, as with LayerDrop. DDP then looks for them."""

    def build(self, summary: Summary) -> None:
        """Make the layers, once the speakers, phones and statistics are known.

        It is called before training, and again before a checkpoint's weights are loaded. The summary is
        also set as `self.summary`.
        """

    def recall(self, checkpoint: Mapping[str, Any]) -> None:
        """Read the checkpoint before `build`, so that `build` needs no download."""

    def measures(self) -> Sequence[Measure]:
        """Return the label, unit, direction and baselines of each logged key. Other keys get defaults."""

    def departures(self) -> list[str]:
        """Return sentences for the report on how the settings differ from the paper's."""

    def samples(self, data: SpeechData) -> Mapping[str, np.ndarray]:
        """Return waveforms by name, at the corpus's rate, to save with each periodic checkpoint."""

    def evaluate(self, data: SpeechData, split: Split) -> dict[str, float]:
        """Return scores by `<split>/<name>`. `voxlens test` calls this in place of `test_step`."""


@runtime_checkable
class Generates(Protocol):
    """A model that `voxlens generate` can sample from."""

    def generate(self, **options: Any) -> np.ndarray | Mapping[str, np.ndarray]:
        """Return a waveform at the corpus's rate, or several by name.

        Each named parameter becomes a flag of `voxlens generate`, with its annotation as the type and its
        line under `Args:` as the help. Two names are read from files: `prompt` arrives as a waveform, and
        `phones` as an index into `summary.phones` for each sample.
        """


@runtime_checkable
class Converts(Protocol):
    """A model that `voxlens convert` can use. `zoo.conversion.base.ConversionModel` adds its evaluation."""

    summary: Summary

    def convert(self, frames: Frames, source: Voice, target: str) -> Frames:
        """Convert WORLD frames of a speaker with the statistics `source` to the training speaker `target`.

        The frames hold up to about 20 s of speech without its pauses, and as many must come back.
        """
