from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import pytest

from voxlens.commands.parser import CommandParser, partition_arguments
from voxlens.core.errors import VoxlensError


def measure(
    first: Any,
    second: Any = None,
    *,
    data: Any = None,
    test_data: Any = None,
    layers: str | Sequence[str | Callable[..., Any]] | None = None,
    seeds: Sequence[int] = (0,),
    pitch: float = 0,
    group_by: str | None = None,
    split: Literal["test", "val"] = "test",
    overwrite: bool = False,
    out: Path | None = None,
    spectrogram_layer: str | None = None,
    crossed: bool = True,
):
    """Measure two models.

    Args:
        first, second: Models, 100% local.
        pitch: Semitones to add.
    """


DEFAULTS = {"seeds": [0], "pitch": 0, "split": "test", "overwrite": False}


def parse(*argv):
    flags = {"spectrogram_layer": "--layer"}
    parser = CommandParser.from_function("measure", measure, ["first", "second"], ["crossed"], flags)
    return parser.parse_keywords(argv)


@pytest.mark.parametrize(
    ("argv", "expected"),
    [
        ("", {}),
        ("1e3", {"second": "1e3"}),
        ("--layers 010 no os.system", {"layers": ["010", "no", "os.system"]}),
        ("--seeds 1 2 --pitch -1.5", {"seeds": [1, 2], "pitch": -1.5}),
        ("--group-by null --overwrite", {"group_by": "null", "overwrite": True}),
        ("--group_by=${a} --split val", {"group_by": "${a}", "split": "val"}),
        ("--layer T2 --out 010", {"spectrogram_layer": "T2", "out": Path("010")}),
        ("--data vcc --data.download true", {"data": {"corpus": "vcc", "download": True}}),
        ("--data.speakers [010,no]", {"data": {"speakers": ["010", "no"]}}),
        ("--test-data.root null", {"test_data": {"root": Path("null")}}),
    ],
)
def test_flags_follow_the_signature_and_strings_stay_verbatim(argv, expected):
    assert parse("007", *argv.split()) == {"first": "007"} | DEFAULTS | expected


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("", "first"),
        ("a --seeds x", "seeds"),
        ("a --split train", "split"),
        ("a --crossed", "crossed"),
        ("a --data.speakers [a", "speakers"),
    ],
)
def test_invalid_arguments_are_named(argv, message):
    with pytest.raises(VoxlensError, match=message):
        parse(*argv.split())


def test_help_comes_from_the_docstring(capsys):
    with pytest.raises(SystemExit):
        parse("--help")
    help_text = capsys.readouterr().out
    assert "Measure two models." in help_text
    assert "100% local" in help_text
    assert "Semitones to add." in help_text


def test_unknown_flags_are_split_off_with_their_values():
    argv = ["--data", "demo", "--a.b=1", "depth", "--seeds", "1", "2", "--c", "-3", "--print"]
    known, other = partition_arguments(argv, ["--seeds", "--print"])
    assert known == ["depth", "--seeds", "1", "2", "--print"]
    assert other == ["--data", "demo", "--a.b=1", "--c", "-3"]


def test_a_constructor_adds_flags():
    class Lens:
        def __init__(self, top_k: int = 3):
            """Configure the lens.

            Args:
                top_k: Tokens to keep.
            """

    parser = CommandParser.from_function("measure", measure, ["first"])
    assert parser.add_function_parameters(Lens) == ["top_k"]
    assert parser.parse_keywords(["a", "--top-k", "5"])["top_k"] == 5
    assert "Tokens to keep." in parser.format_help()
