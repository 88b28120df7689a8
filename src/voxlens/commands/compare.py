"""`voxlens compare`: two models layer by layer, or a run's checkpoints with its initial weights."""

from pathlib import Path

from voxlens.commands.parser import CommandParser
from voxlens.comparing import compare
from voxlens.core.memory import limit_kernel_cache
from voxlens.core.run_directory import RunDirectory, get_figure_directory
from voxlens.report.terminal import print_comparison


def main(argv: list[str]) -> None:
    """Run the command."""
    parser = CommandParser.from_function("compare", compare, ["first", "second"], skip=["crossed"])
    arguments = parser.parse_keywords(argv)
    limit_kernel_cache()
    comparison = compare(**arguments)
    out = arguments.get("out")
    page = comparison.write() if out is None else RunDirectory(Path(out).expanduser()).comparison_page
    print_comparison(comparison.record)
    print(f"Wrote {page}, with its figures and their numbers in {get_figure_directory(page)}")
