"""Position sampling for SVCCA, and the partition of layers among passes and ranks."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from voxlens.callbacks.activations import Activation, ActivationExtractor, Layer, SampleCollector
from voxlens.callbacks.activations.samples import SampleSelector
from voxlens.callbacks.similarity.pairs import ActivationMatrix
from voxlens.callbacks.similarity.position_means import remove_position_means
from voxlens.callbacks.statistics.positions import PositionSampler
from voxlens.core.contract import DataRequirement

DEFAULT_SAMPLES = 32_768
"""The default sample count per layer."""
SAMPLES_PER_UNIT = 40
"""The minimum sample count per unit, which raises the count for a wide layer."""
DEFAULT_MEMORY_GB = 4.0
"""The default memory limit, in gigabytes."""


def estimate_required_speech(layers: Sequence[Layer]) -> DataRequirement:
    """Return the amount of speech at which quadrupling it changes the corrected estimate by under 0.015.

    Neighbouring positions are correlated, so a unit needs about 0.3 s of speech at any frame rate.
    """
    seconds = [layer.units * max(0.3, 15 * layer.tap.hop) / layer.bands for layer in layers if layer.tap.hop]
    return DataRequirement(seconds=max([60.0, *seconds]))


def estimate_sample_count(extractor: ActivationExtractor, layer: Layer, samples: int | None) -> float:
    """Estimate the number of samples that are read from the layer."""
    available = extractor.estimate_sample_count(layer)
    return available if samples is None else min(available, max(samples, SAMPLES_PER_UNIT * layer.units))


def _select_samples(sampler: PositionSampler, activation: Activation) -> tuple[Tensor, Tensor, Tensor]:
    row, position = sampler.choose(activation.batch.index, activation.lengths)
    return activation.values[row, position].flatten(1), row, position


def make_subsampler(extractor: ActivationExtractor, layer: Layer, count: float) -> SampleSelector:
    """Return a selector of about `count` of the layer's samples, with all bands of each position."""
    selects_all = layer.time_axis is None or count >= extractor.estimate_sample_count(layer)
    durations = [batch.durations for batch in extractor.batches]
    return partial(
        _select_samples, PositionSampler(durations, None if selects_all else round(count / layer.bands))
    )


def split_into_passes[T](
    layers: Sequence[T], get_size: Callable[[T], float], max_bytes: float
) -> Iterator[list[T]]:
    """Split `layers` into consecutive groups whose total size is at most `max_bytes`."""
    group: list[T] = []
    for layer in layers:
        if group and sum(map(get_size, [*group, layer])) > max_bytes:
            yield group
            group = []
        group.append(layer)
    if group:
        yield group


def gather_matrices(
    collector: SampleCollector,
    layers: Sequence[Layer],
    variance: float,
    folds: Callable[[Layer], int],
    bands_as_units: bool = False,
    local: Sequence[Layer] | None = None,
) -> dict[str, ActivationMatrix]:
    """Gather `layers` from all ranks, and return the matrices of all of them or of those in `local`."""
    extractor, matrices = collector.extractor, {}
    utterances = torch.cat([batch.utterances for batch in extractor.batches])
    row_folds = torch.cat([batch.folds for batch in extractor.batches])
    for layer in layers:
        sample = collector.gather(layer)
        if local is None or layer in local:
            shape = (1, layer.bands * layer.units) if bands_as_units else (layer.bands, layer.units)
            values, fold = (
                remove_position_means(sample.values, sample.position).reshape(len(sample.values), *shape),
                row_folds[sample.example],
            )
            matrices[layer.name] = ActivationMatrix(
                values, utterances[sample.example], fold % folds(layer), variance, extractor.device
            )
    return matrices
