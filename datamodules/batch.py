"""`Needs`, a model's data requirements, and the `Batch` that it receives."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import torch
from torch import Tensor

from voxlens.core.contract import Contents, Track
from voxlens.core.errors import VoxlensError

Stream = str
"""`audio`, `phones`, or a name in `streams.STREAMS`."""
Clock = Literal["samples", "frames"]


@dataclass(frozen=True)
class Needs:
    """The streams and crop that a model trains on."""

    streams: tuple[Stream, ...] = ("audio",)
    crop: int | None = 16000
    """Positions in a training example. None takes whole utterances, padded to the batch's longest."""
    clock: Clock = "samples"
    """What a position is: an audio sample or a 5 ms frame."""
    stride: int = 1
    """Training crops start at multiples of this many positions."""
    phone_span: int = 1
    """Positions for each value of `phones`, which is then their most frequent label."""
    weigh_by_length: bool = True
    """Draw crops from utterances in proportion to their length, rather than from all alike."""
    min_speakers: int = 1

    def __post_init__(self) -> None:
        if isinstance(self.streams, str) or not self.streams:
            raise VoxlensError(f'Needs takes a tuple of streams, such as ("audio",), not {self.streams!r}.')
        if self.clock not in ("samples", "frames"):
            raise VoxlensError(f'The clock of Needs is "samples" or "frames", not {self.clock!r}.')
        if min(self.stride, self.phone_span, 1 if self.crop is None else self.crop) < 1:
            raise VoxlensError("The crop, stride and phone_span of Needs must be positive.")


@dataclass
class Batch:
    """Time-aligned streams for B examples of T positions, zero past each example's end.

    A training batch holds crops. A validation or test batch is one whole utterance.
    """

    ids: tuple[str, ...]
    speaker: Tensor
    """(B,) indices into `Summary.speakers`."""
    sentence: Tensor
    """(B,) a code that all readings of one text share."""
    mask: Tensor
    """(B, T), true before the padding."""
    draw: Tensor
    """(B,) a random integer below 2**62 for each example, the same on any number of devices."""
    count: float
    """Unmasked positions in the whole batch, divided by the slices that it was cut into."""
    hop: float
    """Seconds between positions."""
    sample_rate: int
    audio: Tensor | None = None
    """(B, samples), always at the sample rate."""
    mcep: Tensor | None = None
    """(B, T, coefficients), not normalised."""
    f0: Tensor | None = None
    """(B, T) Hz, 0 where unvoiced."""
    phones: Tensor | None = None
    """(B, ceil(T / phone_span)) indices into `Summary.phones`; 0 is unlabelled."""
    other_streams: dict[str, Tensor] = field(default_factory=dict)
    """`mel` and those of plug-ins, each (B, T, ...)."""
    phone_span: int = 1
    texts: tuple[str, ...] = ()
    """Each example's transcript. It is "" where there is none, or the example is only part of it."""
    first_stream: Stream = "audio"
    """`audio` if the model asked for it, or else its first stream of frames."""
    annotations: Callable[[], Contents] | None = None
    """Gives the labels and segments of a batch that was cut for analysis."""
    is_mine: bool = True
    """Every rank is given every validation batch, and this is true on one of them."""
    recordings: tuple[str, ...] | None = None
    """The path of each example's audio file."""

    def __getitem__(self, stream: Stream | Literal[0]) -> Tensor:
        """Return a stream by name. `batch[0]` is the model's input: `mcep`, or else `first_stream`."""
        if stream == 0:
            return self[self.first_stream if self.mcep is None else "mcep"]
        if not isinstance(stream, str):
            raise VoxlensError(
                'A voxlens batch isn\'t a tuple. Read its streams by name, as in batch["audio"], or give '
                "fit your own data with --data FILE.py:Class."
            )
        built_in_streams = {"audio": self.audio, "mcep": self.mcep, "f0": self.f0, "phones": self.phones}
        values = (built_in_streams | self.other_streams).get(stream)
        if values is None:
            raise KeyError(f"The batch has no {stream!r}. Add it to the model's `needs.streams`.")
        return values

    def apply(self, transform: Callable[[Tensor], Tensor]) -> Self:
        """Return a copy with `transform` applied to every tensor."""
        tensors = {name: transform(value) for name, value in vars(self).items() if isinstance(value, Tensor)}
        others = {name: transform(values) for name, values in self.other_streams.items()}
        return replace(self, other_streams=others, **tensors)  # type: ignore[arg-type]

    def to(self, device: torch.device | str) -> Self:
        if self.mask.device == device:
            return self
        return self.apply(lambda values: values.to(device, non_blocking=values.is_cpu))

    def mean(self, values: Tensor) -> Tensor:
        """Return the masked mean of (B, T) values, scaled so that its mean over ranks is the batch's."""
        return torch.where(self.mask, values, 0).sum() / self.count

    def contents(self) -> Contents:
        """Return the batch as the analysis contract's `Contents`. Annotations stay on the CPU."""
        waveform = None if self.audio is None else Track(self.audio, 1 / self.sample_rate)
        labels: dict[str, Track | Tensor] = {"speaker": self.speaker, "sentence": self.sentence}
        if self.f0 is not None and waveform is None:  # The probes track a more reliable F0 from a waveform.
            labels["f0"] = Track(self.f0, self.hop)
        if self.phones is not None:
            center = (self.phone_span - 1) / 2 * self.hop
            labels["phone"] = Track(self.phones - 1, self.hop * self.phone_span, center)
        annotations = self.annotations() if self.annotations else Contents()
        lengths = self.mask.sum(1).double() * self.hop
        return replace(
            annotations,
            lengths=lengths,
            ids=self.ids,
            recordings=self.recordings,
            waveform=waveform,
            labels={**labels, **annotations.labels},
        )
