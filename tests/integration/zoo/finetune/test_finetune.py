import math
import random
import shutil
from pathlib import Path

import pytest
import soundfile
import torch
import transformers

import voxlens
from voxlens.core.contract import Segment
from voxlens.core.errors import VoxlensError
from voxlens.core.measures import read_measures
from voxlens.core.metrics import read_metrics
from voxlens.datamodules.speech import SpeechData
from voxlens.zoo.finetune.module import Finetune
from voxlens.zoo.finetune.tasks import ByteTask, CharacterTask, FrameTask, Labels, PhoneTask

pytestmark = pytest.mark.usefixtures("disable_report", "limit_analyses")


def save_wav2vec2(directory):
    """Save a small random model that has LayerDrop, dropout and masking."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.Wav2Vec2Config(**sizes, conv_dim=[4] * 7, num_conv_pos_embeddings=4, layerdrop=0.5)
    transformers.Wav2Vec2Model(config).save_pretrained(directory)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(directory)
    return directory


def save_whisper(directory, init_std):
    torch.manual_seed(0)
    sizes = {f"{a}_{b}": 2 for a in ("encoder", "decoder") for b in ("layers", "attention_heads", "ffn_dim")}
    config = transformers.WhisperConfig(**sizes, d_model=32, vocab_size=9, pad_token_id=0, init_std=init_std)
    transformers.WhisperModel(config).save_pretrained(directory)
    transformers.WhisperFeatureExtractor().save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return save_whisper(tmp_path_factory.mktemp("whisper"), init_std=0.1)


def make_fit_arguments(pretrained, corpus, steps, *options):
    return [
        *f"fit --model=finetune --model.pretrained={pretrained} --data.root={corpus}".split(),
        "--data.batch_size=2",
        *f"--trainer.max_steps={steps} --trainer.precision=32 --model.warmup=0 --probes.every=0".split(),
        *options,
    ]


def test_it_learns_and_is_compared_with_the_pretrained_weights(run_cli, whisper, tiny_corpus, tmp_path):
    rates = ["--model.head=frames", "--model.lr=3e-3", "--model.head_lr=1e-2", "--model.train_front_end=true"]
    analysis_options = ["--svcca.every=30", "--svcca.layers=[T2]", "--trainer.val_check_interval=10"]
    run_cli(
        *make_fit_arguments(whisper, tiny_corpus, 30, *rates, *analysis_options), "--out", tmp_path / "run"
    )
    run_cli("test", tmp_path / "run")
    metrics, run = read_metrics(tmp_path / "run"), voxlens.open(tmp_path / "run")
    assert metrics["val/loss"][30] < metrics["val/loss"][10]
    assert max(metrics["test/frame_error"].values()) < 0.9
    assert metrics["svcca/T2"][0] == pytest.approx(1, abs=1e-3)
    assert metrics["svcca/T2"][30] < 0.99
    assert metrics["svcca_seed/T2"][0] < 0.99
    assert metrics["weight_change/T2"][30] > 0
    assert read_measures(tmp_path / "run")["val/frame_error"].better == "lower"
    for name, weight in voxlens.open(whisper).module.encoder.named_parameters():
        assert torch.equal(run.initial[f"encoder.{name}"], weight)


def test_unrelated_whispers_differ_at_t0_despite_their_shared_position_table(run_cli, tiny_corpus, tmp_path):
    """At transformers' default scale of weights, the table is nearly all of T0's variance."""
    pretrained = save_whisper(tmp_path / "pretrained", init_std=0.02)
    options = ["--model.lr=0", "--svcca.layers=[T0]", "--trainer.limit_val_batches=0"]
    run_cli(*make_fit_arguments(pretrained, tiny_corpus, 1, *options), "--out", tmp_path / "run")
    assert read_metrics(tmp_path / "run")["svcca_seed/T0"][0] < 0.9


def test_before_any_change_it_equals_its_base(run_cli, whisper, tiny_corpus, tmp_path):
    run_cli(
        *make_fit_arguments(whisper, tiny_corpus, 1, "--model.lr=0", "--svcca.every=0"),
        "--out",
        tmp_path / "run",
    )
    run, base, clip = voxlens.open(tmp_path / "run"), voxlens.open(whisper), tiny_corpus / "john/s01.ogg"
    finetuned, unpadded, padded = (model.activations(clip) for model in (run, base.match_input(run), base))
    assert run.match_input(base) is run
    assert not base.module.match_padding(run.module).encoder.fill_window
    assert base.module.match_padding(base.module) is base.module
    assert all(torch.equal(finetuned[name].values, unpadded[name].values) for name in finetuned)
    # Attention is the first thing to see the silence that fills Whisper's window.
    torch.testing.assert_close(finetuned["T0"].values[:, :-1], padded["T0"].values[:, :-1], rtol=0, atol=1e-4)


def test_the_unpadded_path_equals_transformers_on_a_full_window_of_frames(whisper):
    module, audio = voxlens.open(whisper).module, torch.randn(1, 480_000 - 1) / 10
    with torch.no_grad():
        torch.testing.assert_close(module.copy_without_padding()(audio), module(audio))


def test_two_devices_and_a_resume_without_the_pretrained_files_give_the_same_weights(
    run_cli, run_script, tiny_corpus, assert_same_weights, tmp_path
):
    pretrained = save_wav2vec2(tmp_path / "pretrained")
    common = ["--svcca.every=0", "--model.frozen_layers=1", "--trainer.val_check_interval=2"]
    two_device_arguments = [
        *make_fit_arguments(pretrained, tiny_corpus, 4, *common),
        "--trainer.devices=2",
        f"--out={tmp_path / 'two'}",
    ]
    run_script(Path(__file__).parents[4] / "cli.py", *two_device_arguments, rank_count=2)
    run_cli(*make_fit_arguments(pretrained, tiny_corpus, 2, *common), "--out", tmp_path / "one")
    initial_weights = voxlens.open(pretrained).module.encoder.state_dict()
    initial_weights = {name: values.clone() for name, values in initial_weights.items()}
    shutil.rmtree(pretrained)
    run_cli("fit", "--resume", tmp_path / "one", "--trainer.max_steps=4")
    assert_same_weights(tmp_path / "one", tmp_path / "two", tolerance=2e-5)
    final_weights = voxlens.open(tmp_path / "two").module.encoder.state_dict()
    changed_names = [
        name for name in initial_weights if not torch.equal(initial_weights[name], final_weights[name])
    ]
    assert changed_names
    assert all("layers.1." in name and "conv" not in name for name in changed_names)
    assert list(read_metrics(tmp_path / "two")["val/per"]) == [2, 4]


def test_the_head_follows_the_labels_and_missing_ones_are_refused(run_cli, whisper, tiny_corpus, tmp_path):
    corpus = shutil.copytree(tiny_corpus, tmp_path / "corpus", ignore=shutil.ignore_patterns("*.lab"))
    for options, message in [
        ("--model.head=auto", "needs transcripts"),
        ("--model.head=phones", "needs phone labels"),
        ("--model.frozen_layers=3", "has only 2"),
    ]:
        with pytest.raises(VoxlensError, match=message):
            run_cli(
                *make_fit_arguments(whisper, corpus, 1, "--svcca.every=0", options), "--out", tmp_path / "run"
            )
    with pytest.raises(VoxlensError, match=r"`data\.sample_rate` to 16000"):
        Finetune(str(whisper)).initialise(
            SpeechData("folder", corpus, sample_rate=8000).prepare(Finetune.needs), 0
        )


def copy_with_transcripts(source, destination, make_text):
    """Copy the audio of `source`, with the transcript `make_text(sentence_index, frame_count)`."""
    corpus = shutil.copytree(source, destination, ignore=shutil.ignore_patterns("*.lab"))
    for audio in corpus.glob("*/*.ogg"):
        frame_count = min(int(soundfile.info(path).duration * 50) for path in corpus.glob(f"*/{audio.name}"))
        audio.with_suffix(".txt").write_text(make_text(int(audio.stem[1:]), frame_count), encoding="utf-8")
    return corpus


def make_georgian_text(seed, length):
    """Return `length` letters of three UTF-8 bytes each."""
    return "".join(random.Random(seed).choices("აბგდევზთიკლმნოპჟრსტუფქღყშჩცძწჭხჯჰ", k=length))


def test_text_with_more_bytes_than_frames_is_trained_and_skips_are_counted(
    run_cli, whisper, tiny_corpus, tmp_path, caplog
):
    def make_text(index, frame_count):
        return make_georgian_text(index, frame_count * 2 if index % 3 == 0 else frame_count // 2)

    corpus, run = copy_with_transcripts(tiny_corpus, tmp_path / "corpus", make_text), tmp_path / "run"
    options = ["--svcca.every=0", "--trainer.val_check_interval=3", "--trainer.log_every_n_steps=1"]
    run_cli(*make_fit_arguments(whisper, corpus, 6, *options, "--model.head_lr=0.03"), "--out", run)
    losses, module = read_metrics(run)["train/loss"], voxlens.open(run).module
    assert all(map(math.isfinite, losses.values()))
    assert max(losses.values()) > 1
    training_ids = module.summary.splits["train"]
    too_long = sum(int(name[-2:]) % 3 == 0 for name in training_ids)
    assert (
        f"skips {too_long} of {len(training_ids)} training recordings: {too_long} with too few" in caplog.text
    )
    assert module.task.decode_text(module.task.encode_labels(Labels("აბგ", ()))) == "აბგ"


def test_a_corpus_whose_transcripts_are_all_too_long_is_refused(run_cli, whisper, tiny_corpus, tmp_path):
    corpus = copy_with_transcripts(
        tiny_corpus, tmp_path / "corpus", lambda index, _: make_georgian_text(index, 999)
    )
    with pytest.raises(VoxlensError, match="too few frames"):
        run_cli(*make_fit_arguments(whisper, corpus, 1, "--svcca.every=0"), "--out", tmp_path / "run")


def test_auto_selects_characters_where_few_files_have_phones(run_cli, whisper, tiny_corpus, tmp_path):
    corpus = copy_with_transcripts(tiny_corpus, tmp_path / "corpus", lambda index, _: f"Grüße, {index}!")
    for name in ("john/s01.lab", "john/s02.lab", "john/s03.lab"):
        shutil.copy(tiny_corpus / name, corpus / name)
    run_cli(*make_fit_arguments(whisper, corpus, 1, "--svcca.every=0"), "--out", tmp_path / "run")
    assert len(voxlens.open(tmp_path / "run").module.summary.phones) > 1
    assert read_metrics(tmp_path / "run")["val/cer"][1] > 0.5
    assert (tmp_path / "run/checkpoints/best.ckpt").is_file()


def make_logits(classes, count):
    return 30.0 * torch.nn.functional.one_hot(torch.tensor(classes), count)


def test_errors_and_losses_of_planted_logits():
    inventory = ["", "a", "b"]
    labels = Labels("É, no!", [Segment(0, 0.03, "a"), Segment(0.03, 0.06, "a"), Segment(0.08, 0.1, "unseen")])
    assert ByteTask("").count_errors(make_logits([*"é".encode(), 0, *b"  nnoo"], 256), labels) == (0, 4)
    assert CharacterTask("é").count_errors(make_logits([128, 0, *b"  nnoo"], 256), labels) == (0, 4)
    assert CharacterTask("é").count_required_frames(Labels("Éé, noo", ())) == 8
    assert CharacterTask("é").count_errors(make_logits([*b"e n", 0, *b"no"], 256), labels) == (2, 4)
    assert PhoneTask(inventory).count_errors(make_logits([1, 0, 1, 1, 2], 3), labels) == (1, 3)
    assert PhoneTask(inventory).compute_loss(make_logits([1, 0, 1, 1, 0], 3), labels) < 1e-6
    # Of the 27 paths through three frames, only "a, blank, a" spells the two known phones.
    assert PhoneTask(inventory).compute_loss(torch.zeros(3, 3), labels) == pytest.approx(
        torch.tensor(27.0).log()
    )
    frames = FrameTask(inventory, hop=0.02, offset=0.01)
    assert frames.compute_targets(torch.zeros(6, 3), labels).tolist() == [1, 1, 1, 0, -1, 0]
    assert frames.count_errors(make_logits([1, 2, 1, 1, 1, 1], 3), labels) == (2, 4)
