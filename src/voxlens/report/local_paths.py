"""Removal of local paths from the text of a page, which its author may share."""

import os
import re
from pathlib import Path

_COMPONENT = r"""[^\s/"'`,;:()\[\]{}<>]+"""
_PATH_START = re.compile(r"""(?:^|(?<=[\s"'`(\[{=,;:]))(?:file://)?(?=(?:~|\.\.)?/[^\s/])""")
_PATH = re.compile(rf"(?:~|\.\.|/(?=[^/]{{2}}){_COMPONENT})(?:/{_COMPONENT})+")
"""A first component of one character, as in the phonemes /a/i/, is not a path unless it exists."""
_PATH_REMAINDER = re.compile(rf"(?:/{_COMPONENT})*")
_YAML_PATH = re.compile(r"""^( *(?:- |[a-z_]+: )['"]?)~?/.+/(?=[^/\n])""", re.MULTILINE)


def remove_local_paths(text: str) -> str:
    """Shorten each absolute, `~/` or `../` path in `text` to `.../NAME`.

    A path ends at whitespace or punctuation, unless it is a YAML value or a longer path exists on disk.
    """
    text = _YAML_PATH.sub(r"\1.../", text)
    parts, position = [], 0
    for start in _PATH_START.finditer(text):
        path = _match_path(text[start.end() :].partition("\n")[0]) if start.start() >= position else ""
        if path:
            name = "~" if Path(path) == Path.home() else f".../{Path(path).name}"
            parts += [text[position : start.start()], name]
            position = start.end() + len(path)
    return "".join([*parts, text[position:]])


def _match_path(line: str) -> str:
    """Return the path at the start of `line`, or "" if there is none."""
    match = _PATH.match(line)
    end = match.end() if match else 0
    for separator in re.finditer("/", line):
        prefix = line[: separator.start()]
        if prefix and not os.path.isdir(os.path.expanduser(prefix)):  # noqa: PTH111, PTH112
            break
        if prefix and (remainder := _PATH_REMAINDER.match(line, separator.start())):
            end = max(end, remainder.end())
    return line[:end]
