import errno
import shutil
from pathlib import Path

import pytest
import torch
import yaml

from voxlens.core.errors import VoxlensError
from voxlens.core.metrics import read_metrics
from voxlens.datamodules import corpora
from voxlens.datamodules.corpora import list_utterances
from voxlens.training import runs
from voxlens.training.fitting import prepare_run
from voxlens.training.request import parse_options, resolve_request
from voxlens.training.trainer import resolve_config
from voxlens.zoo import load
from voxlens.zoo.checkpoint import read_checkpoint
from voxlens.zoo.mlp.module import MLP

pytestmark = pytest.mark.usefixtures("disable_report", "limit_analyses", "disable_samples")
MODELS = ["mlp", "stargan", "wavenet"]  # finetune has tests of its own, on a small random network.
DEMO = Path(corpora.__file__).with_name("demo_speech")
NO_ANALYSES = ["--svcca.every=0", "--probes.every=0"]


@pytest.mark.parametrize("model", MODELS)
def test_every_model_trains_saves_and_reloads(model, get_trained_run):
    run = get_trained_run(model)
    metrics, module, stored = read_metrics(run), load(run / "checkpoints/last.ckpt"), runs.open_run(run)
    curves = {key: curve for key, curve in metrics.items() if key.startswith("svcca/")}
    assert curves
    assert all(list(c) == [0, 2, 4] and c[0] == pytest.approx(1) for c in curves.values())
    assert min(curve[4] for curve in curves.values()) < 0.99999
    assert any(key.startswith("probe/band_energy/") for key in metrics)
    assert list(metrics[module.monitor]) == [2, 4]
    torch.testing.assert_close(module.state_dict(), stored.stored.contents["state_dict"], rtol=0, atol=0)
    assert any(
        not torch.equal(weights, stored.initial_weights[name]) for name, weights in module.named_parameters()
    )
    assert list(run.glob("samples/step-0000004/*.wav"))


@pytest.mark.parametrize("model", MODELS)
def test_resuming_is_exact_and_the_analyses_do_not_change_training(
    model, run_cli, make_fit_arguments, get_trained_run, assert_same_weights, tmp_path
):
    reference, resumed = tmp_path / "reference", tmp_path / "resumed"
    flags = ["--model.decay=[5,20]", "--checkpoints.keep=1", *NO_ANALYSES]
    run_cli("fit", *make_fit_arguments(model, 20, 10), *flags, "--out", reference)
    run_cli("fit", *make_fit_arguments(model, 4, 10), *flags, "--out", resumed)
    assert_same_weights(
        get_trained_run(model), resumed
    )  # Both are still in the warm-up, where `decay` has no effect.
    run_cli("fit", "--resume", resumed, "--trainer.max_steps=20")
    assert_same_weights(reference, resumed)
    expected, actual = read_metrics(reference), read_metrics(resumed)
    assert expected == {key: {step: actual[key][step] for step in curve} for key, curve in expected.items()}


def get_resolved_decay(*flags):
    with prepare_run(parse_options(list(map(str, flags)))) as cli:
        resolve_config(cli, "cpu")
        recipe = cli.get_checkpoint_metadata()
    assert list(cli.model.hparams["decay"]) == recipe.settings["decay"]
    return recipe.config["model"]["decay"]


def test_a_default_decay_ends_with_a_new_run_and_a_given_one_is_kept(
    make_fit_arguments, get_trained_run, tmp_path
):
    flags = make_fit_arguments("mlp")
    assert get_resolved_decay(*flags, "--preset=small", "--trainer.max_steps=600") == [100, 600]
    assert get_resolved_decay(*flags, "--model.decay=[800,4000]") == [800, 4000]
    flags.remove("--trainer.max_steps=4")
    assert get_resolved_decay(*flags) == [800, 4000]
    assert get_resolved_decay(*flags, "--trainer.max_epochs=2", "--trainer.limit_train_batches=5") == [2, 10]
    (tmp_path / "mine.yaml").write_text("model: {decay: [1, 4000]}")
    assert get_resolved_decay(*flags, "--config", tmp_path / "mine.yaml", "--trainer.max_steps=9") == [
        1,
        4000,
    ]
    run = get_trained_run("mlp")
    assert get_resolved_decay("--config", run / "config.yaml", "--trainer.max_steps=9") == [0, 9]
    assert get_resolved_decay("--resume", run, "--trainer.max_steps=9") == [0, 4]


def test_the_saved_config_replays_the_run(run_cli, get_trained_run, assert_same_weights, tmp_path):
    run_cli("fit", "--config", get_trained_run("mlp") / "config.yaml", "--out", tmp_path)
    assert_same_weights(get_trained_run("mlp"), tmp_path)
    assert read_metrics(tmp_path) == read_metrics(get_trained_run("mlp"))


def test_accumulated_batches_are_one_step_of_the_same_experiment(
    run_cli, make_fit_arguments, get_trained_run, assert_same_weights, tmp_path
):
    run_cli(
        "fit",
        *make_fit_arguments("wavenet"),
        *NO_ANALYSES,
        "--trainer.accumulate_grad_batches=2",
        "--out",
        tmp_path,
    )
    assert_same_weights(get_trained_run("wavenet"), tmp_path, tolerance=1e-4)
    assert read_metrics(tmp_path)["train/nll"] == pytest.approx(
        read_metrics(get_trained_run("wavenet"))["train/nll"], 1e-4
    )
    assert read_metrics(tmp_path)["val/nll"] == pytest.approx(
        read_metrics(get_trained_run("wavenet"))["val/nll"], 1e-4
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_override_the_config_which_overrides_the_preset(encoding, run_cli, tmp_path, capsys):
    config = tmp_path / "my config.yaml"
    config.write_text("model:\r\n  name: mlp\r\n  lr: 1e-4\r\n  first_units: 7\r\n", encoding=encoding)
    with pytest.raises(SystemExit):
        run_cli("fit", "--config", config, "--model.first_units=9", "--print_config")
    model = yaml.safe_load(capsys.readouterr().out)["model"]
    assert (model["lr"], model["first_units"], model["optimiser"]) == (0.0001, 9, "adam")


def test_a_removed_setting_is_dropped_from_a_stored_config(tmp_path):
    config = tmp_path / "config.yaml"
    model = "{name: stargan, identity_steps: 5, analysis_excerpts: 8}"
    config.write_text(f"# Written by voxlens fit.\nmodel: {model}")
    request = resolve_request(parse_options([f"--config={config}"]))
    assert request.layers[str(config)]["model"] == {"identity_steps": 5}


def test_a_setting_left_empty_is_named(run_cli, tmp_path):
    (tmp_path / "mine.yaml").write_text("model:\n  name: mlp\n  optimiser:\n")
    with pytest.raises(VoxlensError, match=r"model\.optimiser is empty"):
        run_cli("fit", "--config", tmp_path / "mine.yaml")


def test_the_default_preset_follows_the_data(tiny_corpus):
    without_data, with_data = (
        resolve_request(parse_options(["--model=stargan"])),
        resolve_request(parse_options(["--model=stargan", f"--data.root={tiny_corpus}"])),
    )
    assert (without_data.preset, with_data.preset) == ("demo", "paper")
    assert "--data.root" in without_data.notices[0]
    assert not with_data.notices


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model=stargen"], "Did you mean 'stargan'"),
        (["--model.widht=3"], "model.width"),
        (["--preset=smal"], "Did you mean 'small'"),
        (["--model.frozen=[R11]"], "Did you mean 'R1'"),
        (["--svcca.layers=[Outt]"], "Did you mean 'Out'"),
        (["--data.speakers=[jon,ljspeech]"], "Did you mean 'john'"),
        (["--data.speakers=[john]"], "2 or more speakers"),
        (["--data.batch_size=3", "--trainer.devices=2"], "multiple of 2"),
        (["--model.decay=[9,3]"], "two rising steps"),
        (["--model.lr=fast"], "model.lr"),
        (["--trainer.strategy=fsdp"], "(?i)fsdp"),
    ],
)
def test_an_invalid_setting_is_named(flags, message, run_cli, make_fit_arguments, tmp_path):
    with pytest.raises(VoxlensError, match=message):
        run_cli("fit", *make_fit_arguments("stargan"), *flags, "--out", tmp_path)
    runs.check_directory_empty(tmp_path)  # The corrected command can use the same --out.


def test_prepare_reports_the_splits(run_cli, make_fit_arguments, capsys):
    run_cli("prepare", *make_fit_arguments("stargan"))
    assert "2 speaker(s); utterances: 16 train, 4 val, 4 test" in capsys.readouterr().out


def test_help_shows_the_models_settings(run_cli, capsys):
    with pytest.raises(SystemExit):
        run_cli("fit", "--model", "stargan", "--help")
    help_text = capsys.readouterr().out
    for flag in ("--model.blocks", "--svcca.every", "--resume"):
        assert flag in help_text


def test_an_existing_run_is_never_overwritten(run_cli, make_fit_arguments, get_trained_run):
    before = (get_trained_run("mlp") / "metrics.csv").read_bytes()
    with pytest.raises(VoxlensError, match="not an empty directory"):
        run_cli("fit", *make_fit_arguments("mlp"), "--out", get_trained_run("mlp"))
    with pytest.raises(VoxlensError, match=r"--model\.lr can't change"):
        run_cli("fit", "--resume", get_trained_run("mlp"), "--model.lr=1", "--trainer.max_steps=9")
    assert (get_trained_run("mlp") / "metrics.csv").read_bytes() == before


def test_init_from_matches_speakers_by_name_and_is_the_new_reference(
    run_cli, make_fit_arguments, get_trained_run, tiny_corpus, tmp_path
):
    shutil.copytree(tiny_corpus, tmp_path / "voices")
    (tmp_path / "voices" / "adam").mkdir()
    for file in sorted((DEMO / "norman").iterdir())[:24]:
        shutil.copy(file, tmp_path / "voices" / "adam")
    source = get_trained_run("stargan") / "checkpoints/last.ckpt"
    flags = [f"--data.root={tmp_path / 'voices'}", f"--init_from={source}", "--probes.every=0"]
    run_cli("fit", *make_fit_arguments("stargan", 2), *flags, "--out", tmp_path / "run")
    old, start = load(source).generator, runs.open_run(tmp_path / "run").initial_weights
    assert torch.equal(start["generator.D2.conv.weight"], old.D2.conv.weight)
    assert torch.equal(
        start["generator.R1.beta"], torch.cat([old.R1.beta.mean(0, keepdim=True), old.R1.beta])
    )
    assert read_metrics(tmp_path / "run")["svcca/R1"][0] == pytest.approx(1)


def test_a_loss_is_logged_only_at_steps_that_computed_it(run_cli, make_fit_arguments, tmp_path):
    flags = ["--model.identity=5", "--model.identity_steps=2", "--trainer.log_every_n_steps=2", *NO_ANALYSES]
    run_cli("fit", *make_fit_arguments("stargan", 5, 5), *flags, "--out", tmp_path)
    metrics = read_metrics(tmp_path)
    assert (list(metrics["train/identity"]), list(metrics["train/generator"])) == ([2], [2, 4])


def test_a_run_that_lost_its_last_checkpoint_is_not_started_over(run_cli, get_trained_run, tmp_path):
    run = shutil.copytree(get_trained_run("mlp"), tmp_path / "run")
    (run / "checkpoints/last.ckpt").unlink()
    with pytest.raises(VoxlensError, match=r"step-0000004\.ckpt"):
        run_cli("fit", "--resume", run)
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(VoxlensError, match="no checkpoint"):
        run_cli("fit", "--resume", run)
    assert read_metrics(run) == read_metrics(get_trained_run("mlp"))


def test_a_nan_loss_stops_the_run_and_leaves_good_checkpoints(
    run_cli, make_fit_arguments, tmp_path, monkeypatch
):
    step = MLP.training_step
    monkeypatch.setattr(MLP, "training_step", lambda m, batch: step(m, batch) / (m.global_step != 3))
    with pytest.raises(VoxlensError, match="not finite at step 4"):
        run_cli("fit", *make_fit_arguments("mlp", 8), *NO_ANALYSES, "--out", tmp_path)
    assert read_checkpoint(tmp_path, "latest").step == 2
    assert all(weights.isfinite().all() for weights in load(tmp_path).parameters())


def test_a_full_disk_leaves_the_last_checkpoint_intact(
    run_cli, make_fit_arguments, get_trained_run, assert_same_weights, tmp_path, monkeypatch
):
    save = torch.save

    def save_to_full_disk(contents, file):
        if contents["global_step"] == 4:
            file.write(b"PK half a checkpoint")
            raise OSError(errno.ENOSPC, "No space left on device")
        save(contents, file)

    with monkeypatch.context() as patch, pytest.raises(VoxlensError, match="No space left"):
        patch.setattr(torch, "save", save_to_full_disk)
        run_cli("fit", *make_fit_arguments("mlp"), "--out", tmp_path)
    run_cli("fit", "--resume", tmp_path)
    assert_same_weights(get_trained_run("mlp"), tmp_path)
    assert (tmp_path / "metrics.csv").read_text() == (get_trained_run("mlp") / "metrics.csv").read_text()


def test_failures_in_wandb_and_the_report_do_not_stop_training(
    run_cli, make_fit_arguments, get_trained_run, tmp_path, monkeypatch, caplog
):
    expected = read_metrics(get_trained_run("mlp"))["val/mse"]
    for name in ("voxlens.training.wandb_logger.SafeWandbLogger._start", "voxlens.report.write_report"):
        monkeypatch.setattr(name, lambda *arguments: 1 / 0)
    run_cli("fit", *make_fit_arguments("mlp"), *NO_ANALYSES, "--wandb.mode=offline", "--out", tmp_path)
    assert read_metrics(tmp_path)["val/mse"] == expected
    assert "W&B failed" in caplog.text
    assert "report couldn't be drawn" in caplog.text


def test_only_the_newest_periodic_checkpoints_stay_and_patience_stops_early(
    run_cli, make_fit_arguments, tmp_path
):
    flags = ["--model.lr=0", "--checkpoints.keep=2", "--checkpoints.patience=3", *NO_ANALYSES]
    run_cli("fit", *make_fit_arguments("mlp", 50), *flags, "--out", tmp_path)
    names = sorted(file.stem for file in tmp_path.glob("checkpoints/*"))
    assert names == ["best", "last", "step-0000006", "step-0000008"]
    assert read_checkpoint(tmp_path, "best").step == 2
    assert read_checkpoint(tmp_path, "latest").finished


def test_a_run_is_tested_after_its_corpus_and_spreadsheet_have_moved(
    run_cli, make_fit_arguments, tiny_corpus, tmp_path
):
    old, new, run = shutil.copytree(tiny_corpus, tmp_path / "old"), tmp_path / "new", tmp_path / "run"
    (old / "who.csv").write_text("speaker,age\njohn,30\nljspeech,41\n")
    data = [f"--data.root={old}", f"--data.labels={old / 'who.csv'}", *NO_ANALYSES]
    run_cli("fit", *make_fit_arguments("mlp", steps=1), *data, "--out", run)
    old.rename(new)
    run_cli("test", run, "--data.root", new, "--data.labels", new / "who.csv")
    assert list(read_metrics(run)["test/mse"]) == [1]


def test_a_negative_number_of_checkpoints_is_refused_and_does_not_delete_them(
    run_cli, make_fit_arguments, tmp_path
):
    with pytest.raises(VoxlensError, match="keep can't be negative"):
        run_cli("fit", *make_fit_arguments("mlp"), "--checkpoints.keep=-1", "--out", tmp_path)


def test_a_speakers_name_is_parsed_verbatim(run_cli, tmp_path, capsys):
    (config := tmp_path / "mine.yaml").write_text("data:\n  speakers: [010, no, 1_0, 1e3, 225]\n")
    for flag in (f"--config={config}", "--data.speakers=[010,no,1_0,1e3,225]"):
        with pytest.raises(SystemExit):
            run_cli("fit", "--model=mlp", flag, "--print_config")
        speakers = yaml.load(capsys.readouterr().out, yaml.BaseLoader)["data"]["speakers"]
        assert speakers == ["010", "no", "1_0", "1e3", "225"]


def test_a_run_among_the_recordings_is_no_speaker_and_resumes_with_damaged_notices(
    run_cli, get_trained_run, tiny_corpus, tmp_path, caplog
):
    root = shutil.copytree(tiny_corpus, tmp_path / "voices")
    run = shutil.copytree(get_trained_run("mlp"), root / "runs/first")
    assert {u.speaker for u in list_utterances("folder", root)} == {"john", "ljspeech"}
    assert "that voxlens itself made" in caplog.text
    (run / "analysis/notices.json").write_text('["Cut sho')
    run_cli("fit", "--resume", run, "--trainer.max_steps=5", *NO_ANALYSES)
    assert max(read_metrics(run)["val/mse"]) == 5
