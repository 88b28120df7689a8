"""The runner, with an analysis whose results follow from a formula."""

import pytest
import torch
from torch import nn

from voxlens.callbacks import Analysis, StreamingMeans
from voxlens.callbacks.activations import ActivationExtractor, Contract
from voxlens.callbacks.activations.control_weights import ControlWeights, reset_weights
from voxlens.callbacks.activations.state import snapshot_weights
from voxlens.callbacks.analysis import AnalysisContext, make_analysis
from voxlens.callbacks.runner import run_analyses
from voxlens.core.errors import VoxlensError
from voxlens.core.measures import Measure
from voxlens.core.results import Estimate, ResultTable


class MeanSquare(Analysis):
    def reset(self):
        self.means = StreamingMeans(self.extractor)

    def update(self, activation):
        squares = activation.values.square().flatten(1).mean(1)
        self.means.add(activation.layer.name, activation.batch, squares, torch.ones(len(squares)))

    def compute(self):
        table = ResultTable([Measure("power", "Power")])
        for layer, estimate in self.means.compute().items():
            table.add("power", estimate, layer=layer)
        return table


def make_model(seed, units=4):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, units, bias=False))


def run_analysis(model, initial, analysis=None):
    batches = torch.randn(10, 4, 50, 3, generator=torch.Generator().manual_seed(0))
    analysis = analysis or MeanSquare()
    analysis.setup(
        AnalysisContext(
            ActivationExtractor(model, Contract(data=list(batches))), ControlWeights(model, initial)
        )
    )
    return run_analyses([analysis])[0]


@pytest.mark.parametrize("units", [4, 256], ids=["cheap", "costly"])
def test_the_runner_adds_the_initial_score_and_the_gain(units):
    model = make_model(0, units)
    initial = snapshot_weights(model)
    model[0].weight.data *= 4
    table, expected = run_analysis(model, initial), float(initial["0.weight"].square().sum(1).mean())
    gain = table.select("power", condition="gain")["0"]
    assert table.select("power", condition="initial")["0"].value == pytest.approx(expected, rel=0.05)
    assert gain.value == pytest.approx(15 * expected, rel=0.05)
    assert gain.low > 0
    (measure,) = table.describe()
    assert measure.gap.low == "power_gain_low"
    assert [control.key for control in measure.controls] == ["power_initial"]


def test_two_random_initializations_rarely_differ():
    gains = [
        run_analysis(make_model(seed), snapshot_weights(make_model(1000 + seed))).select(
            "power", condition="gain"
        )["0"]
        for seed in range(20)
    ]
    assert sum(not gain.low <= 0 <= gain.high for gain in gains) <= 3


def test_resetting_weights_covers_every_parameter_and_leaves_the_model_unchanged():
    model = make_model(0)
    model.table = nn.Parameter(torch.arange(50.0))
    before, state = snapshot_weights(model), torch.get_rng_state()
    weights = reset_weights(model, None, seed=1)
    assert not torch.equal(weights["table"], before["table"])
    assert torch.equal(weights["table"].sort().values, before["table"])
    assert not torch.isin(weights["0.weight"], before["0.weight"]).any()
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(snapshot_weights(model), before, rtol=0, atol=0)


def test_a_factory_that_seeds_itself_still_gives_distinct_draws():
    control_weights = ControlWeights(make_model(0), factory=lambda: make_model(1))
    assert not torch.equal(control_weights.draw(1)["0.weight"], control_weights.draw(2)["0.weight"])


def test_an_invalid_analysis_is_named():
    class NoTable(Analysis):
        def compute(self):
            return {}

    with pytest.raises(VoxlensError, match=r"NoTable\.compute must return a ResultTable"):
        run_analysis(make_model(0), None, NoTable())
    with pytest.raises(VoxlensError, match="Did you mean 'svcca'"):
        make_analysis("svca")
    with pytest.raises(VoxlensError, match="unexpected keyword argument 'depth'"):
        make_analysis(MeanSquare, depth=2)


def test_one_unstable_layer_on_a_subset_does_not_widen_its_interval():
    class Unstable(MeanSquare):
        def compute(self):
            table = ResultTable([Measure("power", "Power")])
            for index in range(4):
                is_outlier = index == 2 and self.context.condition == "random"
                value = float(self.context.condition == "trained")
                value += float(self.extractor.active_weights["0.weight"].sum()) if is_outlier else 0
                table.add("power", Estimate(value, replicates=(value,) * 5), layer=str(index))
            return table

    model = make_model(0, units=256)
    gains = run_analysis(model, snapshot_weights(model), Unstable()).select("power", condition="gain")
    assert [gain.low for gain in gains.values()] == pytest.approx([1] * 4)
