"""Rendering of findings, figures, tables, audio and text as one self-contained HTML file."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from markupsafe import Markup

from voxlens.core.result_files import ResultFiles
from voxlens.core.run_directory import get_figure_directory
from voxlens.report.figure_spec import FigureSpec
from voxlens.report.findings import SIGNIFICANCE_RULE, Finding
from voxlens.report.local_paths import remove_local_paths
from voxlens.report.tables import Table, format_cell

_METHODS_FILE = "methods.txt"
_svg_cache: dict[bytes, bytes] = {}
"""The previous page's figures by the digest of their data. `fit` rewrites its page with many unchanged."""


@dataclass(frozen=True)
class Section:
    """A section of a page. An empty section is omitted.

    Attributes:
        lists: Bulleted sentences, by heading.
        clips: WAV files, by caption.
        texts: Preformatted text that is collapsed by default, by caption.
    """

    title: str
    figures: Sequence[FigureSpec] = ()
    tables: Sequence[Table] = ()
    intro: str = ""
    lists: Mapping[str, Sequence[str]] = field(default_factory=dict)
    clips: Mapping[str, bytes] = field(default_factory=dict)
    texts: Mapping[str, str] = field(default_factory=dict)

    def __bool__(self) -> bool:
        has_rows = any(table.rows for table in self.tables)
        return bool(self.figures or has_rows or any(self.lists.values()) or self.clips or self.texts)


@dataclass(frozen=True)
class Page:
    """The contents of a page.

    Attributes:
        methods: A paragraph for a paper, with the measures, the settings and the versions.
    """

    title: str
    findings: Sequence[Finding]
    sections: Sequence[Section]
    subtitle: str = ""
    methods: str = ""

    @property
    def figures(self) -> dict[str, FigureSpec]:
        """All figures, by name."""
        return {figure.name: figure for section in self.sections for figure in section.figures}

    def write(self, out: Path, formats: Sequence[str] = (), identity: str = "") -> None:
        """Write the page, without local paths.

        Args:
            out: The HTML file.
            formats: Image formats, such as "pdf". If there are any, the figures, their data, the tables and
                methods.txt are also written to `get_figure_directory(out)`.
            identity: Identifies the result, as in `ResultFiles.write`.

        Raises:
            VoxlensError: If a destination holds a file that voxlens did not write.
        """
        check_page(out, with_figures=bool(formats))
        images, files = self._render_figures(formats)
        files[_METHODS_FILE] = _encode_text(f"{self.methods}\n")
        for table in (table for section in self.sections for table in section.tables if table.rows):
            files[f"{table.name}.csv"] = _encode_text(table.to_csv())
            # LaTeX escaping would hide the paths, so they are removed first.
            rows = [[remove_local_paths(x) if isinstance(x, str) else x for x in row] for row in table.rows]
            files[f"{table.name}.tex"] = _encode_text(replace(table, rows=rows).to_latex())
        sections = [section for section in self.sections if section]
        html = _load_template().render(
            page=self, sections=sections, images=images, files=files, rule=SIGNIFICANCE_RULE
        )
        contents = {out: html.encode(errors="backslashreplace")}
        if formats:
            contents |= {get_figure_directory(out) / name: content for name, content in files.items()}
        ResultFiles(out).write(contents, identity)

    def _render_figures(self, formats: Sequence[str]) -> tuple[dict[str, bytes], dict[str, bytes]]:
        """Return the SVG images by figure name, and the CSV files and images in `formats` by file name."""
        images, files, previous = {}, {}, _svg_cache.copy()
        _svg_cache.clear()
        for name, figure in self.figures.items():
            files[f"{name}.csv"] = data = _encode_text(figure.to_csv())
            digest = hashlib.sha256(_encode_text(name + figure.caption) + data).digest()
            is_cached = digest in previous and not formats
            rendered = {"svg": previous[digest]} if is_cached else figure.render(["svg", *formats])
            images[name] = _svg_cache[digest] = rendered["svg"]
            files |= {f"{name}.{suffix}": rendered[suffix] for suffix in formats}
        return images, files


def check_page(out: Path, with_figures: bool = True) -> None:
    """Raise VoxlensError if the page `out`, or its methods.txt, would replace a user's file."""
    ResultFiles(out).check([get_figure_directory(out) / _METHODS_FILE] if with_figures else [])


def _encode_text(text: str) -> bytes:
    return remove_local_paths(text).encode(errors="backslashreplace")


def _make_data_url(content: bytes, media_type: str) -> Markup:
    return Markup("data:{};base64,{}").format(media_type, base64.b64encode(content).decode())


def _finalize_expression(value: object) -> object:
    """Filter every value that the template prints. `Markup` is a data URL, or was filtered in a macro."""
    return value if isinstance(value, Markup) else remove_local_paths(str(value))


@cache
def _load_template() -> Any:
    from jinja2 import Environment, StrictUndefined

    environment = Environment(
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_finalize_expression,
    )
    environment.filters.update(cell=format_cell, data_url=_make_data_url)
    return environment.from_string(Path(__file__).with_name("page.html.jinja").read_text(encoding="utf-8"))
