"""Fine-tuning tasks: the loss and the error count of one utterance, from its (frames, classes) logits."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from voxlens.core.contract import Segment
from voxlens.zoo.pretrained.transcripts import compute_edit_distance, is_word_character, normalize_text

BLANK = 0
"""The CTC blank. It is the "unlabelled" phone, and a character that no normalized text contains."""
UNKNOWN = -1
"""The target for a symbol that training never saw. It adds no loss, and always counts as an error."""
ASCII = "".join(map(chr, range(128)))


@dataclass(frozen=True)
class Labels:
    """The transcript and the phone segments of one utterance. Either may be empty."""

    text: str
    phones: Sequence[Segment]


class CTCTask:
    """Connectionist temporal classification of a sequence of symbols.

    Attributes:
        key: The name of the error metric.
        label: The metric's label in the report.
        method: The metric's description.
        label_kind: What an utterance needs, for messages.
        class_count: The number of outputs of the head.
    """

    key: ClassVar[str]
    label: ClassVar[str]
    method: ClassVar[str]
    label_kind: ClassVar[str]
    class_count: int

    def encode_labels(self, labels: Labels) -> list[int]:
        """Return the class of each symbol. The list is empty if the utterance lacks this task's labels."""
        raise NotImplementedError

    def _encode_known(self, labels: Labels) -> list[int]:
        return [target for target in self.encode_labels(labels) if target != UNKNOWN]

    def count_required_frames(self, labels: Labels) -> int:
        """Return the minimum length of an alignment, which has a blank between repeated symbols."""
        targets = self._encode_known(labels)
        return len(targets) + sum(first == second for first, second in pairwise(targets))

    def compute_loss(self, logits: Tensor, labels: Labels) -> Tensor:
        """Return -log p(labels), summed over alignments. `logits` must have the required frames."""
        targets = torch.tensor(self._encode_known(labels), dtype=torch.long, device=logits.device)
        log_probabilities = logits.float().log_softmax(1)
        return F.ctc_loss(log_probabilities, targets, (len(logits),), (len(targets),), BLANK, "sum")  # type: ignore[arg-type]

    def count_errors(self, logits: Tensor, labels: Labels) -> tuple[int, int]:
        """Return the edit distance of the greedy decoding, and the length of the reference."""
        reference = self.encode_labels(labels)
        return compute_edit_distance(decode_greedily(logits), reference), len(reference)


def decode_greedily(logits: Tensor) -> list[int]:
    """Return the most probable class of each frame, without repeats and blanks."""
    return [index for index in logits.argmax(1).unique_consecutive().tolist() if index != BLANK]


class CharacterTask(CTCTask):
    """CTC on the characters of the normalized transcript.

    The classes are ASCII followed by the other word characters in `characters`, padded to at least 256.
    """

    key = "cer"
    label = "Character error"
    method = (
        "Character edit distance of the greedy decoding, divided by the transcripts' length, in lower case "
        "and without punctuation."
    )
    label_kind = "transcript"

    def __init__(self, characters: str) -> None:
        alphabet = ASCII + "".join(
            symbol for symbol in characters if not symbol.isascii() and is_word_character(symbol)
        )
        self.classes = {symbol: index for index, symbol in enumerate(alphabet)}
        self.alphabet = alphabet.ljust(256, "\N{REPLACEMENT CHARACTER}")
        self.class_count = len(self.alphabet)

    def encode_labels(self, labels: Labels) -> list[int]:
        return [self.classes.get(symbol, UNKNOWN) for symbol in normalize_text(labels.text)]

    def decode_text(self, classes: Sequence[int]) -> str:
        """Return the text that `classes` spell."""
        return "".join(self.alphabet[index] for index in classes)

    def count_errors(self, logits: Tensor, labels: Labels) -> tuple[int, int]:
        hypothesis = " ".join(self.decode_text(decode_greedily(logits)).split())
        reference = normalize_text(labels.text)
        return compute_edit_distance(hypothesis, reference), len(reference)


class ByteTask(CharacterTask):
    """CTC on UTF-8 bytes, which is the character head of checkpoints that store no character set."""

    def encode_labels(self, labels: Labels) -> list[int]:
        return list(normalize_text(labels.text).encode())

    def decode_text(self, classes: Sequence[int]) -> str:
        return bytes(classes).decode(errors="surrogateescape")  # Each invalid byte is one wrong character.


class PhoneTask(CTCTask):
    """CTC on the sequence of phones in `inventory`."""

    key = "per"
    label = "Phone error"
    method = "Phone edit distance of the greedy decoding, divided by the labels' length, pauses included."
    label_kind = "phone labels"

    def __init__(self, inventory: Sequence[str]) -> None:
        self.classes = {name: index for index, name in enumerate(inventory)}
        self.class_count = len(inventory)

    def encode_labels(self, labels: Labels) -> list[int]:
        return [self.classes.get(segment.label, UNKNOWN) for segment in labels.phones]


class FrameTask(PhoneTask):
    """Cross-entropy on the phone at the center of frame `i`, which is at `offset + i * hop` seconds."""

    key = "frame_error"
    label = "Frame error"
    method = "The fraction of labelled frames whose most probable phone is wrong."

    def __init__(self, inventory: Sequence[str], hop: float, offset: float) -> None:
        super().__init__(inventory)
        self.hop, self.offset = hop, offset

    def count_required_frames(self, labels: Labels) -> int:
        return 1

    def compute_targets(self, logits: Tensor, labels: Labels) -> Tensor:
        """Return the (frames,) classes, with `BLANK` for an unlabelled frame."""
        # The margin keeps a center on a boundary from being rounded to before it.
        centers = self.offset + self.hop * torch.arange(len(logits), dtype=torch.float64) + 1e-9
        targets = torch.full((len(logits),), BLANK)
        for start, stop, name in labels.phones:
            targets[(start <= centers) & (centers < stop)] = self.classes.get(name, UNKNOWN)
        return targets.to(logits.device, non_blocking=True)

    def compute_loss(self, logits: Tensor, labels: Labels) -> Tensor:
        targets = self.compute_targets(logits, labels).clamp_min(BLANK)
        return F.cross_entropy(logits.float(), targets, ignore_index=BLANK, reduction="sum")

    def count_errors(self, logits: Tensor, labels: Labels) -> tuple[int, int]:
        targets = self.compute_targets(logits, labels)
        is_labelled = targets != BLANK
        return int((logits.argmax(1) != targets)[is_labelled].sum()), int(is_labelled.sum())
