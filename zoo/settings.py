"""Validation of a model's settings, and their differences from its paper's."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

from voxlens.core.errors import VoxlensError


def require_positive(**settings: float) -> None:
    """Raise VoxlensError unless every setting is positive and finite."""
    for name, value in settings.items():
        if not 0 < value < math.inf:
            raise VoxlensError(f"--model.{name} must be positive, not {value}.")


def describe_departures(model: type, settings: Mapping[str, Any]) -> list[str]:
    """Return a sentence that lists the settings that differ from their defaults, if any do."""
    changes = [
        f"{name} is {settings[name]}, not {parameter.default}"
        for name, parameter in inspect.signature(model).parameters.items()
        if settings.get(name, parameter.default) != parameter.default
    ]
    return [f"These settings differ from the source's: {'; '.join(changes)}."] if changes else []
