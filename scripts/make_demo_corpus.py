"""Synthesize the embedded corpus: four Piper voices read its sentences.txt.

    pip install 'piper-tts[alignment]' huggingface_hub
    python scripts/make_demo_corpus.py OUTPUT_DIRECTORY

Phone times are the synthesizer's own durations, under the phone names that CMU ARCTIC uses.
"""

import argparse
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnxruntime
import soundfile
import soxr
from huggingface_hub import hf_hub_download
from piper import PiperVoice

SENTENCES = Path(__file__).parent.parent / "datamodules/corpora/demo_speech/sentences.txt"
VOICES = ["en_US-ljspeech-medium", "en_GB-cori-high", "en_US-john-medium", "en_US-norman-medium"]
SAMPLE_RATE = 16000
PEAK = 0.7  # leaves headroom for the overshoot of resampling and Vorbis
PAUSE = "pau"
# ARCTIC's name, then eSpeak's American and British spellings of that phone
SPELLINGS = """
    aa ɑ ɒ, ae æ a, ah ʌ, ao ɔ o, aw aʊ, ax ə ɐ, ay aɪ, eh ɛ e, er ɚ ɜ, ey eɪ, ih ɪ ᵻ, iy i, ow oʊ əʊ,
    oy ɔɪ, uh ʊ, uw u, b b, ch tʃ, d d, dh ð, f f, g ɡ, hh h, jh dʒ, k k, l l, m m, n n, ng ŋ, p p, r ɹ,
    s s, sh ʃ, t t ɾ ʔ, th θ, v v, w w, y j, z z, zh ʒ
"""  # noqa: RUF001
PHONE_NAMES = {
    spelling: name for name, *spellings in map(str.split, SPELLINGS.split(",")) for spelling in spellings
}
# A word gap or a stress mark belongs to the phone after it, and a length mark to the one before.
PHONE_PATTERN = re.compile(
    f" ?[ˈˌ]?({'|'.join(sorted(PHONE_NAMES, key=len, reverse=True))})[ːʲ\u0329]*|[$^.,? ]+"
)


def get_phone_ends(symbols: str, lengths: Iterable[int]) -> list[tuple[int, str]]:
    """Group eSpeak's symbols, each `lengths[i]` samples long, into (last sample, phone name)."""
    ends = np.cumsum(list(lengths))
    matches = list(PHONE_PATTERN.finditer(symbols))
    if "".join(match[0] for match in matches) != symbols:
        raise ValueError(f"{symbols} has a symbol that is not in SPELLINGS")
    return [(ends[match.end() - 1], PHONE_NAMES.get(match[1], PAUSE)) for match in matches]


def load_voice(name: str) -> PiperVoice:
    stem = f"en/{name.replace('-', '/')}/{name}"
    model, config = (hf_hub_download("rhasspy/piper-voices", stem + end) for end in (".onnx", ".onnx.json"))
    return PiperVoice.load(model, config, include_alignments=True)


def write_utterance(voice: PiperVoice, text: str, stem: Path) -> None:
    (chunk,) = voice.synthesize(text, include_alignments=True)
    waveform = soxr.resample(chunk.audio_float_array, chunk.sample_rate, SAMPLE_RATE)
    stem.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(stem.with_suffix(".ogg"), PEAK * waveform, SAMPLE_RATE, compression_level=0.3)
    # Piper puts a pad between symbols, and counts it with the one before. The spectra fit the one after.
    samples = chunk.phoneme_id_samples
    lengths = [samples[0], *(samples[1::2] + samples[2::2])]
    ends = get_phone_ends("".join(aligned.phoneme for aligned in chunk.phoneme_alignments), lengths)
    rows = "".join(f"{end / chunk.sample_rate:.4f} 125 {name}\n" for end, name in ends)
    stem.with_suffix(".lab").write_text("#\n" + rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("output_directory", type=Path)
    output_directory = parser.parse_args().output_directory
    onnxruntime.set_seed(0)
    for name in VOICES:
        voice = load_voice(name)
        for line in SENTENCES.read_text().splitlines():
            sentence, text = line.split(" ", 1)
            write_utterance(voice, text, output_directory / name.split("-")[1] / sentence)


if __name__ == "__main__":
    main()
