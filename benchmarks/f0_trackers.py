"""Score each F0 tracker by the speaker similarity and character error of WORLD resyntheses.

python benchmarks/f0_trackers.py CORPUS ROOT
"""

import sys
from typing import get_args

import numpy as np
from torchmetrics.functional.text import char_error_rate

from voxlens.datamodules import world
from voxlens.datamodules.audio.files import read_audio
from voxlens.datamodules.corpora import list_utterances
from voxlens.datamodules.summary import F0Tracker, Features
from voxlens.zoo.conversion.evaluators import PretrainedEvaluators
from voxlens.zoo.conversion.frames import Recording

if __name__ == "__main__":
    judges = PretrainedEvaluators(16000)
    originals = [
        read_audio(utterance.audio, 16000)
        for utterance in list_utterances(*sys.argv[1:])
        if utterance.split == "val"
    ]
    for features in (Features(f0_tracker=name) for name in get_args(F0Tracker)):
        recordings = [Recording(x, world.analyze(x, features), features) for x in originals]
        resyntheses = [recording.render([recording.frames])[0] for recording in recordings]
        cosines = [
            judges.embed_speaker(x) @ judges.embed_speaker(y)
            for x, y in zip(originals, resyntheses, strict=True)
        ]
        error = char_error_rate(
            *(list(map(judges.transcribe, waveforms)) for waveforms in (resyntheses, originals))
        )
        print(f"{features.f0_tracker}: cosine {np.mean(cosines):.3f}, character error {error:.1%}")
