import math

import pytest
import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from voxlens.callbacks.activations import ActivationExtractor, Contract
from voxlens.callbacks.activations.control_weights import ControlWeights
from voxlens.callbacks.analysis import AnalysisContext
from voxlens.callbacks.erasure.analysis import Erasure, select_scored_utterances
from voxlens.callbacks.erasure.erasers import fit_eraser
from voxlens.callbacks.erasure.validation import build_validation_scorer
from voxlens.callbacks.probes.analysis import ProbeAnalysis
from voxlens.callbacks.runner import run_pass
from voxlens.callbacks.statistics.moments import CovarianceSums
from voxlens.core.contract import Contents, Tap, Track
from voxlens.core.errors import VoxlensError
from voxlens.core.results import ResultTable, RowKey

HOP, FRAMES, UNITS = 0.01, 120, 24


class RotationModel(LightningModule):
    """Its input holds three signals, of which it predicts one. `first` and `second` are rotations."""

    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Linear(UNITS, UNITS, bias=False) for _ in range(2))
        with torch.random.fork_rng():
            torch.manual_seed(0)
            for layer in (self.first, self.second):
                nn.init.orthogonal_(layer.weight)

    def forward(self, x):
        return (self.second(self.first(x)) @ self.second.weight @ self.first.weight)[..., 0]

    def validation_step(self, batch, index):
        self.log("val_loss", (self(batch["x"]) - batch["used"]).square().mean())


def make_utterance(index):
    generator = torch.Generator().manual_seed(index)
    used, unused = (
        torch.randn(1, FRAMES, generator=generator),
        torch.randint(3, (1, FRAMES), generator=generator),
    )
    x = 0.2 * torch.randn(1, FRAMES, UNITS, generator=generator)
    x[..., 0] += used
    x[..., 1:4] += torch.eye(3)[unused]
    x[..., 4 + index % 8] += 1
    return {"x": x, "used": used, "unused": unused, "speaker": torch.tensor([index % 8])}


def get_contents(batch):
    speaker = batch["speaker"]
    labels = {name: Track(batch[name], HOP) for name in ("used", "unused")}
    labels |= {"speaker": speaker, "sex": speaker % 2, "language": speaker * 0}
    return Contents(torch.tensor([FRAMES * HOP]), labels=labels)


def make_erasure(names, count=64, model=None, batches=None, layers=("first", "second")) -> Erasure:
    model, batches = model or RotationModel(), batches or [make_utterance(index) for index in range(count)]
    extractor = ActivationExtractor(model, Contract(layers, batches, contents=get_contents, hop=HOP))
    context = AnalysisContext(extractor, ControlWeights(model), lambda: build_validation_scorer(model))
    erasure = Erasure(ProbeAnalysis(names), names)
    erasure.probes.setup(context)
    erasure.setup(context)
    return erasure


def run_erasure(erasure: Erasure) -> ResultTable:
    return run_pass([erasure.probes, erasure])[1]


@pytest.fixture(scope="module")
def table():
    return run_erasure(make_erasure(["used", "unused", "speaker"]))


def get_rows(table: ResultTable, target, condition="trained", metric="erased"):
    return list(table.select(metric, target, condition).values())


def test_of_three_decodable_signals_only_erasing_the_used_one_raises_the_loss(table):
    for target in ("used", "unused", "speaker"):
        assert min(table.series[RowKey("intact", target)]) > 0.95
        assert get_rows(table, target, "intact")[0].value == pytest.approx(0.04, abs=0.005)
        assert max(row.value for row in get_rows(table, target, "shuffled")) < 0.6
    # With the signal erased, the error is its variance.
    assert [row.value for row in get_rows(table, "used")] == pytest.approx([1, 1], abs=0.1)
    assert all(row.low > 0.5 for row in get_rows(table, "used", "gap"))
    for target in ("unused", "speaker"):
        assert all(abs(row.value) < 0.005 for row in get_rows(table, target, "change"))
        assert all(row.low < 0 for row in get_rows(table, target, "gap"))


def test_eraser_output_in_an_inactive_unit_does_not_leak_the_target():
    scored = make_erasure(["used"]).scored_indices
    model, batches = RotationModel(), [make_utterance(index) for index in range(64)]
    nn.init.eye_(model.first.weight)
    for index, batch in enumerate(batches):  # The last unit is rarely active, and never when scored.
        batch["x"][..., -1] = 0
        batch["x"][:, 0, -1] = 0.1 * (index not in scored)
    table = run_erasure(make_erasure(["used"], model=model, batches=batches, layers=["first"]))
    assert table.series[RowKey("intact", "used")][0] > 0.95
    assert get_rows(table, "used", metric="after_erasure")[0].value == pytest.approx(0, abs=0.1)


def test_an_erased_signal_cannot_be_read_there_or_from_a_later_linear_layer(table):
    for target, chance in (("used", 0), ("unused", 1 / 3)):
        values = [row.value for row in get_rows(table, target, metric="after_erasure")]
        values += table.series[RowKey("recovery", target, "first")]
        assert values == pytest.approx([chance] * 4, abs=0.1)


def test_a_speakers_attribute_is_shuffled_among_speakers_and_their_identity_among_utterances():
    erasure = make_erasure(["sex", "speaker"])
    speakers = [index % 8 for index in range(64) if index not in erasure.scored_indices]
    sex_counts, speaker_counts = (
        [len(set(zip(speakers, shuffle[:, 0].tolist(), strict=True))) for shuffle in concept.shuffles]
        for concept in erasure.concepts
    )
    assert set(sex_counts) == {8}
    assert min(speaker_counts) > 24


@pytest.mark.parametrize("scale", [1e-8, 1, 1e8])
def test_an_eraser_leaves_no_covariance_and_its_control_has_the_same_rank(scale):
    generator = torch.Generator().manual_seed(0)
    labels = torch.eye(6)[(torch.rand(20000, generator=generator) ** 6 * 6).long()].double()
    x = labels @ torch.randn(6, 16, generator=generator).double() + torch.randn(
        20000, 16, generator=generator
    )
    x, shuffled = (x + 5) * scale, labels[torch.randperm(20000, generator=generator)]
    moments = CovarianceSums().add(x, torch.cat([labels, shuffled], 1)).compute_moments()
    for columns, z in ((slice(6), labels), (slice(6, None), shuffled)):
        erased = fit_eraser(moments, columns)(x)
        assert ((z - z.mean(0)).T @ erased).abs().max() < 1e-6 * scale
        assert torch.linalg.matrix_rank(x - erased, rtol=1e-6) == 5


class MixedOutputModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.twice, self.rnn = nn.Conv2d(1, 3, 1), nn.Tanh(), nn.GRU(6, 5, batch_first=True)

    def forward(self, x):
        frames = self.twice(self.twice(self.image(x))).flatten(1, 2).mT
        return self.rnn(pack_sequence(list(frames)))[0].data


@pytest.mark.parametrize("name", ["image", "twice", "twice#2", "rnn"])
def test_intervention_applies_to_images_packed_tuples_and_one_call_of_several(name):
    taps = [Tap(path, path, unit_axis=1, time_axis=3) for path in ("image", "twice")]
    extractor = ActivationExtractor(MixedOutputModel(), Contract([*taps, "rnn"], [torch.rand(2, 1, 2, 7)]))
    (layer,) = (candidate for candidate in extractor.layers if candidate.name == name)

    def capture_outputs():
        activations = {}
        with extractor.use_weights() as network:
            network.stream(
                extractor.batches[0], lambda a: activations.update({a.layer.name: a.values.flatten(2)})
            )
        return activations

    before, step = capture_outputs(), torch.arange(layer.units * layer.bands)
    with extractor.intervene(layer, lambda x: x + step):
        capture_outputs()
        after = capture_outputs()
    layer_index = list(before).index(name)
    assert torch.allclose(after[name], before[name] + step)
    assert [torch.equal(after[n], before[n]) for n in before] == [n < layer_index for n in range(4)]
    assert torch.equal(capture_outputs()["rnn"], before["rnn"])


def test_scored_utterances_are_held_out_ones_whose_speakers_are_also_fitted_on():
    speakers, trained_on = torch.arange(200) % 10, torch.arange(200) >= 40
    scored = select_scored_utterances(speakers, trained_on)
    assert len(scored) == 16
    assert max(scored) < 40
    assert len(speakers[scored].unique()) == 6


@pytest.mark.parametrize(
    ("names", "count", "message"),
    [(["language"], 24, "doesn't vary"), (["used"], 7, "only 2 could be scored")],
)
def test_an_invalid_erasure_target_raises_before_the_pass(names, count, message):
    with pytest.raises(VoxlensError, match=message):
        make_erasure(names, count)


def test_a_validation_loss_may_be_returned_or_logged():
    model = RotationModel()
    for step in (
        lambda *_: torch.tensor(math.pi),
        lambda *_: model.log_dict({"val/loss": math.pi, "loss": 1.0}),
    ):
        model.validation_step = step
        assert build_validation_scorer(model).error(None) == pytest.approx((math.pi, 1))
    model.validation_step = lambda *_: model.log("val/accuracy", 0.5)
    with pytest.raises(VoxlensError, match="analysis_scorer"):
        build_validation_scorer(model).error(None)
    assert "log" not in vars(model)
