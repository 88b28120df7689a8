"""The callback in a user's script. The batches are the activations, so any signal can be planted."""

import sys
from dataclasses import replace

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn

from voxlens.callbacks import SVCCA, Contents, Probes, Tap, Track
from voxlens.callbacks.probes import TARGETS, Target
from voxlens.callbacks.probes.targets import LINEAR
from voxlens.core.errors import VoxlensError
from voxlens.core.measures import Measure, read_measures
from voxlens.core.metrics import read_metrics

RATE, HOP = 8000, 0.01
TAP = Tap("seen", "seen", unit_axis=2, time_axis=1, hop=HOP)


class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.seen, self.gain = nn.Identity(), nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.seen(x * self.gain)

    def training_step(self, batch):
        return self(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def fit(out, data, devices=1, ckpt_path=None, steps=1, **options) -> Trainer:
    probes = Probes(out=out, data=data, **{"layers": [TAP], "contents": lambda batch: batch[1], **options})
    trainer = Trainer(
        accelerator="cpu",
        strategy="ddp_fork" if devices > 1 else "auto",
        devices=devices,
        max_steps=steps,
        callbacks=[probes],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(8, 1)), ckpt_path=ckpt_path)
    return trainer


def fit_and_read_metrics(out, data, **options):
    fit(out, data, **options)
    return {key: curve[1] for key, curve in read_metrics(out).items() if 1 in curve}


def make_noise_batches(batches=8, units=6):
    """Return noise with unrelated labels, in batches of four utterances of one second."""
    torch.manual_seed(0)
    data = []
    for _ in range(batches):
        waveform = torch.randn(4, RATE) * torch.randn(4, 20).exp().repeat_interleave(RATE // 20, 1)
        f0 = (100 + 100 * torch.rand(4, 200)) * (torch.rand(4, 200) > 0.3)
        phones = torch.randint(-1, 4, (4, 100))
        labels = {"f0": Track(f0, 0.005), "phone": Track(phones, HOP), "speaker": torch.arange(4)}
        data.append(
            (torch.randn(4, 100, units), Contents(torch.ones(4), None, Track(waveform, 1 / RATE), labels))
        )
    return data


def make_planted_batches(name):
    data = []
    for noise, contents in make_noise_batches():
        target = TARGETS[name].function(contents)
        if name == "speaker":
            values = target[:, None, None].expand(4, 100, 1)
        else:
            frame_index = (torch.arange(100) * HOP - target.offset) / target.hop
            neighbors = [
                target.values[:, (frame_index + shift).round().long()].float() for shift in (-0.25, 0.25)
            ]
            values = (sum(neighbors) / 2).reshape(4, 100, -1).nan_to_num()
        data.append((torch.cat([noise, values.log() if name.endswith("band") else values], 2), contents))
    return data


@pytest.mark.parametrize("name", [name for name in LINEAR if name not in ("word", "phone_token")])
def test_each_probe_recovers_a_planted_signal_and_scores_chance_on_noise(name, tmp_path):
    planted_score = fit_and_read_metrics(tmp_path / "planted", make_planted_batches(name), targets=[name])[
        f"probe/{name}/seen"
    ]
    noise = fit_and_read_metrics(tmp_path / "noise", make_noise_batches(), targets=[name])
    score, chance = noise[f"probe/{name}/seen"], noise[f"probe_chance/{name}/seen"]
    if name.endswith("band"):
        assert planted_score < 0.001
        assert score == pytest.approx(chance, rel=0.1)
    else:
        assert planted_score > (80 if TARGETS[name].measure == "snr" else 0.98)
        assert score == pytest.approx(chance, abs=0.25 if name == "speaker" else 0.1)


def test_defaults_come_with_the_control_chance_intervals_gain_and_descriptions(tmp_path):
    fit(tmp_path, make_noise_batches(), steps=2, every=1)
    metrics, measures = read_metrics(tmp_path), read_measures(tmp_path)
    names = ["f0", "band_energy", "phone", "speaker"]  # The frame rate is too low for `waveform`.
    assert [key for key in metrics if key.startswith("probe/")] == [f"probe/{name}/seen" for name in names]
    assert list(metrics["probe_low/f0/seen"]) == [0, 1, 2]
    assert list(metrics["probe_gain_low/f0/seen"]) == [1, 2]
    assert metrics["probe_chance/speaker/seen"][0] == 0.25
    assert {f"{key}/seen" for keys in map(Measure.keys, measures.values()) for key in keys} == set(metrics)
    speaker = measures["probe/speaker"]
    assert (speaker.unit, speaker.facts["split"], speaker.facts["classes"]) == (
        "accuracy",
        "unseen utterances",
        4,
    )


def test_the_waveform_is_read_by_default_from_a_layer_at_the_sample_rate(tmp_path):
    data = [(contents.waveform.values[..., None], contents) for _, contents in make_noise_batches(2)]
    assert (
        fit_and_read_metrics(tmp_path, data, layers=[replace(TAP, hop=1 / RATE)], positions=500)[
            "probe/waveform/seen"
        ]
        > 80
    )


def test_the_gain_is_over_the_initial_weights(tmp_path, monkeypatch):
    """The layer encodes the phone only after the first update."""
    monkeypatch.setattr(
        Model,
        "forward",
        lambda self, x: self.seen(self.gain * x[..., :6] + x[..., -1:] * 9 * (self.gain < 1)),
    )
    fit(tmp_path, make_planted_batches("phone"), targets=["phone"])
    curves = {key.split("/")[0]: curve for key, curve in read_metrics(tmp_path).items()}
    assert curves["probe_initial"] == {0: curves["probe"][0]}
    assert curves["probe_gain"][1] == pytest.approx(curves["probe"][1] - curves["probe"][0], abs=1e-5)
    assert 0.65 < curves["probe_gain_low"][1] < 0.75 < curves["probe_gain_high"][1] < 0.8


def test_a_label_that_only_identifies_utterances_is_not_learned(tmp_path):
    torch.manual_seed(0)
    data = []
    for _ in range(2):
        torch.manual_seed(0)  # Each utterance occurs twice.
        x = torch.randn(48, 1, 64).expand(48, 50, 64) + 0.1 * torch.randn(48, 50, 64)
        data.append((x, Contents(ids=list(map(str, range(48))), labels={"mood": torch.arange(48) % 4})))
    assert fit_and_read_metrics(tmp_path, data)["probe/mood/seen"] < 0.6


@pytest.mark.parametrize(("hop", "offset"), [(0.0005, 0.0), (0.01, 0.013), (0.08, 0.04)])
def test_alignment_follows_hops_and_offsets_and_skips_padding(hop, offset, tmp_path):
    def make_sine(times, phases):
        return torch.sin(2 * torch.pi * 5 * times + phases)

    torch.manual_seed(0)
    data = []
    for _ in range(4):
        phases, lengths = 6 * torch.rand(6, 1), 0.5 + torch.rand(6) / 2
        times, frames = offset + hop * torch.arange(round(1.2 / hop)), 0.003 + 0.002 * torch.arange(600)
        x = torch.where(times < lengths[:, None], make_sine(times, phases), 50)[..., None]
        track = Track(torch.where(frames < lengths[:, None], make_sine(frames, phases), -50), 0.002, 0.003)
        data.append((x, Contents(lengths, labels={"wave": track})))
    options = {"targets": [Target("wave", lambda contents: contents.labels["wave"], "snr")]}
    tap = replace(TAP, hop=hop, offset=offset)
    assert fit_and_read_metrics(tmp_path / "a", data, layers=[tap], **options)["probe/wave/seen"] > 45
    shifted_tap = replace(tap, offset=offset + 0.01)
    assert fit_and_read_metrics(tmp_path / "b", data, layers=[shifted_tap], **options)["probe/wave/seen"] < 12


def test_a_function_is_a_target_and_runs_once_a_batch(tmp_path):
    calls = []

    def sign(contents):
        calls.append(1)
        return replace(contents.waveform, values=contents.waveform.values > 0)

    assert (
        fit_and_read_metrics(tmp_path, make_planted_batches("waveform"), targets=[sign])["probe/sign/seen"]
        > 0.85
    )
    assert len(calls) == 8


def test_frequency_counts_as_units_and_wide_layers_are_projected(tmp_path, caplog):
    data = []
    for _, contents in make_noise_batches():
        f0 = contents.labels["f0"].values[:, None, None, ::2] / 30
        x = torch.randn(4, 64, 36, 100)
        x[:, :, 3:4] += f0
        x[:, :, 4:5] -= f0  # Averaging over frequency would cancel it.
        data.append((x, contents))
    tap = replace(TAP, unit_axis=1, time_axis=3)
    assert (
        fit_and_read_metrics(tmp_path, data, layers=[tap], targets=["f0"], max_units=128)["probe/f0/seen"]
        > 0.9
    )
    assert "seen (2304 units to 128)" in caplog.text


def test_a_user_target_is_loaded_from_a_file_or_the_registry(tmp_path, monkeypatch, caplog):
    (tmp_path / "mine.py").write_text("def odd(contents):\n    return contents.labels['speaker'] % 2\n")
    assert "probe/odd/seen" in fit_and_read_metrics(
        tmp_path / "file", make_noise_batches(), targets=[f"{tmp_path}/mine.py:odd"]
    )

    monkeypatch.setattr(TARGETS, "loaded", dict(TARGETS.loaded))
    TARGETS.register("sound")(
        Target("", lambda contents: contents.labels["phone"], label="Sound", unit="hits")
    )
    TARGETS.register("needy")(lambda contents: contents.labels["accent"])
    metrics = fit_and_read_metrics(tmp_path / "default", make_planted_batches("phone"))
    assert metrics["probe/sound/seen"] > 0.98
    assert "'needy' doesn't apply" in caplog.text
    measure = read_measures(tmp_path / "default")["probe/sound"]
    assert (measure.label, measure.unit) == ("Sound", "hits")


def test_two_callbacks_log_two_families_of_keys(tmp_path):
    options = {"layers": [TAP], "contents": lambda batch: batch[1], "out": tmp_path}
    callbacks = [
        Probes(["phone"], data=data, **options)
        for data in (make_planted_batches("phone"), make_noise_batches())
    ]
    quiet_options = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer = Trainer(accelerator="cpu", max_steps=1, callbacks=callbacks, **quiet_options)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(8, 1)))
    metrics = read_metrics(tmp_path)
    assert metrics["probe/phone/seen"][1] > 0.98
    assert metrics["probe_2/phone/seen"][1] < 0.35
    assert read_measures(tmp_path)["probe_2/phone"].gap.key == "probe_gain_2/phone"


@pytest.mark.parametrize(
    ("change", "tap", "expected_targets", "message"),
    [
        (lambda x: x[:, 0], Tap("seen", "seen"), ["speaker"], "no time axis"),
        (lambda x: x, replace(TAP, hop=None), ["speaker"], "Give `hop=`"),
        (lambda x: torch.randn(4, 3, 100), TAP, ["f0", "speaker"], "Fewer than 3 positions a unit"),
        (torch.ones_like, TAP, [], "constant"),
        (lambda x: x * torch.nan, TAP, [], "aren't finite"),
    ],
)
def test_an_unusable_layer_is_skipped_with_one_message(
    change, tap, expected_targets, message, tmp_path, caplog
):
    data = [(change(x), contents) for x, contents in make_noise_batches()]
    metrics = fit_and_read_metrics(tmp_path, data, layers=[tap], targets=["f0", "speaker"])
    assert [key.split("/")[1] for key in metrics if key.startswith("probe/")] == expected_targets
    assert caplog.text.count(message) == 1


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("band_enrgy", "Did you mean 'band_energy'"),
        (lambda contents: None, "needs a name"),
        (Target("absent", lambda contents: None), "lack what"),
        (Target("short", lambda contents: torch.ones(3)), "batch of 4"),
    ],
)
def test_an_invalid_target_raises(target, message, tmp_path):
    with pytest.raises(VoxlensError, match=message):
        fit(tmp_path, make_noise_batches(), targets=[target])


def test_a_resumed_run_gives_the_same_curve(tmp_path):
    options = {"every": 1, "targets": ["f0"]}
    fit(tmp_path / "uninterrupted", make_noise_batches(), steps=2, **options)
    fit(tmp_path / "resumed", make_noise_batches(), **options).save_checkpoint(tmp_path / "1.ckpt")
    fit(tmp_path / "resumed", make_noise_batches(), steps=2, ckpt_path=tmp_path / "1.ckpt", **options)
    uninterrupted, resumed = (read_metrics(tmp_path / name) for name in ("uninterrupted", "resumed"))
    assert resumed == uninterrupted
    assert list(uninterrupted["probe_gain_low/f0/seen"]) == [1, 2]


def test_a_checkpoint_of_format_1_resumes_without_a_gain(tmp_path, caplog):
    fit(tmp_path, make_noise_batches(), targets=["f0"]).save_checkpoint(path := tmp_path / "1.ckpt")
    state = {"step": 1, "measured": 1, "final": True, "published": ["probe/f0/seen"], "constant": []}
    torch.save(torch.load(path) | {"callbacks": {"Probes": state}}, path)
    fit(tmp_path / "resumed", make_noise_batches(), steps=2, ckpt_path=path, targets=["f0"])
    assert list(read_metrics(tmp_path / "resumed")["probe/f0/seen"]) == [2]
    assert read_measures(tmp_path / "resumed")["probe/f0"].gap is None
    assert "earlier, weaker" in caplog.text


def fit_on_devices(out, devices):
    """With one batch, the second rank's shard is empty."""
    options = {"targets": ["f0", "waveform", "phone", "speaker", "wideband"], "positions": 1000}
    fit(f"{out}/many", make_noise_batches(), devices, **options)
    fit(f"{out}/one", make_noise_batches(1), devices, targets=["f0"])


def test_two_processes_match_one(run_script, tmp_path):
    fit_on_devices(tmp_path / "1", 1)
    run_script(__file__, tmp_path / "2")
    for name in ("many", "one"):
        one, two = (read_metrics(tmp_path / devices / name) for devices in "12")
        assert one
        assert list(one) == list(two)
        for key in one:
            assert two[key] == pytest.approx(one[key], abs=1e-5)


if __name__ == "__main__":
    fit_on_devices(sys.argv[1], 2)


def test_sharing_passes_with_svcca_changes_no_probe_score(tmp_path):
    class Changing(Model):
        def forward(self, x):
            passes.append(len(x) == 4)
            return self.seen((x * 20 * self.gain).sin())

    options = {"every": 1, "layers": [TAP], "contents": lambda batch: batch[1], "data": make_noise_batches()}
    curves, counts = [], []
    for others in ([], [SVCCA]):
        out, passes = tmp_path / str(len(others)), []
        callbacks = [*(kind(out=out, **options) for kind in others), Probes(["f0"], out=out, **options)]
        quiet_options = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
        trainer = Trainer(accelerator="cpu", max_steps=4, callbacks=callbacks, **quiet_options)
        trainer.fit(Changing(), torch.utils.data.DataLoader(torch.ones(8, 1)))
        curves.append(read_metrics(out)["probe/f0/seen"])
        counts.append(sum(passes))
    assert curves[0] == curves[1]
    assert len(set(curves[0].values())) == 5
    assert counts[1] - counts[0] <= 2 * 8  # SVCCA's additional passes at the initial weights.
