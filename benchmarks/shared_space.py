"""Measure the time and memory to initialize StarGAN's matching loss, on random frames of many speakers.

python benchmarks/shared_space.py SPEAKERS
"""

import os
import sys
import tempfile
import time

import torch
from common import get_peak_megabytes

from voxlens.zoo.stargan.auxiliary import MAX_SPEAKER_FRAMES, MAX_TOTAL_FRAMES
from voxlens.zoo.stargan.matching import Matcher

if __name__ == "__main__":
    speaker_count = int(sys.argv[1])
    frames = list(torch.randn(speaker_count, min(MAX_SPEAKER_FRAMES, MAX_TOTAL_FRAMES // speaker_count), 36))
    with tempfile.TemporaryDirectory() as os.environ["VOXLENS_CACHE"]:
        start = time.process_time()
        Matcher(frames, torch.ones(36), neighbor_count=2)
    peak = get_peak_megabytes() / 1024
    print(f"{speaker_count} speakers: {time.process_time() - start:.0f} CPU seconds, {peak:.1f} GB peak")
