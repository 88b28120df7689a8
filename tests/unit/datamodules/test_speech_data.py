import tracemalloc

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch import LightningModule, Trainer

from voxlens.core.errors import VoxlensError
from voxlens.datamodules import world
from voxlens.datamodules.audio.files import read_audio
from voxlens.datamodules.batch import Needs
from voxlens.datamodules.speech import SpeechData

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
FRAMES = Needs(("mcep", "f0"), 256, "frames")


def test_statistics_come_from_the_training_split_alone(prepare_data, tiny_corpus):
    data = prepare_data(tiny_corpus, Needs(("audio", "mcep")))
    files = data.utterances["train"]
    audio = [read_audio(u.audio, 16000) for u in files]
    frames = [
        world.analyze(x, data.features) for x, u in zip(audio, files, strict=True) if u.speaker == "john"
    ]
    f0, voice = np.concatenate([features.f0 for features in frames]), data.summary.voices["john"]
    assert data.summary.audio_std == pytest.approx(np.concatenate(audio).std(), rel=1e-5)
    assert voice.mcep_std == pytest.approx(
        np.concatenate([features.mcep for features in frames]).std(0), rel=1e-4
    )
    assert voice.log_f0_mean == pytest.approx(np.log(f0[f0 > 0]).mean())


@settings(max_examples=10, deadline=None, derandomize=True)
@given(seed=st.integers(0, 2**32 - 1), step=st.integers(0, 10**6), parts=st.sampled_from([2, 3, 6]))
def test_slices_make_up_the_whole_batch_and_its_masked_mean(prepare_data, tiny_corpus, seed, step, parts):
    sampler = prepare_data(tiny_corpus, Needs(("audio", "phones"), crop=50_000)).get_batcher("train")
    full_batch = sampler.get_training_batch(seed, step, 6)
    slices = [sampler.get_training_batch(seed, step, 6, part, parts) for part in range(parts)]
    for name in ("audio", "phones", "draw", "mask"):
        assert torch.equal(torch.cat([getattr(batch, name) for batch in slices]), getattr(full_batch, name))
    mean = sum(batch.mean(batch.audio.abs()) for batch in slices) / parts
    assert mean.item() == pytest.approx(full_batch.audio.abs()[full_batch.mask].mean().item(), rel=1e-4)
    assert not torch.equal(full_batch.draw, sampler.get_training_batch(seed, step + 1, 6).draw)


def test_a_clip_shorter_than_the_crop_is_padded_and_masked(prepare_data, tmp_path):
    (tmp_path / "anna").mkdir()
    for number in range(6):
        soundfile.write(tmp_path / f"anna/{number}.wav", np.sin(np.arange(4800) / (12 + number)) / 2, 16000)
    batch = prepare_data(tmp_path, FRAMES).get_batcher("train").get_training_batch(0, 0, 2)
    assert batch.mask.sum(1).tolist() == [61, 61]
    assert not batch.mcep[:, 61:].any()


def test_unusable_files_are_named_and_left_out(prepare_data, voices, caplog):
    (voices / "john/empty.wav").touch()
    soundfile.write(voices / "john/zeros.wav", np.zeros(8000), 16000)
    assert sum(map(len, prepare_data(voices).utterances.values())) == 24
    assert "empty.wav" in caplog.text
    assert "zeros.wav" in caplog.text
    for file in voices.rglob("*.ogg"):
        file.unlink()
    with pytest.raises(VoxlensError, match="zeros"):
        prepare_data(voices)


def test_a_speaker_with_no_voiced_frame_is_named(prepare_data, voices):
    (voices / "hiss").mkdir()
    for number in range(4):
        soundfile.write(
            voices / f"hiss/{number}.wav", np.sin(np.arange(4000) * (2.5 + number / 9)) / 9, 16000, "FLOAT"
        )
    with pytest.raises(VoxlensError, match=r"No voiced frame .* hiss"):
        prepare_data(voices, FRAMES)


def test_a_phone_that_training_never_sees_is_named_with_its_file(prepare_data, voices, caplog):
    labels = prepare_data(voices).utterances["test"][0].labels
    labels.write_text("0 1000000 zzz\n")
    prepare_data(voices, Needs(("audio", "phones")))
    assert f"{labels}: zzz" in caplog.text


def test_a_one_hour_recording_is_prepared_in_bounded_memory(prepare_data, tmp_path, monkeypatch):
    monkeypatch.setenv("VOXLENS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("voxlens.core.threads.count_cores", lambda: 2)
    (tmp_path / "voices/anna").mkdir(parents=True)
    random = np.random.default_rng(0)
    with soundfile.SoundFile(tmp_path / "voices/anna/talk.wav", "w", 8000, 1) as file:
        for _ in range(60):
            file.write(random.uniform(-0.5, 0.5, 480_000))
    tracemalloc.start()
    data = prepare_data(tmp_path / "voices", sample_rate=8000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(data.get_batcher(split).lengths.sum() for split in data.utterances) == 3600 * 8000
    assert peak < 20e6  # The recording is 115 MB.


def test_without_a_crop_a_batch_holds_whole_utterances_with_their_texts_and_phones(prepare_data, voices):
    for file in voices.glob("*/*.ogg"):
        file.with_suffix(".txt").write_text(f"the text of {file.stem}")
    data = prepare_data(voices, Needs(crop=None), batch_size=4)
    by_id = {u.id: u for u in data.utterances["train"]}
    halves = [data.get_batcher("train").get_training_batch(0, 3, 4, part, 2) for part in range(2)]
    assert halves[0].mask.shape == halves[1].mask.shape
    assert data.steps_per_epoch == -(-len(by_id) // 4)
    for batch in halves:
        for row, name in enumerate(batch.ids):
            audio = read_audio(by_id[name].audio, 16000)
            np.testing.assert_array_equal(batch["audio"][row, batch.mask[row]], audio)
            assert batch.texts[row] == f"the text of {by_id[name].audio.stem}"
            assert batch.contents().segments["phone"][row][-1].stop == pytest.approx(
                len(audio) / 16000, abs=0.05
            )
    assert set(
        prepare_data(voices, Needs(crop=800)).get_batcher("train").get_training_batch(0, 0, 4).texts
    ) == {""}


def test_a_batch_that_is_unpacked_says_how_to_read_it(prepare_data, tiny_corpus):
    with pytest.raises(VoxlensError, match="isn't a tuple"):
        _, _ = prepare_data(tiny_corpus).get_batcher("val")[0]


class Recorder(LightningModule):
    needs = Needs(("mel",), 400, "frames")

    def __init__(self):
        super().__init__()
        self.weight, self.draws, self.tested = torch.nn.Parameter(torch.ones(1)), [], []

    def training_step(self, batch):
        self.draws += batch.draw.tolist()
        return (self.weight * batch["mel"]).mean()

    def test_step(self, batch):
        self.tested.append(batch.ids[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_a_plain_trainer_gets_epochs_of_the_batches_that_the_seed_and_step_decide(tiny_corpus):
    model, data = Recorder(), SpeechData(root=tiny_corpus, batch_size=4)
    Trainer(max_epochs=2, max_steps=50, accumulate_grad_batches=2, accelerator="cpu", **QUIET).fit(
        model, data
    )
    steps = range(2 * data.steps_per_epoch)
    expected = [data.get_batcher("train").get_training_batch(data.seed, step, 4).draw for step in steps]
    assert model.draws == torch.cat(expected).tolist()


def test_a_plain_trainer_resumes_exactly_and_tests_fairly_after_files_are_renamed(voices, tmp_path):
    def fit(steps, checkpoint=None):
        trainer, model = Trainer(max_steps=steps, accelerator="cpu", **QUIET), Recorder()
        trainer.fit(model, SpeechData("folder", voices, batch_size=4), ckpt_path=checkpoint)
        return trainer, model

    unbroken, (first, _) = fit(8)[1], fit(4)
    first.save_checkpoint(tmp_path / "half.ckpt")
    trained = {f"{u.speaker}/x{u.audio.stem}" for u in first.datamodule.utterances["train"]}
    for file in list(voices.glob("*/*")):
        file.rename(file.with_name(f"x{file.name}"))
    resumed = fit(8, tmp_path / "half.ckpt")[1]
    assert resumed.draws == unbroken.draws[16:]
    assert resumed.weight == unbroken.weight
    Trainer(accelerator="cpu", **QUIET).test(resumed, SpeechData("folder", voices), tmp_path / "half.ckpt")
    assert resumed.tested
    assert not trained & set(resumed.tested)


def test_the_description_gives_the_splits_and_says_that_the_demo_is_synthetic():
    data = SpeechData(speakers=["john"])
    data.prepare(Needs())
    minutes = data.get_batcher("train").lengths.sum() / 16000 / 60
    text = " ".join(data.describe())
    assert "synthetic" in text
    assert f"training 34 ({minutes:.1f} min)" in text
    assert "sentences are not in" in text
