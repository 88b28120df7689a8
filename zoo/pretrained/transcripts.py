"""Text normalization and edit distance, for error rates."""

import unicodedata
from collections.abc import Hashable, Sequence

import numpy as np


def is_word_character(character: str) -> bool:
    """Return whether `character` is a letter, a combining mark, a digit or an apostrophe."""
    return character == "'" or unicodedata.category(character)[0] in "LMN"


def normalize_text(text: str) -> str:
    """Convert `text` to lower-case NFKC with single spaces, and no punctuation except apostrophes."""
    text = unicodedata.normalize("NFKC", text).lower().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    return " ".join("".join(character if is_word_character(character) else " " for character in text).split())


def compute_edit_distance(hypothesis: Sequence[Hashable], reference: Sequence[Hashable]) -> int:
    """Return the Levenshtein distance: the minimum number of substitutions, insertions and deletions."""
    costs = indices = np.arange(len(reference) + 1)
    reference_symbols = np.array(list(reference), object)
    for count, symbol in enumerate(hypothesis, 1):
        costs = np.r_[count, np.minimum(costs[1:] + 1, costs[:-1] + (reference_symbols != symbol))]
        costs = np.minimum.accumulate(costs - indices) + indices  # Consecutive deletions cost 1 each.
    return int(costs[-1])
