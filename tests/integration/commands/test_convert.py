import shutil
from functools import partial

import numpy as np
import pytest
import soundfile

from voxlens.core.errors import VoxlensError
from voxlens.datamodules import world
from voxlens.zoo import load


def make_buzz(seconds, hertz=120, rate=16000):
    time = np.arange(round(seconds * rate)) / rate
    phase = 2 * np.pi * hertz * (time + 0.002 * np.sin(2 * np.pi * 3 * time))
    return 0.2 * sum(np.sin(k * phase) / k for k in range(1, 20))


@pytest.fixture
def convert(run_cli, get_trained_run, tmp_path):
    """Run `convert` with a checkpoint that was copied out of its run directory."""
    checkpoint = shutil.copy(get_trained_run("stargan") / "checkpoints/best.ckpt", tmp_path / "voice.ckpt")
    return lambda *arguments: run_cli("convert", checkpoint, *arguments)


def test_outputs_mirror_the_inputs_and_keep_their_lengths(convert, tmp_path):
    inputs = {f"{frames}.wav": make_buzz(frames * 0.005) for frames in (4, 101, 102, 103)}
    inputs |= {
        "a/é 1.flac": make_buzz(0.3),
        "b/é 1.WAV": 4 * make_buzz(0.2),
        "one.wav": [0.1],
        "long.wav": make_buzz(23),
    }
    inputs |= {"silence.wav": np.zeros(3000)}
    for name, audio in inputs.items():
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(tmp_path / "in" / name, audio, 16000, None if "flac" in name else "FLOAT")
    (tmp_path / "in" / "._4.wav").write_bytes(b"junk")
    convert(tmp_path / "in", "--target=ljspeech", "--out", tmp_path / "out")
    assert len(list((tmp_path / "out").rglob("*.wav"))) == len(inputs)
    for name, audio in inputs.items():
        written, rate = soundfile.read((tmp_path / "out" / name).with_suffix(".wav"), dtype="int16")
        assert (len(written), rate) == (len(audio), 16000)
        assert (np.abs(written.astype(int)) >= 32767).sum() <= 1
        assert written.any() == (name != "silence.wav") or name == "one.wav"


def test_pitch_moves_to_the_target_and_noise_stays_unvoiced(convert, get_trained_run, tmp_path):
    noise = np.random.default_rng(0).normal(size=8000) * 0.01
    soundfile.write(tmp_path / "stranger.wav", np.concatenate([make_buzz(1, 90), noise]), 16000)
    convert(tmp_path / "stranger.wav", "--target=ljspeech", "--out", tmp_path / "out")
    summary = load(get_trained_run("stargan")).summary
    f0 = world.track_f0(soundfile.read(tmp_path / "out/stranger.wav")[0], summary.features)
    assert np.log(f0[:200][f0[:200] > 0]).mean() == pytest.approx(
        summary.voices["ljspeech"].log_f0_mean, abs=0.1
    )
    assert (f0[220:] == 0).mean() > 0.8


def test_bad_files_are_named_and_the_rest_converted(convert, tmp_path):
    (tmp_path / "in").mkdir()
    soundfile.write(tmp_path / "in/good.wav", make_buzz(0.2, rate=44100), 44100)
    (tmp_path / "in/empty.wav").touch()
    with pytest.raises(VoxlensError, match=r"empty\.wav"):
        convert(tmp_path / "in", "--source=john", "--target=ljspeech", "--out", tmp_path / "out")
    assert soundfile.info(tmp_path / "out/good.wav").duration == pytest.approx(0.2)


def test_invalid_arguments_write_nothing(convert, run_cli, get_trained_run, tmp_path):
    file = tmp_path / "a.wav"
    soundfile.write(file, make_buzz(0.2), 16000)
    before = file.read_bytes()
    for input_path in (file, tmp_path):
        with pytest.raises(VoxlensError, match="directory of the input"):
            convert(input_path, "--target=john", "--out", tmp_path)
    with pytest.raises(VoxlensError, match="Did you mean 'john'"):
        convert(file, "--target=jon", "--out", tmp_path / "out")
    with pytest.raises(VoxlensError, match="doesn't convert"):
        run_cli("convert", get_trained_run("mlp"), file, "--target=john", "--out", tmp_path / "out")
    assert file.read_bytes() == before
    assert not (tmp_path / "out").exists()


def test_it_replaces_its_own_outputs_and_no_other_file(convert, tmp_path):
    for name in ("a/000.wav", "a/001.wav", "b/001.wav"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        soundfile.write(tmp_path / name, make_buzz(0.2), 16000)
    convert_into_b = partial(convert, tmp_path / "a", "--target=john", "--out", tmp_path / "b")
    user_file, before = tmp_path / "b/001.wav", (tmp_path / "b/001.wav").read_bytes()
    with pytest.raises(VoxlensError, match=r"001\.wav.*--overwrite"):
        convert_into_b()
    assert list((tmp_path / "b").iterdir()) == [user_file]
    assert user_file.read_bytes() == before
    convert_into_b("--overwrite")
    first = user_file.read_bytes()
    convert_into_b("--pitch", "-3")
    assert before != first != user_file.read_bytes()

    edited = user_file.read_bytes()[:-2] + b"\x11\x22"  # An editor may keep the comment.
    for later in (before, edited, b"", b"notes"):
        user_file.write_bytes(later)
        with pytest.raises(VoxlensError, match="didn't write"):
            convert_into_b()
        assert user_file.read_bytes() == later


def test_outputs_inside_the_input_directory_are_not_inputs(convert, tmp_path):
    (tmp_path / "in").mkdir()
    soundfile.write(tmp_path / "in/a.wav", make_buzz(0.2), 16000)
    for _ in range(2):
        convert(tmp_path / "in", "--target=john", "--out", tmp_path / "in/out")
    assert [file.name for file in (tmp_path / "in/out").rglob("*")] == ["a.wav"]


@pytest.mark.parametrize(
    "inputs, outputs",
    [
        ("a/wav b/wav c/wav", "a/wav/1.wav b/wav/1.wav c/wav/1.wav"),
        ("a/wav/1.wav b/wav/1.wav c/wav/1.flac", "a/wav/1.wav b/wav/1.wav c/wav/1.wav"),
        ("a b", "a/wav/1.wav b/wav/1.wav"),
        ("a a/wav/1.wav b/../a", "wav/1.wav"),
        ("d", "2.flac.wav 2.wav"),
    ],
)
def test_output_paths_identify_their_inputs(inputs, outputs, convert, tmp_path):
    lengths = {"a/wav/1.wav": 400, "b/wav/1.wav": 500, "c/wav/1.flac": 600, "d/2.flac": 700, "d/2.wav": 800}
    for name, length in lengths.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(tmp_path / name, np.zeros(length), 16000)
    out = tmp_path / "out"
    convert(*(tmp_path / name for name in inputs.split()), "--target=john", "--out", out)
    written = sorted(out.rglob("*.wav"))
    assert written == [out / name for name in outputs.split()]
    frame_counts = [soundfile.info(file).frames for file in written]
    assert frame_counts == ([700, 800] if inputs == "d" else [400, 500, 600][: len(frame_counts)])


def test_links_cannot_put_an_output_on_or_beside_an_input(convert, tmp_path):
    for name in ("a/1.flac", "b/1.flac", "c/1.wav"):
        (tmp_path / name).parent.mkdir()
        soundfile.write(tmp_path / name, make_buzz(0.1), 16000)
    for name in ("hard", "soft"):
        (tmp_path / name).mkdir()
    (tmp_path / "hard/1.wav").hardlink_to(tmp_path / "c/1.wav")
    (tmp_path / "soft/1.wav").symlink_to(tmp_path / "c/1.wav")
    (tmp_path / "alias").symlink_to(tmp_path / "c")
    before = {file: file.read_bytes() for file in tmp_path.glob("*/1.*")}
    for *inputs, out in (("a", "b", "."), ("c", "hard"), ("c", "soft"), ("soft", "c"), ("c", "alias")):
        with pytest.raises(VoxlensError, match="the input"):
            convert(
                *(tmp_path / name for name in inputs), "--target=john", "--overwrite", "--out", tmp_path / out
            )
    assert {file: file.read_bytes() for file in tmp_path.glob("*/1.*")} == before
