"""Converting to a speaker whom the model never trained on."""

import multiprocessing
import os
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
from scipy.signal import sawtooth

import voxlens
from voxlens.core.errors import VoxlensError
from voxlens.datamodules import world
from voxlens.datamodules.audio.files import read_audio
from voxlens.datamodules.summary import Features, Voice
from voxlens.datamodules.world import Frames
from voxlens.zoo.conversion.frames import convert_frames, estimate_voice
from voxlens.zoo.conversion.voice_map import VoiceMap

RATE = 16000
DEMO = Path(__file__).parents[3] / "datamodules" / "corpora" / "demo_speech"
CORI = sorted((DEMO / "cori").glob("*.ogg"))[:3]


@pytest.mark.parametrize("seed", range(3))
def test_voice_map_recovers_a_planted_voice(seed):
    """Ten coefficients hold the content. A voice is a linear map from those to the others."""
    rng = np.random.default_rng(seed)
    voices = {name: Voice([0.0] * 36, [1.0] * 36, pitch, 0.1) for name, pitch in (("a", 4.5), ("b", 5.5))}
    model = SimpleNamespace(
        summary=SimpleNamespace(voices=voices),
        convert=lambda f, source, name: convert_frames(
            f, source, voices[name], lambda x: x * (np.arange(36) < 10)
        ),
    )

    def synthesize(content, voice, hertz):
        f0 = hertz * np.exp(0.1 * rng.normal(size=len(content)))
        return Frames(f0, np.hstack([content, content @ voice[1:] + voice[0]]))

    target, source_voice = rng.normal(size=(2, 11, 26))
    enrolled, content = rng.normal(size=(2, 3000, 10))
    inputs, expected = synthesize(content, source_voice, 100), synthesize(content, target, 200)
    actual = VoiceMap.fit(model, [synthesize(enrolled, target, 200)]).convert(
        model, inputs, estimate_voice([inputs])
    )
    assert np.std(actual.mcep - expected.mcep) < 0.06 * np.std(inputs.mcep - expected.mcep)
    assert np.median(actual.f0) == pytest.approx(200, rel=0.02)


@pytest.fixture
def run_directory(get_trained_run, tiny_corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for directory, files in (("cori", CORI), ("inputs", [tiny_corpus / "john/s01.ogg"])):
        (tmp_path / directory).mkdir()
        for file in files:
            shutil.copy(file, directory)
    return get_trained_run("stargan")


def compute_median_f0(waveform):
    return np.median((f0 := world.track_f0(waveform, Features(f0_tracker="dio")))[f0 > 0])


def test_directory_saved_voice_and_arrays_give_equal_outputs(run_cli, run_directory, tmp_path):
    before = {file: file.stat().st_mtime_ns for file in run_directory.rglob("*")}
    run_cli("convert", run_directory, "inputs", "--target", "cori", "--keep", "friend", "--out", "first")
    shutil.rmtree("cori")
    run_cli("convert", run_directory, "inputs", "--target", "friend", "--out", "second")
    first, second = (soundfile.read(f"{name}/s01.wav")[0] for name in ("first", "second"))
    run, recordings = voxlens.Run(run_directory), [(read_audio(file, RATE), RATE) for file in CORI]
    third, _ = run.convert(read_audio(tmp_path / "inputs/s01.ogg", RATE), RATE, run.voice(recordings))
    assert np.array_equal(first, second)
    assert third == pytest.approx(first, abs=1e-3)
    assert compute_median_f0(first) == pytest.approx(
        compute_median_f0(np.concatenate([x for x, _ in recordings])), rel=0.1
    )
    assert before == {file: file.stat().st_mtime_ns for file in run_directory.rglob("*")}


@pytest.mark.parametrize("name", ["friend", "cori"])
def test_keep_can_be_repeated_after_sigterm(name, run_cli, run_directory, monkeypatch):
    """A forked child gets SIGTERM after it saves the voice, when it is about to write an output."""
    arguments = "convert", run_directory, "inputs", "--target", "cori", "--keep", name, "--out", "out"

    def convert_until_terminated():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        monkeypatch.setattr(
            "voxlens.converting.write_output", lambda *_, **__: os.kill(os.getpid(), signal.SIGTERM)
        )
        torch.set_num_threads(1)
        run_cli(*arguments)

    process = multiprocessing.get_context("fork").Process(target=convert_until_terminated, daemon=True)
    process.start()
    process.join(120)
    assert process.exitcode == -signal.SIGTERM
    saved = Path(f"{name}.voice").read_bytes()
    run_cli(*arguments)
    assert Path("out/s01.wav").is_file()
    with pytest.raises(VoxlensError, match="isn't this voice"):
        run_cli("convert", run_directory, "inputs", "--target", CORI[0], "--keep", name, "--out", "out")
    assert Path(f"{name}.voice").read_bytes() == saved


def test_tone_among_the_target_recordings_is_left_out(run_directory, caplog):
    run, tone = voxlens.Run(run_directory), np.sin(2 * np.pi * 200 * np.arange(3 * RATE) / RATE) / 4
    assert np.array_equal(run.voice([(tone, RATE), CORI[0]]).map.weights, run.voice(CORI[0]).map.weights)
    assert "Recording 0 holds no voiced speech" in caplog.text


def test_ambiguous_mismatched_or_damaged_voice_is_rejected(run_directory, tmp_path):
    run, waveform = voxlens.Run(run_directory), read_audio(tmp_path / "inputs/s01.ogg", RATE)
    file = run.voice("cori").save("friend")
    (tmp_path / "friend").mkdir()
    with pytest.raises(VoxlensError, match="both recordings and a saved voice"):
        run.convert(waveform, RATE, "friend")
    run.best.generator.Out.conv.weight.detach().add_(0.01)
    with pytest.raises(VoxlensError, match="other weights"):
        run.convert(waveform, RATE, "friend.voice")
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(VoxlensError, match="damaged"):
        run.convert(waveform, RATE, file)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--target", "silence.wav"], "at least 2 s of speech"),
        (["--target", "buzz.wav", "--keep", "x"], "hold no speech"),
        (["--target", "nobody"], "Known: john, ljspeech. Nor is it a recording"),
        (["--target", "john", "--keep", "x"], "--keep is for a new voice"),
        (["--target", "cori", "--keep", "john"], "no training speaker has"),
        (["--target", "cori", "--keep", "taken"], "taken.voice exists"),
        (["--target", "out/s01.wav", "--overwrite"], "would overwrite the input"),
    ],
)
def test_invalid_request_writes_nothing(run_cli, run_directory, tmp_path, flags, message):
    soundfile.write("silence.wav", np.zeros(5 * RATE), RATE)
    soundfile.write("buzz.wav", 0.3 * sawtooth(2 * np.pi * 120 * np.arange(4 * RATE) / RATE), RATE)
    (tmp_path / "taken.voice").write_text("mine")
    if "--overwrite" in flags:
        (tmp_path / "out").mkdir()
        soundfile.write("out/s01.wav", read_audio(CORI[0], RATE), RATE)
    before = {file: file.read_bytes() for file in tmp_path.rglob("*.*")}
    with pytest.raises(VoxlensError, match=message):
        run_cli("convert", run_directory, "inputs", *flags, "--out", "out")
    assert before == {file: file.read_bytes() for file in tmp_path.rglob("*.*")}


def test_unseen_speakers_are_scored_beside_the_baselines(
    run_cli, run_directory, tmp_path, monkeypatch, disable_report, caplog
):
    """The fake evaluators identify a speaker by pitch, which every system but the source converts."""

    def embed_pitch(self, waveform):
        angle = np.log(compute_median_f0(waveform))
        return np.array([np.cos(angle), np.sin(angle)])

    monkeypatch.setattr("voxlens.zoo.conversion.evaluators.PretrainedEvaluators.embed_speaker", embed_pitch)
    monkeypatch.setattr(
        "voxlens.zoo.conversion.evaluators.PretrainedEvaluators.transcribe", lambda self, waveform: "SAID"
    )
    for name, voice, first in (("high", "cori", 0), ("low", "john", 20), ("renamed", "ljspeech", 0)):
        (tmp_path / "new" / name).mkdir(parents=True)
        for file in sorted((DEMO / voice).glob("*.ogg"))[first : first + 5]:
            shutil.copy(file, tmp_path / "new" / name)
    scores = voxlens.Run(shutil.copytree(run_directory, tmp_path / "run")).test(unseen="new")
    assert scores["unseen/speakers"] == 2
    assert "renamed is left out" in caplog.text
    assert [scores[f"unseen/identified{system}"] for system in ("", "_statistics", "_source")] == [1, 1, 0]
