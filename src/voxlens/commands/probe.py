"""`voxlens probe`: what each layer of a run or a pretrained model encodes."""

from voxlens.commands.parser import CommandParser
from voxlens.core.memory import keep_freed_memory, limit_kernel_cache
from voxlens.core.run_directory import RunDirectory
from voxlens.probing import probe
from voxlens.report.terminal import print_probe_record


def main(argv: list[str]) -> None:
    """Run the command."""
    parser = CommandParser.from_function("probe", probe, flags={"spectrogram_layer": "--layer"})
    arguments = parser.parse_keywords(argv)
    keep_freed_memory()
    limit_kernel_cache()
    results = probe(*arguments.pop("source"), **arguments)
    print_probe_record(results.record)
    directory = RunDirectory(results.folder)
    print(f"Numbers with intervals: {directory.probe_scores}\nFigures: {directory.report}")
