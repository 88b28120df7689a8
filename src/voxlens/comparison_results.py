"""The return value of `voxlens.compare`, and its storage."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from voxlens import report
from voxlens.core.comparison import LayerComparison
from voxlens.core.result_files import ResultFiles
from voxlens.core.run_directory import RunDirectory
from voxlens.report.page import check_page
from voxlens.result_directory import format_file_name
from voxlens.sources import Model

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@dataclass(repr=False)
class Comparison:
    """The results of `compare`.

    Attributes:
        record: The values and their descriptions.
        folder: The default output directory of `write`.
    """

    record: LayerComparison
    folder: Path

    @cached_property
    def table(self) -> "pd.DataFrame":
        """A row for each pair of layers, with a column for each key. Only matched pairs have every key."""
        import pandas as pd

        record = self.record
        rows = [
            {"first": first, "second": second, "matched": record.matched.get(first) == second}
            | {"samples": record.samples[first, second]}
            | record.values[first, second]
            for first in record.first.units
            for second in record.second.units
            if (first, second) in record.values
        ]
        return pd.DataFrame(rows)

    @cached_property
    def figures(self) -> "dict[str, Figure]":
        """The page's figures, by name."""
        return report.draw_figures(self.record)

    def __repr__(self) -> str:
        return f"<voxlens.Comparison of {self.record.first.label} with {self.record.second.label}>"

    def _repr_html_(self) -> str:
        matched = self.table[self.table.matched]
        columns = ["first", "second", "svcca", "svcca_low", "svcca_high", "svcca_seed"]
        return matched.filter(columns).to_html(index=False, float_format="{:.3f}".format)

    def write(self, folder: str | Path | None = None) -> Path:
        """Write compare.html and its figures into `folder`, archiving any different comparison there.

        Returns:
            The path of the page.

        Raises:
            VoxlensError: If a destination holds a file that voxlens did not write.
        """
        page = _get_page(folder or self.folder)
        report.write_comparison(self.record, page)
        return page


def format_label(model: Model) -> str:
    """Return the model's name, with its step if it has one."""
    return model.name if model.step is None else f"{model.name}, step {model.step:,}"


def check_comparison_directory(directory: str | Path) -> None:
    """Raise VoxlensError if a comparison in `directory` would replace a user's file."""
    check_page(_get_page(directory))


def make_comparison(record: LayerComparison, first: Model, second: Model | None) -> Comparison:
    """Wrap `record` with its default output directory, which holds no other comparison.

    Args:
        record: The values.
        first: The directory is in this model's run, or under runs/ if it is pretrained.
        second: None for a comparison with the initial weights.
    """
    second_name = "start" if second is None else _format_name_with_step(second)
    if first.folder is None:
        base = Path("runs", f"compare-{_format_name_with_step(first)}-with-{second_name}")
    else:
        base = RunDirectory(first.folder).comparisons / f"{first.step}-with-{second_name}"
    identity, directory, number = report.get_comparison_identity(record), base, 1
    while _get_page(directory).exists() and not ResultFiles(_get_page(directory)).has_identity(identity):
        number += 1
        directory = base.with_name(f"{base.name}-{number}")
    return Comparison(record, directory)


def _get_page(directory: str | Path) -> Path:
    return RunDirectory(Path(directory).expanduser()).comparison_page


def _format_name_with_step(model: Model) -> str:
    return format_file_name(model) + ("" if model.step is None else f"-{model.step}")
