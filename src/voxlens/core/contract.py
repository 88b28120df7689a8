"""The analysis contract: how a model tells the callbacks what to look at.

Each part is a callback argument or an optional method of the model, and the argument wins. The Protocols
at the end of this file state the methods, one a Protocol, since a model needs none of them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

if TYPE_CHECKING:  # Listing a corpus needs `Segment`, and shouldn't wait for torch.
    from torch import Tensor, nn


@dataclass(frozen=True)
class Tap:
    """A module whose output is analysed. Position `i` stands for the time `offset + i * hop`."""

    name: str
    module: nn.Module | str
    """The module, or its dotted name in the model."""
    unit_axis: int | None = None
    time_axis: int | None = None
    hop: float | None = None
    """Seconds between positions."""
    offset: float = 0.0
    """Seconds from the start of the utterance to the first position."""
    group: str | None = None
    receptive_field: float | None = None
    """Seconds of input that a position can see."""
    lengths: Callable[[Any], Tensor | None] | None = None
    """Gives a batch's (rows,) positions before the padding, for a layer whose positions aren't times."""
    weights: nn.Module | tuple[str, ...] | None = None
    """Whose weights make the layer, if not `module`'s own: a module, or patterns of parameter names."""
    about: str = ""
    """What the layer is, in a few words, for the report."""


@dataclass
class Track:
    """A signal beside a batch. Position `i` stands for the time `offset + i * hop`, in seconds."""

    values: Tensor
    """(utterances, time) or (utterances, time, dimensions)."""
    hop: float
    offset: float = 0.0


class Segment(NamedTuple):
    """A stretch of one row with one label, such as a phone or a word. It covers [start, stop), in seconds."""

    start: float
    stop: float
    label: str


@dataclass
class Contents:
    """What a batch holds. Give only what you have."""

    lengths: Tensor | None = None
    """(utterances,) seconds before the padding starts."""
    ids: Sequence[str] | None = None
    """Rows with one id are one utterance, and never fall on both sides of a fit."""
    waveform: Track | None = None
    """Its hop is one over the sample rate."""
    labels: Mapping[str, Track | Tensor] = field(default_factory=dict)
    """Tracks, or tensors with one value an utterance.

    The built-in probes read `f0` (Hz, 0 where unvoiced), `phone` (integers, negative where
    unlabelled) and `speaker` (integers). Rows with one `sentence` (integers) stay on one side of a fit.
    """
    classes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The names that an integer label's values stand for."""
    segments: Mapping[str, Sequence[Sequence[Segment]]] = field(default_factory=dict)
    """By tier, such as `phone` or `word`: each row's segments in order, timed from the row's start."""
    trained_on: Sequence[bool] | None = None
    """For each row, whether the model trains on it. By default none is."""
    recordings: Sequence[str] | None = None
    """Each row's audio file, as a path or a name. The segments of one file stay on one side of a fit.

    The files of one speaker in one directory count as a session, as do the rows with one `session` label.
    """


@dataclass(frozen=True)
class DataRequirement:
    """The minimum speech that an analysis requires."""

    seconds: float = 0.0
    utterances: int = 0

    def __or__(self, other: DataRequirement) -> DataRequirement:
        """Return the smallest requirement that satisfies both."""
        return DataRequirement(max(self.seconds, other.seconds), max(self.utterances, other.utterances))


@runtime_checkable
class SpeechSupply(Protocol):
    """A source of batches on demand, so that an analysis can take as much as its widest layer needs."""

    def take(self, amount: DataRequirement) -> Sequence[Any]:
        """Return batches that hold at least `amount`, or all there is. Held-out sentences come first."""


@runtime_checkable
class HasTaps(Protocol):
    """A model that lists its layers."""

    def analysis_taps(self) -> Sequence[Tap]:
        """Return the layers to analyze. The argument is `layers`."""


@runtime_checkable
class HasData(Protocol):
    """A model that supplies its held-out data."""

    def analysis_data(self) -> Iterable[Any] | SpeechSupply:
        """Return held-out batches, which are read once. The argument is `data`."""


@runtime_checkable
class HasFeed(Protocol):
    """A model that defines the forward pass for an analysis."""

    def analysis_feed(self, batch: Any) -> object:
        """Run the batch through every tap. The argument is `feed`."""


@runtime_checkable
class HasContents(Protocol):
    """A model that describes its batches."""

    def analysis_contents(self, batch: Any) -> Contents:
        """Return the batch's lengths, utterances and labels. The argument is `contents`."""


@runtime_checkable
class HasUnrelated(Protocol):
    """A model that builds its own random control."""

    def analysis_unrelated(self) -> nn.Module:
        """Return the same network with a new random initialization. The argument is `unrelated`."""


@runtime_checkable
class HasUnitTaps(Protocol):
    """A model with layers for single-unit analysis."""

    def analysis_unit_taps(self) -> Sequence[Tap]:
        """Return further layers, in which `probe` looks for single units that follow F0."""


@runtime_checkable
class HasReferences(Protocol):
    """A model that supplies reference waveforms."""

    def analysis_references(self, batch: Any) -> Mapping[str, Tensor]:
        """Return (rows, samples) waveforms that `probe` also scores: `quantisation`, `model_output`."""
