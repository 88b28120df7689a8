"""`voxlens list`: the names that the command line accepts."""

import inspect
from collections.abc import Callable
from typing import Any

from rich.console import Console
from rich.table import Table

from voxlens.adapters import ADAPTERS
from voxlens.callbacks.analysis import ANALYSES
from voxlens.callbacks.probes import TARGETS
from voxlens.callbacks.similarity import MEASURES
from voxlens.commands.parser import CommandParser
from voxlens.datamodules.corpora import CORPORA
from voxlens.datamodules.streams import STREAMS
from voxlens.studies.plan import list_studies, read_study
from voxlens.zoo.registry import MODELS, find_presets

UNDOCUMENTED_STREAMS = {
    "audio": "The waveform.",
    "phones": "Phone labels.",
    "mcep": "WORLD's mel-cepstra.",
    "f0": "F0 in Hz, and 0 where the tracker gives none.",
}
"""The built-in streams that have no function whose docstring describes them."""


def _get_summary(documented: Any) -> str:
    return inspect.cleandoc(documented.__doc__ or "").partition("\n")[0]


def _describe_model(name: str) -> str:
    summary, preset_names = _get_summary(MODELS[name]), ", ".join(find_presets(MODELS[name]))
    return f"{summary} Presets: {preset_names}." if preset_names else summary


def list_entries() -> dict[str, dict[str, str]]:
    """Show the built-in and installed entries of every registry."""
    sections: dict[str, tuple[Any, Callable[[str], str]]] = {
        "models": (MODELS, _describe_model),
        "architectures": (ADAPTERS, lambda name: _get_summary(ADAPTERS[name])),
        "analyses": (ANALYSES, lambda name: _get_summary(ANALYSES[name])),
        "corpora": (CORPORA, lambda name: CORPORA[name].description),
        "streams": (STREAMS, lambda name: _get_summary(getattr(STREAMS[name], "compute", STREAMS[name]))),
        "measures": (MEASURES, lambda name: MEASURES[name].label),
        "targets": (TARGETS, lambda name: TARGETS[name].about or TARGETS[name].label),
        "studies": (list_studies(), lambda name: read_study(name).about),
    }
    descriptions: dict[str, dict[str, str]] = {heading: {} for heading in sections}
    descriptions["streams"] |= UNDOCUMENTED_STREAMS
    for heading, (names, describe) in sections.items():
        for name in [name for name in names if name not in descriptions[heading]]:
            try:
                descriptions[heading][name] = describe(name)
            except Exception as error:  # One broken plug-in must not hide the other entries.
                descriptions[heading][name] = f"failed to load: {error}"
    return descriptions


def main(argv: list[str]) -> None:
    """Print a table for each registry."""
    CommandParser.from_function("list", list_entries).parse_keywords(argv)
    console = Console(markup=False, highlight=False, emoji=False, width=min(Console().width, 80))
    for heading, rows in list_entries().items():
        table = Table(heading, "", box=None)
        for row in rows.items():
            table.add_row(*row)
        console.print(table, "")
