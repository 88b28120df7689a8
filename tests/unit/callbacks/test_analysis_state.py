"""State that analyses keep between measurements, and that ranks must agree on."""

import copy
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from voxlens.callbacks import Analysis, StreamingMeans
from voxlens.callbacks.activations import ActivationExtractor, Contract, Ranks
from voxlens.callbacks.activations.control_weights import ControlWeights
from voxlens.callbacks.activations.state import snapshot_weights
from voxlens.callbacks.analysis import AnalysisContext
from voxlens.callbacks.runner import Control, run_analyses
from voxlens.callbacks.similarity.analysis import SimilarityAnalysis
from voxlens.callbacks.similarity.comparison import ComparisonAnalysis, Network
from voxlens.core.results import ResultTable


class MeanActivation(Analysis):
    def __init__(self):
        self.conditions = []

    def reset(self):
        self.means = StreamingMeans(self.extractor)

    def update(self, activation):
        means = activation.values.flatten(1).mean(1)
        self.means.add(activation.layer.name, activation.batch, means, torch.ones(len(means)))

    def compute(self):
        self.conditions.append(self.context.condition)
        table = ResultTable()
        for layer, estimate in self.means.compute().items():
            table.add("mean", estimate, layer=layer)
        return table


def make_model():
    return nn.Sequential(nn.Sequential(nn.Linear(12, 4), nn.Tanh()))


def make_context(data_seed=0, **options):
    torch.manual_seed(0)
    model = make_model()
    batches = list(torch.randn(5, 4, 50, 12, generator=torch.Generator().manual_seed(data_seed)))
    extractor = ActivationExtractor(model, Contract("0", batches, unit_axis=-1))
    return AnalysisContext(extractor, ControlWeights(model, snapshot_weights(model), make_model), **options)


def measure(analysis, context, controls=None):
    analysis.setup(context)
    return run_analyses([analysis], controls=controls)[0]


def test_draws_and_copies_do_not_alter_the_lists_of_an_analysis():
    analysis = MeanActivation()
    measure(copy.copy(analysis), make_context())
    assert analysis.conditions == []
    measure(analysis, make_context())
    assert analysis.conditions == ["trained", "initial"]


def test_unknown_initial_weights_are_not_replaced_by_the_trained_ones():
    context = make_context()
    context.control_weights.initial = None
    assert {key.condition for key in measure(MeanActivation(), context).rows} == {"trained"}


def test_an_analysis_with_only_finish_batch_gets_every_batch():
    class BatchCount(Analysis):
        controls, count = (), 0

        def finish_batch(self, batch):
            self.count += 1

        def compute(self):
            return ResultTable()

    analysis = BatchCount()
    measure(analysis, make_context())
    assert analysis.count == 5


@pytest.mark.parametrize(("data_seed", "has_gain"), [(0, True), (1, False)])
def test_a_live_gain_needs_the_data_of_step_0(data_seed, has_gain):
    first, resumed = Control(MeanActivation()), Control(MeanActivation())
    measure(first.analysis, make_context(step=0, is_final=False), [first])
    resumed.load_state_dict(first.state_dict())
    table = measure(resumed.analysis, make_context(data_seed, step=5), [resumed])
    assert bool(table.select("mean", condition="gain")) == has_gain


def test_an_extended_run_has_the_gap_intervals_of_a_longer_run():
    def get_gap(was_final):
        analysis, context = SimilarityAnalysis(measures=[]), make_context(step=0, is_final=False)
        measure(analysis, context)
        context.extractor.model[0][0].weight.data += torch.randn(4, 12)
        measure(analysis, replace(context, step=1, is_final=was_final))
        return measure(analysis, replace(context, step=2)).select("svcca", condition="gap")["0"]

    assert get_gap(was_final=True) == get_gap(was_final=False)


def test_ranks_with_different_free_memory_plan_the_same_comparison(monkeypatch):
    available_bytes, limits = [6e9, 3e9], []
    for rank in range(2):
        context = make_context()
        context.extractor.ranks = Ranks(
            SimpleNamespace(
                global_rank=rank, world_size=2, broadcast=lambda _, source: available_bytes[source]
            )
        )
        monkeypatch.setattr(
            "voxlens.callbacks.similarity.comparison.get_available_bytes", available_bytes[rank].__float__
        )
        analysis = ComparisonAnalysis("first", Network(context.extractor, "second"))
        analysis.setup(context)
        limits.append(analysis.memory)
    assert limits == [1, 1]
