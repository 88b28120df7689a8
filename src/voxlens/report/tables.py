"""Tables of scores, as text, CSV and LaTeX."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from voxlens.core.results import Estimate
from voxlens.report.figure_spec import format_csv, make_file_stem
from voxlens.report.profiles import Profile

LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}", "\n": " "}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
)


def format_cell(value: object) -> str:
    """Format `value` as the text of a table cell."""
    if isinstance(value, Estimate):
        return format_cell(value.value) + (
            f" [{format_cell(value.low)}, {format_cell(value.high)}]" if value.has_interval else ""
        )
    if isinstance(value, float):
        if abs(value) >= 1000:
            return f"{value:,.0f}"
        return "" if math.isnan(value) else f"{value:.2g}" if 0 < abs(value) < 0.01 else f"{value:.3f}"
    return "" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


@dataclass(frozen=True)
class Table:
    """A table of a page."""

    name: str
    """The stem of its files, unique in a report."""
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    """An `Estimate` is one cell on the page, and three in the CSV."""
    detail: bool = False

    def to_csv(self) -> str:
        """Return the table as CSV, with two more columns for each column that has intervals."""
        columns: list[list[object]] = []
        for name, *cells in zip(self.columns, *self.rows, strict=True):
            columns.append([name, *(getattr(value, "value", value) for value in cells)])
            if any(isinstance(value, Estimate) and value.has_interval for value in cells):
                for bound in ("low", "high"):
                    columns.append([f"{name} {bound}", *(getattr(value, bound, None) for value in cells)])
        return format_csv(zip(*columns, strict=True))

    def to_latex(self) -> str:
        """Return a LaTeX `tabular`, which needs the booktabs package."""
        header, *body = (
            " & ".join(format_cell(value).translate(LATEX_ESCAPES) for value in row) + r" \\"
            for row in [self.columns, *self.rows]
        )
        alignments = "".join("l" if isinstance(value, str) else "r" for value in self.rows[0])
        lines = [
            rf"\begin{{tabular}}{{{alignments}}}",
            r"\toprule",
            header,
            r"\midrule",
            *body,
            r"\bottomrule",
        ]
        return "\n".join([*lines, r"\end{tabular}", ""])


def build_score_table(
    name: str, title: str, scores: Sequence[tuple[Profile, str]], detail: bool = False
) -> Table:
    """Build a row for each profile and layer, with a column for each reference. Empty columns are omitted."""
    labels = list(dict.fromkeys(label for profile, _ in scores for label in profile.references))
    columns: dict[str, list[object]] = {
        "Run": [profile.run for profile, _ in scores] if len({p.run for p, _ in scores}) > 1 else [],
        "Measure": [profile.measure.label for profile, _ in scores],
        "Step": [None if profile.measure.by_layer else profile.step for profile, _ in scores],
        "Layer": [layer or None for _, layer in scores],
        "Score": [profile.values[layer] for profile, layer in scores],
    }
    columns |= {
        label: [profile.get_references(layer).get(label) for profile, layer in scores] for label in labels
    }
    controls = {profile.control.lower() for profile, _ in scores if profile.gap}
    columns[f"Gap to {controls.pop()}" if len(controls) == 1 else "Gap to the first control"] = [
        profile.gap.get(layer) for profile, layer in scores
    ]
    nonempty = {name: cells for name, cells in columns.items() if any(value is not None for value in cells)}
    return Table(name, title, list(nonempty), list(zip(*nonempty.values(), strict=True)), detail)


def build_layer_table(profiles: Sequence[Profile]) -> Table:
    """Build the table of one measure at every layer."""
    measure = profiles[0].measure
    scores = [(profile, layer) for profile in profiles for layer in profile.values]
    return build_score_table(
        f"{make_file_stem(measure.key)}_table", f"{measure.label} at every layer", scores, detail=True
    )
