"""`voxlens report`: one self-contained page for one run or several."""

from pathlib import Path

from voxlens.commands.parser import CommandParser
from voxlens.core.errors import VoxlensError
from voxlens.core.run_directory import RunDirectory, get_figure_directory
from voxlens.report import write_report


def _find_run_directory(path: Path) -> RunDirectory:
    path = path.expanduser().absolute()
    run = RunDirectory.from_checkpoint(path) if path.is_file() else RunDirectory(path)
    if not run.metrics.exists() and not run.analysis.is_dir():
        raise VoxlensError(
            f"{run.path} has no metrics.csv or analysis/. RUN must be a run directory, or the output "
            "directory of an analysis or a callback."
        )
    return run


def main(argv: list[str]) -> None:
    """Run the command with the arguments `argv`."""
    parser = CommandParser(
        prog="voxlens report",
        description="Write one HTML page, with figures as PDF, PNG and CSV, and tables as CSV and LaTeX.",
    )
    parser.add_argument(
        "runs", metavar="RUN", nargs="+", type=Path, help="run directories; several are overlaid"
    )
    parser.add_argument(
        "--out", type=Path, metavar="FILE.html", help="default: RUN/report.html, or for several ./runs.html"
    )
    parser.add_argument(
        "--separate", action="store_true", help="do not average runs that differ only in their seed"
    )
    options = parser.parse_args(argv)
    runs = [_find_run_directory(path) for path in options.runs]
    page = (options.out or (runs[0].report if len(runs) == 1 else Path("runs.html"))).expanduser()
    if options.out and (page.is_dir() or not page.suffix):
        page = RunDirectory(page).report
    if page.suffix.lower() not in (".html", ".htm"):
        raise VoxlensError(f"--out {page} must be a directory, or end in .html.")
    write_report([run.path for run in runs], page, ("pdf", "png"), options.separate)
    print(f"Wrote {page}, with its figures and tables in {get_figure_directory(page)}")
