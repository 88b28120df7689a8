"""Behavior that all three zoo models share."""

from collections import Counter

import pytest
import torch
from lightning.pytorch import Trainer
from torch import nn

from voxlens.core.contract import DataRequirement
from voxlens.core.errors import VoxlensError
from voxlens.datamodules.speech import SpeechData
from voxlens.zoo import contract
from voxlens.zoo.mlp.module import MLP
from voxlens.zoo.stargan.module import StarGAN
from voxlens.zoo.wavenet.module import WaveNet

MODELS = {
    "stargan": lambda **settings: StarGAN(
        width=2, channels=4, blocks=1, discriminator_width=1, crop=64, **settings
    ),
    "wavenet": lambda: WaveNet(1, 3, 4, 4, condition="both", crop=128),
    "mlp": lambda: MLP(first_units=8, second_units=8),
}


@pytest.fixture
def fit(tiny_corpus, tmp_path):
    def run(model, **settings):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        settings = {"max_steps": 3, "num_sanity_val_steps": 0, "enable_checkpointing": False} | settings
        trainer = Trainer(
            accelerator="cpu", default_root_dir=tmp_path, log_every_n_steps=1, **quiet, **settings
        )
        trainer.fit(
            model, datamodule=SpeechData(root=tiny_corpus, corpus="folder", batch_size=2, f0_tracker="dio")
        )
        return trainer

    return run


def build_model(name, corpus):
    model, data = MODELS[name](), SpeechData("folder", corpus, f0_tracker="dio")
    return model.initialise(data.prepare(model.needs), 0), data


@pytest.mark.parametrize("name", MODELS)
def test_model_trains_in_a_plain_trainer_and_describes_its_keys(name, fit, tiny_corpus, tmp_path):
    trainer = fit(model := MODELS[name](), val_check_interval=3)
    start = build_model(name, tiny_corpus)[0].initialise(model.summary, model.seed)
    assert trainer.global_step == 3 == trainer.fit_loop.epoch_loop.total_batch_idx + 1
    assert not all(map(torch.equal, model.parameters(), start.parameters()))
    described = {key for measure in model.measures() for key in measure.keys()}  # noqa: SIM118
    assert model.monitor in trainer.callback_metrics
    assert trainer.callback_metrics.keys() <= described
    assert isinstance(model, contract.Converts if name == "stargan" else contract.Generates)
    assert model.departures()
    assert not type(model)().departures()

    trainer.save_checkpoint(tmp_path / "plain.ckpt")
    reloaded = type(model).load_from_checkpoint(tmp_path / "plain.ckpt", weights_only=True)
    torch.testing.assert_close(reloaded.state_dict(), model.state_dict())


def test_gan_global_step_counts_batches(fit):
    trainer = fit(MODELS["stargan"](critic_steps=2, adversarial_from=1), max_steps=5, limit_val_batches=0)
    updates = [int(next(iter(optimizer.state.values()))["step"]) for optimizer in trainer.optimizers]
    assert trainer.global_step == 5
    assert updates == [3, 4]


def test_missing_corpus_error_names_the_datamodule():
    with pytest.raises(VoxlensError, match="datamodule=SpeechData"):
        Trainer(logger=False, enable_checkpointing=False, max_steps=1).fit(MLP(), [0])


@pytest.mark.parametrize("name", MODELS)
def test_hooks_fire_on_every_submodule_in_every_training_step(name, fit, tiny_corpus):
    model, calls = build_model(name, tiny_corpus)[0], Counter()
    submodules = {
        n: m for n, m in model.named_modules() if n and not isinstance(m, nn.ModuleList | nn.ParameterDict)
    }
    for key, module in submodules.items():
        module.register_forward_hook(lambda *_, key=key: calls.update([key]))
    fit(model, limit_val_batches=0)
    assert [key for key in submodules if calls[key] < 3] == []


def test_stargan_labels_match_the_generator_conditioning(tiny_corpus):
    (model, data), conditions, pairs = build_model("stargan", tiny_corpus), [], {}
    model.generator.R1.register_forward_pre_hook(lambda _, inputs: conditions.append(inputs[1]))
    for batch in data.build_excerpt_supply(0.5).take(DataRequirement(seconds=30, utterances=20)):
        model.analysis_feed(batch)
        contents = model.analysis_contents(batch)
        source, target = (contents.labels[f"{role}_speaker"] for role in ("source", "target"))
        assert torch.equal(target, conditions[-1])
        assert torch.equal(source, contents.labels["speaker"])
        for name, *pair in zip(batch.ids, source.tolist(), target.tolist(), strict=True):
            assert pairs.setdefault(name, pair) == pair
            assert name.startswith(contents.classes["source_speaker"][pair[0]])
    assert len({tuple(pair) for pair in pairs.values()}) == 4  # The source and the target are independent.


@pytest.mark.parametrize(("name", "key"), [("stargan", "mcd"), ("wavenet", "nll"), ("mlp", "mse")])
@torch.no_grad()
def test_scorer_is_deterministic_and_sensitive_to_a_tap(name, key, tiny_corpus):
    model, data = build_model(name, tiny_corpus)
    scorer, batches = model.eval().analysis_scorer(data), data.select_analysis_utterances()

    def score():
        total, count = torch.tensor([scorer.error(batch) for batch in batches], dtype=torch.float64).sum(0)
        return float(total / count)

    intact = score()
    with model.analysis_taps()[0].module.register_forward_hook(lambda _, __, output: output.flip(1) * 3):
        assert score() != intact
    assert scorer.measure.key == key
    assert score() == intact
    # Untrained, WaveNet guesses about uniformly, and the MLP predicts about the mean.
    assert intact == pytest.approx({"mcd": 12, "nll": 5.55, "mse": 1}[key], rel=0.1 if key == "nll" else 0.5)
