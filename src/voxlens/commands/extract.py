"""`voxlens extract`: save a model's activations on a corpus."""

from voxlens.commands.parser import CommandParser
from voxlens.core.memory import limit_kernel_cache
from voxlens.extracting import extract


def main(argv: list[str]) -> None:
    """Run the command."""
    arguments = CommandParser.from_function("extract", extract, ["source"]).parse_keywords(argv)
    limit_kernel_cache()
    features = extract(**arguments)
    print(
        f"{features.path} has {len(features.index.utterances):,} utterances of {', '.join(features.layers)}."
    )
