"""Named entries that are built in, registered in this process, or installed through an entry point."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from voxlens.core.errors import VoxlensError, make_unknown_name_error
from voxlens.core.user_files import import_file


def _get_qualified_name(definition: Any) -> str:
    named = definition if hasattr(definition, "__qualname__") else type(definition)
    return f"{named.__module__}.{named.__qualname__}"


class Registry[Entry](Mapping[str, Entry]):
    """The entries of one kind. Listing their names imports nothing, and an entry is loaded on first use.

    Args:
        kind: What an entry is called in messages, such as "corpus".
        group: The entry-point group through which other packages add entries.
        built_in: Where each of voxlens's own entries is, as "module:attribute", or as a module that
            registers it on import.
        adopt: Turns a name, and the function or class that was given for it, into an entry. It raises
            `VoxlensError` for what can't be one.
    """

    def __init__(
        self, kind: str, group: str, built_in: Mapping[str, str], adopt: Callable[[str, Any], Entry]
    ) -> None:
        self.kind, self.group, self._adopt = kind, group, adopt
        self._built_in = {name: EntryPoint(name, location, group) for name, location in built_in.items()}
        self.loaded: dict[str, tuple[str, Entry]] = {}
        """The entries that are in use, each with the dotted name of what it was made from."""

    @cached_property
    def _installed(self) -> dict[str, EntryPoint]:
        return {entry.name: entry for entry in entry_points(group=self.group)}

    def register[Given](self, name: str) -> Callable[[Given], Given]:
        """Return a decorator that adds an entry named `name` in this process."""
        if not isinstance(name, str):
            raise VoxlensError(f'register takes a name, as in @register("my_{self.kind.split()[-1]}").')

        def decorate(definition: Given) -> Given:
            entry, origin = self._adopt(name, definition), _get_qualified_name(definition)
            owner = self._built_in.get(name)
            # The same definition may come again, when a notebook cell is run twice.
            holder = self.loaded[name][0] if name in self.loaded else origin
            if owner is not None and owner.module != getattr(definition, "__module__", None):
                holder = owner.module
            if holder != origin:
                raise VoxlensError(
                    f"The {self.kind} name {name!r} is taken by {holder}. Give {origin} another name."
                )
            self.loaded[name] = origin, entry
            return definition

        return decorate

    def __getitem__(self, name: str) -> Entry:
        if name in self._built_in and name in self._installed:
            raise VoxlensError(
                f"The {self.kind} name {name!r} is taken by voxlens. "
                f"Give {self._installed[name].value} another entry point."
            )
        if name not in self.loaded and (entry_point := self._built_in.get(name) or self._installed.get(name)):
            try:
                definition = entry_point.load()
            except (ImportError, AttributeError) as error:
                raise VoxlensError(
                    f"The {self.kind} {name!r} ({entry_point.value}) doesn't load: {error}"
                ) from error
            if not inspect.ismodule(definition):  # A module registers its entries itself.
                self.loaded[name] = _get_qualified_name(definition), self._adopt(name, definition)
        if name not in self.loaded:
            raise make_unknown_name_error(self.kind, name, self)
        return self.loaded[name][1]

    def find(self, spec: str) -> Entry:
        """Return the entry for a name or a FILE.py:attribute, which is executed and so must be trusted."""
        file, _, attribute = spec.rpartition(":")
        if spec.endswith(".py"):
            raise VoxlensError(f"Name the {self.kind} in the file too, as in {spec}:name.")
        if not file.endswith(".py"):
            return self[spec]
        members = vars(import_file(Path(file)))
        if attribute not in members:
            raise make_unknown_name_error(
                f"name in {file}:", attribute, [name for name in members if name[0] != "_"]
            )
        return self._adopt(attribute, members[attribute])

    def __contains__(self, name: object) -> bool:
        return name in self._built_in or name in self._installed or name in self.loaded

    def __iter__(self) -> Iterator[str]:
        """Iterate over the built-in names in their declared order, and then the others alphabetically."""
        return iter(dict.fromkeys([*self._built_in, *sorted({*self._installed, *self.loaded})]))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def list_plugin_names(self) -> list[str]:
        """Return the names that aren't built in."""
        return [name for name in self if name not in self._built_in]
