"""An error names an argument as its reader passes it."""

import pickle

import pytest

import voxlens
from voxlens.core.errors import VoxlensError


@pytest.mark.parametrize(
    ("flags", "arguments"),
    [
        ("Choose another --out.", "Choose another `out=`."),
        ("Raise --utterances, or set --data.root.", "Raise `utterances=`, or set `data.root`."),
        ("--seeds and --seed differ", "`seeds=` and `seed=` differ"),
    ],
)
def test_spellings_round_trip_through_nested_errors(flags, arguments):
    error = pickle.loads(pickle.dumps(VoxlensError(str(VoxlensError(flags)))))
    assert str(error) == arguments
    error.use_flags("probe")
    assert str(error) == flags


@pytest.mark.parametrize(
    "message",
    [
        "Use srun --nodes=2",
        "See `voxlens fit --resume`.",
        "No models--model--x",
        "No --out/a.wav or --output",
    ],
)
def test_other_text_keeps_its_spelling(message):
    error = VoxlensError(message)
    assert str(error) == message
    error.use_flags("probe")
    assert str(error) == message


@pytest.mark.parametrize(("command", "expected"), [("probe", "Check --layers."), ("fit", "Check `layers`.")])
def test_only_a_command_that_has_the_flag_names_it(command, expected):
    error = VoxlensError("Check `layers`.")
    error.use_flags(command)
    assert str(error) == expected


def test_one_mistake_reads_differently_in_python_and_in_a_command(run_cli, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(VoxlensError, match="Choose another `out=`"):
        voxlens.fit("mlp", out=tmp_path)
    with pytest.raises(VoxlensError, match="Choose another --out"):
        run_cli("fit", "--model", "mlp", "--out", tmp_path)
