"""Time the conversion of a directory with a generator of the paper's size, against the authors' loop.

python benchmarks/conversion.py PEER_CHECKOUT
"""

import os
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import peers
import soundfile
import torch
from common import compare_timings

from voxlens.converting import convert_files
from voxlens.core.memory import keep_freed_memory
from voxlens.datamodules.speech import SpeechData
from voxlens.zoo.stargan.module import StarGAN

SAMPLE_RATE = 16000


def main() -> None:
    parser = peers.create_peer_parser(__doc__, peers.STARGAN_REPOSITORY, rounds=3)
    parser.add_argument("--files", type=int, default=12)
    options = parser.parse_args()
    keep_freed_memory()
    peer = peers.import_peer(options.checkout, "convert")
    generator = peer.Generator(4)
    with tempfile.TemporaryDirectory() as working_directory:
        os.environ["VOXLENS_CACHE"] = working_directory
        root = peers.write_demo_wavs(Path(working_directory, "voices"), options.files)
        models = {"filled": StarGAN(), "harvest": StarGAN()}
        for tracker, model in models.items():
            summary = SpeechData("folder", root, ["john", "cori"], f0_tracker=tracker).prepare(model.needs)
            model.initialise(summary, 0).eval()
        source, target = summary.voices["john"], summary.voices["cori"]
        f0_statistics = source.log_f0_mean, source.log_f0_std, target.log_f0_mean, target.log_f0_std

        @torch.no_grad()
        def convert_with_peer() -> None:
            """Call the peer's functions in its order. Its own loop uses a function that librosa removed."""
            for path in (root / "john").iterdir():
                waveform = peer.load_wav(str(path), SAMPLE_RATE)
                f0, _, envelope, aperiodicity = peer.world_decompose(waveform, SAMPLE_RATE)
                mcep = peer.world_encode_spectral_envelop(envelope, SAMPLE_RATE)
                converted = generator(torch.FloatTensor(mcep.T)[None, None], torch.eye(4)[:1])[0, 0].T
                converted = np.ascontiguousarray(converted.double())
                converted_f0 = peer.pitch_conversion(f0, *f0_statistics)
                output = peer.world_speech_synthesis(converted_f0, converted, aperiodicity, SAMPLE_RATE, 5)
                soundfile.write(Path(working_directory, path.name), output, SAMPLE_RATE)

        def convert_with_voxlens(tracker: str) -> None:
            convert_files(models[tracker], [root / "john"], Path(working_directory, "out"), "cori", "john")

        functions = {
            "the authors' loop": convert_with_peer,
            "voxlens, by default": partial(convert_with_voxlens, "filled"),
            "voxlens, Harvest": partial(convert_with_voxlens, "harvest"),
        }
        compare_timings(f"{options.files} files", functions, options.rounds)


if __name__ == "__main__":
    main()
