import argparse
import copy
import json
import pickle
import random

import lightning.pytorch as pl
import numpy as np
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, EMAWeightAveraging, ModelCheckpoint
from lightning.pytorch.strategies import FSDPStrategy
from scipy.signal import lfilter
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, TensorDataset

from voxlens.callbacks import SVCCA, Contents, Probes, Tap
from voxlens.callbacks.live.schedule import is_due
from voxlens.callbacks.similarity import cka, effective_rank, procrustes, pwcca, svcca, svcca_interval
from voxlens.core.errors import VoxlensError
from voxlens.core.measures import read_measures
from voxlens.core.metrics import MetricsFile, read_metrics

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


class Model(pl.LightningModule):
    def __init__(self, *layers):
        super().__init__()
        self.net = nn.Sequential(
            *(layers or (nn.Conv1d(6, 12, 1), nn.ReLU(inplace=True), nn.Conv1d(12, 6, 1)))
        )

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, index):
        return (self(batch[0]) - batch[0].abs()).square().mean()

    def validation_step(self, batch, index):
        self.log("val", 1.0)

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], 0.05)


def make_signals(utterances=20, frames=40, seed=0):
    return torch.randn(utterances, 6, frames, generator=torch.Generator().manual_seed(seed))


def make_loader(x=None, **options):
    return DataLoader(TensorDataset(make_signals() if x is None else x), **{"batch_size": 4, **options})


def fit(model, *callbacks, train=None, val=None, resume=None, **options):
    quiet_options = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "accelerator": "cpu",
    }
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    options = {
        "max_steps": 6,
        "num_sanity_val_steps": 0,
        "enable_checkpointing": saves,
        **quiet_options,
        **options,
    }
    trainer = pl.Trainer(callbacks=list(callbacks), **options)
    trainer.fit(model, train or make_loader(), val or make_loader(make_signals(seed=1)), ckpt_path=resume)
    return trainer


def read_last_metrics(run_directory):
    return {key: curve[max(curve)] for key, curve in read_metrics(run_directory).items()}


def to_samples(output):
    return output.detach().mT.flatten(0, 1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("precision", ["32", "bf16-mixed"])
def test_logged_values_equal_the_array_functions_on_stored_activations(tmp_path, precision):
    model, other, x = Model(), Model(), make_signals(seed=1)
    initial_model = copy.deepcopy(model)
    taps = [Tap("first", "net.0", group="all", receptive_field=0.01), Tap("second", "net.2", group="all")]
    fit(model, SVCCA(3, tmp_path, taps, unrelated=lambda: other), precision=precision)
    # The first layer's output is taken before the in-place ReLU modifies it.
    current_samples, initial_samples, unrelated = (
        to_samples(m.net[0](x)) for m in (model, initial_model, other)
    )
    bounds = svcca_interval(current_samples, initial_samples, utterances := np.repeat(np.arange(20), 40))
    weight_delta = nn.utils.parameters_to_vector(model.net[0].parameters()) - (
        initial := nn.utils.parameters_to_vector(initial_model.net[0].parameters())
    )
    expected = {
        **{
            measure.__name__: measure(current_samples, initial_samples)
            for measure in (cka, pwcca, procrustes)
        },
        **{f"svcca_{name}": value for name, value in vars(bounds).items() if name != "corrected"},
        "svcca": bounds.corrected,
        "svcca_seed": (control := svcca_interval(current_samples, unrelated, utterances)).corrected,
        "svcca_seed_low": control.low,
        "svcca_gap": bounds.corrected - control.corrected,
        "svcca_plain": svcca(current_samples, initial_samples),
        "svcca_plain_seed": svcca(current_samples, unrelated),
        "effective_rank": effective_rank(current_samples),
        "weight_change": (weight_delta.norm() / initial.norm()).item(),
    }
    metrics = read_last_metrics(tmp_path)
    assert {name: metrics[f"{name}/first"] for name in expected} == pytest.approx(expected, abs=1e-6)
    assert metrics["svcca_plain/second"] == pytest.approx(
        svcca(to_samples(model(x)), to_samples(initial_model(x))), abs=1e-6
    )
    assert metrics["svcca_group/all"] == pytest.approx((metrics["svcca/first"] + metrics["svcca/second"]) / 2)
    assert read_metrics(tmp_path)["svcca/second"][0] == pytest.approx(1, abs=1e-9)
    first = json.loads((tmp_path / "analysis/layers.json").read_text())[0]
    assert first == {
        "name": "first",
        "group": "all",
        "units": 12,
        "samples": 800,
        "utterances": 20,
        "receptive_field": 0.01,
    }


class Lora(nn.Linear):
    """Merges its adapter into its weight in eval(), as loralib's layers do."""

    def __init__(self, units):
        super().__init__(units, units)
        self.a, self.b = nn.Parameter(torch.randn(2, units)), nn.Parameter(torch.zeros(units, 2))
        self.weight.requires_grad, self.merged = False, False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += (-1 if mode else 1) * (self.b @ self.a).data
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return (super().forward(x.mT) + (0 if self.merged else x.mT @ (self.b @ self.a).T)).mT


class Stateful(nn.Module):
    """Consumes every global RNG, counts its calls and modifies its input in place, in any mode."""

    calls = 0

    def forward(self, x):
        self.calls += 1
        return x.add_(0.01 * (random.random() + np.random.rand() + torch.rand(()) + self.calls))


def make_stateful_model():
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    tied = nn.Conv1d(6, 6, 1), nn.Conv1d(6, 6, 1)
    tied[1].weight = tied[0].weight
    normed = nn.utils.parametrizations.weight_norm, nn.utils.weight_norm, nn.utils.spectral_norm
    layers = [Stateful(), *(norm(nn.Conv1d(6, 6, 1)) for norm in normed), nn.BatchNorm1d(6), nn.Dropout()]
    return Model(*layers, *tied, Lora(6), nn.Tanh(), nn.BatchNorm1d(6).eval())


def test_training_is_bit_identical_and_values_repeat(tmp_path):
    def train(*callbacks):
        model, generator = make_stateful_model(), torch.Generator().manual_seed(0)
        loaders = {split: make_loader(shuffle=True, generator=generator) for split in ("train", "val")}
        fit(model, *callbacks, **loaders, accumulate_grad_batches=2, precision="bf16-mixed")
        return model.state_dict(), [module.training for module in model.modules()], torch.rand(1)

    expected = train()
    for every in (1, 4):
        callback = SVCCA(
            every, tmp_path / str(every), ["net.[1-8]"], unit_axis=1, unrelated=make_stateful_model
        )
        torch.testing.assert_close(train(callback), expected, rtol=0, atol=0)
    assert read_last_metrics(tmp_path / "1") == read_last_metrics(tmp_path / "4")
    assert all(read_last_metrics(tmp_path / "1")[f"cka/net.{n}"] < 0.999 for n in range(1, 9))


def test_batch_norm_statistics_are_not_measured_as_learning(tmp_path):
    blocks = [nn.Sequential(nn.Conv1d(6, 6, 1), nn.BatchNorm1d(6, momentum=0.3), nn.ReLU()) for _ in range(4)]
    model, data = Model(*blocks), make_loader(3 * make_signals(40, 100) + 2, batch_size=20)
    model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), 0.0)
    fit(model, SVCCA(every=30, out=tmp_path), train=data, val=data, max_steps=30)
    assert min(read_last_metrics(tmp_path)[f"{measure}/net.3"] for measure in ("svcca", "cka")) > 0.99


@pytest.mark.parametrize("fused", [False, True])
def test_gradient_norms_exclude_the_loss_scale(fused, tmp_path):
    for name, scale in (("scaled", 1024.0), ("plain", 1.0)):
        torch.manual_seed(0)
        model, plugin = (
            Model(),
            pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", scale)),
        )
        model.configure_optimizers = lambda model=model: torch.optim.Adam(model.parameters(), fused=fused)
        fit(model, SVCCA(every=1, out=tmp_path / name), plugins=[plugin], max_steps=1)
    scaled, unscaled = (read_last_metrics(tmp_path / name)["grad_norm/net.2"] for name in ("scaled", "plain"))
    assert scaled == pytest.approx(unscaled, rel=0.01)


def test_padding_is_excluded(tmp_path):
    lengths = torch.arange(20) + 20
    mask = torch.arange(40) < lengths[:, None]
    x = torch.where(mask[:, None], make_signals(seed=1), 5.0)
    model, batches = Model(), list(zip(x.split(4), lengths.split(4), strict=True))
    initial_model = copy.deepcopy(model)
    fit(model, SVCCA(out=tmp_path, data=batches, contents=lambda batch: Contents(batch[1] * 0.01), hop=0.01))
    current_samples, initial_samples = (m(x).detach().mT[mask] for m in (model, initial_model))
    assert read_last_metrics(tmp_path)["cka/net.2"] == pytest.approx(
        cka(current_samples, initial_samples), abs=1e-6
    )


@pytest.mark.parametrize("batch_size", [1, 4])
def test_the_null_is_the_score_of_independent_autocorrelated_signals(tmp_path, batch_size):
    noise = np.random.default_rng(0).normal(size=(6, 24, 24, 700))
    x, *others = torch.tensor(lfilter([0.14], [1, -0.99], noise)[..., 500:]).float()
    model = Model(nn.Conv1d(6, 6, 1))
    model.wide = nn.Conv1d(24, 24, 1)
    callback = SVCCA(None, tmp_path, "wide", x.split(batch_size), lambda m, batch: m.wide(batch), variance=1)
    fit(model, callback, max_steps=1)
    independent = np.mean([svcca(to_samples(x), to_samples(other), variance=1) for other in others])
    assert independent > 0.3
    assert read_last_metrics(tmp_path)["svcca_plain_null/wide"] == pytest.approx(independent, abs=0.04)
    assert read_last_metrics(tmp_path)["svcca_null/wide"] < 0.08
    assert read_last_metrics(tmp_path)["svcca_null_low/wide"] == 0


def test_the_memory_limit_preserves_values_and_subsampling_approximates_them(tmp_path, caplog):
    metrics = {}
    for name, options in {"all": {}, "capped": {"memory": 6.2e-3}, "thinned": {"samples": 4000}}.items():
        torch.manual_seed(0)
        fit(
            Model(),
            SVCCA(3, tmp_path / name, data=make_signals(20, 1000).split(4), unrelated=Model, **options),
        )
        metrics[name] = read_last_metrics(tmp_path / name)
    assert metrics["capped"] == metrics["all"]
    assert metrics["thinned"]["svcca/net.2"] == pytest.approx(metrics["all"]["svcca/net.2"], abs=0.02)
    assert json.loads((tmp_path / "thinned/analysis/layers.json").read_text())[0]["samples"] == 4000
    fit(Model(), SVCCA(out=tmp_path / "tight", memory=2e-5))
    assert "svcca/net.0" not in read_last_metrics(tmp_path / "tight")
    assert "net.0, with 12 units, needs `memory=" in caplog.text


def test_constant_and_too_wide_layers_are_skipped_with_a_warning(tmp_path, caplog):
    model = Model(nn.Conv1d(6, 200, 1), nn.Conv1d(200, 6, 1), nn.Conv1d(6, 6, 1))
    nn.init.zeros_(model.net[2].weight)
    fit(model, SVCCA(2, tmp_path))
    assert [key for key in read_last_metrics(tmp_path) if key.startswith("svcca/")] == ["svcca/net.1"]
    assert caplog.text.count("net.2: at the start it was constant") == 1
    assert caplog.text.count("net.0: it has under 10 samples a unit") == 1


class Gan(Model):
    def __init__(self):
        super().__init__()
        self.critic, self.automatic_optimization, self.norms = nn.Conv1d(6, 1, 1), False, []

    def training_step(self, batch, index):
        for optimizer, sign in zip(self.optimizers(), (100, -1), strict=True):
            optimizer.zero_grad()
            self.manual_backward(sign * self.critic(self(batch[0])).square().mean())
            optimizer.step()
        self.norms.append(float(torch.cat([p.grad.flatten() for p in self.net[0].parameters()]).norm()))

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.001) for part in (self.critic, self.net)]


def read_steps(run_directory):
    return [step for step, key, _ in MetricsFile(run_directory).read_rows() if key == "svcca/net.0"]


def test_a_gans_two_optimizers_count_as_one_step_with_separate_gradients(tmp_path):
    fit(model := Gan(), SVCCA(3, tmp_path), max_steps=14)
    assert read_steps(tmp_path) == [0, 3, 6, 7]
    expected = {step: model.norms[step - 1] for step in (3, 6, 7)}
    assert read_metrics(tmp_path)["grad_norm/net.0"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("every", "options", "expected"),
    [
        (2, {"max_steps": 5, "accumulate_grad_batches": 3}, [0, 2, 4, 5]),
        (None, {"max_steps": -1, "max_epochs": 8}, list(range(0, 41, 2))),
        (0, {}, []),
    ],
)
def test_the_schedule(tmp_path, every, options, expected):
    fit(Model(), callback := SVCCA(every, tmp_path), **options)
    assert read_steps(tmp_path) == expected
    assert set(callback.state_dict()["initial"]) == set(Model().state_dict())


def test_a_run_of_unknown_length_is_measured_at_increasing_intervals():
    due = [step for step in range(1, 130) if is_due(step, None, float("inf"), False)]
    assert due == [8, 16, 24, 32, 48, 64, 96, 128]


@pytest.mark.parametrize(("every", "expected"), [(4, [0, 4, 8, 10]), (5, [0, 5, 10])])
def test_an_early_stop_is_measured_once_as_the_last_step(tmp_path, every, expected):
    fit(Model(), SVCCA(every, tmp_path), EarlyStopping("val", patience=1), max_steps=100)
    assert read_steps(tmp_path) == expected
    assert list(read_metrics(tmp_path)["pwcca/net.0"]) == [10]


def test_a_resumed_run_writes_the_metrics_of_an_uninterrupted_run(tmp_path):
    checkpoint_callback = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, save_on_train_epoch_end=True)
    fit(Model(), SVCCA(5, tmp_path, unrelated=Model), checkpoint_callback, max_steps=15)
    uninterrupted = (tmp_path / "metrics.csv").read_text()
    torch.load(tmp_path / "step=5.ckpt", weights_only=True)
    fit(Model(), SVCCA(5, tmp_path, unrelated=Model), max_steps=15, resume=tmp_path / "step=5.ckpt")
    assert (tmp_path / "metrics.csv").read_text() == uninterrupted


def test_a_second_run_in_one_directory_archives_the_first(tmp_path):
    callback = SVCCA(3, tmp_path)
    fit(Model(), callback, max_steps=6)
    fit(Model(), callback, max_steps=2)
    assert (read_steps(tmp_path), read_steps(tmp_path / "earlier-1")) == ([0, 2], [0, 3, 6])
    assert read_metrics(tmp_path)["cka/net.0"][0] == pytest.approx(1)


def test_missing_validation_data_and_sharding_raise():
    trainer = pl.Trainer(logger=False, accelerator="cpu")
    with pytest.raises(VoxlensError, match="validation loader, or pass `data=`"):
        pl.Trainer(callbacks=SVCCA(), logger=False, max_steps=1, enable_checkpointing=False).fit(
            Model(), iter(make_loader())
        )
    trainer._accelerator_connector.strategy = FSDPStrategy()
    with pytest.raises(VoxlensError, match="shards"):
        SVCCA().setup(trainer, Model(), "fit")


class CustomAverage(pl.Callback):
    def __init__(self, swap, copy_in):
        self.swaps, self.copy_in = swap, copy_in

    def on_train_start(self, trainer, model):
        self.average = [p.detach().clone() for p in model.parameters()]

    def on_train_batch_end(self, trainer, model, *args):
        for mean, p in zip(self.average, model.parameters(), strict=True):
            mean.lerp_(p.detach(), 0.05)

    def swap_weights(self, model):
        for mean, p in zip(self.average, model.parameters(), strict=True):
            mean.data, p.data = p.data, mean.data

    def on_validation_start(self, trainer, model):
        if self.swaps:
            self.swap_weights(model)

    on_validation_end = on_validation_start

    def on_fit_end(self, trainer, model):
        if self.copy_in:
            self.swap_weights(model)


@pytest.mark.parametrize("kind", ["lightning", "copied in", "swapped", "swapped and copied in"])
@pytest.mark.parametrize("order", [1, -1])
def test_averaged_weights_are_the_ones_measured(tmp_path, kind, order):
    model, x = Model(), make_signals(seed=1)
    initial_model = copy.deepcopy(model)
    averager = CustomAverage("swapped" in kind, "copied in" in kind)
    callbacks = SVCCA(10, tmp_path), EMAWeightAveraging(decay=0.95) if kind == "lightning" else averager
    fit(model, *callbacks[::order], max_steps=20)
    if kind == "swapped":
        averager.swap_weights(model)
    curve = read_metrics(tmp_path)["cka/net.2"]
    assert curve[20] == pytest.approx(cka(to_samples(model(x)), to_samples(initial_model(x))), abs=1e-6)
    if kind != "copied in":  # With averaged weights, CKA decreases monotonically.
        assert curve[0] > curve[10] > curve[20]


class Averaging(Model):
    """Stores a moving average of `net` as the attribute `name`, and an unrelated network."""

    def __init__(self, name):
        super().__init__()
        self.unrelated_net, self.name = Model().net, name
        averaged_model = AveragedModel(self.net, multi_avg_fn=get_ema_multi_avg_fn(0.95))
        self.add_module(
            name, (averaged_model if name == "smooth" else averaged_model.module).requires_grad_(False)
        )

    def on_train_batch_end(self, *args):
        if isinstance(average := getattr(self, self.name), AveragedModel):
            return average.update_parameters(self.net)
        for mean, p in zip(average.parameters(), self.net.parameters(), strict=True):
            mean.lerp_(p.detach(), 0.05)


@pytest.mark.parametrize(
    ("name", "measured_name"), [("smooth", "smooth"), ("net_ema", "net_ema"), ("teacher", "net")]
)
def test_an_average_submodule_is_measured_and_a_teacher_is_not(tmp_path, name, measured_name):
    model, x = Averaging(name), make_signals(seed=1)
    initial_model = copy.deepcopy(model)
    fit(model, SVCCA(10, tmp_path), max_steps=20)
    expected = cka(to_samples(getattr(model, measured_name)(x)), to_samples(initial_model(x)))
    assert read_last_metrics(tmp_path)["cka/net.2"] == pytest.approx(expected, abs=1e-6)


def test_an_average_that_is_copied_in_after_the_last_validation_gives_the_last_point(tmp_path):
    class TrainEndAverage(CustomAverage):
        def on_train_end(self, trainer, model):
            self.swap_weights(model)

    model, x = Model(), make_signals(seed=1)
    initial_model = copy.deepcopy(model)
    fit(model, TrainEndAverage(swap=True, copy_in=False), SVCCA(10, tmp_path), max_steps=18)
    assert read_last_metrics(tmp_path)["cka/net.2"] == pytest.approx(
        cka(to_samples(model(x)), to_samples(initial_model(x))), abs=1e-6
    )


def test_stochastic_weight_averaging_gives_the_last_point(tmp_path, caplog):
    model, x = Model(nn.Conv1d(6, 6, 1), nn.BatchNorm1d(6)), make_signals(seed=1)
    initial_model, averager = copy.deepcopy(model), pl.callbacks.StochasticWeightAveraging(0.05, 2)
    fit(model, SVCCA(5, tmp_path), averager, max_steps=-1, max_epochs=4)
    expected = cka(*(to_samples(network.net[0](x)) for network in (model, initial_model)))
    assert read_last_metrics(tmp_path)["cka/net.0"] == pytest.approx(expected, abs=1e-6)
    assert "Validation uses other weights" not in caplog.text


def test_a_monitored_key_is_of_the_average_while_it_is_swapped_in(tmp_path):
    for name, every, others in (("plain", 5, []), ("monitored", 100, [EarlyStopping("cka/net.2")])):
        torch.manual_seed(0)
        fit(Model(), EMAWeightAveraging(decay=0.95), SVCCA(every, tmp_path / name), *others, max_steps=15)
    assert read_metrics(tmp_path / "monitored")["cka/net.2"] == read_metrics(tmp_path / "plain")["cka/net.2"]


def test_a_resumed_run_still_waits_for_the_swapped_weights(tmp_path):
    checkpoint_callback = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, save_on_train_epoch_end=True)
    fit(Model(), CustomAverage(True, False), SVCCA(2, tmp_path), checkpoint_callback, max_steps=10)
    fit(
        Model(),
        CustomAverage(True, False),
        SVCCA(2, tmp_path),
        max_steps=15,
        resume=tmp_path / "step=10.ckpt",
    )
    assert read_steps(tmp_path)[-2:] == [10, 15]


def test_pruning_between_epochs_is_not_detected_as_averaging(tmp_path):
    fit(Model(), SVCCA(4, tmp_path), pl.callbacks.ModelPruning("l1_unstructured", amount=0.1), max_steps=12)
    assert list(read_metrics(tmp_path)["svcca/net.0"]) == [0, 4, 8, 12]


def test_pytorch_lightning_works_with_a_datamodule_and_early_stopping(tmp_path):
    legacy = pytorch_lightning

    class LegacyModel(legacy.LightningModule):
        forward, training_step, validation_step = Model.forward, Model.training_step, Model.validation_step
        configure_optimizers = Model.configure_optimizers

    model = LegacyModel()
    model.net = Model().net
    data = legacy.LightningDataModule.from_datasets(*[TensorDataset(make_signals())] * 2, batch_size=4)
    callbacks = [SVCCA(out=tmp_path), legacy.callbacks.EarlyStopping("val", patience=1)]
    quiet_options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    legacy.Trainer(max_steps=10**5, accelerator="cpu", callbacks=callbacks, **quiet_options).fit(model, data)
    assert read_steps(tmp_path) == [0, 8, 10]


def test_after_a_run_a_callback_holds_no_model_and_can_be_pickled(tmp_path):
    fit(Model(), callback := SVCCA(3, tmp_path, unrelated=Model))
    del callback.log, callback.log_dict  # Lightning binds these to the module.
    saved = pickle.dumps(callback)
    assert b"Trainer" not in saved
    assert b"Conv1d" not in saved
    fit(Model(), pickle.loads(saved), max_steps=3)
    assert read_steps(tmp_path) == [0, 3]


def test_validate_never_overwrites_step_zero(tmp_path):
    def make_callbacks():
        labelled = {"contents": lambda batch: Contents(labels={"level": batch[0][:, 0].mean(1)})}
        return [SVCCA(5, tmp_path), Probes(every=5, out=tmp_path, **labelled)]

    def validate(*checkpoint, **options):
        trainer = pl.Trainer(callbacks=make_callbacks(), logger=False, accelerator="cpu")
        trainer.validate(model, make_loader(make_signals(seed=1)), *checkpoint, verbose=False, **options)

    model = Model()
    model.on_save_checkpoint = lambda saved: saved.update(settings=argparse.Namespace())
    fit(model, *make_callbacks(), ModelCheckpoint(tmp_path, "{step}"), max_steps=5)
    training_metrics = read_metrics(tmp_path)
    validate(tmp_path / "step=5.ckpt", weights_only=False)
    assert read_metrics(tmp_path) == training_metrics
    assert list(training_metrics["probe/level/net.2"]) == [0, 5]
    validate()
    assert read_metrics(tmp_path / "earlier-1") == training_metrics
    assert read_steps(tmp_path) == [0]


def test_two_callbacks_log_separate_keys_and_resume_independently(tmp_path):
    def make_callbacks():
        return (
            SVCCA(5, tmp_path),
            SVCCA(5, tmp_path, data=[make_signals(seed=2)]),
            SVCCA(5, tmp_path, name="x"),
        )

    fit(Model(), *make_callbacks(), ModelCheckpoint(tmp_path, "{step}", save_top_k=-1), max_steps=10)
    uninterrupted = read_metrics(tmp_path)
    assert uninterrupted["svcca/net.2"] == uninterrupted["svcca_x/net.2"] != uninterrupted["svcca_2/net.2"]
    assert read_measures(tmp_path)["svcca_2"].controls[0].low == "svcca_null_low_2"
    fit(Model(), *make_callbacks(), max_steps=10, resume=tmp_path / "step=5.ckpt")
    assert read_metrics(tmp_path) == uninterrupted


def test_validate_measures_once_against_the_start_of_training(tmp_path):
    fit(Model(), SVCCA(5, tmp_path), ModelCheckpoint(tmp_path, "{step}"), max_steps=5)
    trainer = pl.Trainer(callbacks=SVCCA(out=tmp_path / "again"), logger=False, accelerator="cpu")
    trainer.validate(Model(), make_loader(make_signals(seed=1)), tmp_path / "step=5.ckpt", verbose=False)
    assert read_steps(tmp_path / "again") == [5]
    assert (
        read_last_metrics(tmp_path / "again")["svcca/net.2"]
        == read_last_metrics(tmp_path)["svcca/net.2"]
        < 0.99
    )


def test_early_stopping_reads_a_current_value_at_every_check(tmp_path):
    stopper = EarlyStopping("cka/net.2", stopping_threshold=0.6, patience=1)
    trainer = fit(Model(), SVCCA(1000, tmp_path), stopper, max_steps=200)
    *earlier, final = read_metrics(tmp_path)["cka/net.2"].values()
    assert read_steps(tmp_path) == list(range(0, trainer.global_step + 1, 5))
    assert final < 0.6 <= min(earlier)


def test_a_function_of_two_arrays_is_a_measure_with_controls_and_an_interval(tmp_path):
    def agreement(x, y):
        """Mean unit correlation."""
        return np.mean([np.corrcoef(a, b)[0, 1] for a, b in zip(x.T, y.T, strict=True)])

    model, x = Model(), make_signals(seed=1)
    initial_model = copy.deepcopy(model)
    fit(model, SVCCA(6, tmp_path, unrelated=Model, measures=[agreement]))
    metrics = {key.removesuffix("/net.0"): value for key, value in read_last_metrics(tmp_path).items()}
    assert metrics["agreement"] == pytest.approx(
        agreement(*(to_samples(m.net[0](x)).numpy() for m in (model, initial_model)))
    )
    assert metrics["agreement_null_low"] < 0 < metrics["agreement_null_high"] < metrics["agreement_low"]
    assert metrics["agreement_gap_low"] > 0
    assert "cka" not in metrics
    assert read_measures(tmp_path)["agreement"].label == "Mean unit correlation"


def test_few_utterances_give_a_value_without_an_interval(tmp_path, caplog):
    fit(Model(), SVCCA(6, tmp_path, data=[make_signals(2, 400)]))
    assert 0.3 < read_last_metrics(tmp_path)["svcca/net.2"] < 1
    assert "svcca_low/net.2" not in read_last_metrics(tmp_path)
    assert "no interval with 2" in caplog.text


def test_a_factory_that_loads_the_same_weights_gives_no_control(tmp_path, caplog):
    pretrained = nn.Conv1d(6, 12, 1)

    def build():
        return Model(copy.deepcopy(pretrained), nn.Conv1d(12, 6, 1))

    fit(build(), SVCCA(6, tmp_path, unrelated=build))
    assert [key for key in read_last_metrics(tmp_path) if key.startswith("svcca_gap/")] == ["svcca_gap/net.1"]
    assert "net.0 has no unrelated control" in caplog.text
