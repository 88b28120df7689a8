"""Formatting of lists in log and error messages."""

from collections.abc import Sequence

MAX_LINES = 20


def format_truncated_list(lines: Sequence[str]) -> str:
    """Format up to `MAX_LINES` indented lines, followed by a count of the omitted ones."""
    footer = [f"and {len(lines) - MAX_LINES} more"] if len(lines) > MAX_LINES else []
    return "".join(f"\n  {line}" for line in [*lines[:MAX_LINES], *footer])
