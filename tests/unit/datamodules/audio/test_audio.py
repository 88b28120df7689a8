import struct
import tracemalloc

import numpy as np
import pytest
import soundfile

from voxlens.core.errors import VoxlensError
from voxlens.datamodules.audio.files import find_audio, read_audio, read_audio_info, write_wav


def make_tone(rate, seconds=1.0):
    return 0.5 * np.sin(2 * np.pi * 437 * np.arange(round(rate * seconds)) / rate)


def compute_snr(expected, actual):
    return 10 * np.log10(np.sum(expected**2) / (np.sum((expected - actual) ** 2) + 1e-20))


@pytest.mark.parametrize(
    ("name", "rate", "container", "subtype", "decibels"),
    [
        ("a.wav", 8000, "WAV", "PCM_U8", 30),
        ("a.wav", 22050, "WAV", "PCM_24", 60),
        ("a.wav", 44100, "WAVEX", "PCM_32", 60),
        ("a.wav", 96000, "WAV", "FLOAT", 60),
        ("é b.FLAC", 48000, "FLAC", "PCM_16", 60),
        ("a.WAV", 16000, "NIST", "PCM_16", 60),
        ("a.ogg", 44100, "OGG", "VORBIS", 20),
        ("a.opus", 48000, "OGG", "OPUS", 20),
        ("a.mp3", 44100, "MP3", "MPEG_LAYER_III", 20),
    ],
)
def test_formats_rates_and_channels_give_the_same_waveform(
    tmp_path, name, rate, container, subtype, decibels
):
    path = tmp_path / name
    soundfile.write(path, np.outer(make_tone(rate), [1.5, 0.5]), rate, subtype, format=container)
    waveform = read_audio(path, 16000)
    assert (waveform.shape, waveform.dtype) == ((16000,), np.float32)
    assert compute_snr(make_tone(16000)[200:-200], waveform[200:-200]) > decibels
    assert read_audio_info(path).duration == 1.0
    span = read_audio(path, 16000, 0.5, 0.75)
    assert compute_snr(make_tone(16000)[8200:11800], span[200:-200]) > decibels


@pytest.mark.parametrize("gain", [0, 6])
def test_silence_and_float_audio_above_full_scale_are_returned_as_they_are(tmp_path, gain):
    soundfile.write(tmp_path / "a.wav", gain * make_tone(16000), 16000, "FLOAT")
    np.testing.assert_allclose(read_audio(tmp_path / "a.wav", 16000), gain * make_tone(16000), atol=1e-6)


def test_a_span_of_a_long_file_is_read_in_little_memory(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.arange(8000 * 600).astype(np.int16), 8000)
    tracemalloc.start()
    span = read_audio(tmp_path / "a.wav", 8000, 300, 301)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(span * 32768, np.arange(8000 * 300, 8000 * 301).astype(np.int16))
    assert peak < 1e6
    with pytest.raises(VoxlensError, match="no audio from 700 s"):
        read_audio(tmp_path / "a.wav", 8000, 700)


@pytest.mark.parametrize("container", ["WAV", "RF64", "W64", "AIFF", "AU", "NIST", "FLAC", "OGG", "MP3"])
def test_a_truncated_file_is_reported(tmp_path, container):
    path = tmp_path / "cut.wav"
    soundfile.write(path, np.random.default_rng(0).uniform(-0.5, 0.5, 48000), 16000, format=container)
    assert len(read_audio(path, 16000)) == 48000
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(VoxlensError, match=r"cut\.wav"):
        read_audio(path, 16000)


@pytest.mark.parametrize(("riff", "data"), [(0xFFFFFFFF, 0xFFFFFFFF), (0x7FFFF024, 0x7FFFF000), (8, 0)])
def test_a_streamed_wav_with_a_placeholder_length_is_read_completely(tmp_path, riff, data):
    path = tmp_path / "a.wav"
    soundfile.write(path, make_tone(16000), 16000)
    content = bytearray(path.read_bytes())
    struct.pack_into("<I", content, 4, riff)
    struct.pack_into("<I", content, 40, data)
    path.write_bytes(content)
    assert compute_snr(make_tone(16000), read_audio(path, 16000)) > 60


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "no audio file"),
        (lambda path: path.touch(), "is empty"),
        (lambda path: path.write_text("not audio at all"), "not recognised"),
        (lambda path: soundfile.write(path, np.zeros(0), 16000), "no samples"),
        (lambda path: soundfile.write(path, [0, np.nan], 16000, "FLOAT"), "NaN"),
        (lambda path: soundfile.write(path, np.zeros(25 * 3600), 1), "24 hours"),
    ],
)
def test_an_unusable_file_is_reported_with_its_cause(tmp_path, make, cause):
    make(tmp_path / "bad.wav")
    with pytest.raises(VoxlensError, match=cause) as error_info:
        read_audio(tmp_path / "bad.wav", 16000)
    assert "bad.wav" in str(error_info.value)


@pytest.mark.parametrize(("gain", "written"), [(1, 1), (8, 2)])
def test_writing_scales_down_only_what_would_clip(tmp_path, gain, written):
    path = tmp_path / "new" / "a.wav"
    write_wav(path, gain * make_tone(16000), 16000)
    assert soundfile.info(path).subtype == "PCM_16"
    np.testing.assert_allclose(soundfile.read(path)[0], written * make_tone(16000), atol=1 / 32767)


def test_a_rejected_write_preserves_the_old_file(tmp_path):
    write_wav(tmp_path / "a.wav", make_tone(16000), 16000)
    with pytest.raises(VoxlensError, match="NaN"):
        write_wav(tmp_path / "a.wav", np.array([np.nan]), 16000)
    assert [read_audio_info(path).frames for path in tmp_path.iterdir()] == [16000]


def test_find_audio_skips_hidden_files_and_symlink_cycles(tmp_path):
    ignored_names = [".DS_Store", "a/._1.wav", "Thumbs.db", "__MACOSX/a/1.wav", "a/notes.txt", ".trash/1.wav"]
    for name in [*ignored_names, "b/c/É 2.FLAC", "a/1.wav"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a/up").symlink_to(tmp_path)
    assert find_audio(tmp_path) == [tmp_path / "a/1.wav", tmp_path / "b/c/É 2.FLAC"]


@pytest.mark.parametrize("gains", [[1, -1], [1.5, -0.5], [2, 0], [1, -1, -1, 1]])
def test_an_inverted_channel_does_not_cancel_the_speech(tmp_path, gains):
    noise = np.random.default_rng(0).normal(0, 1e-3, (16000, len(gains)))
    soundfile.write(tmp_path / "a.wav", np.outer(make_tone(16000), gains) + noise, 16000, "FLOAT")
    assert compute_snr(make_tone(16000), read_audio(tmp_path / "a.wav", 16000)) > 40


def test_unrelated_channels_are_averaged(tmp_path):
    channels = np.random.default_rng(0).uniform(-0.5, 0.5, (16000, 2))
    soundfile.write(tmp_path / "a.wav", channels, 16000, "FLOAT")
    np.testing.assert_allclose(read_audio(tmp_path / "a.wav", 16000), channels.mean(1), atol=1e-6)


def make_sweep(rate):
    """Return a three-second chirp, in which every span is unique."""
    time = np.arange(3 * rate) / rate
    return 0.5 * np.sin(2 * np.pi * (100 * time + 20 * time**2))


@pytest.mark.parametrize(
    ("name", "codec", "container"),
    [
        ("a.M4A", "aac", "ipod"),
        ("a.m4a", "alac", "ipod"),
        ("a.mp3", "aac", "mp4"),
        ("a.webm", "libopus", "webm"),
    ],
)
def test_containers_are_read_completely_and_in_spans(tmp_path, encode, name, codec, container):
    encode(path := tmp_path / name, np.outer(make_sweep(48000), [1, -1]), 48000, codec, container)
    assert find_audio(tmp_path) == [path]
    assert read_audio_info(path).duration == 3
    assert compute_snr(make_sweep(16000), read_audio(path, 16000)) > 20
    span = read_audio(path, 16000, 2, 2.5)
    delay = np.correlate(make_sweep(16000)[31000:41000], span).argmax() - 1000
    assert len(span) == 8000
    assert abs(delay) <= 16  # WebM's time stamps count milliseconds.


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [("a.m4a", "aac", {}), ("a.m4a", "aac", {"movflags": "faststart"}), ("a.webm", "libopus", {})],
)
def test_a_truncated_container_is_reported(tmp_path, encode, name, codec, options):
    encode(path := tmp_path / name, make_sweep(48000), 48000, codec, **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(VoxlensError, match=name):
        read_audio(path, 16000)


def test_unsupported_audio_formats_are_counted_in_a_warning(tmp_path, caplog):
    for name in ("1.raw", "2.WV1", "notes.txt"):
        (tmp_path / name).touch()
    assert find_audio(tmp_path) == []
    assert "2 audio file(s)" in caplog.text


def test_a_real_sentence_gives_the_same_waveform_at_every_rate_and_depth(corpora):
    original = read_audio(corpora / "cmu_arctic/cmu_us_clb_arctic/wav/arctic_a0001.wav", 16000)
    copies = find_audio(corpora / "audio_formats/arctic_clb")
    assert len(copies) == 8
    for path in copies:
        waveform = read_audio(path, 16000)
        assert abs(len(waveform) - len(original)) <= 2
        assert np.corrcoef(original[:-2], waveform[: len(original) - 2])[0, 1] > 0.99, path


def test_every_real_recording_has_a_header_and_a_sample_of_them_decodes_completely(corpora):
    paths = find_audio(corpora)
    durations = {path: read_audio_info(path).duration for path in paths}
    for path in [*paths[::10], *find_audio(corpora / "audio_formats")]:
        assert len(read_audio(path, 16000)) == pytest.approx(durations[path] * 16000, abs=1)
