import shutil

import pytest
import torch

import voxlens
from voxlens.core.errors import VoxlensError
from voxlens.datamodules.audio.files import read_audio


@pytest.fixture
def copy_voice(tiny_corpus, tmp_path):
    """A function that copies one voice of `tiny_corpus` under a new speaker name and new file names."""

    def copy(speaker, voice="ljspeech"):
        speaker_directory = tmp_path / "renamed" / speaker
        speaker_directory.mkdir(parents=True)
        for file in (tiny_corpus / voice).iterdir():
            shutil.copy(file, speaker_directory / f"new{99 - int(file.stem[1:])}{file.suffix}")
        return speaker_directory.parent

    return copy


@pytest.mark.parametrize("name", ["stargan", "wavenet", "mlp"])
def test_a_runs_activations_span_the_recording(name, get_trained_run, tiny_corpus):
    model, clip = voxlens.open(get_trained_run(name)), tiny_corpus / "john/s01.ogg"
    assert (model.step, model.folder) == (4, get_trained_run(name))
    assert voxlens.open(model) is model
    tracks, seconds = model.activations(clip), len(read_audio(clip, 16000)) / 16000
    assert list(tracks) == [tap.name for tap in model.module.analysis_taps()]
    for track in tracks.values():
        rows, time, _ = track.values.shape
        assert rows == 1
        assert track.offset + time * track.hop == pytest.approx(seconds, abs=0.03)


def test_a_layer_equals_a_hook_on_the_module(get_trained_run, tiny_corpus):
    model, outputs = voxlens.open(get_trained_run("mlp")), []
    data = model.prepare_data()
    with model.module.analysis_taps()[1].module.register_forward_hook(lambda *hook: outputs.append(hook[2])):
        model.module.analysis_feed(data.get_batcher("test")[0])
    torch.testing.assert_close(
        model.activations(data.utterances["test"][0].audio, "H2")["H2"].values, outputs[0]
    )
    with pytest.raises(VoxlensError, match="reads phones"):
        model.activations((torch.randn(4000), 16000))


def test_a_recordings_phones_come_from_the_label_file_that_training_uses(
    get_trained_run, tiny_corpus, tmp_path
):
    model, clip = voxlens.open(get_trained_run("mlp")), tiny_corpus / "john/s01.ogg"
    copy = shutil.copy(clip, tmp_path)
    rows = [line.split() for line in clip.with_suffix(".lab").read_text().splitlines()[1:]]
    ends = [round(float(row[0]) * 16000) for row in rows]
    lines = [f"{a} {b} {row[2]}" for a, b, row in zip([0, *ends], ends, rows, strict=False)]
    (tmp_path / "s01.phn").write_text("\n".join(lines))
    (tmp_path / "s01.lab").write_text("A transcript, as an aligner takes it.")
    assert torch.equal(model.activations(copy, "H2")["H2"].values, model.activations(clip, "H2")["H2"].values)


def test_a_speaker_conditioned_model_uses_the_nearest_or_the_named_speaker(get_trained_run, tiny_corpus):
    model = voxlens.open(get_trained_run("stargan"))
    audio = (read_audio(tiny_corpus / "ljspeech/s02.ogg", 16000), 16000)
    inferred, right, wrong = (
        model.activations(audio, "D2", speaker=name)["D2"].values for name in (None, "ljspeech", "john")
    )
    assert torch.equal(inferred, right)
    assert not torch.equal(inferred, wrong)
    with pytest.raises(VoxlensError, match="Did you mean 'john'"):
        model.activations(audio, speaker="jon")


def test_a_moved_corpus_keeps_its_splits(get_trained_run, tiny_corpus, tmp_path):
    model = voxlens.open(get_trained_run("mlp"))
    moved = model.prepare_data({"root": shutil.copytree(tiny_corpus, tmp_path / "moved")})
    for split, original in model.prepare_data().utterances.items():
        assert (
            [utterance.id for utterance in moved.utterances[split]]
            == [utterance.id for utterance in original]
            != []
        )
    with pytest.raises(VoxlensError, match="Did you mean 'root'"):
        model.prepare_data({"rot": tmp_path})


def test_renamed_training_utterances_are_not_held_out(get_trained_run, copy_voice):
    model = voxlens.open(get_trained_run("mlp"))
    original, other = model.prepare_data(), model.prepare_data({"root": copy_voice("anna")})
    held_out = [
        utterance
        for split in ("val", "test")
        for utterance in original.utterances[split]
        if utterance.speaker == "ljspeech"
    ]
    assert sorted(utterance.audio.read_bytes() for utterance in other.utterances["test"]) == sorted(
        utterance.audio.read_bytes() for utterance in held_out
    )
    batch, expected = other.select_analysis_utterances()[0], original.build_batcher(held_out)
    assert any(torch.equal(batch["phones"], candidate["phones"]) for candidate in expected)


def test_speakers_keep_the_runs_indices_and_unknown_speakers_raise(get_trained_run, copy_voice):
    model, mlp = voxlens.open(get_trained_run("stargan")), voxlens.open(get_trained_run("mlp"))
    root = copy_voice("ljspeech")
    assert model.prepare_data({"root": root}).select_analysis_utterances()[0].speaker.tolist() == [1]
    mlp_data = mlp.prepare_data({"root": root})
    assert model.make_batches(mlp_data, mlp_data.utterances["test"][:1])[0].speaker.tolist() == [1]
    (root / "ljspeech").rename(root / "anna")
    mlp_data = mlp.prepare_data({"root": root})
    for read in (
        lambda: model.prepare_data({"root": root}),
        lambda: model.make_batches(mlp_data, mlp_data.utterances["test"]),
    ):
        with pytest.raises(VoxlensError, match=r"Unknown speaker.*'anna'"):
            read()


def test_unknown_phone_symbols_raise_in_a_model_that_reads_phones(get_trained_run, copy_voice):
    model, root = voxlens.open(get_trained_run("mlp")), copy_voice("anna")
    for file in root.glob("*/*.lab"):
        file.write_text("0 5000000 QQ\n")
    with pytest.raises(VoxlensError, match="names them otherwise"):
        model.prepare_data({"root": root})
    with pytest.raises(VoxlensError, match="phone_folding"):
        model.prepare_data({"phone_folding": "stress"})


def test_a_runs_corpus_is_exempt_from_the_unknown_phone_check(get_trained_run, monkeypatch):
    monkeypatch.setattr("voxlens.sources.run.MAX_UNKNOWN_PHONE_FRACTION", -1)
    model = voxlens.open(get_trained_run("mlp"))
    data = model.prepare_data()
    assert len(model.make_batches(data, data.utterances["test"])) == len(data.utterances["test"])
