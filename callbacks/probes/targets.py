"""Probe targets. A target is a function of a batch's `Contents`."""

import math
import zlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from voxlens.callbacks.probes import acoustics
from voxlens.callbacks.probes.labels import Values, count_samples
from voxlens.callbacks.probes.scores import Problem, Score
from voxlens.core.contract import Contents, Track
from voxlens.core.errors import VoxlensError, make_unknown_name_error
from voxlens.core.registry import Registry
from voxlens.datamodules.annotations.spreadsheet import to_target_name

SEGMENT_HOP = 0.001
"""Seconds between the values of a phone track that is made from segments."""


class Scale(NamedTuple):
    """The unit, direction and limits of one kind of score."""

    unit: str
    better: Literal["higher", "lower"]
    limits: tuple[float, float] | None
    fit: str = ""


SCALES = {
    "accuracy": Scale("accuracy", "higher", (0, 1), "A linear classifier"),
    "spearman": Scale("Spearman correlation", "higher", (-1, 1), "Ridge regression"),
    "snr": Scale("SNR in dB", "higher", None, "Ridge regression"),
    "itakura_saito": Scale("Itakura-Saito divergence", "lower", None, "Itakura-Saito regression"),
    "abx_error": Scale("error", "lower", (0, 1)),
    "pwcca": Scale("held-out PWCCA", "higher", (-1, 1)),
}


def get_no_values(contents: Contents) -> None:
    """Return no values, for a target that reads a tier."""
    return None


@dataclass(frozen=True)
class Target:
    """A named function, and how its probe is scored."""

    name: str
    function: Callable[[Contents], Values | None] = get_no_values
    """Gives a `Track`, a tensor with a value for each utterance, or None if the batch lacks what it needs.

    NaN and negative integers mark what is unlabelled.
    """
    measure: str | None = None
    """One of `SCALES`. By default, `accuracy` for integers and `spearman` otherwise."""
    _: KW_ONLY
    label: str = ""
    """A title for figures. The default is made from the name."""
    unit: str = ""
    """For the axis of its scores. The default is the measure's."""
    about: str = ""
    """A sentence for captions."""
    tier: str | None = None
    """In place of a function: the labels of this tier's segments, each read from the mean of its frames."""
    unseen_speakers: bool = False
    """Score it on unseen speakers where there are eight or more."""
    sample_rate_only: bool = False
    """Unless it is asked for, it is read only from layers that have a position for every sample."""
    costly: bool = False
    """Its function runs on all cores, and on a bounded part of the speech."""
    scorer: Callable[[Tensor, Problem], Score] | None = None
    """In place of a linear probe: scores a layer's (rows, units)."""

    def __post_init__(self) -> None:
        known = [name for name, scale in SCALES.items() if scale.fit or self.scorer]
        if self.measure not in (None, *known):
            raise make_unknown_name_error("measure", str(self.measure), known)

    @property
    def label_name(self) -> str:
        """The key in `Contents.labels` whose values `function` returns unchanged, or ""."""
        if isinstance(self.function, partial) and self.function.func is get_label:
            return str(self.function.args[0])
        return "phone" if self.function is get_phones else ""


TargetLike = str | Target | Callable[[Contents], Values | None]


def apply_to_waveform(function: Callable[[Track], Track]) -> Callable[[Contents], Track | None]:
    """Wrap a function of the waveform as a function of `Contents`."""
    return lambda contents: None if contents.waveform is None else function(contents.waveform)


def get_label(name: str, contents: Contents) -> Values | None:
    """Return the batch's label `name`, or None."""
    return contents.labels.get(name)


def log_f0(contents: Contents) -> Values | None:
    """Return log F0, NaN where unvoiced. An `f0` label is used in place of tracking."""
    track = contents.labels.get("f0")
    if track is None and contents.waveform is not None:
        track = acoustics.track_reliable_f0(contents.waveform, count_samples(contents, contents.waveform))
    if track is None:
        return None
    hertz = track.values if isinstance(track, Track) else track
    logs = torch.where(hertz > 0, hertz.float().log(), torch.nan)
    return replace(track, values=logs) if isinstance(track, Track) else logs


def get_next_samples(contents: Contents) -> Track | None:
    """Return the waveform advanced by one sample, NaN from each row's last sample on."""
    if (audio := contents.waveform) is None:
        return None
    following = audio.values[:, 1:].clone()
    for row, count in zip(following, count_samples(contents, audio), strict=True):
        row[max(count - 1, 0) :] = torch.nan
    return replace(audio, values=following)


def get_phones(contents: Contents) -> Values | None:
    """Return the `phone` label, or else that tier's segments, each name coded by its checksum."""
    if "phone" in contents.labels or not any(rows := contents.segments.get("phone", ())):
        return contents.labels.get("phone")
    end = max(segment.stop for segments in rows for segment in segments)
    codes = torch.full((len(rows), math.ceil(end / SEGMENT_HOP)), -1)
    for row, segments in zip(codes, rows, strict=True):
        for start, stop, name in segments:
            row[max(0, round(start / SEGMENT_HOP)) : round(stop / SEGMENT_HOP)] = zlib.crc32(name.encode())
    return Track(codes, SEGMENT_HOP, SEGMENT_HOP / 2)


f0 = Target(
    "f0",
    log_f0,
    label="F0",
    about="Log F0 of voiced frames. Where it is tracked, only frames on which Harvest and DIO agree count.",
    unseen_speakers=True,
    costly=True,
)
band_energy = Target(
    "band_energy",
    apply_to_waveform(acoustics.band_energy),
    about="Log energy in 20 bands, as the mean over bands.",
)
waveform, next_sample = (
    Target(name, function, "snr", about=f"The sample {where} the layer's position.", sample_rate_only=True)
    for name, function, where in (
        ("waveform", apply_to_waveform(lambda samples: samples), "at"),
        ("next_sample", get_next_samples, "after"),
    )
)
wideband, narrowband = (
    Target(
        name,
        apply_to_waveform(partial(acoustics.spectrogram, seconds=seconds)),
        "itakura_saito",
        label=f"{name.capitalize()} spectrum",
        about=f"Magnitudes under a {seconds * 1000:g} ms window.",
    )
    for name, seconds in (("wideband", 0.004), ("narrowband", 0.032))
)
mel = Target("mel", apply_to_waveform(acoustics.log_mel), label="Log-mel", about="The mean over 40 bands.")
mfcc = Target("mfcc", apply_to_waveform(acoustics.mfcc), label="MFCC", about="The mean over 13 coefficients.")
phone = Target(
    "phone", get_phones, "accuracy", about="The phone at the frame's centre.", unseen_speakers=True
)
phone_token = Target(
    "phone_token", measure="accuracy", label="Whole phone", tier="phone", unseen_speakers=True
)
word = Target("word", measure="accuracy", about="The commonest words.", tier="word")
speaker = Target("speaker", partial(get_label, "speaker"), "accuracy", about="Who speaks.")


def _convert_to_target(name: str, definition: Any) -> Target:
    if not isinstance(definition, Target) and (isinstance(definition, type) or not callable(definition)):
        raise VoxlensError(f"The probe target {name!r} must be a function of Contents, or a Target.")
    return replace(definition, name=name) if isinstance(definition, Target) else Target(name, definition)


LINEAR = [name for name, defined in globals().items() if isinstance(defined, Target)]
"""The targets above, each of which has its own name in this module."""
TARGETS: Registry[Target] = Registry(
    "probe target",
    "voxlens.targets",
    {
        **{name: f"{__name__}:{name}" for name in LINEAR},
        **{
            name: f"{__name__.rsplit('.', 2)[0]}.tokens.targets:{name}"
            for name in ("abx_within", "abx_across", "cca_phone", "cca_word", "cca_mel")
        },
    },
    _convert_to_target,
)
LIVE = ("f0", "band_energy", "waveform", "phone", "speaker")
"""The built-in targets that are read during training, where they apply."""


def resolve_targets(
    requested: Sequence[TargetLike], labels: Collection[str], tiers: Collection[str]
) -> list[Target]:
    """Resolve names, functions and Targets. A name is registered, in `labels`, or FILE.py:function.

    A function is named after itself. `tiers` are those that the batches have segments for.
    """
    targets: list[Target] = []
    for target in requested:
        if isinstance(target, str):
            target = _resolve_name(target, labels, tiers)
        elif not isinstance(target, Target):
            target = _convert_to_target(getattr(target, "__name__", ""), target)
        if not target.name or {"/", "<"} & set(target.name) or target.name in (t.name for t in targets):
            raise VoxlensError(
                f"The probe target {target.name!r} needs a name of its own, with no '/'. "
                "Pass Target(name, function) from voxlens.callbacks.probes."
            )
        targets.append(target)
    return targets


def _resolve_name(name: str, labels: Collection[str], tiers: Collection[str]) -> Target:
    if name in labels:
        # These registered targets process the label of their name. Any other label is read as it is.
        has_registered_reader = name in ("f0", "phone", "speaker", *TARGETS.list_plugin_names()) or (
            name == "word" and name in tiers
        )
        # A slash would split the key under which its scores are logged.
        safe_name = name.replace("/", "_").replace("<", "_")
        return TARGETS[name] if has_registered_reader else Target(safe_name, partial(get_label, name))
    if name not in TARGETS and ".py" not in name:
        if to_target_name(name) in labels:  # A column's heading, as the spreadsheet has it.
            return _resolve_name(to_target_name(name), labels, tiers)
        raise make_unknown_name_error("probe target", name, dict.fromkeys([*labels, *TARGETS]))
    return TARGETS.find(name)
