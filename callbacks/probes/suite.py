"""The analyses that `voxlens probe` runs together on whole utterances."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch
from torch import nn

from voxlens.callbacks.activations import Contract
from voxlens.callbacks.activations.taps import choose_taps
from voxlens.callbacks.analysis import Analysis, AnalysisContext
from voxlens.callbacks.erasure.analysis import Erasure
from voxlens.callbacks.probes.analysis import ProbeAnalysis
from voxlens.callbacks.probes.rows import MAX_UNITS, POSITIONS
from voxlens.callbacks.probes.targets import TARGETS, TargetLike, resolve_targets
from voxlens.callbacks.runner import run_analyses, run_pass
from voxlens.callbacks.waveform.crossover import CrossoverSpectrum
from voxlens.callbacks.waveform.cumulative import CumulativeRegression
from voxlens.callbacks.waveform.references import ReferenceWaveforms
from voxlens.callbacks.waveform.single_units import SingleUnits
from voxlens.callbacks.waveform.spectrograms import SpectrogramReconstruction
from voxlens.core.contract import HasUnitTaps, Tap
from voxlens.core.errors import make_unknown_name_error
from voxlens.core.results import ResultTable


class ProbeSuite:
    """Every probe, with the waveform analyses that apply and, on request, erasure.

    Args:
        model: It may have `analysis_unit_taps()` and `analysis_references(batch)`.
        targets: The default is every registered target and label that applies.
        erase: Targets to erase. They are probed too.
        positions, max_units, ridge: As for `Probes`.
        excluded_targets: Built-in targets to remove from the default.
        spectrogram_layer: The layer to reconstruct spectrograms from. The default is the best.
    """

    def __init__(
        self,
        model: nn.Module,
        targets: Sequence[TargetLike] | None = None,
        erase: Sequence[TargetLike] = (),
        positions: int = POSITIONS,
        max_units: int = MAX_UNITS,
        ridge: float | None = None,
        excluded_targets: Collection[str] = (),
        spectrogram_layer: str | None = None,
    ) -> None:
        self._model, self._erase = model, erase
        self._unit_taps: list[Tap] = (
            list(model.analysis_unit_taps()) if isinstance(model, HasUnitTaps) else []
        )
        defaults = [name for name in TARGETS if name not in (*excluded_targets, *TARGETS.list_plugin_names())]
        self.probes = ProbeAnalysis(
            targets, positions, max_units, ridge, defaults, {t.name for t in self._unit_taps}
        )
        self.probes.keeps_fits = True
        self.spectrograms = SpectrogramReconstruction(self.probes, spectrogram_layer)
        self.erasure: Erasure | None = None

    def extend_contract(self, contract: Contract) -> Contract:
        """Return `contract` with the model's unit taps added to its layers."""
        if not self._unit_taps:
            return contract
        return replace(contract, layers=[*choose_taps(self._model, contract.layers), *self._unit_taps])

    def setup(self, context: AnalysisContext) -> None:
        """Set up every analysis, on an extractor that was built from `extend_contract`."""
        probes, contents = self.probes, [batch.contents for batch in context.extractor.batches]
        labels = {name for content in contents for name in content.labels}
        tiers = {tier for content in contents for tier in content.segments}
        erased = resolve_targets(self._erase, labels, tiers)
        if probes.targets:
            names = [target.name for target in resolve_targets(probes.targets, labels, tiers)]
            probes.targets += [target for target in erased if target.name not in names]
        probes.setup(context)
        probes.prober.targets |= {t.name: t for t in erased if t.name not in probes.prober.targets}
        layer_names = [layer.name for layer in probes.prober.layers]
        if self.spectrograms.layer not in (None, *layer_names):
            raise make_unknown_name_error("layer", str(self.spectrograms.layer), layer_names)
        self.erasure = Erasure(probes, [target.name for target in erased]) if erased else None
        # `probes.compute` frees the rows that the first four read, and fits the probes that the last two use.
        before = [
            kind(probes)
            for kind in (ReferenceWaveforms, CumulativeRegression, CrossoverSpectrum, SingleUnits)
        ]
        after: list[Analysis] = [self.spectrograms, *filter(None, [self.erasure])]
        for analysis in (*before, *after):
            analysis.setup(context)
        self.analyses = [*before, probes, *after]

    def run(self) -> ResultTable:
        """Run the analyses at the trained and any initial weights, and return their rows in one table."""
        run = run_pass if self.probes.context.control_weights.initial is None else run_analyses
        tables = dict(zip(self.analyses, run(self.analyses), strict=True))
        table = tables.pop(self.probes)
        for other in tables.values():
            table.extend(other)
        return table

    def compute_median_f0(self) -> float | None:
        """Return the median F0 of the sampled voiced frames in Hz, on rank 0 after `run`."""
        prober = self.probes.prober
        labelled = prober.target_values.get("f0")
        if labelled is None or not labelled.y or not prober.has_built_in("f0"):
            return None
        return float(torch.cat(list(labelled.y.values())).nanmedian().exp().nan_to_num()) or None
