import shutil

import av
import numpy as np
import pytest

from voxlens.datamodules.batch import Needs
from voxlens.datamodules.speech import SpeechData


@pytest.fixture
def voices(tiny_corpus, tmp_path):
    return shutil.copytree(tiny_corpus, tmp_path / "voices")


@pytest.fixture(scope="session")
def prepare_data():
    def prepare(root, needs=Needs(), stored=None, source=None, **options):
        data = SpeechData("folder", root, f0_tracker="dio", **options)
        data.prepare(needs, 0, stored, source)
        return data

    return prepare


@pytest.fixture(scope="session")
def encode():
    """Writes (samples,) or (samples, 2) in a format that libsndfile lacks."""

    def write(path, waveform, rate, codec="aac", container=None, **options):
        channels = np.ascontiguousarray(np.atleast_2d(waveform.T), np.float32)
        layout = "mono" if len(channels) == 1 else "stereo"
        with av.open(str(path), "w", format=container, options=options) as file:
            stream = file.add_stream(codec, rate=rate, layout=layout, bit_rate=48000 * len(channels))
            frame = av.AudioFrame.from_ndarray(channels, format="fltp", layout=layout)
            frame.sample_rate, frame.pts = rate, 0
            file.mux([*stream.encode(frame), *stream.encode(None)])

    return write
