import pytest
import torch
from torch import nn

from voxlens.callbacks import Contents, Tap
from voxlens.callbacks.activations import ActivationExtractor, Contract
from voxlens.callbacks.activations.control_weights import ControlWeights
from voxlens.callbacks.analysis import AnalysisContext
from voxlens.callbacks.similarity.comparison import ComparisonAnalysis, Network
from voxlens.core.comparison import LayerComparison
from voxlens.core.errors import VoxlensError

RATE = 1000


class StridedModel(nn.Module):
    """Mixes the channels of every `stride`th sample, from `first` on."""

    def __init__(self, stride, first=0, declared_first=None):
        super().__init__()
        self.stride, self.first = stride, first
        self.offset = (first if declared_first is None else declared_first) / RATE
        self.mix, self.noise = nn.Linear(4, 6), nn.Linear(4, 4)

    def forward(self, x):
        x = x[:, self.first :: self.stride]
        return self.mix(x[..., :4]), self.noise(x[..., 4:])

    def analysis_taps(self):
        return [
            Tap(f"{name}{self.stride}", name, 2, 1, self.stride / RATE, self.offset)
            for name in ("mix", "noise")
        ]


def compare_models(*models, **options) -> LayerComparison:
    phases = torch.rand(2, 20, 1, 8, generator=torch.Generator().manual_seed(0))
    batches = torch.sin(6.283 * (torch.arange(1500)[:, None] / RATE * (2 + 4 * phases[0]) + phases[1])).split(
        2
    )
    contract = Contract(data=batches, contents=lambda batch: Contents(torch.full((2,), 1.5)))
    first, second = (ActivationExtractor(model, contract) for model in models)
    analysis = ComparisonAnalysis("reader", Network(second, "reader"), variance=1, **options)
    analysis.setup(AnalysisContext(first, ControlWeights(first.model)))
    analysis.compute()
    return analysis.record


@pytest.mark.parametrize(("stride", "first"), [(1, 0), (7, 3), (20, 12), (33, 5)])
def test_one_signal_at_two_frame_rates_is_matched(stride, first):
    comparison = compare_models(StridedModel(20), StridedModel(stride, first))
    assert comparison.matched == {"mix20": f"mix{stride}", "noise20": f"noise{stride}"}
    assert comparison.values["mix20", f"mix{stride}"]["svcca"] > 0.99
    assert comparison.values["mix20", f"noise{stride}"]["svcca"] < 0.15


def test_a_wrong_offset_lowers_the_similarity():
    assert (
        compare_models(StridedModel(20), StridedModel(7, 60, declared_first=0)).values["mix20", "mix7"][
            "svcca"
        ]
        < 0.6
    )


def test_the_memory_limit_changes_no_value():
    models = StridedModel(20), StridedModel(7)
    assert compare_models(*models, memory=1e-5).values == compare_models(*models).values


def test_an_unalignable_layer_is_reported():
    first, second = StridedModel(20), StridedModel(7)
    taps = [second.analysis_taps()[0], Tap("untimed", "noise")]
    second.analysis_taps = lambda: taps
    (notice,) = compare_models(first, second).notices
    assert notice.startswith("untimed of reader is left out")


def test_layers_without_timing_and_with_different_positions_raise():
    models = [StridedModel(stride) for stride in (20, 7)]
    for model in models:
        model.analysis_taps = lambda: [Tap("mix", "mix")]
    with pytest.raises(VoxlensError, match="hop"):
        compare_models(*models)
