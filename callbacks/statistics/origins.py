"""The utterance, recording, sentence, session and speaker of each row, and the groups that they form."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Literal, Self

import torch
from torch import Tensor

from voxlens.callbacks.statistics.folds import assign_folds
from voxlens.core.contract import Contents

MAX_BLOCKS = 100
"""Jackknife blocks. It is a multiple of the probes' fold count, so that each block lies in one fold."""
MIN_SPLIT_GROUPS = 4
MAX_GROUP_FRACTION = 0.75
"""A grouping that puts more of the rows in one group leaves too few to fit on."""

Factor = Literal["speakers", "sessions", "speaker_sessions", "sentences", "recordings", "utterances"]
DEFAULT_FACTORS: tuple[tuple[Factor, ...], ...] = (
    ("sentences", "recordings"),
    ("sentences",),
    ("recordings",),
)
"""What folds keep apart whatever the label is, in order of preference."""


@dataclass(frozen=True)
class Origins:
    """Where each row comes from. Each field holds (rows,) codes, which are negative or None where unknown."""

    utterances: Tensor
    sentences: Tensor
    speakers: Tensor
    trained_on: Tensor
    """Whether the model trains on the row."""
    recordings: Tensor | None = None
    """The audio file, which the segments of a long recording share."""
    sessions: Tensor | None = None
    """The `session` label."""
    speaker_sessions: Tensor | None = None
    """Equal for rows with the same speaker, directory and `session` label."""

    @classmethod
    def from_contents(cls, contents: Sequence[Contents], utterances: Sequence[Tensor]) -> Self:
        """Concatenate the rows of all batches, given each batch's contents and (rows,) utterance indices."""
        batches = list(zip(contents, map(len, utterances), strict=True))

        def get_label_codes(name: str) -> Tensor:
            return torch.cat([_get_label_codes(batch, name, row_count) for batch, row_count in batches])

        indices, sentences = torch.cat(list(utterances)), get_label_codes("sentence")
        # An utterance whose rows name several sentences still belongs to one of them.
        sentences = sentences.scatter_reduce(0, indices, sentences, "amin", include_self=False)[indices]
        speakers, sessions = get_label_codes("speaker"), get_label_codes("session")
        if (speakers < 0).all():
            speakers = get_label_codes("source_speaker")
        paths: list[str | None] = []
        trained_on = []
        for batch, row_count in batches:
            paths += [None] * row_count if batch.recordings is None else batch.recordings
            trained_on.append(
                torch.as_tensor([False] * row_count if batch.trained_on is None else batch.trained_on)
            )
        directories = [path and PurePath(path).parent for path in paths]
        speaker_sessions = encode_keys(zip(speakers.tolist(), sessions.tolist(), directories, strict=True))
        return cls(
            indices,
            sentences,
            speakers,
            torch.cat([flags.bool().cpu() for flags in trained_on]),
            encode_keys(paths),
            sessions,
            speaker_sessions.masked_fill(speakers < 0, -1),
        )

    def __getitem__(self, rows: Tensor) -> Self:
        return type(self)(**{name: codes[rows] for name, codes in vars(self).items() if codes is not None})

    @property
    def speaker_count(self) -> int:
        """The number of known speakers."""
        return len(self.speakers[self.speakers >= 0].unique())

    def is_known(self, factor: Factor) -> bool:
        """Return whether any row has a code for `factor`."""
        codes = getattr(self, factor)
        return codes is not None and bool((codes >= 0).any())

    def get_codes(self, factor: Factor) -> Tensor:
        """Return the (rows,) codes of `factor`. Where it is unknown, each utterance has a code of its own."""
        codes, unique_codes = getattr(self, factor), -1 - self.utterances
        return unique_codes if codes is None else torch.where(codes < 0, unique_codes, codes)

    def group_by(self, factors: Sequence[Factor]) -> Tensor:
        """Return (rows,) group codes, such that rows that share a code of any factor share a group."""
        groups = self.get_codes(factors[0])
        indices = [self.get_codes(factor).unique(return_inverse=True)[1] for factor in factors]
        while True:  # Connected components: each row takes the lowest code among the rows linked to it.
            previous = groups
            for index in indices:
                groups = groups.scatter_reduce(0, index, groups, "amin", include_self=False)[index]
            if torch.equal(groups, previous):
                return groups

    def choose_default_factors(self, min_groups: int = MIN_SPLIT_GROUPS) -> tuple[Factor, ...]:
        """Return the first of `DEFAULT_FACTORS` that gives `min_groups` groups, or else the utterances."""
        usable = (factors for factors in DEFAULT_FACTORS if can_split(self.group_by(factors), min_groups))
        return next(usable, ("utterances",))

    def assign_blocks(self, factors: Sequence[Factor], strata: Tensor | None) -> Tensor:
        """Return (rows,) jackknife blocks of whole groups, with each of `strata` spread over them."""
        return assign_folds(self.group_by(factors), MAX_BLOCKS, strata)


def can_split(groups: Tensor, min_groups: int) -> bool:
    """Return whether (rows,) `groups` has at least `min_groups` groups, none of which dominates."""
    sizes = groups.unique(return_counts=True)[1]
    return len(sizes) >= min_groups and int(sizes.max()) <= MAX_GROUP_FRACTION * len(groups)


def encode_keys(keys: Iterable[Hashable]) -> Tensor:
    """Number the distinct keys from 0, in order of first appearance. None becomes -1."""
    codes: dict[Hashable, int] = {None: -1}
    return torch.tensor([codes.setdefault(key, len(codes) - 1) for key in keys])


def _get_label_codes(contents: Contents, name: str, row_count: int) -> Tensor:
    """Return a label's (rows,) integers, or -1 throughout unless it has one value for each row."""
    values = contents.labels.get(name)
    try:
        codes = torch.as_tensor(values).flatten().cpu()
    except (TypeError, ValueError, RuntimeError):  # None, a Track, or text, which the probes reject by name
        codes = torch.empty(0)
    return codes.nan_to_num(-1).long() if len(codes) == row_count else torch.full((row_count,), -1)
