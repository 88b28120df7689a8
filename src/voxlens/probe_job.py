"""The work of `probe`: selecting the speech, and turning each source into a record."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import or_
from typing import Any, cast

from voxlens.callbacks.activations import Contract
from voxlens.callbacks.analysis import Analysis
from voxlens.callbacks.probes import acoustics
from voxlens.callbacks.probes.prober import get_required_speech
from voxlens.callbacks.probes.rows import MAX_UNITS, get_probe_width
from voxlens.callbacks.probes.split import MIN_FOLDS
from voxlens.callbacks.probes.suite import ProbeSuite
from voxlens.callbacks.probes.targets import TargetLike
from voxlens.callbacks.probes.transfer import TransferAnalysis
from voxlens.callbacks.runner import run_pass
from voxlens.callbacks.waveform.spectrograms import SPECTRA
from voxlens.core.contract import DataRequirement
from voxlens.core.errors import VoxlensError
from voxlens.core.fitted_probes import BASELINE
from voxlens.core.progress import show_progress
from voxlens.core.results import TRAINED, ResultTable
from voxlens.datamodules.batcher import Batcher
from voxlens.datamodules.speech import SpeechData
from voxlens.datamodules.utterance import Utterance
from voxlens.offline import find_layers, load_contract, open_context, select_utterances
from voxlens.probe_differences import (
    add_group_scores,
    add_layer_differences,
    add_transfer_scores,
    list_groups,
)
from voxlens.report.probe_files import ProbeRecord, ProbeScore, ProbeSettings
from voxlens.report.run_metadata import get_versions
from voxlens.sources.model import DataSettings, Layers, Model
from voxlens.training.distributed import run_on_devices

log = logging.getLogger("voxlens")

PRETRAINED_FRAMES_PER_UNIT = 25
"""For the widest layer of a pretrained model, whose passes cost far more than a run's."""
CSV_KINDS = {
    ("probe", TRAINED): "layer",
    ("probe", "gain"): "gain",
    ("probe", BASELINE): "baseline",
    ("probe", "chance"): None,
    ("erased", "intact"): "intact",
    ("erased", "shuffled"): "erased_control",
    ("erased", "change"): "erased_change",
    ("erased", "gap"): "erased_gap",
}
"""The `kind` in probes.csv by metric and condition, where it isn't the metric. None omits the row."""


@dataclass(frozen=True)
class _Selection:
    """The utterances that every model reads, and their corpus."""

    speech: SpeechData
    utterances: Sequence[Utterance]

    def load_contract(self, model: Model, layers: Layers, owns_speech: bool) -> Contract:
        """Load the utterances for `model`. `owns_speech` is whether they were prepared for its source."""
        if owns_speech:
            return load_contract(model, self.speech.build_batcher(self.utterances), layers)
        return load_contract(model, cast(Batcher, model.make_batches(self.speech, self.utterances)), layers)


@dataclass
class ProbeJob:
    """The arguments of `probe` that apply to every source, and the speech that all of them read."""

    targets: list[TargetLike]
    erase: list[TargetLike]
    layers: Layers
    positions: int
    spectrogram_layer: str | None
    devices: int
    group_by: str
    selection: _Selection = field(init=False)
    test_selection: _Selection | None = None
    groups: list[str] = field(default_factory=list)

    @property
    def label_names(self) -> list[str]:
        """The labels across whose classes the utterances are selected. Empty stands for all."""
        names = [getattr(target, "name", str(target)) for target in (*self.targets, *self.erase)]
        return [*names, *filter(None, [self.group_by])] if self.targets else []

    def select_speech(
        self, owner: Model, models: Sequence[Model], data: DataSettings, count: int | None
    ) -> None:
        """Select `count` utterances, or enough for every model, from the speech that `owner` prepares."""
        speech = _prepare_speech(owner, models, data)

        def get_requirement() -> DataRequirement:
            return reduce(or_, (self._get_requirement(model, speech) for model in models))

        selected = select_utterances(speech, count, get_requirement, self.label_names).utterances
        if len(selected) < MIN_FOLDS:
            raise VoxlensError(
                f"Probes need {MIN_FOLDS} or more utterances, some to fit and others to score, and there "
                f"are {len(selected)}. Raise `utterances`, or give more speech."
            )
        self.selection = _Selection(speech, selected)
        self.groups = list_groups(selected, self.group_by) if self.group_by else []

    def select_test_speech(self, owner: Model, models: Sequence[Model], data: DataSettings) -> None:
        """Select the test data's utterances with the IDs of the fitted ones, or else as many others."""
        if names := [model.name for model in models if model.initial is None]:
            raise VoxlensError(
                f"`test_data` needs a model to run on it, and {names[0]} has only features. Probe the model."
            )
        speech, ids = _prepare_speech(owner, models, data), {u.id for u in self.selection.utterances}
        selected: Sequence[Utterance] = [u for u in speech.get_all_utterances() if u.id in ids]
        if 2 * len(selected) < len(ids):
            selected = select_utterances(speech, len(ids), DataRequirement, self.label_names).utterances
        self.test_selection = _Selection(speech, selected)

    def _get_requirement(self, model: Model, speech: SpeechData) -> DataRequirement:
        layers, max_units = find_layers(model, speech, self.layers, "probes"), _get_max_units(model)
        if model.folder is not None:
            return get_required_speech(layers, self.positions, max_units)
        frame_count = PRETRAINED_FRAMES_PER_UNIT * max(get_probe_width(layer, max_units) for layer in layers)
        return DataRequirement(
            get_required_speech(layers, min(frame_count, self.positions), max_units).seconds
        )

    def _make_suite(self, model: Model) -> ProbeSuite:
        return ProbeSuite(
            model.module,
            self.targets or None,
            self.erase,
            self.positions,
            _get_max_units(model),
            model.get_callback_settings("probes").get("ridge"),
            SPECTRA if model.folder is None else (),
            self.spectrogram_layer,
        )

    def run(
        self, model: Model, later_checkpoints: Iterator[Model], name: str, owns_speech: bool
    ) -> tuple[ProbeRecord, ResultTable]:
        """Probe one source. Checkpoints before its last get only the scores, without controls."""
        speech, history = self.selection.speech, {}
        contract = self.selection.load_contract(model, self.layers, owns_speech)
        for following in later_checkpoints:
            with show_progress(f"Probing step {model.step or 0:,}", 1, True):
                probes = self._make_suite(model).probes
                probes.keeps_fits = False
                history[model.step or 0] = run_on_devices(
                    _run_pass, self.devices, model, probes, contract, speech
                )
            model = following
            contract = self.selection.load_contract(model, self.layers, owns_speech)
        suite = self._make_suite(model)
        table = run_on_devices(
            _run_suite, self.devices, model, suite, suite.extend_contract(contract), speech
        )
        if not table.measures:
            raise VoxlensError(f"No layer of {name} could be probed, for the reasons above.")
        record = _make_record(table, self._describe(model, name, suite, table))
        record.spectrograms.update(suite.spectrograms.arrays)
        for step, earlier in history.items():
            for target in record.settings.targets:
                scores = earlier.select("probe", target).items()
                record.history[target, step] = {layer: ProbeScore.from_estimate(s) for layer, s in scores}
        probed_layers = {layer.name: layer for layer in suite.probes.prober.layers}
        for reading in suite.probes.fitted_readings:
            assert reading.fit is not None
            record.fits[reading.target, reading.layer] = reading.fit.export(probed_layers[reading.layer])
        add_layer_differences(record, table)
        if self.groups:
            add_group_scores(record, suite.probes.fitted_readings)
        if test := self.test_selection:
            transfer = TransferAnalysis(suite.probes, self.selection.utterances, test.utterances)
            contract = test.load_contract(model, self.layers, owns_speech)
            run_on_devices(_run_pass, self.devices, model, transfer, contract, test.speech)
            if not transfer.scores:
                log.warning(f"No probe of {name} could be scored on the test data.")
            add_transfer_scores(record, transfer.scores)
        return record, table

    def _describe(self, model: Model, name: str, suite: ProbeSuite, table: ResultTable) -> ProbeSettings:
        prober, utterances = suite.probes.prober, self.selection.utterances
        measures = {measure.key.partition("/")[2]: measure for measure in table.measures}
        sample_rate = prober.extractor.batches[0].data.sample_rate
        sentences = [
            *self.selection.speech.describe(utterances),
            f"The analysis read {prober.extractor.describe_speech()}.",
        ]
        if test := self.test_selection:
            sentences.append(f"Test data. {test.speech.describe(test.utterances)[0]}")
        sentences += model.describe()
        is_erased = any(key.metric == "erased" for key in table.rows)
        return ProbeSettings(
            step=model.step,
            sample_rate=sample_rate,
            band_edges=acoustics.compute_band_edges(sample_rate).tolist(),
            receptive_fields={layer.name: layer.tap.receptive_field for layer in prober.layers},
            measures={target: measure.facts["measure"] for target, measure in measures.items()},
            median_f0=suite.compute_median_f0(),
            scored=[utterance.id for utterance in utterances],
            targets=measures,
            source=name,
            data=" ".join(sentences),
            about={layer.name: layer.tap.about for layer in prober.layers if layer.tap.about},
            own_score=suite.erasure.describe_score() if is_erased and suite.erasure else None,
            versions=get_versions(),
            speakers=[utterance.speaker for utterance in utterances],
            group_by=self.group_by,
            groups=self.groups,
            control="random" if model.folder is None else "initial",
        )


def _get_max_units(model: Model) -> int:
    return int(model.get_callback_settings("probes").get("max_units") or MAX_UNITS)


def _prepare_speech(owner: Model, models: Sequence[Model], data: DataSettings) -> SpeechData:
    speech = owner.prepare_data(data)
    for model in models:
        model.restrict_data(speech)
    return speech


def _run_pass(
    strategy: Any, model: Model, analysis: Analysis, contract: Contract, data: SpeechData
) -> ResultTable:
    """Run the analysis once, without its controls or its baseline."""
    with open_context(model, contract, data, strategy) as context, model.optimize_inference():
        analysis.setup(replace(context, is_offline=False))
        return run_pass([analysis])[0]


def _run_suite(
    strategy: Any, model: Model, suite: ProbeSuite, contract: Contract, data: SpeechData
) -> ResultTable:
    with open_context(model, contract, data, strategy) as context, model.optimize_inference():
        suite.setup(context)
        return suite.run()


def _make_record(table: ResultTable, setting: ProbeSettings) -> ProbeRecord:
    """Arrange the table's rows and series in the columns of probes.csv and probe_series.csv."""
    record = ProbeRecord(setting)
    for key, score in table.rows.items():
        weights = "initial" if key.condition == "initial" else TRAINED
        kind = CSV_KINDS.get((key.metric, TRAINED if weights == "initial" else key.condition), key.metric)
        layer = BASELINE if kind == "baseline" else key.layer
        if kind is not None and key.target in setting.targets:
            record.scores[weights, kind, key.target][layer] = ProbeScore.from_estimate(score)
        if weights == TRAINED and kind in ("layer", "baseline"):
            setting.rows.setdefault(key.target, {})[layer] = vars(score)["facts"]["rows"]
    for key, values in table.series.items():
        quantity = key.target if key.metric == "probe" else "/".join(filter(None, [key.metric, key.target]))
        record.series[key.condition, quantity][key.layer] = values
    return record
