"""Any `nn.Module` that takes (batch, samples), as a `Model`."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from voxlens.adapters import draw_random_weights
from voxlens.callbacks.activations import ActivationExtractor, Contract, Weights
from voxlens.callbacks.activations.control_weights import ControlWeights, reset_weights
from voxlens.callbacks.activations.running import call_with_weights
from voxlens.callbacks.activations.state import copy_weights, get_device, isolate_model_state, isolate_rng
from voxlens.callbacks.activations.taps import choose_taps
from voxlens.core.contract import Tap
from voxlens.core.errors import VoxlensError
from voxlens.core.timing import Layout, infer_layouts
from voxlens.datamodules.batch import Batch, Needs
from voxlens.sources.model import DEFAULT_SAMPLE_RATE, Layers, Model

log = logging.getLogger("voxlens")

Factory = Callable[[], nn.Module]


class _ResetWeights(ControlWeights):
    """Draws every control by resetting a copy of the weights."""

    def _build_weights(self, index: int) -> Weights:
        with isolate_rng(get_device(self.model), index):  # transformers' networks have their own scheme.
            return {**reset_weights(self.model, None, index), **(draw_random_weights(self.model) or {})}


def _is_random(control: ControlWeights) -> bool:
    """Return whether two builds differ in every weight matrix, as they don't if the factory loads weights."""
    first, second = control.unrelated or {}, control._build_weights(1) or {}
    copy_weights(control.model, first, share_parameters=True)  # It raises for another architecture.
    matrices = [name for name, parameter in control.model.named_parameters() if parameter.ndim > 1]
    return not any(
        torch.equal(first[name], second[name]) and first[name].min() < first[name].max() for name in matrices
    )


def _feed_waveform(module: nn.Module, waveform: Tensor) -> object:
    parameter = next((p for p in module.parameters() if p.is_floating_point()), waveform)
    return module(waveform.to(parameter))


class ModuleModel(Model):
    """A network that is fed one unpadded waveform at a time. `voxlens.open` describes the arguments."""

    def __init__(
        self,
        module: nn.Module,
        name: str,
        factory: Factory | None = None,
        sample_rate: int | None = None,
        hop: float | None = None,
    ) -> None:
        super().__init__(module, name)
        if isinstance(getattr(module, "needs", None), Needs) and hasattr(module, "analysis_feed"):
            raise VoxlensError(
                f"{name} reads voxlens batches, not waveforms. Pass its run or its checkpoint."
            )
        sample_rate = sample_rate or getattr(module, "sample_rate", None)
        if sample_rate is None:
            log.warning(f"{name} is fed audio at {DEFAULT_SAMPLE_RATE} Hz. `sample_rate=` sets another rate.")
        self.factory, self.hop, self.sample_rate = factory, hop, int(sample_rate or DEFAULT_SAMPLE_RATE)
        self._resolved_taps: dict[tuple[Tap, ...], list[Tap]] = {}
        self._taps: list[Tap] = []

    @property
    def needs(self) -> Needs:
        return Needs()

    @cached_property
    def control_weights(self) -> ControlWeights:
        control = ControlWeights(self.module, factory=self.factory)
        if self.factory is None or not _is_random(control):
            control = _ResetWeights(self.module)
        control.initial = control.unrelated
        return control

    def describe(self) -> list[str]:
        timings = []
        for (hop, offset), members in groupby(self._taps, lambda tap: (tap.hop, tap.offset)):
            first, *others = (tap.name for tap in members)
            timing = f"every {1000 * hop:.6g} ms from {1000 * offset:.4g} ms" if hop else "no frame times"
            timings.append(f"{first} to {others[-1]}, {timing}" if others else f"{first}, {timing}")
        control = "a new network from its factory"
        if isinstance(self.control_weights, _ResetWeights):
            control = "a copy with its parameters reset, or shuffled where no `reset_parameters` sets them"
            control += ", since its factory returns fixed weights" if self.factory else ""
        return [
            f"{self.name} reads audio at {self.sample_rate:,} Hz. Its frame timing, inferred from lengths "
            f"and impulses where it isn't stated: {'; '.join(timings)}.",
            f"The control of {self.name} is {control}.",
        ]

    def make_contract(self, batches: Any, layers: Layers = None, callback: str = "svcca") -> Contract:
        taps = tuple(choose_taps(self.module, layers))
        if taps not in self._resolved_taps:
            self._resolved_taps[taps] = self._resolve_taps(taps, is_required=layers is not None)
        self._taps = self._resolved_taps[taps]
        return Contract(
            self._taps, batches, lambda module, batch: _feed_waveform(module, batch["audio"]), Batch.contents
        )

    def make_extractor(self, contract: Contract, **options: Any) -> ActivationExtractor:
        extractor = super().make_extractor(contract, **options)
        extractor.calibrates_current_weights = False
        return extractor

    def _resolve_taps(self, taps: tuple[Tap, ...], is_required: bool) -> list[Tap]:
        """Complete the taps' axes and timing. Unless `is_required`, unreadable taps are omitted."""
        layouts, problems = self._infer_layouts(taps)
        resolved, errors = {}, dict[str, str]()
        for tap in taps:
            if tap.name in layouts and not (tap.hop or tap.lengths):
                resolved[tap.name] = self._apply_layout(tap, layouts[tap.name])
            elif tap.name not in layouts | problems:
                errors |= {tap.name: "it gives no output when a waveform is fed"} if is_required else {}
            elif tap.hop or tap.lengths or self.hop:
                resolved[tap.name] = tap if tap.hop or tap.lengths else replace(tap, hop=self.hop)
            else:
                errors[tap.name] = problems[tap.name]
        for name, reason in errors.items():
            message = (
                f"The timing of layer {name} of {self.name} can't be inferred: {reason}. Give the seconds "
                "between its frames as `hop=`, or choose other `layers`."
            )
            if is_required or not any(tap.hop for tap in resolved.values()):
                raise VoxlensError(message)
            log.warning(f"{message} It is omitted.")
        return [resolved[name] for name in dict.fromkeys([*layouts, *resolved]) if name in resolved]

    def _infer_layouts(self, taps: tuple[Tap, ...]) -> tuple[dict[str, Layout], dict[str, str]]:
        """Infer at the control's weights, so that all checkpoints of one network get the same timing."""
        modules = {tap.name: tap.module for tap in taps if isinstance(tap.module, nn.Module)}
        weights = copy_weights(self.module, self.initial)
        infer = partial(infer_layouts, partial(_feed_waveform, self.module), modules, self.sample_rate)
        try:
            with isolate_model_state(self.module, get_device(self.module)):
                return call_with_weights(self.module, weights, infer)
        except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise VoxlensError(
                f"{self.name} failed on a (1, samples) waveform of 1 to 3 s: {error}. Wrap it in an "
                "nn.Module whose forward takes (batch, samples)."
            ) from error

    def _apply_layout(self, tap: Tap, layout: Layout) -> Tap:
        return replace(
            tap,
            unit_axis=layout.unit_axis if tap.unit_axis is None else tap.unit_axis,
            time_axis=layout.time_axis,
            hop=layout.hop / self.sample_rate or None,
            offset=tap.offset or layout.center / self.sample_rate,
        )
