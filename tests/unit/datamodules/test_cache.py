import os

import numpy as np
import pytest
import soundfile
import torch

from voxlens.datamodules import cache, streams, world
from voxlens.datamodules.batch import Needs

FRAMES = Needs(("mcep", "f0"), 256, "frames")


def zero_half(content):
    return content[: len(content) // 2].ljust(len(content), b"\0")


def flip_one_bit(content):
    return content[:-9] + bytes([content[-9] ^ 1]) + content[-8:]


DAMAGE = [zero_half, flip_one_bit, lambda content: content[: len(content) // 2], lambda content: b""]


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("pattern", ["packs/*.bin", "packs/*.index", "arrays/*/*"])
def test_corrupt_cache_is_rebuilt(prepare_data, tiny_corpus, tmp_path, monkeypatch, pattern, damage):
    monkeypatch.setenv("VOXLENS_CACHE", str(tmp_path))

    def read():
        data = prepare_data(tiny_corpus, Needs(("audio", "phones")), speakers=["john"])
        return data.summary, torch.cat(
            [batch[name][0] for batch in data.get_batcher("val") for name in data.needs.streams]
        )

    summary, values = read()
    files = {file: file.read_bytes() for file in tmp_path.glob(pattern)}
    for file, content in files.items():
        file.write_bytes(damage(content))
    rebuilt = read()
    assert rebuilt[0] == summary
    assert torch.equal(rebuilt[1], values)
    assert files
    assert all(file.read_bytes() == content for file, content in files.items())


def test_sampled_checksum_detects_a_zeroed_range(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_CHECKSUM_BYTES", 2 << 20)
    content = np.random.default_rng(0).bytes(8 << 20)
    (tmp_path / "whole").write_bytes(content)
    (tmp_path / "damaged").write_bytes(zero_half(content))
    assert cache._compute_checksum(tmp_path / "whole") != cache._compute_checksum(tmp_path / "damaged")


def test_only_an_edited_file_or_a_changed_setting_is_analysed_again(prepare_data, voices, monkeypatch):
    before, calls, analyse = prepare_data(voices, FRAMES), [], world.analyze
    monkeypatch.setattr(world, "analyze", lambda *arguments: calls.append(1) or analyse(*arguments))
    assert prepare_data(voices, FRAMES).summary == before.summary
    assert not calls
    file = before.utterances["train"][0].audio
    times = file.stat().st_atime_ns, file.stat().st_mtime_ns
    soundfile.write(file, soundfile.read(file)[0][::-1] / 3, soundfile.info(file).samplerate)
    os.utime(file, ns=times)
    assert prepare_data(voices, FRAMES).summary.voices != before.summary.voices
    assert len(calls) == 1
    prepare_data(voices, FRAMES, sample_rate=8000)
    assert len(calls) == 25


def test_interrupted_preparation_resumes_from_the_cache(prepare_data, voices, tmp_path, monkeypatch):
    monkeypatch.setenv("VOXLENS_CACHE", str(tmp_path / "cache"))
    calls, table = [], streams.compute_frame_table

    def interrupted_once(*arguments):
        calls.append(1)
        if len(calls) == 10:
            raise KeyboardInterrupt
        return table(*arguments)

    monkeypatch.setattr(streams, "compute_frame_table", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        prepare_data(voices, FRAMES)
    assert len(prepare_data(voices, FRAMES).get_batcher("train")) > 0
    assert len(calls) == 25
