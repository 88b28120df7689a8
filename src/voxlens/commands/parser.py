"""Build a subcommand's parser from the signature and docstring of its API function."""

import argparse
import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, NoReturn, TypeAliasType, Union, get_args, get_origin

import docstring_parser
import yaml
from jsonargparse import ArgumentParser

from voxlens.core.errors import VoxlensError

DATA_FLAGS: dict[str, dict[str, Any]] = {
    "root": {"type": Path, "metavar": "DIR", "help": "The corpus, or a directory for each speaker."},
    "speakers": {"metavar": "'[a,b]'", "help": "The default is all."},
    "labels": {"type": Path, "metavar": "FILE", "help": "A spreadsheet of labels, by file or by speaker."},
    "phone_folding": {"choices": ["timit39", "stress"], "help": "Merge phones, or strip stress marks."},
    "download": {"type": bool, "help": "Download an open corpus if it is missing."},
}
"""The `SpeechData` arguments that become `--data.NAME`."""


class CommandParser(ArgumentParser):
    """The parser of `voxlens COMMAND`. It raises `VoxlensError` for invalid arguments."""

    @classmethod
    def from_function(
        cls,
        command: str,
        function: Callable[..., Any],
        positional: Collection[str] = (),
        skip: Collection[str] = (),
        flags: Mapping[str, str] | None = None,
    ) -> "CommandParser":
        """Create the parser of `voxlens COMMAND` from its API function. See `add_function_parameters`."""
        summary = (inspect.getdoc(function) or "").partition("\n")[0]
        parser = cls(prog=f"voxlens {command}", description=summary, allow_abbrev=False)
        parser.add_function_parameters(function, positional, skip, flags)
        return parser

    def add_function_parameters(
        self,
        function: Callable[..., Any],
        positional: Collection[str] = (),
        skip: Collection[str] = (),
        flags: Mapping[str, str] | None = None,
    ) -> list[str]:
        """Add an argument for each parameter of `function`, and return the parameters' names.

        A parameter `group_by` becomes `--group-by`, also spelled `--group_by`. A sequence takes one or
        more values, a bool is a switch, and a type that a shell can't express is read as a string.
        A parameter named `data` or `*_data` becomes `--data NAME`, `--data.root` and the other DATA_FLAGS.

        Args:
            function: A function, or a class for its constructor. Its docstring supplies the help.
            positional: The parameters that are positional arguments. `*args` always is.
            skip: The parameters that get no argument.
            flags: The flag of each parameter whose flag differs from its name.
        """
        documented = [function, function.__init__] if isinstance(function, type) else [function]  # type: ignore[misc]
        descriptions = {
            name.strip(" *"): entry.description
            for source in documented
            for entry in docstring_parser.parse(inspect.getdoc(source) or "").params
            for name in entry.arg_name.split(",")
        }
        names = []
        for name, parameter in inspect.signature(function).parameters.items():
            if name in skip or parameter.kind is parameter.VAR_KEYWORD:
                continue
            names.append(name)
            if name == "data" or name.endswith("_data"):
                self.add_data_arguments(name)
                continue
            options = _get_argument_options(parameter.annotation)
            options["help"] = descriptions.get(name, "")
            is_required = parameter.default is parameter.empty
            if parameter.kind is parameter.VAR_POSITIONAL:
                options["nargs"] = "+"
                self.add_argument(name, **options)
            elif name in positional:
                options |= {} if is_required else {"nargs": "?"}
                self.add_argument(name, **options)
            else:
                spellings = [flags[name]] if flags and name in flags else _get_spellings(name)
                default = None if is_required or parameter.default == () else parameter.default
                default = list(default) if isinstance(default, tuple) else default
                self.add_argument(*spellings, dest=name, required=is_required, default=default, **options)
        return names

    def add_data_arguments(self, name: str) -> None:
        """Add `--NAME` for the corpus, and `--NAME.SETTING` for each of DATA_FLAGS."""
        self.add_argument(
            *_get_spellings(name, ".corpus"),
            dest=f"{name}.corpus",
            metavar="NAME",
            help=f"Also {_get_spellings(name)[0]} NAME. The default is a run's own, or the embedded one.",
        )
        for setting, options in DATA_FLAGS.items():
            self.add_argument(*_get_spellings(name, f".{setting}"), dest=f"{name}.{setting}", **options)

    def parse_keywords(self, argv: Sequence[str]) -> dict[str, Any]:
        """Return the function's arguments by name, without those that are None. `data` is a dict."""
        # As a jsonargparse alias, `--data` would also rename every `--data.SETTING`.
        argv = [re.sub(r"^(--(?:\w+[-_])?data)(?==|$)", r"\1.corpus", argument) for argument in argv]
        keywords: dict[str, Any] = {}
        for key, value in self.parse_args(argv).items():
            section, _, setting = key.partition(".")
            if value is not None and setting:
                value = _parse_names(value) if setting == "speakers" else value
                keywords.setdefault(section, {})[setting] = value
            elif value is not None:
                keywords[key] = value
        return keywords

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise VoxlensError(f"{message}\nSee `{self.prog} --help`.") from ex


def partition_arguments(argv: Sequence[str], flags: Collection[str]) -> tuple[list[str], list[str]]:
    """Split `argv` into the positional arguments and `flags`, and the other flags with one value each."""
    known: list[str] = []
    other: list[str] = []
    for index, argument in enumerate(argv):
        flag = argument if argument.startswith("--") or not index else argv[index - 1]
        is_other = flag.startswith("--") and flag.partition("=")[0] not in {*flags, "--help"}
        (other if is_other and (flag is argument or "=" not in flag) else known).append(argument)
    return known, other


def _get_spellings(name: str, suffix: str = "") -> list[str]:
    return list(dict.fromkeys([f"--{name.replace('_', '-')}{suffix}", f"--{name}{suffix}"]))


def _iter_union_members(annotation: Any) -> Iterator[Any]:
    if isinstance(annotation, TypeAliasType):
        yield from _iter_union_members(annotation.__value__)
    elif get_origin(annotation) in (Union, UnionType):
        for member in get_args(annotation):
            yield from _iter_union_members(member)
    elif annotation is not NoneType:
        yield annotation


def _get_argument_options(annotation: Any) -> dict[str, Any]:
    """Return the keywords of `add_argument` for a parameter with this type annotation."""
    members = list(_iter_union_members(annotation))
    for member in members:
        if get_origin(member) in (Sequence, Collection, list, tuple):
            return _get_argument_options(get_args(member)[0]) | {"nargs": "+"}
    if members == [bool]:
        return {"action": argparse.BooleanOptionalAction}
    if members and all(get_origin(member) is Literal for member in members):
        return {"choices": [choice for member in members for choice in get_args(member)]}
    if members in ([int], [float], [Path]):
        return {"type": members[0]}
    return {}


def _parse_names(text: str) -> list[str]:
    """Parse `[a,b]` or `a`. Names stay strings: YAML would read 010 as 8, and `no` as false."""
    try:
        names = yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError:
        names = None
    names = [names] if isinstance(names, str) else names
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise VoxlensError(f"--data.speakers={text!r} is invalid. Pass names such as '[a,b]'.")
    return names
