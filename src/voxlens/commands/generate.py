"""`voxlens generate`: sample speech from a checkpoint, with the options of the model's `generate` method."""

import argparse
import inspect
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, get_type_hints

from voxlens.commands.parser import CommandParser, partition_arguments
from voxlens.generating import as_generator, generate_files
from voxlens.zoo.checkpoint import load

FILE_OPTIONS = {"phones": "A .PHN, .lab or .TextGrid file to follow.", "prompt": "A recording to continue."}
DEFAULT_TYPES: dict[str, Any] = {"seconds": float, "seed": int, "temperature": float, "speaker": str}
DEFAULT_TYPES |= {"noise": Sequence[float], "band_pass": bool} | dict.fromkeys(FILE_OPTIONS, Path)
"""The types of the standard options, where a model doesn't annotate them or takes them as `**options`."""


def _create_parser(generate: Callable[..., Any]) -> CommandParser:
    """Return a parser with a flag for each parameter of `generate`."""
    parameters, annotations = dict(inspect.signature(generate).parameters), {}
    with suppress(NameError):  # An annotation may be imported only for type checkers.
        annotations = get_type_hints(generate)
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        kind = inspect.Parameter.KEYWORD_ONLY
        parameters = {
            name: inspect.Parameter(name, kind, default=None) for name in DEFAULT_TYPES
        } | parameters

    def run_command() -> None: ...

    run_command.__doc__ = generate.__doc__
    run_command.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [
            p.replace(
                kind=p.KEYWORD_ONLY,
                annotation=annotations.get(name, DEFAULT_TYPES.get(name, type(p.default))),
            )
            for name, p in parameters.items()
            if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
        ]
    )
    parser = CommandParser.from_function("generate", run_command, skip=FILE_OPTIONS)
    parser.description = "Sample speech from a model. `voxlens generate RUN --help` lists its options."
    for name in sorted(FILE_OPTIONS.keys() & parameters.keys()):
        parser.add_argument(f"--{name}", type=Path, help=FILE_OPTIONS[name])
    parser.add_argument("run", help="A checkpoint file, or a run directory for its best checkpoint.")
    parser.add_argument(
        "--out", type=Path, required=True, help="FILE.wav. Several results go to FILE-NAME.wav."
    )
    parser.add_argument("--overwrite", action="store_true", help="Also replace files that it didn't write.")
    parser.add_argument("--model", metavar="FILE.py:Class", help="The model's code, if it isn't registered.")
    return parser


def _split_number_lists(argv: list[str]) -> list[str]:
    """Turn `1,5` and `[1, 5]` into separate values, also after `--flag=`."""
    arguments: list[str] = []
    for argument in argv:
        match = re.fullmatch(r"(?:(--[\w-]+)=)?(\[[-\d., e]+\]|[-\d.e]+(?:, *[-\d.e]+)+)", argument)
        arguments += [*filter(None, [match[1], *re.split(r"[][, ]+", match[2])])] if match else [argument]
    return arguments


def main(argv: list[str]) -> None:
    """Run the command. The model determines the flags, so a first pass only finds the model."""
    first_parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    first_parser.add_argument("run", nargs="?")
    first_parser.add_argument("--model")
    first_argv, _ = partition_arguments(argv, ["--model", "--overwrite", "--band_pass", "--no-band_pass"])
    arguments, _ = first_parser.parse_known_args(first_argv)
    if arguments.run is None:
        _create_parser(lambda **options: None).parse_keywords(argv)  # Prints the help, or raises.
    module = load(arguments.run, arguments.model)
    keywords = _create_parser(as_generator(module).generate).parse_keywords(_split_number_lists(argv))
    for path in generate_files(module, **{k: v for k, v in keywords.items() if k not in ("run", "model")}):
        print(path)
