"""`voxlens fit`: train a model in a run directory."""

from voxlens.training.fitting import train
from voxlens.training.request import parse_options
from voxlens.training.terminal import print_outcome


def main(argv: list[str]) -> None:
    """Train, and print the results on rank 0."""
    result = train(parse_options(argv))
    if result.is_global_zero:
        print_outcome(result.run_directory)
