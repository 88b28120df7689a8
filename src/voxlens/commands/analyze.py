"""`voxlens analyze`: run any registered analysis."""

from voxlens.analyzing import analyze
from voxlens.callbacks.analysis import ANALYSES
from voxlens.commands.parser import CommandParser
from voxlens.core.memory import limit_kernel_cache
from voxlens.core.run_directory import RunDirectory
from voxlens.report.terminal import print_directory


def main(argv: list[str]) -> None:
    """Run the command. The arguments of the analysis's constructor are further flags."""
    parser = CommandParser.from_function("analyze", analyze, ["name"])
    if argv and not argv[0].startswith("-"):
        parser.add_function_parameters(ANALYSES.find(argv[0]))
    arguments = parser.parse_keywords(argv)
    limit_kernel_cache()
    results = analyze(arguments.pop("name"), *arguments.pop("source"), **arguments)
    print_directory(results.folder, results.name)
    directory = RunDirectory(results.folder)
    print(
        f"Numbers with intervals: {directory.get_table_files(results.name)[0]}\nFigures: {directory.report}"
    )
