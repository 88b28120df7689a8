"""What `probe`, `compare` and `analyze` share: choosing the speech, and a model's context on one device."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from voxlens.callbacks.activations import Contract, Layer, Ranks
from voxlens.callbacks.activations.loaders import read_all
from voxlens.callbacks.activations.state import get_device
from voxlens.callbacks.analysis import AnalysisContext
from voxlens.core.contract import Contents, DataRequirement, HasContents
from voxlens.core.errors import VoxlensError
from voxlens.core.memory_limit import report_memory_errors
from voxlens.datamodules.audio.files import get_duration_seconds
from voxlens.datamodules.batch import Batch
from voxlens.datamodules.batcher import Batcher
from voxlens.datamodules.speech import SpeechData
from voxlens.sources.model import Layers, Model

DEFAULT_UTTERANCES = 128
"""The fewest that are read by default, if so many are held out."""


def check_positive(**arguments: float | None) -> None:
    """Raise VoxlensError for the first argument that is neither None nor positive."""
    for name, value in arguments.items():
        if value is not None and not value > 0:
            raise VoxlensError(f"{name}={value!r} is invalid. It must be positive.")


def find_layers(model: Model, data: SpeechData, layers: Layers, callback: str) -> list[Layer]:
    """Return the model's layers, from a trial pass over two utterances."""
    utterances = data.select_analysis_utterances(2, DataRequirement(utterances=2)).utterances
    extractor = model.make_extractor(
        model.make_contract(model.make_batches(data, utterances), layers, callback)
    )
    return extractor.layers


def select_speech(
    select: Callable[[int], Batcher], count: int, seconds: float, max_seconds: float | None = None
) -> Batcher:
    """Return `select(n)` for an n of at least `count` that gives `seconds` of speech, or all that there is.

    A corpus may be far larger than that, and is then not read whole. Each utterance counts for at most
    `max_seconds`.
    """
    while True:
        batches = select(count)
        total = sum(min(get_duration_seconds(u), max_seconds or math.inf) for u in batches.utterances)
        if total >= seconds or len(batches) < count:
            return batches
        count = math.ceil(1.05 * count * seconds / total)


def select_utterances(
    data: SpeechData,
    count: int | None,
    get_requirement: Callable[[], DataRequirement],
    targets: Sequence[str] = (),
) -> Batcher:
    """Return `count` whole utterances or, by default, enough for the requirement.

    Training utterances count only toward the requirement, and not toward `DEFAULT_UTTERANCES`.
    """
    if count is not None:
        return data.select_analysis_utterances(count, DataRequirement(utterances=count), targets=targets)
    requirement = get_requirement()
    select = partial(data.select_analysis_utterances, min_amount=requirement, targets=targets)
    return select_speech(select, max(DEFAULT_UTTERANCES, requirement.utterances), requirement.seconds)


def load_contract(model: Model, batches: Batcher, layers: Layers) -> Contract:
    """Return the model's contract with `batches` in memory, and with the corpus's waveforms and labels."""

    def get_contents(batch: Batch) -> Contents:
        contents = batch.contents()
        if not isinstance(model.module, HasContents):
            return contents
        stated = {
            name: part
            for name, part in vars(model.module.analysis_contents(batch)).items()
            if part is not None
        }
        for name in ("labels", "classes", "segments"):
            stated[name] = {**vars(contents)[name], **stated[name]}
        return replace(contents, **stated)

    contract = model.make_contract(batches, layers, "probes")
    return replace(contract, data=read_all(batches), contents=contract.contents or get_contents)


@contextmanager
def use_device(model: Model, strategy: Any) -> Iterator[None]:
    """Move the model to the strategy's device, and afterwards back to its own."""
    original_device = get_device(model.module)
    try:
        with report_memory_errors():
            model.module.to(strategy.root_device)
            yield
    finally:
        model.module.to(original_device)


@contextmanager
def open_context(
    model: Model, contract: Contract, data: SpeechData, strategy: Any, **options: Any
) -> Iterator[AnalysisContext]:
    """Move the model to the strategy's device, and yield the context for its analyses on this rank.

    `options` are passed to the extractor.
    """
    with use_device(model, strategy):
        extractor = model.make_extractor(contract, ranks=Ranks(strategy), **options)
        if "trained_on" in extractor.speech_counts:
            extractor.log_notice(
                "The held-out sentences are too few, so training sentences were added: the analysis "
                f"reads {extractor.describe_speech()}."
            )
        get_scorer = partial(model.get_scorer, data)
        yield AnalysisContext(extractor, model.control_weights, get_scorer, is_offline=True, step=model.step)
