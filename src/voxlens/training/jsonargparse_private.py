"""The private jsonargparse names that voxlens uses. A test fails if one is removed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from jsonargparse import ArgumentParser, set_parsing_settings
from jsonargparse._common import parsing_settings


def get_setting_types(parser: ArgumentParser) -> dict[str, Any]:
    """Return the type of each of the parser's settings, by dotted key."""
    return {action.dest: getattr(action, "_typehint", Any) for action in parser._actions}


@contextmanager
def restrict_imports(allowed: list[str] | None) -> Iterator[None]:
    """Let settings import only `allowed`, unless it is None. jsonargparse has no public way to undo this."""
    previous_settings = dict(parsing_settings)
    try:
        if allowed is not None:
            set_parsing_settings(import_path_denylist=["*"], import_path_allowlist=allowed)
        yield
    finally:
        parsing_settings.update(previous_settings)
