"""Count the false claims of `probe` and `compare` where there is nothing to find.

    python benchmarks/null_cases.py [--trials 200] [--seed 0] [--cases untrained speaker]

Each trial calls the public API on audio files, with new random wav2vec 2.0 models of 48 units and two blocks.
The audio is cut from the built-in synthetic corpus. Each speaker has a filter and each recording has a
background noise, so that a probe can identify both. A new corpus is written for every 20 trials, and 20
random labels share one call. Each label's findings come from a record that holds that label alone.

The exit status is 1 if over 8% of a case's scored trials (16 of 200) have a false claim. A trial that is
refused as confounded isn't scored.
"""

import argparse
import contextlib
import functools
import io
import json
import logging
import os
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import soundfile
import torch
import transformers

import voxlens
from voxlens.datamodules.annotations.formats import read_segments
from voxlens.datamodules.audio.files import read_audio
from voxlens.datamodules.corpora.demo import ROOT
from voxlens.report.claims import get_findings

RATE = 16000
TRIALS_PER_CORPUS = 20
MAX_FALSE_FRACTION = 16 / 200
VOICES = ("cori", "john", "ljspeech", "norman")
SENTENCE_COUNT = 50
VOCABULARY = ("<pad>", "<unk>", "|", *"abcdefghijklm")
LAYERS = ("C1", "T2")
"""The first and the last. A label is read from the last alone, so it gets no Bonferroni correction."""


@dataclass(frozen=True)
class Design:
    """A corpus with `speaker_count` speakers, each of whom has `file_count` files."""

    speaker_count: int
    file_count: int
    phone_count: int = 6
    """A file holds this many phones from the start of one sentence."""
    repeats_texts: bool = False
    """Whether all speakers read the same texts, without transcripts. Otherwise each file has its own."""
    is_long: bool = False
    """Whether a file holds 31 s of sentences instead, which voxlens cuts into four utterances."""
    hum_by: str = ""
    """`speaker` or `file`: each one gets its own 100 Hz hum, which even an untrained model identifies."""


@dataclass(frozen=True)
class Trial:
    """Whether a trial was scored rather than refused, and whether it has a false claim."""

    is_scored: bool
    has_false_claim: bool


@functools.cache
def read_speech(voice: str, sentence: int, phone_count: int | None = None) -> np.ndarray:
    """Return a sentence of the built-in corpus, or its first `phone_count` phones."""
    path = ROOT / voice / f"s{sentence + 1:02}.ogg"
    stop = phone_count and round(RATE * read_segments(path.with_suffix(".lab"))[phone_count].stop)
    return read_audio(path, RATE)[:stop]


def apply_random_filter(waveform: np.ndarray, random: np.random.Generator, level: float) -> np.ndarray:
    """Filter `waveform` with 8 random taps, and scale it to the standard deviation `level`."""
    filtered = np.convolve(waveform, random.normal(size=8), "same")
    return filtered * level / filtered.std()


def write_corpus(root: Path, design: Design, random: np.random.Generator) -> pd.DataFrame:
    """Write the audio files under random names, and return each one's `file`, `speaker` and `text`."""
    rows, sentences = [], random.permutation(SENTENCE_COUNT)
    for speaker in range(design.speaker_count):
        voice, filter_seed = VOICES[speaker % len(VOICES)], random.integers(2**32)
        (root / f"speaker{speaker}").mkdir(parents=True)
        for index in range(design.file_count):
            offset = 0 if design.repeats_texts else speaker * design.file_count
            sentence = int(sentences[(offset + index) % SENTENCE_COUNT])
            if design.is_long:
                parts = [read_speech(voice, int(number)) for number in random.permutation(16)]
                speech = np.concatenate(parts)[: 31 * RATE]
            else:
                speech = read_speech(voice, sentence, design.phone_count)
            speech = apply_random_filter(speech, np.random.default_rng(filter_seed), 0.03)
            noise = apply_random_filter(random.normal(size=len(speech)), random, 0.001)
            if design.hum_by:
                hum_seed = filter_seed if design.hum_by == "speaker" else random.integers(2**32)
                noise += np.resize(np.random.default_rng(hum_seed).normal(0, 0.03, RATE // 100), len(speech))
            name = f"speaker{speaker}/{random.integers(10**12)}.wav"
            soundfile.write(root / name, speech + noise, RATE)
            rows.append((name, f"speaker{speaker}", f"Sentence {sentence}"))
    return pd.DataFrame(rows, columns=["file", "speaker", "text"])


def write_sheet(root: Path, design: Design, sheet: pd.DataFrame) -> dict[str, Any]:
    """Write `sheet`, with transcripts only if `design` has them, and return the `data` argument."""
    has_transcripts = not (design.repeats_texts or design.is_long)
    sheet.drop(columns=[] if has_transcripts else "text").to_csv(root / "labels.csv", index=False)
    return {"root": root, "labels": root / "labels.csv"}


def write_model(directory: Path, random: np.random.Generator) -> Path:
    """Save an untrained wav2vec 2.0 with a CTC head in a new subdirectory, and return that."""
    directory = Path(tempfile.mkdtemp(dir=directory))
    config = transformers.Wav2Vec2Config(
        hidden_size=48,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=96,
        conv_dim=[48, 48],
        conv_kernel=[160, 3],
        conv_stride=[160, 2],
        feat_extract_norm="layer",  # The default group norm removes much of a speaker's filter.
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=1,
        vocab_size=len(VOCABULARY),
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(int(random.integers(2**32)))
        transformers.Wav2Vec2ForCTC(config).save_pretrained(directory)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(directory)
    (directory / "vocab.json").write_text(json.dumps({token: n for n, token in enumerate(VOCABULARY)}))
    transformers.Wav2Vec2CTCTokenizer(directory / "vocab.json").save_pretrained(directory)
    return directory


def run_probe(directory: Path, random: np.random.Generator, **options: Any) -> Any:
    """Probe a new untrained model, and return the record."""
    model = write_model(directory, random)
    return voxlens.probe(model, out=f"{model}-results", **options).record


def assess_untrained(record: Any) -> Trial:
    """Count a difference from the control as false. Random weights truly beat chance."""
    findings = get_findings(record)
    return Trial(bool(findings), any(f.differs_from_control or f.positive for f in findings))


def iter_untrained_trials(
    directory: Path, count: int, random: np.random.Generator, design: Design = Design(2, 5, phone_count=20)
) -> Iterator[Trial]:
    """Probe untrained models for two quantities of frames."""
    root = directory / "speech"
    data = write_sheet(root, design, write_corpus(root, design, random))
    for _ in range(count):
        yield assess_untrained(
            run_probe(directory, random, data=data, targets=["mel", "mfcc"], layers=LAYERS)
        )


def iter_large_trials(directory: Path, count: int, random: np.random.Generator) -> Iterator[Trial]:
    """Probe untrained models as large ones are: at most four draws, on a sixth of 96 utterances."""
    with mock.patch("voxlens.callbacks.runner.MAX_CHEAP_UNITS", 0):
        yield from iter_untrained_trials(directory, count, random, Design(4, 24))


def iter_unrelated_trials(directory: Path, count: int, random: np.random.Generator) -> Iterator[Trial]:
    """Compare pairs of untrained models."""
    root, design = directory / "speech", Design(2, 5, phone_count=20)
    data = write_sheet(root, design, write_corpus(root, design, random))
    for _ in range(count):
        first, second = write_model(directory, random), write_model(directory, random)
        yield assess_untrained(voxlens.compare(first, second, data=data, layers=LAYERS).record)


def iter_label_trials(
    design: Design, cause: str, directory: Path, count: int, random: np.random.Generator, erase: bool = False
) -> Iterator[Trial]:
    """Probe, and perhaps erase, `count` labels with a random value for each value of the column `cause`.

    Every fourth label has two balanced classes, and the others are normal quantities. Any claim
    about one is false.
    """
    root, names = directory / "speech", [f"label_{index}" for index in range(count)]
    sheet = write_corpus(root, design, random)
    groups, unique = pd.factorize(sheet[cause])
    for index, name in enumerate(names):
        classes = random.permutation(np.resize(["a", "b"], len(unique)))
        sheet[name] = (random.normal(size=len(unique)).round(4) if index % 4 else classes)[groups]
    data = write_sheet(root, design, sheet)
    record = run_probe(
        directory, random, data=data, targets=names, erase=names if erase else (), layers=LAYERS[-1]
    )
    for name in names:
        targets = {key: measure for key, measure in record.settings.targets.items() if key == name}
        scores = {key: layers for key, layers in record.scores.items() if key[-1] == name}
        findings = get_findings(
            replace(record, settings=replace(record.settings, targets=targets), scores=scores)
        )
        yield Trial(
            len(findings) == (2 if erase else 1),
            any(f.above_chance or f.differs_from_control or f.positive for f in findings),
        )


CASES: dict[str, Callable[[Path, int, np.random.Generator], Iterator[Trial]]] = {
    "untrained": iter_untrained_trials,
    "unrelated": iter_unrelated_trials,
    "file": functools.partial(iter_label_trials, Design(4, 6), "file"),
    "recording": functools.partial(iter_label_trials, Design(1, 10, is_long=True, hum_by="file"), "file"),
    "text": functools.partial(iter_label_trials, Design(3, 10, 16, repeats_texts=True), "text"),
    "speaker": functools.partial(iter_label_trials, Design(10, 4, hum_by="speaker"), "speaker"),
    "erasure": functools.partial(iter_label_trials, Design(2, 9), "file", erase=True),
    "large": iter_large_trials,
}


def iter_trials(name: str, trial_count: int, seed: int) -> Iterator[Trial]:
    """Run the trials of one case, in a temporary directory and without drawing pages."""
    for start in range(0, trial_count, TRIALS_PER_CORPUS):
        random = np.random.default_rng([seed, zlib.crc32(name.encode()), start])
        with (
            tempfile.TemporaryDirectory() as directory,
            mock.patch.dict(os.environ, VOXLENS_CACHE=f"{directory}/cache"),
            mock.patch("voxlens.report.write_report"),
            contextlib.redirect_stderr(io.StringIO()),  # The progress bars
        ):
            trials = list(CASES[name](Path(directory), min(TRIALS_PER_CORPUS, trial_count - start), random))
        yield from trials


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options, status = parser.parse_args(arguments), 0
    logging.getLogger("voxlens").setLevel(logging.ERROR)
    print(f"{'Case':<12}{'Trials':>8}{'Scored':>8}{'False claims':>14}{'CPU seconds':>13}")
    for name in options.cases:
        start = time.process_time()
        trials = list(iter_trials(name, options.trials, options.seed))
        scored_count = sum(trial.is_scored for trial in trials)
        false_count, seconds = sum(trial.has_false_claim for trial in trials), time.process_time() - start
        print(f"{name:<12}{len(trials):>8}{scored_count:>8}{false_count:>14}{seconds:>13.0f}", flush=True)
        status |= false_count > MAX_FALSE_FRACTION * scored_count or not scored_count
    return status


if __name__ == "__main__":
    sys.exit(main())
