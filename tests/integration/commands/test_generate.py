from functools import partial
from typing import Literal

import numpy as np
import pytest
import soundfile
import torch

from voxlens.core.errors import VoxlensError
from voxlens.zoo import load


def test_wavenet_repeats_with_its_seed_and_continues_a_prompt(run_cli, get_trained_run, tmp_path):
    def generate(name, *flags):
        run_cli(
            "generate", get_trained_run("wavenet"), "--seconds=0.1", "--out", tmp_path / f"{name}.wav", *flags
        )
        return soundfile.read(tmp_path / f"{name}.wav")[0]

    first, again, other = generate("a"), generate("b"), generate("c", "--seed=1")
    assert len(first) == 1600
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    continued = generate("d", "--prompt", tmp_path / "a.wav", "--seed=1")
    assert len(continued) == 3200
    assert continued[:1600] == pytest.approx(first, abs=2e-3)


def test_the_mlp_writes_a_file_for_each_of_the_eight_multipliers(
    run_cli, get_trained_run, tiny_corpus, tmp_path
):
    labels = tiny_corpus / "john/s01.lab"
    run_cli(
        "generate", get_trained_run("mlp"), "--phones", labels, "--seconds=0.1", "--out", tmp_path / "x.wav"
    )
    assert [soundfile.info(file).frames for file in tmp_path.glob("x-noise-*.wav")] == [1600] * 8


@pytest.mark.parametrize(
    ("model", "flag", "message"),
    [
        ("mlp", "--seconds=1", "--phones FILE"),
        ("mlp", "--temperature=1", "nrecognized arguments: --temperature"),
        ("wavenet", "--seconds=-1", "--seconds must"),
        ("stargan", "--seconds=1", "voxlens convert"),
    ],
)
def test_invalid_option_is_rejected(model, flag, message, run_cli, get_trained_run, tmp_path):
    with pytest.raises(VoxlensError, match=message):
        run_cli("generate", get_trained_run(model), flag, "--out", tmp_path / "x.wav")


def test_an_unseen_phone_is_named_with_its_file(run_cli, get_trained_run, tmp_path):
    (tmp_path / "odd.lab").write_text("0 1000000 zzz\n")
    with pytest.raises(VoxlensError, match=r"odd\.lab.*zzz"):
        run_cli(
            "generate", get_trained_run("mlp"), "--phones", tmp_path / "odd.lab", "--out", tmp_path / "x.wav"
        )


def test_a_recording_at_out_is_kept_unless_overwrite_is_given(run_cli, get_trained_run, tmp_path):
    file = tmp_path / "mine.wav"
    soundfile.write(file, np.ones(50) / 2, 16000)
    generate = partial(run_cli, "generate", "--seconds", 0.01, get_trained_run("wavenet"), "--out", file)
    with pytest.raises(VoxlensError, match="--overwrite"):
        generate()
    assert soundfile.info(file).frames == 50
    generate("--overwrite")
    generate("--seed=1")
    assert soundfile.info(file).frames == 160


def test_generate_parameters_become_flags(run_cli, tmp_path, monkeypatch, capsys):
    class Hum(torch.nn.Module):
        def generate(
            self, hertz: list[int], shape: Literal["sine", "square"] = "sine", loud=False, seconds=1
        ):
            """Hum.

            Args:
                hertz: The partials to add.
            """
            calls.append((hertz, shape, loud, seconds))
            return np.zeros(10)

    calls = []
    monkeypatch.setattr("voxlens.commands.generate.load", lambda run, model: Hum())
    generate = partial(run_cli, "generate", "RUN", "--out", tmp_path / "x.wav")
    generate("--hertz", "100,200", 300, "--shape=square", "--loud", "--seconds=0.5")
    generate("--hertz=[50]", "--no-loud")
    assert calls == [([100, 200, 300], "square", True, 0.5), ([50], "sine", False, 1)]
    with pytest.raises(VoxlensError, match="hertz"):
        generate()
    with pytest.raises(SystemExit):
        generate("--help")
    assert "The partials to add." in capsys.readouterr().out


def test_stress_marks_are_folded_to_the_model_phones(run_cli, get_trained_run, tmp_path):
    phone = next(
        name for name in load(get_trained_run("mlp")).summary.phones[1:] if name.isascii() and name.isalpha()
    )
    for name, label in (("plain", phone), ("marked", f"{phone}1")):
        (tmp_path / f"{name}.lab").write_text(f"0 200000 {label}\n")
        run_cli(
            "generate",
            get_trained_run("mlp"),
            "--phones",
            tmp_path / f"{name}.lab",
            "--noise=1",
            "--out",
            tmp_path / f"{name}.wav",
        )
    assert (tmp_path / "plain.wav").read_bytes() == (tmp_path / "marked.wav").read_bytes()
