"""What a model takes from its corpus. A checkpoint keeps it, so that the corpus isn't needed again."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

from voxlens.core.errors import make_unknown_name_error

F0Tracker = Literal["filled", "harvest", "dio"]


@dataclass(frozen=True)
class Features:
    """How audio becomes features."""

    sample_rate: int = 16000
    frame_period: float = 0.005
    """Seconds."""
    coefficients: int = 36
    f0_tracker: F0Tracker = "filled"


@dataclass(frozen=True)
class Voice:
    """One speaker's statistics."""

    mcep_mean: list[float]
    mcep_std: list[float]
    log_f0_mean: float
    log_f0_std: float


class Recording(NamedTuple):
    """A run's record of an utterance, by which it is found again under any file name."""

    fingerprint: str
    """The audio's digest and sketch, in hexadecimal."""
    speaker: str
    sentence: str


@dataclass(frozen=True)
class Summary:
    """Sizes, and statistics of the training split."""

    features: Features
    speakers: list[str]
    phones: list[str]
    """Index 0 is "unlabelled", the only entry where the corpus has no labels."""
    audio_mean: float = 0.0
    audio_std: float = 1.0
    voices: dict[str, Voice] = field(default_factory=dict)
    """By speaker, where the model reads `mcep`."""
    splits: dict[str, list[str]] = field(default_factory=dict)
    """Utterance ids by split."""
    recordings: dict[str, Recording] = field(default_factory=dict)
    """By utterance id. Checkpoints of format 1 have none."""
    inherited: list[str] = field(default_factory=list)
    """Fingerprints of what the runs that this one started from trained on."""
    text_overlap_unknown: bool = False
    """Whether a held-out text may also be in training, because transcripts are missing."""
    characters: str = ""
    """The distinct characters of the training transcripts, in lower case and NFKC form."""
    label_counts: dict[str, dict[str, int]] = field(default_factory=dict)
    """For `train` and `val`: the number of utterances with `phones`, and with `text`."""

    def get_trained_fingerprints(self) -> list[str]:
        """Return the fingerprints of all recordings that the weights were trained on."""
        fingerprints = (
            [self.recordings[name].fingerprint for name in self.splits["train"]] if self.recordings else []
        )
        return list(dict.fromkeys([*fingerprints, *self.inherited]))

    def has_same_data(self, other: "Summary") -> bool:
        """Return whether both have the same recordings in each split: by content, where both record it."""
        if not (self.recordings and other.recordings):
            return self.splits == other.splits
        first, second = (
            {
                split: sorted(summary.recordings[name][:2] for name in ids)
                for split, ids in summary.splits.items()
            }
            for summary in (self, other)
        )
        return first == second

    def get_speaker_index(self, name: str) -> int:
        if name not in self.speakers:
            raise make_unknown_name_error("speaker", name, self.speakers)
        return self.speakers.index(name)

    def to_dict(self) -> dict[str, Any]:
        """Return built-in types only, which load with `weights_only=True`."""
        recordings = {name: list(recording) for name, recording in self.recordings.items()}
        return asdict(replace(self, recordings={})) | {"recordings": recordings}

    @classmethod
    def from_dict(cls, state: dict[str, Any]) -> Self:
        voices = {name: Voice(**voice) for name, voice in state["voices"].items()}
        recordings = {name: Recording(*entry) for name, entry in state.get("recordings", {}).items()}
        features = Features(**state["features"])
        return cls(**{**state, "features": features, "voices": voices, "recordings": recordings})
