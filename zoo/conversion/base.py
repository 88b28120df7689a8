"""A base class that gives a voice converter its validation, test scores and audio samples."""

import numpy as np

from voxlens.core.measures import Measure
from voxlens.datamodules.batch import Batch
from voxlens.datamodules.speech import SpeechData
from voxlens.datamodules.summary import Voice
from voxlens.datamodules.utterance import Split
from voxlens.datamodules.world import Frames
from voxlens.zoo.base import SpeechModel
from voxlens.zoo.conversion.descriptions import describe_scores
from voxlens.zoo.conversion.evaluation import EvaluationSet, score_audio
from voxlens.zoo.conversion.frames import Recording
from voxlens.zoo.conversion.validation import Validation
from voxlens.zoo.distributed import gather_objects


class ConversionModel(SpeechModel):
    """A subclass implements `build`, training and `convert`, and lists `mcep` in its `needs`."""

    monitor = "val/distance"
    validation: Validation

    def convert(self, frames: Frames, source: Voice, target: str) -> Frames:
        """Convert WORLD frames of a speaker with the statistics `source` to the training speaker `target`."""
        raise NotImplementedError

    def on_validation_start(self) -> None:
        if not hasattr(self, "validation") or self.validation.dataset.data is not self.data:
            self.validation = Validation(self.data, self.convert)
            self.monitor = f"val/{self.validation.monitor}"

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        if batch.is_mine:
            self.validation.add(batch_idx)

    def on_validation_epoch_end(self) -> None:
        validation = self.validation
        validation.merge(gather_objects(self.trainer, (validation.scores.totals, validation.diagnostics)))
        scores = validation.finish(self.global_step, self.trainer.sanity_checking)
        self.log_dict({f"val/{name}": value for name, value in scores.items()})

    def evaluate(self, data: SpeechData, split: Split) -> dict[str, float]:
        """Return the scores of `voxlens test`, computed from synthesized audio."""
        scores = score_audio(data, split, self.convert, self.device)
        return {f"{split}/{name}": value for name, value in scores.items()}

    def samples(self, data: SpeechData) -> dict[str, np.ndarray]:
        """Return a validation sentence from each of up to four speakers, and its conversion to the next."""
        dataset = EvaluationSet(data, "val", max_targets=1)
        audio = data.get_batcher("val", ("audio",))
        waveforms = {}
        for source, (row, *_) in list(dataset.rows.items())[:4]:
            recording = Recording(audio[row]["audio"][0].numpy(), dataset.get_frames(row), dataset.features)
            waveforms[source] = recording.waveform
            for target in dataset.targets[source]:
                converted = self.convert(recording.frames, dataset.voices[source], target)
                (waveforms[f"{source}_to_{target}"],) = recording.render([converted])
        return waveforms

    def measures(self) -> list[Measure]:
        return describe_scores()
