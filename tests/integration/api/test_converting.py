import numpy as np
import pytest
import soundfile
import soxr
import torch
from scipy.signal import lfilter

from voxlens.converting import convert_array, convert_files
from voxlens.core.errors import VoxlensError
from voxlens.datamodules import world
from voxlens.datamodules.audio.files import read_audio
from voxlens.datamodules.speech import SpeechData
from voxlens.zoo.conversion.measures import Speech, compute_aligned_errors
from voxlens.zoo.stargan.module import StarGAN

RATE = 16000


@pytest.fixture(scope="module")
def model(tiny_corpus):
    """With instance norm, through which a pause would reach every frame."""
    module = StarGAN(width=4, channels=8, blocks=1, discriminator_width=1, skip=True)
    module.initialise(SpeechData("folder", tiny_corpus, f0_tracker="dio").prepare(module.needs), 0)
    module.generator.Out.conv.weight.detach().uniform_(
        -0.05, 0.05, generator=torch.Generator().manual_seed(0)
    )
    return module


@pytest.fixture(scope="module")
def sentences(tiny_corpus):
    return [read_audio(tiny_corpus / f"john/{name}.ogg", RATE) for name in ("s01", "s02")]


def convert(model, waveform, **options):
    return convert_array(model, waveform, RATE, "ljspeech", **options)[0]


def compute_level_difference(a, b):
    return 20 * np.log10(a.std() / b.std())


def compute_mcd(model, a, b):
    features = model.summary.features
    return compute_aligned_errors(
        *(Speech.from_frames(world.analyze(x, features), features) for x in (a, b))
    )[0]


def make_pause(kind, speech):
    noise = np.random.default_rng(0).normal(size=2 * RATE + 37)
    if kind == "silence":
        return np.zeros(21 * RATE + 11)  # longer than a segment
    noise = lfilter([1], [1, -0.97], noise) if kind == "rumble" else noise
    return noise / noise.std() * speech.std() * {"hiss": 0.003, "loud hiss": 0.1, "rumble": 0.1}[kind]


@pytest.fixture(scope="module")
def reference(model, sentences):
    return convert(model, np.concatenate(sentences))


@pytest.mark.parametrize("kind", ["silence", "hiss", "loud hiss", "rumble"])
def test_conversion_is_invariant_to_pauses(kind, model, sentences, reference):
    first, second = sentences
    gap = make_pause(kind, first)
    around = convert(model, np.r_[gap, first, second, gap])
    inside = np.delete(convert(model, np.r_[first, gap, second]), np.arange(len(gap)) + len(first))
    # WORLD alone gives 2 to 3.5 dB when its input is delayed by a few samples.
    for actual, limit in ((around[len(gap) : -len(gap)], 1.5), (inside, 3)):
        assert compute_mcd(model, actual, reference) < limit
        assert abs(compute_level_difference(actual, reference)) < 0.2
    assert around[: len(gap) - 800].std() == pytest.approx(gap.std(), rel=0.3)


@pytest.mark.parametrize("peak", [0.01, 1.0])
@pytest.mark.parametrize("source", [None, "john"])
def test_output_matches_input_level_without_clipping(peak, source, model, sentences):
    waveform = (
        np.tanh(3 * sentences[0] / np.abs(sentences[0]).max()) * peak
    )  # compressed, as broadcast speech is
    output = convert(model, waveform, source=source)
    assert abs(compute_level_difference(output, waveform)) < 0.5
    assert np.abs(output).max() < 1
    assert (np.abs(output) > 0.9899).mean() < 0.005


def test_floats_in_the_int16_range_are_rescaled(model, sentences):
    full = sentences[0][:RATE] / np.abs(sentences[0][:RATE]).max()
    assert convert(model, full * 32768) == pytest.approx(convert(model, full), abs=1e-3)


def test_pitch_shifts_f0_by_semitones(model, sentences):
    reference, lower = (
        world.track_f0(convert(model, sentences[0], pitch=n), model.summary.features) for n in (0, -5)
    )
    voiced = (reference > 0) & (lower > 0)
    assert np.median(12 * np.log2(lower[voiced] / reference[voiced])) == pytest.approx(-5, abs=0.1)


def test_array_formats_are_equivalent_and_model_mode_is_restored(model, sentences):
    clip = sentences[0][:RATE]
    reference, other_rate = convert(model, clip), soxr.resample(clip, RATE, 44100)
    for form in (np.stack([clip] * 2), np.stack([clip, -clip], 1), torch.tensor(clip, requires_grad=True)):
        assert convert(model, form) == pytest.approx(reference, abs=1e-3)
    assert abs(compute_level_difference(convert(model, (clip * 32767).astype(np.int16)), reference)) < 0.1
    output, rate = convert_array(model, other_rate, 44100, "ljspeech")
    assert rate == RATE
    assert abs(len(output) - len(reference)) <= 1
    assert model.training


def convert_in_one_call(model, sources, directory):
    """Copy the audio `sources` to `directory` by relative name, convert it, and return the outputs' bytes."""
    for name, source in sources.items():
        (directory / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(directory / "in" / name, read_audio(source, RATE), RATE)
    convert_files(model, [directory / "in"], directory / "out", "ljspeech")
    return {name: (directory / "out" / name).read_bytes() for name in sources}


@pytest.mark.parametrize(("pattern", "count"), [("{}.{}.wav", 1), ("{}.{}.wav", 3), ("{}/{}.wav", 1)])
def test_two_speakers_in_one_call_equal_separate_calls(pattern, count, model, tiny_corpus, tmp_path):
    sources = {
        speaker: {pattern.format(speaker, n): tiny_corpus / speaker / f"s0{n + 1}.ogg" for n in range(count)}
        for speaker in ("john", "ljspeech")
    }
    together = convert_in_one_call(model, sources["john"] | sources["ljspeech"], tmp_path / "together")
    for speaker, files in sources.items():
        assert convert_in_one_call(model, files, tmp_path / speaker).items() <= together.items()
    if count > 1:  # One speaker's files still share their statistics.
        name, file = next(iter(sources["john"].items()))
        assert convert_in_one_call(model, {name: file}, tmp_path / "single")[name] != together[name]


@pytest.mark.parametrize(
    ("waveform", "options", "message"),
    [
        (np.zeros(0), {}, "shape"),
        (np.zeros((50, 50)), {}, "shape"),
        (np.full(50, np.nan), {}, "NaN"),
        (np.zeros(50, int), {}, "int16"),
        (np.zeros(50), {"pitch": np.nan}, "semitones"),
        (np.zeros(50), {"source": "jon"}, "Did you mean 'john'"),
    ],
)
def test_invalid_argument_is_rejected(waveform, options, message, model):
    with pytest.raises(VoxlensError, match=message):
        convert(model, waveform, **options)
