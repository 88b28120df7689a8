"""The signal-to-noise ratios of waveforms that need no probe, as references for the probes' own."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from voxlens.callbacks.activations import HeldOutBatch
from voxlens.callbacks.probes.acoustics import predict_next
from voxlens.callbacks.probes.labels import count_samples, normalize_contents
from voxlens.callbacks.waveform.base import ProbeExtension
from voxlens.core.contract import HasReferences
from voxlens.core.errors import make_unknown_name_error
from voxlens.core.results import ResultTable, RowKey
from voxlens.datamodules.linear_prediction import fit_linear_predictor

PREDICTOR_ORDER = 512
REFERENCE_TARGETS = {
    "quantisation": "waveform",
    "linear_prediction": "next_sample",
    "model_output": "next_sample",
}
"""The target that each reference waveform is compared with."""


class ReferenceWaveforms(ProbeExtension):
    """Scores linear prediction and the model's `analysis_references`.

    They are scored at the first layer's positions, so that they share the probes' sampling error.
    """

    def compute(self) -> ResultTable:
        table, extractor, model = ResultTable(), self.extractor, self.extractor.model
        sample = next(iter(self.probes.gather_frames().values()), None)
        names = [name for name, target in REFERENCE_TARGETS.items() if self.prober.has_built_in(target)]
        if not extractor.ranks.broadcast(names) or sample is None:
            return table
        folds, values = self.assign_folds(), dict[str, Tensor]()
        predictors = self._fit_linear_predictors(folds) if "linear_prediction" in names else {}
        with extractor.use_weights() as network:
            for batch in extractor.batches if extractor.ranks.rank == 0 else []:
                waveform = normalize_contents(batch).waveform
                if waveform is None:
                    continue
                signals = (
                    dict(network.run(batch, model.analysis_references))
                    if isinstance(model, HasReferences)
                    else {}
                )
                if predictors:
                    rows = zip(waveform.values.split(1), self._get_row_folds(folds, batch), strict=False)
                    signals["linear_prediction"] = torch.cat(
                        [predict_next(x, predictors[f]) for x, f in rows]
                    )
                for name, signal in signals.items():
                    if name not in REFERENCE_TARGETS:
                        raise make_unknown_name_error(
                            "reference from analysis_references:", name, REFERENCE_TARGETS
                        )
                    span, part = self.prober.sample_track(
                        replace(waveform, values=signal.cpu()), batch, sample, False
                    )
                    values.setdefault(name, torch.full((len(sample.example), 1), torch.nan).double())[
                        span
                    ] = part
        for name in filter(values.__contains__, names):
            self.add_snr(table, RowKey("reference", REFERENCE_TARGETS[name], name), sample, values[name])
        return table

    def _get_row_folds(self, folds: Tensor, batch: HeldOutBatch) -> list[int]:
        return folds[self.prober.plan.first_example[batch.index] :][: len(batch.utterances)].tolist()

    def _fit_linear_predictors(self, folds: Tensor) -> Mapping[int, Tensor]:
        """Return, for each fold, the coefficients that are fitted on the other folds' waveforms."""
        signals: list[tuple[int, Tensor]] = []
        for batch in self.extractor.batches:
            contents = normalize_contents(batch)
            if contents.waveform is not None:
                counts = count_samples(contents, contents.waveform)
                rows = zip(self._get_row_folds(folds, batch), contents.waveform.values, counts, strict=True)
                signals += [(fold, samples[:count]) for fold, samples, count in rows]
        return {
            fold: fit_linear_predictor(
                (samples for other, samples in signals if other != fold), PREDICTOR_ORDER
            )
            for fold in folds.unique().tolist()
        }
