"""`voxlens prepare`: fill the feature cache, as `fit` does by itself."""

from voxlens.core.errors import VoxlensError
from voxlens.core.files import get_cache_directory
from voxlens.training.fitting import prepare_run
from voxlens.training.request import parse_options


def main(argv: list[str]) -> None:
    """Fill the cache, and print the split sizes."""
    with prepare_run(parse_options(argv)) as cli:
        if cli.summary is None:
            raise VoxlensError("Only a corpus has a cache to fill, and this run is on your own data.")
        sizes = ", ".join(f"{len(ids)} {split}" for split, ids in cli.summary.splits.items())
        print(
            f"{len(cli.summary.speakers)} speaker(s); utterances: {sizes}. The cache is "
            f"{get_cache_directory()}"
        )
