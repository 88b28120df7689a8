"""Audio fingerprints, which identify a recording independently of its file name.

A fingerprint has two parts. The digest is the same for the same samples, in any lossless format. The sketch
changes little with the gain, the sample rate, a lossy encoding, or silence at either end.
"""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from hashlib import sha256

import numpy as np

from voxlens.core.errors import VoxlensError
from voxlens.core.threads import map_in_threads
from voxlens.datamodules.audio.files import LOSSLESS_SUFFIXES, read_audio_info, read_utterance
from voxlens.datamodules.cache import compute_digest, get_file_stamp, load_or_compute
from voxlens.datamodules.formatting import format_truncated_list
from voxlens.datamodules.mel import compute_mel_power
from voxlens.datamodules.utterance import SPLITS, Utterance

log = logging.getLogger("voxlens")

RATE, BAND = 8000, (150.0, 3400.0)  # Hz: what every sample rate and codec keeps
CELLS, BANDS = 17, 17
BITS = (CELLS - 1) * (BANDS - 1)
MAX_HAMMING_DISTANCE = 40
"""Sketches that differ in more bits are of different recordings."""
MIN_CORRELATION = 0.9
"""Of the waveforms of two copies, at the best delay."""
MAX_CANDIDATES = 8
"""Similar sketches that a recording is compared with, which bounds the time where many are alike."""
_CHAINS, _MAX_CHAIN_LENGTH = 16381, 64  # for each set of bits
_DIGEST_LENGTH = 16  # hexadecimal digits
_LOOKUP_BITS = np.random.default_rng(0).random((48, BITS)).argsort(1)[:, :18]


def _compute_sketch(waveform: np.ndarray) -> bytes:
    """Return the signs of the level's change over time and frequency, on a grid laid over the speech.

    The grid spans the mean time of the energy, plus and minus two standard deviations. Checkpoints keep
    sketches, so this definition must not change.
    """
    power = (
        compute_mel_power(waveform / np.abs(waveform).max(), RATE, BANDS, *BAND).astype(np.float64) + 1e-30
    )
    time, weights = np.arange(len(power)), power.sum(1) / power.sum()
    center = time @ weights
    spread = max(float(np.sqrt((time - center) ** 2 @ weights)), CELLS / 4)
    distance = (time - center) / spread - np.linspace(-2, 2, CELLS)[:, None]
    cells = np.einsum("ct,tb->cb", np.maximum(1 - np.abs(distance) * (CELLS - 1) / 4, 0), power)
    level = np.log(cells + 1e-4 * cells.mean())
    # The margin gives silent cells a bit that noise doesn't flip.
    return np.packbits(np.diff(np.diff(level, axis=0), axis=1) > 0.02).tobytes()


def compute_fingerprint(utterance: Utterance) -> str:
    """Return the digest and then the sketch, in hexadecimal. An unusable recording raises `VoxlensError`."""

    def compute() -> np.ndarray:
        import soxr

        rate = read_audio_info(utterance.audio).samplerate
        waveform = read_utterance(utterance, rate)
        exact = sha256(str(rate).encode() + (waveform + np.float32(0)).tobytes()).hexdigest()[:_DIGEST_LENGTH]
        if not len(narrow := soxr.resample(waveform, rate, RATE)):
            raise VoxlensError(f"{utterance.audio} has only {len(waveform)} sample(s).")
        return np.array(exact + (_compute_sketch(narrow) if narrow.any() else bytes(BITS // 8)).hex(), "S")

    key = compute_digest(
        "fingerprint", get_file_stamp(utterance.audio), utterance.start, utterance.stop, utterance.channel
    )
    return load_or_compute(key, compute).item().decode()


def compute_fingerprints(utterances: Sequence[Utterance]) -> tuple[dict[str, str], list[str]]:
    """Return the fingerprints of the usable recordings by utterance id, and the others' error messages."""

    def try_fingerprint(utterance: Utterance) -> str | VoxlensError:
        try:
            return compute_fingerprint(utterance)
        except VoxlensError as error:
            return error

    results = list(map_in_threads(try_fingerprint, utterances, "fingerprints"))
    fingerprint_by_id = {
        u.id: result for u, result in zip(utterances, results, strict=True) if isinstance(result, str)
    }
    return fingerprint_by_id, [str(result) for result in results if not isinstance(result, str)]


class FingerprintIndex[Item]:
    """Finds items by fingerprint, in a time that barely grows with their number.

    Near sketches agree on at least one of many small sets of bits, so only those that do are compared.
    """

    def __init__(self, entries: Iterable[tuple[str, Item]] = ()) -> None:
        self._exact: dict[str, Item] = {}
        self._sketches: list[tuple[int, Item]] = []
        # Those that agree on a set of bits form a chain, from the latest back. They are counted from 1.
        self._latest = np.zeros(len(_LOOKUP_BITS) * _CHAINS, np.int32)
        self._previous: list[np.ndarray] = []
        for entry in entries:
            self.add(*entry)

    @staticmethod
    def _compute_keys(fingerprint: str) -> np.ndarray:
        bits = np.unpackbits(np.frombuffer(bytes.fromhex(fingerprint[_DIGEST_LENGTH:]), np.uint8))
        sets, size = _LOOKUP_BITS.shape
        return bits[_LOOKUP_BITS] @ (1 << np.arange(size)) % _CHAINS + np.arange(sets) * _CHAINS

    def add(self, fingerprint: str, item: Item) -> None:
        self._exact.setdefault(fingerprint[:_DIGEST_LENGTH], item)
        self._sketches.append((int(fingerprint[_DIGEST_LENGTH:], 16), item))
        self._previous.append(self._latest[keys := self._compute_keys(fingerprint)])
        self._latest[keys] = len(self._sketches)

    def find_exact(self, fingerprint: str) -> Item | None:
        """Return the item with the same samples, or None."""
        return self._exact.get(fingerprint[:_DIGEST_LENGTH])

    def find_similar(self, fingerprint: str) -> Iterator[Item]:
        """Yield the items whose sketch is within `MAX_HAMMING_DISTANCE`, the nearest first."""
        sketch = int(fingerprint[_DIGEST_LENGTH:], 16)
        rows = set()
        for chain, number in enumerate(self._latest[self._compute_keys(fingerprint)].tolist()):
            for _ in range(_MAX_CHAIN_LENGTH):
                if not number:
                    break
                rows.add(number - 1)
                number = int(self._previous[number - 1][chain])
        distances = sorted(((self._sketches[row][0] ^ sketch).bit_count(), row) for row in rows)
        return (
            self._sketches[row][1] for bits, row in distances[:MAX_CANDIDATES] if bits <= MAX_HAMMING_DISTANCE
        )

    def find(self, fingerprint: str) -> Item | None:
        """Return the item with the same samples, or else the one with the nearest similar sketch."""
        return self.find_exact(fingerprint) or next(self.find_similar(fingerprint), None)


def is_same_waveform(first: Utterance, second: Utterance) -> bool:
    """Return whether the waveforms are equal up to a gain, a delay and a little noise."""
    from scipy import fft

    a, b = (read_utterance(utterance, RATE).astype(np.float64) for utterance in (first, second))
    size = fft.next_fast_len(len(a) + len(b), real=True)
    hertz = fft.rfftfreq(size, 1 / RATE)
    x, y = (fft.rfft(signal, size) * ((hertz > BAND[0]) & (hertz < BAND[1])) for signal in (a, b))
    # Four times as many delays as samples, since a delay needn't be a whole sample.
    products = fft.irfft(x * y.conj(), 4 * size) * 2 * size
    return bool(np.abs(products).max() > MIN_CORRELATION * np.sqrt((abs(x) ** 2).sum() * (abs(y) ** 2).sum()))


def find_duplicates(
    utterances: Sequence[Utterance], fingerprint_by_id: dict[str, str], speakers: Collection[str] = ()
) -> dict[str, Utterance]:
    """Map the id of each duplicate to its original, which is by one of `speakers` where possible."""
    preferred_speakers = {speaker.casefold() for speaker in speakers}
    readers = Counter(u.sentence for u in utterances)

    def get_preference(u: Utterance) -> tuple[object, ...]:
        lossy = u.audio.suffix.lower() not in LOSSLESS_SUFFIXES
        priority = u.speaker.casefold() not in preferred_speakers, SPLITS.index(u.split)
        return *priority, not u.labels, not u.text, lossy, -readers[u.sentence], len(u.id), u.id

    originals: FingerprintIndex[Utterance] = FingerprintIndex()
    copies = {}
    for utterance in sorted((u for u in utterances if u.id in fingerprint_by_id), key=get_preference):
        current = fingerprint_by_id[utterance.id]
        duplicates = (
            other for other in originals.find_similar(current) if is_same_waveform(utterance, other)
        )
        if original := originals.find_exact(current) or next(duplicates, None):
            copies[utterance.id] = original
        else:
            originals.add(current, utterance)
    return copies


def drop_duplicates(
    utterances: Sequence[Utterance],
    fingerprint_by_id: dict[str, str] | None = None,
    speakers: Collection[str] = (),
) -> list[Utterance]:
    """Keep one utterance for each recording, and warn of the duplicates. Unusable ones are kept."""
    if fingerprint_by_id is None:
        fingerprint_by_id = compute_fingerprints(utterances)[0]
    if copies := find_duplicates(utterances, fingerprint_by_id, speakers):
        lines = [f"{u.audio} is {copies[u.id].audio}" for u in utterances if u.id in copies]
        log.warning(
            f"Left out {len(copies)} recording(s) that are copies of others:{format_truncated_list(lines)}"
        )
    return [utterance for utterance in utterances if utterance.id not in copies]


def report_unusable(error_messages: Sequence[str]) -> None:
    """Log a warning that lists the recordings that can't be used."""
    if error_messages:
        log.warning(f"Left out {len(error_messages)} recording(s):{format_truncated_list(error_messages)}")


def take_usable(utterances: Sequence[Utterance], max_count: int | None = None) -> list[Utterance]:
    """Return the first `max_count` readable, distinct utterances, without reading the rest."""
    expected_count = read_count = len(utterances) if max_count is None else max_count
    while True:
        fingerprint_by_id, error_messages = compute_fingerprints(utterances[:read_count])
        if read_count >= len(utterances):
            break
        duplicates = find_duplicates(utterances[:read_count], fingerprint_by_id)
        shortfall = expected_count - len(fingerprint_by_id) + len(duplicates)
        if shortfall <= 0:
            break
        read_count += max(shortfall, read_count // 8)
    report_unusable(error_messages)
    return drop_duplicates(
        [u for u in utterances[:read_count] if u.id in fingerprint_by_id], fingerprint_by_id
    )[:expected_count]
