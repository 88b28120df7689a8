"""Time feature extraction on all cores against the StarGAN authors' preprocessing script.

python benchmarks/features.py PEER_CHECKOUT
"""

import contextlib
import io
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import peers
from common import compare_timings

from voxlens.core.threads import count_cores
from voxlens.datamodules.batch import Needs
from voxlens.datamodules.speech import SpeechData


def main() -> None:
    parser = peers.create_peer_parser(__doc__, peers.STARGAN_REPOSITORY, rounds=3)
    parser.add_argument("--files", type=int, default=8, help="for each of four speakers")
    options = parser.parse_args()
    peer = peers.import_peer(options.checkout, "preprocess")
    with tempfile.TemporaryDirectory() as working_directory:
        root = peers.write_demo_wavs(Path(working_directory, "voices"), options.files)
        peer.load_wav(str(next(root.rglob("*.wav"))), 16000)  # Load librosa before the workers start.

        def extract_with_peer() -> None:
            process_speaker = partial(peer.process_spk, mc_dir=tempfile.mkdtemp(dir=working_directory))
            with contextlib.redirect_stderr(io.StringIO()), ProcessPoolExecutor(count_cores()) as pool:
                list(pool.map(process_speaker, map(str, root.iterdir())))

        def extract_with_voxlens(tracker: str, cached: bool = False) -> None:
            if not cached:
                os.environ["VOXLENS_CACHE"] = tempfile.mkdtemp(dir=working_directory)
            SpeechData("folder", root, f0_tracker=tracker).prepare(Needs(("mcep",), 512, "frames"))

        functions = {
            "the authors' script": extract_with_peer,
            "voxlens, by default": partial(extract_with_voxlens, "filled"),
            "voxlens, cached": partial(extract_with_voxlens, "filled", cached=True),
            "voxlens, Harvest": partial(extract_with_voxlens, "harvest"),
        }
        compare_timings(f"{4 * options.files} files", functions, options.rounds, warmup_rounds=0)


if __name__ == "__main__":
    main()
