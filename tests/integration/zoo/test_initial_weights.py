import copy

import pytest
import torch
from torch import nn

from voxlens.datamodules.summary import Features, Summary, Voice
from voxlens.zoo import SpeechModel
from voxlens.zoo.stargan.module import StarGAN

SUMMARY = Summary(Features(), ["a"], ["unlabelled"])


def make_encoder():
    layers = {
        "linear": nn.Linear(8, 8),
        "norm": nn.BatchNorm1d(8),
        "attention": nn.MultiheadAttention(8, 2),
        "lstm": nn.LSTM(8, 8),
        "normed": nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)),
    }
    return nn.ModuleDict(layers)


@pytest.fixture(scope="module")
def pretrained():
    torch.manual_seed(5)
    module = make_encoder()
    for tensor in module.state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) + 1)
    return module


def load_with_state_dict(source):
    module = make_encoder()
    module.load_state_dict(source.state_dict())
    return module


def load_through_data(source):
    module = make_encoder()
    for destination, values in zip(
        module.state_dict(keep_vars=True).values(), source.state_dict().values(), strict=True
    ):
        destination.data.copy_(values)
    return module


def load_by_assignment(source):
    module = make_encoder()
    module.load_state_dict(copy.deepcopy(source.state_dict()), assign=True)
    return module


def make_model(build):
    return type("Mine", (SpeechModel,), {"build": lambda self, summary: build(self)})()


@pytest.mark.parametrize("load", [load_with_state_dict, load_through_data, load_by_assignment, copy.deepcopy])
def test_loaded_weights_are_kept_and_the_unrelated_model_has_none_of_them(load, pretrained):
    def build(model):
        model.encoder = load(pretrained)
        model.table = nn.Embedding.from_pretrained(pretrained["linear"].weight.detach().clone())
        model.head = nn.Linear(8, 2)

    model = make_model(build).initialise(SUMMARY, 0)
    torch.testing.assert_close(model.encoder.state_dict(), pretrained.state_dict(), rtol=0, atol=0)
    assert torch.equal(model.table.weight, pretrained["linear"].weight)
    unrelated = model.analysis_unrelated()
    for name, weights in model.named_parameters():
        assert (weights == unrelated.get_parameter(name)).float().mean() < 0.5, name
    assert not unrelated.encoder["norm"].running_mean.any()
    torch.testing.assert_close(model.analysis_unrelated().state_dict(), unrelated.state_dict())


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("trained", [False, True])
def test_weights_that_every_build_takes_from_one_object_are_never_redrawn_in_it(trained, pretrained):
    source, table = copy.deepcopy(pretrained), torch.randn(8, 8)
    source["older"] = nn.utils.weight_norm(nn.Linear(8, 8))

    def build(model):
        model.encoder, model.table = source, nn.Embedding.from_pretrained(table)

    model = make_model(build).initialise(SUMMARY, 0)
    for weights in model.parameters():
        weights.detach().add_(trained)
    before = copy.deepcopy(model.state_dict())
    unrelated = model.analysis_unrelated()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    for name, weights in unrelated.named_parameters():
        assert (weights == before[name]).float().mean() < 0.5, name


class CustomLayer(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.weight, self.gain = nn.Parameter(start), nn.Parameter(torch.zeros(4))

    def reset_parameters(self):
        self.weight = nn.Parameter(torch.rand(4, 4) + 5)
        nn.init.ones_(self.gain)


def test_custom_layer_resets_only_placeholders():
    preset = torch.randn(4, 4)

    def build(model):
        model.preset, model.loaded, model.empty = map(
            CustomLayer, (preset.clone(), preset * 0, torch.empty(4, 4))
        )
        model.loaded.load_state_dict({"weight": preset}, strict=False)

    model = make_model(build).initialise(SUMMARY, 0)
    assert torch.equal(model.preset.weight, preset)
    assert torch.equal(model.loaded.weight, preset)
    assert (model.empty.weight >= 5).all()
    assert model.preset.gain.all()
    assert not torch.are_deterministic_algorithms_enabled()


def test_untouched_layers_depend_on_the_seed_and_their_name_alone(pretrained):
    def build_head(model):
        model.head = nn.Linear(8, 2)

    def build_head_last(model):
        model.encoder, model.head = load_with_state_dict(pretrained), nn.Linear(8, 2)
        model.twin = copy.deepcopy(model.head)

    state = torch.get_rng_state()
    first, second = (make_model(build).initialise(SUMMARY, 0) for build in (build_head, build_head_last))
    assert torch.equal(first.head.weight, second.head.weight)
    assert not torch.equal(second.head.weight, second.twin.weight)
    assert not torch.equal(first.head.weight, make_model(build_head).initialise(SUMMARY, 1).head.weight)
    assert torch.equal(torch.get_rng_state(), state)


def test_each_control_seed_gives_distinct_reproducible_weights():
    def build(model):
        model.head = nn.Linear(8, 2)

    models = [make_model(build).initialise(SUMMARY, seed) for seed in range(3)]
    controls = [model.analysis_unrelated(seed) for model in models for seed in range(3)]
    assert len({network.head.weight.sum().item() for network in models + controls}) == 12
    assert torch.equal(models[0].analysis_unrelated(1).head.weight, controls[1].head.weight)


def test_custom_initialization_applies_to_the_control():
    def build(model):
        model.wide, model.head = nn.Linear(50, 50), nn.Linear(50, 2)
        nn.init.normal_(model.wide.weight, 0, 3)
        nn.init.zeros_(model.head.weight)

    model = make_model(build).initialise(SUMMARY, 0)
    unrelated = model.analysis_unrelated()
    for network in (model, unrelated):
        assert network.wide.weight.detach().std() == pytest.approx(3, rel=0.1)
        assert not network.head.weight.any()
    assert abs(torch.corrcoef(torch.stack([m.wide.weight.flatten() for m in (model, unrelated)]))[0, 1]) < 0.1


@pytest.mark.parametrize("start", ["random", "orthogonal"])
def test_stargan_control_equals_the_model_of_another_seed(start):
    voice = Voice([0.0] * 36, [1.0] * 36, 5.0, 0.2)
    summary = Summary(Features(), ["a", "b"], ["unlabelled"], voices={"a": voice, "b": voice})
    model = StarGAN(width=2, channels=4, blocks=1, discriminator_width=2, start=start, skip=True)
    unrelated = model.initialise(summary, 0).analysis_unrelated()
    torch.testing.assert_close(unrelated.state_dict(), model.initialise(summary, 2**31).state_dict())
    assert not model.generator.Out.conv.weight.any()
    assert 0 < model.discriminator.source.abs().max() <= 0.5
