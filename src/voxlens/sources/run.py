"""A checkpoint of a voxlens run, as a `Model`."""

import copy
import fnmatch
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from voxlens.callbacks.activations import Contract
from voxlens.callbacks.activations.control_weights import ControlWeights
from voxlens.core.errors import VoxlensError, make_unknown_name_error
from voxlens.datamodules.annotations.segments import UNLABELED
from voxlens.datamodules.batch import Batch
from voxlens.datamodules.speech import SpeechData
from voxlens.datamodules.streams import list_phone_names
from voxlens.datamodules.summary import Summary
from voxlens.datamodules.utterance import Utterance
from voxlens.recordings import Audio, make_recording_batch
from voxlens.sources.model import DataSettings, Layers, Model, normalize_data_settings
from voxlens.training.runs import OpenedRun

log = logging.getLogger("voxlens")

MAX_UNKNOWN_PHONE_FRACTION = 0.05
"""If a model doesn't know a larger fraction of a corpus's phones, the two use different symbols."""


class RunModel(Model):
    """A model with the initial weights, the corpus and the callback settings of its run."""

    def __init__(self, run: OpenedRun) -> None:
        super().__init__(run.module, run.directory.name)
        self.run, self.step, self.folder = run, run.step, run.directory
        self.path = run.directory
        self._summary = run.stored.metadata.summary
        """None for a model that trained on the user's own loaders."""
        config = run.stored.metadata.config
        self._data_settings = {**config["data"], "download": False} if self._summary else {}
        self._phone_folding = self._data_settings.get("phone_folding")

    @cached_property
    def control_weights(self) -> ControlWeights:
        return ControlWeights(self.module, self.run.initial_weights, self.run.control_factory)

    def get_callback_settings(self, callback: str) -> dict[str, Any]:
        return self.run.stored.metadata.config.get(callback) or {}

    def make_contract(self, batches: Any, layers: Layers = None, callback: str = "svcca") -> Contract:
        settings, defaults = self.get_callback_settings(callback), self.get_callback_settings("svcca")
        axes = {
            key: defaults.get(key) if settings.get(key) is None else settings[key]
            for key in ("unit_axis", "hop")
        }
        return Contract(layers or settings.get("layers"), batches, **axes)

    def make_summary(self, speakers: list[str]) -> Summary:
        """Keep the run's speaker indices wherever they cover `speakers`."""
        if self._summary is None:
            return super().make_summary(speakers)
        if self._is_speaker_conditioned or set(speakers) <= set(self._summary.speakers):
            return self._summary
        return replace(self._summary, speakers=speakers)

    def load_recording(self, audio: Audio, speaker: str | None = None) -> Batch:
        summary = self.make_summary([speaker or "speaker"])
        batch = make_recording_batch(
            audio, self.needs, summary, self._phone_folding, speaker, self._is_speaker_conditioned
        )
        if "phones" in self.needs.streams and not batch["phones"].any():
            raise VoxlensError(
                f"{self.name} reads phones, and knows none of those in this recording's labels."
            )
        return batch

    def prepare_data(self, data: DataSettings = None) -> SpeechData:
        """Return the run's own corpus and splits, which `root` can point to if it has moved.

        Any other corpus is held out whole, except for the recordings that the run trained on.
        """
        settings, stored = normalize_data_settings(data), self._data_settings
        if not stored and not {"corpus", "root"} & settings.keys():
            return self.run.load_data()  # It raises the error that the run's data isn't stored.
        if (
            settings.setdefault("phone_folding", self._phone_folding) != self._phone_folding
            and "phones" in self.needs.streams
        ):
            raise VoxlensError(
                f"{self.name} reads phones as it learned them. Leave out the data's `phone_folding`."
            )
        is_same_corpus = bool(stored) and settings.get("corpus", stored["corpus"]) == stored["corpus"]
        if is_same_corpus and "speakers" not in settings:
            speech = SpeechData(**stored | settings)
            try:
                speech.prepare(self.needs, self.run.stored.metadata.seed, self._summary)
                return speech
            except VoxlensError:
                if "root" not in settings:
                    raise
        return self._hold_out(
            SpeechData(**(stored if is_same_corpus and "root" not in settings else {}) | settings)
        )

    def _hold_out(self, speech: SpeechData) -> SpeechData:
        speech.prepare_held_out(self.needs, self._summary, self._is_speaker_conditioned)
        if self._summary:
            self._check_phones(speech.get_all_utterances())
            speech.summary = self.make_summary(speech.summary.speakers)
            caveat = "" if self._summary.recordings else " It is of format 1, and knows those only by name."
            log.warning(
                f"These aren't the splits of {self.name}, so every recording is held out but the "
                f"{len(speech.utterances['train']):,} that it trained on.{caveat}"
            )
        return speech

    def make_batches(self, data: SpeechData, utterances: Sequence[Utterance]) -> Sequence[Batch]:
        summary, data = self.make_summary(sorted({u.speaker for u in utterances})), copy.copy(data)
        if unknown_speakers := [u.speaker for u in utterances if u.speaker not in summary.speakers]:
            raise make_unknown_name_error(f"speaker for {self.name}:", unknown_speakers[0], summary.speakers)
        if "phones" in self.needs.streams:
            data.phone_folding = self._phone_folding
            # The run's own recordings use its symbols, even if a few hold phones that training never saw.
            run_ids = {name for names in summary.splits.values() for name in names}
            if data.summary.phones != summary.phones or any(u.id not in run_ids for u in utterances):
                self._check_phones(utterances)
        return super().make_batches(data, utterances)

    @cached_property
    def _is_speaker_conditioned(self) -> bool:
        tables, names = getattr(self.module, "speaker_tables", ()), list(self.module.state_dict())
        has_table = any(fnmatch.filter(names, f"{pattern}*") for pattern in tables)
        return bool(self._summary and (self._summary.voices or has_table))

    def _check_phones(self, utterances: Sequence[Utterance]) -> None:
        if "phones" not in self.needs.streams or self._summary is None:
            return
        rows = list_phone_names(utterances, self._phone_folding)
        counts = Counter(name for names in rows for name in names if name != UNLABELED)
        unknown_phones = sorted(counts.keys() - set(self._summary.phones))
        if not counts:
            raise VoxlensError(f"{self.name} reads phones, but these recordings have no phone labels.")
        if sum(counts[name] for name in unknown_phones) > MAX_UNKNOWN_PHONE_FRACTION * counts.total():
            raise VoxlensError(
                f"{self.name} reads phones, and this corpus names them otherwise: "
                f"{', '.join(unknown_phones)}. The model knows {', '.join(self._summary.phones[1:])}."
            )
        if unknown_phones:
            log.warning(
                f"{self.name} reads the phones that it never saw as unlabelled: {', '.join(unknown_phones)}."
            )
